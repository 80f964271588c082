"""Measure cloud screening on real scenes: `python benchmarks/clouds.py DATA [--only CHECK]... [--pictures DIR]`.

DATA holds `cloudy/NAME/{scene,history}.tif`, clear cases as `bench/NAME/{truth,history-1,gap}.tif`, and series as
`series/NAME/{scenes,masks}/DATE.tif`, with some of their clear dates named in `hidden-1/`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from cases import read, rmse, write
from scipy import ndimage

from msi_fill import fill_file, fill_files
from msi_fill.core.patch import Source, rms
from msi_fill.demo import BANDS
from msi_fill.demo.ground import fractal
from msi_fill.demo.synthetic import CLOUD, EVENTS, blend, overcast, paint
from msi_fill.errors import TooCloudyError

MISSED = 3  # pixels of a cloud's rim


class Bench:
    def __init__(self, data: Path, folder: Path, method: str) -> None:
        self.data, self.folder, self.method = data, folder, method
        self.cases = sorted((data / "bench").iterdir())
        # The clouds that are added are top-of-atmosphere, in 13 bands.
        self.hosts = [case for case in self.cases if read(case / "truth.tif").shape == (len(BANDS), 256, 256)]

    def fill(self, scene: Path, history: Path | None, mask: Path | None = None, **options) -> tuple[np.ndarray, ...]:
        """The values, source and error90."""
        options = {"output": self.folder / "filled.tif", "method": self.method} | options
        outcome = fill_file(scene, history, mask, overwrite=True, quiet=True, **options)
        return read(outcome.output), *read(outcome.quality)[:2]

    def saved(self, values: np.ndarray, case: Path, name: str = "scene") -> Path:
        return write(self.folder / f"{name}.tif", values.clip(0).round().astype(np.uint16), case / "truth.tif")

    def cloudy(self, pictures: Path | None) -> None:
        """The shares corrected and replaced, and the fine detail that they keep against the history's."""
        for case in sorted((self.data / "cloudy").iterdir()):
            kept = {"output": pictures / f"{case.name}.tif", "report": True} if pictures else {}
            try:
                filled, source, _ = self.fill(case / "scene.tif", case / "history.tif", **kept)
            except TooCloudyError:
                print(f"{case.name:14} refused")
                continue
            dates = filled.astype(float), read(case / "history.tif").astype(float)
            ours, theirs = (rmse(date, ndimage.gaussian_filter(date, (0, 1.5, 1.5)), source > 0) for date in dates)
            corrected = np.mean(source == Source.CORRECTED)
            replaced = np.mean(source > 0) - corrected
            print(f"{case.name:14} corrected {corrected:.0%}, replaced {replaced:.0%}, detail {ours / theirs:.2f}")

    def clear(self) -> None:
        for label in ("with its history", "alone"):
            histories = [None if label == "alone" else case / "history-1.tif" for case in self.cases]
            runs = [self.fill(case / "truth.tif", past) for case, past in zip(self.cases, histories, strict=True)]
            changed = [np.mean(source > 0) for _, source, _ in runs]
            print(f"{label}: {np.mean(changed):.2%} changed on average, {max(changed):.2%} at most")

    def events(self) -> None:
        """A flood, a burn or snow on a quarter of a clear scene."""
        disc = np.hypot(*(np.indices((256, 256)) - 100)) < 72
        for event in EVENTS:
            changed = []
            for case in self.hosts:
                scene = self.saved(paint(read(case / "truth.tif"), BANDS, event, disc), case)
                changed.append(np.mean(self.fill(scene, case / "history-1.tif")[1] > 0))
            print(f"{event}: {np.mean(changed):.2%} changed on average, {max(changed):.2%} at most")

    def bounds(self) -> None:
        """error90 under the demo's skies, which the network was not trained on, over places that it never saw."""
        for sky in ("cumulus", "haze"):
            within, before, after = {Source.CORRECTED: [], Source.OTHER_DATE: []}, [], []
            for seed, case in enumerate(self.hosts):
                rng, truth = np.random.default_rng(seed), read(case / "truth.tif").astype(np.float32)
                depth = (0.1 + 0.08 * fractal(rng, truth.shape[1:], 128)).clip(0)
                hazy = truth + depth * (CLOUD[:, None, None] - truth)
                scene = overcast(rng, truth, 0.35)[0] if sky == "cumulus" else hazy
                filled, source, bound = self.fill(self.saved(scene, case), case / "history-1.tif")
                error = rms(filled - truth)
                for kind, found in within.items():
                    found.extend((error <= bound)[source == kind])
                before.append(rmse(scene, truth, source != Source.EMPTY))
                after.append(rmse(filled, truth, source != Source.EMPTY))
            corrected, replaced = within.values()
            print(
                f"{sky}: RMSE {np.mean(before):.0f} -> {np.mean(after):.0f}; within error90: "
                f"{np.mean(corrected):.0%} of {len(corrected)} corrected, "
                f"{np.mean(replaced):.0%} of {len(replaced)} filled"
            )

    def doubt(self) -> None:
        """What two dates can't settle: a new white roof beside clouds, and a small cloud in the history under a gap."""
        rows, columns = abs(np.indices((256, 256)) - 128)
        roof, puff = (rows < 12) & (columns < 15), ((9 - np.hypot(rows, columns)) / 4).clip(0, 1)
        cloudy, within = read(self.data / "cloudy/suburb/scene.tif"), {"roof": [], "cloud in the history": []}
        cloud = ndimage.gaussian_filter(1.0 * (np.hypot(rows, np.indices((256, 256))[1] - 70) < 25), 3)
        white = cloudy[:, cloudy[1] > np.quantile(cloudy[1], 0.999)].mean(axis=1)[:, None, None]
        for case in self.hosts:
            truth, past = read(case / "truth.tif"), case / "history-1.tif"
            roofed, gap = blend(truth, 1.3 * white, 0.8 * roof), (rows < 50) & (columns < 50)
            scene = self.saved(blend(roofed, CLOUD[:, None, None], cloud), case)
            spoilt = self.saved(blend(read(past), white, puff), case, "history")
            filled, _, bound = self.fill(scene, past)
            within["roof"].append(np.mean((rms(filled - 1.0 * roofed) <= bound)[roof]))
            filled, _, bound = self.fill(case / "truth.tif", spoilt, self.saved(1 * gap[None], case, "mask"))
            within["cloud in the history"].append(np.mean((rms(filled - 1.0 * truth) <= bound)[puff == 1]))
        for name, found in within.items():
            print(f"{name}: {np.mean(found):.0%} kept or within error90 on average, {min(found):.0%} at least")

    def rim(self) -> None:
        """Real clouds under a mask that misses their edge, against the whole mask."""
        cloudy, growth = read(self.data / "cloudy/tropical/scene.tif"), []
        cloud = ndimage.gaussian_filter(cloudy[1], 1.5) > 1500
        tight = ndimage.binary_erosion(cloud, iterations=MISSED, border_value=1)
        for case in self.hosts:
            truth = read(case / "truth.tif")
            scene, errors = self.saved(blend(truth, cloudy, cloud), case), []
            for mask in (cloud, tight):
                filled = self.fill(scene, case / "history-1.tif", self.saved(mask[None] * 1, case, "mask"))[0]
                errors.append(rmse(filled, truth, tight))
            growth.append(errors[1] / errors[0] - 1)
        print(f"gap RMSE grows {np.mean(growth):.1%} on average, {max(growth):.1%} at most")

    def series(self) -> None:
        """Clear dates are left out of each series and estimated: with no mask, and with the series' own masks."""
        ratios = []
        for place in sorted(path.parent for path in self.data.glob("series/*/scenes")):
            days = sorted(path.stem for path in place.glob("hidden-1/*.tif"))
            scenes, errors = [path for path in sorted(place.glob("scenes/*.tif")) if path.stem not in days], []
            for masks in (None, [place / "masks" / path.name for path in scenes]):
                options = {"at": days, "method": self.method, "overwrite": True, "quiet": True}
                for day, step in zip(days, fill_files(scenes, None, masks, self.folder, **options), strict=True):
                    seen = read(step.quality)[0] != Source.EMPTY
                    truth = read(place / f"scenes/{day}.tif")
                    errors.append(rmse(read(step.output), truth, seen) if seen.any() else np.nan)
            found, given = np.reshape(errors, (2, -1))
            ratios.append(np.exp(np.nanmean(np.log(found / given))))
            print(f"{place.name:16} RMSE with no mask over that with masks: {ratios[-1]:.3f}", flush=True)
        print(f"geometric mean: {np.exp(np.mean(np.log(ratios))):.3f}")


def main() -> None:
    checks = ["cloudy", "clear", "events", "bounds", "doubt", "rim", "series"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--method", default="linear")
    parser.add_argument("--only", nargs="+", choices=checks, default=checks)
    parser.add_argument("--pictures", type=Path, help="keep each cloudy scene's fill and report here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments.data, Path(folder), arguments.method)
        for check in arguments.only:
            print(f"# {check}", flush=True)
            bench.cloudy(arguments.pictures) if check == "cloudy" else getattr(bench, check)()


if __name__ == "__main__":
    main()
