"""Deep Image Prior: a new network is fitted to each window's known entries. It is both Direct-DIP and the lift."""

from dataclasses import dataclass, field

import numpy as np
from scipy.ndimage import uniform_filter1d

from msi_fill.core.patch import WHITE, Image, Patch
from msi_fill.methods.base import Context, Estimate, Learned, Model, Sample, SlowMethod
from msi_fill.methods.papers import installed, mosaic, positive

# Nothing ties down a band that a window hardly sees, so there a strip of the scene's clear ground is fitted as well.
LEAST_KNOWN = 0.02
STRIP_ROWS = 64
STREAMS = 4  # windows at once on a GPU, which one alone leaves mostly idle
LEAST_SPREAD = 0.005  # reflectance; a flatter band is mostly noise


@dataclass(frozen=True)
class Dip(SlowMethod):
    steps: int = field(default=4000, metadata={"help": "gradient steps for each window"})
    rate: float = field(default=0.02, metadata={"help": "Adam's learning rate"})
    standardise: bool = field(
        default=True, metadata={"help": "centre and scale each band; false divides by 0.4, as the authors' code does"}
    )
    history: bool | None = field(
        default=None, metadata={"help": "fit the history's bands too; unless set, Direct-DIP does and the lift doesn't"}
    )

    def __post_init__(self) -> None:
        installed("dip", "papers")
        positive("dip", steps=self.steps, rate=self.rate)

    @property
    def uses_history(self) -> bool:
        return self.history is not False

    def windows_at_once(self, context: Context) -> int:
        from msi_fill.methods.papers.fitting import pick_device

        return STREAMS if pick_device(context.device).type == "cuda" else 1

    def seconds(self, shape: tuple[int, int], bands: int, context: Context) -> tuple[float, float]:
        from msi_fill.methods.papers.dip_network import DipFit

        rng = context.rng("dip", "timing")
        values = rng.random((bands, *shape), np.float32)
        return 0, self.steps * DipFit(values, values > 0, self.rate, rng, context.device).seconds_a_step()

    def learn(self, sample: Sample, context: Context) -> Learned:
        clearest = self.targets(max(sample.patches, key=lambda patch: patch.scene.known.sum()))
        clear = uniform_filter1d(clearest.known.mean(axis=(0, 2)), STRIP_ROWS, mode="constant")
        top = max(int(clear.argmax()) - STRIP_ROWS // 2, 0)
        return Learned(DipModel(self, context, clearest.crop(slice(top, top + STRIP_ROWS), slice(None))))

    def targets(self, patch: Patch) -> Image:
        """The network's outputs: the scene's bands, then the history's."""
        history = mosaic(patch.guides) if self.uses_history else None
        if history is None:
            return patch.scene
        values = np.concatenate([patch.scene.values, history.values])
        return Image(values, np.concatenate([patch.scene.known, history.known]), patch.scene.roles + history.roles)


@dataclass(frozen=True)
class DipModel(Model):
    settings: Dip
    context: Context
    strip: Image

    def fill(self, patch: Patch) -> Estimate:
        from msi_fill.methods.papers.dip_network import DipFit

        targets = self.settings.targets(patch)
        values, known = targets.values, targets.known
        if patch.scene.known.mean(axis=(1, 2)).min() < LEAST_KNOWN:
            values, known = _above(values, self.strip.values), _above(known, self.strip.known)
        rng = self.context.rng("dip", tuple(map(int, patch.window)))
        centre, scale = _standard(values, known) if self.settings.standardise else (0, WHITE)
        fit = DipFit((values - centre) / scale, known, self.settings.rate, rng, self.context.device)
        bands, rows, _ = patch.scene.values.shape
        return Estimate((fit.run(self.settings.steps, self.context) * scale + centre)[:bands, :rows])


def _standard(values: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each band's centre and scale. In reflectance RGB varies so little that the fit would all but ignore it."""
    masked = np.ma.array(values, mask=~known)
    moments = [moment(axis=(1, 2), keepdims=True).filled(0) for moment in (masked.mean, masked.std)]
    centre, spread = np.array(moments, np.float32)
    return centre, 3 * np.maximum(spread, LEAST_SPREAD)


def _above(image: np.ndarray, strip: np.ndarray) -> np.ndarray:
    columns = np.arange(image.shape[2]) % strip.shape[2]
    return np.concatenate([image, strip[:, :, columns]], axis=1)
