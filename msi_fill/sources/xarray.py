"""The grid, bands and dates of an xarray object, from whichever labels its loader left."""

import math
import os
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import rioxarray
import xarray as xr
from affine import Affine
from rasterio.crs import CRS
from rasterio.errors import CRSError

from msi_fill.core import bands as naming
from msi_fill.core.bands import Band
from msi_fill.core.grid import LON_LAT, Grid, Window
from msi_fill.core.result import COORDINATES, SUMMARY_COORDINATE
from msi_fill.core.scene import Block, Scene
from msi_fill.errors import InputError
from msi_fill.sources.arrays import CHUNK, Stack, dates_of
from msi_fill.sources.layers import Derived, only
from msi_fill.sources.masks import SAYS_CLEAR
from msi_fill.sources.raster import BandMetadata, Metadata

Labelled = xr.DataArray | xr.Dataset


def open_cube(path: str, name: str, is_mask: bool) -> list[Scene]:
    """Each date of a NetCDF or Zarr file, with the numbers as they are stored. No pixel is read yet."""
    data = _open_dataset(path, name).drop_vars([*COORDINATES.values(), SUMMARY_COORDINATE], errors="ignore")
    layout = Layout.of(data, name)
    if layout.times is not None and np.isnat(layout.times).any():
        raise InputError(f"a time of {name} is missing; give that date its time, or drop it")
    layout = replace(layout, data=_chunked(layout))
    files = tuple(sorted(filter(Path.is_file, (Path(path), *Path(path).rglob("*")))))
    tags = {key: str(value) for key, value in data.attrs.items() if not key.upper().startswith("MSI_FILL_")}
    units = [array.attrs.get("units") for array in layout.arrays for _ in range(layout.depth(array))]
    scenes = []
    for index, stack in enumerate(layout.stacks()):
        identified = naming.identify(stack.bands)
        image = [place for place, band in enumerate(identified) if band.spectral and not is_mask]
        scene = stack.typed_by(image or range(len(stack.bands)))
        described = [BandMetadata(b.name, *b.scaling, unit) for b, unit in zip(stack.bands, units, strict=True)]
        scene = replace(scene, files=files, metadata=Metadata(tuple(described), {None: tags}))
        if layout.times is not None:
            day, time = (layout.times[index].astype(unit) for unit in ("M8[D]", "M8[s]"))
            scene = replace(scene, date=day if day == time else time)
        # As in a product, layers that the bands' type can't hold are left out.
        kept = [
            place
            for place, dtype in enumerate(stack.dtypes)
            if np.can_cast(dtype, scene.dtype) or identified[place].role == "scl"
        ]
        whole = replace(scene, pixels=_Reporting(scene.pixels, name))
        if left := [band.name for place, band in enumerate(stack.bands) if place not in kept]:
            whole = whole.noting(f"{', '.join(left)} is not written, as the bands' type can't hold it")
        scenes.append(whole if len(kept) == len(stack.bands) else replace(only(whole, *kept), layer=scene.layer))
    if not scenes:
        raise InputError(f"{name} has no dates")
    return [replace(scenes[0], name=name)] if len(scenes) == 1 else scenes


def _open_dataset(path: str, name: str) -> xr.Dataset:
    how: dict[str, Any] = {"engine": "zarr"} if os.path.isdir(path) else {"engine": "netcdf4"}
    try:
        with warnings.catch_warnings(action="ignore"):  # of attributes that we don't use
            data = xr.open_dataset(path, mask_and_scale=False, decode_coords="all", cache=False, **how)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{name} is no cube, or is truncated or corrupt ({str(error).splitlines()[0]})") from None
    for key in [key for key, array in data.items() if not array.ndim and {"crs_wkt", "spatial_ref"} & set(array.attrs)]:
        data = data.set_coords(key).rio.write_grid_mapping(key, inplace=True)  # a CRS that no variable points to
    if os.path.isdir(path):  # Zarr keeps its variables in no order
        names = {str(key): key for key in data.data_vars}
        return data[[names[band.name] for band in sorted(naming.identify(list(names)), key=naming.sort_key)]]
    return data


@dataclass(frozen=True, eq=False)
class _Reporting(Derived):
    name: str

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        try:
            return self.source.read(window, bands)
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"{self.name} can't be read to its end: it is truncated or corrupt ({error})") from None


def _chunked(layout: "Layout") -> Labelled:
    """In pieces that are whole chunks of the file, and large enough that reading many small dates is quick."""
    data, stored = layout.data, layout.arrays[0].encoding.get("preferred_chunks", {})
    sides = {dim: max(CHUNK // stored.get(dim, 1), 1) * stored.get(dim, 1) for dim in (layout.y, layout.x)}
    sides = {dim: min(side, 2 * CHUNK, data.sizes[dim]) for dim, side in sides.items()}
    dates = {layout.time: max(CHUNK**2 // math.prod(sides.values()), 1)} if layout.time else {}
    data = data.chunk(sides | dates)
    for array in layout.arrays:  # NetCDF 3 has only signed types
        if array.attrs.get("_Unsigned") == "true" and array.dtype.kind == "i":
            unsigned = data[array.name].astype(f"u{array.dtype.itemsize}")
            empty = {
                key: np.array(array.attrs[key]).astype(unsigned.dtype) for key in _NODATA_KEYS if key in array.attrs
            }
            data[array.name] = unsigned.assign_attrs(empty)
    return data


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


_ROWS, _COLUMNS = ("y", "lat", "latitude", "northing", "row"), ("x", "lon", "longitude", "easting", "col", "column")
_TIMES = ("time", "t", "date", "datetime")
_NODATA_KEYS = ("_FillValue", "nodata", "missing_value")


@dataclass(frozen=True, eq=False)
class Layout:
    data: Labelled  # north up, whichever way it came
    name: str
    y: Hashable
    x: Hashable
    band: Hashable | None
    time: Hashable | None
    grid: Grid
    flipped: tuple[Hashable, ...]  # the dimensions that were turned round

    @classmethod
    def of(cls, data: Labelled, name: str) -> "Layout":
        y, x = _spatial_dims(data, name)
        others = [dim for array in _rasters(data, y, x) for dim in array.dims if dim not in (y, x)]
        others = list(dict.fromkeys(others))
        time = next((dim for dim in others if str(dim).lower() in _TIMES or data[dim].dtype.kind == "M"), None)
        rest = sorted((dim for dim in others if dim != time), key=lambda dim: -data.sizes[dim])
        if len(rest) > 1 and data.sizes[rest[1]] > 1:
            raise InputError(f"{name} has the dimensions {rest[0]} and {rest[1]}; only one can be its bands")
        grid = grid_of(data, y, x, name)
        backwards = {y: grid.transform.e > 0, x: grid.transform.a < 0}
        flipped = tuple(dim for dim in (y, x) if grid.crs and backwards[dim] and dim in data.coords)
        if flipped:
            data = turned(data, flipped)
            grid = grid_of(data, y, x, name)
        return cls(data, name, y, x, rest[0] if rest else None, time, grid, flipped)

    def beside(self, scene: "Layout") -> "Layout":
        """A history or mask placed by the scene's labels, as arithmetic often drops attributes such as the CRS."""
        pairs = ((self.y, scene.y), (self.x, scene.x))
        if self.grid.crs not in (None, scene.grid.crs):
            return self
        if not all(own in self.data.coords and its in scene.data.coords for own, its in pairs):
            return replace(self, data=turned(self.data, self._bare_dims(scene)))
        labels = [(own, self.data[own].values, scene.data[its].values) for own, its in pairs]
        if all(np.array_equal(np.sort(mine), np.sort(theirs)) for _, mine, theirs in labels):
            backwards = [dim for dim, mine, theirs in labels if mine[0] != theirs[0]]
            return replace(self, data=turned(self.data, backwards), grid=scene.grid)
        if all(mine.min() <= theirs.max() and theirs.min() <= mine.max() for _, mine, theirs in labels):
            return replace(self, grid=replace(self.grid, crs=scene.grid.crs))
        return self

    def _bare_dims(self, scene: "Layout") -> list[Hashable]:
        """Without labels, pixels are in the order in which the scene came."""
        bare = {scene.y: self.y, scene.x: self.x}
        return [bare[dim] for dim in scene.flipped if bare[dim] not in self.data.coords]

    @cached_property
    def arrays(self) -> list[xr.DataArray]:
        """The variables that hold bands. In a cube, one without dates is left alone."""
        found = [a for a in _rasters(self.data, self.y, self.x) if self.time is None or self.time in a.dims]
        if sum(self.depth(array) > 1 for array in found) > 1:
            raise InputError(f"several variables of {self.name} have a {self.band} dimension; fill one at a time")
        return found

    def depth(self, array: xr.DataArray) -> int:
        return array.sizes.get(self.band, 1)

    @property
    def dims(self) -> list[Hashable]:
        """Time, band, y and x, with stand-ins for those that it lacks."""
        return [self.time or "_time", self.band or "_band", self.y, self.x]

    def ordered(self, array: xr.DataArray) -> xr.Variable:
        return array.variable.squeeze([dim for dim in array.dims if dim not in self.dims]).set_dims(self.dims)

    @cached_property
    def times(self) -> np.ndarray | None:
        """Each date's time, if that is known."""
        labels = self.data.coords.get(self.time or "time")
        return np.atleast_1d(labels.values) if labels is not None and labels.dtype.kind == "M" else None

    def stacks(self, nodata: float | None = None) -> list[Stack]:
        """One for each date. `nodata` stands in where a variable declares none."""
        bands = [band for array in self.arrays for band in self._bands(array)]
        empty = [_nodata(array, nodata) for array in self.arrays for _ in range(self.depth(array))]
        cubes = [dates_of(self.ordered(array).data) for array in self.arrays]
        return [
            Stack(name, [cube[date] for cube in cubes], bands, empty, self.grid)
            for date, name in enumerate(self._date_names())
        ]

    def _date_names(self) -> list[str]:
        if self.time is None:
            return [self.name]
        count = self.data.sizes[self.time]
        days = [f"date {n}" for n in range(count)] if self.times is None else np.datetime_as_string(self.times, "D")
        names = [str(day) if self.name == "scene" else f"{self.name} {day}" for day in days]
        repeats = Counter(names)
        return [name if repeats[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]

    def _bands(self, array: xr.DataArray) -> list[Band]:
        """A scale in the attributes is still to be applied. One in the encoding has been, or is no radiometry."""
        numbers = self._band_numbers(array)
        scales = per_band(array.attrs.get("scales", array.attrs.get("scale_factor")), numbers, None)
        offsets = per_band(array.attrs.get("offsets", array.attrs.get("add_offset")), numbers, None)
        return [
            Band(name, scale=None if scale is None else float(scale), offset=None if offset is None else float(offset))
            for name, scale, offset in zip(self._band_names(array, numbers), scales, offsets, strict=True)
        ]

    def _band_numbers(self, array: xr.DataArray) -> list[int]:
        """rioxarray's band labels: each band's place in its file, from 1."""
        labels = array.coords.get(self.band or "band")
        numbered = labels is not None and labels.dtype.kind in "iu" and labels.min() > 0
        return np.atleast_1d(labels).tolist() if numbered else list(range(1, self.depth(array) + 1))  # type: ignore[arg-type]

    def _band_names(self, array: xr.DataArray, numbers: list[int]) -> list[str]:
        if array.dtype == bool and self.depth(array) == 1:  # a comparison keeps the name of what was compared
            return [str(array.name) if SAYS_CLEAR.search(naming.words_of(str(array.name))) else ""]
        labels = array.coords.get(self.band or "band")
        if labels is not None and labels.dtype.kind in "OUST":
            return [str(label) for label in np.atleast_1d(labels.values).astype(str)]
        described = [str(name or "") for name in per_band(array.attrs.get("long_name", ""), numbers, "")]
        if len(numbers) > 1:
            return described
        own = "" if array.name is None else str(array.name)
        return [own if naming.is_known(own) or not naming.is_known(described[0]) else described[0]]


def per_band(attribute: Any, numbers: Sequence[int], default: Any) -> list[Any]:
    """An attribute's value for each band. A tuple from rioxarray still lists all the file's bands after a selection."""
    if not isinstance(attribute, list | tuple | np.ndarray):
        return [attribute] * len(numbers)
    if max(numbers) <= len(attribute):
        return [attribute[number - 1] for number in numbers]
    return list(attribute) if len(attribute) == len(numbers) else [default] * len(numbers)


def turned(data: Labelled, dims: Sequence[Hashable]) -> Labelled:
    return data.isel(dict.fromkeys(dims, slice(None, None, -1))) if dims else data


def _nodata(array: xr.DataArray, default: float | None) -> float | None:
    declared = (array.attrs[key] for key in _NODATA_KEYS if array.attrs.get(key) is not None)
    return None if array.dtype == bool else next(map(float, declared), default)


def _rasters(data: Labelled, y: Hashable, x: Hashable) -> list[xr.DataArray]:
    if isinstance(data, xr.DataArray):
        return [data]
    return [array for array in data.data_vars.values() if {y, x} <= set(array.dims) and array.dtype.kind in "biuf"]


def _spatial_dims(data: Labelled, name: str) -> tuple[Hashable, Hashable]:
    def find(names: Sequence[str], axis: str) -> list[Hashable]:
        return [dim for dim in data.dims if str(dim).lower() in names or data[dim].attrs.get("axis") == axis]

    rows, columns = find(_ROWS, "Y"), find(_COLUMNS, "X")
    if isinstance(data, xr.DataArray) and data.ndim >= 2 and not (rows or columns):
        return data.dims[-2], data.dims[-1]
    if not (rows and columns and _rasters(data, rows[0], columns[0])):
        raise InputError(f"{name} has no bands on dimensions named y and x (or lat and lon); it has {tuple(data.dims)}")
    return rows[0], columns[0]
