"""AdaFill's three kinds of child mask: the holes that are cut into clear ground to learn from. True is a hole."""

import cv2
import numpy as np

PARENT_SHARE = 0.3


def strokes(side: int, rng: np.random.Generator) -> np.ndarray:
    canvas = np.zeros((side, side), np.uint8)
    for _ in range(rng.integers(15, 24)):
        segments = rng.integers(1, 6)
        angles, lengths = rng.uniform(0, 2 * np.pi, segments), rng.integers(10, 70, segments)
        moves = np.stack([np.cos(angles), np.sin(angles)], axis=1) * lengths[:, None]
        corners = np.cumsum([rng.uniform(0, side, 2), *moves], axis=0).astype(np.int32)
        cv2.polylines(canvas, [corners], False, (1,), int(rng.integers(10, 25)))
    return canvas > 0


def box(side: int, rng: np.random.Generator) -> np.ndarray:
    canvas = np.zeros((side, side), bool)
    height, width = (rng.uniform(0.3, 0.7, 2) * side).round().astype(int)
    top, left = rng.integers(side - height + 1), rng.integers(side - width + 1)
    canvas[top : top + height, left : left + width] = True
    return canvas


def turned(parent: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray:
    """The real gaps, rotated and scaled about their middle."""
    middle = (np.array(parent.shape[::-1]) - 1) / 2
    transform = cv2.getRotationMatrix2D(tuple(middle), rng.uniform(0, 360), rng.uniform(0.7, 1.2))
    transform[:, 2] += (side - 1) / 2 - middle
    return cv2.warpAffine(parent.astype(np.uint8), transform, (side, side), flags=cv2.INTER_NEAREST) > 0


def child_mask(parent: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray:
    """Any of the three kinds, never empty."""
    if rng.random() < PARENT_SHARE and (mask := turned(parent, side, rng)).any():
        return mask
    return strokes(side, rng) if rng.random() < 0.5 else box(side, rng)
