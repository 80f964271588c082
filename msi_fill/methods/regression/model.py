"""The model of `linear` and `internal`: a filler for whole pixels, and others for common patterns of known bands."""

from dataclasses import dataclass, replace

import numpy as np

from msi_fill.core.patch import ErrorFeatures, Holdout, Image, Patch, Sample
from msi_fill.methods.base import Context, Estimate, Learned, Model
from msi_fill.methods.regression import lattice
from msi_fill.methods.regression.filler import Filler, Guess
from msi_fill.methods.regression.fitting import Trainer, fit
from msi_fill.methods.regression.gaussian import Gaussian
from msi_fill.methods.regression.guides import completed, joint_statistics
from msi_fill.methods.regression.tuning import FROM_OTHER_DATES, FROM_OWN_BANDS

FEWEST_COMPLETE = 200


@dataclass(frozen=True)
class Specialist:
    """Fills the pixels that have the `given` bands, which serve it as the best guide."""

    given: np.ndarray
    filler: Filler
    residuals: Gaussian
    unguided: float  # the scene's variance over the residual's: what a pixel loses when no guide sees it

    def finish(self, view: Patch, guess: Guess, pixels: np.ndarray) -> ErrorFeatures:
        """Improve the guess at `pixels` by the bands that they have, and give their cues."""
        rows = pixels[~view.scene.seen]
        rows = slice(None) if rows.all() else rows
        variance = np.ones(np.count_nonzero(pixels), np.float32)
        if view.guides and not view.guided.all():
            variance[~view.guided[pixels]] = self.unguided
        partial = pixels & view.scene.glimpsed
        if partial.any():
            # A pixel's known bands show its residual, and bands' residuals go together.
            known, residual = view.scene.known[:, partial].T, view.scene.values[:, partial] - guess.values[:, partial]
            guess.values[:, partial] += self.residuals.complete(residual.T, known).T
            variance[partial[pixels]] *= self.residuals.doubt(known).clip(min=1e-4)
        kind = tuple(self.given.tolist())
        return ErrorFeatures(
            kind, pixels, guess.cues[:, rows], guess.depth[rows], guess.change[rows], np.sqrt(variance)
        )

    def all_bands(self, guess: Guess, scene: Image) -> np.ndarray:
        if not self.given.any():
            return guess.values
        values = scene.values.copy()
        values[~self.given] = guess.values
        return values


@dataclass(frozen=True)
class LearnedModel(Model):
    specialists: tuple[Specialist, ...]  # those that are given more come first; the last is given nothing
    blocky: tuple[int, ...]

    def fill(self, patch: Patch) -> Estimate:
        scene = patch.scene
        values, waiting, cues = scene.values, ~scene.seen, list[ErrorFeatures]()
        for specialist in self.specialists:
            pixels = waiting & scene.known[specialist.given].all(axis=0)
            if pixels.any():
                view = _as_seen_with(patch, specialist.given)
                guess = specialist.filler.fill(view)
                cues.append(specialist.finish(view, guess, pixels))
                found = specialist.all_bands(guess, scene)
                values = np.where(pixels, found, values) if len(cues) > 1 else found
                waiting &= ~pixels
        for band in self.blocky if cues else ():
            values[band] = lattice.snapped(
                np.where(scene.known[band], scene.values[band], values[band]), scene.known[band]
            )
        return Estimate(values, cues)


def learn(sample: Sample, trainer: Trainer | None, context: Context) -> Learned:
    sample = _with_complete_pixels(sample)
    bands = len(sample.overview.scene.values)
    specialists, holdouts = [], []
    for pattern in [*sorted(filter(any, sample.patterns), key=sum, reverse=True), (False,) * bands]:
        given = np.array(pattern)
        needed = given.any() or sample.other_gaps
        views = [_as_seen_with(patch, given) for patch in sample.patches]
        overview, folds = _as_seen_with(sample.overview, given), sample.folds if needed else ()
        viewed = replace(sample, patches=views, overview=overview, folds=folds)
        found = fit(viewed, FROM_OWN_BANDS if given.any() else FROM_OTHER_DATES, trainer if needed else None, context)
        specialists.append(specialist := Specialist(given, found.filler, found.residuals, found.unguided))
        for fold, (masks, guesses) in enumerate(zip(folds, found.guesses, strict=False)):
            for patch, view, hidden, guess in zip(sample.patches, views, masks, guesses, strict=True):
                if guess:
                    hiding = view.with_scene(view.scene.hiding(hidden))
                    cues = specialist.finish(hiding, guess, ~hiding.scene.seen)
                    values = np.where(cues.pixels, specialist.all_bands(guess, patch.scene), patch.scene.values)
                    holdouts.append(Holdout(fold, patch, hidden, values, cues))
    best = max(sample.patches, key=lambda patch: np.count_nonzero(patch.scene.known)).scene
    blocky = tuple(band for band in range(bands) if lattice.is_blocky(best.values[band], best.known[band]))
    return Learned(LearnedModel(tuple(specialists), blocky), holdouts)


def _as_seen_with(patch: Patch, given: np.ndarray) -> Patch:
    if not given.any():
        return patch
    return Patch(patch.scene.select(~given), (patch.scene.select(given), *patch.guides), patch.window)


def _with_complete_pixels(sample: Sample) -> Sample:
    """Where hardly any pixel has all its bands, complete each from those it has, to have something to learn from."""
    scenes = [patch.scene for patch in sample.patches]
    complete = sum(np.count_nonzero(scene.seen) for scene in scenes)
    if complete >= min(FEWEST_COMPLETE, sum(np.count_nonzero(scene.glimpsed) for scene in scenes) / 2):
        return sample
    joint = joint_statistics([[scene] for scene in scenes])

    def whole(patch: Patch) -> Patch:
        known = np.repeat([patch.scene.glimpsed], len(patch.scene.known), axis=0)
        return patch.with_scene(Image(completed([patch.scene], joint, [0])[0], known, patch.scene.roles))

    return replace(sample, patches=list(map(whole, sample.patches)), folds=())
