"""Learning a Filler from the sample: one member for each child mask, then all of them together."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from msi_fill.core.patch import Sample, grow
from msi_fill.methods.base import Context
from msi_fill.methods.regression.examples import Examples
from msi_fill.methods.regression.features import Features
from msi_fill.methods.regression.filler import SHORE, Filler, Guess
from msi_fill.methods.regression.gaussian import Gaussian
from msi_fill.methods.regression.network import Network, emphasis
from msi_fill.methods.regression.predictor import Member, Predictor
from msi_fill.methods.regression.regional import Regional
from msi_fill.methods.regression.ridge import Ridge, fit_ridges
from msi_fill.methods.regression.spread import Links
from msi_fill.methods.regression.trust import Trust
from msi_fill.methods.regression.tuning import Tuning

# Trains a network, given the examples, the usable rows, the features, the targets and a generator.
Trainer = Callable[[Examples, np.ndarray, Features, np.ndarray, np.random.Generator], Network]

RIDGE_SHARES = (1.0, 0.6)  # members differ in how much they lean on the ridge, so their errors do
TRUST_AXES = 3
FEWEST_TO_TRAIN = 400


@dataclass(frozen=True)
class Fit:
    filler: Filler
    residuals: Gaussian
    unguided: float
    guesses: list[list[Guess | None]]  # for each fold and patch, with the child mask hidden


def fit(sample: Sample, tuning: Tuning, trainer: Trainer | None, context: Context) -> Fit:
    features = Features.fit(sample.patches, tuning)
    examples = Examples.gather(sample.patches, features)
    folds = [examples.without(hidden) for hidden in sample.folds]
    ridge, ridges = fit_ridges(examples, folds)
    learner = _Learner(sample, features, examples, ridge)
    if not len(features.scale) or np.count_nonzero(examples.usable) < FEWEST_TO_TRAIN:
        trainer = None

    def rehearse(index: int) -> tuple[tuple[Member, ...], list[Guess | None]]:
        usable, hidden = (folds[index], sample.folds[index]) if folds else (examples.usable, ())
        own = ridges[index] if folds else ridge
        members: tuple[Member, ...] = ()
        if trainer:
            share = RIDGE_SHARES[index % len(RIDGE_SHARES)]
            targets = examples.targets - learner.mean - share * own(examples.inputs.T).T
            network = trainer(examples, usable, features, targets, context.rng("network", index))
            members = (Member(own, share, network),)
        return members, learner.rehearse(learner.filler(own, members, usable, hidden)[0], hidden)

    with ThreadPoolExecutor(context.threads) as pool:
        members, guesses = zip(*pool.map(rehearse, range(max(len(folds), 1))), strict=True)
    filler, residuals = learner.filler(ridge, sum(members, ()), examples.usable, ())
    unguided = max(float(learner.variance / (residuals.covariance.trace() + 1e-12)), 1.0)
    return Fit(replace(filler, trust=learner.trust(filler.trust, guesses)), residuals, unguided, list(guesses))


class _Learner:
    """What the folds share."""

    def __init__(self, sample: Sample, features: Features, examples: Examples, ridge: Ridge) -> None:
        self.sample, self.features, self.examples = sample, features, examples
        rows = _thinned(examples.usable)
        targets = examples.targets[rows]
        self.mean, self.variance = targets.mean(axis=0), targets.var(axis=0).sum()
        # A linear fit runs wild on objects unlike any that it saw.
        low, high = targets.min(axis=0) - self.mean, targets.max(axis=0) - self.mean
        self.low, self.high = low - 0.05 * (high - low), high + 0.5 * (high - low)
        residual = targets - self.mean - ridge(examples.inputs[rows].T).T
        self.axes = np.linalg.eigh(residual.T @ residual)[1][:, -TRUST_AXES:]
        seen = sample.overview.scene.seen & (sample.overview.guided | (not sample.overview.guides))
        self.coarse = list(features.tiles(sample.overview, seen, Links.even(seen.shape)))

    def filler(
        self, ridge: Ridge, members: tuple[Member, ...], usable: np.ndarray, hidden: Sequence[np.ndarray]
    ) -> tuple[Filler, Gaussian]:
        loudness = emphasis(self.features) if members else self.features.scale
        predictor = Predictor(ridge, members, loudness, self.features.kinds, self.low, self.high)
        rows = _thinned(usable)
        opinions, trust = predictor(self.examples.inputs[rows].T.copy()), Trust(0.0)
        residual = self.examples.targets[rows] - trust.blend(opinions.ridge, opinions.correction, 0.0).T
        mean = residual.mean(axis=0)
        residual -= mean
        trust = Trust(float(np.median(np.sqrt(np.square(residual).mean(axis=1)))) + 1e-5)
        filler = Filler(self.features, predictor, mean, self._regional(predictor, hidden), trust)
        return filler, Gaussian(np.zeros(len(mean)), residual.T.astype(float) @ residual / len(residual))

    def _regional(self, predictor: Predictor, hidden: Sequence[np.ndarray]) -> Regional:
        sample = self.sample
        residual = sample.overview.scene.values.copy()
        known = np.zeros(residual.shape[1:], bool)
        for tile in self.coarse:
            opinions = predictor(tile.features, tile.wanted)
            residual[:, *tile.window.within()] -= (opinions.ridge + opinions.correction).reshape(-1, *tile.window.shape)
            known[tile.window.within()] = tile.wanted
        for patch, pixels in zip(sample.patches, hidden, strict=False):
            rows, columns = np.nonzero(pixels)
            top, left, *_ = patch.window.moved(-sample.overview.window.top, -sample.overview.window.left)
            known[(rows + top) // sample.cell, (columns + left) // sample.cell] = False
        return Regional.fit(residual, known, sample.overview.window, sample.cell)

    def rehearse(self, filler: Filler, hidden: Sequence[np.ndarray]) -> list[Guess | None]:
        guesses: list[Guess | None] = []
        for index, pixels in enumerate(hidden):
            patch = self.sample.patches[index]
            patch = patch.with_scene(patch.scene.hiding(pixels))
            tiles, links = self.examples.tiles(index, grow(~patch.scene.seen, SHORE)), self.examples.links[index]
            guesses.append(filler.guess(patch, tiles, links, self.axes) if pixels.any() else None)
        return guesses

    def trust(self, prior: Trust, guesses: Sequence[Sequence[Guess | None]]) -> Trust:
        found = []
        for hidden, fold in zip(self.sample.folds, guesses, strict=False):
            for patch, pixels, guess in zip(self.sample.patches, hidden, fold, strict=True):
                if guess:
                    rows = pixels[~patch.scene.seen | pixels]
                    error = (patch.scene.values[:, pixels] - guess.values[:, pixels]).T
                    found.append((error[::3] @ self.axes, guess.parts[rows][::3], guess.depth[rows][::3]))
        if not found:
            return prior
        error, parts, depth = map(np.concatenate, zip(*found, strict=True))
        return prior.refined(error, parts, depth, self.sample.depth_weights(depth))


def _thinned(usable: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(usable)
    return rows[:: 1 + 2 * (len(rows) // 16_000)]
