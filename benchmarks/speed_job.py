"""One timed job of speed.py, in a process of its own. Prints the seconds that the work took, without imports."""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import rasterio
from rasterio.windows import Window

from msi_fill.output.geotiff import creation_options

SIDE = 1024


def floor(scene, history, mask, output, options):
    """Read the scene and any history, and write the scene, with the output's codec, on all the workers' cores."""
    workers = options["workers"]

    def read(window):
        for path in filter(None, (history, scene)):
            with rasterio.open(path) as source:
                values = source.read(window=window)
        return values

    with rasterio.Env(GDAL_CACHEMAX=256 << 20), rasterio.open(scene) as source:
        profile = source.profile | creation_options(source.read(1, window=Window(0, 0, 1, 1)).dtype, workers)
        corners = range(0, source.width, SIDE)
        with rasterio.open(output, "w", **profile) as target, ThreadPoolExecutor(workers) as threads:
            for top in range(0, source.height, SIDE):
                row = [Window(left, top, SIDE, SIDE).crop(*source.shape) for left in corners]
                for window, values in zip(row, threads.map(read, row), strict=True):
                    target.write(values, window=window)


def file(scene, history, mask, output, options):
    from msi_fill import fill_file

    fill_file(scene, history=[history], mask=mask, output=output, **options)


def numpy(scene, history, mask, output, options):
    from msi_fill import fill

    with rasterio.open(scene) as source, rasterio.open(history) as past:
        gaps = mask and rasterio.open(mask).read(1) > 0
        filled = fill(source.read(), history=past.read(), mask=gaps, bands=source.descriptions, **options)
        with rasterio.open(output, "w", **source.profile | creation_options(filled.dtype, options["workers"])) as out:
            out.write(filled)


def lazy_fill(scene, history, mask, options):
    import dask
    import rioxarray

    import msi_fill  # noqa: F401

    dask.config.set(num_workers=options["workers"])
    chunks = {"band": -1, "y": SIDE, "x": SIDE}
    scene, history, mask = (p and rioxarray.open_rasterio(p, chunks=chunks, lock=False) for p in (scene, history, mask))
    return scene.msi.fill(history=history, mask=mask, **options).reset_coords(drop=True).rio.write_crs(scene.rio.crs)


def accessor(scene, history, mask, output, options):
    """Into a file that stays open, and so keeps the codec that the other jobs write with."""
    filled = lazy_fill(scene, history, mask, options)
    with rasterio.Env(GDAL_CACHEMAX=256 << 20), rasterio.open(scene) as source:
        profile = source.profile | creation_options(filled.dtype, options["workers"])
        with rasterio.open(output, "w", **profile) as target:

            class Windows:
                def __setitem__(self, key, values):
                    target.write(values, window=Window.from_slices(*key[1:]))

            filled.data.store(Windows(), lock=threading.Lock())


def to_raster(scene, history, mask, output, options):
    """rioxarray reopens the file for each chunk, and GDAL then compresses at its default level, which is slower."""
    filled = lazy_fill(scene, history, mask, options)
    with rasterio.Env(GDAL_CACHEMAX=256 << 20):
        filled.rio.to_raster(output, lock=threading.Lock(), **creation_options(filled.dtype, 1))


if __name__ == "__main__":
    interface, *arguments = json.loads(sys.argv[1])
    start = time.perf_counter()
    {"floor": floor, "file": file, "numpy": numpy, "accessor": accessor, "to_raster": to_raster}[interface](*arguments)
    print(time.perf_counter() - start)
