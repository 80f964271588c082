"""Carrying a residual from known pixels into gaps: nearby along the guides' edges, and far as a smooth drift.

The first is a screened Laplace equation with a weight on each link, solved coarse to fine for all bands at once.
Multigrid libraries take one band at a time, and their set-up alone costs more than this whole solve.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from msi_fill.core.grid import Window
from msi_fill.core.patch import grow

SCREENING = 4e-4  # with typical links, values fade over some 30 pixels
DIRECT = 1500  # unknowns that are solved exactly
SMALL = 512 * 512  # a window that can afford one more sweep
NEAR = 16  # in a larger one, the pixels this far from the rim are swept, and deeper ones keep the coarser solution
SWEEPS = 3  # on the finest level; each coarser one has a quarter of the pixels, and gets more
OVERRELAXATION = 1.45
CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
FINEST = 64  # pixels: the smallest scale of the drift
SUPPORT = 0.25  # a neighbourhood of that size counts half when this clear; wider ones hold more pixels


@dataclass(frozen=True)
class Links:
    """How freely values pass from each (y, x) pixel to its neighbour. The last column and the last row hold 0."""

    right: np.ndarray
    down: np.ndarray

    @staticmethod
    def even(shape: tuple[int, ...]) -> "Links":
        right, down = np.full((2, *shape), 0.4, np.float32)
        right[:, -1] = down[-1] = 0
        return Links(right, down)

    def among(self, pixels: np.ndarray) -> "Links":
        return Links(self.right * (pixels & np.roll(pixels, -1, 1)), self.down * (pixels & np.roll(pixels, -1, 0)))

    def neighbours(self, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For flat indexes, (5, n) indexes and weights: four neighbours, then the pixel itself with no weight."""
        width = self.right.shape[1]
        others = at + np.array([[1], [-1], [width], [-width], [0]], at.dtype)
        weights = np.zeros(others.shape, np.float32)
        for row, (links, source) in enumerate([(self.right, 4), (self.right, 1), (self.down, 4), (self.down, 3)]):
            weights[row] = links.ravel()[others[source]]  # before the first row or column, this finds the zeros
        return others, weights


def spread(values: np.ndarray, at: np.ndarray, known: np.ndarray, links: Links, to: np.ndarray) -> np.ndarray:
    """(pixel, channel) at the flat indexes `to`, from values `at` sorted ones: all known pixels by a gap, or more."""
    gap = ~known
    rim = np.flatnonzero(gap & cv2.dilate(known.view(np.uint8), CROSS).view(bool))
    if not len(rim):
        return np.zeros((len(to), values.shape[1]), np.float32)
    others, weights = links.neighbours(rim)
    weights *= known.take(others, mode="clip")
    pull = np.zeros(known.shape, np.float32)
    pull.ravel()[rim] = weights.sum(axis=0)
    loads = _matrix(weights, np.searchsorted(at, others).clip(max=len(at) - 1), len(at)) @ values
    solved, rows = _solve(
        gap, links.among(gap), pull, gap * np.float32(SCREENING), rim, loads, SWEEPS + (gap.size < SMALL)
    )
    return solved.take(rows.take(to), axis=0)


def smoothed(values: np.ndarray, at: np.ndarray, links: Links) -> np.ndarray:
    """The values at sorted flat indexes, each averaged with those of its neighbours that are among them."""
    others, weights = links.neighbours(at)
    rows = np.searchsorted(at, others).clip(max=max(len(at) - 1, 0))
    weights *= at[rows] == others
    weights[-1] = 0.1
    return _matrix(weights / weights.sum(axis=0), rows, len(at)) @ values


def _solve(
    gap: np.ndarray, links: Links, pull: np.ndarray, fade: np.ndarray, rim: np.ndarray, loads: np.ndarray, sweeps: int
) -> tuple[np.ndarray, np.ndarray]:
    """The solution, and a map of each gap pixel's row in it. `loads` act on the flat indexes in `rim`."""
    is_direct = np.count_nonzero(gap) <= DIRECT
    swept = gap if is_direct or gap.size < SMALL else gap & grow(pull > 0, NEAR)
    red = swept.copy()
    red[::2, 1::2] = red[1::2, ::2] = False
    reds = np.count_nonzero(red)
    at = np.concatenate([np.flatnonzero(red), np.flatnonzero(swept & ~red)])
    others, weights = links.neighbours(at)
    diagonal = weights.sum(axis=0) + (pull + fade).take(at)

    if is_direct:
        rows = np.zeros(gap.shape, np.int32)
        rows.ravel()[at] = np.arange(len(at))
        weights[-1] = -diagonal
        load = np.zeros((len(at), loads.shape[1]))
        load[rows.take(rim)] = -loads
        system = _matrix(weights.astype(float), rows.take(others, mode="clip"), len(at))
        system.eliminate_zeros()
        return splu(system.tocsc(), permc_spec="MMD_AT_PLUS_A").solve(load).astype(np.float32), rows

    # A link that is twice as wide and twice as long conducts the same; the way to the rim grows by less.
    coarse_gap, width = _quads(gap), gap.shape[1]
    coarse_rim, merged = np.unique(rim // width // 2 * coarse_gap.shape[1] + rim % width // 2, return_inverse=True)
    merge = sparse.csr_array((np.full(len(rim), 0.6, np.float32), (merged, np.arange(len(rim)))))
    right, down = np.zeros((2, *coarse_gap.shape), np.float32)
    right[:, : width // 2], down[: len(gap) // 2] = _pairs(links.right[:, 1::2], 0) / 2, _pairs(links.down[1::2], 1) / 2
    coarse, coarse_rows = _solve(
        coarse_gap, Links(right, down), 0.6 * _quads(pull), _quads(fade), coarse_rim, merge @ loads, sweeps + 4
    )
    rows = np.ascontiguousarray(coarse_rows.repeat(2, 0).repeat(2, 1)[: len(gap), :width])
    solution = np.concatenate([coarse.take(rows.take(at), axis=0), coarse])
    rows += len(at)
    rows.ravel()[at] = np.arange(len(at))
    others, loaded = rows.take(others, mode="clip"), rows.take(rim)

    # Red-black over-relaxation, in which a pixel keeps a share of its own value.
    scale = np.float32(OVERRELAXATION) / diagonal
    weights *= scale
    weights[-1] = 1 - OVERRELAXATION
    halves = []
    for half, mine in ((slice(reds), loaded < reds), (slice(reds, len(at)), loaded >= reds)):
        step = _matrix(weights[:, half], others[:, half], len(solution))
        halves.append((half, step, loaded[mine], loads[mine] * scale[loaded[mine], None]))
    for _ in range(sweeps):
        for half, step, where, load in halves:
            solution[half] = step @ solution
            solution[where] += load
    return solution, rows


def _matrix(weights: np.ndarray, columns: np.ndarray, width: int) -> sparse.csr_array:
    """One row for each column of the two arrays."""
    starts = np.arange(0, weights.size + 1, len(weights), dtype=np.int32)
    entries = (np.stack(list(array), axis=1).ravel() for array in (weights, columns.astype(np.int32, copy=False)))
    return sparse.csr_array((*entries, starts), shape=(weights.shape[1], width))


def _pairs(layer: np.ndarray, axis: int) -> np.ndarray:
    layer = layer.swapaxes(0, axis)
    summed = layer[::2].copy(order="K")
    summed[: len(layer) // 2] += layer[1::2]
    return summed.swapaxes(0, axis)


def _quads(layer: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(_pairs(_pairs(layer, 0), 1))


@dataclass(frozen=True)
class Drift:
    """The residual's slow change across the scene, such as haze. It reaches the middle of the widest clouds."""

    field: np.ndarray  # (band, row, column)
    area: Window
    cell: int

    @staticmethod
    def fit(residual: np.ndarray, known: np.ndarray, area: Window, cell: int) -> "Drift":
        """From the overview's (band, row, column) residual: each scale explains what the wider ones have left."""
        weight = known.astype(np.float32)
        left = (residual - residual[:, known].mean(axis=1)[:, None, None] if known.any() else residual) * weight
        while cell < FINEST // 2:
            left, weight, cell = np.stack([_quads(band) for band in left]) / 4, _quads(weight) / 4, 2 * cell
        field = np.zeros_like(left)
        sigmas = [FINEST / cell * 2**power for power in range(6)]
        for sigma in reversed([sigma for sigma in sigmas if sigma < max(weight.shape) / 2]):
            support = _blurred(weight + SUPPORT * sigmas[0] / sigma, sigma)
            for explained, band in zip(field, left, strict=True):
                explained += _blurred(band - explained * weight, sigma) / support
        return Drift(field, area, cell)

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


def _blurred(layer: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(layer, (0, 0), sigma, borderType=cv2.BORDER_CONSTANT)
