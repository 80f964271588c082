"""Pixels made from other pixels: a choice of bands, or the same bands with more of them hidden."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.delayed import delayed

from msi_fill.io.validity import not_nodata
from msi_fill.scene import Block, Pixels, Scene
from msi_fill.windows import Window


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
