"""A quick prediction of one date from another, good enough to tell a cloud from the ground beneath."""

import numpy as np

SAMPLE = 4000
RIDGE = 1e-3


def predict(values: np.ndarray, other: np.ndarray, clear: np.ndarray) -> np.ndarray:
    """`values` (band, y, x) as a linear function of `other`, fitted where both are `clear` and ignoring outliers."""
    picked = np.flatnonzero(clear)
    picked = picked[:: 1 + len(picked) // SAMPLE]
    wanted, given = (array.reshape(len(array), -1)[:, picked].astype(float) for array in (values, other))
    weight = np.ones(len(picked))
    for _ in range(3):
        wanted_mean, given_mean = (np.average(array, 1, weight)[:, None] for array in (wanted, given))
        weighted = (given - given_mean) * weight
        gram = weighted @ (given - given_mean).T
        gram += (RIDGE * np.trace(gram) / len(gram) + 1e-12) * np.eye(len(gram))
        gain = np.linalg.solve(gram, weighted @ (wanted - wanted_mean).T).T
        offset = wanted_mean - gain @ given_mean
        errors = np.abs(wanted - gain @ given - offset)
        miss = (errors / (np.median(errors, axis=1, keepdims=True) + 1e-6)).max(axis=0)
        weight = 1 / (1 + (miss / 4) ** 4)
    prediction = np.tensordot(gain.astype(np.float32), other, 1)
    prediction += offset[..., None].astype(np.float32)
    return prediction
