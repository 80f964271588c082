"""How the fill scores on hidden clear pixels, beside simply pasting the history."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import cv2
import numpy as np

from msi_fill.core.grid import Window
from msi_fill.core.patch import WHITE, Holdout, Patch, Sample
from msi_fill.core.result import SelfCheck
from msi_fill.quality.error_model import ErrorModel, Hidden, by_kind, quantile

MOST_SCORED, SCORED_SIDE = 16, 128  # squares on which SSIM is measured


def self_check(
    holdouts: Sequence[Holdout], sample: Sample, errors: ErrorModel, units: np.ndarray, names: Sequence[str]
) -> SelfCheck:
    given = errors.checked
    holdouts = by_kind(holdouts)[given]
    hidden = Hidden.of(holdouts, sample, units)
    bands = np.flatnonzero(~np.array(given) & (units > 0))
    bound = errors.bounds[given](hidden.table, hidden.depth, hidden.scale) + 1e-12
    # Scaling to the real gaps allows for depth later. Weights here would let the few deepest child masks decide.
    squared = np.square(hidden.errors[:, bands]).mean(axis=0)
    ratios = [quantile(np.abs(hidden.errors[::3, band]) / bound[::3], hidden.weight[::3]) for band in bands]

    depth, ssim, paste_ssim = _joined(_similarities(r, bands) for r in holdouts[:: 1 + len(holdouts) // MOST_SCORED])
    paste_depth, paste_squared = _joined(_paste_errors(holdout, bands, units) for holdout in holdouts)

    def mean(values: np.ndarray, depth: np.ndarray) -> float:
        return float(np.average(values, weights=sample.depth_weights(depth)))

    scored = [names[band] for band in bands.tolist()]
    return SelfCheck(
        rmse=float(np.sqrt(squared.mean())),
        ssim=mean(ssim, depth),
        paste_rmse=mean(paste_squared, paste_depth) ** 0.5 if len(paste_depth) else None,
        paste_ssim=mean(paste_ssim, depth) if len(paste_depth) else None,
        band_rmse=dict(zip(scored, np.sqrt(squared).tolist(), strict=True)),
        band_error_ratio=dict(zip(scored, ratios, strict=True)),
    )


def ssim_map(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(y, x) SSIM of two reflectance bands, in a 7x7 window."""
    a, b = (np.clip(band * np.float32(1 / WHITE), 0, 1) for band in (first, second))
    mean_a, mean_b, squares, product = (cv2.blur(layer, (7, 7)) for layer in (a, b, a * a + b * b, a * b))
    means, cross = mean_a * mean_a + mean_b * mean_b, mean_a * mean_b
    contrast = (2 * 49 / 48 * (product - cross) + 9e-4) / (49 / 48 * (squares - means) + 9e-4)
    return (2 * cross + 1e-4) / (means + 1e-4) * contrast


def _joined(parts: Iterable[tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _paste_errors(holdout: Holdout, bands: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Depth and squared error of the hidden pixels that a history can be pasted on."""
    paste, found = _pasted(holdout.patch, bands)
    pixels = holdout.hidden & found
    errors = (paste[:, pixels] - holdout.patch.scene.values[:, pixels][bands]).T * units[bands]
    return holdout.cues.depth[pixels[holdout.cues.pixels]], np.square(errors).mean(axis=1)


def _similarities(holdout: Holdout, bands: np.ndarray) -> tuple[np.ndarray, ...]:
    """For the hidden pixels of one square: depth, the fill's SSIM, and that of pasting."""
    whole = Window(0, 0, *holdout.hidden.shape)
    square = max(whole.tiles(SCORED_SIDE), key=lambda square: np.count_nonzero(holdout.hidden[square.within()]))
    patch = replace(holdout.patch, window=whole).crop(square)
    hidden, values = holdout.hidden[square.within()], holdout.values[bands, *square.within()]
    truth = np.where(patch.scene.known[bands], patch.scene.values[bands], values)
    paste, found = _pasted(patch, bands)
    paste = np.where(found & hidden, paste, truth)

    def ssim(image: np.ndarray) -> np.ndarray:
        return np.mean([ssim_map(*pair)[hidden] for pair in zip(image, truth, strict=True)], axis=0)

    depth = np.zeros(whole.shape, np.float32)
    depth[holdout.cues.pixels] = holdout.cues.depth
    return depth[square.within()][hidden], ssim(values), ssim(paste)


def _pasted(patch: Patch, bands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same bands of the best history that has them and sees the pixel, and where there is one."""
    roles = patch.scene.roles
    paste, found = np.zeros((len(bands), *patch.window.shape), np.float32), np.zeros(patch.window.shape, bool)
    for guide in reversed(patch.guides):
        if guide.roles == roles:
            same = list(bands)
        elif all(roles[band] and roles[band] in guide.roles for band in bands):
            same = [guide.roles.index(roles[band]) for band in bands]
        else:
            continue
        np.copyto(paste, guide.values[same], where=guide.seen)
        found |= guide.seen
    return paste, found
