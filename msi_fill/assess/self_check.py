"""How the fill scores on hidden clear pixels, beside simply pasting the history."""

from collections.abc import Sequence

import cv2
import numpy as np

from msi_fill.assess.error import ErrorModel, Hidden, by_kind, quantile
from msi_fill.lessons import Rehearsal, Sample
from msi_fill.patch import Patch
from msi_fill.result import SelfCheck

WHITE = 0.4  # the reflectance that SSIM takes as 1
MOST_PIXELS = 150_000  # of patches scored for SSIM and pasting


def self_check(
    rehearsals: Sequence[Rehearsal], sample: Sample, errors: ErrorModel, units: np.ndarray, names: Sequence[str]
) -> SelfCheck:
    """Of the kind of gap that lacks the most bands."""
    given = min(errors.bounds, key=sum)
    rehearsals = by_kind(rehearsals)[given]
    hidden = Hidden.of(rehearsals, sample, units)
    bands = np.flatnonzero(~np.array(given) & (units > 0))
    squared = np.average(np.square(hidden.errors[:, bands]), axis=0, weights=hidden.weight)
    bound = errors.bounds[given](hidden.table, hidden.depth, hidden.scale) + 1e-12
    ratios = [quantile(np.abs(hidden.errors[:, band]) / bound, hidden.weight) for band in bands]

    step = 1 + sum(rehearsal.hidden.size for rehearsal in rehearsals) // MOST_PIXELS
    scored = [_scores(rehearsal, bands, units) for rehearsal in rehearsals[::step]]
    depth, ssim, paste_squared, paste_ssim = map(np.concatenate, zip(*scored, strict=True))
    weight, pasted = sample.depth_weights(depth), np.isfinite(paste_squared)
    return SelfCheck(
        rmse=float(np.sqrt(squared.mean())),
        ssim=float(np.average(ssim, weights=weight)),
        paste_rmse=float(np.sqrt(np.average(paste_squared[pasted], weights=weight[pasted]))) if pasted.any() else None,
        paste_ssim=float(np.average(paste_ssim[pasted], weights=weight[pasted])) if pasted.any() else None,
        band_rmse={names[band]: float(np.sqrt(value)) for band, value in zip(bands, squared, strict=True)},
        band_error_ratio={names[band]: ratio for band, ratio in zip(bands, ratios, strict=True)},
    )


def ssim_map(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(y, x) SSIM of two reflectance bands, in a 7x7 window."""
    a, b = (np.clip(band * np.float32(1 / WHITE), 0, 1) for band in (first, second))
    mean_a, mean_b, squares, product = (cv2.blur(layer, (7, 7)) for layer in (a, b, a * a + b * b, a * b))
    means, cross = mean_a * mean_a + mean_b * mean_b, mean_a * mean_b
    contrast = (2 * 49 / 48 * (product - cross) + 9e-4) / (49 / 48 * (squares - means) + 9e-4)
    return (2 * cross + 1e-4) / (means + 1e-4) * contrast


def _scores(rehearsal: Rehearsal, bands: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each hidden pixel: its depth, its SSIM, and the squared error and SSIM of pasting (NaN where it can't)."""
    hidden, values = rehearsal.hidden, rehearsal.values[bands]
    truth = np.where(rehearsal.patch.scene.known[bands], rehearsal.patch.scene.values[bands], values)
    paste, found = _pasted(rehearsal.patch, bands)
    paste = np.where(found & hidden, paste, truth)

    def ssim(image: np.ndarray) -> np.ndarray:
        return np.mean([ssim_map(*pair)[hidden] for pair in zip(image, truth, strict=True)], axis=0)

    squared = np.square((paste - truth)[:, hidden].T * units[bands]).mean(axis=1)
    depth = rehearsal.cues.depth[hidden[rehearsal.cues.pixels]]
    return depth, ssim(values), np.where(found[hidden], squared, np.nan), ssim(paste)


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
