"""NumPy and Dask arrays as scenes."""

import itertools
import sys
import threading
import uuid
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from affine import Affine

from msi_fill.core.bands import Band
from msi_fill.core.grid import Grid, Window
from msi_fill.core.scene import Block, Pixels, Scene
from msi_fill.errors import InputError
from msi_fill.options import Options
from msi_fill.sources.infer import describe, describe_mask
from msi_fill.sources.layers import not_nodata, only
from msi_fill.sources.masks import named_coding
from msi_fill.sources.spool import spool

CHUNK = 1024


def is_lazy(array: Any) -> bool:
    return isinstance(array, ChunkedDate) or (hasattr(array, "__dask_graph__") and array.__dask_graph__() is not None)


def is_on_cluster(array: Any) -> bool:
    """Whether the array is made from data that was persisted on a Dask cluster."""
    return "distributed" in sys.modules and is_lazy(array) and bool(sys.modules["distributed"].futures_of(array))


@dataclass(frozen=True)
class Stack:
    """One date's arrays, and what their labels say."""

    name: str
    parts: Sequence[Any]  # (band, y, x) arrays, whose bands follow one another; they may be masked or lazy
    bands: Sequence[Band]  # names and declared scales only
    nodata: Sequence[float | None]
    grid: Grid

    @staticmethod
    def bare(array: Any, name: str, nodata: float | None) -> "Stack":
        """From an array with no labels."""
        array = array if is_lazy(array) else np.asanyarray(array)
        if array.ndim not in (2, 3):
            raise InputError(f"{name} has shape {array.shape}, and must be (band, y, x) or (y, x)")
        bands, height, width = (1, *array.shape)[-3:]
        if width <= 16 and min(bands, height) > 32:
            raise InputError(f"{name} has shape {array.shape}; put its bands first, with np.moveaxis(array, -1, 0)")
        grid = Grid(height, width, Affine.identity(), None)
        return Stack(name, [array if array.ndim == 3 else array[None]], [Band("")] * bands, [nodata] * bands, grid)

    @property
    def dtypes(self) -> list[np.dtype]:
        return [part.dtype for part in self.parts for _ in range(len(part))]

    def image(self, options: Options, history: bool = False) -> Scene:
        """As a scene or history. It has the type and nodata of its spectral bands, whatever those of the others."""
        how = {"sensor": options.sensor, "history": history, "peek": not any(map(is_lazy, self.parts))}
        scene = describe(self._scene(range(len(self.bands))), options.bands, **how)
        return scene if len(set(self.dtypes)) == 1 else describe(self.typed_by(scene.spectral), options.bands, **how)

    def typed_by(self, spectral: Sequence[int]) -> Scene:
        """In the type of these bands. A quality layer that this can't hold is also kept apart, in its own."""
        scene = self._scene(spectral, kinds="biuf")
        wider = [n for n, dtype in enumerate(self.dtypes) if not np.can_cast(dtype, scene.dtype)]
        layers = [only(self._scene([n]), n) for n in wider if named_coding(self.bands[n].name)]
        return replace(scene, layer=layers[0]) if layers else scene

    def mask(self, options: Options) -> Scene:
        return describe_mask(self._scene(range(len(self.bands)), kinds="biuf"), options)

    def _scene(self, leading: Sequence[int], kinds: str = "iuf") -> Scene:
        if odd := [part.dtype for part in self.parts if part.dtype.kind not in kinds]:
            raise InputError(f"{self.name} holds {odd[0]}, and must hold integers or floats")
        if not all(all(part.shape) for part in self.parts):
            raise InputError(f"{self.name} is empty")
        dtype = np.result_type(*(self.dtypes[band] for band in leading))
        dtype = np.dtype("uint8") if dtype.kind == "b" else dtype
        parts = [dates_of(p[None])[0] if hasattr(p, "__dask_graph__") else p for p in self.parts]
        nodata = self.nodata[leading[0]] if self.dtypes[leading[0]] == dtype else None
        return Scene(self.name, self.grid, tuple(self.bands), dtype, nodata, ArrayPixels(parts, self.nodata, dtype))


@dataclass(frozen=True, eq=False)
class ArrayPixels(Pixels):
    parts: Sequence[Any]
    nodata: Sequence[float | None]  # of each band
    dtype: np.dtype

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        parts = [part[:, *window.within()] for part in self.parts]
        if len(parts) == 1 and type(parts[0]) is np.ndarray and parts[0].dtype == self.dtype:
            values = parts[0] if list(bands) == list(range(len(parts[0]))) else parts[0][list(bands)]
            return Block(values, not_nodata(values, [self.nodata[band] for band in bands]))
        layers, shape = [layer for part in parts for layer in part], (len(bands), *window.shape)
        block = Block(np.empty(shape, self.dtype), np.empty(shape, bool))
        for values, valid, band in zip(block.values, block.valid, bands, strict=True):
            stored = np.ma.getdata(layers[band])
            with np.errstate(invalid="ignore"):  # a quality layer's NaN, among integer bands
                values[:] = stored
            valid[:] = not_nodata(stored[None], [self.nodata[band]])[0]
            if np.ma.isMaskedArray(layers[band]):
                valid &= ~np.ma.getmaskarray(layers[band])
        return block


def as_array(part: Any) -> Any:
    """One of a stack's parts as a NumPy or Dask array."""
    return part.chunks.array[part.date] if isinstance(part, ChunkedDate) else part


def dates_of(cube: Any) -> list[Any]:
    """Each date of a (time, band, y, x) array. Those of a Dask array share its chunks, so that none loads them anew."""
    if not is_lazy(cube):
        return list(cube)
    chunks = _Chunks(cube, uuid.uuid4().hex)
    return [ChunkedDate(chunks, date) for date in range(len(cube))]


@dataclass(frozen=True, eq=False)
class ChunkedDate:
    """One date of a Dask array, sliced as `[:, rows, columns]` into NumPy arrays."""

    chunks: "_Chunks"
    date: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.chunks.array.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.chunks.array.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: tuple[slice, slice, slice]) -> np.ndarray:
        return self.chunks.read((slice(self.date, self.date + 1), slice(0, len(self)), *key[1:]))[0]


class _Chunks:
    """Computes each of a Dask array's chunks when a task first asks for it, and spools it.

    As a graph's dependencies, every chunk would wait in memory from the survey until its window is filled.
    """

    def __init__(self, array: Any, token: str) -> None:
        self.array, self._token = array, token
        self._starts = [np.cumsum([0, *sizes]).tolist() for sizes in array.chunks]
        self._on_cluster, self._tasks = is_on_cluster(array), array.to_delayed(optimize_graph=False)
        self._loading: dict[tuple[int, ...], threading.Lock] = {}
        self._unspooled: dict[tuple[int, ...], np.ndarray] = {}  # the last chunk for which the disk had no room
        _alive[token] = self

    def __reduce__(self) -> tuple:
        return _revive, (self.array, self._token)

    def read(self, key: Sequence[slice]) -> np.ndarray:
        result = np.empty([part.stop - part.start for part in key], self.array.dtype)
        touched = [
            range(bisect_right(starts, part.start) - 1, bisect_left(starts, part.stop))
            for starts, part in zip(self._starts, key, strict=True)
        ]
        for index in itertools.product(*touched):
            inside, placed = [], []
            for starts, part, chunk in zip(self._starts, key, index, strict=True):
                first, last = max(part.start, starts[chunk]), min(part.stop, starts[chunk + 1])
                inside.append(slice(first - starts[chunk], last - starts[chunk]))
                placed.append(slice(first - part.start, last - part.start))
            piece = self._chunk(index)[tuple(inside)]
            if np.ma.isMaskedArray(piece) and not np.ma.isMaskedArray(result):
                result = np.ma.masked_array(result, False)
            result[tuple(placed)] = piece
        return result

    def _chunk(self, index: tuple[int, ...]) -> np.ndarray:
        with self._loading.setdefault(index, threading.Lock()):
            if kept := spool.get((self._token, index)):
                return np.ma.masked_array(kept[0], kept[1]) if len(kept) > 1 else kept[0]
            if (chunk := self._unspooled.get(index)) is None:
                chunk = np.asanyarray(self._compute(self._tasks[index]))
                parts = [np.ma.getdata(chunk), np.ma.getmaskarray(chunk)] if np.ma.is_masked(chunk) else [chunk]
                if not spool.put((self._token, index), *parts):
                    self._unspooled = {index: chunk}
            return chunk

    def _compute(self, block: Any) -> np.ndarray:
        if not self._on_cluster:
            return block.compute(scheduler="synchronous")
        from distributed import get_worker, worker_client

        try:
            get_worker()
        except ValueError:
            return block.compute()
        with worker_client() as client:  # which frees this task's place on the worker while it waits
            return client.compute(block).result()


_alive: weakref.WeakValueDictionary[str, _Chunks] = weakref.WeakValueDictionary()


def _revive(array: Any, token: str) -> _Chunks:
    """A worker's tasks share one."""
    return _alive.get(token) or _Chunks(array, token)
