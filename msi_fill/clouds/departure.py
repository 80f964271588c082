"""How far a date departs from its expected look, in the directions that cloud and shadow would take it."""

from dataclasses import dataclass

import cv2
import numpy as np

from msi_fill.clouds import shapes
from msi_fill.core.patch import Image

SLIGHT, FAINT, MARKED, STRIKING = 1.3, 2, 3, 4.5  # departures, in standard deviations
# What haze adds to each band, against the blue.
HAZE = {"green": 0.9, "red": 0.9, "nir": 0.7, "swir16": 0.55, "swir22": 0.55}
# The share of each band's light that comes straight from the sun, and that a shadow takes away.
SUNLIGHT = {"blue": 0.25, "green": 0.4, "red": 0.5, "nir": 0.7, "swir16": 0.8, "swir22": 0.8}
# Departures below these can't be seen, however quiet the ground is.
FAINTEST_HAZE, FAINTEST_SHADE = 0.002, 0.04
# No signature is exact, so no mix of bands counts as quieter than this share of the bands themselves.
LOOSENESS = 0.1
# Roofs, roads and lakes are predicted poorly: how far they lie from the usual ground is only known to this share.
UNUSUAL = 0.35


@dataclass(frozen=True)
class Departure:
    """(y, x) maps. `haze` and `shade` are in standard deviations of clear ground."""

    expected: np.ndarray  # (band, y, x)
    haze: np.ndarray
    shade: np.ndarray
    whitened: np.ndarray  # changed as under haze: blue gains about as much as red, and no band loses much
    dimmed: np.ndarray  # changed as under shadow: no band gains


def measure(image: Image, expected: np.ndarray, clear: np.ndarray) -> Departure:
    """Two matched filters: each discounts the mixes of bands in which the `clear` ground varies by itself."""
    residual = image.values - expected
    picked = shapes.sample(clear)
    sample, ground = (shapes.gather(array, picked).astype(float) for array in (residual, image.values))
    spread = 1.5 * np.median(np.abs(sample), axis=1) + 1e-6
    size = (np.abs(sample) / spread[:, None]).max(axis=0)
    ordinary = sample[:, size <= np.percentile(size, 90)]
    covariance = ordinary @ ordinary.T / ordinary.shape[1]
    covariance += np.diag(LOOSENESS * np.diag(covariance) + 1e-7)

    def along(signature: np.ndarray, faintest: float, predicted: np.ndarray) -> np.ndarray:
        weights = np.linalg.solve(covariance, signature)
        weights /= weights @ signature
        # Missed clouds and shadows lie on one side only, so the other tells the noise.
        low, middle = np.percentile(weights @ sample, (10, 45)).tolist()
        amount = np.tensordot(weights.astype(np.float32), residual, 1) - middle
        doubt = UNUSUAL * np.maximum(cv2.dilate(predicted, np.ones((3, 3), np.uint8)), 0)
        return amount / np.sqrt(((middle - low) / 1.16) ** 2 + faintest**2 + doubt**2)

    usual = np.median(ground, axis=1).astype(np.float32)
    veil = np.array([HAZE.get(role or "", 1.0) for role in image.roles])
    sunlit = np.maximum(usual, 0.01) * [SUNLIGHT.get(role or "", 0.6) for role in image.roles]
    haze = along(veil, FAINTEST_HAZE, expected[0] - usual[0])
    shade = along(-sunlit, FAINTEST_SHADE, (usual.sum() - expected.sum(axis=0)) / float(sunlit.sum()))

    slack = 2 * spread.astype(np.float32)[:, None, None] + FAINTEST_HAZE
    whitened = (residual > -slack).all(axis=0)
    if {"blue", "red"} <= set(image.roles):
        whitened &= residual[image.roles.index("blue")] > 0.6 * residual[image.roles.index("red")]
    dimmed = (residual < slack).all(axis=0)
    return Departure(expected, haze, shade, whitened, dimmed)


def measure_alone(image: Image, clear: np.ndarray) -> Departure:
    """With no other date, all ground is expected to look like the usual clear ground."""
    usual = np.median(shapes.gather(image.values, shapes.sample(clear)), axis=1)
    return measure(image, np.broadcast_to(usual[:, None, None], image.values.shape), clear)


def prefer(first: Departure, where: np.ndarray, second: Departure) -> Departure:
    return Departure(**{name: np.where(where, layer, getattr(second, name)) for name, layer in vars(first).items()})
