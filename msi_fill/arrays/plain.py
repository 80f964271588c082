"""`msi_fill.fill`: plain arrays in and out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
from affine import Affine
from dask.delayed import Delayed

from msi_fill.arrays.assembly import Given, error_ratios, is_path, listed, start
from msi_fill.arrays.stack import Stack
from msi_fill.core.bands import Band
from msi_fill.core.grid import Grid
from msi_fill.engine.tasks import task
from msi_fill.errors import InputError
from msi_fill.sources.align import at_resolution
from msi_fill.sources.layers import empty_value
from msi_fill.sources.radiometry import check_names


@dataclass(frozen=True)
class Quality:
    """How far to trust each (y, x) pixel of a fill. The layers are those of the quality file."""

    source: Any
    error90: Any
    reason: Any
    summary: Any  # a Summary; for Dask input, a task that gives it
    bands: Sequence[str]  # the spectral bands that were returned

    @cached_property
    def band_error90(self) -> dict[str, Any]:
        """By band name: that band's error is below this 9 times in 10."""
        if isinstance(self.summary, Delayed):
            ratios = da.from_delayed(task(error_ratios, self.summary, self.bands), (len(self.bands),), np.float32)
        else:
            ratios = error_ratios(self.summary, self.bands)
        return {name: self.error90 * ratios[index] for index, name in enumerate(self.bands)}


def fill(
    array: Any,
    history: Any = None,
    mask: Any = None,
    *,
    nodata: float | None = None,
    quality: bool = False,
    **options: Any,
) -> Any:
    """Fill the gaps of a (band, y, x) or (y, x) array. Keywords match the command's options.

    `history` is another date of the same shape, or a list of them, and may have other bands. `mask` is true where to
    fill. NaN, masked entries and `nodata` are gaps too, in scene and history alike. Pixels are taken to be 10 m.

    Returns a new array of the same type, which is lazy if an input is; with `quality`, that and a `Quality`.
    """
    if hasattr(type(array), "msi"):
        filled = array.msi.fill(history, mask, **options, **({} if nodata is None else {"nodata": nodata}))
        return (filled, filled.msi.quality) if quality else filled
    if is_path(array):
        raise InputError(f"fill() takes arrays; for a file such as {array}, call fill_file()")
    own = _stack(array, "scene", nodata)
    pasts = [date for past in listed(history) for date in (past if getattr(past, "ndim", 0) == 4 else [past])]
    others = [_given(past, f"history {number}", nodata) for number, past in enumerate(pasts, 1)]
    gaps = None if mask is None else _given(mask, "mask", None)
    with start(options, lazy=any(isinstance(s, Stack) and s.is_lazy for s in (own, *others, gaps))) as run:
        scene, histories = at_resolution(run.scene(own), run.options.resolution), list(map(run.history, others))
        check_names(run.options.offset, [scene, *histories])
        result = run.fill(scene, histories, run.mask(gaps))

    values = result.values
    if np.ma.isMaskedArray(array):  # what lay under its mask is no data either
        blank = empty_value(nodata, values.dtype)
        values = np.where(result.valid, values, values.dtype.type(blank))
    values = values[0] if np.ndim(array) == 2 else values
    if not quality:
        return values
    source, error90, reason = result.quality[:3]
    names = [scene.bands[index].name for index in result.bands if scene.bands[index].spectral]
    return values, Quality(source.astype(np.uint8), error90, reason.astype(np.uint8), result.summary, names)


def _given(given: Any, name: str, nodata: float | None) -> Given:
    return given if is_path(given) else _stack(given, name, nodata)


def _stack(array: Any, name: str, nodata: float | None) -> Stack:
    array = array if isinstance(array, da.Array) else np.asanyarray(array)
    if array.ndim not in (2, 3):
        raise InputError(f"{name} has shape {array.shape}, and must be (band, y, x) or (y, x)")
    bands, height, width = (1, *array.shape)[-3:]
    if width <= 16 and min(bands, height) > 32:
        raise InputError(f"{name} has shape {array.shape}; put its bands first, with np.moveaxis(array, -1, 0)")
    grid = Grid(height, width, Affine.identity(), None)
    return Stack(name, [array if array.ndim == 3 else array[None]], [Band("")] * bands, [nodata] * bands, grid)
