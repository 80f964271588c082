"""Writing one lossless, tiled GeoTIFF, window by window."""

import os
from pathlib import Path
from typing import Any, Self

import numpy as np
import rasterio
import rasterio.shutil

from msi_fill.grid import Grid
from msi_fill.windows import Window

BLOCK = 256
CACHE_BYTES = 256 << 20  # GDAL's default is a twentieth of the machine's memory


def gdal_settings() -> rasterio.Env:
    cache = {} if "GDAL_CACHEMAX" in os.environ else {"GDAL_CACHEMAX": CACHE_BYTES}
    return rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True, **cache)


def creation_options(dtype: np.dtype, threads: int, predict: bool = True) -> dict[str, Any]:
    """Every GIS reads Deflate. Higher levels take several times as long for a few percent."""
    return {
        "driver": "GTiff",
        "tiled": True,
        "blockxsize": BLOCK,
        "blockysize": BLOCK,
        "interleave": "band",
        "photometric": "minisblack",  # or four bands of bytes become RGBA
        "compress": "deflate",
        "zlevel": 1,
        "predictor": 2 if predict and dtype.kind in "iu" and dtype.itemsize <= 4 else 1,
        "bigtiff": "IF_SAFER",
        "num_threads": threads,
    }


class GeoTiff:
    def __init__(self, path: Path, grid: Grid, count: int, dtype: np.dtype, nodata: float | None, threads: int) -> None:
        self.path, self._grid, self._threads = path, grid, threads
        self._unmasked: list[Window] | None = []  # the windows written before a stored mask was needed
        self.dataset = rasterio.open(
            path,
            "w",
            height=grid.height,
            width=grid.width,
            count=count,
            dtype=dtype,
            nodata=nodata,
            crs=grid.crs,
            transform=None if grid.transform.is_identity else grid.transform,
            **creation_options(dtype, threads),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dataset.close()

    def write(self, window: Window, values: np.ndarray) -> None:
        self.dataset.write(values, window=_ranges(window))

    def write_mask(self, window: Window, valid: np.ndarray, always: bool) -> None:
        """Unless `always`, the file gets a stored mask only once a pixel is invalid."""
        if self._unmasked is not None:
            if not always and valid.all():
                self._unmasked.append(window)
                return
            for earlier in self._unmasked:
                self.dataset.write_mask(np.ones(earlier.shape, bool), window=_ranges(earlier))
            self._unmasked = None
        self.dataset.write_mask(valid, window=_ranges(window))

    def finish(self, overviews: str | None) -> None:
        """Close the file and check it. With the name of a resampling, turn it into a COG."""
        predictor = creation_options(np.dtype(self.dataset.dtypes[0]), self._threads)["predictor"]
        self.dataset.close()
        if overviews:
            plain = self.path.with_suffix(".plain")
            rasterio.shutil.copy(
                self.path,
                plain,
                driver="COG",
                compress="deflate",
                level=1,
                predictor="STANDARD" if predictor == 2 else "NO",
                bigtiff="IF_SAFER",
                num_threads=self._threads,
                overview_resampling=overviews,
                copy_src_mdd="YES",
            )
            plain.replace(self.path)


def _ranges(window: Window) -> tuple[tuple[int, int], tuple[int, int]]:
    return (window.top, window.bottom), (window.left, window.right)
