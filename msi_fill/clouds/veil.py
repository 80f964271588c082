"""Wide, smooth cloud that the detector misses, found by plain subtraction of another date.

A witness is fitted on a window's unflagged cells. Under a cloud wider than the window those are cloud too, and it
would pass them as ground. This test fits nothing, so it comes first.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from msi_fill.clouds.clouds import LARGE
from msi_fill.clouds.evidence import LIKELY, Evidence
from msi_fill.clouds.shapes import Blobs
from msi_fill.core.patch import Image

BANDS = ("blue", "red", "swir16")
THIN, THICK = 0.04, 0.2  # gains in blue reflectance; sun glint on water stays below the second
MOST_AIR = 0.1  # by which clear air, or its correction, can part two dates
SMOOTH = 31  # cells
WATER = 0.04  # shortwave infrared reflectance


@dataclass(frozen=True)
class View:
    image: Image
    clear: np.ndarray  # (y, x)
    darkest: float  # the whole date's least blue, which is the light of its air


def find(view: View, others: Sequence[View], evidence: Evidence) -> np.ndarray:
    """The large areas that are whiter than in every date that sees them, and touch a large thick or flagged one."""
    others = [other for other in others if set(BANDS) <= set(other.image.roles) & set(view.image.roles)]
    if not others:
        return np.zeros_like(view.clear)
    gain = np.minimum.reduce([np.where(other.clear, _whitening(view, other), np.inf) for other in others])
    gain[np.isinf(gain)] = 0
    blobs, cores = Blobs(gain > THIN), Blobs((evidence.cloud >= LIKELY) | (gain > THICK))
    return blobs.only((blobs.area >= LARGE) & blobs.touch(cores.only(cores.area >= LARGE)))


def _whitening(view: View, other: View) -> np.ndarray:
    """The gain in blue, where it is a cloud's: bare soil gains far more red, and snow no shortwave infrared."""
    now, then = ([image.values[image.roles.index(role)] for role in BANDS] for image in (view.image, other.image))
    gains = np.subtract(now, then) * (view.image.seen & other.clear)
    air = min(max(view.darkest - other.darkest, 0), MOST_AIR)
    if np.count_nonzero(gains[0] > THIN + air) < LARGE:
        return np.zeros_like(gains[0])

    def white(blue: np.ndarray, red: np.ndarray, infrared: np.ndarray) -> np.ndarray:
        return (blue > 0.7 * red) & (infrared > 0.15 * (blue - air))

    # A field that has changed under a veil would make a hole in it.
    veiled = white(*gains) | white(*(cv2.blur(gain, (SMOOTH, SMOOTH)) for gain in gains))
    blue = gains[0] - air
    return blue * (veiled & ((then[2] > WATER) | (blue > THICK)))
