"""Bringing a scene onto another grid, one window at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from msi_fill.errors import InputError, UsageError
from msi_fill.grid import Grid
from msi_fill.io.gridmap import GridMap
from msi_fill.io.layers import Derived, Unread
from msi_fill.io.validity import can_be_padded, can_hold, padding, to_stored
from msi_fill.scene import Block, Scene
from msi_fill.windows import Window

_MOST_SOURCE_PIXELS = 2048  # a side of what is read at once


def align(other: Scene, grid: Grid, *, mask: bool = False) -> Scene | None:
    """`other` on `grid`, or None if it misses the grid. A mask keeps its values; an image is interpolated."""
    if not (other.grid.is_on_earth and grid.is_on_earth):
        other = replace(other, grid=_matching_in_shape(other, grid))
    if not (GridMap(other.grid, grid).meets() or GridMap(grid, other.grid).meets()):
        return None
    return resample(other, grid, average=not mask, interpolate=not mask)


def at_resolution(scene: Scene, metres: float | None) -> Scene:
    """The scene with pixels of this size: averaged if they are larger than its own, repeated if smaller."""
    return resample(scene, coarsened(scene.grid, metres))


def coarsened(grid: Grid, metres: float | None) -> Grid:
    if metres is not None and not 0 < metres < math.inf:
        raise UsageError(f"--resolution is a pixel size in metres, above zero; got {metres}")
    return grid if metres is None else grid.at_resolution(metres)


def resample(scene: Scene, grid: Grid, *, average: bool = True, interpolate: bool = False) -> Scene:
    """The scene on `grid`. Layers that aren't spectral always take the nearest pixel."""
    mapping = GridMap(scene.grid, grid)
    shift = mapping.whole_pixel_shift()
    if shift == (0, 0) and scene.grid.window == grid.window:
        return replace(scene, grid=grid)
    if shift:
        return replace(scene, grid=grid, pixels=Shifted(scene.pixels, scene.with_pixels(Unread()), shift))
    shrink = mapping.shrink()
    box = round(shrink) if average and shrink >= 1.5 else 1
    smooth = tuple(scene.spectral) if box > 1 or interpolate else ()
    empty = scene.nodata if scene.nodata is not None and can_hold(scene.dtype, scene.nodata) else 0
    tile = max(int(_MOST_SOURCE_PIXELS / max(shrink, 1)), 1)
    pixels = Warped(scene.pixels, mapping, scene.dtype, empty, smooth, box, tile, can_be_padded(scene))
    return replace(scene, grid=grid, pixels=pixels)


def _matching_in_shape(other: Scene, grid: Grid) -> Grid:
    own = grid.native or grid
    for candidate in (grid, own):
        if other.grid.window == candidate.window:
            return candidate
    lacking = "the scene" if other.grid.is_on_earth else "it"
    raise InputError(
        f"{other.name} is {other.grid.width}x{other.grid.height} pixels and the scene {own.width}x{own.height}; "
        f"{lacking} has no CRS, so they must match in shape"
    )


@dataclass(frozen=True, eq=False)
class Shifted(Derived):
    """The same pixels, counted from another corner."""

    frame: Scene
    shift: tuple[int, int]

    def source_window(self, window: Window) -> Window:
        return window.moved(*self.shift).clipped(self.frame.grid.window)

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        return self.frame.with_pixels(self.source).read(window.moved(*self.shift), bands)


@dataclass(frozen=True, eq=False)
class Warped(Derived):
    mapping: GridMap
    dtype: np.dtype
    empty: float  # the value of what the source doesn't cover
    smooth: tuple[int, ...]  # the bands that are interpolated
    box: int  # the side of the square of source pixels that they are averaged over first
    tile: int  # the side of what is warped at once
    padded: bool

    def source_window(self, window: Window) -> Window:
        return self.mapping.span(window).grown(2 * self.box + 5).clipped(self.mapping.source.window)

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        shape = (len(bands), *window.shape)
        block = Block(np.full(shape, self.empty, self.dtype), np.zeros(shape, bool))
        for tile in window.tiles(self.tile):
            needed = self.source_window(tile)
            if not needed.is_empty:
                part = (slice(None), *tile.within(window))
                self._warp(tile, needed, bands, Block(block.values[part], block.valid[part]))
        return block

    def _warp(self, tile: Window, needed: Window, bands: Sequence[int], out: Block) -> None:
        source = self.source.read(needed, bands)
        nearest, covered = self.mapping.nearest(tile, needed)
        smooth = [position for position, band in enumerate(bands) if band in self.smooth]
        if smooth:
            spectral = source.values if len(smooth) == len(bands) else source.values[smooth]
            padded = padding(spectral) if self.padded else np.False_
            # OpenCV counts from pixel centres, and centres an even box half a pixel early.
            origin = np.array([needed.left, needed.top])[:, None, None] + 0.5 * (self.box % 2)
            places = (self.mapping.centres(tile) - origin).astype(np.float32)
        for position, (values, valid) in enumerate(zip(source.values, source.valid, strict=True)):
            if position in smooth and padded.any():
                valid = valid & ~padded
            out.valid[position] = covered if valid.all() else covered & nearest(valid)
            if position in smooth:
                avoid = [self.empty, 0] if self.padded else [self.empty or None]
                blended = to_stored(_blend(values, valid, places, self.box), self.dtype, avoid)
                np.copyto(out.values[position], blended, where=out.valid[position])
            else:
                np.copyto(out.values[position], nearest(values), where=covered)


def _blend(values: np.ndarray, valid: np.ndarray, places: np.ndarray, box: int) -> np.ndarray:
    """One band at `places`, from its valid pixels alone."""
    image: np.ndarray = values.astype(np.float32)
    if not valid.all():
        image[~valid] = 0
        size = (2 * box + 3,) * 2  # gaps take the mean of what is valid around them
        around = cv2.blur(image, size) / np.maximum(cv2.blur(valid.astype(np.float32), size), 1e-6)
        image = np.where(valid, image, around)
    if box > 1:
        image = cv2.blur(image, (box, box), borderType=cv2.BORDER_REPLICATE)
    kernel = cv2.INTER_LINEAR if box > 1 else cv2.INTER_CUBIC
    return cv2.remap(image, places[0], places[1], kernel, borderMode=cv2.BORDER_REPLICATE)
