"""The task that fills one window, and says where each of its pixels came from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from msi_fill.clouds.correct import CORRECTABLE, ODD_STEP, Layer, Sky, fill_weight
from msi_fill.core.grid import Window
from msi_fill.core.patch import Image, Patch, Reason, Source, bounds, distance_to, grow, rms
from msi_fill.core.result import Filled, Summary, count_difficulty, count_pixels, round_bound
from msi_fill.core.scene import Block, Scene
from msi_fill.engine.learn import Fitted
from msi_fill.engine.request import Request
from msi_fill.engine.sample import Survey, hides_all_bands
from msi_fill.engine.select import Prepared, Selection
from msi_fill.errors import FitError
from msi_fill.sources.layers import empty_value

ODD_MARGIN = 1.3  # the ground under something odd is not quite the typical ground either


@dataclass(frozen=True)
class Plan:
    """All that was decided and learned for one target."""

    selection: Selection
    survey: Survey
    fitted: Fitted
    bands: list[int]  # the scene's bands that are written
    summary: Summary  # without the windows' counts
    for_report: bool  # windows also carry the scene as it was, which is a third of what a worker would send


@dataclass
class _Estimates:
    """What is known so far of the pixels that are not simply observed, as flat arrays."""

    pixels: np.ndarray  # their flat indexes in the window that was read
    values: np.ndarray  # (band, pixel) reflectance
    source: np.ndarray
    error: np.ndarray  # error90 in the scene's units
    difficulty: np.ndarray  # the fill's bound over its usual one
    conflict: np.ndarray

    def of(self, layers: np.ndarray) -> np.ndarray:
        """A (y, x) or (band, y, x) array at these pixels."""
        return layers.reshape(*layers.shape[:-2], -1).take(self.pixels, axis=-1)


def fill_window(series: Prepared, plan: Plan, window: Window) -> Filled:
    """`window` is on the output's grid."""
    request, survey, fitted = series.request, plan.survey, plan.fitted
    date = series.dates[plan.selection.date]
    scene, core = date.scene, window.moved(request.output.top, request.output.left)
    reasons = survey.reasons.read(core)
    reasons[reasons == Reason.SUSPECT.value] = Reason.CLEAR
    np.copyto(reasons, date.clouds(core, Layer.SPOILT), where=reasons == 0)
    outer = _context_window(reasons > 0, core, request, date.verdict.cell)
    extent = core if outer.is_empty else core.joined(outer)
    block = scene.read(extent)
    canvas = _Canvas(scene, block.crop(core.within(extent)), reasons, plan.for_report)
    if plan.for_report and plan.selection.guides:
        canvas.history = plan.selection.guides[0].image(series, core)
    if outer.is_empty:
        return canvas.finish(plan, window, {})

    stored = date.radiometry.decode(block.crop(outer.within(extent), scene.spectral))
    del block
    outside = survey.beyond_footprint(date.blank(stored), outer)
    around, masked = survey.reasons.read(outer), date.masked(outer)
    stored = (stored if masked is None else stored.hiding(masked)).hiding(outside)
    guides = tuple(guide.image(series, outer) for guide in plan.selection.guides)
    spoilt = (date.clouds(outer, Layer.SPOILT) >= Reason.CLOUD.value) & stored.glimpsed
    sky = date.sky(outer) if spoilt.any() and not fitted.refusal else None
    corrected = (sky.corrected(stored, spoilt, guides) if sky else stored).select(fitted.live)
    observed = corrected.hiding(hides_all_bands(around))
    rasters = {name: raster.image(outer) for name, raster in series.rasters.items()}
    patch = Patch(observed.hiding(around == Reason.SUSPECT.value), guides, outer, rasters)

    inner = outer.clipped(core)
    here, there = inner.within(outer), inner.within(core)
    bands = np.array(scene.spectral)[fitted.live]
    written = np.isin(bands, plan.bands)
    changed = (~observed.known[:, *here] | spoilt[here]) & written[:, None, None]
    pixels = np.zeros(outer.shape, bool)
    pixels[here] = changed.any(axis=0)
    found, layers = _fill(request, plan, patch, observed, pixels, outside)
    unit = float(rms(1 / np.abs(date.radiometry.scale)[fitted.live][written])) if written.any() else 1.0
    if sky:
        _see_through(found, sky, spoilt, stored.select(fitted.live), corrected, patch, written, unit)
    if (odd := _odd_in_guides(series, plan.selection, guides, outer)).any():
        found.error = np.hypot(found.error, unit * found.of(odd * ~observed.glimpsed))
    found.error = round_bound(found.error)
    if request.options.max_error is not None:
        found.source[~(found.error <= request.options.max_error)] = Source.EMPTY
    if not np.isfinite(found.values).all():
        raise FitError(f"{date.name}: {request.options.method} gave values that aren't finite")

    radiometry = date.radiometry.select(np.flatnonzero(fitted.live).tolist())
    canvas.describe(there, pixels[here], found, outside[here])
    empty = canvas.source[there] == Source.EMPTY.value
    canvas.paint(bands, there, pixels[here], changed & ~empty, radiometry.encode(found.values))
    canvas.erase(bands, there, changed & (empty & ~outside[here]))
    np.copyto(canvas.days[there], _days_to_clear_view(guides, here, inner), where=pixels[here])
    return canvas.finish(plan, window, {name: _placed(each[:, *here], there, core) for name, each in layers.items()})


def _fill(
    request: Request, plan: Plan, patch: Patch, observed: Image, pixels: np.ndarray, outside: np.ndarray
) -> tuple[_Estimates, dict[str, np.ndarray]]:
    """The method's estimate of the entries that `observed` lacks, and its by-products. Other pixels stay empty."""
    fitted, count = plan.fitted, np.count_nonzero(pixels)
    found = _Estimates(
        pixels=np.flatnonzero(pixels),
        values=np.zeros((len(observed.values), count), np.float32),
        source=np.full(count, Source.EMPTY, np.uint8),
        error=np.full(count, np.nan, np.float32),
        difficulty=np.full(count, np.nan, np.float32),
        conflict=np.zeros(count, bool),
    )
    if not fitted.model:
        return found, {}
    source = _source(patch, observed, request.method.reach, fitted.from_other_dates_alone)
    source[outside | observed.seen] = Source.EMPTY
    if (found.of(source) == Source.EMPTY.value).all():
        return found, {}
    estimate = fitted.model.fill(patch)
    if estimate.estimated is not None:
        source[~estimate.estimated] = Source.EMPTY
    found.source = found.of(source)
    found.values = np.where(found.source == Source.EMPTY.value, 0, found.of(estimate.values))
    if fitted.errors:
        found.error, found.difficulty = map(found.of, fitted.errors.rate(estimate.error_features, pixels.shape))
        if estimate.least_error is not None:
            found.error = np.fmax(found.error, fitted.errors.unit * found.of(estimate.least_error))
    if estimate.conflict is not None:
        found.conflict = found.of(estimate.conflict)
    return found, estimate.layers


def _see_through(
    found: _Estimates,
    sky: Sky,
    spoilt: np.ndarray,
    stored: Image,
    corrected: Image,
    patch: Patch,
    written: np.ndarray,
    unit: float,
) -> None:
    """Blend what shows through the sky into the fill. `unit` is the scene's number for a reflectance of 1."""
    filled, hidden = found.source != Source.EMPTY.value, ~found.of(patch.scene.glimpsed)
    # A date that is estimated from the others alone takes nothing from its own clouds.
    usable = found.of(spoilt & sky.estimated & (patch.guided | sky.faint))
    usable &= ~(hidden & (found.source == Source.OTHER_DATES_ALONE.value)) & (filled | found.of(stored.seen))
    values, error, known = found.of(corrected.values), unit * found.of(sky.error), found.of(stored.known)
    named = np.array([role in CORRECTABLE for role in corrected.roles])
    faint = found.of(sky.faint)
    weight = fill_weight(values[named], error / unit, found.values[named], found.error / unit, faint) * hidden
    weight = np.where(usable, np.where(filled, weight, 0), 1)
    for band, value in enumerate(values):
        share = weight if named[band] else filled
        found.values[band] += (1 - share) * known[band] * (value - found.values[band])
    blended = np.where(weight > 0, weight * found.error + (1 - weight) * error, error)
    found.error = np.where(found.of(stored.seen) | ~usable, blended, np.fmax(blended, found.error))

    shows = usable & found.of(sky.shows) & (weight < 1)
    found.source[usable & ~filled] = Source.OTHER_DATE
    found.source[shows | (usable & ~filled & ~found.of(patch.guided))] = Source.CORRECTED
    found.difficulty[shows] = np.nan
    if (doubtful := found.of(spoilt & sky.estimated & sky.doubtful)).any():
        moved = ((found.values - found.of(stored.values)) * known)[written][:, doubtful]
        found.error[doubtful] = np.maximum(found.error[doubtful], 1.02 * unit * np.sqrt(np.square(moved).mean(axis=0)))


def _odd_in_guides(series: Prepared, selection: Selection, images: Sequence[Image], window: Window) -> np.ndarray:
    """(y, x) reflectance: how far a pixel stands out in the guides that see it, if no date confirms it in any."""
    steps = [series.dates[each.date].verdict.read(window.moved(*each.shift), Layer.ODD) for each in selection.guides]
    if not any(each.any() for each in steps):
        return np.zeros(window.shape, np.float32)
    least = np.min([np.where(image.seen, each, 255) for image, each in zip(images, steps, strict=True)], axis=0)
    return np.float32(ODD_MARGIN * ODD_STEP) * least * np.any([image.seen for image in images], axis=0)


def _days_to_clear_view(guides: Sequence[Image], here: tuple[slice, slice], window: Window) -> np.ndarray:
    days = np.full(window.shape, np.nan, np.float32)
    for guide in sorted((g for g in guides if np.isfinite(g.days)), key=lambda g: (abs(g.days), g.days), reverse=True):
        np.copyto(days, round(guide.days), where=guide.seen[here])
    return days


def _context_window(gaps: np.ndarray, core: Window, request: Request, cell: int) -> Window:
    """The gaps with their halo. Slow methods get the whole window, as they fit on what they are given."""
    box = bounds(gaps).moved(core.top, core.left)
    if box.is_empty:
        return box
    return (box if request.method.quick else core).grown(max(request.method.halo, 2 * cell)).clipped(request.area)


def _source(patch: Patch, observed: Image, reach: int | None, from_other_dates_alone: bool) -> np.ndarray:
    helped = patch.guided
    if from_other_dates_alone:
        return np.where(helped, np.uint8(Source.OTHER_DATES_ALONE), np.uint8(Source.EMPTY))
    source = np.where(helped, np.uint8(Source.OTHER_DATE), np.uint8(Source.SCENE_ALONE))
    if reach is not None and not helped.all():
        # A narrow hole in the guides is closed from the fill around it, however deep in the gap it lies.
        wide = grow(~grow(helped | observed.glimpsed, reach // 2), reach // 2)
        source[wide & (distance_to(observed.glimpsed) > reach)] = Source.EMPTY
    return source


def _placed(layer: np.ndarray, there: tuple[slice, slice], core: Window) -> np.ndarray:
    whole = np.full((len(layer), *core.shape), np.nan, np.float32)
    whole[:, *there] = layer
    return whole


class _Canvas:
    """A window of the output. It starts as the scene's own numbers, and only gap entries are ever written."""

    def __init__(self, scene: Scene, block: Block, reasons: np.ndarray, keeps_before: bool) -> None:
        self.values, self.valid, self.reasons = block.values.copy(), block.valid.copy(), reasons
        self.before = block.values if keeps_before else None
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

    def describe(self, there: tuple, pixels: np.ndarray, found: _Estimates, outside: np.ndarray) -> None:
        kept = found.source != Source.EMPTY.value
        self.source[there][pixels] = found.source
        self.error[there][pixels] = np.where(kept, found.error, np.nan)
        self.conflict[there][pixels] = found.conflict & kept
        self.difficulty = count_difficulty(found.difficulty[kept])
        self.reasons[self.reasons == Reason.FAULTY.value] = Reason.NODATA
        self.reasons[there][outside] = Reason.OUTSIDE
        self.reasons[self.source == Source.OBSERVED.value] = Reason.CLEAR

    def finish(self, plan: Plan, window: Window, layers: dict[str, np.ndarray]) -> Filled:
        counts = count_pixels(self.source, self.reasons, self.conflict)
        counts.update(self.difficulty)
        quality = np.stack([self.source, self.error, self.reasons, self.days, self.conflict], dtype=np.float32)
        kept = slice(None) if plan.bands == list(range(len(self.values))) else plan.bands
        before = np.empty(0) if self.before is None else self.before[kept]
        return Filled(window, self.values[kept], self.valid[kept], quality, counts, before, layers, self.history)
