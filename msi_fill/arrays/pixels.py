"""Arrays in memory, or in a Dask graph, as a scene's pixels."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from msi_fill.arrays.regraph import Reloadable
from msi_fill.core.grid import Window
from msi_fill.core.scene import Block, Pixels
from msi_fill.engine.tasks import task
from msi_fill.sources.layers import not_nodata

_KEPT_PIXELS = 1024**2  # a date this small is loaded once, and not afresh for each pass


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
    """Tasks read what `staged` loads for them. All parts are cut at the same rows and columns."""

    # Dask visits windows in no spatial order, so chunks that waited for their neighbours' halos would fill the
    # memory. Halos are cut from a second load of the parts, and only those strips wait.
    for_halos: Sequence[da.Array] | None = None

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        return self.staged(window).compute().read(window, bands)

    def staged(self, window: Window) -> Delayed:
        if window not in self._loads:  # every date of a cube that this one helps asks for the same windows
            _, heights, widths = self.parts[0].chunks
            rows, columns = _touched(heights, window.top, window.bottom), _touched(widths, window.left, window.right)
            pieces = [[self._piece(row, column) for column in columns] for row in rows]
            self._loads[window] = task(_load, pieces, ArrayPixels((), self.nodata, self.dtype, window))
        return self._loads[window]

    def after(self, gate: Any) -> Pixels:
        if np.prod(self.extent.shape) <= _KEPT_PIXELS:
            return self
        parts, for_halos = ([part.after(gate, label) for part in self._reloadable] for label in ("core", "halo"))
        return replace(self, parts=parts, for_halos=for_halos)

    def _piece(self, row: "_Cut", column: "_Cut") -> Any:
        """What a window needs of one chunk: its bands with the rows and columns, or a task that gives these."""
        is_strip = self.for_halos is not None and (row.is_thin or column.is_thin)
        chunks = [chunk for part in self._chunks[is_strip] for chunk in part[:, row.chunk, column.chunk]]
        return task(_strip, chunks, row.pixels, column.pixels) if is_strip else [chunks, row.pixels, column.pixels]

    @cached_property
    def _loads(self) -> dict[Window, Delayed]:
        return {}

    @cached_property
    def _chunks(self) -> list[list[np.ndarray]]:
        return [[part.to_delayed(optimize_graph=False) for part in p] for p in (self.parts, self.for_halos or ())]

    @cached_property
    def _reloadable(self) -> list[Reloadable]:
        return list(map(Reloadable, self.parts))


class _Cut(NamedTuple):
    chunk: int
    pixels: slice
    is_thin: bool


def _touched(sizes: Sequence[int], start: int, stop: int) -> list[_Cut]:
    """The chunks that hold `start` to `stop` along one axis, and the piece of each."""
    edges = np.cumsum([0, *sizes]).tolist()
    cuts = []
    for chunk in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
        first, last = max(start - edges[chunk], 0), min(stop - edges[chunk], sizes[chunk])
        cuts.append(_Cut(chunk, slice(first, last), last - first < min(sizes[chunk], stop - start) / 3))
    return cuts


def _strip(chunks: list[np.ndarray], rows: slice, columns: slice) -> list:
    """Copies, since views would keep the chunks alive."""
    return [[chunk[:, rows, columns].copy() for chunk in chunks], slice(None), slice(None)]


def _load(pieces: list[list[list]], hollow: ArrayPixels) -> ArrayPixels:
    parts = []
    for group, first in enumerate(pieces[0][0][0]):
        join = np.ma.concatenate if np.ma.isMaskedArray(first) else np.concatenate
        strips = [join([chunks[group][:, rows, columns] for chunks, rows, columns in row], axis=2) for row in pieces]
        parts.append(join(strips, axis=1) if len(strips) > 1 else strips[0])
    return replace(hollow, parts=parts)
