"""`.msi.fill`: the series that xarray objects make, with their histories and masks."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from msi_fill import sources
from msi_fill.core.scene import Scene
from msi_fill.engine.arrays import fill_series, is_path, listed, series_of
from msi_fill.errors import InputError
from msi_fill.options import Options
from msi_fill.output.xarray import relabel
from msi_fill.sources.arrays import CHUNK, Stack, as_array, is_lazy
from msi_fill.sources.xarray import Labelled, Layout


def fill_labelled(data: Labelled, history: Any, mask: Any, nodata: float | None, options: Options) -> Labelled:
    layout, given = Layout.of(data, "scene"), listed(history)
    stacks = _stacks(layout, nodata, options)
    if not stacks:
        raise InputError("the scene has no dates")
    scenes = _dated([stack.image(options) for stack in stacks], layout)
    histories = [
        _history(each, f"history {number}", layout, stacks[0], nodata, options) for number, each in enumerate(given, 1)
    ]
    masks, by_date = _masks(mask, layout, stacks[0], scenes, options)
    series = series_of(scenes, histories, masks, options, layout.time is not None, by_date)
    return relabel(layout, stacks[0], fill_series(series, options, [data, *given, mask]))


def _stacks(layout: Layout, nodata: float | None, options: Options) -> list[Stack]:
    if options.aoi is not None and not is_lazy(layout.data):  # chunks keep the rest of an unloaded file on disk
        layout = replace(layout, data=layout.data.chunk({layout.y: CHUNK, layout.x: CHUNK}))
    return layout.stacks(nodata)


def _dated(scenes: Sequence[Scene], layout: Layout) -> list[Scene]:
    if layout.times is None or len(layout.times) != len(scenes):
        return list(scenes)
    if np.isnat(layout.times).any():
        raise InputError(f"a time of {layout.name} is NaT; give that date its time, or drop it")
    return [replace(scene, date=time) for scene, time in zip(scenes, layout.times, strict=True)]


def _history(given: Any, name: str, scene: Layout, own: Stack, nodata: float | None, options: Options) -> list[Scene]:
    if not (isinstance(given, Labelled) or hasattr(given, "__array__")):  # a path, or a STAC Item
        return sources.open_dates(given, options, True)
    layout = _layout(given, name, scene, prefer=scene.band)
    stacks = _stacks(layout, nodata, options)
    if not isinstance(given, Labelled):  # a bare array is taken to be labelled as the scene is
        stacks = [
            replace(s, bands=own.bands, nodata=own.nodata) if len(s.bands) == len(own.bands) else s for s in stacks
        ]
    return _dated([stack.image(options, history=True) for stack in stacks], layout)


def _masks(
    given: Any, layout: Layout, own: Stack, scenes: Sequence[Scene], options: Options
) -> tuple[list[Scene], bool]:
    """The masks, and whether there is one for each date."""
    if given is None:
        return [], False
    if is_path(given):
        masks = sources.open_masks(given, options)
        by_date = len(masks) > 1
    else:
        own_layout = _layout(given, "mask", layout, prefer=layout.time)
        masks = _dated([_in_band_order(stack, own).mask(options) for stack in own_layout.stacks()], own_layout)
        by_date = own_layout.time is not None
    wanted, found = ([_time(each) for each in dates] for dates in (scenes, masks))
    if by_date and wanted != found and None not in (*wanted, *found):
        if missing := [time for time in wanted if time not in found]:
            raise InputError(f"the mask has no date {missing[0]}; it needs each of the scene's, or no time axis")
        masks = [masks[found.index(time)] for time in wanted]
    if by_date and len(masks) != len(scenes):
        raise InputError(f"the mask has {len(masks)} dates and the scene {len(scenes)}")
    return masks, by_date


def _time(scene: Scene) -> Any:
    return None if scene.date is None else scene.date.astype("M8[us]").item()


def _in_band_order(mask: Stack, scene: Stack) -> Stack:
    """A mask with a layer for each of some named bands, laid out as the scene's bands are."""
    names, wanted = [band.name for band in mask.bands], [band.name for band in scene.bands]
    if len(names) == 1 or names == wanted or not (all(names) and set(names) <= set(wanted)):
        return mask
    arrays = list(map(as_array, mask.parts))
    layers = dict(zip(names, (part[n : n + 1] for part in arrays for n in range(len(part))), strict=True))
    parts = [layers.get(name, np.zeros_like(layers[names[0]])) for name in wanted]
    return replace(mask, parts=parts, bands=scene.bands, nodata=[None] * len(wanted))


def _layout(given: Any, name: str, scene: Layout, prefer: Hashable | None) -> Layout:
    if not isinstance(given, Labelled):
        given = xr.DataArray(given, dims=_dims_like(np.shape(given), scene, prefer, name))
    return Layout.of(given, name).beside(scene)


def _dims_like(shape: tuple[int, ...], scene: Layout, prefer: Hashable | None, name: str) -> list[Hashable]:
    """A bare array's dimensions: the scene's, in its order, less those that the array lacks."""
    dims = list(scene.arrays[0].dims)
    band = scene.band or "band"
    if band not in dims:
        dims.insert(int(dims[0] == scene.time), band)
    extras = [dim for dim in dict.fromkeys((prefer or band, band, scene.time)) if dim is not None]
    if not 2 <= len(shape) <= 2 + len(extras):
        raise InputError(f"{name} has shape {shape}; lay it out as the scene is, {tuple(dims)}, or label it")
    if len(shape) == 3 and scene.time is not None and prefer == scene.time:
        timed = [dim for dim in dims if dim in (scene.y, scene.x, scene.time)]
        extras = extras if shape[timed.index(scene.time)] == scene.data.sizes[scene.time] else [band]
    return [dim for dim in dims if dim in (scene.y, scene.x, *extras[: len(shape) - 2])]
