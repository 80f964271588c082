"""The one task that learns a scene: refuse it, or fit the method and calibrate its errors."""

from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from msi_fill.core.patch import Patch, Reason, Sample
from msi_fill.core.result import SelfCheck
from msi_fill.engine.sample import Survey
from msi_fill.engine.select import UNRELATED, Prepared, Selection
from msi_fill.errors import InputError, MsiFillError, TooCloudyError
from msi_fill.methods.base import Model
from msi_fill.quality import holdout
from msi_fill.quality.error_model import ErrorModel, calibrate
from msi_fill.quality.self_check import self_check

LEAST_CLEAR = 0.02


@dataclass(frozen=True)
class Fitted:
    live: np.ndarray  # the spectral bands that have any usable pixel; the others can't be filled
    model: Model | None = None
    errors: ErrorModel | None = None
    self_check: SelfCheck | None = None
    tags: dict[str, str] = field(default_factory=dict)
    refusal: MsiFillError | None = None  # then the gaps stay empty
    from_other_dates_alone: bool = False  # the date shows no ground


def learn(series: Prepared, selection: Selection, survey: Survey, sample: Sample) -> Fitted:
    request, date = series.request, series.dates[selection.date]
    live = survey.known > 0
    if refusal := _refusal(series, selection, survey, sample):
        return Fitted(np.ones_like(live), refusal=refusal)
    if not survey.gaps:
        return Fitted(live)

    sample = _only_bands(sample, live)
    sample = replace(sample, folds=holdout.folds(sample, request.method.folds, request.context.rng("child masks")))
    learned = request.method.learn(sample, request.context)
    if not learned.holdouts:
        return Fitted(live, learned.model, tags=learned.tags)
    written = np.isin(date.scene.spectral, request.bands(date.scene))
    units = (written / np.abs(date.radiometry.scale))[live]  # 0 for bands that aren't written
    errors = calibrate(learned.holdouts, sample, units)
    names = [date.scene.bands[band].name for band in compress(date.scene.spectral, live)]
    check = self_check(learned.holdouts, sample, errors, units, names) if errors else None
    return Fitted(live, learned.model, errors, check, learned.tags)


def _refusal(series: Prepared, selection: Selection, survey: Survey, sample: Sample) -> MsiFillError | None:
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
    ground = survey.tally.sum() * (1 - survey.outside.mean())
    clear = survey.known.max() / max(ground, 1)
    if clear < LEAST_CLEAR or not sample.patches:
        cloudy = survey.tally[[Reason.CLOUD, Reason.SHADOW]].sum() > ground / 2
        return TooCloudyError(
            f"too {'cloudy' if cloudy else 'little data'} to fill: {clear:.1%} of the ground is clear, "
            f"and at least {LEAST_CLEAR:.0%} is needed to learn how this date looks"
        )
    return None


def _only_bands(sample: Sample, bands: np.ndarray) -> Sample:
    def narrowed(patch: Patch) -> Patch:
        return patch.with_scene(patch.scene.select(bands))

    patterns = [kept for pattern in sample.patterns if not all(kept := tuple(compress(pattern, bands)))]
    patches = list(map(narrowed, sample.patches))
    return replace(sample, patches=patches, overview=narrowed(sample.overview), patterns=patterns)
