"""How often an index's error lies within its own `error90`: pixel by pixel, and in means over 16 x 16 pixels.

    python benchmarks/indices.py FOLDER... [--index NAME] [--method NAME]

Each folder holds cases (`truth.tif`, `gap.tif`, `history-N.tif`) or dated series (`scenes/`, `masks/`, and `hidden-N/`
with the gaps to paint on some clear dates). Only hidden pixels count, and blocks that are at least half hidden.
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import rioxarray
import xarray as xr
from rasterio.errors import NotGeoreferencedWarning

import msi_fill  # noqa: F401  (registers .msi)

BLOCK, PAINT = 16, 9000
KINDS = ("part", "whole")


def read(path: Path) -> xr.DataArray:
    image = rioxarray.open_rasterio(path).load()
    return image.assign_coords(band=list(image.attrs["long_name"])) if len(image) > 1 else image[0].drop_vars("band")


def read_dates(folder: Path) -> xr.DataArray:
    paths = sorted(folder.glob("*.tif"))
    return xr.concat(map(read, paths), xr.Variable("time", np.array([path.stem for path in paths], "M8[ns]")))


def fills(place: Path, method: str) -> Iterator[tuple[xr.DataArray, xr.DataArray, np.ndarray]]:
    """For each hidden date: the fill, the truth and the hidden pixels."""
    if (place / "truth.tif").exists():
        truth, gap, histories = read(place / "truth.tif"), read(place / "gap.tif") > 0, sorted(place.glob("history-*"))
        scene = truth.copy(data=np.where(gap, PAINT, truth))
        yield scene.msi.fill(histories, gap, method=method, no_clouds=True, quiet=True), truth, gap.values
    for folder in sorted(place.glob("hidden-*")):
        truth, hidden = read_dates(place / "scenes"), read_dates(folder) > 0
        gaps = hidden.reindex(time=truth.time, fill_value=False).values
        cube, mask = truth.copy(data=np.where(gaps[:, None], PAINT, truth)), (read_dates(place / "masks") > 0) | gaps
        filled = cube.msi.fill(mask=mask, at=hidden.time.values, method=method, quiet=True)
        yield from ((filled.sel(time=time), truth.sel(time=time), hidden.sel(time=time).values) for time in hidden.time)


def blocks(image: xr.DataArray) -> list[dict]:
    transform, corners = image.rio.transform(), [(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]
    rows, columns = (range(side // BLOCK) for side in image.shape[1:])
    rings = ([transform @ (BLOCK * (c + x), BLOCK * (r + y)) for x, y in corners] for r in rows for c in columns)
    return [{"type": "Polygon", "coordinates": [ring]} for ring in rings]


def within(filled: xr.DataArray, truth: xr.DataArray, gap: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """For each hidden pixel, and for each hidden block: whether its error is within its bound."""
    real = filled.copy(data=truth.values)
    pixels = filled.msi.index(name), real.msi.index(name)
    means = filled.msi.field_means(blocks(filled), name), real.msi.field_means(blocks(filled), name)
    hidden = xr.DataArray(gap, dims=("y", "x")).coarsen(y=BLOCK, x=BLOCK, boundary="trim").mean().values.ravel() >= 0.5
    inside = [(abs(ours[name] - true[name]) <= ours.error90).values for ours, true in (pixels, means)]
    return inside[0][gap & pixels[1][name].notnull().values], inside[1][hidden]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--index", default="ndvi")
    parser.add_argument("--method", default="internal")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", NotGeoreferencedWarning)

    columns = [f"{what}, {kind} of a date hidden" for kind in KINDS for what in ("Pixels", "Blocks")]
    for folder in arguments.folders:
        print(f"\n| {folder.name} | {' | '.join(columns)} |\n|{'---|' * 5}")
        table = []
        for place in sorted(path for path in folder.iterdir() if path.is_dir()):
            found: list[list[bool]] = [[] for _ in columns]
            for filled, truth, gap in fills(place, arguments.method):
                for column, inside in enumerate(
                    within(filled, truth, gap, arguments.index), 2 * int(gap.mean() > 0.95)
                ):
                    found[column] += inside.tolist()
            table.append([np.mean(each) if each else np.nan for each in found])
            print(row(place.name, table[-1]), flush=True)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a column may be empty
            print(row("Mean", np.nanmean(table, axis=0)), row("Least", np.nanmin(table, axis=0)), sep="\n")


def row(label: str, shares: list[float]) -> str:
    return f"| {label} | {' | '.join('' if np.isnan(share) else f'{share:.0%}' for share in shares)} |"


if __name__ == "__main__":
    main()
