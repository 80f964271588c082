"""The models of `linear` and `internal`: one for a date that shows some ground, and one for a date that shows none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from msi_fill.core.grid import Window
from msi_fill.core.patch import FEWEST_FOR_SERIES, MANY_PATCHES, ErrorFeatures, Holdout, Image, Patch, Sample, rms
from msi_fill.methods.base import Context, Estimate, Learned, Model
from msi_fill.methods.regression import change
from msi_fill.methods.regression.features import FOR_LARGE_SCENES, FROM_OTHER_DATES, FROM_OWN_BANDS, FROM_SERIES, Tuning
from msi_fill.methods.regression.guides import FewGuides, Guides, SeriesGuides, completed, joint_statistics
from msi_fill.methods.regression.predictor import Prediction, Predictor, Trainer, fit
from msi_fill.methods.regression.temporal import CELL, Temporal, enlarged

FEWEST_COMPLETE = 200  # pixels that have all their bands
# A series has many dates to fill, so each one's networks train by the share of it that is gap.
SMALL_GAPS, EFFORT_FOR_GAPS, MOST_EFFORT = 0.04, 2.0, 0.6
FEWEST_PAIRS = 8  # of neighbouring pixels, to tell that a column repeats
LEFT_OUT, LEFT_OUT_SIDE = 8, 48  # dates on which the temporal estimate is tried, and the square that each gives
LEFT_OUT_FROM = 12  # dates that estimate each of those
CLEAN = 0.03  # a date whose cloud and haze make less noise than this can always be one
OWN_NOISE = 0.05  # of the date that is estimated, in the kernel's units
LEAST_ERROR = 0.03  # of the brightness: a day's air and light differ by this, which a few dates may not show


@dataclass(frozen=True)
class Regression(Model):
    """Fills each pixel by the predictor that is given the most of its own bands."""

    predictors: dict[tuple[bool, ...], Predictor]  # by the bands given, most first; the last is given none
    temporal: Temporal | None
    blocky: list[int]  # bands that were enlarged by repeating pixels, as 20 m and 60 m bands often are

    def fill(self, patch: Patch) -> Estimate:
        scene = patch.scene
        values, waiting, described = scene.values, ~scene.seen, list[ErrorFeatures]()
        for given, predictor in self.predictors.items():
            pixels = waiting & scene.known[np.array(given)].all(axis=0)
            if pixels.any():
                view = _as_seen_with(patch, given)
                found, features = _finished(predictor.fill(view), predictor, view.scene, scene, given, pixels)
                values = np.where(pixels, found, values) if described else found
                described.append(features)
                waiting &= ~pixels
        if not described:
            return Estimate(values)
        conflict, least = change.settle(self.temporal, patch, values) if self.temporal else (None, None)
        for band in self.blocky:
            values[band] = snapped(np.where(scene.known[band], scene.values[band], values[band]), scene.known[band])
        return Estimate(values, described, conflict=conflict, least_error=least)


@dataclass(frozen=True)
class Interpolation(Model):
    """Estimates a date from the others alone, wherever one of them sees the pixel."""

    temporal: Temporal

    def fill(self, patch: Patch) -> Estimate:
        values, features = self.predict(patch)
        conflict, least = change.settle(
            self.temporal, patch.with_scene(patch.scene.hiding(patch.scene.glimpsed)), values
        )
        least = np.maximum(least, LEAST_ERROR * rms(values))
        return Estimate(values, [features], estimated=self.temporal.seen(patch), conflict=conflict, least_error=least)

    def predict(self, patch: Patch) -> Prediction:
        values, variance, activity = self.temporal.estimate(patch)
        shape, brightness, views = values.shape[1:], rms(values), self.temporal.views(patch)
        apart, count = np.zeros((2, *shape), np.float32)
        for place in np.argsort(-self.temporal.relevance(len(patch.guides))[self.temporal.dates])[:3]:
            apart += rms(views[place].values - values) * views[place].seen
            count += views[place].seen
        apart = np.where(count > 0, apart / np.maximum(count, 1), apart.sum() / max(count.sum(), 1))
        described = {
            "brightness": np.log(brightness + 0.02),
            "contrast": np.log(cv2.blur(np.abs(brightness - cv2.blur(brightness, (3, 3))), (3, 3)) + 0.002),
            "activity": enlarged(np.log(activity), CELL, shape),
            "disagreement": np.log(apart + 0.005),
        }
        scale, ones = enlarged(np.sqrt(variance + OWN_NOISE), CELL, shape).ravel(), np.ones(brightness.size, np.float32)
        described = {name: layer.ravel() for name, layer in described.items()}
        return values, ErrorFeatures((False,) * len(values), np.arange(len(ones)), described, ones, 0 * ones, scale)


def learn(sample: Sample, trainer: Trainer | None, context: Context) -> Learned:
    temporal = Temporal.fit(sample.patches)
    if temporal and not any(patch.scene.glimpsed.any() for patch in sample.patches):
        trials = _left_out(temporal, sample.patches, context)
        return Learned(Interpolation(temporal), trials, used=temporal.contributing())
    sample = _with_complete_pixels(sample)
    bands = len(sample.overview.scene.values)
    predictors, holdouts, used = {}, list[Holdout](), set[int]()
    for given in [*sorted(filter(any, sample.patterns), key=sum, reverse=True), (False,) * bands]:
        needed, own = any(given) or sample.other_gaps, int(any(given))
        views = [_as_seen_with(patch, given) for patch in sample.patches]
        overview, folds = _as_seen_with(sample.overview, given), sample.folds if needed else ()
        viewed = replace(sample, patches=views, overview=overview, folds=folds)
        guides, layers, tuning = _guides(viewed, temporal, own)
        predictors[given], fills = fit(viewed, guides, layers, tuning, trainer if needed else None, context)
        used |= {index - own for index in _contributing(views, guides) if needed and index >= own}
        for fold, (masks, own_fills) in enumerate(zip(folds, fills, strict=False)):
            for patch, view, hidden, filled in zip(sample.patches, views, masks, own_fills, strict=True):
                if filled:
                    scene = view.scene.hiding(hidden)
                    values, features = _finished(filled, predictors[given], scene, patch.scene, given, ~scene.seen)
                    holdouts.append(Holdout(fold, patch, hidden, values, features))
    best = max(sample.patches, key=lambda patch: np.count_nonzero(patch.scene.known)).scene
    blocky = [band for band in range(bands) if is_blocky(best.values[band], best.known[band])]
    return Learned(Regression(predictors, temporal, blocky), holdouts, used=sorted(used))


def _guides(sample: Sample, temporal: Temporal | None, own: int) -> tuple[Guides, list[np.ndarray], Tuning]:
    """The guides that predict, their layers in each patch, and the tuning that suits them."""
    if temporal and len(temporal.dates) >= FEWEST_FOR_SERIES and not own:
        gaps = float(sample.depths.sum() / np.prod(sample.overview.window.shape))
        effort = min(EFFORT_FOR_GAPS * gaps, MOST_EFFORT) * (gaps > SMALL_GAPS)
        return *SeriesGuides.fit(sample.patches, temporal), replace(FROM_SERIES, effort=effort)
    guides = FewGuides.fit(sample.patches, own)
    tuning = FROM_OTHER_DATES if len(sample.patches) < MANY_PATCHES else FOR_LARGE_SCENES
    return guides, [guides.layers(patch) for patch in sample.patches], FROM_OWN_BANDS if own else tuning


def _contributing(patches: Sequence[Patch], guides: Guides) -> list[int]:
    """The guides that predict, and those that see gap pixels which none of them sees."""
    chosen = guides.chosen + (guides.temporal.contributing() if isinstance(guides, SeriesGuides) else [])
    found = list(chosen)
    for patch in patches:
        blind = ~np.logical_or.reduce([patch.scene.seen, *(patch.guides[index].seen for index in chosen)])
        found += [index for index, guide in enumerate(patch.guides) if (blind & guide.seen).any()]
    return found


def _left_out(temporal: Temporal, patches: Sequence[Patch], context: Context) -> list[Holdout]:
    """The estimates of some clear dates near the scene's, each from all the others, on a square of its own."""
    if len(temporal.dates) < 2:
        return []
    days, rng, holdouts = temporal.days, context.rng("left out"), []
    clean = np.flatnonzero(temporal.spoilt <= max(np.quantile(temporal.spoilt, 0.6), CLEAN))
    inner: list[int] = [place for place in clean.tolist() if days.min() < days[place] < days.max()]
    places = sorted(inner if len(inner) > 1 else list(range(len(days))), key=lambda place: abs(days[place]))[:LEFT_OUT]
    for turn in range(LEFT_OUT if len(patches) == 1 else 3 * LEFT_OUT):
        patch, place = patches[int(rng.integers(len(patches)))], places[turn % len(places)]
        if not len(seen := np.flatnonzero(patch.guides[temporal.dates[place]].seen)):
            continue
        middle = np.array(np.divmod(rng.choice(seen), patch.window.shape[1]))
        top, left = (
            np.minimum(middle - LEFT_OUT_SIDE // 2, np.subtract(patch.window.shape, LEFT_OUT_SIDE)).clip(0).tolist()
        )
        square = Window(top, left, top + LEFT_OUT_SIDE, left + LEFT_OUT_SIDE).moved(*patch.window[:2])
        patch, others = patch.crop(square.clipped(patch.window)), temporal.without(place, LEFT_OUT_FROM)
        truth, views = temporal.views(patch)[place], others.views(patch)
        hidden = truth.seen & others.seen(patch)
        # So few dates can't tell a step from a usual error, and conflicts get their own bound.
        if len(days) < FEWEST_FOR_SERIES and (conflict := Interpolation(temporal).fill(patch).conflict) is not None:
            hidden &= ~conflict
        if hidden.any():
            values, features = Interpolation(others).predict(patch)
            nearest = tuple(views[index] for index in np.argsort(np.abs(others.days))[:3])
            holdouts.append(Holdout(place, Patch(truth, nearest, patch.window), hidden, values, features))
    return holdouts


def _finished(
    filled: Prediction,
    predictor: Predictor,
    predicted: Image,
    scene: Image,
    given: tuple[bool, ...],
    pixels: np.ndarray,
) -> Prediction:
    """All the bands at `pixels`. `predicted` is the scene without the given bands: those it has show the residual."""
    values, features = filled[0], filled[1].at(pixels)
    partial = predicted.glimpsed.take(features.pixels)
    if partial.any():
        where = np.divmod(features.pixels[partial], pixels.shape[1])
        known, residual = predicted.known[:, *where].T, (predicted.values[:, *where] - values[:, *where]).T
        errors = replace(predictor.residuals, mean=np.zeros(len(values)))
        values[:, *where] += errors.complete(residual, known).T
        features.scale[partial] *= np.sqrt(errors.variance_left(known).clip(min=1e-4))
    if any(given):
        values, found = scene.values.copy(), values
        values[~np.array(given)] = found
    return values, replace(features, given=given)


def _as_seen_with(patch: Patch, given: tuple[bool, ...]) -> Patch:
    """The patch in which the given bands are the best guide to the others."""
    if not any(given):
        return patch
    bands = np.array(given)
    return Patch(patch.scene.select(~bands), (patch.scene.select(bands), *patch.guides), patch.window)


def _with_complete_pixels(sample: Sample) -> Sample:
    """Where hardly any pixel has all its bands, complete each from those it has, to have something to learn from."""
    scenes = [patch.scene for patch in sample.patches]
    complete = sum(np.count_nonzero(scene.seen) for scene in scenes)
    if complete >= min(FEWEST_COMPLETE, sum(np.count_nonzero(scene.glimpsed) for scene in scenes) / 2):
        return sample
    joint = joint_statistics([[scene] for scene in scenes])

    def whole(patch: Patch) -> Patch:
        known = np.repeat([patch.scene.glimpsed], len(patch.scene.known), axis=0)
        return patch.with_scene(Image(completed([patch.scene], joint, 0), known, patch.scene.roles))

    return replace(sample, patches=list(map(whole, sample.patches)), folds=())


def is_blocky(values: np.ndarray, known: np.ndarray) -> bool:
    return _repeats(values, known).mean() > 0.25 if values.shape[1] > 1 else False


def snapped(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """One band with each block at its known value, or else at the mean of its estimates."""
    rows, columns = (
        np.flatnonzero(np.append(True, ~_repeats(v, k))) for v, k in ((values.T, known.T), (values, known))
    )
    weight = np.where(known, np.float32(1e4), np.float32(1))

    def summed(layer: np.ndarray) -> np.ndarray:
        return np.add.reduceat(np.add.reduceat(layer, rows, axis=0), columns, axis=1)

    blocks = summed(values * weight) / summed(weight)
    return blocks.repeat(np.diff(columns, append=values.shape[1]), axis=1).repeat(np.diff(rows, append=len(values)), 0)


def _repeats(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Which columns always equal the one before."""
    both = known[:, 1:] & known[:, :-1]
    return (both.sum(axis=0) >= FEWEST_PAIRS) & ~(both & (values[:, 1:] != values[:, :-1])).any(axis=0)
