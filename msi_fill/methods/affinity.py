"""How well another date matches the scene: its shift, and how much of the scene it explains."""

from collections.abc import Sequence

import cv2
import numpy as np

from msi_fill.core.patch import Image

MAX_SHIFT = 4
FEWEST_PIXELS = 200


def edge_correlation(pairs: Sequence[tuple[Image, Image]]) -> np.ndarray | None:
    """Correlation of the two dates' edges at each shift of the second, or None if too few pixels are shared."""
    side = 2 * MAX_SHIFT + 1
    products, energies, shared = np.zeros((side, side)), np.zeros(2), 0
    for pair in pairs:
        (first, first_seen), (second, second_seen) = map(_edges, pair)
        both = first_seen & second_seen
        padded = np.pad(second, MAX_SHIFT)
        products += cv2.matchTemplate(padded, first, cv2.TM_CCORR)
        energies += np.square(first[both]).sum(), np.square(second[both]).sum()
        shared += both.sum()
    return products / np.sqrt(energies.prod()) if shared >= 5 * FEWEST_PIXELS and energies.all() else None


def best_shift(correlation: np.ndarray | None) -> tuple[int, int]:
    """The shift that lines the dates up, where one clearly beats leaving them."""
    if correlation is None or correlation.max() < max(0.1, 1.03 * correlation[MAX_SHIFT, MAX_SHIFT]):
        return 0, 0
    row, column = np.unravel_index(correlation.argmax(), correlation.shape)
    return int(row) - MAX_SHIFT, int(column) - MAX_SHIFT


def explained(pairs: Sequence[tuple[Image, Image]]) -> float | None:
    """The share of the scene's variance that a regression on the other date explains on unseen pixels."""
    targets, inputs = [], []
    for scene, other in pairs:
        scene, other = (image.crop(slice(None, None, 2), slice(None, None, 2)) for image in (scene, other))
        both = scene.seen & other.seen
        targets.append(scene.values[:, both].T)
        inputs.append(other.values[:, both].T)
    y, x = np.concatenate(targets).astype(float), np.concatenate(inputs).astype(float)
    if len(y) < FEWEST_PIXELS or not y.var(axis=0).any():
        return None
    y, x = y - y.mean(axis=0), x - x.mean(axis=0)
    weights = np.linalg.lstsq(x[::2].T @ x[::2], x[::2].T @ y[::2], rcond=1e-7)[0]
    return float(1 - np.square(y[1::2] - x[1::2] @ weights).sum() / np.square(y[1::2]).sum())


def _edges(image: Image) -> tuple[np.ndarray, np.ndarray]:
    """Edge strength, which is alike across seasons and sensors, less its local mean; and where it's known."""
    values = np.where(image.known, image.values, np.float32(0))
    strength = np.zeros(values.shape[1:], np.float32)
    for band in values:
        for dx, dy in ((1, 0), (0, 1)):
            strength += np.square(cv2.Sobel(band, cv2.CV_32F, dx, dy, ksize=1))
    seen = cv2.erode(image.seen.view(np.uint8), np.ones((3, 3), np.uint8)).astype(np.float32)
    strength = strength**0.25 * seen
    local = cv2.blur(strength, (9, 9)) / np.maximum(cv2.blur(seen, (9, 9)), 1e-3)
    edges = (strength - local) * seen
    # The outline of a flood or of snow, in one date alone, mustn't outweigh all the others.
    limit = 1.5 * np.median(np.abs(edges[seen > 0][::7])) if seen.any() else 0
    return np.clip(edges, -limit, limit), seen > 0
