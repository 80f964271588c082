"""Putting filled arrays back under the labels that they came with."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from msi_fill.arrays import carried
from msi_fill.arrays.assembly import Result
from msi_fill.arrays.stack import Stack
from msi_fill.core.scene import Scene
from msi_fill.sources.layers import empty_value, to_stored
from msi_fill.sources.xarray import Labelled, Layout, on_grid, turned

_BAND_ATTRIBUTES = ("long_name", "scales", "offsets")


def relabel(layout: Layout, stack: Stack, scene: Scene, results: Sequence[Result]) -> Labelled:
    """The layout's object with each date's result in place of its numbers, and the quality as coordinates."""
    kept = results[0].bands
    frame = on_grid(layout.data, layout.y, layout.x, layout.grid, results[0].grid)
    start, variables = 0, {}
    for array in layout.arrays:
        own = range(start, start := start + layout.depth(array))
        bands = [band for band in kept if band in own]
        if not bands:
            frame = frame.drop_vars([array.name])
            continue
        if bands != list(own):
            frame = frame.isel({layout.band: [band - own.start for band in bands]})
        old = (frame if isinstance(frame, xr.DataArray) else frame[array.name]).variable
        if any(scene.bands[band].spectral for band in bands):
            positions = slice(kept.index(bands[0]), kept.index(bands[0]) + len(bands))
            if kept[positions] != bands:
                positions = [kept.index(band) for band in bands]  # type: ignore[assignment]
            dates = [_as_stored(result, positions, scene, old.dtype, stack.nodata[own.start]) for result in results]
            old = old.copy(deep=False, data=_laid_out(dates, layout, old))
        if bands != list(own):
            old.attrs = old.attrs | _band_attributes(old.attrs, [stack.bands[band] for band in bands])
        variables[array.name] = old

    if isinstance(frame, xr.DataArray):
        [variable] = variables.values()
        filled: Labelled = frame.copy(deep=False, data=variable.data)
        filled.attrs = variable.attrs
    else:
        filled = frame.assign(variables)
    names = [scene.bands[band].name for band in kept if scene.bands[band].spectral]
    return turned(filled.assign_coords(carried.coordinates(layout, results, names)), layout.flipped)


def _as_stored(result: Result, positions: Any, scene: Scene, dtype: np.dtype, nodata: float | None) -> Any:
    """One variable's bands. In a Dataset it may have a type or nodata of its own."""
    values = result.values[positions]
    if dtype == scene.dtype and str(nodata) == str(scene.nodata):  # as text, NaN equals NaN
        return values
    parts = values, result.valid[positions], result.quality[:1], dtype, nodata
    return da.map_blocks(_converted, *parts, dtype=dtype) if isinstance(values, da.Array) else _converted(*parts)


def _converted(values: np.ndarray, valid: np.ndarray, source: np.ndarray, dtype: np.dtype, nodata: Any) -> np.ndarray:
    numbers = np.where(valid, values, 0).astype(np.float64)
    stored = np.where(source > 0, to_stored(numbers, dtype, [nodata]), numbers.astype(dtype))
    return np.where(valid, stored, dtype.type(empty_value(nodata, dtype)))


def _laid_out(dates: Sequence[Any], layout: Layout, like: xr.Variable) -> Any:
    cube = xr.Variable(layout.dims, dates[0][None] if len(dates) == 1 else np.stack(dates))
    cube = cube.squeeze([dim for dim in layout.dims if dim not in like.dims])
    added = [dim for dim in like.dims if dim not in cube.dims]  # set_dims would give a read-only view
    return xr.Variable([*added, *cube.dims], cube.data[(None,) * len(added)]).transpose(*like.dims).data


def _band_attributes(attributes: dict, bands: Sequence[Any]) -> dict:
    """rioxarray's attributes that list every band, for the bands that are kept."""
    columns = zip(*((band.name, band.scale, band.offset) for band in bands), strict=True)
    fresh = dict(zip(_BAND_ATTRIBUTES, columns, strict=True))
    return {key: value for key, value in fresh.items() if isinstance(attributes.get(key), tuple | list)}
