"""Rectangles of pixels, and how a grid is cut into them."""

from typing import NamedTuple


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
