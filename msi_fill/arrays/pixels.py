"""Arrays in memory, or in a Dask graph, as a scene's pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed

from msi_fill.arrays.regraph import Reloadable
from msi_fill.bands import Band
from msi_fill.errors import InputError
from msi_fill.grid import Grid
from msi_fill.io.describe import describe, describe_mask
from msi_fill.io.validity import not_nodata
from msi_fill.scene import Block, Pixels, Scene
from msi_fill.tasks import task
from msi_fill.windows import Window

CHUNK = 1024
_KEPT_PIXELS = CHUNK**2  # a date this small is loaded once, and not afresh for each pass


@dataclass(frozen=True, eq=False)
class ArrayPixels(Pixels):
    parts: Sequence[Any]  # (band, y, x) arrays, whose bands follow one another; they may be masked
    nodata: Sequence[float | None]  # of each band
    dtype: np.dtype
    extent: Window  # the part of the grid that they cover

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        layers = [layer for part in self.parts for layer in part[:, *window.within(self.extent)]]
        shape = (len(bands), *window.shape)
        block = Block(np.empty(shape, self.dtype), np.empty(shape, bool))
        for values, valid, band in zip(block.values, block.valid, bands, strict=True):
            stored = np.ma.getdata(layers[band])
            with np.errstate(invalid="ignore"):  # a quality layer's NaN, among integer bands
                values[:] = stored
            valid[:] = not_nodata(stored[None], [self.nodata[band]])[0]
            if np.ma.isMaskedArray(layers[band]):
                valid &= ~np.ma.getmaskarray(layers[band])
        return block


@dataclass(frozen=True, eq=False)
class DaskPixels(ArrayPixels):
    """Tasks read what `staged` loads for them."""

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        return self.staged(window).compute().read(window, bands)

    @cached_property
    def _chunks(self) -> list[np.ndarray]:
        return [part.to_delayed(optimize_graph=False) for part in self.parts]

    @cached_property
    def _loads(self) -> dict[Window, Delayed]:
        return {}

    def staged(self, window: Window) -> Delayed:
        if window not in self._loads:  # every date of a cube that this one helps asks for the same windows
            self._loads[window] = self._load_task(window)
        return self._loads[window]

    def _load_task(self, window: Window) -> Delayed:
        chunks, cuts = [], []
        for part, every in zip(self.parts, self._chunks, strict=True):
            rows, row_cuts = _touched(part.chunks[1], window.top, window.bottom)
            columns, column_cuts = _touched(part.chunks[2], window.left, window.right)
            chunks.append(every[:, rows, columns].tolist())
            cuts.append((row_cuts, column_cuts))
        return task(_load, chunks, tuple(cuts), ArrayPixels((), self.nodata, self.dtype, window))

    def after(self, gate: Any) -> Pixels:
        if np.prod(self.extent.shape) <= _KEPT_PIXELS:
            return self
        return replace(self, parts=[part.after(gate) for part in self._reloadable])

    @cached_property
    def _reloadable(self) -> list[Reloadable]:
        return list(map(Reloadable, self.parts))


def _touched(sizes: Sequence[int], start: int, stop: int) -> tuple[slice, list[slice]]:
    """The chunks that hold `start` to `stop` along one axis, and the piece of each."""
    edges = np.cumsum([0, *sizes])
    first, last = np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges, stop, "left")
    return slice(first, last), [slice(max(start - edge, 0), stop - edge) for edge in edges[first:last]]


def _load(chunks: list, cuts: tuple, hollow: ArrayPixels) -> ArrayPixels:
    parts = []
    for groups, (row_cuts, column_cuts) in zip(chunks, cuts, strict=True):
        for group in groups:
            join = np.ma.concatenate if np.ma.isMaskedArray(group[0][0]) else np.concatenate
            strips = [
                join([chunk[:, rows, columns] for chunk, columns in zip(row, column_cuts, strict=True)], axis=2)
                for row, rows in zip(group, row_cuts, strict=True)
            ]
            parts.append(join(strips, axis=1) if len(strips) > 1 else strips[0])
    return replace(hollow, parts=parts)


@dataclass(frozen=True)
class Stack:
    """One date's arrays, and what their labels say."""

    name: str
    parts: Sequence[Any]
    bands: Sequence[Band]  # names and declared scales only
    nodata: Sequence[float | None]
    grid: Grid

    @property
    def is_lazy(self) -> bool:
        return any(map(dask.is_dask_collection, self.parts))

    @property
    def dtypes(self) -> list[np.dtype]:
        return [part.dtype for part in self.parts for _ in range(len(part))]

    def image(self, names: Sequence[str] | None, *, history: bool, in_graph: bool) -> Scene:
        """As a scene or history. It has the type and nodata of its spectral bands, whatever those of the others."""
        every = range(len(self.bands))
        scene = describe(self._scene(every, in_graph), names, history=history, peek=not self.is_lazy)
        if len(self.parts) == 1:
            return scene
        return describe(self._scene(scene.spectral, in_graph), [band.name for band in scene.bands], peek=False)

    def mask(self, in_graph: bool) -> Scene:
        parts = [part.astype(np.uint8) if part.dtype == bool else part for part in self.parts]
        return describe_mask(replace(self, parts=parts)._scene(range(len(self.bands)), in_graph))

    def _scene(self, leading: Sequence[int], in_graph: bool) -> Scene:
        if odd := [part.dtype for part in self.parts if part.dtype.kind not in "iuf"]:
            raise InputError(f"{self.name} holds {odd[0]}, and must hold integers or floats")
        if not all(part.size for part in self.parts):
            raise InputError(f"{self.name} is empty")
        dtype = np.result_type(*(self.dtypes[band] for band in leading))
        pixels = ArrayPixels(self.parts, self.nodata, dtype, self.grid.window)
        if in_graph or self.is_lazy:  # so that a task carries its window, and not the whole array
            pixels = DaskPixels(list(map(_chunked, self.parts)), self.nodata, dtype, self.grid.window)
        nodata = self.nodata[leading[0]] if self.dtypes[leading[0]] == dtype else None
        return Scene(self.name, self.grid, tuple(self.bands), dtype, nodata, pixels)


def _chunked(part: Any) -> da.Array:
    return part if dask.is_dask_collection(part) else da.from_array(part, (-1, CHUNK, CHUNK), name=False, asarray=False)
