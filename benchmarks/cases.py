"""A scoring case: a folder with truth.tif, gap.tif (non-zero is hidden) and history-1.tif, history-2.tif and so on."""

import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio

from msi_fill import fill_file
from msi_fill.core.result import Summary

CLOUD = 9000  # painted over the gap, so that nothing can read the truth there

warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)


def read(path: Path) -> np.ndarray:
    with rasterio.open(path) as file:
        return file.read()


def rmse(filled: np.ndarray, truth: np.ndarray, where: np.ndarray) -> float:
    return float(np.sqrt(np.square(filled[:, where].astype(float) - truth[:, where]).mean()))


def write(path: Path, values: np.ndarray, like: Path) -> Path:
    with rasterio.open(like) as source:
        profile = source.profile | {"count": len(values), "dtype": values.dtype}
        with rasterio.open(path, "w", **profile) as target:
            target.write(values)
            if len(values) == source.count:
                target.descriptions = source.descriptions
    return path


@dataclass(frozen=True)
class Trial:
    truth: np.ndarray
    gap: np.ndarray  # (y, x)
    filled: np.ndarray
    error90: np.ndarray
    summary: Summary
    seconds: float

    @property
    def rmse(self) -> float:
        return rmse(self.filled, self.truth, self.gap)

    @property
    def errors(self) -> np.ndarray:
        """(y, x): the RMS error over the bands."""
        return np.sqrt(np.square(self.filled.astype(float) - self.truth).mean(axis=0))

    def within_bound(self, where: np.ndarray | bool = True) -> float:
        return float((self.errors <= self.error90)[self.gap & where].mean())


def hide_and_fill(truth_path: Path, histories: list[Path], hidden: np.ndarray, **options) -> Trial:
    """`hidden` is (1 or band, y, x)."""
    truth = read(truth_path)
    with tempfile.TemporaryDirectory() as name:
        scene = write(Path(name, "scene.tif"), np.where(hidden, CLOUD, truth).astype(truth.dtype), truth_path)
        mask = write(Path(name, "mask.tif"), hidden.astype(np.uint8), truth_path)
        start = time.perf_counter()
        outcome = fill_file(scene, history=histories, mask=mask, quiet=True, **options)
        seconds = time.perf_counter() - start
        return Trial(
            truth, hidden.any(axis=0), read(outcome.output), read(outcome.quality)[1], outcome.summary, seconds
        )


@dataclass(frozen=True)
class Case:
    folder: Path

    @staticmethod
    def all_in(folder: Path) -> list["Case"]:
        return [Case(path.parent) for path in sorted(folder.glob("*/truth.tif"))]

    @property
    def truth(self) -> Path:
        return self.folder / "truth.tif"

    @property
    def histories(self) -> list[Path]:
        return sorted(self.folder.glob("history-*.tif"))

    @property
    def hidden(self) -> np.ndarray:
        return read(self.folder / "gap.tif") > 0

    def fill(self, **options) -> Trial:
        return hide_and_fill(self.truth, self.histories, self.hidden, **options)
