"""Seeing through thin cloud, haze and shadow: the screen's coarse estimate, carried to every pixel and band."""

from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property

import cv2
import numpy as np

from msi_fill.clouds import detector
from msi_fill.clouds.cells import Cells
from msi_fill.clouds.network import Prediction
from msi_fill.core.patch import Image

SHOWS = 0.1  # the scene's share in a pixel, from which it counts as corrected and not as replaced
DOUBTFUL = 0.9  # below this chance of being spoilt, a pixel may well have been ground
FILL_ERROR_FACTOR = 1.2  # the fill's bound comes from clear ground, which is easier than what clouds hide

# The bands that the network lacks change as these mixes of blue, green, red and NIR do.
FOLLOWS = {
    "coastal": (1, 0, 0, 0),
    "rededge1": (0, 0.3, 0.55, 0.15),
    "rededge2": (0, 0.15, 0.15, 0.7),
    "rededge3": (0, 0, 0.05, 0.95),
    "nir08": (0, 0, 0, 1),
    "nir09": (0, 0, 0, 0.35),  # above the air; below it, this band is as bright as the NIR
    "cirrus": (0, 0, 0, 0),
    "swir16": (0, 0, 0.7, 0.3),
    "swir22": (0, 0, 0.9, 0.1),
}
CORRECTABLE = {*detector.BANDS, *FOLLOWS}
CLEAR_CIRRUS = 0.002  # reflectance
ODD_STEP = 0.004  # reflectance


class Layer(IntEnum):
    """The first layers of a date's verdict. The packed sky follows them."""

    HIDDEN = 0  # the `Reason` of cells whose ground doesn't show well enough to learn from
    SPOILT = 1  # the `Reason` of all flagged cells
    FAINT = 2  # 1 where a flagged cell has any trace of the ground
    ODD = 3  # in steps of `ODD_STEP`: how far a cell stands out that no other date confirms


# The greatest value of each layer of a sky. Their square roots are stored, in a byte each.
_LIMITS = np.array([1, 1, 1, *[8] * 3, *[2] * 2, *[1.2] * 6], np.float32)[:, None, None]
LAYERS = len(Layer) + len(_LIMITS)


def pack(chance: np.ndarray, found: Prediction) -> np.ndarray:
    """The uint8 layers of a sky, from the (y, x) chance that a cell is spoilt and what the network found."""
    parts = [chance[None], np.exp(found.log_error), found.transparency, found.own_gain, found.other_gain, found.ground]
    return (255 * np.sqrt((np.concatenate(parts) / _LIMITS).clip(0, 1)) + 0.5).astype(np.uint8)


class Sky:
    """A date's sky over a window of pixels. It is of use at flagged pixels, two cells or more from a cut edge."""

    def __init__(self, layers: np.ndarray, cells: Cells) -> None:
        """`layers` is the verdict in `cells.window`."""
        unpacked = np.square(layers[len(Layer) :] / np.float32(255)) * _LIMITS
        self._cells, self._faint = cells, layers[Layer.FAINT]
        self._chance, self._error, self._transparency = unpacked[:3]
        self._own_gain, self._other_gain, ground = np.split(unpacked[3:], [3, 5])
        estimated = layers[-6:, layers[-6] > 0].all(axis=1)
        self._ground = ground[estimated]

    @cached_property
    def estimated(self) -> np.ndarray:
        """(y, x): the network has judged the pixel. A quality layer alone gives no estimate."""
        return self._cells.enlarged(self._ground[0]) > 0

    @cached_property
    def faint(self) -> np.ndarray:
        """(y, x): some trace of the ground shows."""
        return self._cells.enlarged(self._faint.astype(np.float32)) > 0.5

    @cached_property
    def error(self) -> np.ndarray:
        """(y, x): the error90 of `corrected`, in reflectance."""
        return self._cells.enlarged(self._error)

    @cached_property
    def transparency(self) -> np.ndarray:
        """(y, x): the scene's share in `corrected`."""
        return self._cells.enlarged(self._transparency)

    @cached_property
    def doubtful(self) -> np.ndarray:
        """(y, x): it may well be ground after all."""
        return self._cells.enlarged(self._chance) < DOUBTFUL

    def corrected(self, scene: Image, where: np.ndarray, guides: Sequence[Image] = ()) -> Image:
        """The scene as a clear sky would show it.

        Args:
            scene: As observed, with what a mask covers hidden.
            where: (y, x): the pixels to correct. The others keep their values.
            guides: Other dates, best first. They lend their detail where the scene's own is lost.
        """
        bands = detector.usable_bands(scene.roles)[: len(self._ground)]
        if not bands or not where.any():
            return scene
        cells, other = self._cells, _stand_in(scene, guides)
        own_means = cells.known_means([scene.values[band] for band in bands], [scene.known[band] for band in bands])
        own_gain = [cells.enlarged(gain) for gain in self._own_gain]
        ground = np.empty((len(bands), *where.shape), np.float32)
        for index, (band, mean) in enumerate(zip(bands, own_means, strict=True)):
            np.subtract(scene.values[band], cells.enlarged(mean), out=ground[index])
            ground[index] *= own_gain[(0, 0, 0, 1, 2, 2)[index]] * scene.known[band]
            ground[index] += cells.enlarged(self._ground[index])
        if other:
            means = cells.known_means([other.values[band] for band in bands], [other.known[band] for band in bands])
            other_gain = [cells.enlarged(gain) * other.known[bands[0]] for gain in self._other_gain]
            for index, (band, mean) in enumerate(zip(bands, means, strict=True)):
                ground[index] += other_gain[index > 2] * (other.values[band] - cells.enlarged(mean))
        np.maximum(ground, 1e-4, out=ground)

        values, mask = scene.values.copy(), where.view(np.uint8)
        for band, role in enumerate(scene.roles):
            value = ground[bands.index(band)] if band in bands else self._following(band, bands, ground, scene, other)
            cv2.copyTo(np.minimum(value, CLEAR_CIRRUS) if role == "cirrus" and not other else value, mask, values[band])
        return Image(values, scene.known, scene.roles, scene.days)

    def _following(
        self, band: int, bands: list[int], ground: np.ndarray, scene: Image, other: Image | None
    ) -> np.ndarray:
        """A band that the network lacks: a mix of the corrected ones, and what sets this band apart from that mix."""
        role = scene.roles[band]
        mix = (0, 0, 0, 1) if role == "nir09" and "cirrus" not in scene.roles else FOLLOWS.get(role or "", ())
        terms = [(index, np.float32(weight)) for index, weight in enumerate(mix) if weight]

        def apart(image: Image) -> np.ndarray:
            return image.values[band] - sum(weight * image.values[bands[index]] for index, weight in terms)

        value = apart(scene)
        if other and other.known[band].any():
            # High clouds rise above the water vapour, so they stand out in the bands that it absorbs.
            kept = 0 if role in ("cirrus", "nir09") else np.square(self.transparency)
            value += (1 - kept) * other.known[band] * (apart(other) - value)
        for index, weight in terms:
            value += weight * ground[index]
        return np.maximum(value, 1e-4)


def fill_weight(corrected: np.ndarray, error: np.ndarray, fill: np.ndarray, fill_error: np.ndarray) -> np.ndarray:
    """The share of the fill in each pixel, by the variances of the two estimates.

    Args:
        corrected: (band, pixel) reflectance, by `Sky.corrected`.
        error: Its error90 in reflectance, for each pixel.
        fill: (band, pixel) reflectance, from the other dates.
        fill_error: Its error90; NaN if it has none, and then the fill is taken whole.
    """
    # Where the two lie further apart than they can, the scene has shown a change that no other date holds.
    surprise = (np.square(corrected - fill).mean(axis=0) - error**2).clip(0)
    variance = np.square(FILL_ERROR_FACTOR * fill_error) + surprise
    return np.nan_to_num(error**2 / (error**2 + variance + 1e-12), nan=1)


def _stand_in(scene: Image, guides: Sequence[Image]) -> Image | None:
    """In the scene's bands: each pixel from the first guide that sees it. A band that the guide lacks is unknown."""
    values, known = np.zeros_like(scene.values), np.zeros_like(scene.known)
    wanted, missing = detector.usable_bands(scene.roles), np.ones(known.shape[1:], bool)
    for guide in guides:
        if not (has := detector.usable_bands(guide.roles)):
            continue
        if guide.roles == scene.roles and guide.seen.all() and missing.all():
            return guide
        named = {band: guide.roles.index(role) for band, role in enumerate(scene.roles) if role and role in guide.roles}
        taken = missing & guide.seen
        for band, source in (named | dict(zip(wanted, has, strict=False))).items():
            np.copyto(values[band], guide.values[source], where=taken)
            known[band] |= taken
        if not (missing := missing & ~taken).any():
            break
    return None if missing.all() else Image(values, known, scene.roles)
