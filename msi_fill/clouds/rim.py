"""The edge of a cloud that a user's mask has missed. Distances are in pixels from the mask.

A rim may be too faint to see pixel by pixel, but as a whole it differs from the ground just beyond it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from msi_fill.core.patch import Image, distance_to, grow

WIDEST = 5  # of a rim; what goes on further is a change of the ground
BEYOND = 9  # the rings from there out to here stand for clear ground
NEAR_SAMPLE, FAR_SAMPLE = 6000, 1000
WISP_AREA, WISP_REACH = 400, 60
FEWEST = 30  # pixels in a ring to judge it by
FAINTEST = 0.002  # reflectance
STRAYS = 0.15  # the share of clear ground that counts as straying
EXCESS = 0.11  # the share by which a rim's pixels stray more often
FADED = 0.25  # a rim ends where its excess falls below this share of the first ring's
ODD = 4  # standard deviations


@dataclass(frozen=True)
class Rim:
    width: int
    # A pixel whose residual exceeds `level` along `weights` looks like the rim.
    weights: np.ndarray
    level: float


def sample(distance: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """The flat indexes of some pixels in the rings around the mask, and of a few from all the ground further out."""
    near = distance < BEYOND + 0.5
    return np.append(_spread(usable & near, NEAR_SAMPLE), _spread(usable & ~near, FAR_SAMPLE))


def find(residual: np.ndarray, distance: np.ndarray) -> Rim | None:
    """The rim, if there is one, from the (band, pixel) residuals of a sample."""
    residual, distance = residual[:, distance < BEYOND + 0.5], distance[distance < BEYOND + 0.5]
    ring = np.clip((distance + 0.5).astype(int), 1, WIDEST + 1) - 1
    pixels = np.bincount(ring, minlength=WIDEST + 1)
    if min(pixels[0], pixels[-1]) < FEWEST:
        return None
    clear = ring == WIDEST
    centre = np.median(residual[:, clear], axis=1)
    whitening = _whitening(residual[:, clear] - centre[:, None])
    white = whitening @ (residual - centre[:, None])
    size = np.linalg.norm(white, axis=0)
    # Only the way that each pixel strays counts, or restless towns would drown out a rim on calm water.
    heading = white / np.maximum(size, 1e-9)
    direction = heading[:, ring == 0].mean(axis=1) - heading[:, clear].mean(axis=1)
    direction /= np.linalg.norm(direction) + 1e-9
    along = direction @ white

    def excess(score: np.ndarray) -> np.ndarray:
        strays = score > np.quantile(score[clear], 1 - STRAYS)
        return np.bincount(ring, strays)[:WIDEST] / np.maximum(pixels[:WIDEST], 1) - STRAYS

    # Haze shifts a rim one way. With shadows among it, the rim only scatters.
    shifted, scattered = excess(direction @ heading), excess(size)
    luck = 5 / np.sqrt(pixels[0])
    if max(shifted[0], scattered[0] - EXCESS / 2) < EXCESS + luck:
        return None
    strays = np.maximum(shifted, scattered)
    low, middle = np.percentile(along[clear], (16, 50))
    level = max(middle + ODD * (middle - low), np.median(along[ring == 0]) / 2)
    weights = direction @ whitening
    return Rim(int(np.cumprod(strays > FADED * strays[0]).sum()), weights.astype(np.float32), level + weights @ centre)


def suspects(rim: Rim, residual: np.ndarray, seen: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """The rim, and the wisps and small clouds that such a mask has missed altogether. `residual` is (band, y, x)."""
    alike = cv2.medianBlur(((np.tensordot(rim.weights, residual, 1) > rim.level) & seen).view(np.uint8), 3).view(bool)
    inside = distance < rim.width + 0.5
    count, wisps, sizes, _ = cv2.connectedComponentsWithStats((alike & ~inside).view(np.uint8))
    near = np.bincount(wisps[distance < WISP_REACH], minlength=count) > 0
    return inside | grow((near & (sizes[:, cv2.CC_STAT_AREA] <= WISP_AREA))[wisps] & (wisps > 0), 1)


def _whitening(residual: np.ndarray) -> np.ndarray:
    """The matrix that makes ordinary residuals independent and of unit size."""
    size = np.linalg.norm(residual / (np.median(np.abs(residual), axis=1, keepdims=True) + FAINTEST), axis=0)
    ordinary = residual[:, size <= np.quantile(size, 1 - STRAYS)]
    covariance = ordinary @ ordinary.T / ordinary.shape[1] + FAINTEST**2 * np.eye(len(residual))
    return np.linalg.inv(np.linalg.cholesky(covariance))


def missed(scene: Image, guides: Sequence[Image], gap: np.ndarray) -> np.ndarray | None:
    """The pixels beside the scene's gaps that still look cloudy. Only a sample is looked at unless some do."""
    distance = distance_to(gap)
    picked = sample(distance, ~gap & scene.glimpsed)
    known = _gather(scene.known, picked)
    bands = np.flatnonzero(known.sum(axis=1) > len(picked) / 2)
    picked = picked[known[bands].all(axis=0)]

    # The first guide that sees most of the sample; without one, all ground is expected to look alike.
    guide = Image(scene.values[:0], scene.known[:0], ())
    for image in guides:
        sees = _gather(image.known, picked).all(axis=0)
        if np.count_nonzero(sees) > len(picked) / 2:
            guide, picked = image, picked[sees]
            break
    wanted, given = _gather(scene.values, picked)[bands], _gather(guide.values, picked)
    beyond = distance.flat[picked] > WIDEST
    if not len(bands) or np.count_nonzero(beyond) < 100:
        return None
    predict = _robust_line(wanted[:, beyond], given[:, beyond])
    if not (found := find(wanted - predict(given), distance.flat[picked])):
        return None
    seen = scene.known[bands].all(axis=0) & guide.seen
    return ~gap & suspects(found, scene.values[bands] - predict(guide.values), seen, distance)


def _robust_line(wanted: np.ndarray, given: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """One date's (band, pixel) values as a linear function of another's, ignoring outliers."""
    wanted, given = wanted.astype(float), given.astype(float)
    weight = np.ones(wanted.shape[1])
    for _ in range(3):
        wanted_mean, given_mean = (array @ weight[:, None] / weight.sum() for array in (wanted, given))
        weighted = (given - given_mean) * weight
        gram = weighted @ (given - given_mean).T
        gram += (1e-3 * np.trace(gram) / max(len(gram), 1) + 1e-12) * np.eye(len(gram))
        gain = np.linalg.solve(gram, weighted @ (wanted - wanted_mean).T).T
        offset = wanted_mean - gain @ given_mean
        errors = np.abs(wanted - gain @ given - offset)
        miss = (errors / (np.median(errors[:, ::4], axis=1, keepdims=True) + 1e-6)).max(axis=0)
        weight = 1 / (1 + np.square(np.square(miss / ODD)))
    gain, offset = gain.astype(np.float32), offset.astype(np.float32)
    return lambda values: np.tensordot(gain, values, 1) + offset.reshape(-1, *[1] * (values.ndim - 1))


def _spread(where: np.ndarray, most: int) -> np.ndarray:
    """The flat indexes of some true pixels, evenly spread."""
    picked = np.flatnonzero(where)
    return picked[:: 1 + len(picked) // most]


def _gather(layers: np.ndarray, picked: np.ndarray) -> np.ndarray:
    """(band, pixel) from (band, y, x), at flat indexes."""
    return layers[:, *np.divmod(picked, layers.shape[2])]
