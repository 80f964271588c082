"""The one task that learns a scene: refuse it, or fit the method and calibrate its errors."""

from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from msi_fill.core.patch import Patch, Reason, Sample
from msi_fill.core.result import SelfCheck
from msi_fill.engine.lineup import UNRELATED, Lineup
from msi_fill.engine.order import Order
from msi_fill.engine.survey import Survey
from msi_fill.errors import InputError, MsiFillError, TooCloudyError
from msi_fill.methods.base import Model
from msi_fill.quality import holdout
from msi_fill.quality.error_model import ErrorModel, calibrate
from msi_fill.quality.self_check import self_check

LEAST_CLEAR = 0.02


@dataclass(frozen=True)
class Knowledge:
    live: np.ndarray  # the spectral bands that have any usable pixel; the others can't be filled
    model: Model | None = None
    errors: ErrorModel | None = None
    self_check: SelfCheck | None = None
    tags: dict[str, str] = field(default_factory=dict)
    refusal: str | None = None


def learn(order: Order, lineup: Lineup, survey: Survey, sample: Sample) -> Knowledge:
    live = survey.known > 0
    if refusal := _refusal(order, lineup, survey, sample):
        if order.lenient:
            return Knowledge(np.ones_like(live), refusal=str(refusal))
        raise type(refusal)(f"{order.name}: {refusal}")
    if not survey.gaps:
        return Knowledge(live)

    sample = _only_bands(sample, live)
    sample = replace(sample, folds=holdout.folds(sample, order.method.folds, order.context.rng("child masks")))
    learned = order.method.learn(sample, order.context)
    if not learned.holdouts:
        return Knowledge(live, learned.model, tags=learned.tags)
    units = (np.array(order.written) / np.abs(lineup.scene.radiometry.scale))[live]  # 0 for bands that aren't written
    errors = calibrate(learned.holdouts, sample, units)
    names = list(compress(order.spectral_names, live))
    check = self_check(learned.holdouts, sample, errors, units, names) if errors else None
    return Knowledge(live, learned.model, errors, check, learned.tags)


def _refusal(order: Order, lineup: Lineup, survey: Survey, sample: Sample) -> MsiFillError | None:
    if order.wants_scene_clouds and lineup.scene.evidence is None and not survey.gaps:
        return InputError(
            "it has no nodata, and clouds can't be looked for without blue, green, red and near-infrared bands; "
            "name the bands with --bands, or give the gaps with --mask"
        )
    if survey.gaps and order.placed_by_shape and not lineup.guides and UNRELATED in lineup.dropped.values():
        return InputError(f"nothing in {', '.join(lineup.dropped)} matches it; a history must show the same place")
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
