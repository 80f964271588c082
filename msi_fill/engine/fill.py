"""The task that fills one window, and says where each of its pixels came from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from msi_fill.core.grid import Window
from msi_fill.core.patch import Image, Patch, Reason, Source, bounds, distance_to
from msi_fill.core.result import Filled, Summary, count_difficulty, count_pixels, round_bound
from msi_fill.core.scene import Block, Scene
from msi_fill.engine.learn import Fitted
from msi_fill.engine.request import Request
from msi_fill.engine.sample import Survey, hides_all_bands
from msi_fill.engine.select import Prepared, Selection
from msi_fill.errors import FitError
from msi_fill.sources.layers import empty_value


@dataclass(frozen=True)
class Plan:
    """All that was decided and learned for one target."""

    selection: Selection
    survey: Survey
    fitted: Fitted
    bands: list[int]  # the scene's bands that are written
    summary: Summary  # without the windows' counts
    for_report: bool  # windows also carry the scene as it was, which is a third of what a worker would send


def fill_window(series: Prepared, plan: Plan, window: Window) -> Filled:
    """`window` is on the output's grid."""
    request, survey, fitted = series.request, plan.survey, plan.fitted
    date = series.dates[plan.selection.date]
    scene, core = date.scene, window.moved(request.output.top, request.output.left)
    reasons = survey.reasons.read(core)
    reasons[reasons == Reason.SUSPECT.value] = Reason.CLEAR
    outer = _context_window(reasons > 0, core, request)
    extent = core if outer.is_empty else core.joined(outer)
    block = scene.read(extent)
    before = block.values[:, *core.within(extent)]
    canvas = _Canvas(scene, before, block.valid[:, *core.within(extent)], reasons)
    if plan.for_report and plan.selection.guides:
        canvas.history = plan.selection.guides[0].image(series, core)
    if outer.is_empty:
        return canvas.finish(plan, window, {})

    part = (scene.spectral, *outer.within(extent))
    stored = date.radiometry.decode(Block(block.values[part], block.valid[part]))
    outside = survey.beyond_footprint(date.blank(stored), outer)
    around, masked = survey.reasons.read(outer), date.masked(outer)
    observed = (stored if masked is None else stored.hiding(masked)).hiding(hides_all_bands(around) | outside)
    observed = observed.select(fitted.live)
    guides = tuple(guide.image(series, outer) for guide in plan.selection.guides)
    rasters = {name: raster.image(outer) for name, raster in series.rasters.items()}
    patch = Patch(observed.hiding(around == Reason.SUSPECT.value), guides, outer, rasters)

    inner = outer.clipped(core)
    here, there = inner.within(outer), inner.within(core)
    bands = np.array(scene.spectral)[fitted.live]
    gaps = ~observed.known[:, *here] & np.isin(bands, plan.bands)[:, None, None]
    source = _source(patch, observed, request.method.reach, fitted.from_other_dates_alone)[here]
    source[outside[here] | (fitted.model is None)] = Source.EMPTY
    source[~gaps.any(axis=0)] = Source.OBSERVED
    error = np.where(source == Source.OBSERVED.value, np.float32(0), np.float32(np.nan))
    layers = {}
    if fitted.model and (wanted := (source > 0) & (source != Source.EMPTY.value)).any():
        estimate, limit = fitted.model.fill(patch), request.options.max_error or np.inf
        if estimate.estimated is not None:
            source[wanted & ~estimate.estimated[here]] = Source.EMPTY
            wanted &= estimate.estimated[here]
        if fitted.errors:
            error90, difficulty = (layer[here] for layer in fitted.errors.rate(estimate.error_features, outer.shape))
            if estimate.least_error is not None:
                error90 = np.fmax(error90, fitted.errors.unit * estimate.least_error[here])
            np.copyto(error, round_bound(error90), where=wanted)
            canvas.difficulty = count_difficulty(difficulty[wanted & (error <= limit)])
        if estimate.conflict is not None:
            canvas.conflict[there] = estimate.conflict[here] & wanted
        if request.options.max_error is not None:
            source[wanted & ~(error <= limit)] = Source.EMPTY
        radiometry = date.radiometry.select(np.flatnonzero(fitted.live).tolist())
        values = np.stack([band[here][wanted] for band in estimate.values])
        if not np.isfinite(values).all():
            raise FitError(f"{date.name}: {request.options.method} gave values that aren't finite")
        canvas.paint(bands, there, wanted, gaps, radiometry.encode(values))
        layers = {name: _placed(layer[:, *here], there, core) for name, layer in estimate.layers.items()}
    empty = source == Source.EMPTY.value
    canvas.erase(bands, there, gaps & (empty & ~outside[here]))
    canvas.describe(there, source, np.where(empty, np.float32(np.nan), error), outside[here])
    np.copyto(canvas.days[there], _days_to_clear_view(guides, here, inner), where=source > 0)
    return canvas.finish(plan, window, layers)


def _days_to_clear_view(guides: Sequence[Image], here: tuple[slice, slice], window: Window) -> np.ndarray:
    days = np.full(window.shape, np.nan, np.float32)
    for guide in sorted((g for g in guides if np.isfinite(g.days)), key=lambda g: (abs(g.days), g.days), reverse=True):
        np.copyto(days, round(guide.days), where=guide.seen[here])
    return days


def _context_window(gaps: np.ndarray, core: Window, request: Request) -> Window:
    """The gaps with their halo. Slow methods get the whole window, as they fit on what they are given."""
    box = bounds(gaps).moved(core.top, core.left)
    if box.is_empty:
        return box
    return (box if request.method.quick else core).grown(request.method.halo).clipped(request.area)


def _source(patch: Patch, observed: Image, reach: int | None, from_other_dates_alone: bool) -> np.ndarray:
    helped = patch.guided
    if from_other_dates_alone:
        return np.where(helped, np.uint8(Source.OTHER_DATES_ALONE), np.uint8(Source.EMPTY))
    source = np.where(helped, np.uint8(Source.OTHER_DATE), np.uint8(Source.SCENE_ALONE))
    if reach is not None and not helped.all():
        source[~helped & (distance_to(observed.glimpsed) > reach)] = Source.EMPTY
    return source


def _placed(layer: np.ndarray, there: tuple[slice, slice], core: Window) -> np.ndarray:
    whole = np.full((len(layer), *core.shape), np.nan, np.float32)
    whole[:, *there] = layer
    return whole


class _Canvas:
    """A window of the output. It starts as the scene's own numbers, and only gap entries are ever written."""

    def __init__(self, scene: Scene, before: np.ndarray, valid: np.ndarray, reasons: np.ndarray) -> None:
        self.before, self.values, self.valid, self.reasons = before, before.copy(), valid.copy(), reasons
        self.source = np.zeros(reasons.shape, np.uint8)
        self.error, self.days, self.conflict = np.zeros((3, *reasons.shape), np.float32)
        self.difficulty = Counter[str]()
        self.history: Image | None = None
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

    def finish(self, plan: Plan, window: Window, layers: dict[str, np.ndarray]) -> Filled:
        counts = count_pixels(self.source, self.reasons, self.conflict)
        counts.update(self.difficulty)
        quality = np.stack([self.source, self.error, self.reasons, self.days, self.conflict], dtype=np.float32)
        kept = slice(None) if plan.bands == list(range(len(self.values))) else plan.bands
        before = self.before[kept] if plan.for_report else np.empty(0)
        return Filled(window, self.values[kept], self.valid[kept], quality, counts, before, layers, self.history)
