"""Telling ground that the sensor never covered from gaps in what it did."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage


def outside(empty: Sequence[np.ndarray], nodata_is_outside: bool) -> np.ndarray:
    """(y, x): the cells beyond the scene's footprint. `empty` is each date's nodata, the scene's first."""
    if nodata_is_outside:
        return empty[0]
    labels, _ = ndimage.label(np.logical_and.reduce(empty))
    rim = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    return np.isin(labels, rim[rim > 0])
