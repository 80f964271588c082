"""Where a scene's pixels lie on the ground."""

from dataclasses import dataclass

from affine import Affine
from rasterio.crs import CRS

from msi_fill.windows import Window


@dataclass(frozen=True)
class Grid:
    height: int
    width: int
    transform: Affine
    crs: CRS | None

    @property
    def window(self) -> Window:
        return Window(0, 0, self.height, self.width)

    @property
    def pixel_size(self) -> float:
        """Metres on the ground; 10 without a CRS."""
        return abs(self.transform.a) if self.crs and self.crs.is_projected else 10.0

    def crop(self, window: Window) -> "Grid":
        return Grid(*window.shape, self.transform * Affine.translation(window.left, window.top), self.crs)
