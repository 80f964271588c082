"""Where the pixels of one grid lie on another."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from rasterio._err import CPLE_BaseError
from rasterio.warp import transform

from msi_fill.grid import Grid
from msi_fill.windows import Window

_LATTICE = 32  # pixels between the points that are projected exactly
_FAR = -1e6  # the place of a point that can't be projected


@dataclass(frozen=True)
class GridMap:
    """A place is the source's column and row, with pixel corners at whole numbers. Windows are the target's."""

    source: Grid
    target: Grid

    def places(self, columns: Any, rows: Any) -> np.ndarray:
        """(2, ...): the places of these columns and rows of the target."""
        xs, ys = np.array(self.target.transform @ (columns, rows))
        if self.source.crs != self.target.crs:
            try:
                xs, ys = np.reshape(transform(self.target.crs, self.source.crs, xs.ravel(), ys.ravel()), (2, *xs.shape))
            except CPLE_BaseError:  # so far away that the source's projection doesn't reach
                return np.full((2, *xs.shape), _FAR)
        with np.errstate(invalid="ignore"):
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
