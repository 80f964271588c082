"""The one task that learns a scene: refuse it, or fit the method and calibrate its errors."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from msi_fill.core.patch import LEAST_CLEAR, Patch, Reason, Sample
from msi_fill.core.result import SelfCheck
from msi_fill.engine.sample import Survey
from msi_fill.engine.screen import is_flagged, shows_ground
from msi_fill.engine.select import UNRELATED, Prepared, Selection
from msi_fill.errors import InputError, MsiFillError, TooCloudyError
from msi_fill.methods.base import Model
from msi_fill.quality import holdout
from msi_fill.quality.error_model import ErrorModel, calibrate

# A series has many dates to fill, and many features to fit on each, so its child masks are fewer and smaller.
SERIES_FOLDS, SERIES_SHARE = 2, 0.13


@dataclass(frozen=True)
class Fitted:
    live: np.ndarray  # the spectral bands that have any usable pixel; the others can't be filled
    model: Model | None = None
    errors: ErrorModel | None = None
    self_check: SelfCheck | None = None
    tags: dict[str, str] = field(default_factory=dict)
    refusal: MsiFillError | None = None  # then the gaps stay empty
    from_other_dates_alone: bool = False  # the date shows no ground
    used: Sequence[int] = ()  # the places of the guides that contribute


def learn(series: Prepared, selection: Selection, survey: Survey, sample: Sample) -> Fitted:
    request, date = series.request, series.dates[selection.date]
    live = survey.known > 0
    if refusal := _unusable(series, selection, survey):
        return Fitted(np.ones_like(live), refusal=refusal)
    ground = survey.tally.sum() * (1 - survey.outside.mean())
    clear, showing = survey.known.max() / max(ground, 1), [p for p in sample.patches if p.scene.known.any()]
    if alone := bool(clear < LEAST_CLEAR or not showing):
        live, before_and_after = np.ones_like(live), _lies_between(sample)
        if not (request.method.interpolates and before_and_after):
            if shows_ground(date, request.area):
                return Fitted(live, used=range(len(selection.guides)))
            cloudy = survey.tally[[Reason.CLOUD, Reason.SHADOW]].sum() > ground / 2
            hint = "use --method internal" if before_and_after else "give dated clear scenes before and after it"
            refusal = TooCloudyError(
                f"too {'cloudy' if cloudy else 'little data'} to fill: {clear:.1%} of the ground is clear, and at "
                f"least {LEAST_CLEAR:.0%} is needed to learn how this date looks; to estimate it, {hint}"
            )
            return Fitted(live, refusal=refusal)
        patches = [patch.with_scene(patch.scene.hiding(patch.scene.glimpsed)) for patch in sample.patches]
        sample = Sample(patches, sample.overview, sample.cell)
    elif not survey.gaps:
        return Fitted(live, used=range(len(selection.guides)) if is_flagged(date, request.area) else ())
    else:
        sample = _only_bands(replace(sample, patches=showing), live)
        count, share = request.method.folds, holdout.SHARE
        if selection.in_series:
            count, share = min(count, SERIES_FOLDS), SERIES_SHARE
        sample = replace(sample, folds=holdout.folds(sample, count, request.context.rng("child masks"), share))

    learned, errors, check = request.method.learn(sample, request.context), None, None
    if learned.holdouts:
        written = np.isin(date.scene.spectral, request.bands(date.scene))
        units = (written / np.abs(date.radiometry.scale))[live]  # 0 for bands that aren't written
        errors = calibrate(learned.holdouts, sample, units)
        names = [date.scene.bands[band].name for band in compress(date.scene.spectral, live)]
        check = holdout.self_check(learned.holdouts, sample, errors, units, names) if errors else None
    used = range(len(selection.guides)) if learned.used is None else learned.used
    return Fitted(live, learned.model, errors, check, learned.tags, None, alone, sorted(used))


def _lies_between(sample: Sample) -> bool:
    """Dates with the scene's bands show ground before it and after it."""
    overview = sample.overview
    ground = LEAST_CLEAR / 2 * np.count_nonzero(overview.guided)
    days = [
        guide.days
        for index, guide in enumerate(overview.guides)
        if np.isfinite(guide.days)
        and guide.like(overview.scene)
        and np.count_nonzero(guide.seen) > ground
        and any(patch.guides[index].seen.any() for patch in sample.patches)
    ]
    return len(days) > 1 and min(days) <= 0 <= max(days)


def _unusable(series: Prepared, selection: Selection, survey: Survey) -> MsiFillError | None:
    date, request = series.dates[selection.date], series.request
    if date.wants_screen_as_target and not date.can_be_screened and not survey.gaps:
        if request.options.clouds == "layer":
            return InputError("--clouds layer needs an SCL or QA band, and it has none; leave the option out")
        return InputError(
            "it has no nodata, and clouds can't be looked for without blue, green, red and near-infrared bands; "
            "name the bands with --bands, or give the gaps with --mask"
        )
    # Only their content says that files without a CRS show one place.
    placed_by_shape = request.grid.crs is None and date.scene.metadata is not None
    if survey.gaps and placed_by_shape and not selection.guides and UNRELATED in selection.dropped.values():
        return InputError(f"nothing in {', '.join(selection.dropped)} matches it; a history must show the same place")
    return None


def _only_bands(sample: Sample, bands: np.ndarray) -> Sample:
    def narrowed(patch: Patch) -> Patch:
        return patch.with_scene(patch.scene.select(bands))

    patterns = [kept for pattern in sample.patterns if not all(kept := tuple(compress(pattern, bands)))]
    patches = list(map(narrowed, sample.patches))
    return replace(sample, patches=patches, overview=narrowed(sample.overview), patterns=patterns)
