"""Bounding GDAL's block cache, which by default grows to a twentieth of the machine's memory."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import psutil
import rasterio

from msi_fill.io.opening import open_dataset

BASE_BYTES = 256 << 20  # for the blocks that neighbouring windows share
STRIP_ROWS = 1200  # a window with its halo


def bounded_cache(inputs: Iterable[Path]) -> rasterio.Env:
    """A cache just large enough that a row of windows decodes each strip of a striped input once."""
    if "GDAL_CACHEMAX" in os.environ:
        return rasterio.Env()
    strips = sum(_strip_bytes(path) for path in inputs if path.suffix.lower() in (".tif", ".tiff"))
    return rasterio.Env(GDAL_CACHEMAX=BASE_BYTES + min(strips, psutil.virtual_memory().total // 4))


def _strip_bytes(path: Path) -> int:
    with open_dataset(path) as dataset:
        rows, columns = dataset.block_shapes[0]
        if columns < dataset.width:
            return 0
        return min(STRIP_ROWS + rows, dataset.height) * columns * sum(np.dtype(t).itemsize for t in dataset.dtypes)
