"""Telling ground that the sensor never covered from gaps in what it did. Lengths are in cells of the overview."""

from collections.abc import Sequence

import cv2
import numpy as np

from msi_fill.clouds.shapes import dilate, joined

TOLERANCE = 1.3  # how far the data may stay from a straight edge
SHORTEST_EDGE, LONG_EDGE = 24, 50
THINNEST = 2  # a sliver along the border is no swath edge


def outside(empty: Sequence[np.ndarray], nodata_is_outside: bool) -> np.ndarray:
    """(y, x): the cells beyond the scene's footprint. `empty` is each date's nodata, the scene's first."""
    own = empty[0]
    border = np.ones_like(own)
    border[1:-1, 1:-1] = False
    if nodata_is_outside or own.all():
        return own
    if not own[border].any():
        return np.zeros_like(own)
    shared = np.logical_and.reduce(empty) & (len(empty) > 1)
    return joined(shared, shared & border) | _beyond_straight_edges(own)


def _beyond_straight_edges(empty: np.ndarray) -> np.ndarray:
    """A swath edge is a side of the data's convex hull that the data follows. Across a cloud, a side only bridges."""
    rows, columns = np.mgrid[: empty.shape[0], : empty.shape[1]]
    hull = cv2.convexHull(cv2.findNonZero((~empty).view(np.uint8))).reshape(-1, 2).astype(float)
    shore = ~empty & dilate(empty, 1)
    beyond = np.zeros_like(empty)
    for (x, y), (dx, dy) in zip(hull, np.roll(hull, -1, axis=0) - hull, strict=True):
        if (length := np.hypot(dx, dy)) < 4:
            continue
        out = ((columns - x) * dy - (rows - y) * dx) / length
        along = columns if abs(dx) > abs(dy) else rows
        crossing = len(np.unique(along[np.abs(out) <= 0.5]))
        followed = len(np.unique(along[shore & (out > -TOLERANCE)]))
        # Clouds may hide much of a long edge; a short one must show whole, or it may be a cloud's own.
        needed = min(max(SHORTEST_EDGE, 0.9 * crossing), max(LONG_EDGE, 0.25 * crossing))
        if out.max() >= THINNEST and followed >= min(needed, min(empty.shape)):
            beyond |= out > -1
    return beyond & empty
