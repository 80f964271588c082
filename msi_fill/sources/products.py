"""Sources with a file for each band: products, plain folders and archives; and folders of many scenes."""

import glob
import math
import os
import re
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

import numpy as np

from msi_fill.core import bands as naming
from msi_fill.core.scene import Scene
from msi_fill.errors import InputError
from msi_fill.sources import infer, masks, sensors
from msi_fill.sources.align import coarsened, placed, resample
from msi_fill.sources.layers import Stacked, WithNodata
from msi_fill.sources.raster import BandMetadata, Metadata, open_raster
from msi_fill.sources.sensors import L1C, LANDSAT_2, PRODUCTS, Scaling

_SAFE_TAGS = ("PRODUCT_URI", "PRODUCT_TYPE", "PRODUCT_START_TIME", "PROCESSING_BASELINE", "SPACECRAFT_NAME")
_LANDSAT_TAGS = (
    *("LANDSAT_PRODUCT_ID", "LANDSAT_SCENE_ID", "SPACECRAFT_ID", "DATE_ACQUIRED", "SCENE_CENTER_TIME"),
    *("SUN_ELEVATION", "SUN_AZIMUTH"),
)
_LANDSAT_TEMPERATURE = 0.00341802, 149.0
_LANDSAT_LEVEL_2 = {f"SR_B{number}": LANDSAT_2 for number in range(1, 8)}
_LANDSAT_LEVEL_2 |= {"ST_B6": _LANDSAT_TEMPERATURE, "ST_B10": _LANDSAT_TEMPERATURE}


@dataclass(frozen=True)
class Manifest:
    """What a product's metadata declares."""

    scalings: Mapping[str, Scaling] = field(default_factory=dict)  # by band name
    tags: Mapping[str, str] = field(default_factory=dict)
    nodata: float | None = 0


def _safe(content: bytes) -> Manifest:
    root = ElementTree.fromstring(content)

    def number(*tags: str) -> float:
        return float(next(filter(None, (root.findtext(f".//{tag}") for tag in tags)), 10000))

    unit = number("BOA_QUANTIFICATION_VALUE", "QUANTIFICATION_VALUE")
    listed = [*root.iter("BOA_ADD_OFFSET"), *root.iter("RADIO_ADD_OFFSET")]
    offsets = {L1C[int(element.attrib["band_id"])]: float(element.text or 0) for element in listed}
    scalings = {band: (1 / unit, offsets.get(band, 0) / unit) for band in L1C}
    scalings |= {layer: (1 / number(f"{layer}_QUANTIFICATION_VALUE"), 0.0) for layer in ("AOT", "WVP")}
    return Manifest(scalings, {tag: text for tag in _SAFE_TAGS if (text := root.findtext(f".//{tag}"))})


def _landsat(content: bytes) -> Manifest:
    # A Level-2 file repeats its keys further down, with the values of the Level-1 product that it came from.
    pairs = re.findall(r'^\s*(\w+)\s*=\s*"?([^"\r\n]*)', content.decode("utf-8-sig"), re.MULTILINE)
    fields = {key: text.strip() for key, text in reversed(pairs)}
    renamed = {"ACQUISITION_DATE": "DATE_ACQUIRED", "SCENE_CENTER_SCAN_TIME": "SCENE_CENTER_TIME"}  # in 2012
    fields |= {new: fields[old] for old, new in renamed.items() if old in fields}
    tags = {key: fields[key] for key in _LANDSAT_TAGS if key in fields}
    if "_L2S" in fields.get("LANDSAT_PRODUCT_ID", ""):
        return Manifest(_LANDSAT_LEVEL_2, tags)
    sun = math.sin(math.radians(float(fields["SUN_ELEVATION"])))

    def pairs_of(kind: str) -> dict[int, Scaling]:
        numbers = [n for n in range(1, 12) if f"{kind}_MULT_BAND_{n}" in fields]
        return {n: (float(fields[f"{kind}_MULT_BAND_{n}"]), float(fields[f"{kind}_ADD_BAND_{n}"])) for n in numbers}

    scalings = {n: (gain / sun, shift / sun) for n, (gain, shift) in pairs_of("REFLECTANCE").items()}
    if not scalings:  # before the collections, Landsat 4 to 7 gave radiance only
        radiances = pairs_of("RADIANCE") or _radiance_ranges(fields)
        product = "Landsat 7 Level 1" if fields["SPACECRAFT_ID"].endswith("7") else "Landsat 4-5 Level 1"
        date = infer.time_in(fields.get("DATE_ACQUIRED", ""))
        scalings = sensors.thematic_mapper_scalings(product, date, sun, radiances) if radiances else {}
    return Manifest({f"B{number}": scaling for number, scaling in scalings.items()}, tags)


def _radiance_ranges(fields: Mapping[str, str]) -> dict[int, Scaling]:
    found = {}
    for n in range(1, 8):
        for keys in (
            "LMIN LMAX QCALMIN QCALMAX",
            "RADIANCE_MINIMUM RADIANCE_MAXIMUM QUANTIZE_CAL_MIN QUANTIZE_CAL_MAX",
        ):
            with suppress(KeyError):
                least, most, low, high = (
                    float(fields.get(f"{k}_BAND{n}") or fields[f"{k}_BAND_{n}"]) for k in keys.split()
                )
                found[n] = (most - least) / (high - low), least - low * (most - least) / (high - low)
    return found


def _theia(content: bytes) -> Manifest:
    root = ElementTree.fromstring(content)
    unit = float(root.findtext(".//REFLECTANCE_QUANTIFICATION_VALUE") or 10000)
    tags = {tag: text for tag in ("ACQUISITION_DATE", "PLATFORM") if (text := root.findtext(f".//{tag}"))}
    nodata = float(root.findtext(".//SPECIAL_VALUE[@name='nodata']") or -10000)
    return Manifest({name.replace("B0", "B"): (1 / unit, 0.0) for name in L1C}, tags, nodata)


def _snap(content: bytes) -> Manifest:
    """The header of a BEAM-DIMAP product. Where it gives no offset, the offset may still be in the pixels."""
    root, tags = ElementTree.fromstring(content), {}
    if start := root.findtext(".//PRODUCT_SCENE_RASTER_START_TIME"):
        tags["PRODUCT_START_TIME"] = datetime.strptime(start.partition(".")[0], "%d-%b-%Y %H:%M:%S").isoformat()
    scalings = {
        band.findtext("BAND_NAME") or "": (float(band.findtext("SCALING_FACTOR") or 1), offset)
        for band in root.iter("Spectral_Band_Info")
        if (offset := float(band.findtext("SCALING_OFFSET") or 0))
    }
    return Manifest(scalings, tags, None)


_MANIFESTS: dict[str, Callable[[bytes], Manifest]] = {
    r"MTD_MSIL(1C|2A)\.xml": _safe,
    r".*_MTL\.(txt|TXT)": _landsat,
    r".*_MTD_ALL\.xml": _theia,
    r".*\.dim": _snap,
}


def _reader(member: str) -> Callable[[bytes], Manifest] | None:
    return next((read for name, read in _MANIFESTS.items() if re.fullmatch(name, PurePosixPath(member).name)), None)


def _implied(product: str | None, scene: Scene) -> Manifest | None:
    """What the identifier in a band's file name says, where the manifest was left behind."""
    nodata = PRODUCTS[product].nodata if product else None
    if nodata is None or scene.dtype.kind == "f" or any(band.name.startswith(("sr_", "toa_")) for band in scene.bands):
        return None
    identifier = re.match(r"L[COET]0\d_L\d\w\w_\d{6}_\d{8}_\d{8}_\d\d_\w\w", scene.band_file)
    return Manifest(_LANDSAT_LEVEL_2, {"LANDSAT_PRODUCT_ID": identifier[0]} if identifier else {}, nodata)


def _apply(manifest: Manifest, scene: Scene) -> Scene:
    """The product with its scale, offset, nodata and tags, as both the scene and its output need them."""

    def scaled(described: Sequence) -> tuple:
        scalings = [manifest.scalings.get(band.name) for band in scene.bands]
        return tuple(replace(b, scale=s[0], offset=s[1]) if s else b for b, s in zip(described, scalings, strict=True))

    tags = scene.metadata.tags | {None: {**scene.metadata.tags.get(None, {}), **manifest.tags}}
    metadata = replace(scene.metadata, bands=scaled(scene.metadata.bands), tags=tags)
    has_scalings = any(band.name in manifest.scalings for band in scene.bands)
    scene = replace(scene, bands=scaled(scene.bands), metadata=metadata, has_manifest=has_scalings)
    if manifest.nodata is None or (scene.dtype.kind == "u" and manifest.nodata < 0):
        return scene
    pixels = WithNodata(scene.pixels, tuple(manifest.nodata if band.spectral else None for band in scene.bands))
    names = " ".join([scene.band_file, *manifest.tags.values()])
    is_striped = re.search(r"(?i)\b(LE0?7|L7\d|LANDSAT_?7)", names)  # its nodata is mostly gaps to fill
    is_outside = manifest.nodata == 0 and not is_striped
    return replace(scene, pixels=pixels, nodata=manifest.nodata, nodata_is_outside=is_outside)


_RASTERS = (".tif", ".tiff", ".jp2", ".img", ".vrt")
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")
_ARCHIVE_ERRORS = (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error)


@dataclass(frozen=True)
class Product:
    """A folder or an archive, and the files in it."""

    path: Path
    prefix: str = ""  # of the product that is meant, in a folder that holds several

    @property
    def _is_zip(self) -> bool:
        return self.path.suffix.lower() == ".zip"

    def members(self) -> list[str]:
        if self.path.is_dir():
            granule = ("GRANULE/*/IMG_DATA/**/*", "GRANULE/*/QI_DATA/MSK_CLASSI*")
            depths = ("*", "R[126]0m/*", "IMG_DATA/**/*", "MASKS/*", "*.data/*", "*.SAFE/*.xml", *granule)
            found = [file for depth in (*depths, *(f"*.SAFE/{g}" for g in granule)) for file in self.path.glob(depth)]
            names = [file.relative_to(self.path).as_posix() for file in found]
        elif self._is_zip:
            with zipfile.ZipFile(self.path) as archive:
                names = archive.namelist()
        else:
            with tarfile.open(self.path) as tar:
                names = tar.getnames()
        hidden = re.compile(r"(^|/)(\.[^/]|__MACOSX/|QI_DATA/(?!MSK_CLASSI)|tie_point_grids/)")
        ours = (
            name for name in names if PurePosixPath(name).parts and PurePosixPath(name).parts[0].startswith(self.prefix)
        )
        return sorted(name for name in ours if not hidden.search(name))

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
    """The product that a local path names: itself, by its manifest, or by how the names of its files begin."""
    path = Path(location)
    if not os.path.exists(location):
        return Product(path.parent, path.name) if path.name in _scenes_in_band_files(path.parent) else None
    if path.suffix == ".data" and path.with_suffix(".dim").is_file():
        return Product(path.parent, f"{path.stem}.d")
    if path.is_dir() or path.name.lower().endswith(_ARCHIVES):
        return Product(path)
    if path.suffix == ".dim":
        return Product(path.parent, f"{path.stem}.d")
    if _reader(path.name) or path.name == "manifest.safe":
        return Product(path.parent, path.name[:-7] if path.name.upper().endswith("MTL.TXT") else "")
    return None


def open_product(product: Product, resolution: float | None) -> Scene:
    name = product.prefix.rstrip("_").removesuffix(".d") or product.path.name
    try:
        members = product.members()
        listed, read = next(((member, read) for member in members if (read := _reader(member))), ("", None))
        content = product.read(listed) if read else b""
    except _ARCHIVE_ERRORS as error:
        raise InputError(f"{name} can't be read: it is truncated or corrupt ({str(error).splitlines()[0]})") from None
    try:
        manifest = read(content) if read else None
    except (ElementTree.ParseError, ValueError, LookupError, ZeroDivisionError) as error:
        raise InputError(f"{listed} can't be read: it is truncated or corrupt ({error})") from None

    def opened(member: str) -> Scene:
        return open_raster(product.gdal_path(member), f"{name}/{PurePosixPath(member).name}")

    rasters = [member for member in members if member.lower().endswith(_RASTERS)]
    apart = [member for member in rasters if re.search(r"(?i)(MSK_CLASSI_B00|_CLM_R\d|_CLM_XS|udm2\w*)\.\w+$", member)]
    files = _band_files([member for member in rasters if member not in apart], name)
    images = [member for member in rasters if not (member in apart or naming.is_ancillary(PurePosixPath(member).stem))]
    if len(rasters) == 1 or (len(images) == 1 and not naming.name_in(PurePosixPath(images[0]).stem)):
        [image] = images or rasters
        apart = [member for member in rasters if member != image and masks.named_coding(PurePosixPath(member).stem)]
        scene = replace(open_raster(product.gdal_path(image), name), band_file=PurePosixPath(image).name)
    elif any(band.spectral for band in naming.identify(list(files))):
        layers = [_renamed(_best(list(map(opened, group)), resolution), band) for band, group in files.items()]
        first = next(group[0] for band, group in files.items() if not naming.is_ancillary(band))
        scene = stack(layers, name, resolution, hint=PurePosixPath(first).name)
        if listed and product.path.is_dir():
            scene = replace(scene, files=(*scene.files, product.path / listed))
        if manifest := manifest or _implied(sensors.product_named(scene.band_file), scene):
            scene = _apply(manifest, scene)
    else:
        raise InputError(
            f"{name} holds no file for each band, with names that end like B04.tif, B8A_20m.jp2 or red.tif, "
            "and no scenes with dates in their names"
        )
    return _with_layer(scene, opened(apart[0])) if apart else scene


def _with_layer(scene: Scene, layer: Scene) -> Scene:
    """The scene with a quality layer that is none of its bands."""
    stem = PurePosixPath(layer.name).stem
    if len(layer.bands) == 1:
        name = layer.bands[0].name if masks.named_coding(layer.bands[0].name) else stem
        found: Scene | None = replace(layer, bands=(naming.Band(name, spectral=False),))
    else:
        found = masks.quality_layer(replace(layer, location=layer.name))
    return replace(scene, layer=resample(placed(found, scene.grid), scene.grid)) if found else scene


def open_variables(paths: Sequence[str], name: str, resolution: float | None) -> Scene:
    """A container, such as HDF5, whose variables are the bands."""
    layers = [_renamed(open_raster(path, name), re.split("[:/]", path)[-1]) for path in paths]
    if any(len(layer.bands) > 1 for layer in layers):
        raise InputError(f"{name} holds several dates or stacks; open it with xarray and call .msi.fill()")
    return stack(layers, name, resolution, keep_order=True)


def _band_name(member: str) -> str | None:
    stem = PurePosixPath(member).stem
    if oldest := re.fullmatch(r"L[457]\d{6,7}_\d{11}_B(\d)(\d)", stem):  # where B10 is band 1
        return f"B{oldest[1]}" + f"_VCID_{oldest[2]}" * (oldest[2] != "0")
    band = naming.name_in(stem)
    return None if re.fullmatch("tci|pvi|visual", band or "", re.IGNORECASE) else band  # pictures of other bands


def _band_files(rasters: Sequence[str], name: str) -> dict[str, list[str]]:
    """The files of each band: one, or one for each resolution."""
    files = defaultdict(list)
    for member in rasters:
        # Theia gives each band twice, and so may Landsat's Collection 1.
        better = member.replace("_SRE_", "_FRE_").replace("_toa_band", "_sr_band")
        if (band := _band_name(member)) and (better == member or better not in rasters):
            files[band].append(member)
    for band, group in list(files.items()):
        if len({re.sub(r"R?\d+m\b", "", member) for member in group}) > 1:
            if not naming.is_ancillary(band):
                raise InputError(f"{name} holds {band} of several scenes, in {_places(group)}; name the folder of one")
            del files[band]  # as SNAP's opaque_clouds and cirrus_clouds, which end alike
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
    sharpest = min(layers, key=lambda layer: layer.grid.pixel_size)
    bands = tuple(layer.bands[0] for layer in layers)
    sensor = infer.sensor_of(replace(sharpest, name=name, bands=bands, band_file=hint))
    # Roles only put the bands in order here. Those that aren't declared are given later, as the user may have a say.
    declared = {band.name: band.role for band in bands}
    layers = [replace(layer, bands=(band,)) for layer, band in zip(layers, naming.identify(bands, sensor), strict=True)]
    if not keep_order:
        layers = sorted(layers, key=lambda layer: naming.sort_key(layer.bands[0]))
    spectral = [layer for layer in layers if layer.spectral] or layers
    # Landsat's panchromatic band has no role, and shouldn't set the grid.
    finest = max([s for s in spectral if s.bands[0].role] or spectral, key=lambda s: s.grid.width * s.grid.height)
    dtype = np.result_type(*(layer.dtype for layer in spectral))
    apart = [layer for layer in layers if not _fits(layer, dtype) and masks.named_coding(layer.bands[0].name)]
    layers = [layer for layer in layers if _fits(layer, dtype)]
    grid = coarsened(finest.grid, resolution)
    aligned = [resample(placed(layer, finest.grid), grid) for layer in layers]
    bands = tuple(replace(layer.bands[0], role=declared[layer.bands[0].name]) for layer in layers)
    described = [replace(layer.metadata.bands[0], description=layer.bands[0].name, palette=None) for layer in layers]
    metadata = Metadata(
        tuple(replace(band, colour=BandMetadata.colour) for band in described),
        finest.metadata.tags,
        any(layer.metadata.has_stored_mask for layer in layers),
    )
    pixels = Stacked(tuple((layer.pixels, 0) for layer in aligned), dtype)
    files = tuple(file for layer in layers for file in layer.files)
    scene = Scene(name, grid, bands, dtype, finest.nodata, pixels, metadata=metadata, files=files)
    scene = replace(scene, band_file=hint, cache_bytes=sum(layer.cache_bytes for layer in layers))
    return _with_layer(scene, apart[0]) if apart else scene


def _fits(layer: Scene, dtype: np.dtype) -> bool:
    """Whether the output's one type can hold this layer. Classes and flags are small enough for any."""
    band = layer.bands[0]
    small = band.role == "scl" or (band.name.upper() in ("AOT", "WVP") and dtype.itemsize > 1)
    return small or np.can_cast(layer.dtype, dtype)


def series_members(path: str | os.PathLike[str]) -> list[str]:
    """The dated scenes in a folder of them: files, products, folders of bands, or band files that begin alike.

    Of anything else, such as the folder of one scene's bands, none.
    """
    folder = Path(path)
    members = _members(folder) if folder.is_dir() and folder.suffix.lower() not in (".zarr", ".safe", ".data") else []
    return sorted(map(str, members)) if len(members) > 1 else []


def _members(folder: Path) -> list[Path]:
    members = [folder / start for start in _scenes_in_band_files(folder)]
    for path in folder.glob("[!.]*"):
        if path.is_dir():
            if path.name.isdigit() and len(path.name) <= 4 and (inside := _members(path)):  # a year or a month
                members += inside
            elif infer.folder_time(path) is not None or len(_scenes_in_band_files(path)) == 1:
                members += [path] * (path.suffix != ".data" or not path.with_suffix(".dim").exists())
        elif path.name.lower().endswith((*_RASTERS, *_ARCHIVES, ".nc", ".dim")) and not naming.number_of(path.stem):
            is_unpacked = path.name.lower().endswith(_ARCHIVES) and any(folder.glob(f"{glob.escape(path.stem)}*/"))
            if not (is_unpacked or naming.name_in(path.stem)) and _is_dated(path):
                members.append(path)
    scenes = [m for m in members if not (m.is_file() and (naming.is_ancillary(m.stem) or "_ATB_" in m.name))]
    # A folder of masks is a series too.
    return scenes or [path for path in folder.glob("[!.]*") if path.suffix.lower() in _RASTERS and _is_dated_mask(path)]


def _is_dated_mask(path: Path) -> bool:
    return naming.is_ancillary(path.stem) and infer.time_in(path.name) is not None


def _is_dated(path: Path) -> bool:
    if infer.time_in(path.name) is not None:
        return True
    with suppress(InputError, UnicodeError):
        return path.suffix.lower() in _RASTERS and infer.dated(open_raster(str(path), path.name)).date is not None
    return False


def _scenes_in_band_files(folder: Path) -> list[str]:
    """How the names of each scene's band files begin, where that holds its date; or the name of its only one."""
    scenes = defaultdict(list)
    for path in folder.glob("[!.]*"):
        band = _band_name(path.name) if path.suffix.lower() in _RASTERS else None
        if band and not naming.is_ancillary(band):
            start = re.sub(
                r"(?i)(_[FS]RE|_sur_refl)?[_. -]*$",
                "",
                path.name[: path.stem.rfind(band if band in path.stem else "B")],
            )
            scenes[start].append(path.name)
    dated = {start: files for start, files in scenes.items() if infer.time_in(start) is not None}
    return [start if len(files) > 1 else files[0] for start, files in dated.items()]
