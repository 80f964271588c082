"""Writing a scene's image, quality file and extra layers as lossless, tiled GeoTIFFs."""

import errno
import logging
import math
import os
import re
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError

from msi_fill.core.grid import Grid, Window
from msi_fill.core.result import QUALITY_LAYERS, Filled
from msi_fill.core.scene import Scene
from msi_fill.output.publish import Destination, Stage, writing
from msi_fill.sources.raster import open_dataset

BLOCK = 256


class WholeBlocks:
    def __init__(self, extent: Window) -> None:
        self._extent = extent
        self._waiting: dict[Window, tuple[np.ndarray, int]] = {}  # each with the number of pixels that it lacks

    def add(self, window: Window, values: np.ndarray) -> Iterator[tuple[Window, np.ndarray]]:
        """Take a window's (..., y, x) values, and yield the blocks that are now complete. Windows may not overlap."""
        top, left = (edge // BLOCK * BLOCK for edge in (window.top, window.left))
        bottom, right = (math.ceil(edge / BLOCK) * BLOCK for edge in (window.bottom, window.right))
        cover = Window(top, left, bottom, right).clipped(self._extent)
        if cover == window:
            yield window, values
            return
        for block in cover.tiles(BLOCK):
            if block not in self._waiting:
                self._waiting[block] = np.empty(values.shape[:-2] + block.shape, values.dtype), math.prod(block.shape)
            whole, lacking = self._waiting.pop(block)
            part = window.clipped(block)
            whole[..., *part.within(block)] = values[..., *part.within(window)]
            if lacking := lacking - math.prod(part.shape):
                self._waiting[block] = whole, lacking
            else:
                yield block, whole


# Others, such as PROJ's complaints about its database, leave the file whole.
_WRITE_FAILURE = re.compile(r"GDAL signalled an error.*(?i:writ(e|ing)|seek|flush|I/?O error|disk|memory)")
_heard = threading.local()


@contextmanager
def checked(path: Path, size: int = 0) -> Iterator[None]:
    """Raise OSError unless there is room for `size` bytes and GDAL writes to `path` without a failure."""
    disk = shutil.disk_usage(path.parent)
    if disk.total and disk.free < size:  # some network drives report no size at all
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    _listen()
    _heard.failures = failures = []
    try:
        yield
    except (RasterioError, CPLE_BaseError) as error:
        failures.append(str(error.__cause__ or error))
    finally:
        _heard.failures = None
    if failures:
        with path.open("ab") as file:  # GDAL drops the system's reason; a write of our own gets it
            file.write(bytes(1 << 20))
        raise OSError(failures[0])


@cache
def _listen() -> None:
    for name in ("rasterio._err", "rasterio._env"):
        logger = logging.getLogger(name)
        logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))
        logger.addFilter(_note)


def _note(record: logging.LogRecord) -> bool:
    """Passes on only the records that would have been logged without us."""
    failures = getattr(_heard, "failures", None)
    if failures is not None and _WRITE_FAILURE.search(record.getMessage()):
        failures.append(record.getMessage())
    return logging.getLogger("rasterio").isEnabledFor(record.levelno)


_NAMESPACE = "MSI_FILL_PLAIN_TAGS"
_ATTRIBUTE = f' domain="{_NAMESPACE}"'.encode()


def copy_as_cog(source: Path, target: Path, options: Mapping[str, Any], resampling: str) -> None:
    """`options` are those that `source` was created with. It is scratch: its tags are changed."""
    with open_dataset(source, "r+") as dataset:
        for index in dataset.indexes:
            dataset.update_tags(index, ns=_NAMESPACE, **dataset.tags(index))
    rasterio.shutil.copy(
        source,
        target,
        driver="COG",
        level=options["zlevel"],
        predictor="STANDARD" if options["predictor"] == 2 else "NO",
        overview_resampling=resampling,
        copy_src_mdd="YES",
        **{name: options[name] for name in ("compress", "bigtiff", "num_threads")},
    )
    with open_dataset(target) as cog:
        coarsest = len(cog.overviews(1)) - 1 if cog.overviews(1) else None  # its pixels come first
        header_size = int(cog.get_tag_item("BLOCK_OFFSET_0_0", "TIFF", 1, coarsest))
    with target.open("rb+") as file:
        header = file.read(header_size)
        file.seek(0)
        file.write(header.replace(_ATTRIBUTE, b" " * len(_ATTRIBUTE)))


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


class Writer:
    def __init__(
        self, destination: Destination, stage: Stage, scene: Scene, grid: Grid, bands: Sequence[int], threads: int
    ) -> None:
        self._destination, self._stage, self._grid, self._threads = destination, stage, grid, threads
        self._scene, self._bands = scene, list(bands)
        self._spectral = [place for place, index in enumerate(bands) if scene.bands[index].spectral]
        self._files: dict[Path, GeoTiff] = {}
        self._open = ExitStack()
        self.layers: dict[str, Path] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def add(self, filled: Filled) -> None:
        destination = self._destination
        with writing(destination.output):
            if not self._files:
                self._start()
            self._files[destination.output].write(filled.window, filled.values)
            self._write_mask(filled)
            self._files[destination.quality].write(filled.window, filled.quality)
            for name, values in filled.layers.items():
                if name not in self.layers:
                    self.layers[name] = destination.layer(name)
                    self._create(self.layers[name], len(values), values.dtype, np.nan)
                self._files[self.layers[name]].write(filled.window, values)

    def finish(self, tags: Mapping[str, str]) -> None:
        destination = self._destination
        with writing(destination.output):
            for path, file in self._files.items():
                has_classes = path == destination.quality or len(self._spectral) < len(self._bands)
                resampling = "nearest" if has_classes else "average"
                file.finish(tags, overviews=resampling if destination.cog else None)

    def _start(self) -> None:
        scene = self._scene
        image = self._create(self._destination.output, len(self._bands), scene.dtype, scene.nodata).dataset
        if scene.metadata is None:
            image.descriptions = [scene.bands[index].name for index in self._bands]
        else:
            scene.metadata.select(self._bands).write(image)
        quality = self._create(self._destination.quality, len(QUALITY_LAYERS), np.dtype("float32"), np.nan).dataset
        quality.descriptions = QUALITY_LAYERS

    def _create(self, path: Path, count: int, dtype: np.dtype, nodata: float | None) -> GeoTiff:
        file = GeoTiff(self._stage.path(path), self._grid, count, dtype, nodata, self._threads)
        self._files[path] = self._open.enter_context(file)
        return file

    def _write_mask(self, filled: Filled) -> None:
        """GeoTIFF stores one mask for all bands. Without nodata, it alone can mark a band that is left empty."""
        scene = self._scene
        had_mask = scene.metadata is not None and scene.metadata.has_stored_mask
        if scene.nodata is None or had_mask:
            valid = filled.valid[self._spectral or slice(None)]
            pixels = valid.all(axis=0) if scene.nodata is None else valid.any(axis=0)
            self._files[self._destination.output].write_mask(filled.window, np.asarray(pixels), always=had_mask)
