"""Grouping a run's inputs into series: which scenes share a grid, and which dates may help each."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from affine import Affine

from msi_fill import sources
from msi_fill.core.grid import Grid, Window
from msi_fill.core.naming import is_local_path, redact
from msi_fill.core.scene import Scene
from msi_fill.core.series import Acquisition, MaskScope, Series, Target, helpers
from msi_fill.engine.opening import Locations as Locations
from msi_fill.engine.opening import Opened, Opener, as_typed, beside, identity, label_of, names_of
from msi_fill.engine.request import AOI_MARGIN, MOST_HISTORIES, check_history_count
from msi_fill.errors import InputError, UsageError
from msi_fill.options import Options
from msi_fill.output.provenance import Ledger, Recipe, option_digests
from msi_fill.output.publish import FileId, file_ids
from msi_fill.sources import remote
from msi_fill.sources.align import GridMap, align, aoi_window, resample
from msi_fill.sources.layers import Unread


@dataclass(eq=False)
class Place:
    """One series of a run."""

    series: Series
    warnings: list[str]
    ledger: Ledger
    aoi: Any
    given: frozenset[int]  # the dates that were given as histories

    def recipe(self, target: Target | None, options: Options, cog: bool) -> Recipe:
        """What decides a target's output; or without one, any output that is made of the whole series."""
        dates, digests = self.series.acquisitions, option_digests(options, cog)
        if target is None:
            scenes = [self._print(date.scene) for date in dates]
            masks = [self._print(date.mask) if date.mask else "" for date in dates]
            return Recipe(self.ledger.joined(scenes), self.ledger.joined(masks) if any(masks) else None, [], digests)
        scene, mask = dates[target.date].scene, dates[target.date].mask
        former = {self._print(each): each for each in (scene, mask) if each}
        former |= {self._as_history(date): dates[date].scene for date in target.histories if date in self.given}
        histories = list(map(self._as_history, target.histories))
        from_format_1 = partial(self.ledger.by_format_1, former)
        return Recipe(self._print(scene), self._print(mask) if mask else None, histories, digests, from_format_1)

    def used(self, names: Sequence[str]) -> list[str]:
        """The fingerprints of the histories with these names."""
        positions = {acquisition.scene.name: index for index, acquisition in enumerate(self.series.acquisitions)}
        return [self._as_history(positions[name]) for name in names if name in positions]

    def scenes(self, target: Target | None = None) -> list[Scene]:
        """What is read for a target, or for the whole series, with the masks."""
        dates = self.series.acquisitions
        own = dates if target is None else [dates[n] for n in (target.date, *target.histories) if n < len(dates)]
        return [scene for date in own for scene in (date.scene, date.mask) if scene]

    def check_unchanged(self, target: Target | None) -> None:
        """Refuse to publish what was read from a file that has changed since it was opened."""
        self.ledger.check(self.scenes(target))

    def _as_history(self, index: int) -> str:
        date = self.series.acquisitions[index]
        if date.mask is None or date.mask_scope is MaskScope.TARGET:
            return self._print(date.scene)
        return self.ledger.joined([self._print(date.scene), self._print(date.mask)])

    def _print(self, scene: Scene) -> str:
        return self.ledger.fingerprint(scene, partial(self._part_read, scene.grid))

    def _part_read(self, grid: Grid) -> Window:
        own = self.series.template.grid
        area = own.window if self.aoi is None else aoi_window(self.aoi, own).grown(AOI_MARGIN).clipped(own.window)
        on_earth = grid.is_on_earth and own.is_on_earth
        return GridMap(grid, own).span(area).clipped(grid.window) if on_earth else grid.window


@dataclass(frozen=True)
class Member:
    """One scene of a run, or why it can't be filled."""

    location: str  # as it was given
    label: str  # the path that its output is named after
    place: Place | None = None
    target: Target | None = None
    error: Exception | None = None
    warnings: tuple[str, ...] = ()
    later: Callable[[], "Member"] | None = None  # of a scene that is still opening: waits, and gives the real member


@dataclass(frozen=True)
class Inputs:
    members: list[Member]  # in the order given
    is_batch: bool
    protected: frozenset[FileId]  # every local file that the run reads


def open_inputs(scenes: Locations, history: Locations, mask: Locations, options: Options, as_one: bool) -> Inputs:
    """`as_one` puts all dates into one series on one grid, as a cube or regular steps need.

    In a batch, or when given by a pattern or folder, the histories are a pool: most may be of other places, there may
    be any number, and one that can't be opened costs a warning. With no history, the dated scenes are the pool.
    """
    if options.catalog is None and not as_typed(scenes):
        raise UsageError("give a scene, or --catalog with --aoi and --dates")
    sources.check_options(options)
    opener = Opener(options)
    mask_sources, many_masks = opener.listed(mask)
    scene_sources, is_batch = opener.listed(scenes, passing_over=mask_sources, quiet=options.quiet)
    history_sources, is_pool = opener.listed(history, passing_over=mask_sources, keep_named=True)
    has_items = not all(isinstance(source, str) for source in (*scene_sources, *history_sources))
    if (options.dates, options.collection) != (None, None) and options.catalog is None and not has_items:
        raise UsageError("--dates and --collection choose among STAC Items; give --catalog, or Items as the scenes")
    is_batch |= len(scene_sources) != 1
    is_pool |= is_batch or as_one or options.catalog is not None
    scene_sources = scene_sources or opener.search_series()
    names = names_of([*history_sources, *scene_sources])

    # All are opened first, so that no output replaces a file that a later scene reads. A URL reads none.
    may_lag = is_batch and bool(history_sources) and not as_one and options.catalog is None
    lagging = {each for each in scene_sources if may_lag and isinstance(each, str) and each not in history_sources}
    opened = opener.open(scene_sources, names, may_lag=lagging)
    for error in opened.values():
        if isinstance(error, UsageError) and not is_batch:
            raise error
    found = opener.search_histories(opened, needed=not history_sources) if as_typed(scenes) else []
    own = {identity(source): dates for source, dates in opened.items() if isinstance(dates, list)}
    pool, unreadable = opener.open_pool([*history_sources, *found], names_of(found) | names, own, is_pool)
    is_pool |= len(pool) > len(history_sources)
    targets = [scene for dates in own.values() for scene in dates]
    late = [_stand_in(str(each), names[identity(each)]) for each in opened if isinstance(opened[each], Future)]
    if targets:
        sources.check_options(options, [*targets, *late, *pool])
    masks = [each for source in mask_sources for each in opener.watched(sources.open_masks(source, options))]

    by_date, several = many_masks or len(mask_sources) > 1 or len(masks) > 1, len(targets) + len(late) > 1
    grouping = _Grouping(targets, pool, masks, by_date, several, options, is_pool, as_one, opener.ledger, unreadable)
    placed = grouping.members()
    members = []
    for source, dates in opened.items():
        location, label = str(source), label_of(source, names[identity(source)])
        if isinstance(dates, Future):
            members.append(Member(location, label, later=partial(_arrival, location, dates, grouping)))
        elif isinstance(dates, Exception):
            members.append(Member(location, label, error=dates))
        for scene in dates if isinstance(dates, list) else ():
            label = label if len(dates) == 1 else beside(location, scene.name)  # type: ignore[arg-type]
            members.append(replace(placed[id(scene)], location=location, label=label))
    named = [getattr(source, "origin", source) for source in (*scene_sources, *history_sources)]
    paths = [Path(value) for value in (*named, options.aoi, *options.stages[2].values()) if is_local_path(value)]
    read = {part.files for scene in (*targets, *pool, *masks) for part in (scene, scene.layer) if part}
    return Inputs(members, is_batch or len(members) > 1, file_ids(chain(paths, *read)))


def _stand_in(location: str, name: str) -> Scene:
    return Scene(name, Grid(1, 1, Affine.identity(), None), (), np.dtype("uint8"), None, Unread(), location=location)


def _arrival(location: str, opening: Future[Opened], grouping: "_Grouping") -> Member:
    try:
        if isinstance(found := remote.result(opening), Exception):
            raise found
        if len(found) > 1:
            raise InputError(f"{redact(location)} holds several dates, and its server was slow; fill it by itself")
        [member] = replace(grouping, targets=found).members().values()
        return replace(member, location=location, label=location)
    except Exception as error:
        return Member(location, location, error=error)


@dataclass
class _Grouping:
    targets: list[Scene]
    pool: list[Scene]
    masks: list[Scene]
    masks_by_date: bool
    several: bool  # targets, with those that are still opening
    options: Options
    is_pool: bool
    as_one: bool
    ledger: Ledger
    warnings: list[str]

    def members(self) -> dict[int, Member]:
        """By the id of each target."""
        if self.masks_by_date and self.targets and not any(map(self._own_mask, (*self.targets, *self.pool))):
            raise InputError("no mask pairs with a scene; name each by its scene's date, or after its scene")
        by_grid: dict[Grid, list[Scene]] = defaultdict(list)
        for scene in self.targets:
            by_grid[scene.grid].append(scene)
        groups = list(by_grid.values())
        if self.as_one:  # on the commonest grid
            groups = [[scene for group in sorted(groups, key=len, reverse=True) for scene in group]] if groups else []
        return {key: member for group in groups for key, member in self._place(group).items()}

    @property
    def _fills_itself(self) -> bool:
        return not self.pool or self.options.resamples

    def _place(self, group: list[Scene]) -> dict[int, Member]:
        offered = [*self.pool, *(s for s in self.targets if self._fills_itself and s.date is not None)]
        grid = _covering(group, self.options.aoi) if self.as_one else group[0].grid
        if self.is_pool or self._fills_itself:
            offered = [scene for scene in offered if _overlaps(scene.grid, grid)]
        scenes = list({id(scene): scene for scene in (*group, *offered)}.values())
        position = {id(scene): index for index, scene in enumerate(scenes)}
        among = list(dict.fromkeys(position[id(scene)] for scene in offered))
        members, targets = {}, {}
        for index in range(len(scenes) if self.options.resamples else len(group)):
            try:
                targets[index] = self._target(scenes, index, among)
            except (InputError, UsageError) as error:
                members[id(scenes[index])] = Member("", "", error=error)
        acquisitions = [self._acquisition(scene, index < len(group)) for index, scene in enumerate(scenes)]
        is_pool = self.is_pool or self._fills_itself
        if grid != group[0].grid:
            acquisitions[0] = replace(acquisitions[0], scene=resample(group[0], grid))
        series = Series(acquisitions, list(targets.values()), self.as_one, is_pool)
        given = frozenset(position[id(scene)] for scene in self.pool if id(scene) in position)
        place = Place(series, self.warnings, self.ledger, self.options.aoi, given)
        for index, target in targets.items():
            own = ["the only history of this place is the scene itself, so none was used"] * (
                bool(self.pool) and among == [index]
            )
            if not self.pool and scenes[index].date is None and len(scenes) > 1:
                own.append("it has no date, so the other scenes don't help it; name them with --history")
            if self.masks_by_date and not acquisitions[index].mask:
                own.append("no mask pairs with it by date or name")
            members[id(scenes[index])] = Member("", "", place, target, warnings=tuple(own))
        return members

    def _target(self, scenes: Sequence[Scene], index: int, among: Sequence[int]) -> Target:
        scene, max_days = scenes[index], self.options.max_days
        if self._fills_itself:
            return Target(index, () if scene.date is None else helpers(scenes, index, among, max_days))
        others = [other for other in among if other != index]
        if self.options.catalog is not None:  # found for another scene of the batch, this is the scene itself
            others = [other for other in others if _day(scenes[other]) != _day(scene) or scene.date is None]
        if not among:
            raise InputError(f"no history overlaps {scene.name}; add another date of this place with --history")
        if not others and not self.is_pool:
            raise InputError(f"{scene.name} is its own history; give another date of the same place")
        if not self.is_pool:
            check_history_count(len(others))
        if max_days is not None or len(others) > MOST_HISTORIES:
            return Target(index, helpers(scenes, index, others, max_days)[:MOST_HISTORIES])
        return Target(index, tuple(others))

    def _acquisition(self, scene: Scene, is_target: bool) -> Acquisition:
        if self.masks_by_date:
            return Acquisition(scene, self._own_mask(scene))
        if not (self.masks and (is_target or not self.pool)):
            return Acquisition(scene)
        shared = MaskScope.TARGET if self.pool else MaskScope.SERIES
        return Acquisition(scene, self.masks[0], shared if self.several else MaskScope.DATE)

    def _own_mask(self, scene: Scene) -> Scene | None:
        """The mask of the scene's name, time or day, among those that cover it."""
        for key in (_stem, _time, _day):
            if found := [m for m in self.masks if key(m) == key(scene) is not None and _overlaps(m.grid, scene.grid)]:
                found = [mask for mask in found if _covers_same(mask, scene)] if len(found) > 1 else found
                if len(found) == 1:
                    return found[0]
                raise InputError(f"several masks pair with {scene.name}; give a pattern that matches one for each date")
        return None


def _covering(scenes: Sequence[Scene], aoi: Any) -> Grid:
    """The first scene's grid, extended over what the others show of an area that lies across several tiles."""
    grid = scenes[0].grid
    window = grid.window
    for other in {scene.grid for scene in scenes if aoi is not None and grid.is_on_earth} - {grid}:
        with suppress(InputError):  # it lies outside the area
            if other.is_on_earth:
                span = GridMap(grid, other).span(aoi_window(aoi, other))  # which ends a pixel late
                window = window.joined(span._replace(bottom=span.bottom - 1, right=span.right - 1))
    return grid if window == grid.window else grid.crop(window)


def _stem(scene: Scene) -> str | None:
    """A file's name, less the words by which people tell a mask from its scene."""
    words = re.split(r"[\W_]+", Path(scene.location or scene.name).stem.lower())
    kept = [word for word in words if not re.fullmatch(r"(cloud|f)?masks?|clouds?|gaps?|scl|qa|scenes?|ima?ge?", word)]
    return " ".join(kept) if kept and Path(scene.location).name == Path(scene.name).name else None


def _time(scene: Scene) -> object:
    return scene.date


def _day(scene: Scene) -> object:
    return None if scene.date is None else scene.date.astype("M8[D]")


def _covers_same(mask: Scene, scene: Scene) -> bool:
    corners = [(each.grid.crs, each.grid.transform.c, each.grid.transform.f) for each in (mask, scene)]
    return corners[0] == corners[1] and (None in (mask.date, scene.date) or _day(mask) == _day(scene))


@lru_cache(4096)
def _overlaps(other: Grid, grid: Grid) -> bool:
    try:
        return other == grid or align(Scene("", other, (), np.dtype("uint8"), None, Unread()), grid) is not None
    except InputError:  # one of the two has no georeference, and their shapes differ
        return False
