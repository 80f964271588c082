"""Which stored numbers are data, and pixels that are derived from other pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.delayed import delayed
from scipy import ndimage

from msi_fill.core.grid import Window
from msi_fill.core.scene import Block, Pixels, Scene

_UNTAGGED_FILLS = (0, -9999, -32768, 65535, float(np.finfo(np.float32).min))
_SHORTEST_PADDING = 5  # pixels in a row or column


def not_nodata(values: np.ndarray, nodata: Sequence[float | None]) -> np.ndarray:
    """(band, y, x): finite, and not that band's nodata value. May be a read-only view."""
    if values.dtype.kind == "f":
        valid = np.isfinite(values)
    elif any(value is not None for value in nodata):
        valid = np.ones(values.shape, bool)
    else:
        return np.broadcast_to(True, values.shape)
    for band, value in enumerate(nodata):
        if value is not None and can_hold(values.dtype, value):
            valid[band] &= values[band] != values.dtype.type(value)
    return valid


def can_hold(dtype: np.dtype, value: float) -> bool:
    """Whether `value` is a finite number of this type."""
    if dtype.kind == "f":
        return abs(value) <= float(np.finfo(dtype).max) * (1 + 1e-7)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and value == int(value)


def empty_value(nodata: float | None, dtype: np.dtype) -> float:
    """What stands in an entry that is left empty."""
    if nodata is not None:
        return nodata
    return np.nan if dtype.kind == "f" else 0


def can_be_padded(scene: Scene) -> bool:
    """Whether pixels that are 0 in every band are missing. In a plain picture they are black."""
    bands = len(scene.spectral)
    if scene.dtype == np.uint8 and bands <= 3 and not scene.grid.crs:
        return False
    return bands > 1 or scene.nodata is None


def padding(values: np.ndarray) -> np.ndarray:
    """(y, x): pixels that hold zero, or another customary fill value, in every band."""
    first = values[0]
    padded = np.zeros(first.shape, bool)
    for fill in _UNTAGGED_FILLS:
        if can_hold(values.dtype, fill):
            padded |= first == fill
    for band in values[1:]:
        if not padded.any():
            break
        padded &= band == first
    if len(values) == 1 and padded.any():  # with no other band to ask, a lone zero is a dark pixel
        run = np.ones((1, _SHORTEST_PADDING), bool)
        padded = ndimage.binary_opening(padded, run) | ndimage.binary_opening(padded, run.T)
    return padded


def to_stored(numbers: np.ndarray, dtype: np.dtype, avoid: Sequence[float | None]) -> np.ndarray:
    """Floats as `dtype`: rounded, in range, and one step away from the values to avoid."""
    banned = {value for value in avoid if value is not None and can_hold(dtype, value)}
    if dtype.kind == "f":
        stored = np.clip(numbers, np.finfo(dtype).min, np.finfo(dtype).max).astype(dtype)
        for value in map(dtype.type, banned):
            stored[stored == value] = np.nextafter(value, dtype.type(0)) if value else np.finfo(dtype).tiny
        return stored
    low, high = max(np.iinfo(dtype).min, -(2**53)), min(np.iinfo(dtype).max, 2**53)
    stored = np.clip(np.rint(numbers, dtype=np.float32 if dtype.itemsize <= 2 else np.float64), low, high).astype(dtype)
    for value in map(int, banned):
        free = [near for near in (value + 1, value - 1, value + 2, value - 2) if low <= near <= high]
        stored[stored == value] = next((near for near in free if near not in banned), value)
    return stored


@dataclass(frozen=True, eq=False)
class Stacked(Pixels):
    """Each band is one band of some other pixels on the same grid."""

    layers: tuple[tuple[Pixels, int], ...]
    dtype: np.dtype

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        shape = (len(bands), *window.shape)
        block = Block(np.empty(shape, self.dtype), np.empty(shape, bool))
        for position, band in enumerate(bands):
            pixels, index = self.layers[band]
            layer = pixels.read(window, [index])
            block.values[position], block.valid[position] = layer.values[0], layer.valid[0]
        return block


class Unread(Pixels):
    """Stands in for a source that a task doesn't need."""

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        raise LookupError(f"{window} was not staged")


@dataclass(frozen=True, eq=False)
class Derived(Pixels):
    """Pixels computed from a window of `source`, which may be Dask-backed."""

    source: Pixels

    def source_window(self, window: Window) -> Window:
        return window

    def staged(self, window: Window) -> Any:
        needed = self.source_window(window)
        hollow = replace(self, source=Unread())  # a task must not carry the source's whole graph
        if needed.is_empty:
            return hollow
        loaded = self.source.staged(needed)
        return self if loaded is self.source else delayed(hollow.over, pure=False)(loaded)

    def over(self, source: Pixels) -> Pixels:
        return replace(self, source=source)

    def after(self, gate: Any) -> Pixels:
        return self.over(self.source.after(gate))


@dataclass(frozen=True, eq=False)
class UnderAlpha(Derived):
    """Transparent pixels are not data. GDAL applies an alpha band only to files of two or four bands."""

    alpha: int

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        block = self.source.read(window, [*bands, self.alpha])
        return Block(block.values[:-1], block.valid[:-1] & (block.values[-1] != 0))


@dataclass(frozen=True, eq=False)
class ZeroIsNodata(Derived):
    """A product's band files don't declare the nodata value that its specification gives them."""

    spectral: tuple[int, ...]

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        block = self.source.read(window, bands)
        nonzero = not_nodata(block.values, [0 if band in self.spectral else None for band in bands])
        return Block(block.values, block.valid & nonzero)


@dataclass(frozen=True, eq=False)
class Painted(Derived):
    """A mask drawn in a paint program, as one layer of 0 and 1."""

    is_colour: tuple[bool, ...]  # for each band; the other is alpha
    least: int

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        values = self.source.read(window, range(len(self.is_colour))).values
        lit, colours = values >= self.least, np.array(self.is_colour)
        painted = (lit[colours].any(axis=0) & lit[~colours].all(axis=0))[None]
        return Block(painted.astype(values.dtype), np.ones_like(painted))


def only(scene: Scene, index: int) -> Scene:
    """One band of a file, as a scene."""
    pixels = Stacked(((scene.pixels, index),), scene.dtype)
    return replace(scene, bands=(scene.bands[index],), pixels=pixels, metadata=scene.metadata.select([index]))
