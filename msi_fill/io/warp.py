"""Bringing a scene onto another grid, one window at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from rasterio._err import CPLE_BaseError
from rasterio.warp import transform
from scipy.interpolate import make_interp_spline

from msi_fill.errors import InputError, UsageError
from msi_fill.grid import Grid
from msi_fill.io.layers import Derived
from msi_fill.io.validity import can_be_padded, can_hold, padding, to_stored
from msi_fill.scene import Block, Scene
from msi_fill.windows import Window

_LATTICE = 32  # pixels between the points that are projected exactly
_MOST_SOURCE_PIXELS = 2048  # a side of what is read at once
_FAR = -1e6  # the place of a point that can't be projected


def align(other: Scene, grid: Grid, *, mask: bool = False) -> Scene | None:
    """`other` on `grid`, or None if it misses the grid. A mask keeps its values; an image is interpolated."""
    if not (other.grid.is_on_earth and grid.is_on_earth):
        other = replace(other, grid=_matching_in_shape(other, grid))
    if not _overlap(other.grid, grid):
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
    shift = _whole_pixel_shift(scene.grid, grid)
    if shift == (0, 0) and scene.grid.window == grid.window:
        return replace(scene, grid=grid)
    shrink = _shrink(scene.grid, grid)
    box = round(shrink) if average and shrink >= 1.5 else 1
    smooth = tuple(scene.spectral) if not shift and (box > 1 or interpolate) else ()
    empty = scene.nodata if scene.nodata is not None and can_hold(scene.dtype, scene.nodata) else 0
    pixels = Warped(scene.pixels, scene.grid, grid, scene.dtype, empty, smooth, box, can_be_padded(scene))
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


def _places(source: Grid, target: Grid, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(2, ...): the source's column and row at these of the target. Pixel corners are whole numbers."""
    xs, ys = target.transform @ (columns, rows)
    if source.crs != target.crs:
        try:
            xs, ys = np.reshape(transform(target.crs, source.crs, xs.ravel(), ys.ravel()), (2, *xs.shape))
        except CPLE_BaseError:  # so far away that the source's projection doesn't reach
            return np.full((2, *xs.shape), _FAR)
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.array(~source.transform @ (xs, ys)), nan=_FAR, posinf=_FAR, neginf=_FAR)


def _whole_pixel_shift(source: Grid, target: Grid) -> tuple[int, int] | None:
    if source.crs != target.crs:
        return None
    corners = np.array([[0.0, target.width, 0], [0, 0, target.height]])
    moved = _places(source, target, *corners) - corners
    shift = np.rint(moved[:, :1])
    return (int(shift[1, 0]), int(shift[0, 0])) if np.abs(moved - shift).max() < 0.01 else None


def _shrink(source: Grid, target: Grid) -> float:
    """How many source pixels make a side of a target pixel."""
    columns, rows = np.array([[0, 1, 0], [0, 0, 1]]) + np.array([[target.width], [target.height]]) / 2
    places = _places(source, target, columns, rows)
    return math.sqrt(abs(np.linalg.det(places[:, 1:] - places[:, :1])))


def _overlap(one: Grid, other: Grid) -> bool:
    def reaches(target: Grid, source: Grid) -> bool:
        samples = np.meshgrid(np.linspace(0.5, target.width - 0.5, 33), np.linspace(0.5, target.height - 0.5, 33))
        columns, rows = _places(source, target, *samples)
        return bool(((columns > 0) & (columns < source.width) & (rows > 0) & (rows < source.height)).any())

    return reaches(one, other) or reaches(other, one)


@dataclass(frozen=True, eq=False)
class Warped(Derived):
    source_grid: Grid
    grid: Grid
    dtype: np.dtype
    empty: float  # the value of what the source doesn't cover
    smooth: tuple[int, ...]  # the bands that are interpolated
    box: int  # the side of the square of source pixels that they are averaged over first
    padded: bool

    def source_window(self, window: Window) -> Window:
        columns, rows = self._lattice(window)[2]
        span = Window(int(rows.min()), int(columns.min()), int(rows.max()) + 1, int(columns.max()) + 1)
        return span.grown(self.box + 5).clipped(self.source_grid.window)

    def _lattice(self, window: Window) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rows and columns around the window, and their places. Fixed to the grid, so that windows agree."""
        if self.source_grid.crs == self.grid.crs:
            rows, columns = np.array([window.top, window.bottom]), np.array([window.left, window.right])
        else:
            rows = np.arange(window.top // _LATTICE * _LATTICE, window.bottom + _LATTICE, _LATTICE)
            columns = np.arange(window.left // _LATTICE * _LATTICE, window.right + _LATTICE, _LATTICE)
        return rows, columns, _places(self.source_grid, self.grid, *np.meshgrid(columns, rows))

    def _centres(self, window: Window) -> np.ndarray:
        """(2, y, x): the source's column and row at the centre of each pixel."""
        rows, columns, places = self._lattice(window)
        places = make_interp_spline(columns, places, k=1, axis=2)(np.arange(window.left, window.right) + 0.5)
        places = make_interp_spline(rows, places, k=1, axis=1)(np.arange(window.top, window.bottom) + 0.5)
        return np.rint(places * 1024) / 1024  # so that a centre on a pixel's edge falls the same way in any window

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        shape = (len(bands), *window.shape)
        block = Block(np.full(shape, self.empty, self.dtype), np.zeros(shape, bool))
        for tile in window.tiles(
            max(_MOST_SOURCE_PIXELS // max(self.box, round(_shrink(self.source_grid, self.grid))), 1)
        ):
            needed = self.source_window(tile)
            if not needed.is_empty:
                part = (slice(None), *tile.within(window))
                self._warp(tile, needed, bands, Block(block.values[part], block.valid[part]))
        return block

    def _warp(self, tile: Window, needed: Window, bands: Sequence[int], out: Block) -> None:
        source = self.source.read(needed, bands)
        nearest, covered = self._nearest(tile, needed)
        smooth = [position for position, band in enumerate(bands) if band in self.smooth]
        if smooth:
            unpadded = ~padding(source.values[smooth]) if self.padded else True
            # OpenCV counts from pixel centres, and centres an even box half a pixel early.
            origin = np.array([needed.left, needed.top])[:, None, None] + 0.5 * (self.box % 2)
            places = (self._centres(tile) - origin).astype(np.float32)
        for position, (values, valid) in enumerate(zip(source.values, source.valid, strict=True)):
            if position in smooth:
                valid = valid & unpadded
            out.valid[position] = covered if valid.all() else covered & nearest(valid)
            if position in smooth:
                blended = to_stored(_blend(values, valid, places, self.box), self.dtype, [self.empty, 0])
                np.copyto(out.values[position], blended, where=out.valid[position])
            else:
                np.copyto(out.values[position], nearest(values), where=covered)

    def _nearest(self, tile: Window, needed: Window):  # type: ignore[no-untyped-def]
        """A function that takes the tile's nearest pixels from a layer of `needed`, and where there are any."""
        to_source = ~self.source_grid.transform @ self.grid.transform
        upright = self.source_grid.crs == self.grid.crs and to_source.b == to_source.d == 0
        if upright:  # rows and columns can be picked apart, which is many times quicker
            columns = self._centres(tile._replace(bottom=tile.top + 1))[0]
            rows = self._centres(tile._replace(right=tile.left + 1))[1]
        else:
            columns, rows = self._centres(tile)
        rows, columns = np.floor(rows).astype(int) - needed.top, np.floor(columns).astype(int) - needed.left
        height, width = needed.shape
        covered = ((rows >= 0) & (rows < height)) & ((columns >= 0) & (columns < width))
        rows, columns = rows.clip(0, height - 1), columns.clip(0, width - 1)
        if upright:
            return (lambda layer: layer.take(columns[0], axis=1).take(rows[:, 0], axis=0)), covered
        flat = rows * width + columns
        return (lambda layer: layer.take(flat)), covered


def _blend(values: np.ndarray, valid: np.ndarray, places: np.ndarray, box: int) -> np.ndarray:
    """One band at `places`, from its valid pixels alone."""
    image = values.astype(np.float32)
    if not valid.all():
        image[~valid] = 0
        size = (box + 2 * (box // 2 + 2) + 1 - box % 2,) * 2
        around = cv2.blur(image, size) / np.maximum(cv2.blur(valid.astype(np.float32), size), 1e-6)
        image = np.where(valid, image, around)
    if box > 1:
        image = cv2.blur(image, (box, box), borderType=cv2.BORDER_REPLICATE)
    kernel = cv2.INTER_LINEAR if box > 1 else cv2.INTER_CUBIC
    return cv2.remap(image, places[0], places[1], kernel, borderMode=cv2.BORDER_REPLICATE)
