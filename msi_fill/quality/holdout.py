"""Child masks, which hide clear pixels under shapes like the real gaps; and the self-check on what was hidden."""

from collections.abc import Sequence

import cv2
import numpy as np

from msi_fill.core.grid import Window
from msi_fill.core.patch import DEPTH_STEPS, MANY_PATCHES, WHITE, Holdout, Patch, Sample, distance_to
from msi_fill.core.result import SelfCheck
from msi_fill.quality.error_model import ErrorModel, Hidden, by_kind, quantile
from msi_fill.quality.indices import error_correlations

SHARE = 0.2  # of the clear pixels, in each fold
FEWEST_CLEAR = 100
MOST_SCORED, SCORED_SIDE = 16, 128  # squares on which SSIM is measured
MOST_PASTED = 4  # histories


def folds(sample: Sample, count: int, rng: np.random.Generator, share: float = SHARE) -> list[list[np.ndarray]]:
    """For each fold, a (y, x) mask for each patch."""
    clear = [patch.scene.seen for patch in sample.patches]
    if not count or sum(map(np.count_nonzero, clear)) < FEWEST_CLEAR:
        return []
    many = len(clear) >= MANY_PATCHES
    count = min(count, 2) if many else count  # they give examples enough, and each fold's network runs on every gap
    deep = sample.depths[1:][DEPTH_STEPS >= 12].sum() / max(sample.depths.sum(), 1)
    # With many patches, hiding one whole stands for the middle of a wide cloud.
    whole = rng.permutation(len(clear))[: round(len(clear) * count * share * deep / 2)] if many else np.arange(0)
    masks = [_shapes(patch, count, share, deep, rng) for patch in sample.patches]
    for turn, index in enumerate(whole):
        masks[index] = [clear[index] & (fold == turn % count) for fold in range(count)]
    return [list(fold) for fold in zip(*masks, strict=True)]


def _shapes(patch: Patch, count: int, share: float, deep: float, rng: np.random.Generator) -> list[np.ndarray]:
    clear = patch.scene.seen
    candidates = clear & patch.guided if (clear & patch.guided).sum() > clear.sum() / 2 else clear
    inside = distance_to(clear) - distance_to(~clear) if not clear.all() else -_noise(clear.shape, 24, rng)
    taken, found = np.zeros_like(clear), []
    for _ in range(count):
        free, total = candidates & ~taken, share * np.count_nonzero(candidates)
        blob = _highest(_noise(clear.shape, max(clear.shape) / 2, rng), free, total * min(1.2 * deep, 0.7))
        # The real gaps, moved about, give the rest. If they are few, several copies do.
        copies = int(np.clip(share / max(1 - clear.mean(), 1e-3), 1, 8))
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


def self_check(
    holdouts: Sequence[Holdout], sample: Sample, errors: ErrorModel, units: np.ndarray, names: Sequence[str]
) -> SelfCheck:
    """How the fill scores on the hidden pixels, beside a paste of the history in the scene's colours."""
    holdouts, bound = by_kind(holdouts)[errors.checked], errors.bounds[errors.checked]
    hidden = Hidden.of(holdouts, sample, units)
    bands = ~np.array(errors.checked) & (units > 0)
    scored = [name for name, kept in zip(names, bands, strict=True) if kept]
    # Scaling to the real gaps allows for depth later. Weights here would let the few deepest child masks decide.
    squared = np.square(hidden.errors).mean(axis=0)
    step = 1 + len(hidden.errors) // 2000
    relative = np.abs(hidden.errors[::step].T) / (bound(hidden.features.rows(slice(None, None, step))) + 1e-12)

    holdouts, colours = holdouts[:: 1 + len(holdouts) // (4 * MOST_SCORED)], _colour_matches(sample.patches, bands)
    pastes = [_pasted(holdout, bands, colours) for holdout in holdouts]
    found = np.concatenate([pasted[holdout.hidden] for holdout, (_, pasted) in zip(holdouts, pastes, strict=True)])
    depth = np.concatenate([holdout.hidden_features.depth for holdout in holdouts])
    pasted_squared = np.concatenate(
        [
            np.tensordot(units[bands] ** 2 / len(scored), np.square(paste - h.patch.scene.values[bands]), 1)[h.hidden]
            for h, (paste, _) in zip(holdouts, pastes, strict=True)
        ]
    )
    some = slice(None, None, 1 + len(holdouts) // MOST_SCORED)
    similarities = [_similarities(h, bands, paste) for h, (paste, _) in zip(holdouts[some], pastes[some], strict=True)]
    ssim_depth, ssim, paste_ssim = np.concatenate(similarities, axis=1)

    def mean(values: np.ndarray, depth: np.ndarray) -> float:
        return float(np.average(values, weights=sample.depth_weights(depth)))

    parts = [
        (h.hidden, h.errors[:, bands] * units[bands] / (bound(h.hidden_features)[:, None] + 1e-12)) for h in holdouts
    ]
    return SelfCheck(
        rmse=float(np.sqrt(squared.mean())),
        ssim=mean(ssim, ssim_depth),
        paste_rmse=mean(pasted_squared[found], depth[found]) ** 0.5 if found.any() else None,
        paste_ssim=mean(paste_ssim, ssim_depth) if found.any() else None,
        band_rmse=dict(zip(scored, np.sqrt(squared).tolist(), strict=True)),
        band_error_ratio={
            name: quantile(band, hidden.weight[::step]) for name, band in zip(scored, relative, strict=True)
        },
        **error_correlations(parts, scored),
    )


def ssim_map(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(y, x): the mean SSIM of two (band, y, x) reflectance images, in a 7x7 window."""
    padded = (np.pad(image, [(0, 0), (3, 3), (0, 0)], "reflect") for image in (first, second))
    a, b = (np.clip(image.reshape(-1, image.shape[2]) * np.float32(1 / WHITE), 0, 1) for image in padded)
    mean_a, mean_b, squares, product = (cv2.blur(layer, (7, 7)) for layer in (a, b, a * a + b * b, a * b))
    means, cross = mean_a * mean_a + mean_b * mean_b, mean_a * mean_b
    contrast = (2 * 49 / 48 * (product - cross) + 9e-4) / (49 / 48 * (squares - means) + 9e-4)
    similarity = (2 * cross + 1e-4) / (means + 1e-4) * contrast
    return similarity.reshape(len(first), -1, first.shape[2]).mean(axis=0)[3:-3]


def _colour_matches(patches: Sequence[Patch], bands: np.ndarray) -> dict[int, np.ndarray]:
    """For the best guides, each band's least-squares gain and offset towards the scene, if they share clear pixels."""
    matches, step = {}, 1 + int(np.sqrt(sum(patch.scene.seen.size for patch in patches) / 4000))
    for index in range(min(len(patches[0].guides), MOST_PASTED)):
        pairs = []
        for patch in patches:
            scene = patch.scene.crop(*np.s_[::step, ::step]).select(bands)
            if guide := patch.guides[index].crop(*np.s_[::step, ::step]).like(scene):
                pairs.append(np.stack([guide.values, scene.values])[..., guide.seen & scene.seen])
        if pairs and (values := np.concatenate(pairs, axis=2)).size:
            mean = values.mean(axis=2)
            variance, covariance = ((values - mean[..., None]) * (values[0] - mean[0, :, None])).mean(axis=2)
            gain = (covariance + 1e-12) / (variance + 1e-12)
            matches[index] = np.array([gain, mean[1] - gain * mean[0]])[..., None, None]
    return matches


def _pasted(holdout: Holdout, bands: np.ndarray, colours: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The scene with each hidden pixel from the best history that has its bands and sees it; and where one does."""
    scene = holdout.patch.scene.select(bands)
    paste, found = np.where(scene.known, scene.values, holdout.values[bands]), np.zeros_like(scene.seen)
    for index, guide in enumerate(holdout.patch.guides[:MOST_PASTED]):
        if (same := guide.like(scene)) and (taken := holdout.hidden & same.seen & ~found).any():
            gain, offset = colours.get(index, (1, 0))
            np.copyto(paste, gain * same.values + offset, where=taken)
            found |= taken
    return paste, found


def _similarities(holdout: Holdout, bands: np.ndarray, paste: np.ndarray) -> np.ndarray:
    """For the hidden pixels of one square: their depth, the fill's SSIM, and the paste's."""
    squares = [square.within() for square in Window(0, 0, *holdout.hidden.shape).tiles(SCORED_SIDE)]
    square = max(squares, key=lambda square: np.count_nonzero(holdout.hidden[square]))
    scene, hidden, values = holdout.patch.scene.crop(*square), holdout.hidden[square], holdout.values[bands, *square]
    truth = np.where(scene.known[bands], scene.values[bands], values)
    depth = np.zeros(holdout.hidden.shape, np.float32)
    depth[holdout.hidden] = holdout.hidden_features.depth
    scores = [ssim_map(image, truth) for image in (np.where(hidden, values, truth), paste[:, *square])]
    return np.stack([depth[square], *scores])[:, hidden]
