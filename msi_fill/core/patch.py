"""The arrays that the steps work on: reflectance, with no files and no georeference."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from itertools import compress

import cv2
import numpy as np

from msi_fill.core.grid import Window

WHITE = 0.4  # the reflectance that a picture's white becomes, and that the papers and SSIM take as 1


class Reason(IntEnum):
    """Why a pixel is a gap: the quality file's `reason` band."""

    CLEAR = 0
    NODATA = 1
    CLOUD = 2
    SHADOW = 3
    MASK = 4
    OUTSIDE = 5  # beyond the scene's footprint
    SUSPECT = 6  # no gap, but too near a cloud to learn from; written as CLEAR
    FAULTY = 7  # a quality layer calls every band defective; written as NODATA


class Source(IntEnum):
    """Where a pixel came from: the quality file's `source` band."""

    OBSERVED = 0
    OTHER_DATE = 1
    SCENE_ALONE = 2
    EMPTY = 3
    CORRECTED = 4  # the ground shows through thin cloud or shadow
    OTHER_DATES_ALONE = 5  # this date shows no ground


@dataclass(frozen=True)
class Image:
    """The spectral bands of one date.

    `values` is float32 (band, y, x) reflectance, always finite, and meaningless where `known` is false. Data that
    isn't reflectance is scaled to look like it: most values lie in 0..0.4, and a picture's white is 0.4.
    """

    values: np.ndarray
    known: np.ndarray
    roles: tuple[str | None, ...]
    days: float = np.nan  # from the date that is being filled, negative before it; NaN if unknown

    @cached_property
    def seen(self) -> np.ndarray:
        """(y, x): every band is known."""
        return np.asarray(self.known.all(axis=0))

    @cached_property
    def glimpsed(self) -> np.ndarray:
        """(y, x): some band is known."""
        return np.asarray(self.known.any(axis=0))

    def crop(self, rows: slice, columns: slice) -> "Image":
        return Image(self.values[:, rows, columns], self.known[:, rows, columns], self.roles, self.days)

    def hiding(self, pixels: np.ndarray) -> "Image":
        return Image(self.values, self.known & ~pixels, self.roles, self.days) if pixels.any() else self

    def select(self, bands: np.ndarray) -> "Image":
        """The bands whose flag is set."""
        if bands.all():
            return self
        return Image(self.values[bands], self.known[bands], tuple(compress(self.roles, bands)), self.days)


@dataclass(frozen=True)
class Patch:
    """A window of the scene, and other dates of it (best first), which may have other bands."""

    scene: Image
    guides: tuple[Image, ...]
    window: Window
    rasters: dict[str, Image] = field(default_factory=dict)  # files that the method's settings name, by setting

    @cached_property
    def guided(self) -> np.ndarray:
        """(y, x): some guide sees the pixel."""
        return np.logical_or.reduce([np.zeros_like(self.scene.seen), *(guide.seen for guide in self.guides)])

    def crop(self, window: Window) -> "Patch":
        part = window.within(self.window)
        rasters = {name: image.crop(*part) for name, image in self.rasters.items()}
        return Patch(self.scene.crop(*part), tuple(guide.crop(*part) for guide in self.guides), window, rasters)

    def copy(self) -> "Patch":
        """A patch that doesn't keep alive the arrays it was cut from."""
        return deepcopy(self)

    def with_scene(self, scene: Image) -> "Patch":
        return replace(self, scene=scene)


def distance_to(pixels: np.ndarray) -> np.ndarray:
    """(y, x) float32: how far the nearest of the pixels is; huge if there is none."""
    return np.minimum(cv2.distanceTransform((~pixels).view(np.uint8), cv2.DIST_L2, 5), np.float32(1e4))


def grow(pixels: np.ndarray, radius: int) -> np.ndarray:
    return cv2.dilate(pixels.astype(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)).view(bool)


def bounds(pixels: np.ndarray) -> Window:
    """The smallest window that holds the pixels; an empty one if there is none."""
    left, top, width, height = cv2.boundingRect(np.ascontiguousarray(pixels).view(np.uint8))
    return Window(top, left, top + height, left + width)


DEPTH_STEPS = np.array([1.5, 3, 6, 12, 24, 48], np.float32)  # pixels from clear ground


def count_depths(depth: np.ndarray) -> np.ndarray:
    return -np.diff([depth.size, *(np.count_nonzero(depth > step) for step in DEPTH_STEPS), 0])


@dataclass(frozen=True)
class Sample:
    """What a method may learn from. A small scene is one patch."""

    patches: Sequence[Patch]
    overview: Patch  # the whole scene, averaged over squares of `cell` pixels
    cell: int
    # Which bands are known (a flag for each) in the commonest pixels that lack only some.
    patterns: Sequence[tuple[bool, ...]] = ()
    # Child masks: for each fold and patch, the (y, x) clear pixels to withhold.
    folds: Sequence[Sequence[np.ndarray]] = ()
    other_gaps: bool = True  # some gap pixel has none of the patterns
    depths: np.ndarray = field(default_factory=lambda: np.ones(len(DEPTH_STEPS) + 1))  # of the scene's gap pixels

    def depth_weights(self, depth: np.ndarray) -> np.ndarray:
        """Weights, with a mean of 1, under which hidden pixels lie as deep as the real gaps do."""
        have, want = count_depths(depth), self.depths + 1e-9
        # What is deeper than any well-sampled step falls to the deepest such step.
        last = max(np.flatnonzero(have >= 0.02 * have.sum()), default=0)
        ratio = want / np.maximum(have, 0.005 * have.sum())
        ratio[last:] = want[last:].sum() / max(have[last:].sum(), 1)
        weights = ratio[np.searchsorted(DEPTH_STEPS, depth)]
        return (weights / weights.mean()).astype(np.float32)


@dataclass(frozen=True)
class ErrorFeatures:
    """Signs of how wrong some filled pixels may be, row by row."""

    given: tuple[bool, ...]  # the bands that these pixels were filled from; each such kind is calibrated apart
    pixels: np.ndarray  # (y, x)
    table: np.ndarray  # (cue, pixel)
    depth: np.ndarray
    change: np.ndarray  # the reflectance by which change at the gap's edge, if it runs on, may make the pixel wrong
    scale: np.ndarray  # a known factor on the error, from the pixel's own bands or from missing guides


@dataclass(frozen=True)
class Holdout:
    """A sample patch with a child mask hidden, filled by a model that never saw the hidden pixels."""

    fold: int
    patch: Patch
    hidden: np.ndarray
    values: np.ndarray  # (band, y, x)
    cues: ErrorFeatures

    @property
    def errors(self) -> np.ndarray:
        """(hidden pixel, band)"""
        return self.values[:, self.hidden].T - self.patch.scene.values[:, self.hidden].T
