"""STAC Items: reading them from files, static catalogues and objects, and opening each as a scene."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlencode, urljoin, urlsplit
from urllib.request import url2pathname

import numpy as np

from msi_fill.core import bands as naming
from msi_fill.core.bands import Band
from msi_fill.core.naming import is_on_network, redact
from msi_fill.core.scene import Scene
from msi_fill.errors import InputError, UsageError
from msi_fill.sources import masks, products, remote
from msi_fill.sources.layers import only
from msi_fill.sources.raster import open_raster

MOST_ITEMS = 5000
SIGNING_CATALOG, SIGNED_STORAGE = "planetarycomputer.microsoft.com", ".blob.core.windows.net"
_CATALOG_FILES = ("catalog.json", "collection.json")
_ADDRESS = re.compile(r"(?i)\.(geo)?json$|^https?:.*(/search|/collections/[^/]+(/items(/[^/]+)?)?)(?<!\.tif)$")
_RASTER_TYPE = re.compile(r"image/(tiff|jp2|(vnd\.stac\.|x\.)?geotiff)|application/(x-)?geotiff")
_RASTER_NAME = re.compile(r"(?i)\.(tiff?|jp2)$")
_PICTURE = re.compile(r"(?i)visual|thumbnail|overview|preview|browse|^tci|^pvi")
_VERSION = re.compile(r"([_-](\d+m|jp2))+$")  # of one band, as in red_20m
_ROLES = {name: name for name in ("coastal", "blue", "green", "red", "nir", "nir08", "nir09", "cirrus")}
_ROLES |= {"swir16": "swir16", "swir22": "swir22"}  # "rededge" is any of four bands, so their names decide
_ROLES |= {"rededge071": "rededge1", "rededge075": "rededge2", "rededge078": "rededge3"}


@dataclass(frozen=True, eq=False)
class Item:
    document: Mapping[str, Any] = field(repr=False)
    origin: str = field(default="", repr=False)  # the path or URL of the document that held it

    def __post_init__(self) -> None:
        parts = [self.document.get(key) for key in ("properties", "assets")]
        if "id" not in self.document or not all(isinstance(part, Mapping) for part in parts):
            raise InputError(f"{redact(self.origin) or 'the input'} holds no STAC Item: id, properties and assets")

    def __str__(self) -> str:
        return str(self.document["id"])

    @property
    def key(self) -> tuple[str | None, str]:
        return self.document.get("collection"), str(self)

    @property
    def properties(self) -> Mapping[str, Any]:
        return self.document["properties"]

    @cached_property
    def time(self) -> np.datetime64 | None:
        """Of a composite, the middle of its period."""
        keys = ["datetime"] if self.properties.get("datetime") else ["start_datetime", "end_datetime"]
        try:
            times = [parse_time(self.properties[key]) for key in keys if self.properties.get(key)]
        except (TypeError, ValueError):
            raise InputError(f"{self} has a {keys[0]} that is no time: {self.properties.get(keys[0])}") from None
        return times[0] + (times[-1] - times[0]) // 2 if times else None

    @cached_property
    def identity(self) -> str:
        """The same for every copy of the Item, however it is signed."""
        hrefs = re.findall(r"'href': '([^?']*)", str(self.document["assets"]))
        return str([self.key, self.properties.get("datetime"), sorted(os.path.basename(href) for href in hrefs)])

    def link(self, relation: str) -> str:
        return next(iter(links(self.document, self.origin, relation)), "")


def parse_time(text: str) -> np.datetime64:
    from pandas import Timestamp

    return np.datetime64(Timestamp(text).to_datetime64(), "s")


def is_stac(source: Any) -> bool:
    """An object of pystac or pystac-client, a dict, a JSON file, or an address in an API."""
    if not isinstance(source, str | os.PathLike):
        return True
    return bool(_ADDRESS.search(redact(str(source))))


def documents_in(folder: str) -> list[str]:
    """A folder's catalogue; or its Items, if it holds several and no raster."""
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []
    if any(map(_RASTER_NAME.search, names)):
        return []
    if catalogs := [name for name in _CATALOG_FILES if name in names]:
        return [os.path.join(folder, catalogs[0])]
    paths = [os.path.join(folder, name) for name in names if name.endswith(".json")]
    items = [path for path in paths if os.path.isfile(path) and b'"stac_version"' in Path(path).read_bytes()]
    return items if len(items) > 1 else []


def read_items(source: Any) -> list[Item]:
    """Every Item that the source holds or leads to."""
    if hasattr(source, "items_as_dicts"):  # a search
        with remote.reporting("the search"):
            return limited((Item(document) for document in source.items_as_dicts()), "the search")
    if hasattr(source, "get_items"):
        return limited((item for each in source.get_items(recursive=True) for item in read_items(each)), source.id)
    if hasattr(source, "get_self_href"):  # rewriting its links would fetch its catalogue
        return [Item(source.to_dict(transform_hrefs=False), source.get_self_href() or "")]
    if isinstance(source, Mapping):
        return limited(walk(source, ""), "the input")
    if isinstance(source, str | os.PathLike):
        location = document_at(source)
        return limited(walk(fetch(location), location), location)
    if hasattr(source, "to_dict") and isinstance(source, Iterable):
        return [item for each in source for item in read_items(each)]
    raise UsageError(f"an input is a path, a URL or a STAC Item, not {type(source).__name__}")


def limited(items: Iterable[Item], name: str) -> list[Item]:
    found = [item for item, _ in zip(items, range(MOST_ITEMS + 1), strict=False)]
    if len(found) > MOST_ITEMS:
        raise InputError(f"{redact(name)} has over {MOST_ITEMS} Items; narrow it with --collection, --aoi and --dates")
    return found


def document_at(source: str | os.PathLike[str]) -> str:
    location = re.sub(r"^(https?):/(?!/)", r"\1://", os.path.expanduser(source))  # pathlib drops the second slash
    return location if is_on_network(location) else os.path.abspath([*documents_in(location), location][0])


def fetch(location: str) -> Mapping[str, Any]:
    name = redact(location)
    try:
        if re.match("https?://", location):
            with remote.reporting(name), remote.session() as session:
                content = session.get(location, timeout=remote.timeout()).content
        elif is_on_network(location):
            raise InputError(f"{name}: STAC documents are read from files and over HTTP; give its https:// address")
        else:
            content = Path(location).read_bytes()
        document = json.loads(content)
    except OSError as error:
        raise InputError(f"{name} can't be read: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{name} is no STAC document, as it isn't JSON ({error})") from None
    document = {"features": document} if isinstance(document, list) else document
    if not isinstance(document, Mapping) or not document.keys() & {"features", "assets", "links"}:
        raise InputError(f"{name} is no STAC Item, list of Items or catalogue")
    return document


def walk(document: Mapping[str, Any], origin: str, collection: str | None = None) -> Iterator[Item]:
    """Down the links, level by level. Other collections than the one named are not entered."""
    level, seen = [(document, origin)], {origin}
    while level:
        below = []
        for document, origin in level:
            if document.get("type") == "Feature" or "properties" in document:
                yield Item(document, origin)
            elif document.get("type") != "Collection" or collection in (None, document.get("id")):
                yield from (Item(each if isinstance(each, Mapping) else {}, origin) for each in _features(document))
                paged = ["next"] * is_on_network(origin)  # a saved page is all that its owner wants
                if paged and any(n.get("rel") == "next" and "body" in n for n in document.get("links") or ()):
                    raise InputError(f"{redact(origin)} is one page of a search; give its API with --catalog")
                below += links(document, origin, "child", "item", "items", *paged)
        below = [location for location in dict.fromkeys(below) if location not in seen]
        seen.update(below)
        if len(seen) > 2 * MOST_ITEMS:
            raise InputError(f"{redact(origin)} links to over {MOST_ITEMS} Items; name one of its smaller catalogues")
        level = list(zip(remote.gather(fetch, below), below, strict=True))


def _features(document: Mapping[str, Any]) -> list[Any]:
    return features if isinstance(features := document.get("features"), list) else []


def links(document: Mapping[str, Any], origin: str, *relations: str) -> list[str]:
    listed = [link for link in document.get("links") or () if isinstance(link, Mapping) and link.get("href")]
    return [resolved(link["href"], origin) for link in listed if link.get("rel") in relations]


def resolved(href: str, origin: str) -> str:
    if href.startswith("file:"):
        return url2pathname(urlsplit(href).path)
    if is_on_network(origin):  # a catalogue may list files of a disk that its users share
        return href if os.path.isabs(href) and os.path.isfile(href) else urljoin(origin, href)
    return href if is_on_network(href) else os.path.abspath(os.path.join(os.path.dirname(origin), href))


@dataclass(frozen=True)
class _Asset:
    key: str
    href: str
    fields: Mapping[str, Any]

    @cached_property
    def declared(self) -> list[dict[str, Any]]:
        """Each band's fields, whether it follows STAC 1.0 or 1.1."""
        lists = [self.fields.get(key) or [] for key in ("raster:bands", "eo:bands", "bands")]
        bands = [dict(self.fields) for _ in range(max(1, *map(len, lists)))]
        for listed in lists:
            for band, fields in zip(bands, listed, strict=False):
                band.update(fields if isinstance(fields, Mapping) else {})
        return [{re.sub("^(eo|raster):", "", key): value for key, value in band.items()} for band in bands]

    def band(self, index: int = 0) -> Band:
        """A lone band goes by its asset's key, as in other loaders, unless that says nothing."""
        fields = self.declared[index]
        own = [_VERSION.sub("", self.key)] * (len(self.declared) == 1)
        names = [str(name) for name in (*own, fields.get("name"), fields.get("common_name")) if name]
        [band] = naming.identify([next(filter(naming.is_known, names), names[0] if names else "")])
        scale, offset = (None if fields.get(key) is None else float(fields[key]) for key in ("scale", "offset"))
        role = _ROLES.get(fields.get("common_name", "")) if band.spectral else band.role
        return replace(band, role=role, scale=scale, offset=offset)

    @property
    def is_one_band(self) -> bool:
        says_so = naming.is_known(self.band().name) or self.declared[0].keys() & {"common_name", "center_wavelength"}
        return len(self.declared) == 1 and self.band().spectral and bool(says_so)

    @property
    def is_missing(self) -> bool:
        return not (is_on_network(self.href) or self.href.startswith("/vsi") or os.path.exists(self.href))

    def rank(self, resolution: float | None) -> tuple:
        """Among the versions of a band: the coarsest that is fine enough, and a COG over HTTP where there is one."""
        fields = self.declared[0]
        sizes = (fields.get("spatial_resolution"), (fields.get("proj:transform") or [0])[0], fields.get("gsd"))
        size = abs(next(filter(None, sizes), 0)) or int((re.findall(r"(\d+)m", self.key) or [0])[-1])
        fineness = (0, -size) if size <= (resolution or 0) else (1, size)
        return self.is_missing, fineness, "tif" not in self.fields.get("type", "tif")


def open_item(item: Item, resolution: float | None = None, wanted: Sequence[str] | None = None) -> Scene:
    """The Item's spectral bands and cloud layers, with what it declares of them. Other layers only if `wanted`."""
    try:
        assets, notes = _chosen(item, resolution, {name.lower() for name in naming.split_names(wanted or ())})
        layers = remote.gather(lambda asset: _open_asset(item, asset), assets)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{item} has an asset that doesn't follow STAC ({error})") from None
    scene = layers[0]
    if len(scene.bands) == 1 or any(naming.is_known(band.name) for band in scene.bands):
        split = [only(each, n) if len(each.bands) > 1 else each for each in layers for n in range(len(each.bands))]
        scene = products.stack(split, str(item), resolution, hint=os.path.basename(redact(assets[0].href)))
    facts = item.properties
    tags = {"DATETIME": item.time and f"{item.time}Z", "STAC_ID": str(item), "STAC_COLLECTION": item.key[0]}
    tags = scene.metadata.tags.get(None, {}) | {key: text for key, text in tags.items() if text}
    metadata = replace(scene.metadata, tags=scene.metadata.tags | {None: tags}, item=_inheritance(item))
    kind = f"{item.key[0]} {facts.get('s2:product_type')} {facts.get('landsat:correction')}"
    level = "l1c" if re.search(r"(?i)l1[cgt]|msi1c", kind) else "l2a" if re.search(r"(?i)l2|msi2a", kind) else None
    platform = str(facts.get("platform") or facts.get("constellation") or "") or None
    scene = replace(scene, name=str(item), location=str(item), date=item.time, level=level, sensor=platform)
    return replace(scene, metadata=metadata, notes=(*scene.notes, *notes))


def _inheritance(item: Item) -> dict[str, Any]:
    """What stays true of an output."""
    kept = re.compile(r"platform|constellation|instruments|mission|license|providers|(start|end)_datetime")
    source = redact(item.link("self"))
    return {
        "properties": {key: value for key, value in item.properties.items() if kept.fullmatch(key)},
        "derived_from": source if is_on_network(source) else None,  # a path tells of its owner
    }


def _chosen(item: Item, resolution: float | None, wanted: set[str]) -> tuple[list[_Asset], list[str]]:
    rasters = [
        _Asset(key, _href(item, fields), fields)
        for key, fields in item.document["assets"].items()
        if _RASTER_TYPE.match(fields.get("type") or "") or _RASTER_NAME.search(redact(fields.get("href") or ""))
    ]
    data = [asset for asset in rasters if not _PICTURE.search(" ".join([asset.key, *asset.fields.get("roles", ())]))]
    images = [asset for asset in data if asset.band().spectral and "metadata" not in asset.fields.get("roles", ())]
    images = images or [asset for asset in rasters if "visual" in (asset.key, *asset.fields.get("roles", ()))]
    if not images:
        raise InputError(f"{item} has no GeoTIFF or JPEG 2000 asset with spectral bands")
    widest = max(images, key=lambda asset: len(asset.declared))
    bands = [asset for asset in images if asset.is_one_band] or ([widest] if len(widest.declared) > 1 else images)
    others = [a for a in data if masks.named_coding(a.band().name) or a.band().name.lower() in wanted]
    best: dict[str, _Asset] = {}
    for asset in sorted((*bands, *others), key=lambda asset: asset.rank(resolution)):
        best.setdefault(asset.key if len(asset.declared) > 1 else asset.band().name.lower(), asset)
    assets = sorted(best.values(), key=lambda asset: asset not in bands)
    spared = [a for a in assets[1:] if a.is_missing and not (a in bands and naming.identify([a.band().name])[0].role)]
    notes = [f"{asset.key} was left out, as {Path(asset.href).name} doesn't exist" for asset in spared]
    return [asset for asset in assets if asset not in spared], notes


def _href(item: Item, fields: Mapping[str, Any]) -> str:
    """Buckets need credentials, so an HTTP address of the same file comes first."""
    hrefs = [fields.get("href") or "", *(each.get("href", "") for each in (fields.get("alternate") or {}).values())]
    href = next((h for h in hrefs if h.startswith("http")), hrefs[0]) if is_on_network(hrefs[0]) else hrefs[0]
    beside = resolved(href, item.origin)  # a saved Item still names its old address as its own
    href = beside if os.path.isabs(href) or os.path.exists(beside) else resolved(href, item.link("self") or item.origin)
    address = urlsplit(href := href.replace(" ", "%20") if href.startswith("http") else href)
    catalogs = {urlsplit(url).hostname for url in (item.origin, item.link("root"), item.link("self"))}
    if SIGNING_CATALOG not in catalogs or not (address.hostname or "").endswith(SIGNED_STORAGE) or not item.key[0]:
        return href
    if (expiry := parse_qs(address.query).get("se")) and parse_time(expiry[0]) > np.datetime64("now") + 600:
        return href
    # GDAL asks for the token, and renews it.
    unsigned = address._replace(query="").geturl()
    return "/vsicurl?" + urlencode({"pc_url_signing": "yes", "pc_collection": item.key[0], "url": unsigned})


def _open_asset(item: Item, asset: _Asset) -> Scene:
    if asset.is_missing:
        raise InputError(f"{item} has its {asset.key} in {asset.href}, which doesn't exist")
    nodata = asset.declared[0].get("nodata")
    scene = open_raster(asset.href, f"{item}/{asset.key}", None if nodata is None else float(nodata))
    if len(asset.declared) != len(scene.bands):
        if len(asset.declared) > 1:
            raise InputError(f"{scene.name} declares {len(asset.declared)} bands, but its file has {len(scene.bands)}")
        declared = [replace(asset.band(), name="", role=None)] * len(scene.bands)
    else:
        declared = [asset.band(index) for index in range(len(scene.bands))]
    if item.properties.get("earthsearch:boa_offset_applied"):  # it declares the offset too, and either may be wrong
        declared = [replace(band, offset=None) for band in declared]
    bands, described = [], []
    for band, own, metadata in zip(declared, scene.bands, scene.metadata.bands, strict=True):
        scaled = own if band.scale is band.offset is None else band
        bands.append(replace(band, name=band.name or own.name, scale=scaled.scale, offset=scaled.offset))
        described.append(replace(metadata, scale=scaled.scaling[0], offset=scaled.scaling[1]))
    return replace(scene, bands=tuple(bands), metadata=replace(scene.metadata, bands=tuple(described)))
