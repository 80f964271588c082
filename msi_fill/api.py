"""The public functions: for one file, for many, and for plain arrays."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from msi_fill.core.naming import Location
from msi_fill.core.result import LAYER_TYPES
from msi_fill.core.series import error_ratios
from msi_fill.engine import batch
from msi_fill.engine.arrays import fill_plain
from msi_fill.engine.batch import Delivery, Outcome
from msi_fill.engine.pool import Locations
from msi_fill.engine.request import build_method
from msi_fill.options import Options, takes_options
from msi_fill.sources.arrays import is_lazy
from msi_fill.sources.layers import empty_value


@takes_options
def fill_file(
    scene: Locations = None,
    history: Locations = None,
    mask: Locations = None,
    output: Location | None = None,
    *,
    overwrite: bool = False,
    cog: bool = False,
    report: bool = False,
    picture: bool = False,
    method: str = "internal",
    lift: str | None = None,
    set: Mapping[str, Any] | None = None,
    every: Any = None,
    at: Any = None,
    max_days: float | None = None,
    clouds: str = "detect",
    no_clouds: bool = False,
    no_scene_clouds: bool = False,
    mask_coding: str | None = None,
    mask_values: Any = None,
    mask_above: float | None = None,
    mask_below: float | None = None,
    aoi: Any = None,
    max_error: float | None = None,
    bands: Sequence[str] | None = None,
    keep_bands: Sequence[str] | None = None,
    resolution: float | None = None,
    sensor: Any = None,
    scale: Any = None,
    offset: Any = None,
    catalog: str | None = None,
    collection: str | None = None,
    dates: str | None = None,
    seed: int = 0,
    device: str = "auto",
    window: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    quiet: bool = False,
) -> Outcome:
    """Fill a scene and write it with its quality file; or a whole series, into one cube.

    Returns the paths written and the summary. If the same call has already made the output, nothing is done and the
    outcome's status is "skipped". Whatever else stops the fill raises an `MsiFillError`.

    Args:
        scene: A raster, a product, a folder of bands or a STAC Item; for a cube, anything that `fill_files` takes.
        history: Other dates of the place: a path, a pattern, a folder or a list of them.
        mask: The gaps, in place of cloud detection: one file, or a pattern or folder with one for each date.
        output: A GeoTIFF, a folder, or a cube (NAME.nc or NAME.zarr). Default: NAME_filled.tif beside the scene.
        overwrite: Replace existing outputs.
        cog: Write Cloud Optimized GeoTIFFs, with overviews.
        report: Also write a page with pictures of the fill.
        picture: Also write an 8-bit true-colour COG.
    """
    delivery = Delivery(output, overwrite, cog, report, picture)
    with closing(batch.run(scene, history, mask, delivery, Options.among(locals()), alone=True)) as outcomes:
        [outcome] = outcomes
    return outcome


@takes_options
def fill_files(
    scenes: Locations = None,
    history: Locations = None,
    mask: Locations = None,
    output: Location | None = None,
    *,
    overwrite: bool = False,
    cog: bool = False,
    report: bool = False,
    picture: bool = False,
    method: str = "internal",
    lift: str | None = None,
    set: Mapping[str, Any] | None = None,
    every: Any = None,
    at: Any = None,
    max_days: float | None = None,
    clouds: str = "detect",
    no_clouds: bool = False,
    no_scene_clouds: bool = False,
    mask_coding: str | None = None,
    mask_values: Any = None,
    mask_above: float | None = None,
    mask_below: float | None = None,
    aoi: Any = None,
    max_error: float | None = None,
    bands: Sequence[str] | None = None,
    keep_bands: Sequence[str] | None = None,
    resolution: float | None = None,
    sensor: Any = None,
    scale: Any = None,
    offset: Any = None,
    catalog: str | None = None,
    collection: str | None = None,
    dates: str | None = None,
    seed: int = 0,
    device: str = "auto",
    window: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    quiet: bool = False,
) -> Generator[Outcome, None, None]:
    """Fill each scene as `fill_file` does, and yield what became of it, in order. Nothing runs until you iterate.

    With no history, dated scenes of one place fill each other. A scene that fails is an outcome. What would fail them
    all, such as a wrong option, is raised.

    Args:
        scenes: Paths, patterns, folders of scenes, cubes or STAC Items.
        history: Other dates of the place: a path, a pattern, a folder or a list of them.
        mask: The gaps, in place of cloud detection: one file, or a pattern or folder with one for each date.
        output: A GeoTIFF, a folder, or a cube (NAME.nc or NAME.zarr). Default: NAME_filled.tif beside the scene.
        overwrite: Replace existing outputs.
        cog: Write Cloud Optimized GeoTIFFs, with overviews.
        report: Also write a page with pictures of the fill.
        picture: Also write an 8-bit true-colour COG.
    """
    delivery = Delivery(output, overwrite, cog, report, picture)
    return batch.run(scenes, history, mask, delivery, Options.among(locals()))


@dataclass(frozen=True)
class Quality:
    """How far to trust each (y, x) pixel of a fill. The layers are those of the quality file."""

    source: Any
    error90: Any
    reason: Any
    days: Any
    conflict: Any
    summary: Any  # a Summary; for Dask input, a task that gives it
    bands: Sequence[str]  # the spectral bands that were returned

    @cached_property
    def band_error90(self) -> dict[str, Any]:
        """By band name: that band's error is below this 9 times in 10."""
        if is_lazy(self.summary):
            import dask.array

            task = dask.delayed(error_ratios, pure=False)(self.summary, self.bands)
            ratios = dask.array.from_delayed(task, (len(self.bands),), np.float32)
        else:
            ratios = error_ratios(self.summary, self.bands)
        return {name: self.error90 * ratios[index] for index, name in enumerate(self.bands)}


@takes_options
def fill(
    array: Any,
    history: Any = None,
    mask: Any = None,
    *,
    nodata: float | None = None,
    quality: bool = False,
    method: str = "internal",
    lift: str | None = None,
    set: Mapping[str, Any] | None = None,
    every: Any = None,
    at: Any = None,
    max_days: float | None = None,
    clouds: str = "detect",
    no_clouds: bool = False,
    no_scene_clouds: bool = False,
    mask_coding: str | None = None,
    mask_values: Any = None,
    mask_above: float | None = None,
    mask_below: float | None = None,
    aoi: Any = None,
    max_error: float | None = None,
    bands: Sequence[str] | None = None,
    keep_bands: Sequence[str] | None = None,
    resolution: float | None = None,
    sensor: Any = None,
    scale: Any = None,
    offset: Any = None,
    seed: int = 0,
    device: str = "auto",
    window: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    quiet: bool = False,
) -> Any:
    """Fill the gaps of an array, whose pixels are taken to be 10 m. An xarray object goes to its `.msi.fill`.

    Returns a new array of the same type, which is lazy if an input is; with `quality`, that and a `Quality`.

    Args:
        array: (band, y, x) or (y, x). NaN and masked entries are gaps.
        history: Another date of the same height and width, or a list of them. It may have other bands.
        mask: True where to fill: one layer, or one for each band.
        nodata: A value that marks gaps, in the scene and the histories alike.
        quality: Also return the quality layers and the summary.
    """
    options = Options.among(locals())
    build_method(options)
    if hasattr(type(array), "msi"):
        from msi_fill.engine.xarray import fill_labelled  # xarray is slow to import

        filled = fill_labelled(array, history, mask, nodata, options)
        return (filled, filled.msi.quality) if quality else filled
    result = fill_plain(array, history, mask, nodata, options)
    values = result.values[0]
    if np.ma.isMaskedArray(array):  # what lay under its mask is no data either
        values = np.where(result.valid[0], values, values.dtype.type(empty_value(nodata, values.dtype)))
    values = values[0] if np.ndim(array) == 2 else values
    if not quality:
        return values
    layers = [
        layer.astype(kind, copy=False) for layer, kind in zip(result.quality[0], LAYER_TYPES.values(), strict=True)
    ]
    return values, Quality(*layers, result.summaries[0], result.spectral_names)  # type: ignore[call-arg]
