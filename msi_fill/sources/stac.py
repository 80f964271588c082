"""STAC: Items as scenes, and finding them in files, static catalogues and APIs."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlencode, urljoin, urlsplit
from urllib.request import url2pathname

import numpy as np
from rasterio.features import rasterize
from rasterio.transform import from_bounds
from rasterio.warp import transform_bounds

from msi_fill.core import bands as naming
from msi_fill.core.bands import Band
from msi_fill.core.grid import LON_LAT
from msi_fill.core.naming import is_on_network, redact
from msi_fill.core.scene import Scene
from msi_fill.core.series import days_between, nearest
from msi_fill.errors import InputError, UsageError
from msi_fill.options import Options
from msi_fill.sources import products, remote
from msi_fill.sources.align import aoi_window, read_aoi
from msi_fill.sources.layers import only
from msi_fill.sources.raster import open_raster

Bounds = tuple[float, float, float, float]  # west, south, east and north, in degrees
Period = tuple[np.datetime64 | None, np.datetime64 | None]  # both ends are in it; None is open

MOST_ITEMS = 5000
OVERPASS = np.timedelta64(5, "m")
MOST_FOUND = 8  # histories that a search opens for a scene
# The usual collections of each sensor and level, for a search that names none.
_COLLECTIONS = {
    ("msi", "l2a"): ("sentinel-2-l2a", "sentinel-2-c1-l2a"),
    ("msi", "l1c"): ("sentinel-2-l1c",),
    ("landsat", "l2a"): ("landsat-c2-l2", "landsat-c2l2-sr"),
    ("landsat", "l1c"): ("landsat-c2l1",),
}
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
            times = [_instant(self.properties[key]) for key in keys if self.properties.get(key)]
        except (TypeError, ValueError):
            raise InputError(f"{self} has a {keys[0]} that is no time: {self.properties.get(keys[0])}") from None
        return times[0] + (times[-1] - times[0]) // 2 if times else None

    @cached_property
    def identity(self) -> str:
        """The same for every copy of the Item, however it is signed."""
        hrefs = re.findall(r"'href': '([^?']*)", str(self.document["assets"]))
        return str([self.key, self.properties.get("datetime"), sorted(os.path.basename(href) for href in hrefs)])

    @property
    def cloud(self) -> float:
        """Percent of the whole tile."""
        return cover if isinstance(cover := self.properties.get("eo:cloud_cover"), int | float) else 0

    def link(self, relation: str) -> str:
        return next(iter(_links(self.document, self.origin, relation)), "")

    def coverage(self, area: Bounds) -> np.ndarray:
        """Which cells of a lattice over the area its footprint touches; all, if it declares none."""
        west, south, east, north = area
        with suppress(KeyError, TypeError, ValueError):
            halves = [area] if west < east else [(west, south, 180, north), (-180, south, east, north)]
            outline = {"shapes": [self.document["geometry"]], "all_touched": True, "skip_invalid": False}
            cells = [rasterize(out_shape=(16, 16), transform=from_bounds(*half, 16, 16), **outline) for half in halves]
            return np.resize(cells, (2, 16, 16)) > 0
        return np.ones((2, 16, 16), bool)

    def is_in(self, period: Period, collection: str | None) -> bool:
        start, end = period
        is_late_enough = start is None or (self.time is not None and self.time >= start)
        is_early_enough = end is None or (self.time is not None and self.time <= end)
        return bool(is_late_enough and is_early_enough) and collection in (None, self.key[0])


def _instant(text: str) -> np.datetime64:
    from pandas import Timestamp

    return np.datetime64(Timestamp(text).to_datetime64(), "s")


def parse_period(dates: Any) -> Period:
    """FROM/TO, or one year, month or day. An end of `..` is open, and 2023-09 ends with September."""
    try:
        ends = dates.split("/") if isinstance(dates, str) else [None] if dates is None else list(dates)
        first, last = (None if end in (None, "", "..") else str(end).strip() for end in ends * (3 - len(ends)))
        if not all(re.match(r"\d{4}(-|$)", end) for end in (first, last) if end):
            raise ValueError(dates)
        start, end = (_instant(text) if text else None for text in (first, last))
        if last and len(last) <= len("2023-09-30"):
            end = (np.datetime64(last) + 1).astype("M8[s]") - 1
    except (TypeError, ValueError):
        raise UsageError(f"--dates takes FROM/TO, such as 2023-04-01/2023-09-30, not {dates}") from None
    if start is not None and end is not None and end < start:
        raise UsageError(f"--dates ends before it starts: {dates}")
    return start, end


# Finding Items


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
            return _limited((Item(document) for document in source.items_as_dicts()), "the search")
    if hasattr(source, "get_items"):
        return _limited((item for each in source.get_items(recursive=True) for item in read_items(each)), source.id)
    if hasattr(source, "get_self_href"):  # rewriting its links would fetch its catalogue
        return [Item(source.to_dict(transform_hrefs=False), source.get_self_href() or "")]
    if isinstance(source, Mapping):
        return _limited(_walk(source, ""), "the input")
    if isinstance(source, str | os.PathLike):
        location = _document_at(source)
        return _limited(_walk(_fetch(location), location), location)
    if hasattr(source, "to_dict") and isinstance(source, Iterable):
        return [item for each in source for item in read_items(each)]
    raise UsageError(f"an input is a path, a URL or a STAC Item, not {type(source).__name__}")


def _limited(items: Iterable[Item], name: str) -> list[Item]:
    found = [item for item, _ in zip(items, range(MOST_ITEMS + 1), strict=False)]
    if len(found) > MOST_ITEMS:
        raise InputError(f"{redact(name)} has over {MOST_ITEMS} Items; narrow it with --collection, --aoi and --dates")
    return found


def _document_at(source: str | os.PathLike[str]) -> str:
    location = re.sub(r"^(https?):/(?!/)", r"\1://", os.path.expanduser(source))  # pathlib drops the second slash
    inside = [path for name in _CATALOG_FILES if os.path.isfile(path := os.path.join(location, name))]
    return location if is_on_network(location) else os.path.abspath(inside[0] if inside else location)


def _fetch(location: str) -> Mapping[str, Any]:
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


def _walk(document: Mapping[str, Any], origin: str, collection: str | None = None) -> Iterator[Item]:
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
                below += _links(document, origin, "child", "item", "items", *paged)
        below = [location for location in dict.fromkeys(below) if location not in seen]
        seen.update(below)
        if len(seen) > 2 * MOST_ITEMS:
            raise InputError(f"{redact(origin)} links to over {MOST_ITEMS} Items; name one of its smaller catalogues")
        level = list(zip(remote.gather(_fetch, below), below, strict=True))


def _features(document: Mapping[str, Any]) -> list[Any]:
    return features if isinstance(features := document.get("features"), list) else []


def _links(document: Mapping[str, Any], origin: str, *relations: str) -> list[str]:
    links = [link for link in document.get("links") or () if isinstance(link, Mapping) and link.get("href")]
    return [_resolved(link["href"], origin) for link in links if link.get("rel") in relations]


def _resolved(href: str, origin: str) -> str:
    if href.startswith("file:"):
        return url2pathname(urlsplit(href).path)
    if is_on_network(origin):  # a catalogue may list files of a disk that its users share
        return href if os.path.isabs(href) and os.path.isfile(href) else urljoin(origin, href)
    return href if is_on_network(href) else os.path.abspath(os.path.join(os.path.dirname(origin), href))


def area_of(aoi: Any) -> Bounds | None:
    """None if it is in a scene's own coordinates."""
    (west, south, east, north), crs = read_aoi(aoi)
    if crs and crs != LON_LAT:
        return transform_bounds(crs, LON_LAT, west, south, east, north)
    in_degrees = max(abs(west), abs(east)) <= 180 and max(abs(south), abs(north)) <= 90
    return (
        (west, south, max(east, west + 1e-6) if west <= east else east, max(north, south + 1e-6))
        if in_degrees
        else None
    )


def selected(items: Sequence[Item], options: Options) -> list[Item]:
    """Those of the period and collection; and of the area, unless no footprint meets it, when the rasters decide."""
    period, area = parse_period(options.dates), None if options.aoi is None else area_of(options.aoi)
    items = [
        item for item in items if options.dates is options.collection is None or item.is_in(period, options.collection)
    ]
    return [item for item in items if area and item.coverage(area).any()] or items


class Catalog:
    """A STAC API, or a static catalogue, which is read once."""

    def __init__(self, options: Options) -> None:
        source: Any = options.catalog
        self._options, self._period = options, parse_period(options.dates)
        self._client = source if hasattr(source, "search") else None  # pystac-client's, with its user's headers
        self._root: Mapping[str, Any] = {}
        if self._client:
            source, self._root = source.get_self_href(), source.to_dict(transform_hrefs=False)
        elif isinstance(source, str | os.PathLike):
            self._root = _fetch(source := _document_at(source))
        self._source, self._name = source, redact(source) if self._root else "the catalogue"
        self._searches = [link for link in self._root.get("links") or () if link.get("rel") == "search"]

    def series(self) -> tuple[list[Item], str]:
        """The Items of the area and period, and a note that says where they were found."""
        if (area := area_of(self._options.aoi)) is None:
            raise UsageError("--catalog needs --aoi in longitude and latitude, or as GeoJSON that names its CRS")
        return self._found(self._search(area, self._period, self._usual("msi", "l2a")), "--aoi")

    def histories(self, scene: Scene) -> tuple[list[Item], str]:
        """The Items that are likeliest to help the scene, and a note that says where they were found."""
        options, day = self._options, None if scene.date is None else scene.date.astype("M8[D]")
        if not scene.grid.is_on_earth:
            raise InputError(f"{scene.name} has no CRS, so a catalogue can't be searched for it; use --history")
        if day is None and options.dates is None:
            raise InputError(f"{scene.name} has no date to search around; give the period with --dates FROM/TO")
        grid = scene.grid if options.aoi is None else scene.grid.crop(aoi_window(options.aoi, scene.grid))
        xs, ys = grid.transform @ np.array([[0, grid.width] * 2, [0, 0, grid.height, grid.height]])
        area = transform_bounds(grid.crs, LON_LAT, min(xs), min(ys), max(xs), max(ys))
        is_landsat = bool(re.match("oli|e?tm|landsat", scene.sensor or ""))
        own = scene.metadata.tags.get(None, {}).get("STAC_COLLECTION")
        collection = self._usual("landsat" if is_landsat else "msi", scene.level or "l2a", own)
        for days in (45, 366) if options.max_days is None else (int(min(options.max_days, 36500)),):
            around = day is not None and options.dates is None
            period = parse_period([day - days, day + days]) if around else self._period  # type: ignore[operator]
            items = [item for item in self._search(area, period, collection) if item.time.astype("M8[D]") != day]
            if not around or sum(item.cloud < 30 for item in items) >= 3:
                break
        items = [item for item in items if item.cloud < 95] or items
        # In days: a tile's cloud says little of one field, so it counts for less than ground that is missing.
        apart = np.nan_to_num([days_between(scene.date, item.time) for item in items])
        flaws = [item.cloud / 2 + 100 * (1 - item.coverage(area).mean()) for item in items]
        best = nearest((apart + np.copysign(flaws, apart)).tolist())[:MOST_FOUND]
        return self._found([items[index] for index in sorted(best)], scene.name)

    def _found(self, items: list[Item], place: str) -> tuple[list[Item], str]:
        if not items:
            raise InputError(f"{self._name} has no Item of {place} in that period; try other --dates or a --collection")
        names = sorted({str(item.key[0]) for item in items})
        return items, f"{len(items)} Items were taken from {self._name}, collection {', '.join(names)}"

    @cached_property
    def _items(self) -> list[Item]:
        if not self._root:
            return read_items(self._source)
        return _limited(_walk(self._root, self._source, self._options.collection), self._name)

    def _usual(self, sensor: str, level: str, own: str | None = None) -> str | None:
        usual = (name for name in (own, *_COLLECTIONS.get((sensor, level), ())) if name in self._collections)
        return self._options.collection or next(usual, None)

    @cached_property
    def _collections(self) -> set[str]:
        """Those that it lists. An API need list none."""
        if not self._searches:
            return {item.key[0] for item in self._items if item.key[0]}
        found = {url.rstrip("/").rpartition("/")[2] for url in _links(self._root, self._source, "child")}
        with suppress(InputError):
            for url in _links(self._root, self._source, "data") if not found else ():
                found |= {each.get("id") for each in _fetch(url).get("collections", ())}
        return found

    def _search(self, area: Bounds, period: Period, collection: str | None) -> list[Item]:
        """In the order of time, each overpass once."""
        found = self._ask(area, period, collection) if self._searches else self._items
        found = [i for i in found if i.time is not None and i.is_in(period, collection) and i.coverage(area).any()]
        if len(names := sorted({item.key[0] for item in found if item.key[0]})) > 1:
            raise InputError(f"{self._name} has {', '.join(names)} here; choose one with --collection")
        return _distinct_views(sorted(found, key=lambda item: (item.time, str(item))), area)

    def _ask(self, area: Bounds, period: Period, collection: str | None) -> list[Item]:
        from pystac_client import ItemSearch
        from pystac_client.stac_api_io import StacApiIO

        query: dict[str, Any] = {"bbox": area, "collections": collection and [collection], "limit": 100}
        query["datetime"] = "/".join(".." if end is None else f"{end}Z" for end in period)
        query["method"] = "GET" if all(link.get("method") == "GET" for link in self._searches) else "POST"
        io = StacApiIO(timeout=(remote.timeout()[0], 6 * remote.timeout()[1]))  # a database may think for a while
        with remote.session() as io.session:
            url = _resolved(self._searches[0]["href"], self._source)
            search = self._client.search(**query) if self._client else ItemSearch(url, stac_io=io, **query)
            try:
                with remote.reporting(f"the search of {self._name}"):
                    return _limited((Item(document, url) for document in search.items_as_dicts()), self._name)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise InputError(f"{self._name} answers a search with something else than Items ({error})") from None


def _distinct_views(items: Sequence[Item], area: Bounds) -> list[Item]:
    """Less those that repeat another's overpass, from an overlapping tile or an older processing, and add no ground."""

    def facts(item: Item, *keys: str) -> str:
        return str([item.properties.get(key, "") for key in keys])

    def merit(item: Item) -> tuple:
        made = facts(item, "s2:processing_baseline", "s2:generation_time", "created")
        return coverage[item].sum(), uses[tiles[item]], tiles[item], made, str(item)

    coverage = {item: item.coverage(area) for item in items}
    tiles = {item: facts(item, "grid:code", "s2:mgrs_tile", "proj:code", "proj:epsg") for item in items}
    uses, repeats = Counter(tiles.values()), set()
    starts = np.flatnonzero(np.diff(np.array([item.time for item in items], "M8[s]")) > OVERPASS) + 1
    for overpass in np.split(np.array(items, object), starts):
        seen = np.zeros((), bool)
        for item in sorted(overpass, key=merit, reverse=True):
            if not (coverage[item] & ~seen).any():
                repeats.add(item)
            seen = seen | coverage[item]
    return [item for item in items if item not in repeats]


# An Item as a scene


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
        scene = products.stack(split, str(item), resolution, hint=str(item))
    facts = item.properties
    tags = {"DATETIME": item.time and f"{item.time}Z", "STAC_ID": str(item), "STAC_COLLECTION": item.key[0]}
    tags = scene.metadata.tags.get(None, {}) | {key: text for key, text in tags.items() if text}
    metadata = replace(scene.metadata, tags=scene.metadata.tags | {None: tags}, item=_inheritance(item))
    kind = f"{item.key[0]} {facts.get('s2:product_type')} {facts.get('landsat:correction')}"
    level = "l1c" if re.search(r"(?i)l1[cgt]|msi1c", kind) else "l2a" if re.search(r"(?i)l2|msi2a", kind) else None
    platform = re.sub(r"[\W_]+", "-", str(facts.get("platform") or "").lower()) or None
    files = (*dict.fromkeys(scene.files),)
    scene = replace(scene, name=str(item), location=str(item), date=item.time, level=level, sensor=platform)
    return replace(scene, metadata=metadata, files=files, notes=(*scene.notes, *notes))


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
    others = [a for a in data if (a.band().role and not a.band().spectral) or a.band().name.lower() in wanted]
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
    beside = _resolved(href, item.origin)  # a saved Item still names its old address as its own
    href = (
        beside if os.path.isabs(href) or os.path.exists(beside) else _resolved(href, item.link("self") or item.origin)
    )
    address = urlsplit(href)
    catalogs = {urlsplit(url).hostname for url in (item.origin, item.link("root"), item.link("self"))}
    if SIGNING_CATALOG not in catalogs or not (address.hostname or "").endswith(SIGNED_STORAGE) or not item.key[0]:
        return href
    if (expiry := parse_qs(address.query).get("se")) and _instant(expiry[0]) > np.datetime64("now") + 600:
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
    bands, described = [], []
    for band, own, metadata in zip(declared, scene.bands, scene.metadata.bands, strict=True):
        scaled = own if band.scale is band.offset is None else band
        bands.append(replace(band, name=band.name or own.name, scale=scaled.scale, offset=scaled.offset))
        described.append(replace(metadata, scale=scaled.scaling[0], offset=scaled.scaling[1]))
    return replace(scene, bands=tuple(bands), metadata=replace(scene.metadata, bands=tuple(described)))
