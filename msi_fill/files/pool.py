"""Opening a run's inputs, and choosing each scene's histories among those offered."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from msi_fill.core.naming import Location, as_list, expand, input_names, is_local_path, is_pattern, is_remote
from msi_fill.core.scene import Scene
from msi_fill.engine.order import MOST_HISTORIES
from msi_fill.errors import InputError
from msi_fill.options import Options
from msi_fill.output.provenance import Recipe, fingerprint, is_ours, option_digests
from msi_fill.output.publish import REPORT_SUFFIX, SIDECARS, FileId, file_ids
from msi_fill.sources import input_files, open_mask, open_scene, radiometry
from msi_fill.sources.align import align


@dataclass(frozen=True)
class Inputs:
    location: str
    scene: Scene
    histories: list[Scene]
    mask: Scene | None
    fingerprints: dict[str, str]  # of the histories, by name
    warnings: list[str]

    def recipe(self, options: Options, cog: bool) -> Recipe:
        mask = fingerprint(self.mask) if self.mask else None
        return Recipe(fingerprint(self.scene), mask, list(self.fingerprints.values()), option_digests(options, cog))

    def scenes(self) -> list[Scene]:
        return [scene for scene in (self.scene, *self.histories, self.mask) if scene]


def is_by_product(location: str) -> bool:
    """What a pattern must pass over: our outputs, a folder of them, and what a GIS leaves beside a raster."""
    if os.path.isdir(location):
        inside = [str(path) for path in Path(location).glob("[!.]*")]
        return bool(inside) and all(os.path.isfile(path) and is_by_product(path) for path in inside)
    return location.endswith((REPORT_SUFFIX, *SIDECARS)) or is_ours(location)


class Pool:
    """The histories and the mask of a run, opened once.

    For a `batch`, or when given by a pattern, the histories are a pool: most may be of other places, there may be any
    number, and one that can't be opened costs a warning. Otherwise each is meant for the scene, and must open.
    """

    def __init__(
        self, history: Location | Iterable[Location] | None, mask: Location | None, options: Options, batch: bool
    ) -> None:
        given = as_list(history)
        self._options = options
        self._is_pool = batch or any(map(is_pattern, given))
        self._locations = [found for found in expand(given) if found in given or not is_by_product(found)]
        if given and not self._locations:
            raise InputError(f"{given[0]} matches only outputs of msi-fill; a pattern never takes those as histories")
        self._mask = None if mask is None else open_mask(mask)
        self._histories: dict[str, Scene] = {}
        self._unreadable: dict[str, InputError] = {}
        self._fingerprint = cache(lambda location: fingerprint(self._histories[location]))
        for location, name in zip(self._locations, input_names(self._locations), strict=True):
            try:
                self._histories[location] = replace(self.open(location, history=True), name=name)
            except InputError as error:
                if not self._is_pool or not (is_remote(location) or os.path.exists(location)):
                    raise
                self._unreadable[location] = error
        if self._unreadable and not self._histories:
            raise next(iter(self._unreadable.values()))

    def open(self, location: str, history: bool = False) -> Scene:
        return open_scene(location, bands=self._options.bands, resolution=self._options.resolution, history=history)

    def protect(self, scenes: Sequence[Scene]) -> frozenset[FileId]:
        """Every local file that the scenes, the histories, the mask and the options lead to."""
        opened = [*scenes, *self._histories.values(), *filter(None, [self._mask])]
        named = [*self._locations, self._options.aoi, *self._options.stages[2].values()]
        paths = [Path(value) for value in named if is_local_path(value)]
        return file_ids(paths + [path for scene in opened for path in input_files(scene)])

    def check_offsets(self, scenes: Sequence[Scene]) -> None:
        if scenes:
            radiometry.check_names(self._options.offset, [*scenes, *self._histories.values()])

    def inputs(self, location: str, scene: Scene) -> Inputs:
        others = [other for other in self._histories if not _is_same(other, location)]
        in_pool = len(others) < len(self._histories)
        warnings = [f"a history was left out: {error}" for error in self._unreadable.values()]
        if self._is_pool:
            others = self._shortlist(scene, others)
        if self._histories and not others:
            if not in_pool:
                raise InputError(f"no history overlaps {scene.name}; add another date of this place with --history")
            if not self._is_pool:
                raise InputError(f"{scene.name} is its own history; give another date of the same place")
            warnings.append("the only history of this place is the scene itself, so none was used")
        histories = [self._histories[other] for other in others]
        if scene.name in (history.name for history in histories):
            scene = replace(scene, name=input_names([location, *others])[0])
        fingerprints = {
            history.name: self._fingerprint(other) for other, history in zip(others, histories, strict=True)
        }
        return Inputs(location, scene, histories, self._mask, fingerprints, warnings)

    def _shortlist(self, scene: Scene, locations: Sequence[str]) -> list[str]:
        matches = [location for location in locations if _overlaps(self._histories[location], scene)]
        if len(matches) > MOST_HISTORIES:
            matches.sort(key=lambda location: _days_apart(self._histories[location], scene))
        return matches[:MOST_HISTORIES]


def _is_same(one: str, other: str) -> bool:
    if is_remote(one) or is_remote(other):
        return one == other
    return file_ids([Path(one)]) == file_ids([Path(other)]) != frozenset() or one == other


def _overlaps(history: Scene, scene: Scene) -> bool:
    try:
        return align(history, scene.grid) is not None
    except InputError:  # one of the two has no georeference, and their shapes differ
        return False


def _days_apart(history: Scene, scene: Scene) -> float:
    if history.date is None or scene.date is None:
        return np.inf
    return float(abs(history.date - scene.date) / np.timedelta64(1, "D"))
