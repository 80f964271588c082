"""`error90`: a bound on each filled pixel's error, fitted to the errors made under child masks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from msi_fill.core.patch import ErrorFeatures, Holdout, Sample

LEVEL = 0.9
FEWEST, MOST = 30, 16_000  # hidden pixels
PENALTY = 0.03
GROWTH = 0.06  # the power of depth by which the bound grows, past the deepest child mask
FARTHEST = 64  # depth is only seen within a window's halo
CHANGE = 1.15  # a margin on the size of a change, which varies within it
# A change in reflectance earns a warning if it may reach this share of the gaps, or this many of their pixels.
NOTABLE, NOTABLE_SHARE, NOTABLE_PIXELS = 0.015, 0.25, 8000
BATCH = 4096


@dataclass(frozen=True)
class Hidden:
    """The hidden pixels of all holdouts of one kind."""

    table: np.ndarray
    depth: np.ndarray
    scale: np.ndarray
    fold: np.ndarray
    errors: np.ndarray  # (pixel, band), in the scene's units; NaN in bands that weren't hidden or aren't written
    weight: np.ndarray

    @staticmethod
    def of(holdouts: Sequence[Holdout], sample: Sample, units: np.ndarray) -> "Hidden":
        step = 1 + sum(np.count_nonzero(holdout.hidden) for holdout in holdouts) // MOST
        columns = []
        for holdout in holdouts:
            cues = holdout.cues
            rows = np.flatnonzero(holdout.hidden[cues.pixels])[::step]
            errors = holdout.errors[::step] * np.where(np.array(cues.given) | (units == 0), np.nan, units)
            columns.append(
                (cues.table[:, rows].T, cues.depth[rows], cues.scale[rows], np.full(len(rows), holdout.fold), errors)
            )
        table, depth, scale, fold, errors = map(np.concatenate, zip(*columns, strict=True))
        return Hidden(table.T.copy(), depth, scale, fold, errors, sample.depth_weights(depth))

    @property
    def size(self) -> np.ndarray:
        return np.sqrt(np.nanmean(np.square(self.errors), axis=1))


@dataclass(frozen=True)
class Bound:
    """Log-linear in the cues, with one slope by the gap's edge and another deep inside."""

    low: np.ndarray
    high: np.ndarray
    deepest: float
    weights: np.ndarray
    offset: float

    def __call__(self, table: np.ndarray, depth: np.ndarray, scale: np.ndarray) -> np.ndarray:
        parts = [slice(start, start + BATCH) for start in range(0, len(depth), BATCH)]
        logarithm = np.concatenate([self.weights @ self.design(table[:, part], depth[part]) for part in parts])
        beyond = np.maximum(np.minimum(depth, FARTHEST) / np.float32(self.deepest), 1)
        return np.exp(logarithm + np.float32(self.offset) + np.float32(GROWTH) * np.log(beyond)) * scale

    def design(self, table: np.ndarray, depth: np.ndarray) -> np.ndarray:
        near = 1 / np.minimum(depth, np.float32(self.deepest))[None]
        cues = np.minimum(np.maximum(table, self.low), self.high) - (self.low + self.high) / 2
        return np.concatenate([cues, cues * np.sqrt(near), near, np.sqrt(near)])


@dataclass(frozen=True)
class ErrorModel:
    bounds: dict[tuple[bool, ...], Bound]
    unit: float  # the scene's numbers for a reflectance of 1
    change_touches_gap: bool
    checked: tuple[bool, ...]  # the kind of gap that the self-check stands for: the one that lacks the most bands
    usual: float  # the RMS bound of its hidden pixels

    def rate(self, cues: Sequence[ErrorFeatures]) -> tuple[np.ndarray, np.ndarray]:
        """(y, x) each: error90 in the scene's units; and for the checked kind, the bound over the usual one."""
        error, difficulty = np.full((2, *cues[0].pixels.shape), np.nan, np.float32)
        for part in cues:
            if bound := self.bounds.get(part.given):
                calibrated = bound(part.table, part.depth, part.scale)
                error[part.pixels] = np.hypot(calibrated, CHANGE * self.unit * part.change)
                if part.given == self.checked:
                    difficulty[part.pixels] = calibrated / self.usual
        return error, difficulty


def by_kind(holdouts: Sequence[Holdout]) -> dict[tuple[bool, ...], list[Holdout]]:
    return {r.cues.given: [other for other in holdouts if other.cues.given == r.cues.given] for r in holdouts}


def calibrate(holdouts: Sequence[Holdout], sample: Sample, units: np.ndarray) -> ErrorModel | None:
    """`units` turns each band's reflectance into the scene's numbers; 0 leaves the band out."""
    bounds, usual = {}, {}
    for given, some in by_kind(holdouts).items():
        hidden = Hidden.of(some, sample, units)
        if len(hidden.depth) >= FEWEST and units[~np.array(given)].any():
            bounds[given] = _fit(hidden)
            usual[given] = _rms(bounds[given](hidden.table, hidden.depth, hidden.scale)) + 1e-12
    if not bounds:
        return None
    checked = min(bounds, key=sum)
    return ErrorModel(bounds, _rms(units[units > 0]), _change_touches_gap(holdouts), checked, usual[checked])


def quantile(values: np.ndarray, weight: np.ndarray) -> float:
    return float(np.quantile(values, LEVEL, weights=weight, method="inverted_cdf"))


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values, dtype=float).mean()))


def _fit(hidden: Hidden) -> Bound:
    low, high = hidden.table.min(axis=1, keepdims=True), hidden.table.max(axis=1, keepdims=True)
    bound = Bound(
        low - 0.2 * (high - low),
        high + 0.2 * (high - low),
        float(min(np.quantile(hidden.depth, 0.95), FARTHEST)),
        low,
        0,
    )
    size = hidden.size / hidden.scale
    target = np.log(size + 0.1 * np.median(size) + 1e-12)
    design = bound.design(hidden.table, hidden.depth).T.astype(float)
    mean, spread = design.mean(axis=0), design.std(axis=0) + 1e-3
    design, weight = (design - mean) / spread, np.sqrt(hidden.weight) + 0.3

    def solve(rows: np.ndarray) -> np.ndarray:
        weighted = design[rows].T * weight[rows]
        moments = weighted @ design[rows] + (PENALTY * weight[rows].sum() + 20) * np.eye(len(mean))
        return np.linalg.solve(moments, weighted @ (target[rows] - target.mean()))

    # The level is set on each fold by a fit to the others, or it would flatter itself.
    unseen = np.zeros(len(target))
    for fold in np.unique(hidden.fold):
        unseen[hidden.fold == fold] = design[hidden.fold == fold] @ solve(hidden.fold != fold)
    weights = solve(np.ones(len(target), bool)) / spread
    offset = quantile(np.log(size + 1e-12) - unseen, hidden.weight) - mean @ weights
    return Bound(bound.low, bound.high, bound.deepest, weights.astype(np.float32), float(offset))


def _change_touches_gap(holdouts: Sequence[Holdout]) -> bool:
    change = np.concatenate([r.cues.change[~r.hidden[r.cues.pixels]] for r in holdouts])
    folds = len({holdout.fold for holdout in holdouts})
    return np.count_nonzero(change > NOTABLE) > np.clip(NOTABLE_SHARE * len(change), 50 * folds, NOTABLE_PIXELS * folds)
