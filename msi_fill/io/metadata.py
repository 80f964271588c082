"""Everything about a raster that rasterio's `profile` leaves out, carried from the scene to its output."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from affine import Affine
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader, DatasetWriter

Tags = dict[str | None, dict[str, str]]  # by namespace; None is the default one

_FILE_NAMESPACES = {"IMAGE_STRUCTURE", "SUBDATASETS", "DERIVED_SUBDATASETS", "JPEG2000", "RPC"}
_STALE_PREFIXES = ("STATISTICS_", "MSI_FILL_")


@dataclass(frozen=True)
class BandMetadata:
    description: str | None = None
    scale: float = 1.0
    offset: float = 0.0
    unit: str | None = None
    colour: ColorInterp = ColorInterp.undefined
    tags: Tags = field(default_factory=dict)
    palette: dict[int, tuple[int, ...]] | None = None


@dataclass(frozen=True)
class Metadata:
    bands: tuple[BandMetadata, ...]
    tags: Tags = field(default_factory=dict)
    has_stored_mask: bool = False
    # Control points and RPCs count in the pixels of the grid with this transform.
    transform: Affine = field(default_factory=Affine.identity)
    control_points: tuple[list[GroundControlPoint], Any] = field(default_factory=lambda: ([], None))
    rpcs: Any = None

    @classmethod
    def of(cls, dataset: DatasetReader) -> "Metadata":
        columns = dataset.descriptions, dataset.scales, dataset.offsets, dataset.units, dataset.colorinterp
        bands = tuple(
            BandMetadata(
                name, scale, offset, unit, colour, _read_tags(dataset, index), _palette(dataset, index, colour)
            )
            for index, (name, scale, offset, unit, colour) in enumerate(zip(*columns, strict=True), 1)
        )
        stored_mask = any(flags in ([MaskFlags.per_dataset], []) for flags in dataset.mask_flag_enums)
        return cls(bands, _read_tags(dataset, 0), stored_mask, dataset.transform, dataset.gcps, dataset.rpcs)

    def select(self, indexes: Sequence[int]) -> "Metadata":
        return replace(self, bands=tuple(self.bands[index] for index in indexes))

    def write(self, dataset: DatasetWriter) -> None:
        """Copy everything to a new dataset with the same bands. Call it before writing pixels."""
        dataset.colorinterp = [band.colour for band in self.bands]
        if any((band.scale, band.offset) != (1, 0) for band in self.bands):
            dataset.scales = [band.scale for band in self.bands]
            dataset.offsets = [band.offset for band in self.bands]
        _write_tags(dataset, 0, self.tags)
        for index, band in enumerate(self.bands, 1):
            _write_tags(dataset, index, band.tags)
            if band.description:
                dataset.set_band_description(index, band.description)
            if band.unit:
                dataset.set_band_unit(index, band.unit)
            if band.palette:
                dataset.write_colormap(index, band.palette)
        self._write_sensor_geometry(dataset)

    def _write_sensor_geometry(self, dataset: DatasetWriter) -> None:
        to_output = ~dataset.transform @ self.transform  # not the identity after --aoi or --resolution
        points, crs = self.control_points
        if points and not dataset.crs:
            moved = [(*reversed(to_output @ (p.col, p.row)), p.x, p.y, p.z, p.id, p.info) for p in points]
            dataset.gcps = [GroundControlPoint(*point) for point in moved], crs
        if self.rpcs:
            rpcs = self.rpcs.to_dict()
            column, row = to_output @ (rpcs["samp_off"] + 0.5, rpcs["line_off"] + 0.5)
            rpcs |= {"samp_off": column - 0.5, "samp_scale": rpcs["samp_scale"] * to_output.a}
            rpcs |= {"line_off": row - 0.5, "line_scale": rpcs["line_scale"] * to_output.e}
            dataset.rpcs = type(self.rpcs)(**rpcs)


def _palette(dataset: DatasetReader, index: int, colour: ColorInterp) -> dict[int, tuple[int, ...]] | None:
    return dataset.colormap(index) if colour == ColorInterp.palette else None


def _read_tags(dataset: DatasetReader, index: int) -> Tags:
    """The tags of band `index`, or of the dataset for 0. XML documents are no key-value pairs, and are left."""
    namespaces = [ns for ns in dataset.tag_namespaces(index) if ns not in _FILE_NAMESPACES and ":" not in ns]
    return {
        ns: {key: text for key, text in dataset.tags(index, ns=ns).items() if not key.startswith(_STALE_PREFIXES)}
        for ns in (None, *namespaces)
    }


def _write_tags(dataset: DatasetWriter, index: int, tags: Tags) -> None:
    for namespace, pairs in tags.items():
        # GDAL's keys ignore case, and these two would be taken for update_tags' own arguments.
        pairs = {key.upper() if key in ("ns", "bidx") else key: text for key, text in pairs.items()}
        dataset.update_tags(index, ns=namespace, **pairs)
