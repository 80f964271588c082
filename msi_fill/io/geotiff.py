"""Writing one lossless, tiled GeoTIFF, window by window."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import rasterio

from msi_fill.grid import Grid
from msi_fill.io.cog import copy_as_cog
from msi_fill.io.write_errors import checked
from msi_fill.windows import Window

BLOCK = 256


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
        self._unmasked: list[Window] | None = []  # the windows written before a stored mask was needed
        transform = None if grid.transform.is_identity else grid.transform
        shape = {"height": grid.height, "width": grid.width, "count": count, "dtype": dtype}
        with checked(path, BLOCK**2):
            self.dataset = rasterio.open(
                path, "w", nodata=nodata, crs=grid.crs, transform=transform, **shape, **self._options
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dataset.close()

    def write(self, window: Window, values: np.ndarray) -> None:
        with checked(self._path, values.nbytes):
            self.dataset.write(values, window=_ranges(window))

    def write_mask(self, window: Window, valid: np.ndarray, always: bool) -> None:
        """Unless `always`, the file gets a stored mask only once a pixel is invalid."""
        if self._unmasked is not None and not always and valid.all():
            self._unmasked.append(window)
            return
        with checked(self._path), rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True):
            for earlier in self._unmasked or ():
                self.dataset.write_mask(np.ones(earlier.shape, bool), window=_ranges(earlier))
            self._unmasked = None
            self.dataset.write_mask(valid, window=_ranges(window))

    def finish(self, tags: Mapping[str, str], overviews: str | None) -> None:
        """Tag the file and close it. With the name of a resampling for its overviews, it becomes a COG."""
        with checked(self._path):
            self.dataset.update_tags(**tags)
            self.dataset.close()
        with checked(self._path), rasterio.open(self._path) as written:
            if not tags.keys() <= written.tags().keys():  # they are the last bytes written
                raise OSError("the file was cut short")
        if overviews:
            cog = self._path.with_suffix(".cog")
            with checked(cog, self._path.stat().st_size):
                copy_as_cog(self._path, cog, self._options, overviews)
            cog.replace(self._path)


def _ranges(window: Window) -> tuple[tuple[int, int], tuple[int, int]]:
    return (window.top, window.bottom), (window.left, window.right)
