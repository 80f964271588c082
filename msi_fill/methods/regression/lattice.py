"""Keeping the blocks of bands that were enlarged by repeating pixels, as 20 m and 60 m bands often are."""

import numpy as np

FEWEST_PAIRS = 8


def is_blocky(values: np.ndarray, known: np.ndarray) -> bool:
    return _repeats(values, known).mean() > 0.25 if values.shape[1] > 1 else False


def snapped(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """One band with each block at its known value, or else at the mean of its estimates."""
    rows, columns = (
        np.flatnonzero(np.append(True, ~_repeats(v, k))) for v, k in ((values.T, known.T), (values, known))
    )
    weight = np.where(known, np.float32(1e4), np.float32(1))

    def summed(layer: np.ndarray) -> np.ndarray:
        return np.add.reduceat(np.add.reduceat(layer, rows, axis=0), columns, axis=1)

    blocks = summed(values * weight) / summed(weight)
    return blocks.repeat(np.diff(columns, append=values.shape[1]), axis=1).repeat(np.diff(rows, append=len(values)), 0)


def _repeats(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Which columns always equal the one before."""
    both = known[:, 1:] & known[:, :-1]
    return (both.sum(axis=0) >= FEWEST_PAIRS) & ~(both & (values[:, 1:] != values[:, :-1])).any(axis=0)
