"""Opening a run's files, and grouping them into series: which scenes share a grid, and which dates may help each."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from msi_fill import sources
from msi_fill.core.grid import Grid
from msi_fill.core.naming import Location, as_list, expand, input_names, is_local_path, is_remote
from msi_fill.core.scene import Scene
from msi_fill.core.series import Acquisition, MaskScope, Series, Target, helpers
from msi_fill.engine.request import MOST_HISTORIES, check_history_count
from msi_fill.errors import InputError, UsageError
from msi_fill.options import Options
from msi_fill.output.provenance import Recipe, fingerprint, is_ours, option_digests
from msi_fill.output.publish import REPORT_SUFFIX, SIDECARS, FileId, file_ids
from msi_fill.progress import say, track
from msi_fill.sources.align import align
from msi_fill.sources.layers import Unread
from msi_fill.sources.radiometry import check_names

Locations = Location | Iterable[Location] | None


@dataclass(eq=False)
class Place:
    """One series of a run."""

    series: Series
    warnings: list[str]
    _prints: dict[int, str] = field(default_factory=dict)

    def fingerprint(self, date: int) -> str:
        if date not in self._prints:
            self._prints[date] = fingerprint(self.series.acquisitions[date].scene)
        return self._prints[date]

    def recipe(self, target: Target | None, options: Options, cog: bool) -> Recipe:
        """What decides a target's output; or without one, any output that is made of the whole series."""
        if target is None:
            dates = list(map(self.fingerprint, range(len(self.series.acquisitions))))
            masks = [fingerprint(each.mask) for each in self.series.acquisitions if each.mask]
            return Recipe(" ".join(dates), " ".join(masks) or None, [], option_digests(options, cog))
        mask, histories = self.series.acquisitions[target.date].mask, list(map(self.fingerprint, target.histories))
        return Recipe(
            self.fingerprint(target.date), mask and fingerprint(mask), histories, option_digests(options, cog)
        )

    def used(self, names: Sequence[str]) -> list[str]:
        """The fingerprints of the dates with these names."""
        positions = {acquisition.scene.name: index for index, acquisition in enumerate(self.series.acquisitions)}
        return [self.fingerprint(positions[name]) for name in names if name in positions]

    def scenes(self) -> list[Scene]:
        return [scene for each in self.series.acquisitions for scene in (each.scene, each.mask) if scene]


@dataclass(frozen=True)
class Member:
    """One scene of a run, or why it can't be filled."""

    location: str  # as it was given
    label: str  # the path that its output is named after
    place: Place | None = None
    target: Target | None = None
    error: Exception | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Inputs:
    members: list[Member]  # in the order given
    is_batch: bool
    protected: frozenset[FileId]  # every local file that the run reads


def is_by_product(location: str) -> bool:
    """What a pattern must pass over: our outputs, a folder of them, and what a GIS leaves beside a raster."""
    if os.path.isdir(location) and not location.endswith(".zarr"):
        inside = [str(path) for path in Path(location).glob("[!.]*")]
        return bool(inside) and all(os.path.isfile(path) and is_by_product(path) for path in inside)
    return location.endswith((REPORT_SUFFIX, *SIDECARS)) or is_ours(location)


def open_inputs(scenes: Locations, history: Locations, mask: Locations, options: Options, as_one: bool) -> Inputs:
    """`as_one` puts all dates into one series on one grid, as a cube or regular steps need.

    In a batch, or when given by a pattern or folder, the histories are a pool: most may be of other places, there may
    be any number, and one that can't be opened costs a warning. With no history, the dated scenes are the pool.
    """
    mask_locations, many_masks = _listed(mask)
    scene_locations, is_batch = _listed(scenes, passing_over=mask_locations, quiet=options.quiet)
    history_locations, _ = _listed(history, passing_over=mask_locations, keep_named=True)
    is_pool = is_batch or as_one or history_locations != as_list(history)
    identities = {_identity(location): location for location in (*history_locations, *scene_locations)}
    names = dict(zip(identities, input_names(list(identities.values())), strict=True))

    def open_dates(location: str, is_history: bool) -> list[Scene] | Exception:
        try:
            found = sources.open_dates(location, options, is_history)
        except Exception as error:
            if isinstance(error, UsageError) and not is_batch:
                raise
            return error
        return found if len(found) > 1 else [replace(found[0], name=names[_identity(location)])]

    # All are opened first, so that no output replaces a file that a later scene reads.
    opened = {location: open_dates(location, False) for location in track(scene_locations, "opening", options.quiet)}
    own = {_identity(location): found for location, found in opened.items() if isinstance(found, list)}
    pool, unreadable = [], []
    for location in history_locations:
        found = own.get(_identity(location)) or open_dates(location, True)
        if isinstance(found, list):
            pool += found
            is_pool |= len(found) > 1
        elif is_pool and isinstance(found, InputError) and (is_remote(location) or os.path.exists(location)):
            unreadable.append(found)
        else:
            raise found
    if unreadable and not pool:
        raise unreadable[0]
    targets = [scene for found in own.values() for scene in found]
    if targets:
        check_names(options.offset, [*targets, *pool])
    masks = [found for location in mask_locations for found in sources.open_masks(location, options)]

    grouping = _Grouping(targets, pool, masks, many_masks or len(masks) > 1, options, is_pool, as_one)
    placed = grouping.members([f"a history was left out: {error}" for error in unreadable])
    members = []
    for location, found in opened.items():
        if isinstance(found, Exception):
            members.append(Member(location, location, error=found))
        for scene in found if isinstance(found, list) else ():
            label = location if len(found) == 1 else _date_label(location, scene)  # type: ignore[arg-type]
            members.append(replace(placed[id(scene)], location=location, label=label))
    named = [*scene_locations, *history_locations, options.aoi, *options.stages[2].values()]
    paths = [Path(value) for value in named if is_local_path(value)]
    paths += [path for scene in (*targets, *pool, *masks) for path in sources.input_files(scene)]
    return Inputs(members, is_batch or len(members) > 1, file_ids(paths))


def _listed(
    given: Locations, passing_over: Sequence[str] = (), keep_named: bool = False, quiet: bool = True
) -> tuple[list[str], bool]:
    """The locations, and whether they are several. A shell's patterns arrive expanded, so any list is taken for one."""
    typed = as_list(given)
    found = [member for location in expand(typed) for member in sources.series_members(location) or [location]]
    if len(typed) <= 1 and found == typed:
        return found, False
    masks = set(map(_identity, passing_over))
    kept = [each for each in found if (keep_named and each in typed) or not is_by_product(each)]
    if not kept:
        raise InputError(f"{typed[0]} matches only outputs of msi-fill; to use one, give it alone")
    if len(kept) < len(found):
        say(f"Passing over {len(found) - len(kept)} files that are earlier outputs or sidecars", quiet)
    return [each for each in kept if _identity(each) not in masks] or kept, True


def _identity(location: str) -> object:
    """The same for every spelling of a path, and for links to it."""
    return location if is_remote(location) else file_ids([Path(location)]) or location


def _date_label(location: str, scene: Scene) -> str:
    """One of a source's several dates, as if it were a file beside it."""
    return os.path.join(os.path.dirname(location), re.sub(r"[^\w.-]+", "_", scene.name).strip("_.") + ".tif")


@dataclass
class _Grouping:
    targets: list[Scene]
    pool: list[Scene]
    masks: list[Scene]
    masks_by_date: bool
    options: Options
    is_pool: bool
    as_one: bool

    def members(self, warnings: list[str]) -> dict[int, Member]:
        """By the id of each target."""
        if self.masks_by_date and self.targets and not any(map(self._own_mask, (*self.targets, *self.pool))):
            raise InputError("no mask pairs with a scene; name each by its scene's date, or after its scene")
        by_grid: dict[Grid, list[Scene]] = defaultdict(list)
        for scene in self.targets:
            by_grid[scene.grid].append(scene)
        groups = list(by_grid.values())
        if self.as_one:  # on the commonest grid
            groups = [[scene for group in sorted(groups, key=len, reverse=True) for scene in group]] if groups else []
        return {key: member for group in groups for key, member in self._place(group, warnings).items()}

    @property
    def _fills_itself(self) -> bool:
        return not self.pool or self.options.resamples

    def _place(self, group: list[Scene], warnings: list[str]) -> dict[int, Member]:
        offered = [*self.pool, *(s for s in self.targets if self._fills_itself and s.date is not None)]
        if self.is_pool or self._fills_itself:
            offered = [scene for scene in offered if _overlaps(scene.grid, group[0].grid)]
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
        place = Place(Series(acquisitions, list(targets.values()), self.as_one, is_pool), warnings)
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
        return Acquisition(scene, self.masks[0], shared if len(self.targets) > 1 else MaskScope.DATE)

    def _own_mask(self, scene: Scene) -> Scene | None:
        """The mask of the scene's name, time or day, among those that cover it."""
        for key in (_stem, _time, _day):
            if found := [m for m in self.masks if key(m) == key(scene) is not None and _overlaps(m.grid, scene.grid)]:
                found = [mask for mask in found if _covers_same(mask, scene)] if len(found) > 1 else found
                if len(found) == 1:
                    return found[0]
                raise InputError(f"several masks pair with {scene.name}; give a pattern that matches one for each date")
        return None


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
