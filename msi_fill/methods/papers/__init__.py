"""The papers' two-stage pipeline, and what their methods share: RGB images, and checks on settings.

This module and those that hold settings (`dip`, `adafill`, `diffusion`) import without torch.
"""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec

import numpy as np

from msi_fill.core.bands import RGB
from msi_fill.core.patch import WHITE, Image, Patch
from msi_fill.errors import InputError, UsageError
from msi_fill.methods.base import Context, Estimate, Learned, Method, Model, Roles, Sample, SlowMethod

EXTRAS = {
    "papers": ("torch", "safetensors"),
    "diffusion": ("torch", "diffusers", "transformers", "accelerate", "controlnet_aux"),
}
# While one thread captures a CUDA graph, no other may allocate on the GPU or wait for it, so each holds this to use it.
GPU_LOCK = threading.RLock()


@dataclass(frozen=True)
class TwoStage(SlowMethod):
    """One method paints the gaps in RGB, and another lifts that to the other bands."""

    first: Method  # is given the scene's red, green and blue alone
    lift: Method

    def __post_init__(self) -> None:
        from msi_fill.methods.papers.dip import Dip

        if isinstance(self.lift, Dip) and self.lift.history is None:
            object.__setattr__(self, "lift", replace(self.lift, history=False))

    @property
    def uses_history(self) -> bool:
        return self.first.uses_history or self.lift.uses_history

    def check(self, roles: Roles, guide_roles: Sequence[Roles]) -> None:
        _require_rgb(roles)
        self.first.check(RGB, guide_roles)

    def windows_at_once(self, context: Context) -> int:
        return 1 if self.lift.quick else self.lift.windows_at_once(context)

    def seconds(self, shape: tuple[int, int], bands: int, context: Context) -> tuple[float, float]:
        with GPU_LOCK:
            times = [self.first.seconds(shape, len(RGB), context)]
        if bands > len(RGB):
            times.append(self.lift.seconds(shape, bands, context))
        learning, filling = zip((0, 0), *filter(None, times), strict=True)
        return sum(learning), sum(filling)

    def learn(self, sample: Sample, context: Context) -> Learned:
        roles = sample.overview.scene.roles
        _require_rgb(roles)  # again, as bands with no data have been dropped since
        in_rgb = [_in_rgb(patch) for patch in sample.patches]
        with GPU_LOCK:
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
        with GPU_LOCK:
            painted = self.first.fill(_in_rgb(patch))
        values, known, roles = patch.scene.values.copy(), patch.scene.known.copy(), patch.scene.roles
        bands = rgb_bands(roles)
        values[bands] = np.where(known[bands], values[bands], painted.values)
        known[bands] = True
        if self.lift is not None and not known.all():
            lifted = self.lift.fill(patch.with_scene(Image(values, known, roles, patch.scene.days)))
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


def has_rgb(roles: Roles) -> bool:
    return set(RGB) <= set(roles)


def rgb_bands(roles: Roles) -> list[int]:
    """Where red, green and blue are. An image without them, such as radar, is shown by its first bands."""
    return [roles.index(role) for role in RGB] if has_rgb(roles) else [band % len(roles) for band in range(3)]


def rgb(image: Image) -> Image:
    bands = rgb_bands(image.roles)
    return Image(image.values[bands], image.known[bands], RGB, image.days)


def mosaic(guides: Sequence[Image]) -> Image | None:
    """The one history that the papers' methods take: the best, its gaps patched from others with the same bands."""
    if not guides:
        return None
    values, known, roles = guides[0].values, guides[0].known, guides[0].roles
    for guide in guides[1:]:
        if guide.roles == roles:
            values, known = np.where(known, values, guide.values), known | guide.known
    return Image(values, known, roles)


def rgb_history(guides: Sequence[Image]) -> Image | None:
    in_colour = [guide for guide in guides if has_rgb(guide.roles)]
    return mosaic([rgb(guide) for guide in in_colour or guides[:1]])


def white_point(images: Sequence[Image]) -> float:
    """The papers' white, raised for a scene of sand or snow that it would clip."""
    values = np.concatenate([image.values[image.known] for image in images])
    return max(WHITE, float(np.quantile(values, 0.995))) if values.size else WHITE


def padded(image: np.ndarray, multiple: int, least: int = 0, mirror: bool = False) -> np.ndarray:
    """Extend the last two axes, at their ends, to a multiple."""
    extra = [(0, max(-side % multiple, least - side)) for side in image.shape[-2:]]
    return np.pad(image, [(0, 0)] * (image.ndim - 2) + extra, "symmetric" if mirror else "constant")


def installed(stage: str, extra: str) -> None:
    for library in EXTRAS[extra]:
        if find_spec(library) is None:
            raise InputError(f"{stage} needs {library}, which is not installed: pip install 'msi-fill[{extra}]'")


def at_least(stage: str, least: float, **settings: float | None) -> None:
    for key, value in settings.items():
        if value is not None and not least <= value < math.inf:
            raise UsageError(f"{stage}.{key} must be {least:g} or more, not {value}")


def positive(stage: str, **settings: float | None) -> None:
    for key, value in settings.items():
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{stage}.{key} must be above 0, not {value}")


def at_most(stage: str, most: float, **settings: float | None) -> None:
    for key, value in settings.items():
        if value is not None and value > most:
            raise UsageError(f"{stage}.{key} must be {most:g} or less, not {value}")
