"""The coarse grid that clouds are judged on. Its cells are counted from the scene's corner, whatever the window."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from msi_fill.core.grid import Window

METRES = 30  # on 10 m pixels the detector takes towns for clouds


def cell_size(pixel_size: float) -> int:
    """Pixels along the side of a cell, from a pixel's side in metres."""
    return max(1, int(METRES / pixel_size + 0.3))


@dataclass(frozen=True)
class Cells:
    """The cells under a window of pixels."""

    pixels: Window
    size: int

    @property
    def window(self) -> Window:
        top, left, bottom, right = self.pixels
        return Window(top // self.size, left // self.size, -(-bottom // self.size), -(-right // self.size))

    @property
    def _whole(self) -> Window:
        return Window(*(edge * self.size for edge in self.window))

    def mean(self, layer: np.ndarray) -> np.ndarray:
        """Each cell's float32 mean of a (y, x) layer, whose edge is repeated to complete the outer cells."""
        layer, (rows, columns) = np.asarray(layer, np.float32), self.pixels.margins(self._whole)
        if any((*rows, *columns)):
            layer = cv2.copyMakeBorder(layer, *rows, *columns, cv2.BORDER_REPLICATE)
        return cv2.resize(layer, self.window.shape[::-1], interpolation=cv2.INTER_AREA)

    def known_means(self, bands: Sequence[np.ndarray], known: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each band's mean over the pixels that it knows. A cell with none takes the nearest cell's."""
        means, last = [], None
        for band, has in zip(bands, known, strict=True):
            if has.all() or not has.any():
                means.append(self.mean(band))
                continue
            if last is None or not np.array_equal(has, last):
                last, share = has, self.mean(has)
                empty = (share == 0).view(np.uint8)
                labels = cv2.distanceTransformWithLabels(empty, cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL)[1]
                nearest = np.flatnonzero(share)[labels - 1]
            means.append((self.mean(band * has) / np.maximum(share, 1e-6)).take(nearest))
        return means

    def repeated(self, layer: np.ndarray) -> np.ndarray:
        """Each pixel with its cell's value."""
        return layer.repeat(self.size, axis=1).repeat(self.size, axis=0)[self.pixels.within(self._whole)]

    def enlarged(self, layer: np.ndarray) -> np.ndarray:
        """A float32 layer of cells, interpolated to the pixels."""
        return cv2.resize(layer, self._whole.shape[::-1])[self.pixels.within(self._whole)]
