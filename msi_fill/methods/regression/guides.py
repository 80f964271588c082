"""Closing the holes in the guides, so that one model serves whichever of them see a pixel."""

from collections.abc import Sequence

import numpy as np

from msi_fill.core.patch import Image, grow
from msi_fill.methods.regression.gaussian import Gaussian
from msi_fill.methods.regression.spread import Links, spread

SAMPLE = 12_000


def joint_statistics(places: Sequence[Sequence[Image]]) -> Gaussian:
    """Of all the guides' bands together, given the guides of several places."""
    samples = sparse_pixels([guides[0] for guides in places])
    parts = [gathered(guides, pixels) for guides, pixels in zip(places, samples, strict=True)]
    return Gaussian.fit(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def sparse_pixels(images: Sequence[Image]) -> list[np.ndarray]:
    """For each image, a grid of its pixels. Together they are enough for a covariance."""
    step = 1 + int(np.sqrt(sum(image.seen.size for image in images) / SAMPLE))
    grids = [np.zeros_like(image.seen) for image in images]
    for grid in grids:
        grid[::step, ::step] = True
    return grids


def completed(guides: Sequence[Image], joint: Gaussian, wanted: Sequence[int]) -> list[np.ndarray]:
    """The wanted guides' (band, y, x) values. A hole takes what the others imply, and meets its edge with no seam."""
    results = []
    for index in wanted:
        guide, own = guides[index], bands_of(guides, index)
        hole = ~guide.seen
        if not hole.any():
            results.append(guide.values)
            continue
        shore = grow(hole, 1) & ~hole
        values, known = gathered(guides, shore)
        known[:, own] = False
        misfit = (values - joint.complete(values, known))[:, own]
        seam = spread(misfit, np.flatnonzero(shore), ~hole, Links.even(hole.shape))
        values, known = gathered(guides, hole)
        blind = ~known[:, own].any(axis=1, keepdims=True)
        result = guide.values.copy()
        result[:, hole] = (joint.complete(values, known)[:, own] + blind * seam).T
        results.append(result)
    return results


def bands_of(guides: Sequence[Image], index: int) -> slice:
    start = sum(len(guide.values) for guide in guides[:index])
    return slice(start, start + len(guides[index].values))


def gathered(guides: Sequence[Image], pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(pixel, band) values and validity of all the guides side by side."""
    at = np.flatnonzero(pixels)

    def taken(layers: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([layer.reshape(len(layer), -1).take(at, axis=1) for layer in layers]).T.copy()

    return taken([guide.values for guide in guides]), taken([guide.known for guide in guides])
