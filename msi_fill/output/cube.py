"""Writing a series as one NetCDF or Zarr cube, a window at a time, by the CF conventions."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyproj

from msi_fill.core.grid import Grid
from msi_fill.core.patch import Reason
from msi_fill.core.result import (
    COORDINATES,
    LAYER_TYPES,
    SUMMARY_COORDINATE,
    Filled,
    OutputBand,
    Summary,
    layer_attributes,
    spare_nodata,
)
from msi_fill.output.geotiff import WholeBlocks, checked
from msi_fill.output.provenance import to_json, without_folders

CHUNK = 512
DIMENSIONS = ("time", "y", "x")
GRID_MAPPING = "spatial_ref"
_COORDINATES = (GRID_MAPPING, *COORDINATES.values(), SUMMARY_COORDINATE)
_TIME_UNITS = {"days": "D", "seconds": "s", "microseconds": "us", "nanoseconds": "ns"}


def variable_names(bands: Sequence[str]) -> list[str]:
    """The bands' names, changed only where a format forbids one, or where it is taken."""
    names = [*DIMENSIONS, *_COORDINATES]
    for number, band in enumerate(bands, 1):
        name = re.sub(r"[^\w .+()-]|^\W", "_", band.strip())[:100].strip() or f"band_{number}"
        while name.lower() in map(str.lower, names):
            name = f"{name}_{number}"
        names.append(name)
    return names[len(names) - len(bands) :]


class _NetCdf:
    def __init__(self, path: Path, sizes: Mapping[str, int]) -> None:
        import netCDF4
        from xarray.backends import NetCDF4DataStore

        self._file = netCDF4.Dataset(path, "w")
        self.lock = NetCDF4DataStore(self._file).lock  # HDF5 isn't safe on threads, and xarray may be reading a cube
        for name, size in sizes.items():
            self._file.createDimension(name, size)

    def create(
        self, name: str, dims: Sequence[str], dtype: np.dtype, attributes: dict, chunks: Any, nodata: Any
    ) -> Any:
        packed = {"compression": "zlib", "complevel": 1, "chunksizes": chunks} if chunks else {}
        kind = str if dtype.kind == "U" else dtype
        # Otherwise the library would take 255 or 65535 for nodata, and keep 16 MB of chunks for each variable.
        variable = self._file.createVariable(name, kind, dims, fill_value=False if nodata is None else nodata, **packed)
        if chunks:
            variable.set_var_chunk_cache(size=1)
        variable.set_auto_maskandscale(False)
        flags = {"flag_values": np.array(attributes["flag_values"], dtype)} if "flag_values" in attributes else {}
        variable.setncatts(attributes | flags)
        return variable

    def finish(self, attributes: Mapping[str, str]) -> None:
        self._file.setncatts(attributes)
        self._file.close()

    def close(self) -> None:
        with self.lock, suppress(RuntimeError):  # it is closed, or the write that failed has been reported
            self._file.close()


class _Zarr:
    """Version 2, which xarray and GDAL have both read for years."""

    def __init__(self, path: Path, sizes: Mapping[str, int]) -> None:
        import zarr

        self._sizes, self._group = sizes, zarr.open_group(path, mode="w-", zarr_format=2)
        self.lock = nullcontext()  # each date has chunks of its own

    def create(
        self, name: str, dims: Sequence[str], dtype: np.dtype, attributes: dict, chunks: Any, nodata: Any
    ) -> Any:
        shape = tuple(self._sizes[dim] for dim in dims)
        return self._group.create_array(
            name,
            shape=shape,
            dtype=dtype,
            chunks=chunks or shape,
            fill_value=nodata,
            compressors={"id": "zstd", "level": 1},  # type: ignore[arg-type]
            attributes=json.loads(to_json(attributes)) | {"_ARRAY_DIMENSIONS": list(dims)},
            config={"write_empty_chunks": True},
        )

    def finish(self, attributes: Mapping[str, str]) -> None:
        import zarr

        self._group.update_attributes(dict(attributes))
        zarr.consolidate_metadata(self._group.store, zarr_format=2)

    def close(self) -> None:
        """Nothing is kept open."""


class Cube:
    """A variable for each band, with the quality as coordinates. Any failure to write is an OSError.

    All dates have one encoding. `packing` is the scale and offset to declare for each band.
    """

    def __init__(
        self,
        path: Path,
        is_zarr: bool,
        grid: Grid,
        times: Sequence[Any],
        bands: Sequence[OutputBand],
        dtype: np.dtype,
        nodata: float | None,
        packing: Sequence[tuple[float, float]],
    ) -> None:
        self._path, self._extent = path, grid.window
        self._chunks = (1, min(CHUNK, grid.height), min(CHUNK, grid.width))
        self._nodata = dtype.type(spare_nodata(dtype) if nodata is None else nodata)
        self._spectral = np.array([band.spectral for band in bands])[:, None, None]
        self._blocks: dict[int, list[WholeBlocks]] = {}
        with checked(path, CHUNK**2):
            sizes = dict(zip(DIMENSIONS, (len(times), *grid.window.shape), strict=True))
            self._store: _Zarr | _NetCdf = (_Zarr if is_zarr else _NetCdf)(path, sizes)
            self._write_times(times)
            self._located = self._write_grid(grid)
            self._variables = self._create_bands(bands, dtype, packing), self._create_quality(bands, packing)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._store.close()

    def add(self, date: int, filled: Filled) -> None:
        empty = ~filled.valid | (self._spectral & (filled.layer("reason") == Reason.OUTSIDE.value))
        stacks = np.where(empty, self._nodata, filled.values), filled.quality
        if date not in self._blocks:
            self._blocks[date] = [WholeBlocks(self._extent, CHUNK) for _ in stacks]
        with checked(self._path, filled.values.nbytes):
            for variables, stack, blocks in zip(self._variables, stacks, self._blocks[date], strict=True):
                for window, layers in blocks.add(filled.window, stack):
                    for variable, layer in zip(variables, layers, strict=True):
                        with self._store.lock:
                            variable[date, *window.within()] = layer.astype(variable.dtype, copy=False)

    def finish(self, summaries: Sequence[Summary], tags: Mapping[str, str]) -> None:
        texts = [to_json(replace(each, settings=without_folders(each.settings)).to_dict()) for each in summaries]
        with checked(self._path), self._store.lock:
            self._write(SUMMARY_COORDINATE, ["time"], np.array(texts), {"long_name": "what was done, as JSON"})
            # As the dataset's attribute: on a variable, GDAL would take these for its longitudes and latitudes.
            coordinates = [name for name in _COORDINATES if name != GRID_MAPPING or self._located]
            self._store.finish({"Conventions": "CF-1.9", "coordinates": " ".join(coordinates), **tags})

    def _write(self, name: str, dims: Sequence[str], values: np.ndarray, attributes: dict[str, Any]) -> None:
        self._store.create(name, dims, values.dtype, attributes, None, None)[...] = values

    def _write_times(self, times: Sequence[Any]) -> None:
        exact = np.array(times, "M8[ns]")
        unit = next(unit for unit, code in _TIME_UNITS.items() if (exact.astype(f"M8[{code}]") == exact).all())
        attributes = {"standard_name": "time", "axis": "T", "units": f"{unit} since 1970-01-01", "calendar": "standard"}
        self._write("time", ["time"], exact.astype(f"M8[{_TIME_UNITS[unit]}]").astype(np.int64), attributes)

    def _write_grid(self, grid: Grid) -> dict[str, str]:
        """Returns the attribute by which a variable points to the CRS."""
        crs, transform = grid.crs and pyproj.CRS(grid.crs.to_wkt()), grid.transform
        axes = {axis.get("axis"): axis for axis in crs.cs_to_cf()} if crs else {}
        if not (transform.b or transform.d):  # a rotated grid has its transform alone
            self._write("y", ["y"], transform.f + transform.e * (np.arange(grid.height) + 0.5), axes.get("Y", {}))
            self._write("x", ["x"], transform.c + transform.a * (np.arange(grid.width) + 0.5), axes.get("X", {}))
        if not crs and transform.is_identity:
            return {}
        attributes = crs.to_cf() | {"spatial_ref": crs.to_wkt()} if crs else {}
        attributes["GeoTransform"] = " ".join(map(str, transform.to_gdal()))
        self._write(GRID_MAPPING, [], np.array(0, np.int32), attributes)
        return {"grid_mapping": GRID_MAPPING}

    def _create_bands(self, bands: Sequence[OutputBand], dtype: np.dtype, packing: Sequence[tuple]) -> list[Any]:
        variables = []
        for name, band, (scale, offset) in zip(variable_names([b.name for b in bands]), bands, packing, strict=True):
            packed = {"scale_factor": float(scale), "add_offset": float(offset)} if (scale, offset) != (1, 0) else {}
            attributes = {"long_name": band.name} | packed | self._located
            variables.append(self._store.create(name, DIMENSIONS, dtype, attributes, self._chunks, self._nodata))
        return variables

    def _create_quality(self, bands: Sequence[OutputBand], packing: Sequence[tuple]) -> list[Any]:
        spectral = [band for band in bands if band.spectral]
        packing = [pair for pair, band in zip(packing, bands, strict=True) if band.spectral]
        variables = []
        for name, dtype in LAYER_TYPES.items():
            attributes = layer_attributes(name, [band.name for band in spectral], [band.role for band in spectral])
            if name == "error90" and any(tuple(pair) != (1, 0) for pair in packing):
                # So that it is in the bands' units, whether or not a reader applies their scale.
                attributes |= {"scale_factor": np.float32(packing[0][0]), "packing": to_json(packing)}
            nodata = dtype.type(np.nan) if dtype.kind == "f" else None
            create = self._store.create
            variables.append(
                create(COORDINATES[name], DIMENSIONS, dtype, attributes | self._located, self._chunks, nodata)
            )
        return variables
