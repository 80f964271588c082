"""Stage one by AdaFill: a network learns to fill holes cut into the scene's own clear RGB, then fills the real ones.

Those holes are the child masks, and the real gaps their parent. Without a checkpoint the network starts from nothing,
which the paper calls ZeroFill.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from msi_fill.errors import InputError, UsageError
from msi_fill.methods.base import Context, Learned, Roles, Sample, SlowMethod
from msi_fill.methods.papers import at_least, installed, positive

SMALLEST_CROP = 16
PARENT_SHARE = 0.3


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
        installed("adafill", "papers")
        positive("adafill", rate=self.rate, batch=self.batch, width=self.width, blocks=self.blocks)
        at_least("adafill", 0, steps=self.steps)
        at_least("adafill", SMALLEST_CROP, crop=self.crop)
        if self.steps == 0 and not self.checkpoint:
            raise UsageError("adafill.steps=0 would fill with an untrained network; set adafill.checkpoint too")

    @property
    def uses_history(self) -> bool:
        return self.history

    def check(self, roles: Roles, guide_roles: Sequence[Roles]) -> None:
        if self.checkpoint and not Path(self.checkpoint).expanduser().is_file():
            raise InputError(f"adafill.checkpoint: there is no file {self.checkpoint}")

    def seconds(self, shape: tuple[int, int], bands: int, context: Context) -> tuple[float, float]:
        from msi_fill.methods.papers import adafill_network

        return adafill_network.seconds(self, shape, context)

    def learn(self, sample: Sample, context: Context) -> Learned:
        from msi_fill.methods.papers import adafill_network

        return Learned(adafill_network.adapt(self, sample.patches, context))


def strokes(side: int, rng: np.random.Generator) -> np.ndarray:
    canvas = np.zeros((side, side), np.uint8)
    for _ in range(rng.integers(15, 24)):
        segments = rng.integers(1, 6)
        angles, lengths = rng.uniform(0, 2 * np.pi, segments), rng.integers(10, 70, segments)
        moves = np.stack([np.cos(angles), np.sin(angles)], axis=1) * lengths[:, None]
        corners = np.cumsum([rng.uniform(0, side, 2), *moves], axis=0).astype(np.int32)
        cv2.polylines(canvas, [corners], False, (1,), int(rng.integers(10, 25)))
    return canvas > 0


def box(side: int, rng: np.random.Generator) -> np.ndarray:
    canvas = np.zeros((side, side), bool)
    height, width = (rng.uniform(0.3, 0.7, 2) * side).round().astype(int)
    top, left = rng.integers(side - height + 1), rng.integers(side - width + 1)
    canvas[top : top + height, left : left + width] = True
    return canvas


def turned(parent: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray:
    """The real gaps, rotated and scaled about their middle."""
    middle = (np.array(parent.shape[::-1]) - 1) / 2
    transform = cv2.getRotationMatrix2D(tuple(middle), rng.uniform(0, 360), rng.uniform(0.7, 1.2))
    transform[:, 2] += (side - 1) / 2 - middle
    return cv2.warpAffine(parent.astype(np.uint8), transform, (side, side), flags=cv2.INTER_NEAREST) > 0


def child_mask(parent: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray:
    """Any of the three kinds, never empty."""
    if rng.random() < PARENT_SHARE and (mask := turned(parent, side, rng)).any():
        return mask
    return strokes(side, rng) if rng.random() < 0.5 else box(side, rng)
