"""Seeing through thin cloud, haze and shadow: the screen's coarse estimate, carried to every pixel and band."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cached_property

import numpy as np

from msi_fill.clouds import detector
from msi_fill.clouds.cells import Cells
from msi_fill.clouds.network import Prediction
from msi_fill.core.patch import Image, Reason, rms

SHOWS = 0.25  # the transparency from which a pixel under a cloud counts as corrected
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
TILE = 256  # pixels
ODD_STEP = 0.004  # reflectance


class Layer(IntEnum):
    """The first layers of a date's verdict. The packed sky follows them."""

    HIDDEN = 0  # the `Reason` of cells whose ground doesn't show well enough to learn from
    SPOILT = 1  # the `Reason` of all flagged cells
    FAINT = 2  # 1 where a flagged cell has any trace of the ground
    ODD = 3  # in steps of `ODD_STEP`: how far a cell stands out that no other date confirms


# Where each part of a sky lies among its layers, and its greatest value. Square roots are stored, in a byte each.
_PARTS: dict[str, tuple[int | slice, float]] = {
    "chance": (0, 1),
    "error": (1, 1),
    "transparency": (2, 1),
    "own_gain": (slice(3, 6), 8),
    "other_gain": (slice(6, 8), 2),
    "ground": (slice(8, 14), 1.2),  # 0 in a band that wasn't estimated
}
LAYERS = len(Layer) + 14


def pack(chance: np.ndarray, found: Prediction) -> np.ndarray:
    """The uint8 layers of a sky, from the (y, x) chance that a cell is spoilt and what the network found."""
    parts = found._asdict() | {"chance": chance[None], "error": np.exp(found.log_error)}
    scaled = np.concatenate([parts[name] / greatest for name, (_, greatest) in _PARTS.items()])
    return (255 * np.sqrt(scaled.clip(0, 1)) + 0.5).astype(np.uint8)


class Sky:
    """A date's sky over a window of pixels. It is of use at flagged pixels, two cells or more from a cut edge."""

    def __init__(self, layers: np.ndarray, cells: Cells) -> None:
        """`layers` is the verdict in `cells.window`."""
        self._layers, self._cells = layers, cells

    def _unpacked(self, name: str) -> np.ndarray:
        """One part of the sky on the cells."""
        where, greatest = _PARTS[name]
        return np.square(self._layers[len(Layer) :][where] / np.float32(255)) * np.float32(greatest)

    @cached_property
    def estimated(self) -> np.ndarray:
        """(y, x): the network has judged the pixel. A quality layer alone gives no estimate."""
        return self._cells.repeated(self._layers[-6] > 0)

    @cached_property
    def faint(self) -> np.ndarray:
        """(y, x): some trace of the ground shows."""
        return self._cells.repeated(self._layers[Layer.FAINT] > 0)

    @cached_property
    def shows(self) -> np.ndarray:
        """(y, x): enough of it shows for the pixel to count as corrected, and not as replaced."""
        shaded = self._layers[Layer.SPOILT] == Reason.SHADOW.value
        return self.faint & self._cells.repeated(shaded | (self._unpacked("transparency") > SHOWS))

    @cached_property
    def error(self) -> np.ndarray:
        """(y, x): the error90 of `corrected`, in reflectance."""
        return self._cells.enlarged(self._unpacked("error"))

    @cached_property
    def doubtful(self) -> np.ndarray:
        """(y, x): it may well be ground after all."""
        return self._cells.enlarged(self._unpacked("chance")) < DOUBTFUL

    @cached_property
    def _transparency(self) -> np.ndarray:
        return self._cells.enlarged(self._unpacked("transparency"))

    def corrected(self, scene: Image, where: np.ndarray, guides: Sequence[Image] = ()) -> Image:
        """The scene as a clear sky would show it.

        Args:
            scene: As observed, with what a mask covers hidden.
            where: (y, x): the pixels to correct. The others keep their values.
            guides: Other dates, best first. They lend their detail where the scene's own is lost.
        """
        values, cells = scene.values.copy(), self._cells
        # Small tiles stay in the processor's cache, and many hold nothing to correct.
        for tile in cells.pixels.tiles(TILE):
            if (wanted := where[tile.within(cells.pixels)]).any():
                around = Cells(tile.grown(2 * cells.size).clipped(cells.pixels), cells.size)
                sky, part = (
                    Sky(self._layers[:, *around.window.within(cells.window)], around),
                    around.pixels.within(cells.pixels),
                )
                seen = scene.crop(*part)
                for band, value in sky._bands(seen, _stand_in(seen, [guide.crop(*part) for guide in guides])):
                    np.copyto(values[band][tile.within(cells.pixels)], value[tile.within(around.pixels)], where=wanted)
        return Image(values, scene.known, scene.roles, scene.days)

    def _bands(self, scene: Image, other: Image | None) -> Iterator[tuple[int, np.ndarray]]:
        """Each band's corrected values: the cells' ground, with the detail within them from the two dates."""
        cells, estimated = self._cells, self._layers[-6:, self._layers[-6] > 0]
        bands = detector.usable_bands(scene.roles)[: np.count_nonzero(estimated.all(axis=1))]
        if not (bands and estimated.size):
            return
        coarse = self._unpacked("ground")
        own_means = cells.known_means([scene.values[band] for band in bands], [scene.known[band] for band in bands])
        own_gain = [cells.enlarged(gain) for gain in self._unpacked("own_gain")]
        ground = np.empty((len(bands), *cells.pixels.shape), np.float32)
        for index, (band, mean) in enumerate(zip(bands, own_means, strict=True)):
            np.subtract(scene.values[band], cells.enlarged(mean), out=ground[index])
            ground[index] *= own_gain[(0, 0, 0, 1, 2, 2)[index]] * scene.known[band]
            ground[index] += cells.enlarged(coarse[index])
        if other:
            means = cells.known_means([other.values[band] for band in bands], [other.known[band] for band in bands])
            other_gain = [cells.enlarged(gain) * other.known[bands[0]] for gain in self._unpacked("other_gain")]
            for index, (band, mean) in enumerate(zip(bands, means, strict=True)):
                ground[index] += other_gain[index > 2] * (other.values[band] - cells.enlarged(mean))
        np.maximum(ground, 1e-4, out=ground)

        yield from zip(bands, ground, strict=True)
        for band, role in enumerate(scene.roles):
            if band not in bands:
                value = self._following(band, bands, ground, scene, other)
                yield band, np.minimum(value, CLEAR_CIRRUS) if role == "cirrus" and not other else value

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
            kept = 0 if role in ("cirrus", "nir09") else np.square(self._transparency)
            value += (1 - kept) * other.known[band] * (apart(other) - value)
        for index, weight in terms:
            value += weight * ground[index]
        return np.maximum(value, 1e-4)


def fill_weight(
    corrected: np.ndarray, error: np.ndarray, fill: np.ndarray, fill_error: np.ndarray, faint: np.ndarray
) -> np.ndarray:
    """The share of the fill in each pixel, by the variances of the two estimates.

    Args:
        corrected: (band, pixel) reflectance, by `Sky.corrected`.
        error: Its error90 in reflectance, for each pixel.
        fill: (band, pixel) reflectance, from the other dates.
        fill_error: Its error90; NaN if it has none, and then the fill is taken whole.
        faint: Whether any trace of the ground shows.
    """
    variance = np.square(FILL_ERROR_FACTOR * fill_error) + 1e-12
    # Where the scene shows ground that lies beyond the fill's bound, it has changed as no other date tells.
    surprise = faint * np.square(np.square(rms(corrected - fill)) / variance)
    return np.nan_to_num(error**2 / (error**2 + variance) / (1 + surprise), nan=1)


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
