"""One raster file, read through GDAL."""

import re
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader

from msi_fill.bands import Band
from msi_fill.errors import InputError
from msi_fill.grid import Grid
from msi_fill.io.metadata import BandMetadata, Metadata
from msi_fill.io.opening import open_dataset
from msi_fill.io.validity import not_nodata
from msi_fill.naming import redact
from msi_fill.scene import Block, Pixels, Scene
from msi_fill.windows import Window

MOST_OPEN_FILES = 160
_WINDOW_ROWS = 1200  # with its halo
_UNOPENED = "is not a raster, or is unreachable, truncated or corrupt"
_opened: deque[weakref.ref["RasterPixels"]] = deque()


@contextmanager
def _reporting(problem: str) -> Iterator[None]:
    """Turn GDAL's failures into one line."""
    try:
        # Without these, a truncated JPEG or PNG reads as if it were whole.
        with rasterio.Env(GDAL_ERROR_ON_LIBJPEG_WARNING=True, GDAL_PNG_WHOLE_IMAGE_OPTIM=False):
            yield
    except (RasterioError, CPLE_BaseError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(redact(f"{problem} ({' '.join(str(cause).split())})")) from None


class RasterPixels(Pixels):
    """Threads take turns on one handle, so that a block that one decoded is in GDAL's cache for the next.

    Neighbouring windows share blocks through their halos, and a whole row of them shares a striped file's strips.
    """

    def __init__(self, path: str, name: str, nodata: Sequence[float | None], dtype: np.dtype, masked: bool) -> None:
        self.path, self.name, self.nodata, self.dtype, self.masked = path, name, nodata, dtype, masked
        self._dataset: DatasetReader | None = None
        self._turn = threading.Lock()

    def __reduce__(self) -> tuple:
        return RasterPixels, (self.path, self.name, self.nodata, self.dtype, self.masked)

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        indexes = [band + 1 for band in bands]
        ranges = window.ranges
        with self._turn, _reporting(f"{self.name} can't be read to its end: it is truncated or corrupt"):
            dataset = self._handle()
            if len(set(dataset.dtypes)) == 1:
                values = dataset.read(indexes, window=ranges)
            else:
                values = np.stack([dataset.read(index, window=ranges).astype(self.dtype) for index in indexes])
            stored_mask = self._stored_mask(dataset, indexes, ranges) if self.masked else None
        valid = not_nodata(values, [self.nodata[band] for band in bands])
        return Block(values, valid if stored_mask is None else valid & stored_mask)

    @staticmethod
    def _stored_mask(dataset: DatasetReader, indexes: list[int], ranges: tuple) -> np.ndarray:
        one_for_all = all(dataset.mask_flag_enums)  # a band with a mask of its own has no flags
        return dataset.read_masks(indexes[:1] if one_for_all else indexes, window=ranges) > 0

    def _handle(self) -> DatasetReader:
        dataset = self._dataset
        if dataset is None:
            self._dataset = dataset = open_dataset(self.path)
            _opened.append(weakref.ref(self))
            if len(_opened) > MOST_OPEN_FILES and (oldest := _opened.popleft()()):
                oldest._dataset = None  # it closes once its reader, if it has one, is done
        return dataset


class ContainerError(InputError):
    """The file has no bands of its own. Like a netCDF file, it may hold other rasters."""

    subdatasets: Sequence[str] = ()


def open_raster(path: str, name: str) -> Scene:
    """The file as it is: its bands have the names it gives them, which may be empty, and no roles yet."""
    with _reporting(f"{name} {_UNOPENED}"), open_dataset(path) as dataset:
        if not dataset.count:
            error = ContainerError(f"{name} holds no raster bands")
            error.subdatasets = dataset.subdatasets
            raise error
        if any(kind.startswith("complex") for kind in dataset.dtypes):
            raise InputError(f"{name} holds complex numbers; convert it to amplitude or dB first")
        metadata = Metadata.of(dataset)
        dtype = np.result_type(*dataset.dtypes)
        bands = tuple(map(_band, metadata.bands))
        if dataset.transform.is_degenerate:
            raise InputError(f"{name} has a geotransform with pixels of no size")
        grid = Grid(dataset.height, dataset.width, dataset.transform, dataset.crs or None)
        pixels = RasterPixels(path, name, dataset.nodatavals, dtype, metadata.has_stored_mask)
        files = tuple(_local_files(dataset))
        scene = Scene(name, grid, bands, dtype, dataset.nodata, pixels, metadata=metadata, files=files)
        return replace(scene, cache_bytes=_cache_bytes(dataset, dtype))


def _cache_bytes(dataset: DatasetReader, dtype: np.dtype) -> int:
    """Without these in the cache, each strip is decoded once for every window across, and each JP2 tile nine times."""
    rows, columns = dataset.block_shapes[0]
    is_jp2 = dataset.driver.startswith("JP2")
    if columns < dataset.width and not is_jp2:
        return 0
    return min(_WINDOW_ROWS + rows * (1 + is_jp2), dataset.height) * dataset.width * dataset.count * dtype.itemsize


def _band(band: BandMetadata) -> Band:
    """GDAL's SENTINEL2 driver, and files translated from it, keep the name and the offset in tags."""
    tags = band.tags[None]
    in_tags = tags.get("BOA_ADD_OFFSET") or tags.get("RADIO_ADD_OFFSET") or ""
    offset = band.offset or (float(in_tags) * band.scale if re.fullmatch(r"-?\d+(\.\d*)?", in_tags) else 0.0)
    return Band(tags.get("BANDNAME") or band.description or "", scale=band.scale, offset=offset)


def _local_files(dataset: DatasetReader, depth: int = 0) -> Iterator[Path]:
    """The dataset's own files, the archives that hold them, and the sources of VRTs within VRTs."""
    for position, file in enumerate(dataset.files):
        path = Path(re.sub(r"^(/vsi(zip|tar|gzip)/)+|[{}]", "", file) if file.startswith("/vsi") else file)
        yield from [candidate for candidate in (path, *path.parents) if candidate.is_file()][:1]
        if position and depth < 8 and path.suffix.lower() == ".vrt":
            with open_dataset(file) as inner:
                yield from _local_files(inner, depth + 1)
