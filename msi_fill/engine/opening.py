"""From what a user names to open scenes: patterns, folders, STAC Items and searches."""

import os
import re
import zlib
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from msi_fill import sources
from msi_fill.core.naming import expand, input_names, is_on_network, is_remote, redact
from msi_fill.core.scene import Scene
from msi_fill.errors import InputError, UsageError
from msi_fill.options import Options
from msi_fill.output.provenance import Ledger, is_ours
from msi_fill.output.publish import REPORT_SUFFIX, SIDECARS, file_ids
from msi_fill.progress import say, track
from msi_fill.sources import catalog, remote, stac
from msi_fill.sources.align import aoi_window

Locations = Any  # a path, pattern, URL or STAC object; a list of them; or None
Source = str | stac.Item
Opened = list[Scene] | Exception
Names = dict[object, str]

PATIENCE = 2  # seconds for which a scene that is slow to open holds up those that don't need it


def is_by_product(location: str) -> bool:
    """What a pattern must pass over: our outputs, a folder of them, and what a GIS leaves beside a raster."""
    if os.path.isdir(location) and not location.endswith(".zarr"):
        inside = [str(path) for path in Path(location).glob("[!.]*")]
        return bool(inside) and all(os.path.isfile(path) and is_by_product(path) for path in inside)
    if location.endswith(".json"):
        location = location.removesuffix(".json") + ".tif"
    return location.endswith((REPORT_SUFFIX, *SIDECARS)) or is_ours(location)


class Opener:
    """From what the user gave to scenes. A source that fails gives its exception, so that it fails alone."""

    def __init__(self, options: Options) -> None:
        self.options, self.ledger = options, Ledger()
        self._failed: dict[Source, Exception] = {}
        self._notes: tuple[str, ...] = ()

    @cached_property
    def _catalog(self) -> catalog.Catalog:
        return catalog.Catalog(self.options)

    def listed(
        self, given: Locations, passing_over: Sequence[Source] = (), keep_named: bool = False, quiet: bool = True
    ) -> tuple[list[Source], bool]:
        """Each source once, and whether a pattern, folder or catalogue stood for several."""
        typed = as_typed(given)
        found = [member for each in typed for member in (_members(each) if isinstance(each, str) else [each])]
        kept = found
        if len(typed) > 1 or found != typed:  # a shell's patterns arrive expanded, so any list is taken for one
            kept = [n for n in found if not isinstance(n, str) or (keep_named and n in typed) or not is_by_product(n)]
            if not kept:
                raise InputError(f"{redact(typed[0])} matches only outputs of msi-fill; to use one, give it alone")
            if len(kept) < len(found):
                say(f"Passing over {len(found) - len(kept)} files that are earlier outputs or sidecars", quiet)
            masks = set(map(identity, passing_over))
            kept = [each for each in kept if not isinstance(each, str) or identity(each) not in masks] or kept
        listed = [source for each in kept for source in self._items(each)]
        items = [source for source in listed if isinstance(source, stac.Item)]
        outside = set(items) - set(catalog.selected(items, self.options))
        if items and len(outside) == len(listed):
            raise InputError(f"none of the {len(items)} Items is of that period and collection")
        if outside:
            say(f"Passing over {len(outside)} Items of another area, period or collection", quiet)
        unique = {identity(source): source for source in reversed(listed) if source not in outside}
        return list(reversed(unique.values())), kept != typed or len(listed) > len(typed)

    def _items(self, given: Any) -> Sequence[Source]:
        if not stac.is_stac(given):
            return [given]
        try:
            if items := stac.read_items(given):
                return items
            raise InputError(f"{redact(given) if isinstance(given, str) else 'the input'} holds no Items")
        except InputError as error:
            if not isinstance(given, str):
                raise
            self._failed[given] = error
            return [given]

    def search_series(self) -> list[Source]:
        if self.options.aoi is None or self.options.dates is None:
            raise UsageError("--catalog needs a scene to find histories for, or --aoi and --dates to find a series")
        items, note = self._catalog.series()
        self._notes = (note,)
        return list(items)

    def search_histories(self, opened: dict[Source, Any], needed: bool) -> list[Source]:
        """What the catalogue has for the scenes, which are told of it. If it is `needed`, one that gets none fails."""
        found: list[Source] = []
        for source, dates in opened.items() if self.options.catalog is not None else ():
            for index, scene in enumerate(dates if isinstance(dates, list) else ()):
                try:
                    items, note = self._catalog.histories(scene)
                except InputError as error:
                    items, note = [], f"the catalogue gave no history: {error}"
                    opened[source] = error if needed else dates
                found += items
                dates[index] = replace(scene, notes=(*scene.notes, note))
        return list({identity(item): item for item in found}.values())

    def open(
        self, given: Sequence[Source], names: Names, history: bool = False, may_lag: Container[Source] = ()
    ) -> dict[Source, Opened | Future[Opened]]:
        """Remote sources open side by side. Of those that `may_lag`, one that stalls is left as a future."""

        def dates(source: Source) -> Opened:
            try:
                found = self._failed.get(source) or sources.open_dates(source, self.options, history)
                if source in may_lag and source in distant and isinstance(found, list):
                    self._touch(found[0])
            except Exception as error:
                return error
            if isinstance(found, list) and len(found) == 1:
                found = [replace(found[0], name=names[identity(source)], notes=(*found[0].notes, *self._notes))]
            return self.watched(found) if isinstance(found, list) else found

        distant = [source for source in given if not isinstance(source, str) or is_on_network(source)]
        futures = dict(zip(distant, remote.in_background(dates, distant, at_once=4), strict=True))
        opened: dict[Source, Opened | Future[Opened]] = {}
        try:
            for source in track(given, "opening", self.options.quiet or history):
                if source not in futures:
                    opened[source] = dates(source)
                elif wait([futures[source]], PATIENCE if source in may_lag else None).done:
                    opened[source] = futures[source].result()
                else:
                    opened[source] = futures[source]
        except BaseException:
            for future in futures.values():
                future.cancel()
            raise
        return opened

    def _touch(self, scene: Scene) -> None:
        """A server may give a file's header and then stall. The block that shows it is kept for the fill."""
        if self.options.scheduler is None:
            area = scene.grid.window if self.options.aoi is None else aoi_window(self.options.aoi, scene.grid)
            scene.read(area._replace(bottom=area.top + 1, right=area.left + 1), scene.spectral[:1])

    def open_pool(
        self, given: Sequence[Source], names: Names, own: Mapping[object, list[Scene]], is_pool: bool
    ) -> tuple[list[Scene], list[str]]:
        """The histories, and a warning for each that a pool can do without. The scenes' `own` are open already."""
        unique = {identity(source): source for source in given}
        opened = self.open([source for key, source in unique.items() if key not in own], names, history=True)
        pool, unreadable = [], []
        for key, source in unique.items():
            found: Any = own.get(key) or opened[source]
            exists = not isinstance(source, str) or is_remote(source) or os.path.exists(source)
            if isinstance(found, list):
                pool += found
            elif is_pool and isinstance(found, InputError) and exists:
                unreadable.append(found)
            else:
                raise found
        if unreadable and not pool:
            raise unreadable[0]
        return pool, [f"a history was left out: {error}" for error in unreadable]

    def watched(self, scenes: list[Scene]) -> list[Scene]:
        for scene in scenes:
            self.ledger.watch(scene)
        return scenes


def as_typed(given: Locations) -> list[Any]:
    """Paths as text, and STAC objects whole, though some of them can be iterated."""
    is_one = not isinstance(given, Iterable) or isinstance(given, str | Mapping) or hasattr(given, "to_dict")
    listed = [] if given is None else [given] if is_one else given
    return [os.path.expanduser(each) if isinstance(each, str | os.PathLike) else each for each in listed]


def _members(location: str) -> list[str]:
    found = expand(location)
    return [member for each in found for member in stac.documents_in(each) or sources.series_members(each) or [each]]


def identity(source: Source) -> object:
    """The same for every spelling of a path, and for links to it."""
    if isinstance(source, stac.Item):
        return source.identity
    return source if is_remote(source) else file_ids([Path(source)]) or source


def names_of(given: Sequence[Source]) -> Names:
    """By identity: a file's name or an Item's id, with what tells apart those that share one."""
    unique = {identity(source): source for source in given}
    files = {key: source for key, source in unique.items() if isinstance(source, str)}
    ids = {key: re.sub(r"[^\w.-]+", "_", str(unique[key])).strip("_.") for key in unique if key not in files}
    uses = Counter(map(str.casefold, ids.values()))
    ids = {
        key: n if uses[n.casefold()] == 1 and n else f"{n}_{zlib.crc32(str(key).encode()):08x}"
        for key, n in ids.items()
    }
    return dict(zip(files, input_names(list(files.values())), strict=True)) | ids


def label_of(source: Source, name: str) -> str:
    return source if isinstance(source, str) else beside(source.origin, name)


def beside(location: str, name: str) -> str:
    """One of a source's several dates, as if it were a file beside it."""
    folder = "" if is_remote(location) else os.path.dirname(location)
    return os.path.join(folder, re.sub(r"[^\w.-]+", "_", name).strip("_.") + ".tif")
