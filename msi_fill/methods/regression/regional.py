"""The slow drift of the residual across the scene, such as haze. It ties the windows together, and reaches the
middle of clouds that are wider than a window."""

from dataclasses import dataclass

import cv2
import numpy as np

from msi_fill.core.grid import Window

FINEST = 64  # pixels; spreading deals with anything smaller
DOUBT = 0.25  # the finest neighbourhood is half believed when this clear; wider ones hold more pixels


@dataclass(frozen=True)
class Regional:
    field: np.ndarray  # (band, row, column)
    area: Window
    cell: int

    @staticmethod
    def fit(residual: np.ndarray, known: np.ndarray, area: Window, cell: int) -> "Regional":
        """From the overview's (band, row, column) residual: each scale explains what the wider ones have left."""
        weight = known.astype(np.float32)
        left = (residual - residual[:, known].mean(axis=1)[:, None, None] if known.any() else residual) * weight
        while cell < FINEST // 2:
            left, weight, cell = _halved(left), _halved(weight[None])[0], 2 * cell
        field = np.zeros_like(left)
        sigmas = [FINEST / cell * 2**power for power in range(6)]
        for sigma in reversed([sigma for sigma in sigmas if sigma < max(weight.shape) / 2]):
            inside = _blurred(np.ones_like(weight), sigma)
            support = _blurred(weight, sigma) + DOUBT * sigmas[0] / sigma * inside
            for explained, band in zip(field, left, strict=True):
                explained += _blurred(band - explained * weight, sigma) / support
        return Regional(field, area, cell)

    def near(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """(pixel, band), from the nearest cell."""
        return self.field[:, (rows - self.area.top) // self.cell, (columns - self.area.left) // self.cell].T

    def at(self, window: Window) -> np.ndarray:
        """(band, y, x), by bilinear interpolation."""
        (rows, down), (columns, across) = (
            _interpolation(part, self.cell, size)
            for part, size in zip(window.within(self.area), self.field.shape[1:], strict=True)
        )
        return down @ (self.field[:, rows, columns] @ across.T)


def _interpolation(pixels: slice, cell: int, size: int) -> tuple[slice, np.ndarray]:
    """The cells that the pixels draw on, and a (pixel, cell) matrix of weights."""
    position = np.clip((np.arange(pixels.start, pixels.stop) + 0.5) / cell - 0.5, 0, size - 1)
    cells = np.arange(int(position[0]), min(int(position[-1]) + 2, size))
    return slice(cells[0], cells[-1] + 1), np.maximum(1 - np.abs(position[:, None] - cells), 0).astype(np.float32)


def _halved(layers: np.ndarray) -> np.ndarray:
    padded = np.pad(layers, [(0, 0), *((0, side % 2) for side in layers.shape[1:])])
    return (padded[:, ::2, ::2] + padded[:, 1::2, ::2] + padded[:, ::2, 1::2] + padded[:, 1::2, 1::2]) / 4


def _blurred(layer: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(layer, (0, 0), sigma, borderType=cv2.BORDER_CONSTANT)
