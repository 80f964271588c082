"""Searching a STAC API or a static catalogue, for the histories of a scene or for a whole series."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from affine import Affine
from rasterio.features import rasterize
from rasterio.warp import transform_bounds

from msi_fill.core.grid import LON_LAT
from msi_fill.core.naming import redact
from msi_fill.core.scene import Scene
from msi_fill.core.series import OVERPASS, days_between, nearest
from msi_fill.errors import InputError, UsageError
from msi_fill.options import Options
from msi_fill.sources import remote, stac
from msi_fill.sources.align import Bounds, aoi_window, read_aoi
from msi_fill.sources.stac import Item

Period = tuple[np.datetime64 | None, np.datetime64 | None]  # both ends are in it; None is open

MOST_FOUND = 8  # histories that a search opens for a scene
# The usual collections of each sensor and level, for a search that names none.
_COLLECTIONS = {
    ("msi", "l2a"): ("sentinel-2-l2a", "sentinel-2-c1-l2a"),
    ("msi", "l1c"): ("sentinel-2-l1c",),
    ("landsat", "l2a"): ("landsat-c2-l2", "landsat-c2l2-sr"),
    ("landsat", "l1c"): ("landsat-c2l1",),
}


def parse_period(dates: Any) -> Period:
    """FROM/TO, or one year, month or day. An end of `..` is open, and 2023-09 ends with September."""
    try:
        ends = dates.split("/") if isinstance(dates, str) else [None] if dates is None else list(dates)
        first, last = (None if end in (None, "", "..") else str(end).strip() for end in ends * (3 - len(ends)))
        if not all(re.match(r"\d{4}(-|$)", end) for end in (first, last) if end):
            raise ValueError(dates)
        start, end = (stac.parse_time(text) if text else None for text in (first, last))
        if last and len(last) <= len("2023-09-30"):
            end = (np.datetime64(last) + 1).astype("M8[s]") - 1
    except (TypeError, ValueError):
        raise UsageError(f"--dates takes FROM/TO, such as 2023-04-01/2023-09-30, not {dates}") from None
    if start is not None and end is not None and end < start:
        raise UsageError(f"--dates ends before it starts: {dates}")
    return start, end


def area_of(aoi: Any) -> Bounds | None:
    """None if it is in a scene's own coordinates."""
    (west, south, east, north), crs = read_aoi(aoi)
    if crs and crs != LON_LAT:
        return transform_bounds(crs, LON_LAT, west, south, east, north)
    if max(abs(west), abs(east)) > 180 or max(abs(south), abs(north)) > 90:
        return None
    return west, south, east + 1e-6 * (west == east), north + 1e-6 * (south == north)  # a point has no area


def selected(items: Sequence[Item], options: Options) -> list[Item]:
    """Those of the period and collection; and of the area, unless no footprint meets it, when the rasters decide."""
    period, area = parse_period(options.dates), area_of(options.aoi) if items and options.aoi is not None else None
    if options.catalog is None and len(items) > 1:  # otherwise these two speak of the histories
        items = [item for item in items if _is_in(item, period, options.collection)]
    return [item for item in items if area and _coverage(item, area).any()] or list(items)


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
            self._root = stac.fetch(source := stac.document_at(source))
            if stac.links(self._root, source, "items") and (api := stac.links(self._root, source, "root")):
                # One collection of an API, which only the API's root can search.
                self._options = replace(options, collection=options.collection or self._root.get("id"))
                self._root = stac.fetch(source := api[0])
        self._source, self._name = source, redact(source) if self._root else "the catalogue"
        links = [link for link in self._root.get("links") or () if "html" not in link.get("type", "")]
        self._searches = [link for link in links if link.get("rel") == "search"]
        if not self._searches and "item-search" in str(self._root.get("conformsTo")):
            self._searches = [{"href": f"{source.partition('?')[0].rstrip('/')}/search"}]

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
        is_landsat = scene.sensor in ("oli", "tm")
        own = scene.metadata.tags.get(None, {}).get("STAC_COLLECTION")
        collection = self._usual("landsat" if is_landsat else "msi", scene.level or "l2a", own)
        for days in (45, 366) if options.max_days is None else (int(min(options.max_days, 36500)),):
            around = day is not None and options.dates is None
            period = parse_period([day - days, day + days]) if around else self._period  # type: ignore[operator]
            items = [item for item in self._search(area, period, collection) if str(item.time)[:10] != str(day)]
            if not around or sum(_cloud(item) < 30 for item in items) >= 3:
                break
        items = [item for item in items if _cloud(item) < 95] or items
        # In days: a tile's cloud says little of one field, so it counts for less than ground that is missing.
        apart = np.nan_to_num([days_between(scene.date, item.time) for item in items])
        flaws = [_cloud(item) / 2 + 100 * (1 - _coverage(item, area).mean()) for item in items]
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
            return stac.read_items(self._source)
        return stac.limited(stac.walk(self._root, self._source, self._options.collection), self._name)

    def _usual(self, sensor: str, level: str, own: str | None = None) -> str | None:
        usual = (name for name in (own, *_COLLECTIONS.get((sensor, level), ())) if name in self._collections)
        return self._options.collection or next(usual, None)

    @cached_property
    def _collections(self) -> set[str]:
        """Those that it lists. An API need list none."""
        if not self._searches:
            return {item.key[0] for item in self._items if item.key[0]}
        found = {url.rstrip("/").rpartition("/")[2] for url in stac.links(self._root, self._source, "child")}
        with suppress(InputError):
            for url in stac.links(self._root, self._source, "data") if not found else ():
                found |= {each.get("id") for each in stac.fetch(url).get("collections", ())}
        return found

    def _search(self, area: Bounds, period: Period, collection: str | None) -> list[Item]:
        """In the order of time, each overpass once."""
        methods = {link.get("method") for link in self._searches}
        try:
            found = self._ask(area, period, collection, methods != {"GET"}) if methods else self._items
        except InputError as error:
            if not methods or methods & {"GET", "POST"}:
                raise
            try:  # an API that names no method must take GET, though most are tried with POST alone
                found = self._ask(area, period, collection, by_post=False)
            except InputError:
                raise error from None
        found = [i for i in found if i.time is not None and _is_in(i, period, collection) and _coverage(i, area).any()]
        if len(names := sorted({item.key[0] for item in found if item.key[0]})) > 1:
            raise InputError(f"{self._name} has {', '.join(names)} here; choose one with --collection")
        return _distinct_views(sorted(found, key=lambda item: (item.time, str(item))), area)

    def _ask(self, area: Bounds, period: Period, collection: str | None, by_post: bool) -> list[Item]:
        from pystac_client import ItemSearch
        from pystac_client.stac_api_io import StacApiIO

        query: dict[str, Any] = {"bbox": area, "collections": collection and [collection], "limit": 100}
        query["datetime"] = "/".join(".." if end is None else f"{end}Z" for end in period)
        query["method"] = "POST" if by_post else "GET"
        io = StacApiIO(timeout=(remote.timeout()[0], 6 * remote.timeout()[1]))  # a database may think for a while
        with remote.session() as io.session:
            url = stac.resolved(self._searches[0]["href"], self._source)
            search = self._client.search(**query) if self._client else ItemSearch(url, stac_io=io, **query)
            try:
                with remote.reporting(f"the search of {self._name}"):
                    return stac.limited((Item(document, url) for document in search.items_as_dicts()), self._name)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise InputError(f"{self._name} answers a search with something else than Items ({error})") from None


def _distinct_views(items: Sequence[Item], area: Bounds) -> list[Item]:
    """Less those that repeat another's overpass, from an overlapping tile or an older processing, and add no ground."""

    def facts(item: Item, *keys: str) -> str:
        return str([item.properties.get(key, "") for key in keys])

    def merit(item: Item) -> tuple:
        made = facts(item, "s2:processing_baseline", "s2:generation_time", "created")
        return coverage[item].sum(), uses[tiles[item]], tiles[item], made, str(item)

    coverage = {item: _coverage(item, area, near=False) for item in items}
    tiles = {item: facts(item, "grid:code", "s2:mgrs_tile", "proj:code", "proj:epsg") for item in items}
    uses, repeats = Counter(tiles.values()), set()
    starts = np.flatnonzero(np.diff(np.array([item.time for item in items], "M8[s]")) > OVERPASS) + 1
    for overpass in np.split(np.array(items, object), starts):
        seen = np.zeros((), bool)
        taken: set[tuple[str, bytes]] = set()
        for item in sorted(overpass, key=merit, reverse=True):
            touched = _coverage(item, area)
            if (view := (tiles[item], touched.tobytes())) in taken or not (touched & ~seen).any():
                repeats.add(item)
            seen, taken = seen | coverage[item], taken | {view}
    return [item for item in items if item not in repeats]


def _cloud(item: Item) -> float:
    """Percent of the whole tile."""
    return cover if isinstance(cover := item.properties.get("eo:cloud_cover"), int | float) else 0


def _coverage(item: Item, area: Bounds, near: bool = True) -> np.ndarray:
    """Which points of a lattice over the area, edges included, lie in or `near` its footprint; all, if it has none."""
    west, south, east, north = area
    cells = []
    for left, right in [(west, east)] if west < east else [(west, 180), (-180, east)]:
        # The outer points lie a hair inside, so that a footprint which is the area itself holds them.
        lattice = Affine((right - left) / 31.01, 0, left, 0, (south - north) / 31.01, north)
        lattice @= Affine.translation(-0.495, -0.495)
        try:
            outline = [item.document["geometry"]]
            cells.append(rasterize(outline, (32, 32), transform=lattice, all_touched=near, skip_invalid=False) > 0)
        except (KeyError, TypeError, ValueError):
            cells.append(np.ones((32, 32), bool))
    return np.array(cells)


def _is_in(item: Item, period: Period, collection: str | None) -> bool:
    start, end = period
    is_late_enough = start is None or (item.time is not None and item.time >= start)
    is_early_enough = end is None or (item.time is not None and item.time <= end)
    return bool(is_late_enough and is_early_enough) and collection in (None, item.key[0])
