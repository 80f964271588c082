"""A quick prediction of one date from another, good enough to tell a cloud from the ground beneath."""

from dataclasses import dataclass

import numpy as np

RIDGE = 1e-3
ROUNDS = 3
OUTLIER = 4  # median errors


@dataclass(frozen=True)
class Line:
    gain: np.ndarray
    offset: np.ndarray

    def predict(self, given: np.ndarray) -> np.ndarray:
        """From the other date's (band, ...) values."""
        prediction = np.tensordot(self.gain, given, 1)
        prediction += self.offset.reshape(-1, *[1] * (given.ndim - 1))
        return prediction


def fit(wanted: np.ndarray, given: np.ndarray) -> Line:
    """One date's (band, pixel) values as a linear function of another's, ignoring outliers."""
    wanted, given = wanted.astype(float), given.astype(float)
    weight = np.ones(wanted.shape[1])
    for _ in range(ROUNDS):
        wanted_mean, given_mean = (array @ weight[:, None] / weight.sum() for array in (wanted, given))
        weighted = (given - given_mean) * weight
        gram = weighted @ (given - given_mean).T
        gram += (RIDGE * np.trace(gram) / max(len(gram), 1) + 1e-12) * np.eye(len(gram))
        gain = np.linalg.solve(gram, weighted @ (wanted - wanted_mean).T).T
        offset = wanted_mean - gain @ given_mean
        errors = np.abs(wanted - gain @ given - offset)
        miss = (errors / (np.median(errors[:, ::4], axis=1, keepdims=True) + 1e-6)).max(axis=0)
        weight = 1 / (1 + np.square(np.square(miss / OUTLIER)))
    return Line(gain.astype(np.float32), offset.astype(np.float32))
