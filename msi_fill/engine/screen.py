"""Running the cloud screen over a series: each date once, on one coarse grid, in blocks that no option changes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from msi_fill.clouds import screen
from msi_fill.core.grid import Window
from msi_fill.core.series import MaskScope, days_between, nearest
from msi_fill.engine.executor import Executor
from msi_fill.engine.prepare import Date, PackedMap, cells_under, pixels_of
from msi_fill.engine.request import Request
from msi_fill.errors import InputError, MsiFillError
from msi_fill.progress import track

Dates = Mapping[int, Date]  # by position among the acquisitions


def screen_series(request: Request, dates: Dates, executor: Executor) -> dict[int, Date | MsiFillError]:
    """Each date with its verdict, or with why it couldn't be read."""
    wanted = [index for index, date in dates.items() if _is_screened(date)]
    result: dict[int, Date | MsiFillError] = dict(dates)
    if not wanted:
        return result
    trusts_layer = request.options.clouds == "layer"
    cell = 1 if trusts_layer else screen.cell_size(request.grid.pixel_size)
    area = cells_under(request.area, cell)
    blocks = area.tiles(screen.BLOCK)
    references = {index: [] if trusts_layer else _references(index, dates) for index in wanted}
    viewed = sorted({*wanted, *(other for others in references.values() for other in others)})
    verdicts: dict[int, list[PackedMap]] = {index: [] for index in wanted}

    # One stream for all blocks, so that the next block's views are made while this one is judged.
    tasks = [(dates[index], block.grown(screen.HALO).clipped(area), cell) for block in blocks for index in viewed]
    stream = executor.map(_view, tasks, request, label="finding clouds" if len(blocks) == 1 else "")
    for block in track(blocks, "finding clouds", executor.quiet or len(blocks) == 1):
        found = {index: next(stream) for index in viewed}
        views = {index: view for index, view in found.items() if not isinstance(view, MsiFillError)}
        result |= {index: error for index, error in found.items() if isinstance(error, MsiFillError)}
        judged = [index for index in wanted if index in views]
        cases = [
            (views[index], [_relative(views[other], dates[index], dates[other]) for other in others if other in views])
            for index in judged
            for others in [references[index]]
        ]
        place = block, block.grown(screen.HALO).clipped(area), cell
        for index, verdict in zip(judged, executor.map(_judge, [(*case, *place) for case in cases]), strict=True):
            verdicts[index].append(verdict)
    for index in wanted:
        if isinstance(result[index], Date):
            result[index] = replace(dates[index], verdict=PackedMap.join(verdicts[index]))
    return result


def _is_screened(date: Date) -> bool:
    return date.can_be_screened and (date.wants_screen_as_target or date.wants_screen_as_history)


def _references(index: int, dates: Dates) -> list[int]:
    """The dates that this one is compared with."""
    others = [other for other in dates if other != index]
    days = [days_between(dates[index].scene.date, dates[other].scene.date) for other in others]
    return [others[position] for position in nearest(days)[: screen.MOST_REFERENCES]]


def _relative(view: screen.View, date: Date, reference: Date) -> screen.View:
    return replace(view, days=days_between(date.scene.date, reference.scene.date))


def _view(request: Request, task: tuple[Date, Window, int]) -> screen.View | MsiFillError:
    date, cells, cell = task
    window = pixels_of(cells, cell)
    try:
        image = date.image(window)
        if (masked := date.masked(window)) is not None and not (
            _is_screened(date) and date.mask_scope is MaskScope.TARGET
        ):
            image = image.hiding(masked)
        layer = screen.layer_reasons(date.scene, window) if _is_screened(date) else None
    except InputError as error:
        return error
    detect = _is_screened(date) and request.options.clouds == "detect"
    return screen.view(image, layer, request.grid.pixel_size, cell, date.scene.level, detect)


def _judge(case: tuple[screen.View, Sequence[screen.View], Window, Window, int]) -> PackedMap:
    view, references, block, outer, cell = case
    verdict: np.ndarray = screen.judge(view, references)
    return PackedMap.of(block, verdict[:, *block.within(outer)], cell)
