"""Things that happen to the ground or the sky, painted onto Sentinel-2 stacks of reflectance x 10000."""

from collections.abc import Sequence

import numpy as np

from msi_fill.demo.ground import WATER
from msi_fill.demo.synthetic import BANDS

SNOW = (8100, 8000, 7800, 8000, 8000, 7900, 7700, 7200, 7200, 3800, 60, 800, 650)
CHAR = (1150, 900, 700, 650, 720, 820, 900, 900, 1000, 350, 12, 1600, 1600)
# Each event's spectrum, and how much of the ground's own texture shows through it.
EVENTS = {"flood": (WATER, 0.02), "burn": (CHAR, 0.2), "snow": (SNOW, 0.2)}


def paint(values: np.ndarray, names: Sequence[str], event: str, where: np.ndarray) -> np.ndarray:
    """The (band, y, x) stack after a flood, a burn or snow on `where`."""
    spectrum, showing = EVENTS[event]
    cover = np.array([spectrum[BANDS.index(name)] for name in names])[:, None, None]
    return blend(values, cover, (1 - showing) * where)


def blend(values: np.ndarray, cover: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    return ((1 - opacity) * values + opacity * cover).round().astype(values.dtype)
