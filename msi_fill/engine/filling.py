"""The task that fills one window, and says where each of its pixels came from."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from msi_fill.core.grid import Window
from msi_fill.core.patch import Image, Patch, Reason, Source, bounds, distance_to
from msi_fill.core.result import GAP_REASONS, Filled, count_difficulty
from msi_fill.core.scene import Block, Scene
from msi_fill.engine.dates import Date
from msi_fill.engine.learning import Knowledge
from msi_fill.engine.lineup import Lineup, hide_mask
from msi_fill.engine.order import Order
from msi_fill.engine.survey import Survey, hides_all_bands
from msi_fill.errors import FitError
from msi_fill.sources.layers import empty_value


def fill_window(
    scene: Scene,
    histories: Sequence[Scene],
    mask: Scene | None,
    rasters: Sequence[tuple[str, Date, Scene]],
    order: Order,
    lineup: Lineup,
    survey: Survey,
    knowledge: Knowledge,
    core: Window,
) -> Filled:
    reasons = survey.reasons[0].read(core)
    reasons[reasons == Reason.SUSPECT.value] = Reason.CLEAR
    outer = _context_window(reasons > 0, core, order)
    extent = core if outer.is_empty else core.joined(outer)
    block = scene.read(extent)
    before = block.values[:, *core.within(extent)]
    canvas = _Canvas(scene, before, block.valid[:, *core.within(extent)], reasons)
    if outer.is_empty:
        return canvas.finish(order, core, {})

    part = (scene.spectral, *outer.within(extent))
    stored = lineup.scene.radiometry.decode(Block(block.values[part], block.valid[part]))
    outside = survey.beyond_footprint(scene, stored, outer)
    around = survey.reasons[0].read(outer)
    observed = hide_mask(stored, scene, lineup.masked(mask, outer)).hiding(hides_all_bands(around) | outside)
    observed = observed.select(knowledge.live)
    guides = tuple(
        date.image(histories[index], outer).hiding(found.read(outer) > 0)
        for (index, date), found in zip(lineup.guides.items(), survey.reasons[1:], strict=True)
    )
    extra = {name: date.image(source, outer) for name, date, source in rasters}
    patch = Patch(observed.hiding(around == Reason.SUSPECT.value), guides, outer, extra)

    inner = outer.clipped(core)
    here, there = inner.within(outer), inner.within(core)
    written = np.array(order.written)[knowledge.live]
    gaps = ~observed.known[:, *here] & written[:, None, None]
    source = _source(patch, observed, order.method.reach)[here]
    source[outside[here] | (knowledge.model is None)] = Source.EMPTY
    source[~gaps.any(axis=0)] = Source.OBSERVED
    error = np.where(source == Source.OBSERVED.value, np.float32(0), np.float32(np.nan))
    layers = {}
    bands = np.array(scene.spectral)[knowledge.live]
    if knowledge.model and (wanted := (source > 0) & (source != Source.EMPTY.value)).any():
        estimate, limit = knowledge.model.fill(patch), order.options.max_error or np.inf
        if knowledge.errors:
            error90, difficulty = (layer[here] for layer in knowledge.errors.rate(estimate.cues))
            np.copyto(error, error90, where=wanted)
            canvas.difficulty = count_difficulty(difficulty[wanted & (error <= limit)])
        if order.options.max_error is not None:
            source[wanted & ~(error <= limit)] = Source.EMPTY
        radiometry = lineup.scene.radiometry.select(np.flatnonzero(knowledge.live).tolist())
        values = np.stack([band[here][wanted] for band in estimate.values])
        if not np.isfinite(values).all():
            raise FitError(f"{order.name}: {order.options.method} gave values that aren't finite")
        canvas.paint(bands, there, wanted, gaps, radiometry.encode(values))
        layers = {name: _placed(layer[:, *here], there, core) for name, layer in estimate.layers.items()}
    empty = source == Source.EMPTY.value
    canvas.erase(bands, there, gaps & (empty & ~outside[here]))
    canvas.describe(there, source, np.where(empty, np.float32(np.nan), error), outside[here])
    return canvas.finish(order, core, layers)


def _context_window(gaps: np.ndarray, core: Window, order: Order) -> Window:
    """The gaps with their halo. Slow methods get the whole window, as they fit on what they are given."""
    box = bounds(gaps).moved(core.top, core.left)
    if box.is_empty:
        return box
    return (box if order.method.quick else core).grown(order.method.halo).clipped(order.area)


def _source(patch: Patch, observed: Image, reach: int | None) -> np.ndarray:
    helped = patch.guided
    source = np.where(helped, np.uint8(Source.OTHER_DATE), np.uint8(Source.SCENE_ALONE))
    if reach is not None and not helped.all():
        source[~helped & (distance_to(observed.glimpsed) > reach)] = Source.EMPTY
    return source


def _placed(layer: np.ndarray, there: tuple[slice, slice], core: Window) -> np.ndarray:
    whole = np.full((len(layer), *core.shape), np.nan, np.float32)
    whole[:, *there] = layer
    return whole


def _count(pixels: np.ndarray) -> int:
    return int(np.count_nonzero(pixels))


class _Canvas:
    """A window of the output. It starts as the scene's own numbers, and only gap entries are ever written."""

    def __init__(self, scene: Scene, before: np.ndarray, valid: np.ndarray, reasons: np.ndarray) -> None:
        self.before, self.values, self.valid, self.reasons = before, before.copy(), valid.copy(), reasons
        self.source = np.zeros(reasons.shape, np.uint8)
        self.error = np.zeros(reasons.shape, np.float32)
        self.difficulty = Counter[str]()
        self.blank = empty_value(scene.nodata, scene.dtype)

    def paint(self, bands: np.ndarray, there: tuple, pixels: np.ndarray, gaps: np.ndarray, values: np.ndarray) -> None:
        for band, gap, numbers in zip(bands, gaps, values, strict=True):
            chosen = gap & pixels
            self.values[band][there][chosen] = numbers[gap[pixels]]
            self.valid[band][there] |= chosen

    def erase(self, bands: np.ndarray, there: tuple, entries: np.ndarray) -> None:
        for band, chosen in zip(bands, entries, strict=True):
            self.values[band][there][chosen] = self.blank
            self.valid[band][there] &= ~chosen

    def describe(self, there: tuple, source: np.ndarray, error: np.ndarray, outside: np.ndarray) -> None:
        self.source[there], self.error[there] = source, error
        self.reasons[self.reasons == Reason.FAULTY.value] = Reason.NODATA
        self.reasons[there][outside] = Reason.OUTSIDE
        self.reasons[self.source == Source.OBSERVED.value] = Reason.CLEAR

    def finish(self, order: Order, core: Window, layers: dict[str, np.ndarray]) -> Filled:
        empty = self.source == Source.EMPTY.value
        filled = np.where(empty, np.uint8(0), self.reasons)
        counts = Counter({name: _count(filled == Reason[name.upper()].value) for name in GAP_REASONS})
        outside = _count(self.reasons == Reason.OUTSIDE.value)
        counts.update(filled=counts.total(), pixels=empty.size, outside=outside, empty=_count(empty) - outside)
        counts.update(self.difficulty)
        quality = np.stack([self.source, self.error, self.reasons, 0 * self.error, 0 * self.source], dtype=np.float32)
        kept = slice(None) if order.bands == list(range(len(self.values))) else order.bands
        window = core.moved(-order.output.top, -order.output.left)
        return Filled(window, self.values[kept], self.valid[kept], quality, counts, self.before[kept], layers)
