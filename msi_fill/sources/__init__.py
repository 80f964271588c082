"""Opening whatever a user names as a scene, a history or a mask."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from rasterio.enums import ColorInterp

from msi_fill.core import bands as naming
from msi_fill.core.bands import RGB, Band
from msi_fill.core.naming import CUBE_SUFFIXES, Location, is_remote, redact
from msi_fill.core.scene import Scene
from msi_fill.errors import InputError
from msi_fill.options import Options
from msi_fill.sources import infer, masks, products, radiometry, stac
from msi_fill.sources.align import at_resolution
from msi_fill.sources.layers import Painted
from msi_fill.sources.products import series_members as series_members
from msi_fill.sources.raster import ContainerError, open_raster

Source = Location | stac.Item


def check_options(options: Options, scenes: Sequence[Scene] = ()) -> None:
    """Refuse a wrong --sensor, --scale, --offset or --mask- option; given the scenes, also a FILE= that is none."""
    infer.check_files("--sensor", options.sensor, infer.parse_sensor, scenes)
    infer.check_files("--scale", options.scale, radiometry.parse_scale, scenes)
    infer.check_files("--offset", options.offset, radiometry.parse_offset, scenes)
    masks.given_coding(options)


def open_dates(path: Source, options: Options, history: bool = False) -> list[Scene]:
    """Every acquisition that a source holds: one, or several for a cube or a file that stacks dates.

    A source is a raster that GDAL opens, a NetCDF or Zarr cube, a product, a folder or archive with a file for each
    band, or a STAC Item. For a `history`, `options.resolution` only picks among the grids that it has: it is
    resampled once, when it is aligned.
    """
    scenes = []
    for scene in _open(path, options):
        if scene.metadata.bands[0].palette:
            raise InputError(f"{scene.name} holds indexes into a colour table; expand it: gdal_translate -expand rgb")
        scene = infer.describe(
            _named_by_colour(scene, options.bands), options.bands, sensor=options.sensor, history=history
        )
        scenes.append(scene if history else at_resolution(scene, options.resolution))
    return scenes


def open_scene(
    path: Source, *, bands: Sequence[str] | None = None, resolution: float | None = None, history: bool = False
) -> Scene:
    """A source of one date, with its bands named `bands` and at this `resolution`, as `open_dates` gives it."""
    scenes = open_dates(path, Options(bands=bands, resolution=resolution), history)
    if len(scenes) != 1:
        raise InputError(f"{redact(str(path))} holds {len(scenes)} dates, where one is wanted")
    return scenes[0]


def open_masks(path: Source, options: Options) -> list[Scene]:
    """One mask, or a cube's for each date. Of a product, its quality layer; of a picture, what isn't black."""
    found = _open(path, replace(options, resolution=None, keep_bands=None), is_mask=True)
    return [infer.describe_mask(_painted(mask), options) for mask in found]


def _painted(mask: Scene) -> Scene:
    if suffix := re.search(r"\.(png|jpe?g|webp|bmp)$", mask.name.lower()):
        colours = [band.colour != ColorInterp.alpha for band in mask.metadata.bands]
        least = 128 if suffix[1] in ("jpg", "jpeg", "webp") else 1  # lossy formats ring around every stroke
        if len(colours) > 1 or least > 1:
            return replace(mask, bands=(Band("mask"),), pixels=Painted(mask.pixels, tuple(colours), least))
    return mask


def as_gdal_reads(scene: Scene) -> Scene:
    """A NetCDF file as release 0.1.0 saw it, if that was the right way up, so that its finished jobs are known."""
    with suppress(InputError):
        if scene.location.endswith(".nc"):
            former = infer.describe(_open_with_gdal(scene.location, scene.name, None)[0], None)
            return former if former.grid.transform.almost_equals(scene.grid.transform) else scene
    return scene


def _open(path: Source, options: Options, is_mask: bool = False) -> list[Scene]:
    """The source's dates, with only what it declares."""
    if isinstance(path, stac.Item) or stac.is_stac(path):
        items = [path] if isinstance(path, stac.Item) else stac.read_items(path)
        return [stac.open_item(item, options.resolution, options.keep_bands) for item in items]
    location = _located(path)
    name = re.split(r"[/\\]", redact(location).rstrip("/"))[-1]
    if name.lower().endswith((*CUBE_SUFFIXES, ".nc4")) and os.path.exists(location):
        from msi_fill.sources.xarray import open_cube  # slow to import

        scenes = open_cube(location, name, is_mask)
    elif product := products.product_at(location):
        scenes = [products.open_product(product, options.resolution)]
    else:
        scenes = _open_with_gdal(location, name, options.resolution)
    return [replace(scene, location=redact(location)) for scene in scenes]


def _open_with_gdal(location: str, name: str, resolution: float | None) -> list[Scene]:
    try:
        return infer.split_dates(open_raster(location, name))
    except ContainerError as container:
        if not container.subdatasets:
            raise
        return [products.open_variables(container.subdatasets, name, resolution)]


def _located(path: Location) -> str:
    """An absolute path, which a worker in another folder can open too; or a URL or GDAL's own syntax, as it is."""
    text = re.sub(r"^(https?|s3|gs|az|ftp):/(?!/)", r"\1://", os.fspath(path))  # pathlib drops a URL's second slash
    local = os.path.expanduser(text)
    if os.path.exists(local):
        if not os.access(local, os.R_OK):
            raise InputError(f"{text} can't be read: permission denied")
        return os.path.abspath(local)
    if is_remote(text):
        return text
    if products.product_at(local):
        return os.path.abspath(local)
    raise InputError(f"{text} doesn't exist")


def _named_by_colour(scene: Scene, given: Sequence[str] | None) -> Scene:
    """Name the unnamed bands that the file marks as red, green, blue or alpha."""
    colours = [band.colour for band in scene.metadata.bands]
    names = [band.name for band in scene.bands]
    if ColorInterp.alpha in colours and not naming.is_known(names[index := colours.index(ColorInterp.alpha)]):
        # GDAL marks the fourth band of any 8-bit file as alpha, though it is often near infrared.
        sample = infer.centre_sample(scene, [index])
        if len(names) != 4 or not sample.size or np.mean(sample == sample.max()) > 0.5:
            names[index] = "alpha"
    coloured = [colour.name for colour in colours]
    if not given and set(RGB) <= set(coloured) and len(names) <= 4 and not any(names[:3]):
        names = [name or (colour if colour in RGB else "nir") for name, colour in zip(names, coloured, strict=True)]
    return replace(scene, bands=tuple(replace(b, name=name) for b, name in zip(scene.bands, names, strict=True)))
