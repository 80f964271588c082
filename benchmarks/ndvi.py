"""NDVI error on hidden pixels of a time series, beside a median composite and linear interpolation in time.

    python benchmarks/ndvi.py FOLDER... [--method NAME]

Each folder holds cases: `truth.tif`, `gap.tif`, and `history-N.tif`, newest first. Those with two histories or more
make a series. Each of its dates in turn is hidden under the gap, and estimated from all the others.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import rioxarray
import xarray as xr
from rasterio.errors import NotGeoreferencedWarning

import msi_fill  # noqa: F401  (registers .msi)

WAYS = ("msi-fill", "median", "interpolation")


def series(case: Path) -> xr.DataArray:
    """The case's dates, oldest first. Without DATE tags they are taken as evenly spaced."""
    histories = sorted(case.glob("history-*.tif"), key=lambda path: -int(path.stem.partition("-")[2]))
    dates = [rioxarray.open_rasterio(path).load() for path in (*histories, case / "truth.tif")]
    tagged = all("DATE" in date.attrs for date in dates)
    times = np.array([date.attrs["DATE"] for date in dates] if tagged else 30 * np.arange(len(dates)), "M8[D]")
    cube = xr.concat(dates, xr.Variable("time", times), join="override")
    return cube.assign_coords(band=list(dates[0].attrs["long_name"]))


def ndvi(image: xr.DataArray) -> xr.DataArray:
    red, nir = (image.sel(band=name, drop=True).astype(float) for name in ("B04", "B08"))
    return (nir - red) / (nir + red).clip(min=1)


def errors(cube: xr.DataArray, date: int, gap: np.ndarray, method: str) -> list[float]:
    """The NDVI RMSE of each way, on the date's hidden pixels."""
    truth, others = cube.isel(time=date), cube.drop_isel(time=date)
    filled = truth.where(~gap, 9000).msi.fill(others, gap, method=method, no_clouds=True, quiet=True)
    held = np.clip(truth.time.values, others.time.values[0], others.time.values[-1])  # beyond the ends: the nearest
    estimates = ndvi(filled), ndvi(others.median("time")), ndvi(others).interp(time=held)
    return [float(np.sqrt(np.mean((estimate.values - ndvi(truth).values)[gap] ** 2))) for estimate in estimates]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--method", default="internal")
    arguments = parser.parse_args()
    cases = [path.parent for folder in arguments.folders for path in sorted(folder.glob("*/history-2.tif"))]
    if not cases:
        parser.error("no case in these folders has two histories")
    warnings.simplefilter("ignore", NotGeoreferencedWarning)

    print(f"| Place | Dates | {' | '.join(WAYS)} | Below the better of the two |\n|{'---|' * 6}")
    for case in cases:
        cube, gap = series(case), rioxarray.open_rasterio(case / "gap.tif").values[0] > 0
        by_date = np.array([errors(cube, date, gap, arguments.method) for date in range(cube.sizes["time"])])
        for label, rows in ((f"all {len(by_date)}", by_date), (f"the inner {len(by_date) - 2}", by_date[1:-1])):
            own, *rivals = rmse = np.sqrt(np.mean(rows**2, axis=0))
            figures = " | ".join(f"{value:.4f}" for value in rmse)
            print(f"| {case.name} | {label} | {figures} | {1 - own / min(rivals):.0%} |", flush=True)


if __name__ == "__main__":
    main()
