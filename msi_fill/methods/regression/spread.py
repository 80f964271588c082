"""Carrying values from known pixels into gaps: a screened Laplace equation with a weight on each link.

It is solved coarse to fine for all bands at once. Multigrid libraries take one band at a time, and their set-up
alone costs more than this whole solve.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

SCREENING = 4e-4  # with typical links, values fade over some 30 pixels
DIRECT = 1500  # unknowns that are solved exactly
SWEEPS = 4  # on the finest level; each coarser one has a quarter of the pixels, and gets more
OVERRELAXATION = 1.45


@dataclass(frozen=True)
class Links:
    """How freely values pass from each pixel to its neighbour: `right` is (y, x - 1), `down` is (y - 1, x)."""

    right: np.ndarray
    down: np.ndarray

    @staticmethod
    def even(shape: tuple[int, ...]) -> "Links":
        rows, columns = shape
        return Links(np.full((rows, columns - 1), 0.4, np.float32), np.full((rows - 1, columns), 0.4, np.float32))

    def among(self, pixels: np.ndarray) -> "Links":
        return Links(self.right * (pixels[:, 1:] & pixels[:, :-1]), self.down * (pixels[1:] & pixels[:-1]))

    def neighbours(self, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For flat pixel indexes, (n, 4) neighbours and weights. Past the edge: the pixel itself, with no weight."""
        width = self.down.shape[1]
        right, down = np.pad(self.right, ((0, 0), (0, 1))).ravel(), np.pad(self.down, ((0, 1), (0, 0))).ravel()
        # A negative index wraps round to the padding.
        weights = np.stack([right[at], right[at - 1], down[at], down[at - width]], axis=1)
        return at[:, None] + np.array([1, -1, width, -width], at.dtype) * (weights > 0), weights


def spread(values: np.ndarray, at: np.ndarray, known: np.ndarray, links: Links) -> np.ndarray:
    """(gap pixel, channel), row by row, from values `at` sorted flat indexes that include all known pixels by a gap."""
    gap = ~known
    shore = np.flatnonzero(gap & _beside(known)).astype(np.int32)
    if not len(shore):
        return np.zeros((np.count_nonzero(gap), values.shape[1]), np.float32)
    others, weights = links.neighbours(shore)
    weights *= known.ravel()[others]
    pull = np.zeros(known.shape, np.float32)
    pull.ravel()[shore] = weights.sum(axis=1)
    loads = _matrix(weights, np.searchsorted(at, others).clip(max=len(at) - 1), len(at)) @ values
    solved, rows = _solve(gap, links.among(gap), pull, gap * np.float32(SCREENING), shore, loads, SWEEPS)
    return solved.take(rows[gap], axis=0)


def _solve(
    gap: np.ndarray, links: Links, pull: np.ndarray, fade: np.ndarray, shore: np.ndarray, loads: np.ndarray, sweeps: int
) -> tuple[np.ndarray, np.ndarray]:
    """The solution, and a map of each gap pixel's row in it. `loads` act on the flat indexes in `shore`."""
    height, width = gap.shape
    red = (np.arange(height, dtype=np.uint8)[:, None] + np.arange(width, dtype=np.uint8)) % 2 == 0
    reds = np.count_nonzero(gap & red)
    at = np.concatenate([np.flatnonzero(gap & red), np.flatnonzero(gap & ~red)]).astype(np.int32)
    rows = np.zeros(gap.shape, np.int32)
    rows.ravel()[at] = np.arange(len(at))
    others, weights = links.neighbours(at)
    others = rows.ravel()[others]
    diagonal = weights @ np.ones(4, np.float32) + (pull + fade).ravel()[at]
    loaded = rows.ravel()[shore]

    if len(at) <= DIRECT:
        system = sparse.diags_array(diagonal) - _matrix(weights, others, len(at))
        load = np.zeros((len(at), loads.shape[1]))
        load[loaded] = loads
        return splu(system.astype(float).tocsc(), permc_spec="MMD_AT_PLUS_A").solve(load).astype(np.float32), rows

    def parents(flat: np.ndarray) -> np.ndarray:
        return flat // width // 2 * ((width + 1) // 2) + flat % width // 2

    # A link that is twice as wide and twice as long conducts the same; the way to the shore grows by less.
    coarse_shore, merged = np.unique(parents(shore), return_inverse=True)
    merge = sparse.csr_array((np.full(len(shore), 0.6, np.float32), (merged, np.arange(len(shore)))))
    coarse_links = Links(_pairs(links.right[:, 1::2], 0) / 2, _pairs(links.down[1::2], 1) / 2)
    coarse, coarse_rows = _solve(
        _quads(gap), coarse_links, 0.6 * _quads(pull), _quads(fade), coarse_shore, merge @ loads, sweeps + 4
    )
    solution = coarse.take(coarse_rows.ravel()[parents(at)], axis=0)

    # Red-black over-relaxation. A fifth entry in each row keeps the pixel's own share.
    scale = np.float32(OVERRELAXATION) / diagonal
    weights = np.column_stack([weights * scale[:, None], np.full(len(at), 1 - OVERRELAXATION, np.float32)])
    others = np.column_stack([others, np.arange(len(at), dtype=np.int32)])
    halves = []
    for half, mine in ((slice(reds), loaded < reds), (slice(reds, None), loaded >= reds)):
        step = _matrix(weights[half], others[half], len(at))
        halves.append((half, step, loaded[mine], loads[mine] * scale[loaded[mine], None]))
    for _ in range(sweeps):
        for half, step, where, load in halves:
            solution[half] = step @ solution
            solution[where] += load
    return solution, rows


def _matrix(weights: np.ndarray, columns: np.ndarray, width: int) -> sparse.csr_array:
    starts = np.arange(0, weights.size + 1, weights.shape[1], dtype=np.int32)
    return sparse.csr_array((weights.ravel(), columns.ravel(), starts), shape=(len(weights), width))


def _pairs(layer: np.ndarray, axis: int) -> np.ndarray:
    layer = layer.swapaxes(0, axis)
    summed = layer[::2].copy(order="K")
    summed[: len(layer) // 2] += layer[1::2]
    return summed.swapaxes(0, axis)


def _quads(layer: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(_pairs(_pairs(layer, 0), 1))


def _beside(pixels: np.ndarray) -> np.ndarray:
    padded = np.pad(pixels, 1)
    return padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]
