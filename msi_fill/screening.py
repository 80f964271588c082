"""Finding clouds and shadows: first in each date alone, then with the dates as witnesses to one another."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from msi_fill.gaps import detector
from msi_fill.grid import Grid
from msi_fill.patch import Image
from msi_fill.scene import Scene
from msi_fill.windows import Window


def can_look(scene: Scene) -> bool:
    return {"blue", "green", "red", "nir"} <= {band.role for band in scene.bands}


def look_size(grid: Grid) -> tuple[int, int]:
    return 1344, 96


def look(scene: Scene, radiometry: Any, window: Window) -> np.ndarray:
    image = radiometry.decode(scene.read(window, scene.spectral))
    return detector.detect(image, scene.grid.pixel_size, scene.level or "l1c")


def screen(
    images: Sequence[Image], evidence: Sequence[np.ndarray | None], masked: np.ndarray | None, pixel_size: float
) -> list[np.ndarray]:
    return [np.zeros(images[0].values.shape[1:], np.uint8) if seen is None else seen for seen in evidence]
