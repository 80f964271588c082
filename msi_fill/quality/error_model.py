"""`error90`: a bound on each filled pixel's error, fitted to the errors made on pixels that were held out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from msi_fill.core.patch import ErrorFeatures, Holdout, Sample, rms

LEVEL = 0.9
FEWEST, MOST = 30, 16_000  # hidden pixels
PENALTY = 0.03
GROWTH = 0.06  # the power of depth by which the bound grows, past the deepest child mask
FARTHEST = 64  # pixels of depth, past which the bound grows no further
CHANGE = 1.15  # a margin on the size of a change, which varies within it
# A change in reflectance earns a warning if it may reach this share of the gaps, or this many of their pixels.
NOTABLE, NOTABLE_SHARE, NOTABLE_PIXELS = 0.015, 0.25, 8000
BATCH = 32_768


@dataclass(frozen=True)
class Hidden:
    """A sample of the hidden pixels of all holdouts of one kind."""

    features: ErrorFeatures
    fold: np.ndarray
    errors: np.ndarray  # (pixel, band), in the scene's units, for the bands that were hidden and are written
    weight: np.ndarray

    @staticmethod
    def of(holdouts: Sequence[Holdout], sample: Sample, units: np.ndarray) -> "Hidden":
        rows = slice(None, None, 1 + sum(np.count_nonzero(holdout.hidden) for holdout in holdouts) // MOST)
        parts = [holdout.hidden_features.rows(rows) for holdout in holdouts]
        named = {name: np.concatenate([part.named[name] for part in parts]) for name in parts[0].named}
        pixels, depth, change, scale = map(
            np.concatenate, zip(*((p.pixels, p.depth, p.change, p.scale) for p in parts), strict=True)
        )
        fold = np.repeat([holdout.fold for holdout in holdouts], [len(part.depth) for part in parts])
        scored = ~np.array(parts[0].given) & (units > 0)
        errors = np.concatenate([holdout.errors[rows, scored] for holdout in holdouts]) * units[scored]
        return Hidden(
            ErrorFeatures(parts[0].given, pixels, named, depth, change, scale),
            fold,
            errors,
            sample.depth_weights(depth),
        )


@dataclass(frozen=True)
class Bound:
    """Log-linear in the error features, with one slope by the gap's edge and another deep inside."""

    ranges: dict[str, tuple[float, float]]  # beyond which a feature counts no further
    deepest: float
    weights: Sequence[float] = ()  # of the terms
    offset: float = 0.0

    def __call__(self, features: ErrorFeatures) -> np.ndarray:
        logarithm = GROWTH * np.log(features.depth.clip(self.deepest, FARTHEST) / self.deepest) + self.offset
        for weight, term in zip(self.weights, self.terms(features), strict=True):
            logarithm += weight * term
        return np.exp(logarithm) * features.scale

    def terms(self, features: ErrorFeatures) -> Iterator[np.ndarray]:
        near = 1 / np.sqrt(features.depth.clip(1, self.deepest))
        yield from (near, near * near)
        for name, (low, high) in self.ranges.items():
            centred = features.named[name].clip(low, high) - (low + high) / 2
            yield from (centred, centred * near)


@dataclass(frozen=True)
class ErrorModel:
    bounds: dict[tuple[bool, ...], Bound]
    unit: float  # the scene's numbers for a reflectance of 1
    change_touches_gap: bool
    checked: tuple[bool, ...]  # the kind of gap that the self-check stands for: the one that lacks the most bands
    usual: float  # the RMS bound of its hidden pixels

    def rate(self, features: Sequence[ErrorFeatures], shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """(y, x) each: error90 in the scene's units; and for the checked kind, the bound over the usual one."""
        error, difficulty = np.full((2, *shape), np.nan, np.float32)
        for whole in (part for part in features if part.given in self.bounds):
            for start in range(0, len(whole.pixels), BATCH):
                part = whole.rows(slice(start, start + BATCH))
                calibrated = self.bounds[part.given](part)
                error.put(part.pixels, np.sqrt(calibrated**2 + (CHANGE * self.unit * part.change) ** 2))
                if part.given == self.checked:
                    difficulty.put(part.pixels, calibrated / self.usual)
        return error, difficulty


def by_kind(holdouts: Sequence[Holdout]) -> dict[tuple[bool, ...], list[Holdout]]:
    kinds: dict[tuple[bool, ...], list[Holdout]] = {}
    for holdout in holdouts:
        kinds.setdefault(holdout.error_features.given, []).append(holdout)
    return kinds


def calibrate(holdouts: Sequence[Holdout], sample: Sample, units: np.ndarray) -> ErrorModel | None:
    """`units` turns each band's reflectance into the scene's numbers; 0 leaves the band out."""
    bounds, usual = {}, {}
    for given, some in by_kind(holdouts).items():
        hidden = Hidden.of(some, sample, units)
        if len(hidden.errors) >= FEWEST and hidden.errors.size:
            bounds[given] = _fit(hidden)
            usual[given] = float(rms(bounds[given](hidden.features))) + 1e-12
    if not bounds:
        return None
    checked = min(bounds, key=sum)
    return ErrorModel(bounds, float(rms(units[units > 0])), _change_touches_gap(holdouts), checked, usual[checked])


def quantile(values: np.ndarray, weight: np.ndarray) -> float:
    return float(np.quantile(values, LEVEL, weights=weight, method="inverted_cdf"))


def _fit(hidden: Hidden) -> Bound:
    features = hidden.features
    ends = {name: (float(values.min()), float(values.max())) for name, values in features.named.items()}
    ranges = {name: (low - 0.2 * (high - low), high + 0.2 * (high - low)) for name, (low, high) in ends.items()}
    bound = Bound(ranges, float(np.clip(np.quantile(features.depth, 0.95), 1, FARTHEST)))
    size = rms(hidden.errors.T) / features.scale
    target = np.log(size + 0.1 * np.median(size) + 1e-12)
    design = np.array(list(bound.terms(features)), float)
    mean, spread = design.mean(axis=1), design.std(axis=1) + 1e-3
    design, weight = (design - mean[:, None]) / spread[:, None], np.sqrt(hidden.weight) + 0.3
    table = np.vstack([design, target - target.mean()]) * np.sqrt(weight)

    def solve(moments: np.ndarray, total: float) -> np.ndarray:
        return np.linalg.solve(moments[:-1, :-1] + (PENALTY * total + 20) * np.eye(len(mean)), moments[:-1, -1])

    # The level is set on each fold by a fit to the others, or it would flatter itself.
    moments, unseen = table @ table.T, np.zeros(len(target))
    for fold in np.unique(hidden.fold):
        rows = hidden.fold == fold
        own = table.compress(rows, axis=1)
        unseen[rows] = solve(moments - own @ own.T, weight[~rows].sum()) @ design.compress(rows, axis=1)
    weights = solve(moments, weight.sum()) / spread
    offset = quantile(np.log(size + 1e-12) - unseen, hidden.weight) - mean @ weights
    return replace(bound, weights=weights.tolist(), offset=float(offset))


def _change_touches_gap(holdouts: Sequence[Holdout]) -> bool:
    change = np.concatenate([h.error_features.change[~h.hidden.take(h.error_features.pixels)] for h in holdouts])
    folds = len({holdout.fold for holdout in holdouts})
    return np.count_nonzero(change > NOTABLE) > np.clip(NOTABLE_SHARE * len(change), 50 * folds, NOTABLE_PIXELS * folds)
