"""Opening whatever a user names as a scene, a history or a mask."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from rasterio.enums import ColorInterp

from msi_fill.core import bands as naming
from msi_fill.core.bands import QUALITY_ROLES, RGB, Band
from msi_fill.core.naming import Location, is_remote, redact
from msi_fill.core.scene import Scene
from msi_fill.errors import InputError
from msi_fill.options import Options
from msi_fill.sources import products
from msi_fill.sources.align import at_resolution
from msi_fill.sources.infer import centre_sample, describe, describe_mask
from msi_fill.sources.layers import Painted, only
from msi_fill.sources.products import series_members as series_members
from msi_fill.sources.raster import ContainerError, open_raster


def open_scene(
    path: Location, *, bands: Sequence[str] | None = None, resolution: float | None = None, history: bool = False
) -> Scene:
    """A raster that GDAL opens, a SAFE or Landsat product, or a folder or archive with a file for each band.

    `bands` names the bands of a source that doesn't. For a `history`, names of another count are ignored, and
    `resolution` only picks among the grids that it has: it is resampled once, when it is aligned.
    """
    scene = _open(path, resolution)
    if scene.metadata.bands[0].palette:
        raise InputError(f"{scene.name} holds indexes into a colour table; expand it: gdal_translate -expand rgb")
    tags = scene.metadata.tags.get(None, {})
    hint = " ".join(tags.get(key, "") for key in ("SPACECRAFT_ID", "LANDSAT_PRODUCT_ID", "PRODUCT_URI"))
    scene = describe(_named_by_colour(scene, bands), bands, history=history, hint=hint)
    return scene if history else at_resolution(scene, resolution)


def open_dates(path: Location, options: Options, history: bool = False) -> list[Scene]:
    """Every acquisition that a source holds: one, or several for a cube."""
    return [open_scene(path, bands=options.bands, resolution=options.resolution, history=history)]


def open_masks(path: Location, options: Options) -> list[Scene]:
    """One mask, or a cube's mask for each date."""
    return [open_mask(path)]


def open_mask(path: Location) -> Scene:
    """Of a product or stack with a quality layer, that layer; of a picture, what isn't black or transparent."""
    mask = describe_mask(_open(path, None))
    if suffix := re.search(r"\.(png|jpe?g|webp|bmp)$", mask.name.lower()):
        colours = [band.colour != ColorInterp.alpha for band in mask.metadata.bands]
        least = 128 if suffix[1] in ("jpg", "jpeg", "webp") else 1  # lossy formats ring around every stroke
        if len(colours) > 1 or least > 1:
            return replace(mask, bands=(Band("mask"),), pixels=Painted(mask.pixels, tuple(colours), least))
    roles = [band.role for band in mask.bands]
    layers = [roles.index(role) for role in QUALITY_ROLES if role in roles]
    return only(mask, layers[0]) if layers and len(roles) > 1 else mask


def input_files(scene: Scene) -> list[Path]:
    """Every local file that the scene reads."""
    return list(dict.fromkeys(file.resolve() for file in scene.files))


def _open(path: Location, resolution: float | None) -> Scene:
    location = _located(path)
    name = re.split(r"[/\\]", redact(location).rstrip("/"))[-1]
    product = products.product_at(location)
    try:
        scene = products.open_product(product, resolution) if product else open_raster(location, name)
    except ContainerError as container:
        if not container.subdatasets:
            raise
        scene = products.open_variables(container.subdatasets, name, resolution)
    return replace(scene, location=redact(location))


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
    raise InputError(f"{text} doesn't exist")


def _named_by_colour(scene: Scene, given: Sequence[str] | None) -> Scene:
    """Name the unnamed bands that the file marks as red, green, blue or alpha."""
    colours = [band.colour for band in scene.metadata.bands]
    names = [band.name for band in scene.bands]
    if ColorInterp.alpha in colours and not naming.is_known(names[index := colours.index(ColorInterp.alpha)]):
        # GDAL marks the fourth band of any 8-bit file as alpha, though it is often near infrared.
        sample = centre_sample(scene, [index])
        if len(names) != 4 or not sample.size or np.mean(sample == sample.max()) > 0.5:
            names[index] = "alpha"
    coloured = [colour.name for colour in colours]
    if not given and set(RGB) <= set(coloured) and len(names) <= 4 and not any(names[:3]):
        names = [name or (colour if colour in RGB else "nir") for name, colour in zip(names, coloured, strict=True)]
    return replace(scene, bands=tuple(replace(b, name=name) for b, name in zip(scene.bands, names, strict=True)))
