"""Bringing a scene onto another grid, and finding an area of interest on it."""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from affine import Affine
from rasterio.crs import CRS

from msi_fill.core.grid import LON_LAT, Grid, Window
from msi_fill.core.scene import Block, Pixels, Scene
from msi_fill.errors import InputError, UsageError
from msi_fill.sources.layers import FILLS, Derived, can_be_padded, can_hold, holds, padding, to_stored

_LATTICE = 32  # pixels between the points that are projected exactly
_FAR = -1e6  # the place of a point that can't be projected


@lru_cache(64)
def _transformer(source: CRS, target: CRS) -> Any:
    """What lies beyond a projection's reach becomes infinite."""
    from pyproj import Transformer  # slow to import, and few runs warp

    return Transformer.from_crs(source.to_wkt(), target.to_wkt(), always_xy=True)


@dataclass(frozen=True)
class GridMap:
    """A place is the source's column and row, with pixel corners at whole numbers. Windows are the target's."""

    source: Grid
    target: Grid

    def places(self, columns: Any, rows: Any) -> np.ndarray:
        """(2, ...): the places of these columns and rows of the target."""
        xs, ys = np.array(self.target.transform @ (columns, rows))
        if self.source.crs != self.target.crs:
            xs, ys = _transformer(self.target.crs, self.source.crs).transform(xs, ys)
        with np.errstate(invalid="ignore"):
            if self.source.crs and self.source.crs.is_geographic:  # it may count longitudes past 180, or from 0
                middle = (self.source.transform @ (self.source.width / 2, self.source.height / 2))[0]
                xs = xs - 360 * np.round((xs - middle) / 360)
            return np.nan_to_num(np.array(~self.source.transform @ (xs, ys)), nan=_FAR, posinf=_FAR, neginf=_FAR)

    def whole_pixel_shift(self) -> tuple[int, int] | None:
        """The source's row and column at the target's corner, if the two share their pixels."""
        if self.source.crs != self.target.crs:
            return None
        corners = np.array([[0.0, self.target.width, 0], [0, 0, self.target.height]])
        moved = self.places(*corners) - corners
        shift = np.rint(moved[:, :1])
        return (int(shift[1, 0]), int(shift[0, 0])) if np.abs(moved - shift).max() < 0.01 else None

    def shrink(self) -> float:
        """How many source pixels make a side of a target pixel."""
        places = self.places(self.target.width / 2 + np.array([0, 1, 0]), self.target.height / 2 + np.array([0, 0, 1]))
        return math.sqrt(abs(np.linalg.det(places[:, 1:] - places[:, :1])))

    def meets(self) -> bool:
        """Whether any of a lattice of the target's pixels lies on the source."""
        samples = (np.linspace(0.5, side - 0.5, 33) for side in (self.target.width, self.target.height))
        columns, rows = self.places(*np.meshgrid(*samples))
        return bool(((columns > 0) & (columns < self.source.width) & (rows > 0) & (rows < self.source.height)).any())

    def span(self, window: Window) -> Window:
        """The source's pixels under the window."""
        columns, rows = self._lattice(window)[2]
        return Window(int(rows.min()), int(columns.min()), int(rows.max()) + 1, int(columns.max()) + 1)

    def centres(self, window: Window) -> np.ndarray:
        """(2, y, x): the place of each pixel's centre."""
        from scipy.interpolate import make_interp_spline  # slow to import, and few runs warp

        rows, columns, places = self._lattice(window)
        places = make_interp_spline(columns, places, k=1, axis=2)(np.arange(window.left, window.right) + 0.5)
        places = make_interp_spline(rows, places, k=1, axis=1)(np.arange(window.top, window.bottom) + 0.5)
        return np.rint(places * 1024) / 1024  # so that a centre on a pixel's edge falls the same way in any window

    def nearest(self, window: Window, read: Window) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
        """A function that picks the window's pixels from a layer of the source's `read`, and which of them it has."""
        to_source = ~self.source.transform @ self.target.transform
        upright = self.source.crs == self.target.crs and to_source.b == to_source.d == 0
        if upright:  # rows and columns can be picked apart, which is many times quicker
            columns = self.centres(window._replace(bottom=window.top + 1))[0]
            rows = self.centres(window._replace(right=window.left + 1))[1]
        else:
            columns, rows = self.centres(window)
        rows, columns = np.floor(rows).astype(int) - read.top, np.floor(columns).astype(int) - read.left
        height, width = read.shape
        covered = ((rows >= 0) & (rows < height)) & ((columns >= 0) & (columns < width))
        rows, columns = rows.clip(0, height - 1), columns.clip(0, width - 1)
        if upright:
            return (lambda layer: layer.take(columns[0], axis=1).take(rows[:, 0], axis=0)), covered
        flat = rows * width + columns
        return (lambda layer: layer.take(flat)), covered

    def _lattice(self, window: Window) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rows and columns around the window, and their places. Fixed to the grid, so that windows agree."""
        if self.source.crs == self.target.crs:
            rows, columns = np.array([window.top, window.bottom]), np.array([window.left, window.right])
        else:
            rows = np.arange(window.top // _LATTICE * _LATTICE, window.bottom + _LATTICE, _LATTICE)
            columns = np.arange(window.left // _LATTICE * _LATTICE, window.right + _LATTICE, _LATTICE)
        return rows, columns, self.places(*np.meshgrid(columns, rows))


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
    if scene.layer:
        scene = replace(scene, layer=resample(placed(scene.layer, scene.grid), grid))
    mapping = GridMap(scene.grid, grid)
    shift = mapping.whole_pixel_shift()
    if shift == (0, 0) and scene.grid.window == grid.window:
        return replace(scene, grid=grid)
    if shift:
        return replace(scene, grid=grid, pixels=Shifted(scene, shift))
    shrink = mapping.shrink()
    box = round(shrink) if average and shrink >= 1.5 else 1
    smooth = tuple(scene.spectral) if box > 1 or interpolate else ()
    empty = scene.nodata if scene.nodata is not None and can_hold(scene.dtype, scene.nodata) else 0
    tile = max(int(_MOST_SOURCE_PIXELS / max(shrink, 1)), 1)
    optical = tuple(scene.spectral[place] for place in scene.optical) if can_be_padded(scene) else ()
    pixels = Warped(scene.pixels, mapping, scene.dtype, empty, smooth, box, tile, optical)
    return replace(scene, grid=grid, pixels=pixels)


def placed(layer: Scene, grid: Grid) -> Scene:
    """Without a CRS, one of a product's files is taken to cover the same ground as the others."""
    if layer.grid.is_on_earth and grid.is_on_earth:
        return layer
    stretch = Affine.scale(grid.width / layer.grid.width, grid.height / layer.grid.height)
    return replace(layer, grid=replace(layer.grid, transform=grid.transform @ stretch, crs=grid.crs))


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
class Shifted(Pixels):
    """The same pixels, counted from another corner."""

    source: Scene
    shift: tuple[int, int]

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        return self.source.read(window.moved(*self.shift), bands)


@dataclass(frozen=True, eq=False)
class Warped(Derived):
    mapping: GridMap
    dtype: np.dtype
    empty: float  # the value of what the source doesn't cover
    smooth: tuple[int, ...]  # the bands that are interpolated
    box: int  # the side of the square of source pixels that they are averaged over first
    tile: int  # the side of what is warped at once
    optical: tuple[int, ...]  # the bands that tell padding, if there can be any

    def source_window(self, window: Window) -> Window:
        return self.mapping.span(window).grown(2 * self.box + 5).clipped(self.mapping.source.window)

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        shape = (len(bands), *window.shape)
        block = Block(np.full(shape, self.empty, self.dtype), np.zeros(shape, bool))
        tiles = window.tiles(self.tile)
        while tiles:
            needed = self.source_window(tile := tiles.pop())
            # Across the seam of a map of the whole world, all but a sliver can be had from one side or the other.
            if max(needed.shape) > 4 * _MOST_SOURCE_PIXELS:
                tiles += tile.tiles(-(-max(tile.shape) // 2)) if max(tile.shape) > _LATTICE // 4 else []
            elif not needed.is_empty:
                part = (slice(None), *tile.within(window))
                self._warp(tile, needed, bands, Block(block.values[part], block.valid[part]))
        return block

    def _warp(self, tile: Window, needed: Window, bands: Sequence[int], out: Block) -> None:
        source = self.source.read(needed, bands)
        nearest, covered = self.mapping.nearest(tile, needed)
        smooth = [position for position, band in enumerate(bands) if band in self.smooth]
        if smooth:
            optical = [position for position, band in enumerate(bands) if band in self.optical]
            padded = padding(source.values, optical) if optical else None
            # OpenCV counts from pixel centres, and centres an even box half a pixel early.
            origin = np.array([needed.left, needed.top])[:, None, None] + 0.5 * (self.box % 2)
            places = (self.mapping.centres(tile) - origin).astype(np.float32)
        for position, (values, valid) in enumerate(zip(source.values, source.valid, strict=True)):
            if position in smooth and (fill := holds(values, FILLS) | (padded is not None and padded[position])).any():
                valid = valid & ~fill
            out.valid[position] = covered if valid.all() else covered & nearest(valid)
            if position in smooth:
                avoid = [self.empty, 0] if self.optical else [self.empty or None]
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


Bounds = tuple[float, float, float, float]


def aoi_window(aoi: Any, grid: Grid) -> Window:
    """The pixels inside the area's bounding box.

    `aoi` is GeoJSON (a path, a mapping or anything with `__geo_interface__`), or bounds (four numbers, or a string
    of them). Unless the GeoJSON names a CRS, the numbers are in the scene's CRS, or else longitude and latitude.
    """
    bounds, crs = read_aoi(aoi)
    if crs and not grid.is_on_earth:
        raise InputError("--aoi has a CRS and the scene has none; give bounds in pixels: left,top,right,bottom")
    could_be_degrees = grid.is_on_earth and max(map(abs, bounds[::2])) <= 180 and max(map(abs, bounds[1::2])) <= 90
    for candidate in [crs] if crs else [LON_LAT, grid.crs] if could_be_degrees else [grid.crs]:
        window = _window(bounds, candidate, grid)
        if window and not window.is_empty:
            return window
    xs, ys = grid.transform @ np.array([[0, grid.width], [0, grid.height]])
    covered = ",".join(f"{edge:.10g}" for edge in (min(xs), min(ys), max(xs), max(ys)))
    raise InputError(f"--aoi lies outside the scene, whose bounds (west,south,east,north) are {covered}")


def _window(bounds: Bounds, crs: CRS | None, grid: Grid) -> Window | None:
    west, south, east, north = bounds if crs == grid.crs else _transformer(crs, grid.crs).transform_bounds(*bounds)
    if grid.crs and grid.crs.is_geographic and np.isfinite(west + east):
        east += 360 * (east < west)
        turns = 360 * round(((west + east) / 2 - (grid.transform @ (grid.width / 2, 0))[0]) / 360)
        west, east = west - turns, east - turns
    if not np.isfinite([west, south, east, north]).all():
        return None
    columns, rows = np.round(~grid.transform @ np.array([[west, east, east, west], [south, south, north, north]]), 3)
    top, left = math.floor(rows.min()), math.floor(columns.min())
    bottom, right = max(math.ceil(rows.max()), top + 1), max(math.ceil(columns.max()), left + 1)
    return Window(top, left, bottom, right).clipped(grid.window)


def read_aoi(aoi: Any) -> tuple[Bounds, CRS | None]:
    """The area's bounds, and their CRS if it names one."""
    if isinstance(aoi, str | os.PathLike) and os.path.isfile(aoi):
        try:
            return _geojson_bounds(json.loads(Path(aoi).read_bytes()))
        except (OSError, ValueError) as error:
            raise InputError(f"--aoi {aoi} can't be read as GeoJSON: {error}") from None
    shape = getattr(aoi, "__geo_interface__", aoi)
    try:
        if isinstance(shape, Mapping):
            bounds, crs = _geojson_bounds(shape)
            return bounds, CRS.from_user_input(aoi.crs) if getattr(aoi, "crs", None) else crs
        numbers = re.split(r"[\s,;]+", aoi.strip("[]() ")) if isinstance(aoi, str) else aoi
        west, south, east, north = map(float, numbers)
    except (TypeError, ValueError):
        raise UsageError(f"--aoi is neither a GeoJSON file nor bounds (west,south,east,north): {aoi}") from None
    if not ((west < east or (90 < west <= 180 and -180 <= east < -90)) and south < north):  # or across the antimeridian
        raise UsageError(f"--aoi bounds go west,south,east,north, each minimum before its maximum: {aoi}")
    return (west, south, east, north), None


def _geojson_bounds(document: Any) -> tuple[Bounds, CRS | None]:
    points = np.array(list(_points(document)), float)
    if not points.size or not isinstance(document, Mapping):
        raise ValueError("it holds no geometry")
    named = ((document.get("crs") or {}).get("properties") or {}).get("name")
    (west, south), (east, north) = points.min(axis=0), points.max(axis=0)
    return (west, south, east, north), CRS.from_user_input(named) if named else None


def _points(node: Any) -> Iterator[Any]:
    if isinstance(node, Mapping):
        for key in ("features", "geometry", "geometries", "coordinates"):
            yield from _points(node.get(key))
    elif isinstance(node, list | tuple) and node and isinstance(node[0], int | float):
        yield node[:2]
    elif isinstance(node, list | tuple):
        for child in node:
            yield from _points(child)
