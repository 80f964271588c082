"""What one date alone says about its clouds, packed into a byte a pixel so that a whole tile's is small."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

# The detector's probabilities are kept as the number of these that they reach.
STEPS = (0.05, 0.15, 0.3, 0.5, 0.75, 0.9, 0.99)
POSSIBLE, PLAUSIBLE, LIKELY, SURE, CERTAIN = (1 + STEPS.index(step) for step in (0.05, 0.15, 0.5, 0.9, 0.99))
_STEP_OF_BYTE = np.digitize(np.arange(256) / 255, STEPS).astype(np.uint8)


@dataclass(frozen=True)
class Evidence:
    """uint8 (y, x) maps."""

    cloud: np.ndarray  # the detector's step
    shadow: np.ndarray
    layer: np.ndarray  # the `Reason` that the product's own quality layer gives

    @staticmethod
    def unpack(codes: np.ndarray) -> "Evidence":
        return Evidence(codes & 7, codes >> 3 & 7, codes >> 6)

    def pack(self) -> np.ndarray:
        return self.cloud | self.shadow << 3 | self.layer << 6

    def with_cloud(self, pixels: np.ndarray) -> "Evidence":
        return replace(self, cloud=np.maximum(self.cloud, pixels * np.uint8(LIKELY)))

    @property
    def flagged(self) -> np.ndarray:
        """Either source takes the pixel for a gap."""
        return (self.cloud >= LIKELY) | (self.shadow >= LIKELY) | (self.layer > 0)


def steps(probability: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """A map of probabilities as steps, enlarged to `shape`."""
    return cv2.LUT(cv2.resize((255 * probability).round().astype(np.uint8), shape[::-1]), _STEP_OF_BYTE)
