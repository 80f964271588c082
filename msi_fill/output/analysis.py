"""From a fill to an answer: reopening it with its quality, indices, and their means over fields."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rasterio.features
import rioxarray
import xarray as xr
from rasterio.crs import CRS
from rasterio.errors import RasterioError
from rasterio.warp import transform_geom

from msi_fill.core.bands import Band, select, split_names
from msi_fill.core.grid import LON_LAT, Grid, Window
from msi_fill.core.naming import CUBE_SUFFIXES, Location, redact
from msi_fill.core.patch import Source
from msi_fill.core.result import COORDINATES, LAYER_TYPES, SUMMARY_COORDINATE, Filled, Summary, layer_attributes
from msi_fill.errors import InputError, UsageError
from msi_fill.output.cube import variable_names
from msi_fill.output.provenance import PREFIX
from msi_fill.quality import indices
from msi_fill.sources.raster import open_dataset, open_raster
from msi_fill.sources.xarray import Labelled, Layout

ERROR90, SOURCE = COORDINATES["error90"], COORDINATES["source"]


def open_filled(path: Location) -> xr.Dataset:
    """Open an output of msi-fill lazily, with its quality, so that `.msi.index()` and the like work on it.

    There is a variable for each band. Nodata is NaN, and a declared scale is applied, to `error90` too.

    Args:
        path: A filled GeoTIFF with its quality file beside it, or a cube: NAME.nc or NAME.zarr.
    """
    path = os.path.expanduser(path).rstrip("/")
    suffix = Path(path).suffix.lower()
    try:
        if suffix in CUBE_SUFFIXES:
            data = xr.open_dataset(path, engine="zarr" if suffix == ".zarr" else "netcdf4", chunks={})
        else:
            data = rioxarray.open_rasterio(path, chunks=2048, mask_and_scale=True, band_as_variable=True)  # type: ignore[assignment]
            data.encoding["source"] = path
    except (OSError, ValueError, RasterioError) as error:
        raise InputError(redact(f"{path} can't be opened ({error})")) from None
    if ERROR90 not in (data := with_quality(data)).coords:
        raise InputError(redact(f"{path} is no output of msi-fill"))
    names = [band.name for band in _first_summary(data).bands]
    if suffix in CUBE_SUFFIXES:  # Zarr keeps no order
        return data[list(dict.fromkeys([*(name for name in variable_names(names) if name in data), *data]))]
    names = names or [band.attrs.get("long_name", name) for name, band in data.items()]  # format 1
    return data.rename(dict(zip(data, variable_names(names), strict=True)))


def with_quality(data: Any) -> Any:
    """`data` with its quality file attached, if it is a filled GeoTIFF as rioxarray opens it, or a part of one."""
    arrays = [data] if isinstance(data, xr.DataArray) else list(data.values())
    path = next((each.encoding["source"] for each in (data, *arrays) if "source" in each.encoding), None)
    if ERROR90 in data.coords or not path or f"{PREFIX}SCENE" not in data.attrs:
        return data
    quality_path = re.sub(r"(\.\w+)?(\?.*)?$", r".quality.tif\2", path, count=1)
    try:
        with open_dataset(path) as image:
            tags, packing = image.tags(), list(zip(image.scales, image.offsets, strict=True))
        layers: Any = rioxarray.open_rasterio(quality_path, chunks=2048 if arrays[0].chunks else None)
        layers = layers.sel({axis: data[axis] for axis in "yx" if axis in layers.indexes})
    except RasterioError:
        raise InputError(redact(f"{quality_path} can't be read; keep the quality file beside its image")) from None
    except KeyError:
        raise UsageError(
            "this object has left its file's grid; use msi_fill.open_filled(), and then resample"
        ) from None
    summary = _summary_of(tags)
    spectral = [place for place, band in enumerate(summary.bands) if band.spectral]
    names = [summary.bands[place].name for place in spectral]
    if not names and summary.self_check:  # format 1
        names = list(summary.self_check.band_rmse)
    coordinates = {SUMMARY_COORDINATE: xr.Variable((), np.array(json.dumps(summary.to_dict()), bytes))}
    for name, layer in zip(layers.attrs["long_name"], layers, strict=True):
        attributes = layer_attributes(name, names, [summary.bands[place].role for place in spectral])
        variable = layer.variable if LAYER_TYPES[name] == layer.dtype else layer.variable.astype(LAYER_TYPES[name])
        if name == "error90" and spectral and any("scale_factor" in array.encoding for array in arrays):
            variable = variable * np.float32(packing[spectral[0]][0])
            attributes["packing"] = json.dumps([packing[place] for place in spectral])
        coordinates[COORDINATES[name]] = xr.Variable(variable.dims, variable.data, attributes)
    return data.assign_coords(coordinates)


def replay(image: Path, quality: Path) -> tuple[Summary, tuple[int, int], Iterator[Filled]]:
    """A finished output's summary and shape, and its windows much as they were written."""
    scene, layers = (open_raster(str(path), path.name) for path in (image, quality))
    with open_dataset(image) as dataset:
        summary = _summary_of(dataset.tags())

    def read(window: Window) -> Filled:
        block, found = scene.read(window), layers.read(window).values
        return Filled(window, block.values, block.valid, found, Counter(), np.empty(0))

    return summary, scene.grid.window.shape, map(read, scene.grid.window.tiles(1024))


def _summary_of(tags: Mapping[str, str]) -> Summary:
    """As much of it as the tags hold."""
    texts = {name: tags.get(PREFIX + name.upper()) for name in ("scene", "method", "time")}
    listed = ("settings", "seed", "histories", "counts", "self_check", "bands", "notes", "warnings")
    found = {name: json.loads(text) for name in listed if (text := tags.get(PREFIX + name.upper()))}
    absent: dict = {"dropped": {}, "radiometry": {}, "shifts": {}, "tags": {}, "self_check": None, "warnings": []}
    return Summary.from_dict(absent | texts | found)


def index(data: Labelled, name: str = "ndvi", bands: str | Sequence[str] | None = None) -> xr.Dataset:
    """A normalised difference of reflectances, as `name`, and `error90`, which its error is within 9 times in 10."""
    data = with_quality(data)
    if ERROR90 not in data.coords or SUMMARY_COORDINATE not in data.coords:
        raise UsageError("this object carries no quality: use the result of .msi.fill() or msi_fill.open_filled()")
    attributes = data[ERROR90].attrs
    names, roles = (json.loads(attributes.get(key, "[]")) for key in ("bands", "roles"))
    if not roles:
        raise UsageError("this was filled by release 0.1.0, which didn't store what an index needs; fill it again")
    places = _choose([Band(*band) for band in zip(names, roles, strict=True)], name, bands)
    # xarray and rioxarray may have applied the file's declared scale, and then they took it from the attributes.
    packing = json.loads(attributes.get("packing", "[]")) if "scale_factor" not in attributes else []

    def on_date(first: Any, second: Any, error90: Any, text: Any) -> tuple[np.ndarray, np.ndarray]:
        pair = indices.Pair.of(_parsed(text), [names[place] for place in places])
        if packing:
            scales, offsets = np.array(packing)[places].T
            pair = pair._replace(
                scales=pair.scales / scales,
                offsets=pair.offsets - offsets * pair.scales / scales,
                ratios=pair.ratios / packing[0][0],
            )
        return indices.normalised_difference(first, second, error90, pair)

    def by_date(first: np.ndarray, second: np.ndarray, error90: np.ndarray, texts: np.ndarray) -> tuple[Any, Any]:
        arrays = np.broadcast_arrays(first, second, error90)
        texts = np.reshape(texts, (1,) * (arrays[0].ndim - np.ndim(texts)) + np.shape(texts))
        results = np.empty((2, *arrays[0].shape), np.float32)
        for place, text in np.ndenumerate(texts):
            date = tuple(at if size > 1 else slice(None) for at, size in zip(place, texts.shape, strict=True))
            results[:, *date] = on_date(arrays[0][date], arrays[1][date], arrays[2][date], text)
        return results[0], results[1]

    quality = data[ERROR90]
    first, second = (_band(data, names[place]).where(data[SOURCE].variable != Source.EMPTY) for place in places)
    inputs = first, second, quality.variable, data[SUMMARY_COORDINATE].variable
    value, error90 = xr.apply_ufunc(
        by_date,
        *inputs,
        output_core_dims=[[], []],
        dask="parallelized",
        output_dtypes=[np.float32] * 2,
        keep_attrs=False,
    )
    value.attrs = {"long_name": "({0} - {1}) / ({0} + {1})".format(*(names[place] for place in places))}
    error90.attrs = {"long_name": f"bound on the error of {name}, 9 times in 10"}
    kept = {key: each for key, each in quality.coords.items() if key not in (ERROR90, "band")}
    return xr.Dataset({name: value, "error90": error90}, kept)


def _parsed(text: Any) -> Summary:
    return Summary.from_dict(json.loads(text))


def _first_summary(data: Labelled) -> Summary:
    return _parsed(data[SUMMARY_COORDINATE].values.flat[0])


def _choose(available: Sequence[Band], name: str, bands: str | Sequence[str] | None) -> list[int]:
    if not isinstance(name, str) or name in ("error90", "filled", "empty"):
        raise UsageError(f"{name!r} can't name an index; for any two bands, write index('NAME', bands=['B08', 'B05'])")
    if bands is None and name.lower() not in indices.INDICES:
        raise UsageError(f"there is no index {name}; use {', '.join(indices.INDICES)}, or give two bands with bands=")
    wanted = indices.roles_of(name.lower(), [band.role for band in available]) if bands is None else split_names(bands)
    try:
        places = select(available, wanted)
    except UsageError:
        listed = ", ".join(band.name for band in available)
        raise UsageError(f"{name} needs {' and '.join(wanted)}, but the filled bands are {listed}") from None
    if len(places) != 2:
        raise UsageError(f"bands= takes two different bands, not {bands!r}")
    return places


def _band(data: Labelled, name: str) -> xr.Variable:
    """One of the filled bands, with NaN for nodata."""
    found = list(_labelled_bands(data))
    band = next((band for labels, band in found if {name, *variable_names([name])} & labels), None)
    if band is None:  # it was named by the fill, and goes by its place
        names = [each.name for each in _first_summary(data).bands]
        numbers = [int(label) for labels, _ in found for label in labels if label.isdecimal()]
        if len(found) != len(names) or numbers != sorted(numbers):
            raise UsageError(f"the index needs {name}, which can't be found among this object's bands")
        band = found[names.index(name)][1]
    variable = band.variable.astype(np.float32)
    for nodata in (band.attrs[key] for key in ("_FillValue", "nodata") if band.attrs.get(key) is not None):
        variable = variable.where(band.variable != nodata)
    return variable


def _labelled_bands(data: Labelled) -> Iterator[tuple[set[str], xr.DataArray]]:
    """Each band, with whatever it is called."""
    pixel_dims = set(data[ERROR90].dims)
    for array in [data] if isinstance(data, xr.DataArray) else data.values():
        if not pixel_dims <= set(array.dims):
            continue
        dim = next((dim for dim in array.dims if dim not in pixel_dims), None)
        for band in array.transpose(dim, ...) if dim else [array]:
            label: Any = band.coords[dim].item() if dim in band.coords else array.name
            described = array.attrs.get("long_name")
            if isinstance(described, list | tuple):  # rioxarray lists all the file's bands, and numbers them from 1
                described = described[label - 1] if label in range(1, len(described) + 1) else None
            yield {str(label), str(described)}, band


def field_means(
    data: Labelled, fields: Any, name: str = "ndvi", bands: str | Sequence[str] | None = None, *, key: str | None = None
) -> xr.Dataset:
    """An index's mean over each field, with `error90`, and the shares of the field that are `filled` and `empty`."""
    layout = Layout.of(index(data, name, bands), "the filled object")
    labels, shapes = _read_fields(fields, layout.grid, key)
    coverage, rows, columns = _coverage(shapes, layout.grid)
    pixels = layout.data.isel({layout.y: rows, layout.x: columns})

    def on_date(value: np.ndarray, bound: np.ndarray, source: np.ndarray, text: Any) -> np.ndarray:
        return indices.field_statistics(value, bound, source > 0, coverage, _parsed(text))

    statistics = xr.apply_ufunc(
        on_date,
        *(pixels[each].variable for each in (name, "error90", SOURCE, SUMMARY_COORDINATE)),
        input_core_dims=[[layout.y, layout.x]] * 3 + [[]],
        output_core_dims=[["statistic", "field"]],
        vectorize=True,
        dask="parallelized",
        output_dtypes=[float],
        dask_gufunc_kwargs={"output_sizes": {"statistic": 4, "field": len(labels)}, "allow_rechunk": True},
        keep_attrs=False,
    )
    columns_of = {each: statistics.isel(statistic=n) for n, each in enumerate((name, "error90", "filled", "empty"))}
    dates = {each: pixels[each].variable for each in (layout.time or "time",) if each in pixels.coords}
    return xr.Dataset(columns_of, dates | {"field": labels}).compute()


def _read_fields(fields: Any, grid: Grid, key: str | None) -> tuple[list[Any], list[Any]]:
    """Each field's label, and its geometry in the grid's CRS."""
    try:
        document = json.loads(Path(fields).read_bytes()) if isinstance(fields, str | os.PathLike) else fields
        document = getattr(document, "__geo_interface__", document)
        listed = document.get("features", [document]) if isinstance(document, Mapping) else document
        features = [getattr(each, "__geo_interface__", each) for each in listed]
        shapes = [feature.get("geometry", feature) for feature in features]
        if not shapes or any(shape["type"] not in ("Polygon", "MultiPolygon") for shape in shapes):
            raise ValueError("each must be a polygon")
        named = getattr(fields, "crs", None)
        if isinstance(document, Mapping) and document.get("crs"):
            named = document["crs"]["properties"]["name"]
        corners = np.abs([rasterio.features.bounds(shape) for shape in shapes])
        in_degrees = grid.is_on_earth and (corners <= (180, 90, 180, 90)).all()
        crs = CRS.from_user_input(named) if named else LON_LAT if in_degrees else grid.crs
        if crs != grid.crs and not grid.is_on_earth:
            raise ValueError("they have a CRS, and the filled object has none")
        shapes = shapes if crs == grid.crs else transform_geom(crs, grid.crs, shapes)
    except Exception as error:  # PROJ's failures have no public class
        raise InputError(f"the fields can't be read as GeoJSON polygons: {error}") from None
    if key is None:
        return [feature.get("id", number) for number, feature in enumerate(features)], shapes
    if any(key not in (feature.get("properties") or {}) for feature in features):
        raise UsageError(f"key={key!r} is not a property of every field")
    return [feature["properties"][key] for feature in features], shapes


def _coverage(shapes: Sequence[Any], grid: Grid) -> tuple[Any, slice, slice]:
    """A sparse (field, pixel) matrix of covered shares, over the rows and columns that any field touches."""
    from exactextract import exact_extract
    from exactextract.raster import NumPyRasterSource
    from scipy.sparse import csr_array

    def in_pixels(rings: Any) -> Any:
        """So that the grid may be rotated. Rows count downwards, and the library's y upwards."""
        if np.ndim(rings[0][0]):
            return list(map(in_pixels, rings))
        column, row = ~grid.transform @ tuple(np.array(rings, float).T[:2])
        return np.column_stack([column, grid.height - row]).tolist()

    features = [{"geometry": {"type": each["type"], "coordinates": in_pixels(each["coordinates"])}} for each in shapes]
    raster = NumPyRasterSource(np.broadcast_to(np.uint8(0), grid.window.shape), 0, 0, grid.width, grid.height)
    found = [each["properties"] for each in exact_extract(raster, features, ["cell_id", "coverage"])]
    cells, shares = (np.concatenate([each[column] for each in found]) for column in ("cell_id", "coverage"))
    if not len(cells):
        raise InputError("no field lies within the filled object; check that their CRS is right")
    rows, columns = np.divmod(cells.astype(int), grid.width)
    top, left, height, width = rows.min(), columns.min(), np.ptp(rows) + 1, np.ptp(columns) + 1
    starts = np.cumsum([0, *(len(each["cell_id"]) for each in found)])
    matrix = csr_array((shares, (rows - top) * width + columns - left, starts), (len(shapes), height * width))
    return matrix, slice(top, top + height), slice(left, left + width)
