"""Telling ground that the sensor never covered from gaps in what it did. Lengths are in cells of the overview."""

from collections.abc import Sequence

import cv2
import numpy as np

from msi_fill.core.patch import grow
from msi_fill.core.scene import Scene

TOLERANCE = 1.3  # how far the data may stay from a straight edge
SHORTEST_EDGE, LONG_EDGE = 24, 50
STRIPES_BEGAN = np.datetime64("2003-05-31")
THINNEST = 2  # a sliver along the border is no swath edge


def joined(pixels: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """The patches of `pixels` that hold a seed."""
    count, labels = cv2.connectedComponents(np.ascontiguousarray(pixels).view(np.uint8))
    return np.take(np.bincount(labels[pixels & seeds], minlength=count) > 0, labels.astype(np.int32, copy=False))


def reaching_border(cells: np.ndarray) -> np.ndarray:
    border = np.ones_like(cells)
    border[1:-1, 1:-1] = False
    return joined(cells, border)


def shared_shore(unseen: np.ndarray, blanks: Sequence[np.ndarray]) -> np.ndarray:
    """Two counts: the pixels beside what no date sees, and those of them that the scene and another date both see."""
    shore = grow(unseen, 1) & ~unseen
    return np.array(
        [np.count_nonzero(shore), np.count_nonzero(shore & ~blanks[0] & ~np.logical_and.reduce(blanks[1:]))]
    )


def is_clipped(shore: np.ndarray) -> bool:
    """Whether the dates were cut to one outline, by `shared_shore`. The edges of two swaths only cross."""
    return bool(shore[1] >= max(0.1 * shore[0], SHORTEST_EDGE))


def is_striped(scene: Scene, side: np.ndarray) -> bool:
    """Whether thin nodata that the dates share is Landsat 7's stripes: by the sensor, or by how they meet one side."""
    is_late = scene.date is None or scene.date >= STRIPES_BEGAN
    if scene.sensor == "tm" and is_late and "4-5" not in (scene.product or ""):
        return True
    return bool(np.count_nonzero(side[1:] > side[:-1]) >= 3 and side.mean() < 0.5)


def beyond_swath(empty: np.ndarray) -> np.ndarray:
    """(y, x): the `empty` cells beyond a straight edge.

    A swath edge is a side of the data's convex hull that the data follows. Across a cloud, a side only bridges.
    """
    if empty.all() or not (empty[[0, -1]].any() or empty[:, [0, -1]].any()):
        return empty & empty.all()
    rows, columns = np.mgrid[: empty.shape[0], : empty.shape[1]]
    hull = cv2.convexHull(cv2.findNonZero((~empty).view(np.uint8))).reshape(-1, 2).astype(float)
    shore = ~empty & grow(empty, 1)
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
