"""Which guides predict, and closing their holes, so that one model serves whichever of them see a pixel."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from msi_fill.core.patch import Image, Patch, grow
from msi_fill.methods.regression.spread import Links, spread
from msi_fill.methods.regression.temporal import Temporal

SAMPLE = 12_000  # pixels that are enough for a covariance
LEAST_GAIN = 0.1  # of the squared error on unseen ground, for a further guide to predict
BLOCK, FOLDS = 24, 4
PENALTY = 2e-3
MOST_DATES, MOST_CHANNELS = 10, 112  # of a series, that predict beside its temporal estimate
FEWEST_SHARED = 50  # sampled pixels


@dataclass(frozen=True)
class Gaussian:
    """One covariance that answers every pattern of missing channels."""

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
        fitted = Gaussian(mean, axes * np.maximum(variances, floor) @ axes.T)
        for _ in range(3):
            completed, unsure = fitted._condition(values, known)
            centred = completed - completed.mean(axis=0, dtype=float)
            fitted = Gaussian(completed.mean(axis=0, dtype=float), (centred.T @ centred + unsure) / len(values))
        return fitted

    def complete(self, values: np.ndarray, known: np.ndarray) -> np.ndarray:
        """The (pixel, channel) values, each unknown one replaced by what the pixel's known ones imply."""
        return self._condition(values, known)[0]

    def variance_left(self, known: np.ndarray) -> np.ndarray:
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


@dataclass(frozen=True)
class FewGuides:
    """The guides that lower the error most predict. The others only stand in for their holes."""

    chosen: list[int]
    sizes: list[int]  # their numbers of bands
    joint: Gaussian | None  # of all the guides' bands

    @staticmethod
    def fit(patches: Sequence[Patch], own: int) -> "FewGuides":
        """The first `own` guides are bands of the scene itself, which always predict."""
        if not patches[0].guides:
            return FewGuides([], [], None)
        joint = joint_statistics([patch.guides for patch in patches])
        chosen = _predicting(patches, joint, own)
        return FewGuides(chosen, [len(patches[0].guides[index].values) for index in chosen], joint)

    def layers(self, patch: Patch, cell: int = 1) -> np.ndarray:
        """(channel, y, x): the chosen guides' bands, with no holes."""
        found = [completed(patch.guides, self.joint, index) for index in self.chosen] if self.joint else []
        return found[0] if len(found) == 1 else np.concatenate([patch.scene.values[:0], *found])


@dataclass(frozen=True)
class SeriesGuides:
    """The temporal estimate, then many dates. In its holes a date is predicted from those that precede it here.

    Conditioning on every pattern of holes, as for few guides, would cost more than all the rest of the fill.
    """

    chosen: list[int]
    sizes: list[int]  # the numbers of bands of the estimate, and of each date
    temporal: Temporal
    regressions: list[tuple[np.ndarray, np.ndarray]]  # for each date, (band, channel) weights and a bias

    @staticmethod
    def fit(patches: Sequence[Patch], temporal: Temporal) -> tuple["SeriesGuides", list[np.ndarray]]:
        """Also gives each patch's layers."""
        estimates = [temporal.estimate(patch).values for patch in patches]
        grids = sparse_pixels([patch.scene for patch in patches], SAMPLE // 4)

        def sampled(layers: Sequence[np.ndarray]) -> np.ndarray:
            return np.concatenate([layer[..., grid] for layer, grid in zip(layers, grids, strict=True)], axis=-1)

        clear = sampled([patch.scene.seen for patch in patches])
        gap = ~clear if np.count_nonzero(~clear) >= 8 else clear
        seen = [sampled([patch.guides[index].seen for patch in patches]) for index in range(len(patches[0].guides))]
        worth = temporal.relevance(len(seen)) * [
            own[clear].mean() * own[gap].mean() if clear.any() else 0 for own in seen
        ]
        ranked = [index for index in np.argsort(-worth, kind="stable") if worth[index] > 0.02 * worth.max()]
        table, chosen, regressions = sampled(estimates), list[int](), []
        for index in ranked[:MOST_DATES]:
            values, known = sampled([patch.guides[index].values for patch in patches]), seen[index]
            if np.count_nonzero(known) >= FEWEST_SHARED and len(table) + len(values) <= MOST_CHANNELS:
                weights, bias = _regression(table[:, known], values[:, known])
                table = np.concatenate([table, np.where(known, values, weights @ table + bias)])
                chosen.append(int(index))
                regressions.append((weights, bias))
        guides = SeriesGuides(
            chosen, [len(estimates[0]), *(len(bias) for _, bias in regressions)], temporal, regressions
        )
        return guides, [guides._beside(estimate, patch) for estimate, patch in zip(estimates, patches, strict=True)]

    def layers(self, patch: Patch, cell: int = 1) -> np.ndarray:
        return self._beside(self.temporal.estimate(patch, cell).values, patch)

    def _beside(self, estimate: np.ndarray, patch: Patch) -> np.ndarray:
        layers = np.empty((sum(self.sizes), *estimate.shape[1:]), np.float32)
        layers[: len(estimate)] = estimate
        for index, (weights, bias) in zip(self.chosen, self.regressions, strict=True):
            guide, start = patch.guides[index], weights.shape[1]
            own = layers[start : start + len(bias)]
            if guide.seen.all():
                own[:] = guide.values
                continue
            # Fading out towards a hole leaves no seam, and drops the cloud's rim.
            share = cv2.blur(1 - grow(~guide.seen, 2).astype(np.float32), (5, 5)) * guide.seen
            own[:] = (weights @ layers[:start].reshape(start, -1) + bias).reshape(own.shape)
            own += share * (guide.values - own)
        return layers


Guides = FewGuides | SeriesGuides


def _regression(inputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = inputs.mean(axis=1, keepdims=True)
    inputs = inputs - mean
    moments = (inputs @ inputs.T).astype(float)
    moments += np.diag((0.01 + 10 / inputs.shape[1]) * moments.diagonal() + 1e-6)
    weights = np.linalg.solve(moments, inputs @ targets.T).T.astype(np.float32)
    return weights, targets.mean(axis=1, keepdims=True) - weights @ mean


def joint_statistics(places: Sequence[Sequence[Image]]) -> Gaussian:
    """Of all the guides' bands together, given the guides of several places."""
    samples = sparse_pixels([guides[0] for guides in places])
    parts = [gathered(guides, pixels) for guides, pixels in zip(places, samples, strict=True)]
    return Gaussian.fit(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def sparse_pixels(images: Sequence[Image], count: int = SAMPLE) -> list[np.ndarray]:
    """For each image, a grid of its pixels. Together they are `count` at most."""
    step = 1 + int(np.sqrt(sum(image.seen.size for image in images) / count))
    grids = [np.zeros_like(image.seen) for image in images]
    for grid in grids:
        grid[::step, ::step] = True
    return grids


def completed(guides: Sequence[Image], joint: Gaussian, index: int) -> np.ndarray:
    """One guide's (band, y, x) values. A hole takes what the others imply, and meets its edge with no seam."""
    guide, start = guides[index], sum(len(guide.values) for guide in guides[:index])
    own, hole = slice(start, start + len(guide.values)), ~guide.seen
    if not hole.any():
        return guide.values
    edge = grow(hole, 1) & ~hole
    values, known = gathered(guides, edge)
    known[:, own] = False
    misfit = (values - joint.complete(values, known))[:, own]
    seam = spread(misfit, np.flatnonzero(edge), ~hole, Links.even(hole.shape), np.flatnonzero(hole))
    values, known = gathered(guides, hole)
    blind = ~known[:, own].any(axis=1, keepdims=True)
    result = guide.values.copy()
    result[:, hole] = (joint.complete(values, known)[:, own] + blind * seam).T
    return result


def gathered(guides: Sequence[Image], pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(pixel, band) values and validity of all the guides side by side."""
    at = np.flatnonzero(pixels)

    def taken(layers: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([layer.reshape(len(layer), -1).take(at, axis=1) for layer in layers]).T.copy()

    return taken([guide.values for guide in guides]), taken([guide.known for guide in guides])


def _by_pattern(known: np.ndarray) -> list[np.ndarray]:
    if not len(known):
        return []
    keys = np.packbits(known, axis=1)
    order = np.lexsort(keys.T)
    return np.split(order, 1 + np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1)))


def _predicting(patches: Sequence[Patch], joint: Gaussian, own: int) -> list[int]:
    """The best date, then each that lowers a regression's error most, for as long as that pays."""
    sizes = [len(guide.values) for guide in patches[0].guides]
    if len(sizes) <= own + 1:
        return list(range(len(sizes)))
    moments = _moments_by_fold(patches, joint)
    total, owner = moments.sum(axis=0), np.repeat(np.arange(len(sizes)), sizes)
    targets = np.arange(len(owner) + 1, len(total))

    def error(guides: list[int]) -> float:
        inputs = np.append(np.flatnonzero(np.isin(owner, guides)), len(owner))
        among, across, found = np.ix_(inputs, inputs), np.ix_(inputs, targets), 0.0
        for fold in moments:
            rest = total - fold
            weights = np.linalg.solve(rest[among] + np.diag(PENALTY * total.diagonal()[inputs] + 1e-9), rest[across])
            found += fold.diagonal()[targets].sum() + (weights * (fold[among] @ weights - 2 * fold[across])).sum()
        return found

    chosen = list(range(own))
    while left := [guide for guide in range(len(sizes)) if guide not in chosen]:
        best = min(left, key=lambda guide: error([*chosen, guide]))
        if len(chosen) > own and error([*chosen, best]) > (1 - LEAST_GAIN) * error(chosen):
            break
        chosen.append(best)
    return chosen


def _moments_by_fold(patches: Sequence[Patch], joint: Gaussian) -> np.ndarray:
    """Products of the guides' bands, a constant and the scene's bands, summed over blocks that take turns."""
    tables, folds = [], []
    for index, (patch, pixels) in enumerate(zip(patches, sparse_pixels([p.scene for p in patches]), strict=True)):
        pixels &= patch.scene.seen
        rows, columns = np.nonzero(pixels)
        inputs = joint.complete(*gathered(patch.guides, pixels)) - joint.mean
        tables.append(np.column_stack([inputs, np.ones(len(rows)), patch.scene.values[:, pixels].T]))
        folds.append((2 * (rows // BLOCK) + columns // BLOCK + index) % FOLDS)
    table, fold = np.concatenate(tables), np.concatenate(folds)
    targets = table[:, len(joint.mean) + 1 :]
    targets -= targets.sum(axis=0) / max(len(targets), 1)
    return np.array([table[fold == turn].T @ table[fold == turn] for turn in range(FOLDS)])
