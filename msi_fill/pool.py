"""Opening a run's inputs, and choosing each scene's histories among those offered."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from msi_fill.errors import InputError
from msi_fill.io.destination import REPORT_SUFFIX, file_ids
from msi_fill.io.sources import input_files, open_mask, open_scene
from msi_fill.io.staging import SIDECARS
from msi_fill.io.warp import align
from msi_fill.naming import Location, as_list, expand, input_names, is_pattern, is_remote, redact
from msi_fill.options import Options
from msi_fill.provenance import fingerprint, is_ours
from msi_fill.scene import Scene

POOL_SHORTLIST = 64  # the most histories that the engine takes for one scene


@dataclass(frozen=True)
class Inputs:
    location: str
    scene: Scene
    histories: list[Scene]
    mask: Scene | None
    fingerprints: dict[str, str]  # of the histories, by name
    warnings: list[str]


def is_by_product(location: str) -> bool:
    """What a pattern must pass over: our own outputs, and the files that GIS software leaves beside a raster."""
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
        self._mask = None if mask is None else _named(open_mask(as_list(mask)[0]))
        self._histories: dict[str, Scene] = {}
        self._unreadable: dict[str, InputError] = {}
        self._fingerprint = cache(lambda location: fingerprint(self._histories[location]))
        for location, name in zip(self._locations, input_names(self._locations), strict=True):
            try:
                self._histories[location] = replace(self.open(location), name=name)
            except InputError as error:
                if not self._is_pool or not (is_remote(location) or os.path.exists(location)):
                    raise
                self._unreadable[location] = error
        if self._unreadable and not self._histories:
            raise next(iter(self._unreadable.values()))

    def open(self, location: str) -> Scene:
        return _named(open_scene(location, bands=self._options.bands, resolution=self._options.resolution))

    def files(self) -> list[Path]:
        """Every local file that the histories, the mask and the options lead to."""
        opened = [*self._histories.values(), *filter(None, [self._mask])]
        named = [*self._locations, self._options.aoi, *self._options.set.values()]
        paths = [Path(value) for value in named if isinstance(value, str | os.PathLike) and os.path.exists(value)]
        return paths + [path for scene in opened for path in input_files(scene)]

    def inputs(self, location: str, scene: Scene) -> Inputs:
        others = [other for other in self._histories if not _is_same(other, location)]
        if self._histories and not others:
            raise InputError(f"{scene.name} is its own history; give another date of the same place")
        if self._is_pool and others:
            others = self._shortlist(scene, others)
        histories = [self._histories[other] for other in others]
        if scene.name in (history.name for history in histories):
            scene = replace(scene, name=input_names([location, *others])[0])
        fingerprints = {
            history.name: self._fingerprint(other) for other, history in zip(others, histories, strict=True)
        }
        warnings = [f"a history was left out: {error}" for error in self._unreadable.values()]
        return Inputs(location, scene, histories, self._mask, fingerprints, warnings)

    def _shortlist(self, scene: Scene, locations: Sequence[str]) -> list[str]:
        matches = [location for location in locations if _overlaps(self._histories[location], scene)]
        if not matches:
            raise InputError(f"no history overlaps {scene.name}; add another date of this place with --history")
        if len(matches) > POOL_SHORTLIST:
            matches.sort(key=lambda location: _days_apart(self._histories[location], scene))
        return matches[:POOL_SHORTLIST]


def _named(scene: Scene) -> Scene:
    return replace(scene, name=redact(scene.name))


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
