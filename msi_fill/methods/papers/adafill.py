"""Stage one by AdaFill: a network learns to fill holes cut into the scene's own clear RGB, then fills the real ones.

Without a checkpoint it starts from nothing, which the paper calls ZeroFill.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msi_fill.errors import InputError, UsageError
from msi_fill.methods.base import Context, Learned, Roles, Sample, SlowMethod
from msi_fill.methods.papers import checks

SMALLEST_CROP = 16


@dataclass(frozen=True)
class AdaFill(SlowMethod):
    checkpoint: str | None = field(
        default=None, metadata={"help": "a .safetensors file from pipelines/pretrain_adafill.py", "path": True}
    )
    steps: int = field(default=800, metadata={"help": "gradient steps; 0 uses the checkpoint as it is"})
    rate: float = field(default=0.002, metadata={"help": "Adam's learning rate"})
    batch: int = field(default=8, metadata={"help": "crops in a step"})
    crop: int = field(default=64, metadata={"help": "their side in pixels"})
    width: int | None = field(default=None, metadata={"help": "the first layer's channels: the checkpoint's, or 16"})
    blocks: int | None = field(default=None, metadata={"help": "residual blocks: the checkpoint's, or 4"})
    history: bool = field(default=True, metadata={"help": "show the network the history's RGB too"})
    flips: bool = field(default=True, metadata={"help": "flip the crops at random"})
    decay: bool = field(default=True, metadata={"help": "lower the rate to 0 along a cosine"})
    save_stages: bool = field(default=False, metadata={"help": "also write stage one's RGB"})

    def __post_init__(self) -> None:
        checks.installed("adafill", "papers")
        checks.positive("adafill", rate=self.rate, batch=self.batch, width=self.width, blocks=self.blocks)
        checks.at_least("adafill", 0, steps=self.steps)
        checks.at_least("adafill", SMALLEST_CROP, crop=self.crop)
        if self.steps == 0 and not self.checkpoint:
            raise UsageError("adafill.steps=0 would fill with an untrained network; set adafill.checkpoint too")

    @property
    def uses_history(self) -> bool:
        return self.history

    def check(self, roles: Roles, guide_roles: Sequence[Roles]) -> None:
        if self.checkpoint and not Path(self.checkpoint).expanduser().is_file():
            raise InputError(f"adafill.checkpoint: there is no file {self.checkpoint}")

    def seconds(self, shape: tuple[int, int], bands: int, context: Context) -> tuple[float, float]:
        from msi_fill.methods.papers import adafill_fit

        return adafill_fit.seconds(self, shape, context)

    def learn(self, sample: Sample, context: Context) -> Learned:
        from msi_fill.methods.papers import adafill_fit

        return Learned(adafill_fit.adapt(self, sample.patches, context))
