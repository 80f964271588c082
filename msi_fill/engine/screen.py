"""Running the cloud screen over a series: each date once, on one coarse grid, in blocks that no option changes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from msi_fill.clouds import detector, screen
from msi_fill.clouds.cells import Cells, cell_size
from msi_fill.clouds.correct import CORRECTABLE, Layer
from msi_fill.core.grid import Window
from msi_fill.core.series import days_between, nearest
from msi_fill.engine.executor import Executor
from msi_fill.engine.prepare import Date, PackedMap, cells_under, pixels_of
from msi_fill.engine.request import Request
from msi_fill.errors import InputError, MsiFillError
from msi_fill.progress import track

BLOCK, HALO = 864, 32  # cells; together they are four of the detector's chips across
TILE = 144  # cells of a verdict that are compressed together
MOST_REFERENCES = 8
LEAST_FAINT = 0.06  # the share of its flagged cells in which a date without a clear pixel must show its ground

Dates = Mapping[int, Date]  # by position among the acquisitions


def screen_series(request: Request, dates: Dates, executor: Executor) -> dict[int, Date | MsiFillError]:
    """Each date with its verdict, or with why it couldn't be read."""
    wanted = [index for index, date in dates.items() if _is_screened(date)]
    result: dict[int, Date | MsiFillError] = dict(dates)
    if not wanted:
        return result
    trusts_layer = request.options.clouds == "layer"
    cell = 1 if trusts_layer else cell_size(request.grid.pixel_size)
    area = cells_under(request.area, cell)
    blocks = area.tiles(BLOCK)
    references = {index: [] if trusts_layer else _references(index, dates) for index in wanted}
    viewed = sorted({*wanted, *(other for others in references.values() for other in others)})
    verdicts: dict[int, list[PackedMap]] = {index: [] for index in wanted}

    # One stream for all blocks, so that the next block's views are made while this one is judged.
    around = {block: Cells(pixels_of(block.grown(HALO), cell).clipped(request.area), cell) for block in blocks}
    tasks = [(dates[index], around[block]) for block in blocks for index in viewed]
    stream = executor.map(_view, tasks, request, len(viewed) == 1, label="finding clouds" if len(blocks) == 1 else "")
    for block in track(blocks, "finding clouds", executor.quiet or len(blocks) == 1):
        found = {index: next(stream) for index in viewed}
        views = {index: view for index, view in found.items() if not isinstance(view, MsiFillError)}
        result |= {index: error for index, error in found.items() if isinstance(error, MsiFillError)}
        judged = [index for index in wanted if index in views]
        cases = [
            (views[index][0], [_relative(views[other][1], dates[index], dates[other]) for other in others])
            for index in judged
            for others in [[other for other in references[index] if other in views]]
        ]
        place = block, around[block]
        for index, verdict in zip(judged, executor.map(_judge, [(*case, *place) for case in cases]), strict=True):
            verdicts[index].append(verdict)
    for index in wanted:
        if isinstance(result[index], Date):
            result[index] = replace(dates[index], verdict=PackedMap.join(verdicts[index]))
    return result


def is_flagged(date: Date, area: Window) -> bool:
    """Whether the screen found anything to correct or replace in a target."""
    layers = date.verdict.cells(cells_under(area, date.verdict.cell), Layer.SPOILT + 1) if date.verdict.tiles else None
    return date.wants_screen_as_target and layers is not None and bool(layers.any())


def shows_ground(date: Date, area: Window) -> bool:
    """Whether enough of the ground shows through a target's clouds for it to be corrected."""
    if not is_flagged(date, area):
        return False
    layers = date.verdict.cells(cells_under(area, date.verdict.cell), Layer.FAINT + 1)
    spoilt, faint = np.count_nonzero(layers[Layer.SPOILT]), np.count_nonzero(layers[Layer.FAINT])
    return bool(faint > LEAST_FAINT * spoilt)


def _is_screened(date: Date) -> bool:
    return date.can_be_screened and (date.wants_screen_as_target or date.wants_screen_as_history)


def _references(index: int, dates: Dates) -> list[int]:
    """The dates that this one is compared with."""
    others = [other for other in dates if other != index]
    days = [days_between(dates[index].scene.date, dates[other].scene.date) for other in others]
    return [others[position] for position in nearest(days)[:MOST_REFERENCES]]


def _relative(view: screen.View, date: Date, reference: Date) -> screen.View:
    return replace(view, days=days_between(date.scene.date, reference.scene.date))


def _view(request: Request, alone: bool, task: tuple[Date, Cells]) -> tuple[screen.View, screen.View] | MsiFillError:
    """The date as it is judged, and as the others are compared with it."""
    date, cells = task
    roles = date.radiometry.roles
    bands = detector.usable_bands(roles) or list(range(len(roles)))[: len(detector.BANDS)]  # a block of all is large
    try:
        block = date.scene.read(cells.pixels, [date.scene.spectral[band] for band in bands])
        image, masked = date.radiometry.select(bands).decode(block), date.masked(cells.pixels)
        layer = date.layer_reasons(cells.pixels) if _is_screened(date) else None
    except InputError as error:
        return error
    if masked is not None and len(masked) > 1:
        masked = masked[bands]
    if date.scene.nodata_is_outside:
        image = image.hiding(date.blank(image))
    if request.options.clouds == "layer" or not date.radiometry.calibrated:
        image = replace(image, roles=(None,) * len(image.roles))
    if masked is not None and date.screens_without_mask:
        image = image.hiding(masked)
    metres = cells.size * request.grid.pixel_size
    level = date.scene.level or ("l1c" if "cirrus" in roles else None)
    own = screen.view(image, layer, cells, metres, level, _is_screened(date), alone)
    own = replace(own, can_correct=all(role in CORRECTABLE for role in roles))
    if masked is None or date.screens_without_mask:
        return own, own
    return own, replace(own, known=own.known & (cells.mean(masked.max(axis=0)) == 0))


def _judge(case: tuple[screen.View, Sequence[screen.View], Window, Cells]) -> PackedMap:
    view, references, block, cells = case
    verdict = screen.judge(view, references)
    return PackedMap.join(
        PackedMap.of(tile, verdict[:, *tile.within(cells.window)], cells.size) for tile in block.tiles(TILE)
    )
