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

    def crop(self, part: tuple[slice, slice] = np.s_[:, :], bands: Sequence[int] | None = None) -> "Block":
        """A view, unless bands are left out or reordered."""
        chosen = slice(None) if bands is None or list(bands) == list(range(len(self.values))) else list(bands)
        return Block(self.values[chosen, *part], self.valid[chosen, *part])


class Pixels(ABC):
    """Where a scene's numbers come from. Picklable, and safe to read from several threads."""

    @abstractmethod
    def read(self, window: Window, bands: Sequence[int]) -> Block:
        """Read a window that lies inside the grid, now. The caller may not write to the arrays."""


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
    product: str | None = None  # a key of sensors.PRODUCTS
    has_manifest: bool = False  # its scale and offset come from the maker's own metadata, and are beyond doubt
    layer: "Scene | None" = None  # a product's quality layer that is none of its bands
    location: str = ""  # the path or URL that it was opened from
    coding: Any = None  # of a mask, once it is settled
    own_bands: tuple[Band, ...] | None = None  # before --bands: none if unnamed, or the same in another order
    band_file: str = ""  # of a product, the name of one band's file
    files: tuple[Path, ...] = ()  # the local files that it reads
    notes: tuple[str, ...] = ()  # what was guessed in opening it, for the summary
    cache_bytes: int = 0  # the decoded strips or JPEG 2000 tiles that a row of windows shares

    @property
    def spectral(self) -> list[int]:
        return [index for index, band in enumerate(self.bands) if band.spectral]

    @property
    def optical(self) -> list[int]:
        """Among the spectral bands, the places of those with a role; failing that, of all but radar; or of all."""
        bands = [self.bands[index] for index in self.spectral]
        plain = [place for place, band in enumerate(bands) if not band.is_radar]
        return [place for place in plain if bands[place].role] or plain or list(range(len(bands)))

    def noting(self, *notes: str) -> "Scene":
        return replace(self, notes=tuple(dict.fromkeys(filter(None, (*self.notes, *notes)))))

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
