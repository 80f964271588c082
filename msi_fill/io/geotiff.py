"""Writing one lossless, tiled GeoTIFF, window by window."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import rasterio

from msi_fill.grid import Grid
from msi_fill.io.blocks import BLOCK, WholeBlocks
from msi_fill.io.cog import copy_as_cog
from msi_fill.io.opening import open_dataset
from msi_fill.io.write_errors import checked
from msi_fill.windows import Window


def creation_options(dtype: np.dtype, threads: int) -> dict[str, Any]:
    """Every GIS reads Deflate. Higher levels take much longer and save a few percent."""
    return {
        "driver": "GTiff",
        "tiled": True,
        "blockxsize": BLOCK,
        "blockysize": BLOCK,
        "interleave": "band",
        "photometric": "minisblack",  # or four bands of bytes become RGBA
        "compress": "deflate",
        "zlevel": 1,
        "predictor": 2 if dtype.kind in "iu" and dtype.itemsize <= 4 else 1,
        "bigtiff": "IF_SAFER",
        "num_threads": threads,
    }


class GeoTiff:
    """Any failure to write is an OSError."""

    def __init__(self, path: Path, grid: Grid, count: int, dtype: np.dtype, nodata: float | None, threads: int) -> None:
        self._path = path
        self._options = creation_options(dtype, threads)
        self._extent, self._blocks = grid.window, WholeBlocks(grid.window)
        self._masks: dict[Window, np.ndarray | None] = {}  # a bit a pixel; None where all are valid
        self._needs_mask = False
        transform = None if grid.transform.is_identity else grid.transform
        shape = {"height": grid.height, "width": grid.width, "count": count, "dtype": dtype}
        with checked(path, BLOCK**2):
            self.dataset = open_dataset(
                path, "w", nodata=nodata, crs=grid.crs, transform=transform, **shape, **self._options
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dataset.close()

    def write(self, window: Window, values: np.ndarray) -> None:
        with checked(self._path, values.nbytes):
            for blocks, whole in self._blocks.add(window, values):
                self.dataset.write(whole, window=blocks.ranges)

    def write_mask(self, window: Window, valid: np.ndarray, always: bool) -> None:
        """Unless `always`, the file gets a stored mask only if a pixel is invalid, so all wait until the end."""
        self._masks[window] = None if valid.all() else np.packbits(valid, axis=1)
        self._needs_mask |= always or self._masks[window] is not None

    def finish(self, tags: Mapping[str, str], overviews: str | None) -> None:
        """Tag the file and close it. With the name of a resampling for its overviews, it becomes a COG."""
        with checked(self._path):
            self.dataset.update_tags(**tags)
            self.dataset.close()
        if self._needs_mask:
            self._store_mask()
        with checked(self._path), open_dataset(self._path) as written:
            if not tags.keys() <= written.tags().keys():  # they follow the pixels
                raise OSError("the file was cut short")
        if overviews:
            cog = self._path.with_suffix(".cog")
            with checked(cog, self._path.stat().st_size):
                copy_as_cog(self._path, cog, self._options, overviews)
            cog.replace(self._path)

    def _store_mask(self) -> None:
        """In a session of its own: GDAL's compression threads print errors for a mask of several bands."""
        mask_blocks = WholeBlocks(self._extent)
        with checked(self._path), rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), open_dataset(self._path, "r+") as dataset:
            for window, bits in self._masks.items():
                valid = np.ones(window.shape) if bits is None else np.unpackbits(bits, axis=1, count=window.shape[1])
                for blocks, whole in mask_blocks.add(window, valid > 0):
                    dataset.write_mask(whole, window=blocks.ranges)
