"""Filled arrays under the labels that they came with. Quality goes with them as coordinates, so that it follows
selections, `.compute()` and saving."""

import json
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from msi_fill.core.patch import Reason
from msi_fill.core.result import (
    COORDINATES,
    LAYER_TYPES,
    QUALITY_LAYERS,
    SUMMARY_COORDINATE,
    Summary,
    layer_attributes,
    spare_nodata,
)
from msi_fill.core.series import FilledArrays, error_ratios
from msi_fill.errors import UsageError
from msi_fill.options import Options
from msi_fill.sources.arrays import Stack, as_array, is_lazy
from msi_fill.sources.layers import to_stored
from msi_fill.sources.xarray import Labelled, Layout, on_grid, turned

if TYPE_CHECKING:
    from matplotlib.figure import Figure

QUALITY_COORDINATES = [*COORDINATES.values(), SUMMARY_COORDINATE]
_BAND_ATTRIBUTES = ("long_name", "scales", "offsets")
_LAZY_TEXT = np.dtype("S131072")  # room for the most bands and histories; xarray can't save lazy objects


def relabel(layout: Layout, stack: Stack, result: FilledArrays) -> Labelled:
    """The layout's object with the result in place of its numbers. `stack` is one of its dates."""
    kept, scene = result.bands, result.scene
    frame = on_grid(layout.data, layout.y, layout.x, layout.grid, result.grid)
    if result.steps is not None:
        frame = _at_steps(frame, layout, result.steps)
    # Nobody can tell yet whether a lazy result has empty pixels, and a cube's attributes shouldn't depend on it.
    may_be_empty = len(result.summaries) > 1 or is_lazy(result.valid)
    start, variables = 0, {}
    for array in layout.arrays:
        own = range(start, start := start + layout.depth(array))
        bands = [band for band in kept if band in own]
        is_filled = any(scene.bands[band].spectral for band in bands)
        if not bands or (result.steps is not None and not (is_filled or np.can_cast(array.dtype, scene.dtype))):
            frame = frame.drop_vars([array.name])
            continue
        if bands != list(own):
            frame = frame.isel({layout.band: [band - own.start for band in bands]})
        old = (frame if isinstance(frame, xr.DataArray) else frame[array.name]).variable
        if is_filled or result.steps is not None:
            positions: Any = [kept.index(band) for band in bands]
            if positions == list(range(positions[0], positions[0] + len(bands))):
                positions = slice(positions[0], positions[-1] + 1)  # which copies nothing
            values, valid, nodata = result.values[:, positions], result.valid[:, positions], stack.nodata[own.start]
            declared = {}
            if nodata is None and is_filled and (may_be_empty or not valid.all()):
                nodata = spare_nodata(old.dtype)
                declared = {} if "_FillValue" in old.encoding else {"_FillValue": old.dtype.type(nodata)}
            if old.dtype != scene.dtype or str(nodata) != str(scene.nodata):  # as text, NaN equals NaN
                values = _by_chunk(_stored, values, valid, result.quality, dtype=old.dtype, nodata=nodata)
            old = old.copy(deep=False, data=_laid_out(values, layout, old))
            old.attrs = old.attrs | declared
        if bands != list(own):
            old.attrs = old.attrs | _band_attributes(old.attrs, [stack.bands[band] for band in bands])
        variables[array.name] = old

    if isinstance(frame, xr.DataArray):
        [variable] = variables.values()
        filled: Labelled = frame.copy(deep=False, data=variable.data)
        filled.attrs = variable.attrs
    else:
        filled = frame.assign(variables)
    return turned(filled.assign_coords(_coordinates(layout, result)), layout.flipped)


def _at_steps(frame: Labelled, layout: Layout, steps: np.ndarray) -> Labelled:
    """What else went with each acquisition, such as its product's name, doesn't hold for a step."""
    rasters = [array.name for array in layout.arrays]
    variables = frame.coords if isinstance(frame, xr.DataArray) else frame.variables
    stale = [name for name, each in variables.items() if layout.time in each.dims and name not in rasters]
    firsts = frame.drop_vars(stale).isel({layout.time: np.zeros(len(steps), int)})
    return firsts.assign_coords({layout.time: steps})


def _by_chunk(function: Any, *arrays: Any, dtype: np.dtype, nodata: float | None) -> Any:
    if is_lazy(arrays[0]):
        return arrays[0].map_blocks(function, *arrays[1:], dtype, nodata, dtype=dtype)
    return function(*arrays, dtype, nodata)


def _stored(values: np.ndarray, valid: np.ndarray, quality: np.ndarray, dtype: np.dtype, nodata: Any) -> np.ndarray:
    """One variable's bands, which may have a type or nodata of their own."""
    source, reason = (quality[:, QUALITY_LAYERS.index(name), None] for name in ("source", "reason"))
    if values.dtype != dtype:
        numbers = np.where(valid, values, 0).astype(np.float64)
        values = np.where(source > 0, to_stored(numbers, dtype, [nodata]), numbers.astype(dtype))
    empty = ~valid | (reason == Reason.OUTSIDE.value)
    return np.where(empty, dtype.type(0 if nodata is None else nodata), values) if empty.any() else values


def _laid_out(dates: Any, layout: Layout, like: xr.Variable) -> Any:
    cube = xr.Variable(layout.dims, dates).squeeze([dim for dim in layout.dims if dim not in like.dims])
    added = [dim for dim in like.dims if dim not in cube.dims]  # set_dims would give a read-only view
    return xr.Variable([*added, *cube.dims], cube.data[(None,) * len(added)]).transpose(*like.dims).data


def _band_attributes(attributes: dict, bands: Sequence[Any]) -> dict:
    """rioxarray's attributes that list every band, for the bands that are kept."""
    columns = zip(*((band.name, *band.scaling) for band in bands), strict=True)
    fresh = dict(zip(_BAND_ATTRIBUTES, columns, strict=True))
    return {key: value for key, value in fresh.items() if isinstance(attributes.get(key), tuple | list)}


def _coordinates(layout: Layout, result: FilledArrays) -> dict[Hashable, xr.Variable]:
    dated, dates = ([], 0) if layout.time is None else ([layout.time], slice(None))
    order = [dim for dim in layout.arrays[0].dims if dim in (layout.time, layout.y, layout.x)]
    roles = [result.scene.bands[band].role for band in result.bands if result.scene.bands[band].spectral]
    coordinates: dict[Hashable, xr.Variable] = {}
    for position, name in enumerate(QUALITY_LAYERS):
        data = result.quality[dates, position].astype(LAYER_TYPES[name])
        layer = xr.Variable([*dated, layout.y, layout.x], data, layer_attributes(name, result.spectral_names, roles))
        coordinates[COORDINATES[name]] = layer.transpose(*order)
    texts = list(map(_text, result.summaries))
    return coordinates | {SUMMARY_COORDINATE: xr.Variable(dated, np.stack(texts) if dated else texts[0])}


def _text(summary: Any, dtype: Any = bytes) -> Any:
    if is_lazy(summary):
        import dask.array

        return dask.array.from_delayed(dask.delayed(_text, pure=False)(summary, _LAZY_TEXT), (), _LAZY_TEXT)
    return np.array(json.dumps(summary.to_dict(), default=str), dtype)


def _parsed(text: bytes) -> Summary:
    return Summary.from_dict(json.loads(text))


def has_quality(data: Labelled) -> bool:
    return all(name in data.coords for name in (COORDINATES["error90"], SUMMARY_COORDINATE))


def _check(data: Labelled) -> None:
    if not has_quality(data):
        raise UsageError("this object carries no quality: ask the result of .msi.fill(), or a selection from it")


def band_names(data: Labelled) -> list[str]:
    """The spectral bands that were filled."""
    return json.loads(data.coords[COORDINATES["error90"]].attrs["bands"])


def _layers(data: Labelled) -> dict[str, xr.Variable]:
    """Format 1 knew no dates and no conflict."""
    source = data.coords[COORDINATES["source"]].variable
    absent = {"days": xr.where(source == 0, np.float32(0), np.float32(np.nan)), "conflict": xr.zeros_like(source)}
    return {
        name: data.coords[coordinate].variable.copy(deep=False) if coordinate in data.coords else absent[name]
        for name, coordinate in COORDINATES.items()
    }


def summary(data: Labelled) -> Summary | list[Summary]:
    _check(data)
    texts = data.coords[SUMMARY_COORDINATE].values
    return [_parsed(text) for text in texts] if texts.ndim else _parsed(texts.item())


def quality(data: Labelled) -> xr.Dataset:
    _check(data)
    frame = data.coords[COORDINATES["error90"]].drop_vars([*QUALITY_COORDINATES, "band"], errors="ignore")
    bands = band_names(data)
    ratios = xr.apply_ufunc(
        lambda texts: np.reshape([error_ratios(_parsed(text), bands) for text in texts.flat], (*texts.shape, -1)),
        data.coords[SUMMARY_COORDINATE].variable,
        output_core_dims=[["band"]],
        dask="parallelized",
        dask_gufunc_kwargs={"output_sizes": {"band": len(bands)}, "meta": np.empty(0, np.float32)},
    )
    layers = _layers(data)
    layers["error90"].attrs = {}
    layers["band_error90"] = ratios * layers["error90"]
    return xr.Dataset(layers, frame.coords).assign_coords(band=bands)


def plot(filled: Labelled, before: Labelled | None) -> "Figure":
    from msi_fill.output.pictures import figure  # matplotlib is slow to import

    layout = Layout.of(filled, "scene")
    if layout.time is not None:
        if filled.sizes[layout.time] > 1:
            raise UsageError(f"plot() draws one date; choose it first, with .isel({layout.time}=0) or .sel()")
        return plot(filled.squeeze(layout.time), before)
    [stack] = layout.stacks()
    quality, names, band_rmse = None, None, None
    if has_quality(filled):
        layout = Layout.of(filled.persist(), "scene")  # or each panel would run the fill again
        [stack] = layout.stacks()
        layers = [layer.transpose(layout.y, layout.x).data for layer in _layers(layout.data).values()]
        quality, names = np.stack(layers), band_names(filled)
        check = summary(layout.data).self_check  # type: ignore[union-attr]
        band_rmse = check.band_rmse if check else None
    bands = stack.image(Options(bands=names), history=True).bands
    earlier = None if before is None else _matching(before, layout)
    return figure(_joined(stack), quality, bands, before=earlier, band_rmse=band_rmse)


def _matching(before: Labelled, filled: Layout) -> Any:
    """The same date, pixels and bands of the unfilled object, as (band, y, x)."""
    own = Layout.of(before, "before")
    data = on_grid(own.data, own.y, own.x, own.grid, filled.grid)
    for dim in (own.time, own.band):
        if (
            dim in data.indexes
            and dim in filled.data.coords
            and not data[dim].variable.equals(filled.data[dim].variable)
        ):
            data = data.sel({dim: filled.data[dim].values})
    if hasattr(data, "data_vars"):
        data = data[[array.name for array in filled.arrays]]
    return _joined(Layout.of(data, "before").stacks()[0])


def _joined(stack: Stack) -> Any:
    return np.concatenate(list(map(as_array, stack.parts)))
