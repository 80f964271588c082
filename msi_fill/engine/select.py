"""Choosing the histories that guide a target, and lining them up with it.

A few histories, or undated ones, are each compared with the target. The dates of a series are profiled once, and
each target then chooses among the profiles without reading them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from msi_fill.core.grid import Window
from msi_fill.core.patch import FEWEST_FOR_SERIES, LEAST_CLEAR, Image, nearness
from msi_fill.core.series import Target, days_between
from msi_fill.engine.executor import Executor
from msi_fill.engine.prepare import Date, probe_windows
from msi_fill.engine.request import Request
from msi_fill.engine.screen import is_flagged

MOST_GUIDES = 8
# In a series, a scene has as many guides as hold so many entries, within these limits. Up to MOST_GUIDES, it also
# takes any that is the first on its side to see this share of the points.
FEWEST_IN_SERIES, MOST_IN_SERIES, SERIES_ENTRIES, NEW_GROUND = 6, 16, 40e6, 0.005
CANDIDATES = 16  # in an undated cube, the nearest dates that are compared
POINTS = 1000  # at which a date is profiled
NEAR, FAR = 4, 64  # pixels by which a history is shifted on slight evidence, and on strong
FEWEST_PIXELS = 200
UNRELATED = "nothing in it matches the scene"


@dataclass(frozen=True)
class Profile:
    """A date among the others of its series."""

    seen: np.ndarray  # at the points
    haze: float  # blue reflectance beyond the usual
    offset: np.ndarray  # the rows and columns by which it lies off the others
    unrelated: bool


@dataclass(frozen=True)
class Prepared:
    """A series whose dates are prepared and screened: what all its targets' tasks share."""

    request: Request
    dates: Mapping[int, Date]  # by position among the acquisitions
    rasters: Mapping[str, Date]  # files that the method's settings name, by setting
    profiles: Mapping[int, Profile] = field(default_factory=dict)


@dataclass(frozen=True)
class Guide:
    """A history as one target sees it."""

    date: int
    days: float
    shift: tuple[int, int] = (0, 0)  # the target's pixel (0, 0) shows at this row and column

    def image(self, series: Prepared, window: Window) -> Image:
        wanted = window.moved(*self.shift)
        inside = wanted.clipped(series.request.grid.window)
        image = series.dates[self.date].clear(wanted if inside.is_empty else inside)
        if inside != wanted and not inside.is_empty:
            # A shift uncovers pixels at the scene's edge. If they are few, the last ones stand in for them.
            padding, few = [(0, 0), *inside.margins(wanted)], max(map(abs, self.shift)) <= NEAR
            known = np.pad(image.known, padding, "edge") if few else np.pad(image.known, padding)
            image = Image(np.pad(image.values, padding, "edge"), known, image.roles)
        return replace(image, days=self.days)


@dataclass(frozen=True)
class Selection:
    date: int  # the target's
    guides: list[Guide]  # best first
    dropped: dict[str, str]  # the other histories' names, and why
    in_series: bool = False  # they were chosen by their profiles


@dataclass(frozen=True)
class Match:
    guide: Guide
    explained: float | None
    edges: float | None
    covers: np.ndarray  # which of the probes' gap pixels it sees

    @property
    def unrelated(self) -> bool:
        if self.edges is None or self.explained is None:
            return False
        # Two unrelated landscapes explain some of each other by chance, and so do a small scene's edges.
        return (self.edges < 0.06 and self.explained < 0.3) or (self.edges < 0.25 and self.explained < 0.01)


def compare_dates(series: Prepared, executor: Executor) -> Prepared:
    """Add the dates' profiles, if there are enough dates to make a series."""
    dates = series.dates
    if not series.request.method.uses_history or sum(date.scene.date is not None for date in dates.values()) < 3:
        return series
    looks = dict(zip(dates, executor.map(_look, list(dates), series, label="comparing dates"), strict=True))
    blue = np.array([look[1] for look in looks.values()])
    ranked = np.sort(blue, axis=0)  # NaN comes last
    usual = np.take_along_axis(ranked, np.isfinite(blue).sum(axis=0, keepdims=True) // 3, axis=0)
    excess = np.fmax(blue - usual, 0).sum(axis=1) / np.maximum(np.isfinite(blue).sum(axis=1), 1)
    haze = dict(zip(dates, excess.tolist(), strict=True))
    clearest = sorted((index for index in dates if looks[index][2]), key=lambda i: 10 * haze[i] - looks[i][0].mean())
    offsets, agreement = _line_up([looks[index][2] for index in clearest])
    usual_agreement = np.nanmedian(agreement) if np.isfinite(agreement).any() else 0
    placed = dict(zip(clearest, zip(offsets, agreement < min(0.06, 0.15 * usual_agreement), strict=True), strict=True))
    profiles = {
        index: Profile(looks[index][0], haze[index], *placed.get(index, (np.zeros(2), False))) for index in dates
    }
    return replace(series, profiles=profiles)


def select(series: Prepared, target: Target, executor: Executor) -> Selection:
    """`target.histories` are all usable, and come nearest first."""
    time, profiles = series.dates[target.date].scene.date, series.profiles
    guides = [Guide(date, days_between(time, series.dates[date].scene.date)) for date in target.histories]
    windows = probe_windows(series.request.area) if guides else []
    probes = list(executor.map(_probe, windows, series, target.date))
    if profiles and guides:
        showing = [guide for guide in guides if profiles[guide.date].seen.mean() >= LEAST_CLEAR / 2]
        clear = _at_points([probe.glimpsed for probe in probes])
        dated = sum(np.isfinite(guide.days) for guide in showing)
        if dated >= FEWEST_FOR_SERIES or (dated and clear.mean() < 2 * LEAST_CLEAR):
            whole = all(probe.seen.all() for probe in probes) and not executor.call(_has_gaps, series, target.date)
            return _choose_in_series(series, target.date, [] if whole else showing, clear)
        guides = showing or guides
    guides = guides[: CANDIDATES if series.request.is_cube else 64]
    return _choose(series, target.date, list(executor.map(_match, guides, series, probes, label="ranking histories")))


def _probe(series: Prepared, index: int, window: Window) -> Image:
    date = series.dates[index]
    image, masked = date.image(window).hiding(date.clouds(window) > 0), date.masked(window)
    return image if masked is None else image.hiding(masked)


def _has_gaps(series: Prepared, index: int) -> bool:
    area = series.request.area
    if is_flagged(series.dates[index], area):
        return True
    windows = [] if probe_windows(area) == [area] else area.tiles(series.request.side)
    return not all(_probe(series, index, window).seen.all() for window in windows)


def _at_points(layers: Sequence[np.ndarray]) -> np.ndarray:
    step = 1 + int(np.sqrt(sum(layer.size for layer in layers) / POINTS))
    return np.concatenate([layer[::step, ::step].ravel() for layer in layers])


def _look(series: Prepared, index: int) -> tuple[np.ndarray, np.ndarray, dict[int, np.ndarray]]:
    """Which points a date sees, its blue there, and the edges of its two clearest probes."""
    images = [series.dates[index].clear(window) for window in probe_windows(series.request.area)]
    seen, roles = _at_points([image.seen for image in images]), images[0].roles
    blue = _at_points([image.values[roles.index("blue")] for image in images]) if "blue" in roles else np.nan
    counts = np.array([np.count_nonzero(image.seen) for image in images])
    clearest = [
        place for place in np.argsort(-counts, kind="stable")[:2].tolist() if counts[place] >= 5 * FEWEST_PIXELS
    ]
    edges = {place: _edges(images[place])[0] for place in clearest}
    packed = {place: (own * (127 / np.abs(own).max())).astype(np.int8) for place, own in edges.items() if own.any()}
    return seen, np.where(seen, blue, np.nan), packed


def _line_up(dates: Sequence[dict[int, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Each date's offset from the sum of the others' edges, and its correlation with them. The clearest come first."""
    total: dict[int, np.ndarray] = {}
    offsets, agreement, added = np.zeros((len(dates), 2)), np.full(len(dates), np.nan), []
    for offset, edges in zip(offsets, dates, strict=True):
        if pairs := [(total[place], own.astype(np.float32)) for place, own in edges.items() if place in total]:
            offset[:] = _best_shift(_correlation(pairs))[1]
        added.append({place: np.roll(own, -offset.round().astype(int), (0, 1)) for place, own in edges.items()})
        total |= {place: total.get(place, 0) + own.astype(np.float32) for place, own in added[-1].items()}
    for index, edges in enumerate(added):
        own = np.concatenate([layer[layer != 0] for layer in edges.values()], dtype=np.float32)
        others = np.concatenate([total[place][layer != 0] for place, layer in edges.items()]) - own
        if np.count_nonzero(others) >= 5 * FEWEST_PIXELS:
            agreement[index] = own @ others / (np.linalg.norm(own[others != 0]) * np.linalg.norm(others))
    return offsets - (np.median(offsets, axis=0) if len(dates) else 0), agreement


def _choose_in_series(series: Prepared, date: int, guides: Sequence[Guide], clear: np.ndarray) -> Selection:
    """Near and clean dates, so that each point, above all in the gaps, is seen a few times before and after."""
    profiles, area = series.profiles, series.request.area
    odd = {guide.date for guide in guides if profiles[guide.date].unrelated}
    if series.request.options.resamples:
        # The steps run from the first date that shows ground to the last, so those must stay.
        odd -= {pick(guides, key=lambda guide: guide.days).date for pick in (min, max) if guides}
    dropped = {series.dates[guide.date].name: UNRELATED for guide in guides if guide.date in odd}
    if not (guides := [guide for guide in guides if guide.date not in odd]):
        return Selection(date, [], dropped, True)
    entries = area.shape[0] * area.shape[1] * len(series.dates[date].scene.spectral)
    days, seen = np.array([guide.days for guide in guides]), np.array([profiles[guide.date].seen for guide in guides])
    haze = np.array([profiles[guide.date].haze for guide in guides])
    worth = np.nan_to_num(nearness(days), nan=0.1) / (1 + ((haze - haze.min()) / 0.04) ** 2)
    need, side, chosen = np.tile(np.where(clear, 0.3, 1), (2, 1)), (days > 0).astype(int), []
    count, unseen = int(np.clip(SERIES_ENTRIES / entries, FEWEST_IN_SERIES, MOST_IN_SERIES)), np.ones(need.shape, bool)
    for turn in range(min(len(guides), max(count, MOST_GUIDES))):
        wanted = (turn < count) | ((unseen[side] & seen).mean(axis=1) > NEW_GROUND)
        if not wanted.any():
            break
        best = int(np.argmax(np.where(wanted & (worth >= 0), worth * np.choose(side, need @ seen.T), -1)))
        # The first view of a point on each side counts far more than any further one.
        need[side[best]] *= np.where(seen[best], np.where(unseen[side[best]], 0.2, 0.8), 1)
        unseen[side[best]] &= ~seen[best]
        worth[best], apart = -1, profiles[guides[best].date].offset - profiles[date].offset
        rows, columns = (np.sign(apart) * np.floor(np.abs(apart) + 0.35)).astype(int).tolist()
        chosen.append(replace(guides[best], shift=(rows, columns)))
    return Selection(date, chosen, dropped, True)


def _match(series: Prepared, probes: Sequence[Image], guide: Guide) -> Match:
    """Compare a history with the scene on the probe windows."""

    def pairs(guide: Guide) -> list[tuple[Image, Image]]:
        return [(p, guide.image(series, w)) for p, w in zip(probes, probe_windows(series.request.area), strict=True)]

    compared, strength = pairs(guide), None
    edges = [(*_edges(scene), *_edges(other)) for scene, other in compared]
    if sum(np.count_nonzero(seen & other_seen) for _, seen, _, other_seen in edges) >= 5 * FEWEST_PIXELS:
        correlation = _correlation([(first, second) for first, _, second, _ in edges])
        shift, _, strength = _best_shift(correlation) if correlation.any() else ((0, 0), None, None)
        if any(shift):
            compared = pairs(guide := replace(guide, shift=shift))
    covers = np.concatenate([other.seen[~probe.seen] for probe, other in compared])
    return Match(guide, _explained(compared), strength, covers)


def _choose(series: Prepared, date: int, matches: Sequence[Match]) -> Selection:
    """Keep the histories that predict the scene best, and any that alone see a part of its gaps."""
    related = [index for index, found in enumerate(matches) if not found.unrelated]
    # On a par, the earlier in the list wins: callers put the nearest dates first.
    waiting = sorted(related, key=lambda index: 0.002 * index - (matches[index].explained or 0))
    ranked, chosen = list(waiting), list[int]()
    views = np.zeros(len(matches[0].covers) if matches else 0)
    while waiting and len(chosen) < MOST_GUIDES:
        worth = [
            (max(matches[index].explained or 0, 0) + 0.05) * (1e-9 + (0.5**views)[matches[index].covers].sum())
            for index in waiting
        ]
        chosen.append(waiting.pop(int(np.argmax(worth))))
        views += matches[chosen[-1]].covers
    names = [series.dates[found.guide.date].name for found in matches]
    dropped = {names[index]: f"{MOST_GUIDES} others serve better" for index in waiting}
    dropped |= {name: UNRELATED for name, found in zip(names, matches, strict=True) if found.unrelated}
    return Selection(date, [matches[index].guide for index in ranked if index in chosen], dropped)


def _correlation(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Of two dates' edges, which are 0 where unknown, at each shift of the second. No shift is at its centre."""
    reach = int(np.clip(min(pairs[0][0].shape) // 3, NEAR, FAR))
    products = sum(cv2.matchTemplate(np.pad(second, reach), first, cv2.TM_CCORR) for first, second in pairs)
    energies = np.sum([[np.square(a[b != 0]).sum(), np.square(b[a != 0]).sum()] for a, b in pairs], axis=0, dtype=float)
    return products / np.sqrt(energies.prod()) if energies.all() else np.zeros_like(products)


def _best_shift(correlation: np.ndarray) -> tuple[tuple[int, int], np.ndarray, float]:
    """The shift that lines the dates up, if one clearly beats none; the same between pixels; and its correlation."""
    centre = len(correlation) // 2
    near = correlation[centre - NEAR : centre + NEAR + 1, centre - NEAR : centre + NEAR + 1]
    if correlation.max() > max(0.1, 1.5 * near.max(), 6 * correlation.std()):
        peak = np.array(np.unravel_index(correlation.argmax(), correlation.shape))
    else:
        peak = np.array(np.unravel_index(near.argmax(), near.shape)) + centre - NEAR
    if (strength := float(correlation[*peak])) < 0.1:
        return (0, 0), np.zeros(2), strength
    padded, (row, column) = np.pad(correlation, 1, "reflect"), peak + 1
    before, after = padded[[row - 1, row], [column, column - 1]], padded[[row + 1, row], [column, column + 1]]
    fraction = ((after - before) / (2 * np.maximum(2 * strength - before - after, 1e-6))).clip(-0.5, 0.5)
    rows, columns = (peak - centre).tolist() if strength >= 1.03 * correlation[centre, centre] else (0, 0)
    return (rows, columns), peak - centre + fraction, strength


def _explained(pairs: Sequence[tuple[Image, Image]]) -> float | None:
    """The share of the scene's variance that a regression on the other date explains on unseen pixels."""
    targets, inputs = [], []
    for scene, other in pairs:
        scene, other = (image.crop(slice(None, None, 2), slice(None, None, 2)) for image in (scene, other))
        both = scene.seen & other.seen
        targets.append(scene.values[:, both].T)
        inputs.append(other.values[:, both].T)
    y, x = np.concatenate(targets).astype(float), np.concatenate(inputs).astype(float)
    if len(y) < FEWEST_PIXELS or not y.var(axis=0).any():
        return None
    y, x = y - y.mean(axis=0), x - x.mean(axis=0)
    weights = np.linalg.lstsq(x[::2].T @ x[::2], x[::2].T @ y[::2], rcond=1e-7)[0]
    return float(1 - np.square(y[1::2] - x[1::2] @ weights).sum() / np.square(y[1::2]).sum())


def _edges(image: Image) -> tuple[np.ndarray, np.ndarray]:
    """Edge strength, which is alike across seasons and sensors, less its local mean; and where it's known."""
    values = np.where(image.known, image.values, np.float32(0))
    strength = np.zeros(values.shape[1:], np.float32)
    for band in values:
        for dx, dy in ((1, 0), (0, 1)):
            strength += np.square(cv2.Sobel(band, cv2.CV_32F, dx, dy, ksize=1))
    seen = cv2.erode(image.seen.view(np.uint8), np.ones((3, 3), np.uint8)).astype(np.float32)
    strength = strength**0.25 * seen
    local = cv2.blur(strength, (9, 9)) / np.maximum(cv2.blur(seen, (9, 9)), 1e-3)
    edges = (strength - local) * seen
    # The outline of a flood or of snow, in one date alone, mustn't outweigh all the others.
    limit = 1.5 * np.median(np.abs(edges[seen > 0][::7])) if seen.any() else 0
    return np.clip(edges, -limit, limit), seen > 0
