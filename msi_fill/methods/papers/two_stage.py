"""The papers' pipeline: one method paints the gaps in RGB, and another lifts that to the other bands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from msi_fill.core.bands import RGB
from msi_fill.core.patch import Image, Patch
from msi_fill.errors import InputError
from msi_fill.methods.base import Context, Estimate, Learned, Method, Model, Roles, Sample, SlowMethod
from msi_fill.methods.papers.dip import Dip
from msi_fill.methods.papers.images import rgb, rgb_bands


@dataclass(frozen=True)
class TwoStage(SlowMethod):
    first: Method  # is given the scene's red, green and blue alone
    lift: Method

    def __post_init__(self) -> None:
        if isinstance(self.lift, Dip) and self.lift.history is None:
            object.__setattr__(self, "lift", replace(self.lift, history=False))

    @property
    def uses_history(self) -> bool:
        return self.first.uses_history or self.lift.uses_history

    def check(self, roles: Roles, guide_roles: Sequence[Roles]) -> None:
        _require_rgb(roles)
        self.first.check(RGB, guide_roles)

    def seconds(self, shape: tuple[int, int], bands: int, context: Context) -> tuple[float, float]:
        times = [self.first.seconds(shape, len(RGB), context)]
        if bands > len(RGB):
            times.append(self.lift.seconds(shape, bands, context))
        learning, filling = zip((0, 0), *filter(None, times), strict=True)
        return sum(learning), sum(filling)

    def learn(self, sample: Sample, context: Context) -> Learned:
        roles = sample.overview.scene.roles
        _require_rgb(roles)  # again, as bands with no data have been dropped since
        in_rgb = [_in_rgb(patch) for patch in sample.patches]
        first = self.first.learn(Sample(in_rgb, _in_rgb(sample.overview), sample.cell), context)
        if len(roles) == len(RGB):
            return Learned(TwoStageModel(first.model, None), tags=first.tags)

        only_rgb = tuple(role in RGB for role in roles)
        # Stage one completes the RGB of every pixel, whichever other bands it has.
        others = (tuple(a or b for a, b in zip(pattern, only_rgb, strict=True)) for pattern in sample.patterns)
        patterns = [pattern for pattern in dict.fromkeys([only_rgb, *others]) if not all(pattern)]
        lift = self.lift.learn(replace(sample, patterns=patterns, folds=()), context)
        return Learned(TwoStageModel(first.model, lift.model), tags=first.tags | lift.tags)


@dataclass(frozen=True)
class TwoStageModel(Model):
    first: Model
    lift: Model | None

    def fill(self, patch: Patch) -> Estimate:
        painted = self.first.fill(_in_rgb(patch))
        values, known, roles = patch.scene.values.copy(), patch.scene.known.copy(), patch.scene.roles
        bands = rgb_bands(roles)
        values[bands] = np.where(known[bands], values[bands], painted.values)
        known[bands] = True
        if self.lift is not None and not known.all():
            lifted = self.lift.fill(patch.with_scene(Image(values, known, roles)))
            values = np.where(known, values, lifted.values)
        return Estimate(values, layers=painted.layers)


def _require_rgb(roles: Roles) -> None:
    if missing := [role for role in RGB if role not in roles]:
        raise InputError(
            f"a two-stage method starts from RGB, and the scene has no data known as {', '.join(missing)}; "
            "name its bands with --bands, or use --method internal"
        )


def _in_rgb(patch: Patch) -> Patch:
    return patch.with_scene(rgb(patch.scene))
