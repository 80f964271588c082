"""A lazily read (band, y, x) stack with its grid. Files and arrays all become this."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from msi_fill.core.bands import Band
from msi_fill.core.grid import Grid, Window


@dataclass(frozen=True)
class Block:
    """Stored numbers (band, y, x), and where each is data: not nodata, NaN or under a stored mask."""

    values: np.ndarray
    valid: np.ndarray


class Pixels(ABC):
    """Where a scene's numbers come from. Picklable, and safe to read from several threads."""

    @abstractmethod
    def read(self, window: Window, bands: Sequence[int]) -> Block:
        """Read a window that lies inside the grid, now. The caller may not write to the arrays."""

    def staged(self, window: Window) -> Any:
        """What a task needs to read any part of `window`: these pixels, or a Delayed that loads them."""
        return self

    def after(self, gate: Any) -> "Pixels":
        """Dask-backed pixels that load afresh once the Delayed `gate` is done, so no chunk waits in memory."""
        return self


@dataclass(frozen=True)
class Scene:
    name: str
    grid: Grid
    bands: tuple[Band, ...]
    dtype: np.dtype
    nodata: float | None
    pixels: Pixels
    date: np.datetime64 | None = None  # with the time of day, where that is known
    level: str | None = None  # "l1c" or "l2a", where known
    nodata_is_outside: bool = False  # a product, whose nodata marks the end of its footprint
    metadata: Any = None  # what a file written from this scene must carry over
    sensor: str | None = None  # a key of sensors.SENSORS, or a platform such as landsat-8 until it is described
    location: str = ""  # the path or URL that it was opened from
    files: tuple[Path, ...] = ()  # the local files that it reads
    notes: tuple[str, ...] = ()  # what was guessed in opening it, for the summary
    cache_bytes: int = 0  # the decoded strips or JPEG 2000 tiles that a row of windows shares

    @property
    def spectral(self) -> list[int]:
        return [index for index, band in enumerate(self.bands) if band.spectral]

    def read(self, window: Window, bands: Sequence[int] | None = None) -> Block:
        """Read any window. What lies beyond the grid is invalid."""
        bands = range(len(self.bands)) if bands is None else bands
        inside = window.clipped(self.grid.window)
        if inside == window:
            return self.pixels.read(window, bands)
        shape = (len(bands), *window.shape)
        block = Block(np.zeros(shape, self.dtype), np.zeros(shape, bool))
        if not inside.is_empty:
            part = self.pixels.read(inside, bands)
            rows, columns = inside.within(window)
            block.values[:, rows, columns], block.valid[:, rows, columns] = part.values, part.valid
        return block

    def with_pixels(self, pixels: Pixels) -> "Scene":
        return replace(self, pixels=pixels)
