"""The grid of an xarray object, from whichever labels its loader left."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import rioxarray
import xarray as xr
from affine import Affine
from rasterio.crs import CRS
from rasterio.errors import CRSError

from msi_fill.errors import InputError
from msi_fill.grid import LON_LAT, Grid

Labelled = xr.DataArray | xr.Dataset


def grid_of(data: Labelled, y: Hashable, x: Hashable, name: str) -> Grid:
    crs = _crs(data, x, name)
    labelled = all(dim in data.coords and data[dim].dtype.kind in "iuf" for dim in (y, x))
    stored = _stored_transform(data)
    if not labelled:  # a rotated raster, or a bare array
        return Grid(data.sizes[y], data.sizes[x], stored or Affine.identity(), crs if stored else None)
    xs, ys = data[x].values, data[y].values
    if not (xs.size and ys.size):
        raise InputError(f"{name} is empty")
    steps = _step(xs, stored.a if stored else 1), _step(ys, stored.e if stored else 1)
    if crs and None in steps:
        raise InputError(f"the {x} and {y} of {name} aren't evenly spaced; reindex it to a regular grid")
    across, down = (step or 1 for step in steps)
    inset = 0 if _labels_corners(data, float(xs[0]), float(ys[0])) else 0.5
    transform = Affine(across, 0, float(xs[0]) - inset * across, 0, down, float(ys[0]) - inset * down)
    return Grid(len(ys), len(xs), stored if stored and _same(stored, transform, len(xs), len(ys)) else transform, crs)


def _crs(data: Labelled, x: Hashable, name: str) -> CRS | None:
    try:
        crs = data.rio.crs or ("epsg" in data.coords and data["epsg"].ndim == 0 and CRS.from_epsg(int(data["epsg"])))
    except (CRSError, RuntimeError, rioxarray.exceptions.RioXarrayError) as error:
        raise InputError(f"the CRS of {name} can't be read ({error}); set it with .rio.write_crs()") from None
    return crs or (LON_LAT if str(x).lower() in ("lon", "longitude") and x in data.coords else None)


def _step(labels: np.ndarray, alone: float) -> float | None:
    """The spacing of evenly spaced labels."""
    if len(labels) == 1:
        return alone
    step = (float(labels[-1]) - float(labels[0])) / (len(labels) - 1)
    even = np.abs(labels - np.linspace(float(labels[0]), float(labels[-1]), len(labels))).max() < 0.25 * abs(step)
    return step if even else None


def _affine(numbers: Any) -> Affine | None:
    return Affine(*tuple(numbers)[:6]) if isinstance(numbers, Affine | list | tuple | np.ndarray) else None


def _stored_transform(data: Labelled) -> Affine | None:
    for coordinate in data.coords.values():
        if "GeoTransform" in coordinate.attrs:
            return Affine.from_gdal(*map(float, coordinate.attrs["GeoTransform"].split()))
    return _affine(data.attrs.get("transform"))


def _labels_corners(data: Labelled, x: float, y: float) -> bool:
    """stackstac labels each pixel by its top-left corner, which then lies on the lattice of its `transform`."""
    transform = _affine(data.attrs.get("transform"))
    return bool(transform) and all(abs(place - round(place)) < 0.01 for place in ~transform @ (x, y))  # type: ignore[operator]


def _same(one: Affine, other: Affine, width: int, height: int) -> bool:
    corners = ((0, 0), (width, height))
    return all(np.allclose(~other @ one @ corner, corner, rtol=0, atol=0.01) for corner in corners)


def on_grid(data: Labelled, y: Hashable, x: Hashable, own: Grid, grid: Grid) -> Labelled:
    """`data`, which lies on `own`, cut or thinned to the pixels of `grid`, with labels to match."""
    if grid == own:
        return data
    to_own = ~own.transform @ grid.transform
    axes = {y: (to_own.f, to_own.e, grid.height, own.transform.e), x: (to_own.c, to_own.a, grid.width, own.transform.a)}
    for dim, (start, step, count, spacing) in axes.items():
        if abs(step - 1) < 1e-6:
            data = data.isel({dim: slice(round(start), round(start) + count)})
            continue
        centres = start + step * (np.arange(count) + 0.5)
        labels = data[dim] if dim in data.coords else None
        data = data.isel({dim: centres.astype(int).clip(0, data.sizes[dim] - 1)})
        if labels is not None:
            origin = own.transform.f if dim == y else own.transform.c
            data = data.assign_coords({dim: (dim, origin + spacing * centres, labels.attrs)})
    if "transform" in data.attrs:
        data = data.assign_attrs(transform=grid.transform)
    stale = {name: coordinate for name, coordinate in data.coords.items() if "GeoTransform" in coordinate.attrs}
    text = " ".join(map(str, grid.transform.to_gdal()))
    return data.assign_coords(
        {name: (old.dims, old.data, old.attrs | {"GeoTransform": text}) for name, old in stale.items()}
    )
