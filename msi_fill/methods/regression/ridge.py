"""Ridge regression of the scene's bands on the guides' features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from msi_fill.methods.regression.examples import Examples

SHARED = 0.02  # the weight of what a square's pixels have in common, against 1 for how they differ
PENALTIES = (1e-4, 4e-4, 1.6e-3, 6.4e-3, 2.5e-2)
MOST_SQUARES = 16_000


@dataclass(frozen=True)
class Ridge:
    weights: np.ndarray  # (feature, band)
    mean: np.ndarray  # of the features

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """(band, pixel): the departure from the scene's mean."""
        departure = self.weights.T @ features
        departure -= (self.mean @ self.weights)[:, None]
        return departure


def fit_ridges(examples: Examples, folds: Sequence[np.ndarray]) -> tuple[Ridge, list[Ridge]]:
    """One ridge on all usable rows and one on each fold's, with the penalty that does best on the withheld ones."""
    size = examples.inputs.shape[1]
    step = 1 + np.count_nonzero(examples.usable) // (16 * MOST_SQUARES)
    squares = examples.squares(examples.usable, 4)[::step]
    present = examples.usable[squares]
    table = np.concatenate([examples.inputs.take(squares, axis=0), examples.targets.take(squares, axis=0)], axis=2)
    mean = table.sum(axis=(0, 1), dtype=float).astype(np.float32) / present.sum()
    table -= mean
    table *= present[..., None]
    whole, count = _moments(table, present), present.sum()
    # A square that a child mask touches is withheld whole, so the folds' moments follow by subtraction.
    touched = [(present & ~usable[squares]).any(axis=1) for usable in folds]
    withheld = [(_moments(table[rows], present[rows]), present[rows].sum()) for rows in touched]

    def solve(moments: np.ndarray, pixels: int, penalty: float) -> np.ndarray:
        damping = (penalty * pixels + 0.02 * size) * np.eye(size)
        return np.linalg.solve(moments[:size, :size] + damping, moments[:size, size:])

    def loss(penalty: float) -> float:
        total = 0.0
        for moments, pixels in withheld:
            weights = solve(whole - moments, count - pixels, penalty)
            total += (weights * (moments[:size, :size] @ weights - 2 * moments[:size, size:])).sum()
        return total

    penalty = min(PENALTIES, key=loss) if withheld else PENALTIES[1]
    fits = [solve(whole - moments, count - pixels, penalty) for moments, pixels in [(0, 0), *withheld]]
    ridges = [Ridge(weights.astype(np.float32), mean[:size]) for weights in fits]
    return ridges[0], ridges[1:]


def _moments(table: np.ndarray, present: np.ndarray) -> np.ndarray:
    rows = table.reshape(-1, table.shape[2])
    sums = np.ones(table.shape[1], np.float32) @ table / np.sqrt(present.sum(axis=1, keepdims=True), dtype=np.float32)
    return (rows.T @ rows).astype(float) - (1 - SHARED) * (sums.T @ sums).astype(float)
