"""Cumulus clouds and their shadows."""

import numpy as np

from msi_fill.demo.noise import fractal

CLOUD = np.array((5600, 5500, 5300, 5500, 5550, 5800, 6000, 5800, 6100, 2900, 90, 4700, 3600), np.float32)
# What is left in full shadow: skylight and the air's glow, both strongest in the blue.
SHADE = np.array((0.86, 0.76, 0.63, 0.52, 0.46, 0.38, 0.36, 0.33, 0.33, 0.35, 0.8, 0.25, 0.24), np.float32)
SHADOW_OFFSET = (14, 10)  # pixels up and to the left


def overcast(rng: np.random.Generator, image: np.ndarray, cover: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The image with `cover` of its pixels under cloud or shadow, and where each of the two falls."""
    height, width = image.shape[1:]
    up, left = SHADOW_OFFSET
    depth = fractal(rng, (height + up, width + left), 64, 0.45)
    overhead, sunward = depth[:height, :width], depth[up:, left:]
    base = np.quantile(np.maximum(overhead, sunward), 1 - cover) if cover else np.inf
    opacity, shadow = (1 - np.exp(-4 * np.maximum(layer - base, 0)) for layer in (overhead, sunward))
    billows = 0.9 + 0.08 * fractal(rng, (height, width), 16) + 0.25 * np.clip(overhead - sunward, -0.6, 0.6)
    shaded = image * (1 - shadow * (1 - SHADE[:, None, None]))
    return shaded + opacity * (CLOUD[:, None, None] * billows - shaded), opacity > 0, shadow > 0
