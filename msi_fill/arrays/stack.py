"""One date's arrays as a scene."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask
import dask.array as da
import numpy as np

from msi_fill.arrays.pixels import ArrayPixels, DaskPixels
from msi_fill.core.bands import Band
from msi_fill.core.grid import Grid
from msi_fill.core.scene import Scene
from msi_fill.errors import InputError
from msi_fill.sources.infer import describe, describe_mask

CHUNK = 1024


@dataclass(frozen=True)
class Stack:
    """One date's arrays, and what their labels say."""

    name: str
    parts: Sequence[Any]
    bands: Sequence[Band]  # names and declared scales only
    nodata: Sequence[float | None]
    grid: Grid

    @property
    def is_lazy(self) -> bool:
        return any(map(dask.is_dask_collection, self.parts))

    @property
    def dtypes(self) -> list[np.dtype]:
        return [part.dtype for part in self.parts for _ in range(len(part))]

    def image(self, names: Sequence[str] | None, *, history: bool, in_graph: bool) -> Scene:
        """As a scene or history. It has the type and nodata of its spectral bands, whatever those of the others."""
        every = range(len(self.bands))
        scene = describe(self._scene(every, in_graph), names, history=history, peek=not self.is_lazy)
        if len(self.parts) == 1:
            return scene
        return describe(self._scene(scene.spectral, in_graph), [band.name for band in scene.bands], peek=False)

    def mask(self, in_graph: bool) -> Scene:
        parts = [part.astype(np.uint8) if part.dtype == bool else part for part in self.parts]
        return describe_mask(replace(self, parts=parts)._scene(range(len(self.bands)), in_graph))

    def _scene(self, leading: Sequence[int], in_graph: bool) -> Scene:
        if odd := [part.dtype for part in self.parts if part.dtype.kind not in "iuf"]:
            raise InputError(f"{self.name} holds {odd[0]}, and must hold integers or floats")
        if not all(part.size for part in self.parts):
            raise InputError(f"{self.name} is empty")
        dtype = np.result_type(*(self.dtypes[band] for band in leading))
        pixels = ArrayPixels(self.parts, self.nodata, dtype, self.grid.window)
        if in_graph or self.is_lazy:  # so that a task carries its window, and not the whole array
            pixels = DaskPixels(_chunked(self.parts), self.nodata, dtype, self.grid.window)
        nodata = self.nodata[leading[0]] if self.dtypes[leading[0]] == dtype else None
        return Scene(self.name, self.grid, tuple(self.bands), dtype, nodata, pixels)


def _chunked(parts: Sequence[Any]) -> list[da.Array]:
    """Dask arrays that are all cut at the same rows and columns."""
    cuts = next((part.chunks[1:] for part in parts if isinstance(part, da.Array)), (CHUNK, CHUNK))
    return [
        part.rechunk((part.chunks[0], *cuts))
        if isinstance(part, da.Array)
        else da.from_array(part, (-1, *cuts), name=False, asarray=False)
        for part in parts
    ]
