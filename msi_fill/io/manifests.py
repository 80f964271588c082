"""What Sentinel-2 and Landsat products say about their own numbers."""

import math
import re
from dataclasses import dataclass, field, replace
from xml.etree import ElementTree

from msi_fill.errors import InputError
from msi_fill.io.describe import L1C
from msi_fill.io.layers import ZeroIsNodata
from msi_fill.scene import Scene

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
    scalings = [manifest.scalings.get(band.name, (band.scale, band.offset)) for band in scene.bands]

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
