"""A pixel's bands from its features alone: the ridge, corrected by the mean of some networks."""

from dataclasses import dataclass

import numpy as np

from msi_fill.methods.regression.network import Network, squashed
from msi_fill.methods.regression.ridge import Ridge

CUES = 8
BATCH = 1024  # pixels at a time, to stay in the cache


@dataclass(frozen=True)
class Member:
    """A network, and the share of its ridge that it was trained on top of."""

    ridge: Ridge
    ridge_share: float
    network: Network


@dataclass(frozen=True)
class Opinions:
    ridge: np.ndarray  # (band, pixel)
    correction: np.ndarray  # what the networks add to it
    cues: np.ndarray  # (cue, pixel)


@dataclass(frozen=True)
class Predictor:
    ridge: Ridge
    members: tuple[Member, ...]
    loudness: np.ndarray
    kinds: dict[str, slice]
    low: np.ndarray  # bounds on the departure from the scene's mean
    high: np.ndarray

    def __call__(self, features: np.ndarray, wanted: np.ndarray | None = None) -> Opinions:
        """From (feature, pixel). The networks skip the pixels that aren't wanted."""
        ridge = self._bounded(self.ridge(features))
        learned = np.zeros((len(ridge) + 1, ridge.shape[1]), np.float32)
        if self.members:
            pixels = np.arange(ridge.shape[1]) if wanted is None else np.flatnonzero(wanted)
            for batch in np.array_split(pixels, 1 + len(pixels) // BATCH):
                inputs = squashed(features.take(batch, axis=1).T, self.loudness)
                learned[:, batch] = np.mean([member.network(inputs) for member in self.members], axis=0).T
            weights = np.mean([member.ridge_share * member.ridge.weights for member in self.members], axis=0)
            learned[:-1] += self._bounded(Ridge(weights, self.ridge.mean)(features)) - ridge
        return Opinions(ridge, learned[:-1], self._cues(features, learned[-1]))

    def _bounded(self, departure: np.ndarray) -> np.ndarray:
        np.maximum(departure, self.low[:, None], out=departure)
        return np.minimum(departure, self.high[:, None], out=departure)

    def _cues(self, features: np.ndarray, expected_error: np.ndarray) -> np.ndarray:
        """The networks' own guess, how unusual and how rough the ground is, and what kind it is."""
        cues = np.zeros((CUES, features.shape[1]), np.float32)
        cues[0] = expected_error
        for cue, kind in zip(cues[1:], ("tone", "broad", "neighbour"), strict=False):
            part = features[self.kinds[kind]]
            cue[:] = 0.5 * np.log(np.einsum("ij,ij->j", part, part) / max(len(part), 1) + 0.05)
        tone = features[self.kinds["tone"]][: CUES - 4]
        np.clip(tone, -3, 3, out=cues[4 : 4 + len(tone)])
        return cues
