"""The arrays that the steps work on: reflectance, with no files and no georeference."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from msi_fill.windows import Window


class Reason(IntEnum):
    """Why a pixel is a gap: the quality file's `reason` band."""

    CLEAR = 0
    NODATA = 1
    CLOUD = 2
    SHADOW = 3
    MASK = 4
    OUTSIDE = 5  # beyond the scene's footprint
    SUSPECT = 6  # no gap, but too near a cloud to learn from; written as CLEAR


class Source(IntEnum):
    """Where a pixel came from: the quality file's `source` band."""

    OBSERVED = 0
    OTHER_DATE = 1
    SCENE_ALONE = 2
    EMPTY = 3


@dataclass(frozen=True)
class Image:
    """The spectral bands of one date.

    `values` is float32 (band, y, x) reflectance, always finite, and meaningless where `known` is false. Data that
    isn't reflectance is scaled to look like it: most values lie in 0..0.4, and a picture's white is 0.4.
    """

    values: np.ndarray
    known: np.ndarray
    roles: tuple[str | None, ...]

    @property
    def seen(self) -> np.ndarray:
        """(y, x): every band is known."""
        return self.known.all(axis=0)

    def crop(self, rows: slice, columns: slice) -> "Image":
        return Image(self.values[:, rows, columns], self.known[:, rows, columns], self.roles)

    def hiding(self, pixels: np.ndarray) -> "Image":
        return Image(self.values, self.known & ~pixels, self.roles)


@dataclass(frozen=True)
class Patch:
    """A window of the scene, and other dates of it (best first), which may have other bands."""

    scene: Image
    guides: tuple[Image, ...]
    window: Window
