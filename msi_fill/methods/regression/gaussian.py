"""One shared covariance that answers every pattern of missing channels."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Gaussian:
    mean: np.ndarray
    covariance: np.ndarray

    @staticmethod
    def fit(values: np.ndarray, known: np.ndarray) -> "Gaussian":
        """From (pixel, channel) values with holes."""
        mean = (values * known).sum(axis=0, dtype=float) / np.maximum(known.sum(axis=0), 1)
        centred = (values - mean) * known
        if known.all():
            return Gaussian(mean, centred.T @ centred / max(len(values), 1))
        whole = known.all(axis=1)
        if np.count_nonzero(whole) > max(20 * len(mean), len(values) / 4):
            return Gaussian.fit(values[whole], known[whole])
        # Covariances taken pair by pair needn't fit together; a few rounds of imputing make them do so.
        counts = known.T.astype(float) @ known
        variances, axes = np.linalg.eigh(centred.T @ centred / np.maximum(counts, 1))
        floor = 2 * max(-variances.min(), 0)
        guess = Gaussian(mean, axes * np.maximum(variances, floor) @ axes.T)
        for _ in range(3):
            completed, unsure = guess._condition(values, known)
            centred = completed - completed.mean(axis=0, dtype=float)
            guess = Gaussian(completed.mean(axis=0, dtype=float), (centred.T @ centred + unsure) / len(values))
        return guess

    def complete(self, values: np.ndarray, known: np.ndarray) -> np.ndarray:
        """The (pixel, channel) values, each unknown one replaced by what the pixel's known ones imply."""
        return self._condition(values, known)[0]

    def doubt(self, known: np.ndarray) -> np.ndarray:
        """For each pixel, the mean variance that is left in its unknown channels, against that of all channels."""
        left = np.zeros(len(known), np.float32)
        for rows in _by_pattern(known):
            unsure = self._condition(np.zeros((1, known.shape[1]), np.float32), known[rows[:1]])[1]
            left[rows] = unsure.trace() / max(np.count_nonzero(~known[rows[0]]), 1)
        return left / np.float32(self.covariance.diagonal().mean() + 1e-12)

    def _condition(self, values: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Also the covariance that is left, summed over the pixels."""
        completed, unsure = values.copy(), np.zeros_like(self.covariance)
        ridge = np.diag(1e-5 * self.covariance.diagonal() + 1e-12)
        mean = self.mean.astype(np.float32)
        for rows in _by_pattern(known):
            have = known[rows[0]]
            if have.all():
                continue
            across = self.covariance[np.ix_(have, ~have)]
            weights = np.linalg.solve((self.covariance + ridge)[np.ix_(have, have)], across)
            part = completed[rows]
            part[:, ~have] = mean[~have] + (part[:, have] - mean[have]) @ weights.astype(np.float32)
            completed[rows] = part
            unsure[np.ix_(~have, ~have)] += len(rows) * (self.covariance[np.ix_(~have, ~have)] - across.T @ weights)
        return completed, unsure


def _by_pattern(known: np.ndarray) -> list[np.ndarray]:
    if not len(known):
        return []
    keys = np.packbits(known, axis=1)
    order = np.lexsort(keys.T)
    return np.split(order, 1 + np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1)))
