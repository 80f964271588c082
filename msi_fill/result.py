"""What the engine hands back: filled windows, and a summary of the scene."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from msi_fill.windows import Window

QUALITY_LAYERS = ("source", "error90", "reason")


@dataclass(frozen=True)
class Filled:
    """One window of the output."""

    window: Window  # on the output's grid
    values: np.ndarray  # (band, y, x), encoded as the scene is
    valid: np.ndarray  # (band, y, x), false where an entry is left empty
    quality: np.ndarray  # float32 (layer, y, x), as in QUALITY_LAYERS
    counts: Counter[str]  # pixels by outcome; add up the windows' for `Summary.counts`
    before: np.ndarray  # (band, y, x), the scene as it was


@dataclass(frozen=True)
class SelfCheck:
    """Scores on clear pixels that were hidden from learning. RMSE is in the scene's units."""

    rmse: float
    ssim: float
    paste_rmse: float | None
    paste_ssim: float | None
    band_rmse: dict[str, float]
    band_error_ratio: dict[str, float]  # times `error90`: the bound that this band's error keeps 9 times in 10


@dataclass(frozen=True)
class Summary:
    scene: str
    method: str
    settings: dict[str, object]  # every setting of every stage, as STAGE.KEY
    seed: int
    histories: list[str]  # those used, best first
    dropped: dict[str, str]  # the others, and why
    radiometry: dict[str, str]  # for each file, how its numbers were read
    shifts: dict[str, tuple[int, int]]  # rows and columns by which each history was moved
    self_check: SelfCheck | None
    warnings: list[str]
    tags: dict[str, str]  # the method's own facts
    refusal: str | None = None  # why a date of a cube could not be filled
    # "pixels", "filled", "empty", and the filled ones by reason: "nodata", "cloud", "shadow", "mask"; also "outside"
    counts: Counter[str] = field(default_factory=Counter)
