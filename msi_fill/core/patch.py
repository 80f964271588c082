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
LEAST_CLEAR = 0.02  # the share of a date that must be clear for it to show ground
FEWEST_FOR_SERIES = 4  # dated guides
MANY_PATCHES = 8  # in the sample of a large scene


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

    def like(self, other: "Image") -> "Image | None":
        """With the other's bands, in their order; None if it lacks one."""
        if self.roles == other.roles:
            return self
        if not all(role and role in self.roles for role in other.roles):
            return None
        bands = [self.roles.index(role) for role in other.roles]
        return Image(self.values[bands], self.known[bands], other.roles, self.days)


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


def nearness(days: np.ndarray) -> np.ndarray:
    """How much views so many days away say of a date, from 1 down: by the days, or else by the season."""
    off_season = np.abs((days + 182.6) % 365.25 - 182.6)
    return 1 / (1 + np.abs(days) / 20) + 0.12 / (1 + off_season / 20)


def rms(values: np.ndarray) -> np.ndarray:
    """The root mean square over the first axis."""
    return np.sqrt(np.einsum("i...,i...->...", values, values) / np.float32(len(values)))


def shrink(layers: np.ndarray, cell: int) -> np.ndarray:
    """The float32 mean of each cell of (..., y, x) layers, counting what lies past the edge as 0."""
    *leading, height, width = layers.shape
    rows, columns = -(-height // cell), -(-width // cell)
    padded = np.asarray(layers, np.float32)
    if (rows * cell, columns * cell) != (height, width):
        padded = np.zeros((*leading, rows * cell, columns * cell), np.float32)
        padded[..., :height, :width] = layers
    tall = padded.reshape(-1, columns * cell)
    return cv2.resize(tall, (columns, len(tall) // cell), interpolation=cv2.INTER_AREA).reshape(*leading, rows, columns)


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
    """Signs of how wrong some filled pixels may be. Each array has one entry for each of the pixels."""

    given: tuple[bool, ...]  # the bands that these pixels were filled from; each such kind is calibrated apart
    pixels: np.ndarray  # flat indexes into the patch
    named: dict[str, np.ndarray]  # whatever the logarithm of the error may be linear in
    depth: np.ndarray
    change: np.ndarray  # the reflectance by which change at the gap's edge, if it runs on, may make the pixel wrong
    scale: np.ndarray  # a known factor on the error, as from the pixel's own bands or from missing guides

    def rows(self, rows: np.ndarray | slice) -> "ErrorFeatures":
        named = {name: values[rows] for name, values in self.named.items()}
        return ErrorFeatures(
            self.given, self.pixels[rows], named, self.depth[rows], self.change[rows], self.scale[rows]
        )

    def at(self, pixels: np.ndarray) -> "ErrorFeatures":
        """Only those among the (y, x) pixels."""
        return self.rows(pixels.take(self.pixels))


@dataclass(frozen=True)
class Holdout:
    """A sample patch in which some known pixels were hidden, filled by a model that never saw them."""

    fold: int
    patch: Patch
    hidden: np.ndarray  # (y, x)
    values: np.ndarray  # (band, y, x)
    error_features: ErrorFeatures  # of the hidden pixels, and of the patch's real gaps

    @cached_property
    def hidden_features(self) -> ErrorFeatures:
        """Of the hidden pixels, row by row."""
        rows = np.flatnonzero(self.hidden.take(self.error_features.pixels))
        return self.error_features.rows(rows[np.argsort(self.error_features.pixels[rows], kind="stable")])

    @cached_property
    def errors(self) -> np.ndarray:
        """(hidden pixel, band), row by row."""
        return (self.values - self.patch.scene.values).reshape(len(self.values), -1).compress(self.hidden.ravel(), 1).T
