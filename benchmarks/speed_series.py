"""Time a series' features through each interface, against the floor: reading and writing every date.

PLACE holds scenes/DATE.tif and masks/DATE.tif, of which twelve dates are mirrored out to each size. Each figure is one
process, from its start to its output; the floor alone leaves out Python's start. Needs Linux or macOS.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
from speed import EXISTING, timed

MASKS = ["--mask", "{folder}/masks/*.tif"]
# Arguments of the command. `cube.nc` is kept for the jobs that read a cube.
COMMANDS = {
    "files": ["{folder}/scenes", "-o", "{out}/"],
    "files, linear": ["{folder}/scenes", "-o", "{out}/", "--method", "linear"],
    "files, masks": ["{folder}/scenes", *MASKS, "-o", "{out}/"],
    "files, masks, report and picture": ["{folder}/scenes", *MASKS, "-o", "{out}/", "--report", "--picture"],
    "STAC Items, masks": ["{folder}/items.json", *MASKS, "-o", "{out}/"],
    "steps to Zarr, masks": ["{folder}/scenes", *MASKS, "--every", "10D", "-o", "{out}/cube.zarr"],
    "steps to NetCDF, masks": ["{folder}/scenes", *MASKS, "--every", "10D", "-o", "{folder}/cube.nc", "--overwrite"],
}
IN_PYTHON = ("accessor, masks", "accessor on Dask, masks", "index", "field means")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("place", type=EXISTING)
@click.option("--first", default="2018-03-22", help="The first date.")
@click.option("--dates", "counts", type=click.IntRange(2), multiple=True, default=[12])
@click.option("--size", "sizes", type=click.IntRange(64), multiple=True, default=(256, 2048))
@click.option("--job", "jobs", type=click.Choice([*COMMANDS, *IN_PYTHON]), multiple=True)
@click.option("--cache", type=Path, default=Path(tempfile.gettempdir(), "msi-fill-speed"), help="Keeps the inputs.")
def main(place, first, counts, sizes, jobs, cache):
    click.echo("| dates | size | job | seconds | floors | peak_gb |\n" + "|---" * 6 + "|")
    for dates, size in ((dates, size) for size in sizes for dates in counts):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:  # so that this process stays small
            folder = other.submit(prepare, place, first, dates, size, cache).result()
        floor = None
        for job in ("floor", *(jobs or (*COMMANDS, *IN_PYTHON))):
            with tempfile.TemporaryDirectory(dir=folder) as out:
                words = [__file__, json.dumps([job, str(folder), out])]
                if job in COMMANDS:
                    words = ["-m", "msi_fill", "--quiet", *(w.format(folder=folder, out=out) for w in COMMANDS[job])]
                seconds, peak, printed = timed(words)
            seconds = float(printed) if job == "floor" else seconds
            floor = floor or seconds
            click.echo(f"| {dates} | {size} | {job} | {seconds:.2f} | {seconds / floor:.1f} | {peak:.2f} |")


def prepare(*arguments):
    from datetime import datetime

    import pystac
    from speed_inputs import make_series

    folder, items = make_series(*arguments), []
    for path in sorted(folder.glob("scenes/*.tif")):
        items.append(pystac.Item(path.stem, None, None, datetime.fromisoformat(path.stem), {}))
        items[-1].add_asset("data", pystac.Asset(str(path), media_type="image/tiff", roles=["data"]))
    pystac.ItemCollection(items).save_object(str(folder / "items.json"))
    return folder


def in_python(job, folder, out):
    paths = sorted(folder.glob("scenes/*.tif"))
    if job == "floor":
        from speed_job import floor

        start = time.perf_counter()
        for path in paths:
            floor(path, None, None, out / path.name, {"workers": 2})
        print(time.perf_counter() - start)
        return
    import pandas as pd
    import rioxarray
    import xarray as xr

    import msi_fill

    if job == "index":
        msi_fill.open_filled(folder / "cube.nc").msi.index("ndvi").compute()
    elif job == "field means":
        cube = msi_fill.open_filled(folder / "cube.nc")
        corners = [(x, y) for x in cube.x.values[:-32:32] for y in cube.y.values[32::32]]
        side = 25 * cube.rio.resolution()[0]
        rings = [[(x, y), (x + side, y), (x + side, y + side), (x, y + side), (x, y)] for x, y in corners]
        shapes = [{"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}} for ring in rings]
        crs = {"type": "name", "properties": {"name": str(cube.rio.crs)}}
        cube.msi.field_means({"type": "FeatureCollection", "crs": crs, "features": shapes}).compute()
    else:
        chunks = {"band": -1, "y": 1024, "x": 1024} if "Dask" in job else None
        days = pd.DatetimeIndex([path.stem for path in paths], name="time")
        cube, mask = (
            xr.concat([rioxarray.open_rasterio(folder / kind / p.name, chunks=chunks, lock=False) for p in paths], days)
            for kind in ("scenes", "masks")
        )
        cube.msi.fill(mask=mask > 0, quiet=True).to_dataset(name="bands").to_zarr(out / "cube.zarr", consolidated=False)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("["):
        name, *places = json.loads(sys.argv[1])
        in_python(name, *map(Path, places))
    else:
        main()
