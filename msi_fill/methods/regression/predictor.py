"""Filling pixels that lack the same bands: predict them from the guides, then spread the residual in from the edge."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from msi_fill.core.patch import ErrorFeatures, Patch, Sample, distance_to, grow, rms
from msi_fill.methods.base import Context
from msi_fill.methods.regression import change
from msi_fill.methods.regression.features import BATCH, Batch, Features, Tuning
from msi_fill.methods.regression.guides import Gaussian, Guides
from msi_fill.methods.regression.network import LIMIT, Network, activations
from msi_fill.methods.regression.ridge import Examples, fit_ridges
from msi_fill.methods.regression.spread import FINEST, Drift, Links, smoothed, spread

# Trains a network, given the examples, the usable rows, the tuning, the targets and a generator.
Trainer = Callable[[Examples, np.ndarray, Tuning, np.ndarray, np.random.Generator], Network]
Prediction = tuple[np.ndarray, ErrorFeatures]  # (band, y, x) values, of which only the gaps' mean something

EDGE = 2  # pixels of clear ground beside a gap that are predicted, for their residual
MOMENTUM = 0.5  # how far the residual's slope at the edge carries on
RIDGE_SHARES = (1.0, 0.6)  # networks differ in how much of the ridge they build on, so their errors do
FEWEST_TO_TRAIN = 400
# The shares that count: of the networks' correction, of the drift, and of the spread residual at each depth.
CORRECTION, DRIFT = 0.95, 0.8
CARRIED = np.interp(np.arange(65), [8, 24, 64], [1, 0.95, 0.7]).astype(np.float32)


@dataclass(frozen=True)
class Predictor:
    """A ridge regression, corrected by the mean of some networks."""

    guides: Guides
    features: Features
    weights: np.ndarray  # (feature, band)
    networks: tuple[Network, ...]
    low: np.ndarray  # (band, 1) bounds on the regression, which runs wild on objects unlike any that it saw
    high: np.ndarray
    residuals: Gaussian  # of its errors on clear ground. Their mean is added to each prediction.
    typical_residual: float = 0.0
    unguided: float = 1.0  # the factor on a pixel's error if no guide sees it
    drift: Drift | None = None

    def predict(self, inputs: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """(band, pixel) departures from the baseline, and the networks' own error feature, from (feature, pixel)."""
        values = self.weights.T @ inputs
        np.clip(values, self.low, self.high, out=values)
        values += self.residuals.mean[:, None]
        if not self.networks:
            return values, {}
        inputs = inputs[self.features.leading].T.clip(-LIMIT, LIMIT)
        outputs = reduce(np.add, (activations(network, inputs)[-1] for network in self.networks)).T / len(self.networks)
        values += CORRECTION * outputs[:-1]
        return values, {"expected error": outputs[-1].copy()}

    def fill(self, patch: Patch) -> Prediction:
        links, wanted = Links.even(patch.window.shape), grow(~patch.scene.seen, EDGE)
        return self.fill_from(patch, self.features.batches(self.guides.layers(patch), wanted, links), links)

    def fill_from(self, patch: Patch, batches: Iterable[Batch], links: Links) -> Prediction:
        """The batches cover the gaps and their edge."""
        known, typical = patch.scene.seen, self.typical_residual
        values = np.zeros_like(patch.scene.values, order="C") if self.drift is None else self.drift.at(patch.window)
        pixels, predicted, described = self._predict_all(batches, True)
        rows, bands = np.flatnonzero(known.take(pixels)), len(values)
        rows = rows[np.argsort(pixels[rows])]
        edge = pixels[rows]
        where = np.divmod(edge, known.shape[1])
        misfit = patch.scene.values[:, *where] - predicted[:, rows]
        residual = (misfit - values[:, *where]).T
        carried = {"misfit": rms(residual.T) - typical, **change.along_edge(misfit.T, where, typical)}
        residual += MOMENTUM * (residual - smoothed(residual, edge, links))
        inward = spread(np.column_stack([residual, *carried.values()]), edge, known, links, pixels)
        carried = {name: inward[:, bands + place] for place, name in enumerate(carried)}

        depth = distance_to(known).take(pixels)
        sizes, share = rms(inward[:, :bands].T), CARRIED.take(depth.astype(np.intp), mode="clip")
        for start in range(0, len(pixels), BATCH):
            part = slice(start, start + BATCH)
            predicted[:, part] += inward[part, :bands].T * share[part]
        for band, found in zip(values.reshape(bands, -1), predicted, strict=True):
            np.add.at(band, pixels, found)
        described["spread residual"] = np.log(sizes + 0.5 * typical)
        described["misfit at the edge"] = np.log(np.maximum(carried["misfit"] + typical, 0) + 0.05 * typical)
        described["brightness"] = np.log(rms(predicted) + 0.02)
        scale = np.where(patch.guided.take(pixels) | (not patch.guides), np.float32(1), np.float32(self.unguided))
        return values, ErrorFeatures(
            (False,) * bands, pixels, described, depth, change.under_gap(carried, depth), scale
        )

    def _predict_all(
        self, batches: Iterable[Batch], describe: bool
    ) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        pixels, values, described = [], [], []
        for batch in batches:
            found, expected = self.predict(batch.inputs)
            pixels.append(batch.pixels)
            values.append(found + batch.baseline if self.features.baseline else found)
            described.append(expected | self.features.describe(batch.inputs) if describe else {})
        joined = {name: np.concatenate([part[name] for part in described]) for name in described[0]}
        return np.concatenate(pixels), np.concatenate(values, axis=1), joined

    def centred(self, examples: Examples, usable: np.ndarray) -> "Predictor":
        """With the statistics of its residuals on the usable rows."""
        rows = _thinned(usable)
        residual = examples.targets[rows] - self.predict(examples.inputs[rows].T)[0].T
        mean = residual.mean(axis=0)
        residual -= mean
        residuals = Gaussian(self.residuals.mean + mean, (residual.T @ residual).astype(float) / len(rows))
        variance = (examples.targets[rows] + examples.baselines[rows]).var(axis=0).sum()
        unguided = max(float(variance / (residuals.covariance.trace() + 1e-12)), 1.0) ** 0.5
        typical = float(np.median(rms(residual.T))) + 1e-5
        return replace(self, residuals=residuals, typical_residual=typical, unguided=unguided)

    def with_drift(self, sample: Sample, overview: Sequence[Batch], hidden: Sequence[np.ndarray]) -> "Predictor":
        if not overview:
            return self
        area, scene = sample.overview.window, sample.overview.scene
        pixels, predicted, _ = self._predict_all(overview, False)
        residual, known = scene.values.copy(), np.zeros_like(scene.seen)
        residual.reshape(len(residual), -1)[:, pixels] -= predicted
        known.ravel()[pixels] = True
        for patch, mask in zip(sample.patches, hidden, strict=False):
            rows, columns = np.nonzero(mask)
            top, left, *_ = patch.window.moved(-area.top, -area.left)
            known[(rows + top) // sample.cell, (columns + left) // sample.cell] = False
        return replace(self, drift=Drift.fit(DRIFT * residual, known, area, sample.cell))


def fit(
    sample: Sample,
    guides: Guides,
    layers: Sequence[np.ndarray],
    tuning: Tuning,
    trainer: Trainer | None,
    context: Context,
) -> tuple[Predictor, list[list[Prediction | None]]]:
    """The predictor; and for each fold and patch, the fill by one that never saw that fold's child mask."""
    features = Features.fit(layers, guides.sizes, tuning)
    examples = Examples.gather(sample.patches, layers, features)
    folds = [examples.without(hidden) for hidden in sample.folds]
    ridge, *ridges = fit_ridges(examples, folds, tuning)
    rows = _thinned(examples.usable)
    targets, centre = examples.targets[rows], examples.inputs[rows].mean(axis=0)
    mean, low, high = targets.mean(axis=0), targets.min(axis=0), targets.max(axis=0)
    low, high = low - (0.5 if tuning.baseline else 0.05) * (high - low), high + 0.5 * (high - low)
    train = trainer if tuning.effort and len(centre) and np.count_nonzero(examples.usable) >= FEWEST_TO_TRAIN else None
    seen, overview = sample.overview.scene.seen & (sample.overview.guided | (not sample.overview.guides)), []
    if max(sample.overview.window.shape) > 2 * FINEST:
        overview = list(features.batches(guides.layers(sample.overview, sample.cell), seen, Links.even(seen.shape)))

    seen_by_networks = (
        replace(examples, inputs=np.ascontiguousarray(examples.inputs[:, features.leading])) if train else examples
    )

    def predictor(
        weights: np.ndarray, networks: tuple[Network, ...], usable: np.ndarray, hidden: Sequence
    ) -> Predictor:
        bias = mean - centre @ weights
        found = Predictor(
            guides, features, weights, networks, (low - bias)[:, None], (high - bias)[:, None], Gaussian(bias, bias)
        )
        return found.centred(examples, usable).with_drift(sample, overview, hidden)

    def hold_out(fold: int) -> tuple[np.ndarray, tuple[Network, ...], list[Prediction | None]]:
        usable, hidden, weights = (
            (folds[fold], sample.folds[fold], ridges[fold]) if folds else (examples.usable, (), ridge)
        )
        networks: tuple[Network, ...] = ()
        if train:
            share = RIDGE_SHARES[fold % len(RIDGE_SHARES)]
            left = examples.targets - (examples.inputs @ (share * weights) + (mean - share * centre @ weights))
            networks = (train(seen_by_networks, usable, tuning, left, context.rng("network", fold)),)
            weights = weights * np.float32(1 - CORRECTION * (1 - share))
        own, fills = predictor(weights, networks, usable, hidden), list[Prediction | None]()
        for index, mask in enumerate(hidden):
            patch = sample.patches[index].with_scene(sample.patches[index].scene.hiding(mask))
            batches = examples.batches(index, grow(~patch.scene.seen, EDGE))
            fills.append(own.fill_from(patch, batches, examples.links[index]) if mask.any() else None)
        return weights, networks, fills

    with ThreadPoolExecutor(context.threads) as pool:
        weights, networks, fills = zip(*pool.map(hold_out, range(max(len(folds), 1))), strict=True)
    return predictor(np.mean(weights, axis=0) if train else ridge, sum(networks, ()), examples.usable, ()), list(fills)


def _thinned(usable: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(usable)
    return rows[:: 1 + 2 * (len(rows) // 6000)]
