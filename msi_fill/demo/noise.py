"""Random textures."""

import cv2
import numpy as np


def smooth(rng: np.random.Generator, shape: tuple[int, int], scale: float) -> np.ndarray:
    """Noise of about unit variance whose features are `scale` pixels wide."""
    knots = rng.standard_normal((int(shape[0] / scale) + 3, int(shape[1] / scale) + 3), np.float32)
    return cv2.resize(knots, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)[: shape[0], : shape[1]]


def fractal(rng: np.random.Generator, shape: tuple[int, int], scale: float, roughness: float = 0.55) -> np.ndarray:
    """Noise with detail at every size from `scale` down to two pixels."""
    weights = [roughness**octave for octave in range(int(np.log2(scale)))]
    total = np.sum([weight * smooth(rng, shape, scale / 2**octave) for octave, weight in enumerate(weights)], axis=0)
    return total / np.float32(np.linalg.norm(weights))


def blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image.astype(np.float32), (0, 0), sigma)
