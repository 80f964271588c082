"""One raster file, local or remote, read through GDAL, with the metadata that its output must carry."""

import os
import re
import threading
import uuid
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import rasterio
from affine import Affine
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning
from rasterio.io import DatasetReader, DatasetWriter

from msi_fill.core.bands import Band
from msi_fill.core.grid import Grid, Window
from msi_fill.core.naming import is_on_network, is_utf8, redact
from msi_fill.core.scene import Block, Pixels, Scene
from msi_fill.errors import InputError, MsiFillError
from msi_fill.sources import remote
from msi_fill.sources.layers import can_hold, not_nodata
from msi_fill.sources.spool import Spooled


class _Silence:
    """Warning filters are global. The first thread in sets ours and the last out removes it, so none waits."""

    def __init__(self) -> None:
        self._turn, self._inside, self._filters = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._turn:
            if not self._inside:
                self._filters.enter_context(warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning))
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._turn:
            self._inside -= 1
            if not self._inside:
                self._filters.close()


_silence = _Silence()


def open_dataset(path: str | Path, mode: str = "r", **options: Any) -> Any:
    with _silence:
        return rasterio.open(path, mode, **options)


Tags = dict[str | None, dict[str, str]]  # by namespace; None is the default one

_FILE_NAMESPACES = {"IMAGE_STRUCTURE", "SUBDATASETS", "DERIVED_SUBDATASETS", "JPEG2000", "RPC"}
_STALE_PREFIXES = ("STATISTICS_", "MSI_FILL_")


@dataclass(frozen=True)
class BandMetadata:
    description: str | None = None
    scale: float = 1.0
    offset: float = 0.0
    unit: str | None = None
    colour: ColorInterp = ColorInterp.undefined
    tags: Tags = field(default_factory=dict)
    palette: dict[int, tuple[int, ...]] | None = None
    file: "RasterPixels | None" = field(default=None, compare=False)  # what the band is read from


@dataclass(frozen=True)
class Metadata:
    bands: tuple[BandMetadata, ...]
    tags: Tags = field(default_factory=dict)
    has_stored_mask: bool = False
    # Control points and RPCs count in the pixels of the grid with this transform.
    transform: Affine = field(default_factory=Affine.identity)
    control_points: tuple[list[GroundControlPoint], Any] = field(default_factory=lambda: ([], None))
    rpcs: Any = None
    item: dict[str, Any] | None = None  # of a scene from a STAC Item, what the Item of its output inherits

    @classmethod
    def of(cls, dataset: DatasetReader) -> "Metadata":
        columns = dataset.descriptions, dataset.scales, dataset.offsets, dataset.units, dataset.colorinterp
        bands = tuple(
            BandMetadata(
                name, scale, offset, unit, colour, _read_tags(dataset, index), _palette(dataset, index, colour)
            )
            for index, (name, scale, offset, unit, colour) in enumerate(zip(*columns, strict=True), 1)
        )
        stored_mask = any(flags in ([MaskFlags.per_dataset], []) for flags in dataset.mask_flag_enums)
        return cls(bands, _read_tags(dataset, 0), stored_mask, dataset.transform, dataset.gcps, dataset.rpcs)

    def select(self, indexes: Sequence[int]) -> "Metadata":
        return replace(self, bands=tuple(self.bands[index] for index in indexes))

    def write(self, dataset: DatasetWriter) -> None:
        """Copy everything to a new dataset with the same bands. Call it before writing pixels."""
        dataset.colorinterp = [band.colour for band in self.bands]
        if any((band.scale, band.offset) != (1, 0) for band in self.bands):
            dataset.scales = [band.scale for band in self.bands]
            dataset.offsets = [band.offset for band in self.bands]
        _write_tags(dataset, 0, self.tags)
        for index, band in enumerate(self.bands, 1):
            _write_tags(dataset, index, band.tags)
            if band.description:
                dataset.set_band_description(index, band.description)
            if band.unit:
                dataset.set_band_unit(index, band.unit)
            if band.palette:
                dataset.write_colormap(index, band.palette)
        self._write_sensor_geometry(dataset)

    def _write_sensor_geometry(self, dataset: DatasetWriter) -> None:
        to_output = ~dataset.transform @ self.transform  # not the identity after --aoi or --resolution
        points, crs = self.control_points
        if points and not dataset.crs:
            moved = [(*reversed(to_output @ (p.col, p.row)), p.x, p.y, p.z, p.id, p.info) for p in points]
            dataset.gcps = [GroundControlPoint(*point) for point in moved], crs
        if self.rpcs:
            rpcs = self.rpcs.to_dict()
            column, row = to_output @ (rpcs["samp_off"] + 0.5, rpcs["line_off"] + 0.5)
            rpcs |= {"samp_off": column - 0.5, "samp_scale": rpcs["samp_scale"] * to_output.a}
            rpcs |= {"line_off": row - 0.5, "line_scale": rpcs["line_scale"] * to_output.e}
            dataset.rpcs = type(self.rpcs)(**rpcs)


def _palette(dataset: DatasetReader, index: int, colour: ColorInterp) -> dict[int, tuple[int, ...]] | None:
    return dataset.colormap(index) if colour == ColorInterp.palette else None


def _read_tags(dataset: DatasetReader, index: int) -> Tags:
    """The tags of band `index`, or of the dataset for 0. XML documents are no key-value pairs, and are left."""
    namespaces = [ns for ns in dataset.tag_namespaces(index) if ns not in _FILE_NAMESPACES and ":" not in ns]
    return {
        ns: {key: text for key, text in dataset.tags(index, ns=ns).items() if not key.startswith(_STALE_PREFIXES)}
        for ns in (None, *namespaces)
    }


def _write_tags(dataset: DatasetWriter, index: int, tags: Tags) -> None:
    for namespace, pairs in tags.items():
        # GDAL's keys ignore case, and these two would be taken for update_tags' own arguments.
        pairs = {key.upper() if key in ("ns", "bidx") else key: text for key, text in pairs.items()}
        dataset.update_tags(index, ns=namespace, **pairs)


MOST_OPEN_FILES = 160
_WINDOW_ROWS = 1200  # with its halo
_UNOPENED = "is not a raster, or is unreachable, truncated or corrupt"
_opened: deque[weakref.ref["RasterPixels"]] = deque()


@contextmanager
def _reporting(problem: str) -> Iterator[None]:
    """Turn GDAL's failures into one line. They have no public base class."""
    try:
        # Without these, a truncated JPEG or PNG reads as if it were whole.
        with rasterio.Env(GDAL_ERROR_ON_LIBJPEG_WARNING=True, GDAL_PNG_WHOLE_IMAGE_OPTIM=False):
            yield
    except (MsiFillError, MemoryError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(redact(f"{problem} ({' '.join(str(cause).split())})")) from None


@dataclass(eq=False)
class RasterPixels(Pixels):
    """Threads take turns on one handle, so that a block that one decoded is in GDAL's cache for the next.

    Neighbouring windows share blocks through their halos, and a whole row of them shares a striped file's strips.
    """

    path: str = field(repr=False)  # a URL may carry a token
    name: str
    nodata: Sequence[float | None]
    dtype: np.dtype
    masked: bool
    urls: tuple[str, ...] = field(default=(), repr=False)  # the file's own, or those of a VRT's sources
    opening: str = field(default_factory=lambda: uuid.uuid4().hex)  # caches are shared within one, never between two

    def __post_init__(self) -> None:
        self._dataset: DatasetReader | None = None
        self._turn = threading.Lock()

    def __reduce__(self) -> tuple:
        return RasterPixels, tuple(getattr(self, each.name) for each in fields(self))

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        return remote.run(lambda: self._read(window, bands), self.path, self.urls, self.name, self.opening)

    def version(self) -> str | None:
        """What changes when a remote file does, found without fetching its pixels. None if nothing tells."""
        stamps = [remote.stamp(url, self.name) for url in self.urls]
        if all(stamps):
            return str(stamps)
        return remote.run(self._block_sizes, self.path, self.urls, self.name, self.opening)

    def _block_sizes(self) -> str | None:
        """Those of a compressed image are as good as a checksum. A mask's are not: a shape may move within a block."""
        with self._reading() as dataset:
            if dataset.driver != "GTiff" or not dataset.compression or self.dtype.itemsize == 1:
                return None
            blocks = [(band, block) for band in dataset.indexes for block, _ in dataset.block_windows(band)]
            return str([dataset.get_tag_item(f"BLOCK_SIZE_{x}_{y}", "TIFF", band) for band, (y, x) in blocks])

    def _read(self, window: Window, bands: Sequence[int]) -> Block:
        indexes = [band + 1 for band in bands]
        ranges = window.ranges
        with self._reading() as dataset:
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

    @contextmanager
    def _reading(self) -> Iterator[DatasetReader]:
        with self._turn, _reporting(f"{self.name} can't be read to its end: it is truncated or corrupt"):
            dataset = self._dataset
            if dataset is None:
                dataset = open_dataset(self.path)
                # A remote GeoTIFF is spooled, and a handle that went on where it had stopped would fetch twice as much.
                if not (self.urls and dataset.driver == "GTiff"):
                    self._keep(dataset)
            try:
                yield dataset
            except Exception:
                self._dataset = None  # another attempt starts afresh
                raise

    def _keep(self, dataset: DatasetReader) -> None:
        self._dataset = dataset
        _opened.append(weakref.ref(self))
        if len(_opened) > MOST_OPEN_FILES and (oldest := _opened.popleft()()):
            oldest._dataset = None  # it closes once its reader, if it has one, is done


class ContainerError(InputError):
    """The file has no bands of its own. Like a netCDF file, it may hold other rasters."""

    subdatasets: Sequence[str] = ()


def open_raster(path: str, name: str, nodata: float | None = None) -> Scene:
    """The file as it is: its bands have the names it gives them, which may be empty, and no roles yet.

    `nodata` is the value that a catalogue declares for it.
    """
    if not is_utf8(path):
        raise InputError(redact(f"{name} has a path that isn't UTF-8, which GDAL can't open; rename it"))
    opening, urls = uuid.uuid4().hex, [path] * is_on_network(path)
    return remote.run(lambda: _open(path, name, nodata, opening), path, urls, name, opening)


def _open(path: str, name: str, nodata: float | None, opening: str) -> Scene:
    with _reporting(f"{name} {_UNOPENED}"), open_dataset(path) as dataset:
        if not dataset.count:
            error = ContainerError(f"{name} holds no raster bands")
            error.subdatasets = dataset.subdatasets
            raise error
        if any(kind.startswith("complex") for kind in dataset.dtypes):
            raise InputError(f"{name} holds complex numbers; convert it to amplitude or dB first")
        if dataset.transform.is_degenerate:
            raise InputError(f"{name} has a geotransform with pixels of no size")
        metadata = Metadata.of(dataset)
        dtype = np.result_type(*dataset.dtypes)
        declared = nodata is not None and (can_hold(dtype, nodata) or dtype.kind == "f")
        empty = (nodata,) * dataset.count if declared else dataset.nodatavals
        files = list(_files(dataset))
        urls = [path] * is_on_network(path) + [file for file in files[1:] if is_on_network(file)]
        pixels = RasterPixels(path, name, empty, dtype, metadata.has_stored_mask, tuple(urls), opening)
        metadata = replace(metadata, bands=tuple(replace(band, file=pixels) for band in metadata.bands))
        grid = Grid(dataset.height, dataset.width, dataset.transform, dataset.crs or None)
        block = dataset.block_shapes[0]
        read = Spooled(pixels, opening, grid.window, block, dtype, dataset.count) if urls else pixels
        scene = Scene(name, grid, tuple(map(_band, metadata.bands)), dtype, empty[0], read, metadata=metadata)
        return replace(scene, files=tuple(_on_disk(files)), cache_bytes=_cache_bytes(dataset, dtype))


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
    name = tags.get("BANDNAME") or band.description or ""
    scale = None if (band.scale, band.offset) == (1, 0) else band.scale  # GDAL gives 1 and 0 for what isn't declared
    if not band.offset and re.fullmatch(r"-?\d+(\.\d*)?", in_tags):
        return Band(name, scale=scale, offset=float(in_tags) * band.scale)
    return Band(name, scale=scale, offset=band.offset or None)


def _files(dataset: DatasetReader, depth: int = 0) -> Iterator[str]:
    """The dataset's own file, its sidecars, and the sources of VRTs within VRTs."""
    for position, file in enumerate(dataset.files):
        yield file
        if position and depth < 8 and file.lower().endswith(".vrt") and not is_on_network(file):
            with open_dataset(file) as inner:
                yield from _files(inner, depth + 1)


def _on_disk(files: Iterable[str]) -> Iterator[Path]:
    """Those of the files that are local, or the archives that hold them."""
    for file in filter(lambda file: not is_on_network(file), files):
        path = Path(re.sub(r"^(/vsi(zip|tar|gzip)/)+|[{}]", "", file) if file.startswith("/vsi") else file)
        yield from [candidate for candidate in (path, *path.parents) if candidate.is_file()][:1]


BASE_BYTES = 256 << 20  # for the blocks that neighbouring windows share


def bounded_cache(scenes: Iterable[Scene]) -> rasterio.Env:
    """A cache just large enough that a row of windows decodes each strip, or JPEG 2000 tile, once."""
    if "GDAL_CACHEMAX" in os.environ:
        return rasterio.Env()
    rows = sum(scene.cache_bytes for scene in scenes)
    return rasterio.Env(GDAL_CACHEMAX=BASE_BYTES + min(rows, psutil.virtual_memory().total // 4))
