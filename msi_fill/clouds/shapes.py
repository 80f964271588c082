"""Small operations on maps of pixels."""

import cv2
import numpy as np

from msi_fill.core.patch import Image


def dilate(pixels: np.ndarray, radius: int) -> np.ndarray:
    offsets = np.arange(-radius, radius + 1)
    disc = np.hypot(offsets, offsets[:, None]) <= radius + 0.5
    return cv2.dilate(pixels.view(np.uint8), disc.view(np.uint8)).view(bool)


def shrink(image: Image, shape: tuple[int, int]) -> Image:
    """Average down to `shape`. A cell is known where most of it is."""
    if shape == image.values.shape[1:]:
        return image

    def mean(layers: np.ndarray) -> np.ndarray:
        return np.stack([cv2.resize(layer, shape[::-1], interpolation=cv2.INTER_AREA) for layer in layers])

    if image.known.all():
        return Image(mean(image.values), np.ones((len(image.roles), *shape), bool), image.roles)
    share = mean(image.known.astype(np.float32))
    return Image(mean(image.values * image.known) / np.maximum(share, 1e-3), share >= 0.5, image.roles)


def resize_codes(codes: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    return cv2.resize(codes, shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


class Blobs:
    """The connected parts of a map. Each measure has one entry a blob, after one for the background."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.count, labels = cv2.connectedComponents(pixels.view(np.uint8))
        self.labels = np.asarray(labels, np.int32)
        self.pixels = pixels
        self._inside = self.labels[pixels]
        self.area = np.bincount(self._inside, minlength=self.count)

    def sum(self, layer: np.ndarray) -> np.ndarray:
        return np.bincount(self._inside, layer[self.pixels], self.count)

    def mean(self, layer: np.ndarray, where: np.ndarray) -> np.ndarray:
        return self.sum(layer * where) / np.maximum(self.sum(where), 1)

    def touch(self, pixels: np.ndarray) -> np.ndarray:
        return self.sum(pixels) > 0

    def only(self, chosen: np.ndarray) -> np.ndarray:
        """The map of the chosen blobs."""
        return np.take(chosen, self.labels) & self.pixels


def joined(pixels: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """The seeds, and the pixels that are connected to one."""
    blobs = Blobs(pixels | seeds)
    return blobs.only(blobs.touch(seeds))


def sample(where: np.ndarray, most: int = 4000) -> np.ndarray:
    """The flat indexes of some true pixels, evenly spread."""
    picked = np.flatnonzero(where)
    return picked[:: 1 + len(picked) // most]


def gather(layers: np.ndarray, picked: np.ndarray) -> np.ndarray:
    """(band, pixel) from (band, y, x), at flat indexes."""
    rows, columns = np.divmod(picked, layers.shape[2])
    return layers[:, rows, columns]
