"""Normalised differences and their means over fields, each with its own `error90`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

LAGS = (1, 2, 4, 8, 16, 32)  # pixels
MOST_FACTORS = 13
MOST_PIXELS = 6000


def error_correlations(parts: Sequence[tuple[np.ndarray, np.ndarray]], names: Sequence[str]) -> dict[str, Any]:
    """The fields of `SelfCheck` that say how errors go together, between bands and across the ground.

    Each part is a (y, x) mask of hidden pixels, and their (pixel, band) errors divided by their `error90`. The dot
    product of two bands' factors is the correlation of their errors. The correlogram has a value for each of `LAGS`.
    """
    step = 1 + sum(len(errors) for _, errors in parts) // MOST_PIXELS
    pooled = np.concatenate([errors[::step] for _, errors in parts])
    spread = np.quantile(np.abs(pooled), 0.9, axis=0) + 1e-12

    def tamed(errors: np.ndarray) -> np.ndarray:
        """The bound is a quantile, so the few largest errors must not decide. A shared bias is kept: it is an error."""
        scaled = errors / spread
        return scaled / np.maximum(np.sqrt(np.square(scaled).mean(axis=1, keepdims=True)), 1)

    pooled = tamed(pooled)
    pooled /= np.linalg.norm(pooled, axis=0) + 1e-12
    variances, vectors = np.linalg.eigh(pooled.T @ pooled)
    factors = (vectors * np.sqrt(variances.clip(0)))[:, ::-1][:, :MOST_FACTORS]

    products, squares = np.zeros((2, len(LAGS)))
    for hidden, errors in parts:
        number = np.full(np.add(hidden.shape, LAGS[-1]), -1)
        rows, columns = np.nonzero(hidden)
        number[rows, columns] = np.arange(len(rows))
        rows, columns, own = rows[:: 2 * step], columns[:: 2 * step], tamed(errors[:: 2 * step])
        for place, lag in enumerate(LAGS):
            for other in (number[rows + lag, columns], number[rows, columns + lag]):
                first, second = own[other >= 0], tamed(errors[other[other >= 0]])
                products[place] += np.vdot(first, second)
                squares[place] += (np.vdot(first, first) + np.vdot(second, second)) / 2
    measured = np.where(squares > 10 * len(names), products / np.maximum(squares, 1e-12), 1)
    return {
        "band_error_factors": dict(zip(names, factors.astype(float).round(3).tolist(), strict=True)),
        "error_correlogram": np.minimum.accumulate(measured.clip(0, 1)).round(3).tolist(),
    }
