"""A pixel's bands from its features alone: the ridge, corrected by the mean of some networks."""

from dataclasses import dataclass

import numpy as np

from msi_fill.methods.learned.network import Network, squashed
from msi_fill.methods.learned.ridge import Ridge

BATCH = 2048  # rows at a time, to stay in the cache


@dataclass(frozen=True)
class Member:
    """A network, and the share of its ridge that it was trained on top of."""

    ridge: Ridge
    ridge_share: float
    network: Network


@dataclass(frozen=True)
class Opinions:
    ridge: np.ndarray  # (pixel, band)
    correction: np.ndarray  # what the networks add to it
    cues: np.ndarray  # (pixel, cue)


@dataclass(frozen=True)
class Predictor:
    ridge: Ridge
    members: tuple[Member, ...]
    loudness: np.ndarray
    kinds: dict[str, slice]
    low: np.ndarray  # bounds on the departure from the scene's mean
    high: np.ndarray

    def __call__(self, rows: np.ndarray) -> Opinions:
        ridge = np.clip(self.ridge(rows), self.low, self.high)
        learned = np.zeros((len(rows), ridge.shape[1] + 1), np.float32)
        if self.members:
            weights = np.mean([member.ridge_share * member.ridge.weights for member in self.members], axis=0)
            for start in range(0, len(rows), BATCH):
                inputs = squashed(rows[start : start + BATCH], self.loudness)
                for member in self.members:
                    learned[start : start + BATCH] += member.network(inputs)
            learned /= len(self.members)
            learned[:, :-1] += np.clip(Ridge(weights, self.ridge.mean)(rows), self.low, self.high) - ridge
        return Opinions(ridge, learned[:, :-1], np.column_stack([learned[:, -1], self._cues(rows)]))

    def _cues(self, rows: np.ndarray) -> np.ndarray:
        """The kind of ground, and how unusual and how rough it is."""
        means = np.zeros((rows.shape[1], 3), np.float32)
        for column, kind in enumerate(("tone", "broad", "neighbour")):
            part = means[self.kinds[kind], column]
            part[:] = 1 / max(len(part), 1)
        ground, tone = np.zeros((len(rows), 4), np.float32), rows[:, self.kinds["tone"]][:, :4]
        ground[:, : tone.shape[1]] = np.clip(tone, -3, 3)
        return np.column_stack([0.5 * np.log(np.square(rows) @ means + 0.05), ground])
