"""Bounding GDAL's block cache, which by default grows to a twentieth of the machine's memory."""

import os
from collections.abc import Iterable

import psutil
import rasterio

from msi_fill.scene import Scene

BASE_BYTES = 256 << 20  # for the blocks that neighbouring windows share


def bounded_cache(scenes: Iterable[Scene]) -> rasterio.Env:
    """A cache just large enough that a row of windows decodes each strip, or JPEG 2000 tile, once."""
    if "GDAL_CACHEMAX" in os.environ:
        return rasterio.Env()
    rows = sum(scene.cache_bytes for scene in scenes)
    return rasterio.Env(GDAL_CACHEMAX=BASE_BYTES + min(rows, psutil.virtual_memory().total // 4))
