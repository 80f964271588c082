"""The one pipeline: study each date, line up the histories, survey, learn, and fill window by window."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dask.delayed import Delayed

from msi_fill.core.grid import Grid, Window
from msi_fill.core.scene import Scene
from msi_fill.engine import lineup, survey
from msi_fill.engine.dates import mask_kind, probe_windows, study
from msi_fill.engine.filling import fill_window
from msi_fill.engine.learning import learn
from msi_fill.engine.order import Order, Sources, place_order
from msi_fill.engine.runner import Runner
from msi_fill.engine.summarising import summarise, time_notice
from msi_fill.engine.tasks import Stages, after, staged, task
from msi_fill.methods.affinity import MAX_SHIFT
from msi_fill.options import Options
from msi_fill.progress import say


@dataclass(frozen=True)
class Plan:
    grid: Grid
    bands: list[int]  # the scene's bands that are written
    windows: list[Window]
    task: Callable[[Window], Delayed]  # gives a Filled
    summary: Any  # a Summary, or a task that gives it
    serial: bool  # the windows want the machine to themselves


def plan(
    scene: Scene,
    histories: Sequence[Scene],
    mask: Scene | None,
    options: Options,
    runner: Runner | None = None,
    *,
    dates: dict | None = None,
    lenient: bool = False,
) -> Plan:
    """Everything up to the windows: computed now if there is a runner, and otherwise left as a Dask graph.

    Plans that share `dates` study each Scene once. If `lenient`, a scene that can't be filled is no error: its gaps
    stay empty, and its summary says why.
    """
    order, sources = place_order(scene, histories, mask, options, lenient)
    stages = Stages(runner, options.quiet)
    if notice := time_notice(order, sources.scene):
        say(notice, options.quiet)
    chosen = _line_up(order, sources, stages, {} if dates is None else dates)
    surveyed, sample = _survey(order, sources, chosen, stages)
    knowledge = stages.run(learn, order, chosen, surveyed, sample)
    summary = stages.call(summarise, order, chosen, surveyed, knowledge)
    rasters = {name: study(raster, order.area, None, False, stages) for name, raster in sources.rasters.items()}
    shared = [stages.share(value) for value in (order, chosen, surveyed, knowledge)]
    late = _after(sources, knowledge)

    def fill(window: Window) -> Delayed:
        core = window.moved(order.output.top, order.output.left)
        outer = core.grown(order.method.halo)
        extra = [[name, date, staged(late.rasters[name], outer)] for name, date in rasters.items()]
        return task(fill_window, *_staged(late, outer), extra, *shared, core)

    grid = scene.grid.crop(order.output)
    return Plan(grid, order.bands, grid.window.tiles(order.window), fill, summary, not order.method.quick)


def _line_up(order: Order, sources: Sources, stages: Stages, dates: dict) -> Any:
    def studied(scene: Scene, look: bool) -> Any:
        key = (id(scene), order.area, look)
        if key not in dates:
            dates[key] = scene, study(scene, order.area, order.options.offset, look, stages)  # holds the id
        return dates[key][1]

    date = studied(sources.scene, order.wants_scene_clouds)
    others = [studied(history, not order.options.no_clouds) for history in sources.histories]
    kind = sources.mask and mask_kind(sources.mask, order.area, stages)
    windows = probe_windows(order.area) if others else []
    probes = [
        task(lineup.probe_scene, staged(sources.scene, w), date, sources.mask and staged(sources.mask, w), kind, w)
        for w in windows
    ]
    images = stages.share(stages.call(list, stages.each("probing", probes)))
    matches = [
        task(lineup.match, images, [staged(history, w.grown(MAX_SHIFT)) for w in windows], other, windows)
        for history, other in zip(sources.histories, others, strict=True)
    ]
    return stages.call(lineup.choose, date, kind, stages.each("ranking histories", matches), order.dropped)


def _survey(order: Order, sources: Sources, chosen: Any, stages: Stages) -> tuple[Any, Any]:
    sources, chosen = _after(sources, chosen), stages.share(chosen)
    pieces = [
        task(survey.survey_window, *_staged(sources, w.grown(survey.HALO)), chosen, w, order.area, order.context)
        for w in order.area.tiles(survey.WINDOW)
    ]
    merged = stages.call(survey.merge, stages.each("surveying", pieces), order.area, sources.scene.nodata_is_outside)
    return merged[0], merged[1]


def _staged(sources: Sources, window: Window) -> tuple[Any, list, Any]:
    histories = [staged(history, window.grown(MAX_SHIFT)) for history in sources.histories]
    return staged(sources.scene, window), histories, sources.mask and staged(sources.mask, window)


def _after(sources: Sources, gate: Any) -> Sources:
    return sources.each(lambda scene: after(scene, gate))
