"""Which stored numbers are data, and pixels that are derived from other pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import ndimage

from msi_fill.core.grid import Window
from msi_fill.core.scene import Block, Pixels, Scene

# Customary and often untagged. 65535 is Sentinel-2's mark of saturation, also once it is scaled.
FILLS = (-9999, -10000, -28672, -32768, float(np.finfo(np.float32).min), 65535, 6.5535, 6.4535)
SHIFTED_ZEROS = (-0.1, -0.2, -1000, -2000, 149)  # nodata, once Sentinel-2's or Landsat's scale and offset are applied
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


def holds(band: np.ndarray, marks: Sequence[float]) -> np.ndarray:
    """Where a band holds one of these numbers; just False if its range shows that it holds none."""
    found: Any = np.False_
    if band.size:
        low, high = float(np.fmin.reduce(band, axis=None)), float(np.fmax.reduce(band, axis=None))
        for mark in marks:
            slack = 1e-6 * abs(mark) if mark % 1 else 0
            if low - slack <= mark <= high + slack and (band.dtype.kind == "f" or not slack):
                found = found | ((band >= mark - slack) & (band <= mark + slack) if slack else band == mark)
    return found


def padding(values: np.ndarray, optical: Sequence[int]) -> np.ndarray | None:
    """(band, y, x): the fill of pixels whose `optical` bands all hold the same fill value. None if there is none.

    The other bands, such as radar, may well have data there.
    """
    first = values[optical[0]]
    if len(optical) >= 3 and values.dtype.kind != "u":  # zero, under whatever scale and offset
        padded = (first <= 0) | holds(first, FILLS)
    else:
        padded = holds(first, (0, *FILLS, *SHIFTED_ZEROS[: 4 * (len(optical) > 1)]))
    for band in optical[1:]:
        if not padded.any():
            break
        padded &= values[band] == first
    if len(optical) == 1 and padded.any():  # with no other band to ask, a lone zero is a dark pixel
        run = np.ones((1, _SHORTEST_PADDING), bool)
        padded = ndimage.binary_opening(padded, run) | ndimage.binary_opening(padded, run.T)
    if not padded.any():
        return None
    if len(optical) == len(values):
        return np.broadcast_to(padded, values.shape)
    return np.stack([padded & ((band == first) | holds(band, (0, *FILLS, *SHIFTED_ZEROS))) for band in values])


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
    least, most = (stored.min(), stored.max()) if stored.size else (1, 0)
    for value in (int(value) for value in banned if least <= value <= most):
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
    """Stands in where only a grid matters."""

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        raise LookupError(f"{window} has no pixels")


@dataclass(frozen=True, eq=False)
class Derived(Pixels):
    """Pixels that are computed from those of `source`."""

    source: Pixels


@dataclass(frozen=True, eq=False)
class UnderAlpha(Derived):
    """Transparent pixels are not data. GDAL applies an alpha band only to files of two or four bands."""

    alpha: int

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        block = self.source.read(window, [*bands, self.alpha])
        return Block(block.values[:-1], block.valid[:-1] & (block.values[-1] != 0))


@dataclass(frozen=True, eq=False)
class WithNodata(Derived):
    """A product's band files don't declare the nodata value that its specification gives them."""

    nodata: tuple[float | None, ...]  # of each band

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        block = self.source.read(window, bands)
        return Block(block.values, block.valid & not_nodata(block.values, [self.nodata[band] for band in bands]))


@dataclass(frozen=True, eq=False)
class Picked(Derived):
    """Some of the source's bands."""

    indexes: tuple[int, ...]

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        return self.source.read(window, [self.indexes[band] for band in bands])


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


@dataclass(frozen=True, eq=False)
class Flags(Derived):
    """Layers of 0 and 1 as the bits of one."""

    layers: tuple[int | None, ...]  # for each bit, the source's band

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        bits = [bit for bit, layer in enumerate(self.layers) if layer is not None]
        block = self.source.read(window, [layer for layer in self.layers if layer is not None])
        codes = np.zeros((1, *window.shape), np.uint8)
        for bit, values, valid in zip(bits, block.values, block.valid, strict=True):
            codes |= (valid & (values != 0)).view(np.uint8) << bit
        return Block(codes, np.ones(codes.shape, bool))


@dataclass(frozen=True, eq=False)
class NodataAsValue(Derived):
    """Valid throughout, with what was not valid set to the nodata value."""

    nodata: float | None

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        block = self.source.read(window, bands)
        values, dtype = block.values, block.values.dtype
        if not block.valid.all():
            nodata = self.nodata if self.nodata is not None and can_hold(dtype, self.nodata) else None
            values = np.where(block.valid, values, dtype.type(empty_value(nodata, dtype)))
        return Block(values, np.broadcast_to(True, values.shape))


def only(scene: Scene, *indexes: int) -> Scene:
    """Some bands of a source, as a scene."""
    bands, metadata = tuple(scene.bands[index] for index in indexes), scene.metadata and scene.metadata.select(indexes)
    return replace(scene, bands=bands, pixels=Picked(scene.pixels, tuple(indexes)), metadata=metadata, layer=None)
