"""The one pipeline. A series is prepared and screened once; then each target is planned, and its windows filled."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import compress

import numpy as np

from msi_fill import methods
from msi_fill.core.result import Filled, OutputBand, Summary
from msi_fill.core.scene import Scene
from msi_fill.core.series import Acquisition, Series, Target
from msi_fill.engine import resample
from msi_fill.engine.executor import Executor
from msi_fill.engine.fill import Plan, fill_window
from msi_fill.engine.learn import Fitted, learn
from msi_fill.engine.prepare import Date, prepare, reconcile
from msi_fill.engine.request import NoOverlapError, Request, covering
from msi_fill.engine.sample import survey
from msi_fill.engine.screen import screen_series
from msi_fill.engine.select import UNRELATED, Prepared, Selection, compare_dates, select
from msi_fill.errors import InputError, MsiFillError
from msi_fill.options import Options
from msi_fill.progress import say
from msi_fill.sources import open_scene
from msi_fill.sources.infer import keep_own_names

HELD_BYTES = 600e6  # a series this small is decoded once, and kept in memory
WORTH_A_NOTICE = 60  # seconds


@dataclass(frozen=True)
class Checked:
    """A series on one grid, of which no pixel has been read."""

    request: Request
    series: Series
    rasters: dict[str, Scene]  # files that the method's settings name, by setting
    problems: Mapping[int, MsiFillError]  # why some acquisitions can't be used

    def check(self, target: Target) -> None:
        histories = target.histories if self.request.method.uses_history else ()
        scenes = [acquisition.scene for acquisition in self.series.acquisitions]
        self.request.check(replace(target, histories=histories), scenes, self.problems)


@dataclass(frozen=True)
class Screened(Checked):
    """A series that is ready for its targets. With `every` or `at`, `series` has the steps as its targets."""

    prepared: Prepared


def check_series(series: Series, options: Options, on_time_axis: bool = False) -> Checked:
    named = zip(series.acquisitions, keep_own_names([each.scene for each in series.acquisitions]), strict=True)
    series = replace(series, acquisitions=[replace(each, scene=scene) for each, scene in named])
    if on_time_axis or options.resamples:
        resample.check(series, options)
    if series.is_cube and all(acquisition.scene.date is not None for acquisition in series.acquisitions):
        series = resample.on_whole_grid(series, options)
    request, acquisitions, problems = Request.of(series, options), list(series.acquisitions), {}
    for index, acquisition in enumerate(acquisitions):
        try:
            acquisitions[index] = request.aligned(acquisition, series.template)
        except InputError as error:
            problems[index] = error
    rasters = {
        key.partition(".")[2]: covering(open_scene(path), series.template)
        for key, path in methods.all_settings(*options.stages, flag="raster").items()
        if path
    }
    return Checked(request, replace(series, acquisitions=acquisitions), rasters, problems)


def screen(checked: Checked, executor: Executor, one_encoding: bool = False) -> Screened:
    """All that the targets share. With `one_encoding`, as regular steps always have, they can be stacked."""
    request, series, problems = checked.request, checked.series, dict(checked.problems)

    def usable(found: Mapping[int, Date | MsiFillError]) -> dict[int, Date]:
        problems.update({index: error for index, error in found.items() if isinstance(error, MsiFillError)})
        return {index: date for index, date in found.items() if isinstance(date, Date)}

    targets = {target.date for target in series.targets}
    histories = {date for target in series.targets for date in target.histories if request.method.uses_history}
    wanted = sorted((targets | histories) - problems.keys())
    tasks = [(series.acquisitions[index], index in targets, index in histories) for index in wanted]
    dates = usable(dict(zip(wanted, executor.map(_prepare, tasks, request, label="probing"), strict=True)))
    dates = usable(reconcile(request, dates))
    if one_encoding or request.options.resamples:
        series, dates = resample.merge_overpasses(request, series, dates, problems)
    dates = usable(screen_series(request, dates, executor))
    pixels = request.area.shape[0] * request.area.shape[1]
    if len(series.targets) > 1 and 5 * pixels * sum(len(date.scene.spectral) for date in dates.values()) <= HELD_BYTES:
        dates = usable(dict(zip(dates, executor.map(_hold, list(dates.values()), request), strict=True)))
    if request.options.resamples:
        series, dates = resample.to_steps(request, series, dates, executor)
    rasters = {name: prepare(request, Acquisition(raster), False, False) for name, raster in checked.rasters.items()}
    prepared = compare_dates(Prepared(request, dates, rasters), executor)
    return Screened(request, series, checked.rasters, problems, prepared)


def plan(screened: Screened, target: Target, executor: Executor, for_report: bool = False) -> Plan:
    """Everything up to one target's windows. If it is refused, the plan leaves its gaps empty and says why."""
    screened.check(target)
    request, series = screened.request, screened.prepared
    scene = series.dates[target.date].scene
    if notice := _time_notice(request, scene):
        say(notice, request.options.quiet)
    usable = tuple(date for date in target.histories if date in series.dates and request.method.uses_history)
    selection = select(series, replace(target, histories=usable), executor)
    surveyed, sample = survey(series, selection, executor)
    fitted = executor.call(learn, series, selection, surveyed, sample)
    summary = _summarise(screened, target, selection, fitted)
    return Plan(selection, surveyed, fitted, request.bands(scene), summary, for_report)


def fill(screened: Screened, plan: Plan, executor: Executor) -> Generator[Filled, None, None]:
    """The target's windows, row by row."""
    request, label = screened.request, f"filling {plan.summary.scene}"
    at_once = None if request.method.quick else request.method.windows_at_once(request.context)
    return executor.map(fill_window, request.windows, screened.prepared, plan, label=label, at_once=at_once)


def raise_refusal(plan: Plan) -> None:
    if refusal := plan.fitted.refusal:
        raise type(refusal)(f"{plan.summary.scene}: {refusal}")


def _prepare(request: Request, task: tuple[Acquisition, bool, bool]) -> Date | MsiFillError:
    try:
        return prepare(request, *task)
    except InputError as error:
        return error


def _hold(request: Request, date: Date) -> Date | MsiFillError:
    try:
        return replace(date, held=(request.area, date.clear(request.area)))
    except InputError as error:
        return error


def _time_notice(request: Request, scene: Scene) -> str | None:
    windows, method = request.windows, request.method
    shape = np.minimum(windows[0].grown(method.halo).shape, request.area.shape).tolist()
    learning, filling = method.seconds((shape[0], shape[1]), len(scene.spectral), request.context) or (0, 0)
    seconds = learning + filling * len(windows)
    if seconds < WORTH_A_NOTICE:
        return None
    where = f", if all {len(windows)} windows have gaps" if len(windows) > 1 else ""
    return (
        f"{scene.name}: --method {request.options.method} should take about {timedelta(seconds=round(seconds))} "
        f"(h:mm:ss){where}. The default, --method internal, takes seconds for a district and minutes for a tile."
    )


def _summarise(screened: Screened, target: Target, selection: Selection, fitted: Fitted) -> Summary:
    request, dates = screened.request, screened.prepared.dates
    date, used = dates[selection.date], [selection.guides[place] for place in fitted.used]
    if fitted.model is None and not (selection.in_series or fitted.refusal):
        used = selection.guides
    guides, dropped = [dates[guide.date] for guide in used], dict(selection.dropped)
    if fitted.model and not selection.in_series:
        dropped |= {dates[g.date].name: "it adds nothing to the others" for g in selection.guides if g not in used}
    warnings = _warnings(request, date, guides, selection, fitted)
    time = date.scene.date if target.step is None else target.step
    for index in target.histories:
        name, problem = screened.series.acquisitions[index].scene.name, screened.problems.get(index)
        if not request.method.uses_history:
            dropped[name] = "these settings use no history"
        elif isinstance(problem, NoOverlapError):
            dropped[name] = "it misses the scene"
        elif problem:
            warnings.append(f"a history was left out: {problem}")
    return Summary(
        scene=date.name,
        method=request.options.method,
        settings=request.settings,
        seed=request.options.seed,
        histories=[guide.name for guide in guides],
        dropped=dropped,
        radiometry={each.name: each.radiometry.note for each in (date, *guides)},
        shifts={dates[guide.date].name: (-guide.shift[0], -guide.shift[1]) for guide in used},
        self_check=fitted.self_check,
        warnings=warnings,
        tags=fitted.tags,
        refusal=str(fitted.refusal) if fitted.refusal else None,
        time=None if time is None else str(np.datetime_as_string(time, "auto")),
        notes=list(dict.fromkeys(note for each in (date, *guides) for note in each.notes)),
        bands=[_output_band(date, index) for index in request.bands(date.scene)],
    )


def _output_band(date: Date, index: int) -> OutputBand:
    band = date.scene.bands[index]
    if not band.spectral:
        return OutputBand(band.name, band.role, spectral=False)
    unit = date.radiometry.units[date.scene.spectral.index(index)]
    return OutputBand(band.name, band.role, True, unit.gain, -unit.zero * unit.gain, unit.calibrated)


def _warnings(request: Request, date: Date, guides: Sequence[Date], selection: Selection, fitted: Fitted) -> list[str]:
    found = []
    if date.wants_screen_as_target and not date.can_be_screened:
        found.append("only nodata was filled: clouds can't be looked for in these bands; see --bands and --mask")
    optical = [guide for guide in guides if not any(band.is_radar for band in guide.scene.bands)]
    if unscreened := [guide.name for guide in optical if guide.wants_screen_as_history and not guide.can_be_screened]:
        found.append(f"clouds can't be looked for in the bands of {', '.join(unscreened)}")
    if unrelated := [name for name, why in selection.dropped.items() if why == UNRELATED]:
        found.append(
            f"left out, as nothing in it matches the scene (is it misplaced, or all cloud?): {', '.join(unrelated)}"
            if selection.guides
            else "no history matches the scene, so it was filled from itself alone"
        )
    if dead := [date.scene.bands[band].name for band in compress(date.scene.spectral, ~fitted.live)]:
        found.append(f"{', '.join(dead)} has no usable pixel to learn from, and was not filled")
    if fitted.model and not fitted.errors:
        why = "too few clear pixels" if request.method.quick else f"{request.options.method} is too slow"
        found.append(f"error90 is NaN and there is no self-check: {why} to calibrate")
    if fitted.errors and fitted.errors.change_touches_gap:
        found.append("change on the ground touches a gap; how far it runs under the gap can't be seen")
    return found
