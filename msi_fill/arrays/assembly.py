"""Running the engine's plans, and joining their windows into whole arrays."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from itertools import groupby
from typing import Any

import dask.array as da
import numpy as np

from msi_fill import methods
from msi_fill.arrays.stack import Stack
from msi_fill.core.grid import Grid
from msi_fill.core.result import QUALITY_LAYERS, Summary
from msi_fill.core.scene import Scene
from msi_fill.engine import pipeline
from msi_fill.engine.runner import Runner, start_runner
from msi_fill.engine.tasks import task
from msi_fill.errors import UsageError
from msi_fill.methods.base import Method
from msi_fill.options import Options
from msi_fill.progress import say, track
from msi_fill.sources import open_mask, open_scene

Given = Stack | str | os.PathLike


@dataclass(frozen=True)
class Result:
    """One filled date: NumPy arrays and a Summary, or Dask arrays and a task that gives it."""

    grid: Grid
    bands: list[int]
    values: Any
    valid: Any
    quality: Any
    summary: Any


@dataclass(frozen=True)
class Run:
    """One call from Python."""

    options: Options
    method: Method
    runner: Runner | None  # None leaves the work as a graph

    @property
    def _in_graph(self) -> bool:
        return self.runner is None or self.options.scheduler is not None

    def scene(self, stack: Stack) -> Scene:
        return stack.image(self.options.bands, history=False, in_graph=self._in_graph)

    def history(self, given: Given) -> Scene:
        if isinstance(given, Stack):
            return given.image(self.options.bands, history=True, in_graph=self._in_graph)
        return open_scene(given, bands=self.options.bands, resolution=self.options.resolution, history=True)

    def mask(self, given: Given | None) -> Scene | None:
        if given is None:
            return None
        return given.mask(self._in_graph) if isinstance(given, Stack) else open_mask(given)

    def fill(self, scene: Scene, histories: Sequence[Scene], mask: Scene | None, dates: dict | None = None) -> Result:
        """Fill one date. The dates of a cube share `dates`, and one that can't be filled is no error."""
        in_cube = dates is not None
        # The bars of dates that run side by side would overwrite one another.
        options = replace(self.options, quiet=True) if in_cube and self.method.quick else self.options
        plan = pipeline.plan(scene, histories, mask, options, self.runner, dates=dates, lenient=in_cube)
        tell = _Teller(self.options.quiet, in_cube)
        return _deferred(plan, scene, tell) if self.runner is None else _computed(plan, scene, self.runner, tell)


@contextmanager
def start(keywords: dict[str, Any], lazy: bool) -> Iterator[Run]:
    known = [field.name for field in fields(Options)]
    if unknown := [name for name in keywords if name not in known]:
        likely = get_close_matches(unknown[0], known, 1) or known
        raise UsageError(f"fill() has no option {unknown[0]}; try {', '.join(likely)}")
    options = Options(**keywords)
    method = methods.build(*options.stages)  # wrong usage is reported before wrong data
    if lazy:
        yield Run(options, method, None)
    else:
        with start_runner(options) as runner:
            yield Run(options, method, runner)


def listed(history: Any) -> list[Any]:
    """One history, several or none, as a list."""
    if history is None:
        return []
    return list(history) if isinstance(history, list | tuple | Iterator) else [history]


def is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


@dataclass(frozen=True)
class _Teller:
    quiet: bool
    brief: bool

    def finish(self, summary: Summary, counts: Iterable[Counter[str]]) -> Summary:
        """The summary with its counts, which is also printed."""
        summary = summary.finished(sum(counts, Counter[str]()))
        own = {summary.scene: summary.radiometry[summary.scene]}
        told = replace(summary, radiometry=own, histories=[], dropped={}, self_check=None) if self.brief else summary
        say("\n".join(told.lines()), self.quiet)
        return summary


def _computed(plan: pipeline.Plan, scene: Scene, runner: Runner, tell: _Teller) -> Result:
    shape = (len(plan.bands), *plan.grid.window.shape)
    values, valid = np.empty(shape, scene.dtype), np.empty(shape, bool)
    quality = np.empty((len(QUALITY_LAYERS), *shape[1:]), np.float32)
    counts = []
    windows = runner.stream(map(plan.task, plan.windows), serial=plan.serial)
    for filled in track(windows, f"Filling {scene.name}", tell.quiet or tell.brief, len(plan.windows)):
        part = (slice(None), *filled.window.within())
        values[part], valid[part], quality[part] = filled.values, filled.valid, filled.quality
        counts.append(filled.counts)
    return Result(plan.grid, plan.bands, values, valid, quality, tell.finish(plan.summary, counts))


def _deferred(plan: pipeline.Plan, scene: Scene, tell: _Teller) -> Result:
    tasks = {window: plan.task(window) for window in plan.windows}

    def mosaic(field: str, layers: int, dtype: Any) -> da.Array:
        def chunk(window: Any) -> da.Array:
            return da.from_delayed(task(getattr, tasks[window], field), (layers, *window.shape), dtype)

        return da.block([list(map(chunk, row)) for _, row in groupby(plan.windows, lambda window: window.top)])

    values, valid = mosaic("values", len(plan.bands), scene.dtype), mosaic("valid", len(plan.bands), bool)
    quality = mosaic("quality", len(QUALITY_LAYERS), np.float32)
    summary = task(tell.finish, plan.summary, [task(getattr, filled, "counts") for filled in tasks.values()])
    return Result(plan.grid, plan.bands, values, valid, quality, summary)


def error_ratios(summary: Summary, names: Sequence[str]) -> np.ndarray:
    """For each band, what `error90` is multiplied by to give that band's own bound."""
    ratios = summary.self_check.band_error_ratio if summary.self_check else {}
    return np.array([ratios.get(name, 1) for name in names], np.float32)
