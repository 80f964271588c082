"""The area of interest, as a window of the scene."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.warp import transform_bounds

from msi_fill.errors import InputError, UsageError
from msi_fill.grid import LON_LAT, Grid
from msi_fill.windows import Window

Bounds = tuple[float, float, float, float]


def aoi_window(aoi: Any, grid: Grid) -> Window:
    """The pixels inside the area's bounding box.

    `aoi` is GeoJSON (a path, a mapping or anything with `__geo_interface__`), or bounds (four numbers, or a string
    of them). Unless the GeoJSON names a CRS, the numbers are in the scene's CRS, or else longitude and latitude.
    """
    bounds, crs = _read(aoi)
    if crs and not grid.is_on_earth:
        raise InputError("--aoi has a CRS and the scene has none; give bounds in pixels: left,top,right,bottom")
    could_be_degrees = grid.is_on_earth and max(map(abs, bounds[::2])) <= 180 and max(map(abs, bounds[1::2])) <= 90
    for candidate in [crs] if crs else [LON_LAT, grid.crs] if could_be_degrees else [grid.crs]:
        window = _window(bounds, candidate, grid)
        if window and not window.is_empty:
            return window
    xs, ys = grid.transform @ np.array([[0, grid.width], [0, grid.height]])
    covered = ",".join(f"{edge:.10g}" for edge in (min(xs), min(ys), max(xs), max(ys)))
    raise InputError(f"--aoi lies outside the scene, whose bounds (west,south,east,north) are {covered}")


def _window(bounds: Bounds, crs: CRS | None, grid: Grid) -> Window | None:
    try:
        west, south, east, north = bounds if crs == grid.crs else transform_bounds(crs, grid.crs, *bounds)
    except CPLE_BaseError:  # beyond the reach of the scene's projection
        return None
    if not np.isfinite([west, south, east, north]).all():
        return None
    columns, rows = np.round(~grid.transform @ np.array([[west, east, east, west], [south, south, north, north]]), 3)
    top, left = math.floor(rows.min()), math.floor(columns.min())
    bottom, right = max(math.ceil(rows.max()), top + 1), max(math.ceil(columns.max()), left + 1)
    return Window(top, left, bottom, right).clipped(grid.window)


def _read(aoi: Any) -> tuple[Bounds, CRS | None]:
    if isinstance(aoi, str | os.PathLike) and os.path.isfile(aoi):
        try:
            return _geojson_bounds(json.loads(Path(aoi).read_bytes()))
        except (OSError, ValueError) as error:
            raise InputError(f"--aoi {aoi} can't be read as GeoJSON: {error}") from None
    shape = getattr(aoi, "__geo_interface__", aoi)
    try:
        if isinstance(shape, Mapping):
            bounds, crs = _geojson_bounds(shape)
            return bounds, CRS.from_user_input(aoi.crs) if getattr(aoi, "crs", None) else crs
        numbers = re.split(r"[\s,;]+", aoi.strip("[]() ")) if isinstance(aoi, str) else aoi
        west, south, east, north = map(float, numbers)
    except (TypeError, ValueError):
        raise UsageError(f"--aoi is neither a GeoJSON file nor bounds (west,south,east,north): {aoi}") from None
    if not (west < east and south < north):
        raise UsageError(f"--aoi bounds go west,south,east,north, each minimum before its maximum: {aoi}")
    return (west, south, east, north), None


def _geojson_bounds(document: Any) -> tuple[Bounds, CRS | None]:
    points = np.array(list(_points(document)), float)
    if not points.size or not isinstance(document, Mapping):
        raise ValueError("it holds no geometry")
    named = ((document.get("crs") or {}).get("properties") or {}).get("name")
    (west, south), (east, north) = points.min(axis=0), points.max(axis=0)
    return (west, south, east, north), CRS.from_user_input(named) if named else None


def _points(node: Any) -> Iterator[Any]:
    if isinstance(node, Mapping):
        for key in ("features", "geometry", "geometries", "coordinates"):
            yield from _points(node.get(key))
    elif isinstance(node, list | tuple) and node and isinstance(node[0], int | float):
        yield node[:2]
    elif isinstance(node, list | tuple):
        for child in node:
            yield from _points(child)
