"""The edge of a cloud that a user's mask has missed. Distances are in pixels from the mask."""

import numpy as np

from msi_fill.gaps.departure import Departure
from msi_fill.gaps.shapes import dilate

WIDEST = 5  # of a rim; what goes on further is a change of the ground
BEYOND = 9  # the rings out to here show how restless the ground near the mask is
STRAY = 3  # standard deviations
EXCESS = 0.15  # the share of a ring's pixels that must stray, on top of the share beyond the rim
FEWEST = 20  # pixels in a ring to judge it by


def width(departure: Departure, distance: np.ndarray, seen: np.ndarray) -> int:
    """How many rings around the mask look cloudy or shaded, when the ground just beyond them doesn't."""
    near = seen & (distance < BEYOND + 0.5)
    ring = np.minimum((distance[near] + 0.5).astype(int), WIDEST + 1)
    pixels = np.bincount(ring, minlength=WIDEST + 2)[1:]
    share = np.bincount(ring, _strays(departure)[near], WIDEST + 2)[1:] / np.maximum(pixels, 1)
    excess = share[:-1] - share[-1]
    if min(pixels[0], pixels[-1]) < FEWEST or excess[0] < EXCESS + 1 / np.sqrt(pixels[0]):
        return 0
    return int(np.cumprod(excess > EXCESS / 2).sum())


def suspects(departure: Departure, distance: np.ndarray, rim_width: int) -> np.ndarray:
    """The rim, and the wisps and small clouds that such a mask has missed further out."""
    wisps = (departure.haze_score > STRAY) & departure.whitened & (distance < 3 * BEYOND)
    wisps |= _strays(departure) & (distance < rim_width + 3)
    wisps = ~dilate(~wisps, 1)  # lone pixels are glints
    return (distance > 0) & ((distance < rim_width + 0.5) | dilate(wisps, 2))


def _strays(departure: Departure) -> np.ndarray:
    return (departure.haze_score > STRAY) | (departure.shade_score > STRAY)
