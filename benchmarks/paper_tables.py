"""The papers' tables, for any folder of cases.

A case is a folder with truth.tif, gap.tif (non-zero is hidden) and history-1.tif, history-2.tif and so on.
"""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import click
import numpy as np
import rasterio
from cases import Case, read
from skimage.metrics import structural_similarity

from msi_fill import fill_file, methods
from msi_fill.core.bands import RGB
from msi_fill.errors import InputError, MsiFillError
from msi_fill.jobs import read_job
from msi_fill.sources import open_scene

PIPELINES = Path(__file__).resolve().parents[1] / "pipelines"
COLUMNS = ("SSIM whole", "SSIM gap", "RMSE whole", "RMSE gap")
VARIED = {
    "mask_content": ("blank", "history"),
    "guidance": (0.0, 1.0, 7.5),
    "steps": (20, 50, 100),
    "edge_scale": (0.1, 0.5, 1.0),
}


@dataclass(frozen=True)
class Row:
    name: str
    options: dict[str, Any]
    fixed: dict[str, Any] = field(default_factory=dict)  # the settings that make it this row; --set can't change them
    rgb_known: bool = False


def job(name: str) -> dict[str, Any]:
    return read_job(PIPELINES / f"{name}.toml", ("method", "lift", "set"))


def parameter_rows() -> Iterator[Row]:
    """One setting at a time, from those under which the paper's two methods agree. The lift leaves RGB alone."""
    for method in ("sd-inpaint", "edge-guided"):
        base = {"guidance": 1.0} | ({"edge_scale": 1.0} if method == "edge-guided" else {})
        for key, values in VARIED.items():
            for value in values if key != "edge_scale" or key in base else ():
                fixed = {f"{method}.{name}": chosen for name, chosen in (base | {key: value}).items()}
                yield Row(f"{method} {key}={value}", {"method": method, "lift": "linear"}, fixed)


def method_rows() -> Iterator[Row]:
    for name in ("sd-inpaint", "edge-guided", "direct-dip", "direct-dip-history"):
        yield Row(name, job(name))
    yield Row("ideal-rgb", job("ideal-rgb"), rgb_known=True)
    for name in ("internal", "linear"):
        yield Row(f"ideal-rgb-{name}", {"method": name}, rgb_known=True)
    yield Row("zerofill", {"method": "adafill"}, {"adafill.checkpoint": None})
    yield Row("adafill", {"method": "adafill"})
    for name in ("internal", "linear"):
        yield Row(name, {"method": name})


def pretraining_rows() -> Iterator[Row]:
    options = {"method": "adafill", "lift": "linear"}
    yield Row("no-adaptation", options, {"adafill.steps": 0})
    yield Row("zerofill", options, {"adafill.checkpoint": None})
    yield Row("adafill", options)


# Title, rows, and whether only RGB is scored.
TABLES = {
    "1": ("Table I: settings of the diffusion methods, RGB", parameter_rows, True),
    "2": ("Table II: all bands", method_rows, False),
    "3": ("Table III: RGB", lambda: (row for row in method_rows() if not row.rgb_known), True),
    "pretraining": ("AdaFill's pre-training, RGB", pretraining_rows, True),
}


def scores(filled: np.ndarray, truth: np.ndarray, gap: np.ndarray, white: float) -> list[float]:
    """As COLUMNS. SSIM has a 7x7 window, on values scaled by `white` and clipped; RMSE is in the files' units."""
    filled, truth = filled.astype(float), truth.astype(float)
    a, b = (np.clip(image / white, 0, 1) for image in (filled, truth))
    _, ssim = structural_similarity(a, b, data_range=1, channel_axis=0, full=True)
    squared = np.square(filled - truth)
    return [ssim.mean(), ssim[:, gap].mean(), squared.mean() ** 0.5, squared[:, gap].mean() ** 0.5]


class Fills:
    """One case's fills, each made once."""

    def __init__(self, case: Case, scratch: Path) -> None:
        self.case, self.scratch = case, scratch / case.folder.name
        self.bands = open_scene(case.truth).bands
        self.gap = case.hidden[0]
        self.done: dict[str, Path] = {}  # Tables II and III, and many rows of Table I, share their fills

    def fill(self, row: Row, device: str) -> Path:
        options = row.options
        settings = methods.all_settings(options["method"], options.get("lift"), options["set"])
        key = repr([options["method"], settings, row.rgb_known])
        if key not in self.done:
            history = self.case.histories
            output = self.scratch / f"{row.name.replace(':', '-')}.tif"
            scene, mask = self._inputs(row.rgb_known)
            # Undeclared, the mask looks inverted where pale desert lies around a gap that is painted like sand.
            common = {"overwrite": True, "no_clouds": True, "mask_coding": "binary", "device": device}
            fill_file(scene, history, mask, output, **common, **options)
            self.done[key] = output
        return self.done[key]

    def _inputs(self, rgb_known: bool) -> tuple[Path, Path]:
        """The truth with its gap painted over, so that no method can see it, and a mask for each band."""
        hidden = np.array([self.gap & (band.spectral and not (rgb_known and band.role in RGB)) for band in self.bands])
        self.scratch.mkdir(parents=True, exist_ok=True)
        scene, mask = self.scratch / "scene.tif", self.scratch / "mask.tif"
        with rasterio.open(self.case.truth) as truth:
            values = truth.read()
            with rasterio.open(scene, "w", **truth.meta) as file:
                file.write(np.where(hidden, values[:, ~self.gap].max(axis=1)[:, None, None], values))
                file.descriptions, file.scales, file.offsets = truth.descriptions, truth.scales, truth.offsets
            as_mask = truth.meta | {"dtype": "uint8", "nodata": None, "photometric": "minisblack"}
        with rasterio.open(mask, "w", **as_mask) as file:
            file.write(hidden.astype(np.uint8))
        return scene, mask

    def score(self, filled: Path, rgb_only: bool, white: float) -> list[float]:
        bands = [band.role in RGB if rgb_only else band.spectral for band in self.bands]
        if not any(bands):
            raise InputError(f"{self.case.folder.name} has no bands known as red, green and blue")
        return scores(read(filled)[bands], read(self.case.truth)[bands], self.gap, white)


def configured(row: Row, given: dict[str, str]) -> Row:
    """The row with those of the given settings that belong to its stages."""
    stages = methods.stages(row.options["method"], row.options.get("lift"), {})
    own = {key: value for key, value in given.items() if key.partition(".")[0] in stages}
    settings = row.options.get("set", {}) | own | row.fixed
    if "adafill" in stages and "adafill.checkpoint" not in settings:
        raise InputError("it needs --set adafill.checkpoint=FILE")
    return replace(row, options=row.options | {"set": settings})


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--table", "tables", multiple=True, type=click.Choice(TABLES), default=("1", "2", "3"), show_default=True)
@click.option("--case", "only", multiple=True, help="Only this case. Repeatable.")
@click.option("--row", "rows", multiple=True, help="Only this row, or your own method as MODULE:CLASS. Repeatable.")
@click.option("--set", "given", multiple=True, metavar="STAGE.KEY=VALUE", help="For every row that has the stage.")
@click.option("--white", default=4000.0, show_default=True, help="The stored value that SSIM takes as 1.")
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="A new folder to keep the fills in.")
@click.option("--device", default="auto")
def main(
    folder: Path,
    tables: Sequence[str],
    only: Sequence[str],
    rows: Sequence[str],
    given: Sequence[str],
    white: float,
    keep: Path | None,
    device: str,
) -> None:
    found = {case.folder.name: case for case in Case.all_in(folder)}
    settings = {methods.setting_key(key): value for key, _, value in (item.partition("=") for item in given)}
    _refuse_unknown("case", only, found)
    own = [Row(name, {"method": name}) for name in rows if ":" in name]
    _refuse_unknown("row", rows, dict.fromkeys(row.name for table in tables for row in (*TABLES[table][1](), *own)))
    stages = [*methods.NAMES, *(methods.stage_of(row.name) for row in own)]
    _refuse_unknown("stage", [key.partition(".")[0] for key in settings], stages)
    if not found:
        raise click.UsageError(f"no folder in {folder} holds a truth.tif")
    if keep and keep.exists() and any(keep.iterdir()):
        raise click.UsageError(f"{keep} is not empty")

    missing = 0
    with tempfile.TemporaryDirectory() as scratch:
        cases = [Fills(found[name], keep or Path(scratch)) for name in only or found]
        for title, listed, rgb_only in map(TABLES.get, tables):
            click.echo(f"\n{title}. Cases averaged: {len(cases)}.\n\n| Method | {' | '.join(COLUMNS)} |")
            click.echo("|---" * (len(COLUMNS) + 1) + "|")
            for row in (row for row in (*listed(), *own) if not rows or row.name in rows):
                try:
                    run = configured(row, settings)
                    means = np.mean([case.score(case.fill(run, device), rgb_only, white) for case in cases], axis=0)
                    click.echo("| {} | {:.3f} | {:.3f} | {:.4g} | {:.4g} |".format(row.name, *means))
                except MsiFillError as error:
                    click.echo(f"| {row.name} | not run: {error} | | | |")
                    missing += 1
    raise SystemExit(1 if missing else 0)


def _refuse_unknown(kind: str, names: Sequence[str], known: Any) -> None:
    for name in names:
        if name not in known:
            raise click.UsageError(f"there is no {kind} {name!r}; choose from {', '.join(known)}")


if __name__ == "__main__":
    main()
