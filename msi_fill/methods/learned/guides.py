"""Closing the holes in the guides, so that one model serves whichever of them see a pixel."""

from collections.abc import Sequence

import numpy as np

from msi_fill.methods.learned.gaussian import Gaussian
from msi_fill.methods.learned.spread import Links, spread
from msi_fill.patch import Image, grow

SAMPLE = 12_000


def joint_statistics(places: Sequence[Sequence[Image]]) -> Gaussian:
    """Of all the guides' bands together, given the guides of several places."""
    step = 1 + int(np.sqrt(sum(guides[0].known[0].size for guides in places) / SAMPLE))
    parts = []
    for guides in places:
        pixels = np.zeros(guides[0].known.shape[1:], bool)
        pixels[::step, ::step] = True
        parts.append(_pixels(guides, pixels))
    return Gaussian.fit(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def completed(guides: Sequence[Image], joint: Gaussian) -> list[np.ndarray]:
    """Each guide's (band, y, x) values. A hole takes what the other guides imply, and meets its edge with no seam."""
    results, start = [], 0
    for guide in guides:
        own = slice(start, start := start + len(guide.values))
        hole = ~guide.seen
        if not hole.any():
            results.append(guide.values)
            continue
        shore = grow(hole, 1) & ~hole
        values, known = _pixels(guides, shore)
        known[:, own] = False
        misfit = (values - joint.complete(values, known))[:, own]
        seam = spread(misfit, np.flatnonzero(shore), ~hole, Links.even(hole.shape))
        values, known = _pixels(guides, hole)
        blind = ~known[:, own].any(axis=1, keepdims=True)
        result = guide.values.copy()
        result[:, hole] = (joint.complete(values, known)[:, own] + blind * seam).T
        results.append(result)
    return results


def _pixels(guides: Sequence[Image], pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    at = np.flatnonzero(pixels)

    def gathered(layers: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([layer.reshape(len(layer), -1).take(at, axis=1) for layer in layers]).T.copy()

    return gathered([guide.values for guide in guides]), gathered([guide.known for guide in guides])
