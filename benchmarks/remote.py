"""The bytes that a fill fetches from a server on 127.0.0.1: for a 2 km area of whole tiles, and on a cluster."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine
from distributed import LocalCluster

from msi_fill import fill_file
from msi_fill.demo import BANDS, landscape
from msi_fill.demo.synthetic import CRS, TRANSFORM

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from loopback import serving

FOUR = ("B02", "B03", "B04", "B08")
LAYOUT = {1: (FOUR, 1024), 2: (("B05", "B8A", "B11", "B12"), 512), 6: (("B01", "B09"), 256)}  # as Earth Search's
QUICK = {"method": "linear", "quiet": True, "overwrite": True}


def write(path, values, side, transform=TRANSFORM, block=512, **options):
    """A COG of the (band, y, x) values, mirrored out to this side."""
    values = np.pad(values, ((0, 0), *[(0, side - values.shape[1])] * 2), "symmetric")
    grid = {"count": len(values), "height": side, "width": side, "crs": CRS, "transform": transform}
    options |= {"blocksize": block, "compress": "deflate", "level": 1, "overview_resampling": "nearest"}
    with rasterio.open(path, "w", driver="COG", dtype=values.dtype.name, **grid, **options) as dataset:
        dataset.write(values)


def area(server, place):
    """Two Items of ten whole-tile bands. Bands of one resolution share a file's content, which saves writing them."""
    folder, items = server.folder, []
    for step, (_, block) in LAYOUT.items():
        values = place.truth[3:4, ::step, ::step]
        write(folder / f"{step}.tif", values, 10980 // step, TRANSFORM @ Affine.scale(step), block)
    for day in ("2023-06-10", "2023-06-01"):
        files = {band: (step, f"{day}_{band}.tif") for step, (bands, _) in LAYOUT.items() for band in bands}
        for step, name in files.values():
            os.link(folder / f"{step}.tif", folder / name)
        assets = {band: {"href": f"{server.url}/{name}"} for band, (_, name) in files.items()}
        items.append({"id": day, "properties": {"datetime": f"{day}T10:00:00Z"}, "assets": assets})
    for name, centre in (("within one block", 3584), ("on the corner of four blocks", 3072)):
        corner = TRANSFORM @ Affine.translation(centre - 100, centre - 100)
        write(folder / "gap.tif", place.mask[None, :200, :200].astype("u1"), 200, corner)
        server.sent.clear()
        fill_file(*items, folder / "gap.tif", folder / "out.tif", aoi=(*corner @ (0, 200), *corner @ (200, 0)), **QUICK)
        share = server.sent.total() / sum((folder / path).stat().st_size for path in server.sent)
        print(f"2 km area {name}: {share:.1%}", flush=True)


def cluster(server, place, side=2048):
    bands = [BANDS.index(band) for band in FOUR]
    files = {"scene": place.scene[bands], "history": place.history[bands], "mask": place.mask[None].astype("u1")}
    for name, values in files.items():
        write(server.folder / f"{name}.tif", values, side, overviews="none")
    server.sent.clear()
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as workers:
        urls = [f"{server.url}/{name}.tif" for name in files]
        fill_file(*urls, server.folder / "out.tif", scheduler=workers.scheduler_address, **QUICK)
    for path, sent in server.sent.items():
        print(f"two workers, {path}: {sent / (server.folder / path).stat().st_size:.2f} times", flush=True)


if __name__ == "__main__":
    os.environ["no_proxy"] = "127.0.0.1"
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as server:
        for case in (area, cluster):
            case(server, landscape(640))
