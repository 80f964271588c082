"""Child masks: clear pixels to hide, under shapes like the real gaps and as deep."""

import cv2
import numpy as np

from msi_fill.core.patch import DEPTH_STEPS, Patch, Sample, distance_to

SHARE = 0.2  # of the clear pixels, in each fold
FEWEST_CLEAR = 100
MANY_PATCHES = 8


def folds(sample: Sample, count: int, rng: np.random.Generator) -> list[list[np.ndarray]]:
    """For each fold, a (y, x) mask for each patch."""
    clear = [patch.scene.seen for patch in sample.patches]
    if not count or sum(map(np.count_nonzero, clear)) < FEWEST_CLEAR:
        return []
    many = len(clear) >= MANY_PATCHES
    count = min(count, 2) if many else count  # they give examples enough, and each fold's network runs on every gap
    deep = sample.depths[1:][DEPTH_STEPS >= 12].sum() / max(sample.depths.sum(), 1)
    # With many patches, hiding one whole stands for the middle of a wide cloud.
    whole = rng.permutation(len(clear))[: round(len(clear) * count * SHARE * deep / 2)] if many else np.arange(0)
    masks = [_shapes(patch, count, deep, rng) for patch in sample.patches]
    for turn, index in enumerate(whole):
        masks[index] = [clear[index] & (fold == turn % count) for fold in range(count)]
    return [list(fold) for fold in zip(*masks, strict=True)]


def _shapes(patch: Patch, count: int, deep: float, rng: np.random.Generator) -> list[np.ndarray]:
    clear = patch.scene.seen
    candidates = clear & patch.guided if (clear & patch.guided).sum() > clear.sum() / 2 else clear
    inside = distance_to(clear) - distance_to(~clear) if not clear.all() else -_noise(clear.shape, 24, rng)
    taken, found = np.zeros_like(clear), []
    for _ in range(count):
        free, total = candidates & ~taken, SHARE * np.count_nonzero(candidates)
        blob = _highest(_noise(clear.shape, max(clear.shape) / 2, rng), free, total * min(1.2 * deep, 0.7))
        # The real gaps, moved about, give the rest. If they are few, several copies do.
        copies = int(np.clip(SHARE / max(1 - clear.mean(), 1e-3), 1, 8))
        moved = np.max([_moved(inside, rng) for _ in range(copies)], axis=0) + 0.3 * _noise(clear.shape, 32, rng)
        found.append(blob | _highest(moved, free & ~blob, total - np.count_nonzero(blob)))
        taken |= found[-1]
    return found


def _moved(layer: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    flipped = layer[:: rng.choice([-1, 1]), :: rng.choice([-1, 1])]
    return np.roll(flipped, rng.integers(layer.shape), (0, 1))


def _noise(shape: tuple[int, ...], scale: float, rng: np.random.Generator) -> np.ndarray:
    coarse = rng.standard_normal([int(side / scale) + 2 for side in shape], np.float32)
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)


def _highest(score: np.ndarray, among: np.ndarray, count: float) -> np.ndarray:
    scores = score[among]
    if not 1 <= count < len(scores):
        return np.zeros_like(among)
    return among & (score > np.partition(scores, -int(count) - 1)[-int(count) - 1])
