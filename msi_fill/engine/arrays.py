"""Filling arrays: a series from NumPy, Dask or xarray objects, and its windows joined into arrays, now or lazily."""

import os
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from msi_fill import sources
from msi_fill.core.result import QUALITY_LAYERS, Summary, table
from msi_fill.core.scene import Scene
from msi_fill.core.series import Acquisition, FilledArrays, MaskScope, Series, Target, helpers
from msi_fill.engine import pipeline, resample
from msi_fill.engine.executor import Executor, one_blas_thread, start_executor
from msi_fill.engine.fill import Plan, fill_window
from msi_fill.engine.request import MOST_HISTORIES, check_history_count
from msi_fill.errors import InputError, UsageError
from msi_fill.options import Options
from msi_fill.progress import say, track
from msi_fill.sources.align import at_resolution
from msi_fill.sources.arrays import Stack, is_lazy, is_on_cluster


def listed(history: Any) -> list[Any]:
    """One history, several or none, as a list."""
    if history is None:
        return []
    return list(history) if isinstance(history, list | tuple | Iterator) else [history]


def is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def series_of(
    scenes: Sequence[Scene],
    histories: Sequence[Sequence[Scene]],
    masks: Sequence[Scene],
    options: Options,
    is_cube: bool,
    masks_by_date: bool = True,
) -> Series:
    """`histories` holds the dates of each source that was given. A cube with none fills itself."""
    pool = [scene for dates in histories for scene in dates]
    everything = [*(at_resolution(scene, options.resolution) for scene in scenes), *pool]
    sources.check_options(options, everything)
    if options.resamples and not is_cube:
        raise UsageError("every and at need an object with a `time` dimension")
    scope = MaskScope.DATE if masks_by_date or not is_cube else MaskScope.SERIES
    paired = list(masks) if masks_by_date else list(masks) * len(scenes)
    acquisitions = [
        Acquisition(scene, paired[index] if index < len(paired) else None, scope)
        for index, scene in enumerate(everything)
    ]
    is_pool = is_cube or len(pool) > len(histories)
    own, given = range(len(scenes)), range(len(scenes), len(everything))
    if options.resamples or (is_cube and not pool):
        dates = range(len(everything))
        targets = [Target(date, helpers(everything, date, dates, options.max_days)) for date in dates]
    elif is_pool or options.max_days is not None:
        targets = [Target(date, helpers(everything, date, given, options.max_days)[:MOST_HISTORIES]) for date in own]
    else:  # a list is kept in the caller's order
        check_history_count(len(pool))
        targets = [Target(0, tuple(given))]
    return Series(acquisitions, targets, is_cube, is_pool)


def fill_series(series: Series, options: Options, inputs: Sequence[Any]) -> FilledArrays:
    """The result is lazy if any of the `inputs`, which the series was made from, is."""
    checked = pipeline.check_series(series, options)
    for target in series.targets:
        checked.check(target)
    if any(map(is_lazy, inputs)):
        # Only a task's own thread can wait for a cluster's data without blocking its worker.
        return _deferred(checked, 1 if any(map(is_on_cluster, inputs)) else options.workers)
    with start_executor(options) as executor:
        return _computed(pipeline.screen(checked, executor), executor)


def _computed(screened: pipeline.Screened, executor: Executor) -> FilledArrays:
    request, targets = screened.request, screened.series.targets
    scene = screened.prepared.dates[targets[0].date].scene
    shape = (len(targets), len(request.bands(scene)), *request.output.shape)
    values, valid = np.empty(shape, scene.dtype), np.empty(shape, bool)
    quality = np.empty((len(targets), len(QUALITY_LAYERS), *shape[2:]), np.float32)

    def fill(index: int) -> Summary:
        plan, counts = _plan(targets[index], executor, screened), Counter[str]()
        with closing(pipeline.fill(screened, plan, executor)) as windows:
            for filled in windows:
                part = (index, slice(None), *filled.window.within())
                values[part], valid[part], quality[part] = filled.values, filled.valid, filled.quality
                counts.update(filled.counts)
        return plan.summary.finished(counts)

    dates, quiet = range(len(targets)), request.options.quiet
    with closing(executor.side_by_side(fill, dates, len(request.windows), not request.method.quick)) as filled:
        summaries = list(track(filled, "filling dates", quiet or len(dates) == 1, len(dates)))
    if not quiet:
        say("\n".join(table(summaries) if request.is_cube else summaries[0].lines()), quiet)
    return FilledArrays(
        scene, request.output_grid, request.bands(scene), _steps(targets), values, valid, quality, summaries
    )


def _plan(target: Target, executor: Executor, screened: pipeline.Screened) -> Plan:
    plan = pipeline.plan(screened, target, executor)
    if not screened.request.is_cube:
        pipeline.raise_refusal(plan)
    return plan


def _steps(targets: Sequence[Target]) -> np.ndarray | None:
    return None if targets[0].step is None else np.array([target.step for target in targets])


def _deferred(checked: pipeline.Checked, workers: int | None) -> FilledArrays:
    """The same stages as a Dask graph: one task screens the series, one plans each date, and one fills each window."""
    import dask.array as da
    from dask.delayed import Delayed
    from dask.highlevelgraph import HighLevelGraph

    request, scene, options = checked.request, checked.series.template, checked.request.options
    screen, steps = partial(_screen_task, checked, workers), None
    if options.every is not None:  # the steps, and so the result's shape, depend on which dates show ground
        screened = screen()
        screen, steps = partial(_identity, screened), _steps(screened.series.targets)
    elif options.at is not None:
        steps = resample.steps(options)
    dates, windows = range(len(checked.series.targets if steps is None else steps)), request.windows
    tops, lefts = (sorted({window[axis] for window in windows}) for axis in (0, 1))
    places = [(tops.index(window.top), lefts.index(window.left)) for window in windows]
    token = uuid.uuid4().hex
    screened_key, stages = f"screen-{token}", f"stages-{token}"
    tasks: dict[Any, Any] = {screened_key: (screen,)}
    for date in dates:
        plan = (f"plan-{token}", date)
        tasks[plan] = (partial(_plan_task, date, workers if len(dates) == 1 else 1), screened_key)
        for place, window in zip(places, windows, strict=True):
            tasks[f"fill-{token}", date, *place] = (partial(_fill_task, window), screened_key, plan)
            tasks[f"counts-{token}", date, *place] = (attrgetter("counts"), (f"fill-{token}", date, *place))
        counts = [(f"counts-{token}", date, *place) for place in places]
        tasks[f"summary-{token}", date] = (partial(_summary_task, options.quiet, request.is_cube), plan, counts)

    def array(field: str, layers: int, dtype: Any) -> da.Array:
        name, pick = f"{field}-{token}", partial(_chunk, field)
        chunks: dict[Any, Any] = {
            (name, date, 0, *at): (pick, (f"fill-{token}", date, *at)) for date in dates for at in places
        }
        graph = HighLevelGraph({stages: tasks, name: chunks}, {stages: set(), name: {stages}})
        ends = zip((tops, lefts), request.output.shape, strict=True)
        sizes = [tuple(np.diff([*starts, end]).tolist()) for starts, end in ends]
        return da.Array(graph, name, ((1,) * len(dates), (layers,), *sizes), meta=np.empty((0,) * 4, dtype))

    graph, bands = HighLevelGraph({stages: tasks}, {stages: set()}), request.bands(scene)
    summaries = [Delayed((f"summary-{token}", date), graph, layer=stages) for date in dates]
    arrays = array("values", len(bands), scene.dtype), array("valid", len(bands), bool)
    quality = array("quality", len(QUALITY_LAYERS), np.float32)
    return FilledArrays(scene, request.output_grid, bands, steps, *arrays, quality, summaries)


def _identity(screened: pipeline.Screened) -> pipeline.Screened:
    return screened


def _screen_task(checked: pipeline.Checked, workers: int | None) -> pipeline.Screened:
    with Executor(workers) as executor:
        return pipeline.screen(checked, executor)


def _plan_task(date: int, workers: int | None, screened: pipeline.Screened) -> Plan:
    with Executor(workers) as executor:
        return _plan(screened.series.targets[date], executor, screened)


def _fill_task(window: Any, screened: pipeline.Screened, plan: Plan) -> Any:
    with one_blas_thread():
        return fill_window(screened.prepared, plan, window)


def _chunk(field: str, filled: Any) -> np.ndarray:
    return getattr(filled, field)[None]


def _summary_task(quiet: bool, brief: bool, plan: Plan, counts: Sequence[Counter[str]]) -> Summary:
    summary = plan.summary.finished(sum(counts, Counter[str]()))
    own = {summary.scene: summary.radiometry[summary.scene]}
    told = replace(summary, radiometry=own, histories=[], dropped={}, self_check=None) if brief else summary
    say("\n".join(told.lines()), quiet)
    return summary


def fill_plain(array: Any, history: Any, mask: Any, nodata: float | None, options: Options) -> FilledArrays:
    """Of (band, y, x) or (y, x) arrays with no labels."""
    if is_path(array):
        raise InputError(f"fill() takes arrays; for a file such as {array}, call fill_file()")
    scene = Stack.bare(array, "scene", nodata).image(options)
    pasts = [date for past in listed(history) for date in (past if getattr(past, "ndim", 0) == 4 else [past])]
    histories = [
        sources.open_dates(past, options, True)
        if is_path(past)
        else [Stack.bare(past, f"history {number}", nodata).image(options, history=True)]
        for number, past in enumerate(pasts, 1)
    ]
    masks = (
        []
        if mask is None
        else sources.open_masks(mask, options)[:1]
        if is_path(mask)
        else [Stack.bare(mask, "mask", None).mask(options)]
    )
    return fill_series(series_of([scene], histories, masks, options, False), options, [array, *pasts, mask])
