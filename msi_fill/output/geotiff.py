"""Writing a scene's image, quality file, picture and extra layers as lossless, tiled GeoTIFFs."""

import errno
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise, product
from pathlib import Path
from typing import Any, Self

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.enums import ColorInterp

from msi_fill.core.bands import RGB
from msi_fill.core.grid import Grid, Window
from msi_fill.core.patch import Reason, Source
from msi_fill.core.result import QUALITY_LAYERS, Filled, OutputBand, spare_nodata
from msi_fill.core.scene import Scene
from msi_fill.output.publish import Destination, Stage, writing
from msi_fill.sources.raster import open_dataset

BLOCK = 256
_LOST = "a part of the file was lost"
# The quality layers are mostly runs of one value, which Zstandard packs in a quarter of Deflate's time.
QUALITY_CODEC = {"compress": "zstd", "zstd_level": 1}


class WholeBlocks:
    """Regroups windows into whole blocks, so that none is compressed twice."""

    def __init__(self, extent: Window, side: int = BLOCK) -> None:
        self._extent, self._side = extent, side
        self._waiting: dict[Window, tuple[np.ndarray, int]] = {}  # each with the number of pixels that it lacks

    def add(self, window: Window, values: np.ndarray) -> Iterator[tuple[Window, np.ndarray]]:
        """Take a window's (..., y, x) values, and yield the blocks that are now complete. Windows may not overlap."""
        side = self._side
        top, left = (edge // side * side for edge in (window.top, window.left))
        bottom, right = (math.ceil(edge / side) * side for edge in (window.bottom, window.right))
        cover = Window(top, left, bottom, right).clipped(self._extent)
        if cover == window:
            yield window, values
            return
        for block in cover.tiles(side):
            if block not in self._waiting:
                self._waiting[block] = np.empty(values.shape[:-2] + block.shape, values.dtype), math.prod(block.shape)
            whole, lacking = self._waiting.pop(block)
            part = window.clipped(block)
            whole[..., *part.within(block)] = values[..., *part.within(window)]
            if lacking := lacking - math.prod(part.shape):
                self._waiting[block] = whole, lacking
            else:
                yield block, whole


@contextmanager
def checked(path: Path, size: int = 0) -> Iterator[None]:
    """Raise OSError, with the system's reason, if there is no room for `size` bytes or a library fails to write."""
    disk = shutil.disk_usage(path.parent)
    if disk.total and disk.free < size:  # some network drives report no size at all
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    try:
        yield
    except Exception as error:  # GDAL's and HDF5's errors have no public class of their own
        if path.is_file():
            with path.open("ab") as file:  # they drop the system's reason; a write of our own gets it
                file.write(bytes(1 << 20))
        raise OSError(getattr(error, "strerror", None) or str(error.__cause__ or error)) from error


def copy_as_cog(source: Path, target: Path, options: Mapping[str, Any], resampling: str) -> None:
    """`options` are those that `source` was created with. It is scratch: its tags are changed."""
    with open_dataset(source, "r+") as dataset:
        # Asked for all namespaces, GDAL 3.10 skips the bands' plain tags. XML can't hold this name, so they get none.
        for index in dataset.indexes:
            dataset.update_tags(index, ns="\x01", **dataset.tags(index))
        rasterio.shutil.copy(
            dataset,
            target,
            driver="COG",
            level=options["zlevel"],
            predictor="STANDARD" if options["predictor"] == 2 else "NO",
            overview_resampling=resampling,
            copy_src_mdd="YES",
            **{name: options[name] for name in ("compress", "bigtiff", "num_threads")},
        )
        with open_dataset(target) as cog:
            for _, window in cog.block_windows(1):
                if cog.read(window=window).tobytes() != dataset.read(window=window).tobytes():
                    raise OSError(_LOST)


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
    """One file that takes windows in any order. Any failure to write is an OSError."""

    def __init__(
        self, path: Path, grid: Grid, count: int, dtype: np.dtype, nodata: float | None, threads: int, **codec: Any
    ) -> None:
        self._path = path
        self._options = creation_options(dtype, threads) | codec
        self._extent, self._blocks = grid.window, WholeBlocks(grid.window)
        self._masks: dict[Window, np.ndarray | None] = {}  # a bit a pixel; None where all are valid
        self._needs_mask = False
        self._blank, self._blank_blocks = nodata or 0, set[tuple[int, Window]]()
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
                for block in blocks.tiles(BLOCK):
                    bands = enumerate(whole[:, *block.within(blocks)], 1)
                    self._blank_blocks |= {(band, block) for band, part in bands if self._is_blank(part)}

    def write_mask(self, window: Window, valid: np.ndarray, always: bool) -> None:
        """Unless `always`, the file gets a stored mask only if a pixel is invalid, so all wait until the end."""
        self._masks[window] = None if valid.all() else np.packbits(valid, axis=1)
        self._needs_mask |= always or self._masks[window] is not None

    def finish(self, tags: Mapping[str, str], overviews: str | None, nodata: float | None = None) -> None:
        """Close, check and tag the file. With the name of a resampling for its overviews, it becomes a COG."""
        with checked(self._path):
            self.dataset.close()
            # A session of its own: GDAL's compression threads print errors for a mask of several bands.
            with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), open_dataset(self._path, "r+") as dataset:
                self._check_blocks(dataset)
                dataset.update_tags(**tags)
                if nodata is not None:
                    dataset.nodata = nodata
                for window, valid in self._mask_blocks():
                    dataset.write_mask(valid, window=window.ranges)
            self._check_tags_and_mask(tags)
        if overviews:
            cog = self._path.with_suffix(".cog")
            with checked(cog, self._path.stat().st_size):
                copy_as_cog(self._path, cog, self._options, overviews)
                cog.replace(self._path)
                self._check_tags_and_mask(tags)

    def _is_blank(self, block: np.ndarray) -> bool:
        parts = (block[0, 0], block)  # one pixel nearly always tells
        return all(np.all(np.isnan(part) if math.isnan(self._blank) else part == self._blank) for part in parts)

    def _check_blocks(self, dataset: Any) -> None:
        """GDAL only logs a write that fails in a compression thread or on closing, and reading all back is slow.

        But it appends each block once, and appends a blank for one that it lost. So if the blocks lie end to end, the
        last one with data can be decoded only if no byte before it is missing.
        """

        def span(band: int, block: Window) -> list[int]:
            items = (f"BLOCK_{item}_{block.left // BLOCK}_{block.top // BLOCK}" for item in ("OFFSET", "SIZE"))
            return [int(dataset.get_tag_item(item, "TIFF", band) or 0) for item in items]

        blocks = product(dataset.indexes, self._extent.tiles(BLOCK))
        spans = sorted((*span(band, block), band, block) for band, block in blocks)
        end_to_end = all(first[0] + first[1] == second[0] for first, second in pairwise(spans))
        for *_, band, block in reversed(spans):
            is_blank = self._is_blank(dataset.read(band, window=block.ranges))
            if is_blank != ((band, block) in self._blank_blocks):
                raise OSError(_LOST)
            if end_to_end and not is_blank:
                break

    def _check_tags_and_mask(self, tags: Mapping[str, str]) -> None:
        with open_dataset(self._path) as written:
            masks = (
                (written.read_masks(1, window=window.ranges) > 0) == valid for window, valid in self._mask_blocks()
            )
            if not tags.keys() <= written.tags().keys() or not all(map(np.all, masks)):
                raise OSError(_LOST)

    def _mask_blocks(self) -> Iterator[tuple[Window, np.ndarray]]:
        blocks = WholeBlocks(self._extent)
        for window, bits in self._masks.items() if self._needs_mask else ():
            valid = np.ones(window.shape) if bits is None else np.unpackbits(bits, axis=1, count=window.shape[1])
            yield from blocks.add(window, valid > 0)


def declared_scaling(scene: Scene, kept: Sequence[int], bands: Sequence[OutputBand]) -> list[tuple[float, float]]:
    """Each written band's scale and offset. An Item's may be absent or impossible, so it gets those that were used."""
    from_item = bool(scene.metadata and scene.metadata.item)
    return [
        (band.scale, round(band.offset, 9) + 0) if from_item and band.is_reflectance else scene.bands[index].scaling
        for index, band in zip(kept, bands, strict=True)
    ]


class Picture(GeoTiff):
    """A date in true colour, as an 8-bit COG in which 0 is nodata."""

    def __init__(self, path: Path, grid: Grid, bands: Sequence[OutputBand], threads: int) -> None:
        from msi_fill.output.pictures import TrueColour

        self._colour = TrueColour(bands)
        super().__init__(path, grid, 3, np.dtype("uint8"), 0, threads, photometric="rgb")
        self.dataset.descriptions = RGB

    def add(self, filled: Filled) -> None:
        self.write(filled.window, self._colour(filled))


class Writer:
    """All the GeoTIFFs of one date. `kept` are the indexes of the scene's bands that are written, as `bands`."""

    def __init__(
        self,
        destination: Destination,
        stage: Stage,
        scene: Scene,
        grid: Grid,
        kept: Sequence[int],
        threads: int,
        bands: Sequence[OutputBand],
    ) -> None:
        self._destination, self._stage, self._grid, self._threads = destination, stage, grid, threads
        self._scene, self._kept, self._bands = scene, list(kept), bands
        self._spectral = [place for place, index in enumerate(kept) if scene.bands[index].spectral]
        self._files: dict[Path, GeoTiff] = {}
        self._picture: Picture | None = None
        self._open = ExitStack()
        self._has_empty = self._holds_spare = False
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
            self._files[destination.output].write(filled.window, self._with_nodata(filled))
            self._write_mask(filled)
            self._files[destination.quality].write(filled.window, filled.quality)
            if self._picture:
                self._picture.add(filled)
            for name, values in filled.layers.items():
                if name not in self.layers:
                    self.layers[name] = destination.layer(name)
                    self._create(self.layers[name], len(values), values.dtype, np.nan)
                self._files[self.layers[name]].write(filled.window, values)

    def finish(self, tags: Mapping[str, str]) -> None:
        destination = self._destination
        spare = spare_nodata(self._scene.dtype) if self._has_empty and not self._holds_spare else None
        with writing(destination.output):
            for path, file in self._files.items():
                has_classes = path == destination.quality or len(self._spectral) < len(self._kept)
                resampling = "nearest" if has_classes else "average"
                file.finish(
                    tags, resampling if destination.cog else None, spare if path == destination.output else None
                )
            if self._picture:
                self._picture.finish(tags, "average")

    def _start(self) -> None:
        scene, destination = self._scene, self._destination
        image = self._create(destination.output, len(self._kept), scene.dtype, scene.nodata).dataset
        if scene.metadata is None:
            image.descriptions = [scene.bands[index].name for index in self._kept]
        else:
            scene.metadata.select(self._kept).write(image)
        if scene.metadata and scene.metadata.item:
            image.scales, image.offsets = zip(*declared_scaling(scene, self._kept, self._bands), strict=True)
        roles = [scene.bands[index].role for index in self._kept]
        if set(RGB) <= set(roles) and set(image.colorinterp) <= {ColorInterp.gray, ColorInterp.undefined}:
            colours = {roles.index(role): ColorInterp[role] for role in RGB}
            image.colorinterp = [colours.get(place, ColorInterp.undefined) for place in range(len(roles))]
        quality = self._create(destination.quality, len(QUALITY_LAYERS), np.dtype("float32"), np.nan, **QUALITY_CODEC)
        quality.dataset.descriptions = QUALITY_LAYERS
        if destination.with_picture:
            path = self.layers["picture"] = destination.layer("picture")
            picture = Picture(self._stage.path(path), self._grid, self._bands, self._threads)
            self._picture = self._open.enter_context(picture)

    def _create(self, path: Path, count: int, dtype: np.dtype, nodata: float | None, **codec: Any) -> GeoTiff:
        file = GeoTiff(self._stage.path(path), self._grid, count, dtype, nodata, self._threads, **codec)
        self._files[path] = self._open.enter_context(file)
        return file

    def _with_nodata(self, filled: Filled) -> np.ndarray:
        """The values. If the scene declares no nodata, gaps that are left empty get a value that `finish` declares.

        Where real pixels hold that value too, as white does in a picture, the stored mask alone marks the empty ones.
        """
        values, spare = filled.values, spare_nodata(filled.values.dtype)
        if self._scene.nodata is not None:
            return values
        if values.dtype.kind != "f" and spare in (values.max(), values.min() if spare < 0 else 0):
            self._holds_spare |= bool((filled.valid & (values == spare)).any())
        gaps = (filled.layer("source") == Source.EMPTY.value) & (filled.layer("reason") != Reason.OUTSIDE.value)
        if not gaps.any():
            return values
        self._has_empty = True
        return np.where(gaps & ~filled.valid, values.dtype.type(spare), values)

    def _write_mask(self, filled: Filled) -> None:
        """GeoTIFF stores one mask for all bands."""
        scene = self._scene
        had_mask = scene.metadata is not None and scene.metadata.has_stored_mask
        if scene.nodata is None or had_mask:
            valid = filled.valid[self._spectral if 0 < len(self._spectral) < len(self._kept) else slice(None)]
            pixels = valid.all(axis=0) if scene.nodata is None else valid.any(axis=0)
            self._files[self._destination.output].write_mask(filled.window, np.asarray(pixels), always=had_mask)
