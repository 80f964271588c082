"""`.msi.fill`: xarray objects in, and the same kind out."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import dask
import numpy as np
import xarray as xr

from msi_fill.arrays.assembly import Given, Run, is_path, listed, start
from msi_fill.arrays.relabel import relabel
from msi_fill.arrays.series import fill_dates, nearest
from msi_fill.arrays.stack import CHUNK, Stack
from msi_fill.core.scene import Scene
from msi_fill.errors import InputError
from msi_fill.sources.align import at_resolution
from msi_fill.sources.radiometry import check_names
from msi_fill.sources.xarray import Labelled, Layout


def fill(data: Labelled, history: Any, mask: Any, max_days: float | None, keywords: dict[str, Any]) -> Labelled:
    keywords = dict(keywords)
    nodata, history = keywords.pop("nodata", None), listed(history)
    lazy = any(map(dask.is_dask_collection, (data, *history, mask)))
    layout = Layout.of(data, "scene")
    district = keywords.get("aoi") is not None
    with start(keywords, lazy) as run:
        stacks = _unread(layout, district).stacks(nodata)
        if not stacks:
            raise InputError("the scene has no dates")
        scenes = _dated([at_resolution(run.scene(stack), run.options.resolution) for stack in stacks], layout)
        histories = [
            scene
            for number, given in enumerate(history, 1)
            for scene in _histories(given, f"history {number}", layout, nodata, run, district)
        ]
        check_names(run.options.offset, [*scenes, *histories])
        gaps = _masks(mask, layout, stacks, run)
        if layout.time is not None:
            results = fill_dates(run, scenes, gaps, histories, max_days)
        else:
            if max_days is not None or len(histories) > len(history):  # a cube; a list is kept in the caller's order
                histories = nearest(scenes[0], histories, max_days, range(len(histories)))
            results = [run.fill(scenes[0], histories, gaps[0])]
    return relabel(layout, stacks[0], scenes[0], results)


def _unread(layout: Layout, district: bool) -> Layout:
    """For a district of a file that xarray hasn't loaded yet, chunks keep the rest of it on disk."""
    if not district or dask.is_dask_collection(layout.data):
        return layout
    return replace(layout, data=layout.data.chunk({layout.y: CHUNK, layout.x: CHUNK}))


def _dated(scenes: Sequence[Scene], layout: Layout) -> list[Scene]:
    if layout.times is None or len(layout.times) != len(scenes):
        return list(scenes)
    return [replace(scene, date=time) for scene, time in zip(scenes, layout.times, strict=True)]


def _histories(given: Any, name: str, scene: Layout, nodata: float | None, run: Run, district: bool) -> list[Scene]:
    if is_path(given):
        return [run.history(given)]
    layout = _layout(given, name, scene, prefer=scene.band)
    stacks = _unread(layout, district).stacks(nodata)
    if not isinstance(given, Labelled):  # a bare array is taken to be labelled as the scene is
        own = scene.stacks(nodata)[0]
        stacks = [
            replace(s, bands=own.bands, nodata=own.nodata) if len(s.bands) == len(own.bands) else s for s in stacks
        ]
    return _dated([run.history(stack) for stack in stacks], layout)


def _masks(given: Any, scene: Layout, stacks: Sequence[Stack], run: Run) -> list[Scene | None]:
    """A mask for each date."""
    if given is None or is_path(given):
        return [run.mask(given)] * len(stacks)
    layout = _layout(given, "mask", scene, prefer=scene.time)
    layers: Sequence[Given] = [_in_band_order(layer, stacks[0]) for layer in layout.stacks()]
    if layout.time is None:
        return [run.mask(layers[0])] * len(stacks)
    if layout.times is not None and scene.times is not None and not np.array_equal(layout.times, scene.times):
        places = dict(zip(layout.times.astype("M8[us]").tolist(), layers, strict=True))
        if missing := [time for time in scene.times.astype("M8[us]").tolist() if time not in places]:
            raise InputError(f"the mask has no date {missing[0]}; it needs each of the scene's, or no time axis")
        layers = [places[time] for time in scene.times.astype("M8[us]").tolist()]
    if len(layers) != len(stacks):
        raise InputError(f"the mask has {len(layers)} dates and the scene {len(stacks)}")
    return [run.mask(layer) for layer in layers]


def _in_band_order(mask: Stack, scene: Stack) -> Stack:
    """A mask with a layer for each of some named bands, laid out as the scene's bands are."""
    names, wanted = [band.name for band in mask.bands], [band.name for band in scene.bands]
    if len(names) == 1 or names == wanted or not (all(names) and set(names) <= set(wanted)):
        return mask
    layers = dict(zip(names, (part[n : n + 1] for part in mask.parts for n in range(len(part))), strict=True))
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
