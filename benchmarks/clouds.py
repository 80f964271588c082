"""Measure cloud screening on real scenes: `python benchmarks/clouds.py DATA [--cases train] [--pictures DIR]`.

DATA holds `cloudy/NAME/{scene,history}.tif` and `CASES/NAME/{truth,history-1,gap}.tif`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import rasterio
from cases import read as read_whole
from cases import rmse
from scipy import ndimage

from msi_fill import fill_file
from msi_fill.demo import BANDS
from msi_fill.demo.synthetic import EVENTS, blend, paint
from msi_fill.errors import TooCloudyError

DONORS = ("tropical", "savanna", "lazio")  # scenes whose clouds are pasted
MISSED = 3  # pixels of a cloud's rim
SIZE = 256
QUARTER = np.hypot(*(np.indices((SIZE, SIZE)) - 100)) < SIZE / np.sqrt(4 * np.pi)  # a disc


class Bench:
    def __init__(self, data: Path, cases: str, folder: Path, method: str) -> None:
        self.data, self.folder, self.method = data, folder, method
        self.cases = sorted((data / cases).iterdir())
        # The pasted clouds are top-of-atmosphere, in 13 bands.
        self.hosts = [case for case in self.cases if read(case / "truth.tif").shape == (len(BANDS), SIZE, SIZE)]

    def fill(self, scene: np.ndarray, history: np.ndarray, mask: np.ndarray | None = None, **options) -> np.ndarray:
        paths = [None if a is None else self.save(f"{n}.tif", a) for n, a in enumerate([scene, history, mask])]
        return read(fill_file(*paths, overwrite=True, quiet=True, method=self.method, **options).output)

    def save(self, name: str, values: np.ndarray) -> Path:
        values = values.reshape(-1, SIZE, SIZE).astype(np.uint16)
        with rasterio.open(self.folder / name, "w", "GTiff", SIZE, SIZE, len(values), dtype="uint16") as file:
            file.write(values)
        return self.folder / name

    def filled_share(self, scene: Path, history: list[Path], **options) -> float:
        options = {"output": self.folder / "out.tif", "method": "linear"} | options
        counts = fill_file(scene, history, overwrite=True, quiet=True, **options).summary.counts
        return (counts["filled"] + counts["empty"]) / counts["pixels"]

    def cloud(self, index: int, soft: bool) -> tuple[np.ndarray, np.ndarray]:
        """A real cloudy scene, and its clouds' opacity as judged from its blue band."""
        cloudy = read(self.data / "cloudy" / DONORS[index % len(DONORS)] / "scene.tif")
        glow = ndimage.gaussian_filter(cloudy[1] - np.median(cloudy[1]), 1.5)
        return cloudy, np.clip((glow - 150) / 1000, 0, 1) if soft else 1.0 * (glow > 150)

    def cloudy(self, pictures: Path | None = None) -> None:
        for case in sorted((self.data / "cloudy").iterdir()):
            options = {"output": pictures / f"{case.name}.tif", "report": True} if pictures else {}
            try:
                share = self.filled_share(case / "scene.tif", [case / "history.tif"], method=self.method, **options)
                print(f"{case.name}: {share:.0%} is cloud or shadow")
            except TooCloudyError as error:
                print(f"{case.name}: refused ({error})")

    def clear(self) -> None:
        for case in self.cases:
            shares = [self.filled_share(case / "truth.tif", past) for past in ([case / "history-1.tif"], [])]
            print(f"{case.name}: {shares[0]:.2%} changed with the history, {shares[1]:.2%} without")

    def events(self) -> None:
        for event in EVENTS:
            shares = []
            for case in self.hosts:
                scene = paint(read(case / "truth.tif"), BANDS, event, QUARTER)
                shares.append((self.fill(scene, read(case / "history-1.tif")) != scene).any(axis=0).mean())
            print(f"{event}: at most {max(shares):.2%} of a scene changed, over {len(shares)} places")

    def rim(self) -> None:
        for soft in (False, True):
            growth = []
            for index, case in enumerate(self.hosts):
                truth, history = read(case / "truth.tif"), read(case / "history-1.tif")
                cloudy, opacity = self.cloud(index, soft)
                scene, whole = blend(truth, cloudy, opacity), opacity > 0
                tight = ndimage.binary_erosion(whole, iterations=MISSED, border_value=1)
                best, got = (rmse(self.fill(scene, history, m, no_clouds=True), truth, tight) for m in (whole, tight))
                growth.append(got / best - 1)
            edges = "soft" if soft else "hard"
            print(f"{edges} edges: gap RMSE grows {np.mean(growth):.1%} on average, {max(growth):.1%} at most")

    def history(self) -> None:
        """A history with a cloud on a quarter of it, against the same history with that part cut out."""
        growth, bright = [], []
        overcast = np.pad(read(self.data / "cloudy/overcast/scene.tif"), ((0, 0), (0, SIZE), (0, SIZE)), "symmetric")
        opacity = np.clip(ndimage.distance_transform_edt(QUARTER) / 8, 0, 1)
        for case in self.hosts:
            truth, history, gap = (read(case / f"{name}.tif") for name in ("truth", "history-1", "gap"))
            got = self.fill(truth, blend(history, overcast[:, :SIZE, :SIZE], opacity), gap)
            best = self.fill(truth, history * ~QUARTER, gap)
            filled = (gap[0] > 0) & got.any(axis=0) & best.any(axis=0)
            growth.append(rmse(got, truth, filled) / rmse(best, truth, filled) - 1)
            bright.append(np.mean(got[1][filled] - 500.0 > np.maximum(best[1], truth[1])[filled]))
        print(f"gap RMSE grows {np.mean(growth):.1%} on average, {max(growth):.1%} at most")
        print(f"at most {max(bright):.2%} of a scene's filled pixels gain 0.05 in the blue")


def read(path: Path) -> np.ndarray:
    return read_whole(path)[:, :SIZE, :SIZE]


def main() -> None:
    checks = ["cloudy", "clear", "events", "rim", "history"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cases", default="bench", help="the folder of clear cases in DATA")
    parser.add_argument("--method", default="linear")
    parser.add_argument("--only", nargs="+", choices=checks, default=checks)
    parser.add_argument("--pictures", type=Path, help="keep each cloudy scene's fill and report here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments.data, arguments.cases, Path(folder), arguments.method)
        for check in arguments.only:
            print(f"# {check}", flush=True)
            bench.cloudy(arguments.pictures) if check == "cloudy" else getattr(bench, check)()


if __name__ == "__main__":
    main()
