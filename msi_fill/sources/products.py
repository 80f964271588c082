"""Sources with a file for each band: SAFE and Landsat products, plain folders, and archives of any of them."""

import math
import os
import re
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

import numpy as np
from affine import Affine

from msi_fill.core import bands as naming
from msi_fill.core.scene import Scene
from msi_fill.errors import InputError
from msi_fill.sources.align import coarsened, resample
from msi_fill.sources.infer import L1C
from msi_fill.sources.layers import Stacked, ZeroIsNodata
from msi_fill.sources.raster import BandMetadata, Metadata, open_raster

_SAFE_TAGS = ("PRODUCT_URI", "PRODUCT_TYPE", "PRODUCT_START_TIME", "PROCESSING_BASELINE", "SPACECRAFT_NAME")
_LANDSAT_TAGS = ("LANDSAT_PRODUCT_ID", "SPACECRAFT_ID", "DATE_ACQUIRED", "SUN_ELEVATION", "SUN_AZIMUTH")
LANDSAT_REFLECTANCE = 2.75e-5, -0.2  # Collection 2 Level 2
_LANDSAT_TEMPERATURE = 0.00341802, 149.0


@dataclass(frozen=True)
class Manifest:
    scalings: dict[str, tuple[float, float]] = field(default_factory=dict)  # scale and offset, by band name
    tags: dict[str, str] = field(default_factory=dict)


def is_manifest(name: str) -> bool:
    return bool(re.fullmatch(r"MTD_MSIL(1C|2A)\.xml|.*_MTL\.txt", name))


def read(name: str, content: bytes) -> Manifest:
    try:
        return _safe(ElementTree.fromstring(content)) if name.endswith(".xml") else _landsat(content.decode())
    except (ElementTree.ParseError, ValueError, LookupError, ZeroDivisionError) as error:
        raise InputError(f"{name} can't be read: it is truncated or corrupt ({error})") from None


def implied_by(file_name: str) -> Manifest | None:
    """What the name of a band's file says, where the manifest was left behind."""
    found = re.match(r"L[CET]0\d_L2S[PR]_\d{6}_\d{8}_\d{8}_02_\w\w", file_name)
    return _landsat_level_2({"LANDSAT_PRODUCT_ID": found[0]}) if found else None


def apply(manifest: Manifest | None, scene: Scene) -> Scene:
    """The product with its scale, offset, nodata and tags, as both the scene and its output need them."""
    if manifest is None:
        return scene
    scalings = [manifest.scalings.get(band.name, band.scaling) for band in scene.bands]

    def scaled(bands: tuple) -> tuple:
        return tuple(replace(b, scale=scale, offset=offset) for b, (scale, offset) in zip(bands, scalings, strict=True))

    tags = scene.metadata.tags | {None: scene.metadata.tags.get(None, {}) | manifest.tags}
    metadata = replace(scene.metadata, bands=scaled(scene.metadata.bands), tags=tags)
    pixels = ZeroIsNodata(scene.pixels, tuple(scene.spectral))
    striped = manifest.tags.get("LANDSAT_PRODUCT_ID", "").startswith("LE07")  # its nodata is mostly gaps to fill
    scene = replace(scene, bands=scaled(scene.bands), metadata=metadata, pixels=pixels)
    return replace(scene, nodata=0, nodata_is_outside=not striped)


def _safe(root: ElementTree.Element) -> Manifest:
    def number(*tags: str) -> float:
        return float(next(filter(None, (root.findtext(f".//{tag}") for tag in tags)), 10000))

    unit = number("BOA_QUANTIFICATION_VALUE", "QUANTIFICATION_VALUE")
    listed = [*root.iter("BOA_ADD_OFFSET"), *root.iter("RADIO_ADD_OFFSET")]
    offsets = {L1C[int(element.attrib["band_id"])]: float(element.text or 0) for element in listed}
    scalings = {band: (1 / unit, offsets.get(band, 0) / unit) for band in L1C}
    scalings |= {layer: (1 / number(f"{layer}_QUANTIFICATION_VALUE"), 0.0) for layer in ("AOT", "WVP")}
    return Manifest(scalings, {tag: text for tag in _SAFE_TAGS if (text := root.findtext(f".//{tag}"))})


def _landsat(text: str) -> Manifest:
    # A Level-2 file repeats its keys further down, with the values of the Level-1 product that it came from.
    fields = dict(reversed(re.findall(r'^\s*(\w+) = "?([^"\r\n]*)', text, re.MULTILINE)))
    tags = {key: fields[key] for key in _LANDSAT_TAGS if key in fields}
    if "_L2S" in fields["LANDSAT_PRODUCT_ID"]:
        return _landsat_level_2(tags)
    sun = math.sin(math.radians(float(fields["SUN_ELEVATION"])))
    numbers = [key.rpartition("_")[2] for key in fields if key.startswith("REFLECTANCE_MULT_BAND_")]
    scalings = {
        f"B{n}": (float(fields[f"REFLECTANCE_MULT_BAND_{n}"]) / sun, float(fields[f"REFLECTANCE_ADD_BAND_{n}"]) / sun)
        for n in numbers
    }
    return Manifest(scalings, tags)


def _landsat_level_2(tags: dict[str, str]) -> Manifest:
    scalings = {f"SR_B{number}": LANDSAT_REFLECTANCE for number in range(1, 8)}
    return Manifest(scalings | {"ST_B6": _LANDSAT_TEMPERATURE, "ST_B10": _LANDSAT_TEMPERATURE}, tags)


_RASTERS = (".tif", ".tiff", ".jp2", ".img", ".vrt")
_ARCHIVE_ERRORS = (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error)


@dataclass(frozen=True)
class Product:
    """A folder or an archive, and the files in it."""

    path: Path
    prefix: str = ""  # of the Landsat product that is meant, in a folder that holds several

    @property
    def _is_zip(self) -> bool:
        return self.path.suffix.lower() == ".zip"

    def members(self) -> list[str]:
        if self.path.is_dir():
            depths = ("*", "R[126]0m/*", "IMG_DATA/**/*", "GRANULE/*/IMG_DATA/**/*", "*.SAFE/*.xml")
            found = [
                file for pattern in (*depths, "*.SAFE/GRANULE/*/IMG_DATA/**/*") for file in self.path.glob(pattern)
            ]
            names = [file.relative_to(self.path).as_posix() for file in found]
        elif self._is_zip:
            with zipfile.ZipFile(self.path) as archive:
                names = archive.namelist()
        else:
            with tarfile.open(self.path) as tar:
                names = tar.getnames()
        hidden = re.compile(r"(^|/)(\.[^/]|__MACOSX/|QI_DATA/)")
        return sorted(n for n in names if not hidden.search(n) and PurePosixPath(n).name.startswith(self.prefix))

    def read(self, member: str) -> bytes:
        if self.path.is_dir():
            return (self.path / member).read_bytes()
        if self._is_zip:
            return zipfile.Path(self.path, member).read_bytes()
        with tarfile.open(self.path) as tar:
            file = tar.extractfile(member)
            return file.read() if file else b""

    def gdal_path(self, member: str) -> str:
        system = "" if self.path.is_dir() else "/vsizip/" if self._is_zip else "/vsitar/"
        return f"{system}{self.path}/{PurePosixPath(member)}"


def product_at(location: str) -> Product | None:
    """The product that a local path names, itself or by its manifest."""
    path = Path(location)
    if not os.path.exists(location) or path.suffix == ".zarr":
        return None
    if path.is_dir() or path.name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz")):
        return Product(path)
    if is_manifest(path.name) or path.name == "manifest.safe":
        return Product(path.parent, path.name.removesuffix("MTL.txt") if path.name.endswith("MTL.txt") else "")
    return None


def open_product(product: Product, resolution: float | None) -> Scene:
    name = product.prefix.rstrip("_") or product.path.name
    try:
        members = product.members()
        listed = [member for member in members if is_manifest(PurePosixPath(member).name)]
        manifest = read(listed[0], product.read(listed[0])) if listed else None
    except _ARCHIVE_ERRORS as error:
        raise InputError(f"{name} can't be read: it is truncated or corrupt ({str(error).splitlines()[0]})") from None
    rasters = [member for member in members if member.lower().endswith(_RASTERS)]
    files = _band_files(rasters, name)
    if len(rasters) == 1:
        return open_raster(product.gdal_path(rasters[0]), name)
    if not any(band.spectral for band in naming.identify(list(files))):
        raise InputError(
            f"{name} holds no file for each band, with names that end like B04.tif, B8A_20m.jp2 or red.tif"
        )
    layers = [
        _renamed(_best([open_raster(product.gdal_path(m), f"{name}/{Path(m).name}") for m in group], resolution), band)
        for band, group in files.items()
    ]
    first = PurePosixPath(next(iter(files.values()))[0]).name
    scene = stack(layers, name, resolution, hint=first)
    if listed and product.path.is_dir():
        scene = replace(scene, files=(*scene.files, product.path / listed[0]))
    return apply(manifest or implied_by(first), scene)


def open_variables(paths: Sequence[str], name: str, resolution: float | None) -> Scene:
    """A container, such as netCDF, whose variables are the bands."""
    layers = [_renamed(open_raster(path, name), re.split("[:/]", path)[-1]) for path in paths]
    if any(len(layer.bands) > 1 for layer in layers):
        raise InputError(f"{name} holds several dates or stacks; open it with xarray and call .msi.fill()")
    return stack(layers, name, resolution, hint="", keep_order=True)


def _band_files(rasters: Sequence[str], name: str) -> dict[str, list[str]]:
    """The files of each band: one, or one for each resolution."""
    files = defaultdict(list)
    for member in rasters:
        band = naming.name_in(PurePosixPath(member).stem)
        if band and not re.fullmatch("tci|pvi|visual", band, re.IGNORECASE):  # pictures made from the other bands
            files[band].append(member)
    for band, group in files.items():
        if len({re.sub(r"R?\d+m\b", "", member) for member in group}) > 1:
            raise InputError(f"{name} holds {band} of several scenes, in {_places(group)}; name the folder of one")
    return files


def _places(members: Sequence[str]) -> str:
    return " and ".join(PurePosixPath(member).parts[0] for member in (members[0], members[-1]))


def _best(versions: Sequence[Scene], resolution: float | None) -> Scene:
    """The coarsest version of a band that is fine enough."""
    ordered = sorted(versions, key=lambda version: (version.grid.pixel_size, version.name))
    finest = ordered[0].grid.pixel_size
    fine = [version for version in ordered if finest < version.grid.pixel_size <= (resolution or 0)]
    return fine[-1] if fine else ordered[0]


def _renamed(layer: Scene, name: str) -> Scene:
    return replace(layer, bands=tuple(replace(band, name=name) for band in layer.bands))


def stack(
    layers: Sequence[Scene], name: str, resolution: float | None, hint: str = "", keep_order: bool = False
) -> Scene:
    """The layers as one scene, on the finest of their grids or at `resolution`."""
    if several := [layer.name for layer in layers if len(layer.bands) > 1]:
        raise InputError(f"{several[0]} has several bands, so {name} is no folder of bands; name the file itself")
    names = [layer.bands[0].name for layer in layers]
    sensor = naming.sensor_of(names, hint)
    layers = [
        replace(layer, bands=(replace(band, scale=layer.bands[0].scale, offset=layer.bands[0].offset),))
        for layer, band in zip(layers, naming.identify(names, sensor), strict=True)
    ]
    if not keep_order:
        layers = sorted(layers, key=lambda layer: naming.sort_key(layer.bands[0]))
    spectral = [layer for layer in layers if layer.spectral] or layers
    # Landsat's panchromatic band has no role, and shouldn't set the grid.
    finest = max([s for s in spectral if s.bands[0].role] or spectral, key=lambda s: s.grid.width * s.grid.height)
    dtype = np.result_type(*(layer.dtype for layer in spectral))
    layers = [layer for layer in layers if _fits(layer, dtype)]
    grid = coarsened(finest.grid, resolution)
    aligned = [resample(_placed(layer, finest), grid) for layer in layers]
    bands = tuple(layer.bands[0] for layer in layers)
    described = [replace(layer.metadata.bands[0], description=layer.bands[0].name, palette=None) for layer in layers]
    metadata = Metadata(
        tuple(replace(band, colour=BandMetadata.colour) for band in described),
        finest.metadata.tags,
        any(layer.metadata.has_stored_mask for layer in layers),
    )
    pixels = Stacked(tuple((layer.pixels, 0) for layer in aligned), dtype)
    files = tuple(file for layer in layers for file in layer.files)
    scene = Scene(name, grid, bands, dtype, finest.nodata, pixels, metadata=metadata, files=files)
    return replace(scene, cache_bytes=sum(layer.cache_bytes for layer in layers))


def _fits(layer: Scene, dtype: np.dtype) -> bool:
    """Whether the output's one type can hold this layer. Classes and flags are small enough for any."""
    band = layer.bands[0]
    small = band.role == "scl" or (band.name.upper() in ("AOT", "WVP") and dtype.itemsize > 1)
    return small or np.can_cast(layer.dtype, dtype)


def _placed(layer: Scene, finest: Scene) -> Scene:
    """Without a CRS, a band is taken to cover the same ground as the finest."""
    if layer.grid.is_on_earth and finest.grid.is_on_earth:
        return layer
    stretch = Affine.scale(finest.grid.width / layer.grid.width, finest.grid.height / layer.grid.height)
    return replace(layer, grid=replace(layer.grid, transform=finest.grid.transform @ stretch, crs=finest.grid.crs))


def series_members(path: str) -> list[str]:
    """The dated scenes in a folder of them: files, products or folders of bands. Of anything else, none."""
    folder = Path(path)
    if not folder.is_dir() or folder.suffix.lower() in (".zarr", ".safe"):
        return []
    members = [
        p for p in sorted(folder.iterdir()) if p.is_dir() or p.name.lower().endswith((*_RASTERS, ".zip", ".tar"))
    ]
    members = [p for p in members if not naming.name_in(p.stem) and re.search(r"(19|20)\d\d-?[01]\d-?[0-3]\d", p.name)]
    return list(map(str, members)) if len(members) > 1 else []
