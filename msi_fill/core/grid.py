"""Where a scene's pixels lie on the ground, and rectangles of them."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from affine import Affine
from rasterio.crs import CRS
from rasterio.warp import transform


class Window(NamedTuple):
    """Rows `top` to `bottom` and columns `left` to `right`, ends excluded."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def is_empty(self) -> bool:
        return min(self.shape) <= 0

    def grown(self, margin: int) -> "Window":
        return Window(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def moved(self, rows: int, columns: int) -> "Window":
        return Window(self.top + rows, self.left + columns, self.bottom + rows, self.right + columns)

    def clipped(self, other: "Window") -> "Window":
        top, left = max(self.top, other.top), max(self.left, other.left)
        return Window(top, left, min(self.bottom, other.bottom), min(self.right, other.right))

    @property
    def ranges(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The rows and the columns, as rasterio takes them."""
        return (self.top, self.bottom), (self.left, self.right)

    def joined(self, other: "Window") -> "Window":
        top, left = min(self.top, other.top), min(self.left, other.left)
        return Window(top, left, max(self.bottom, other.bottom), max(self.right, other.right))

    def within(self, outer: "Window | None" = None) -> tuple[slice, slice]:
        """Where this window lies in an array that covers `outer`, or the whole grid."""
        top, left, bottom, right = self.moved(-outer.top, -outer.left) if outer else self
        return slice(top, bottom), slice(left, right)

    def margins(self, outer: "Window") -> tuple[tuple[int, int], tuple[int, int]]:
        """The padding that makes this window's array cover `outer`."""
        return (self.top - outer.top, outer.bottom - self.bottom), (self.left - outer.left, outer.right - self.right)

    def tiles(self, size: int) -> list["Window"]:
        """Squares that cover this window, row by row."""
        return [
            Window(top, left, top + size, left + size).clipped(self)
            for top in range(self.top, self.bottom, size)
            for left in range(self.left, self.right, size)
        ]


DEFAULT_PIXEL_SIZE = 10.0
METRES_PER_DEGREE = 111_195
LON_LAT = CRS.from_epsg(4326)


@dataclass(frozen=True)
class Grid:
    height: int
    width: int
    transform: Affine
    crs: CRS | None
    native: "Grid | None" = field(default=None, compare=False)  # the source's own grid, if this one was made coarser

    @property
    def window(self) -> Window:
        return Window(0, 0, self.height, self.width)

    @property
    def is_on_earth(self) -> bool:
        return bool(self.crs and (self.crs.is_projected or self.crs.is_geographic))

    @cached_property
    def pixel_size(self) -> float:
        """Metres on the ground, as the side of a square of the central pixel's area; 10 without a CRS."""
        if not self.is_on_earth:
            return DEFAULT_PIXEL_SIZE * self._side / (self.native or self)._side
        column, row = self.width / 2, self.height / 2
        xs, ys = zip(*(self.transform @ (column + c, row + r) for c, r in ((0, 0), (1, 0), (0, 1))), strict=True)
        lons, lats = transform(self.crs, LON_LAT, xs, ys)
        east = [((lon - lons[0] + 180) % 360 - 180) * math.cos(math.radians(lats[0])) for lon in lons]
        area = abs(east[1] * (lats[2] - lats[0]) - east[2] * (lats[1] - lats[0]))
        ground = math.sqrt(area) * METRES_PER_DEGREE
        # Web Mercator's metres are far from true; UTM's are true enough to keep as the round numbers they are.
        return self._map_metres if self._map_metres and abs(self._map_metres - ground) < 0.02 * ground else ground

    @property
    def nominal_size(self) -> float:
        """The metres that an export was asked for. In degrees, its pixels are that high but narrower."""
        if self.crs and self.crs.is_geographic:
            return abs(self.transform.e) * METRES_PER_DEGREE
        return self._map_metres or self.pixel_size

    @property
    def centre(self) -> tuple[float, float]:
        """Longitude and latitude."""
        x, y = self.transform @ (self.width / 2, self.height / 2)
        (longitude,), (latitude,) = transform(self.crs, LON_LAT, [x], [y])
        return longitude, latitude

    @property
    def _map_metres(self) -> float | None:
        return self._side * self.crs.linear_units_factor[1] if self.crs and self.crs.is_projected else None

    @property
    def _side(self) -> float:
        return math.sqrt(abs(self.transform.determinant))

    def crop(self, window: Window) -> "Grid":
        return Grid(*window.shape, self.transform @ Affine.translation(window.left, window.top), self.crs)

    def at_resolution(self, metres: float) -> "Grid":
        """A grid over the same ground, from the same corner, with pixels of this size."""
        factor = metres / (self._map_metres or self.pixel_size)
        if math.isclose(factor, 1, rel_tol=0.01):
            return self
        height, width = (max(1, round(side / factor)) for side in (self.height, self.width))
        return Grid(height, width, self.transform @ Affine.scale(factor), self.crs, self.native or self)
