"""Choosing the histories that guide a target, and lining them up with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from msi_fill.core.grid import Window
from msi_fill.core.patch import Image
from msi_fill.core.series import Target, days_between
from msi_fill.engine.executor import Executor
from msi_fill.engine.prepare import Date, probe_windows
from msi_fill.engine.request import Request
from msi_fill.methods import affinity

MOST_GUIDES = 8
CANDIDATES = 24  # in a cube, the nearest dates that are ranked
UNRELATED = "nothing in it matches the scene"


@dataclass(frozen=True)
class Prepared:
    """A series whose dates are prepared and screened: what all its targets' tasks share."""

    request: Request
    dates: Mapping[int, Date]  # by position among the acquisitions
    rasters: Mapping[str, Date]  # files that the method's settings name, by setting


def compare_dates(series: Prepared, executor: Executor) -> Prepared:
    """Add what is worked out once for all targets."""
    return series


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
            # A shift uncovers a few pixels at the scene's edge. The last ones stand in for them.
            padding = [(0, 0), *inside.margins(wanted)]
            image = Image(np.pad(image.values, padding, "edge"), np.pad(image.known, padding, "edge"), image.roles)
        return replace(image, days=self.days)


@dataclass(frozen=True)
class Selection:
    date: int  # the target's
    guides: list[Guide]  # best first
    dropped: dict[str, str]  # the other histories' names, and why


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


def select(series: Prepared, target: Target, executor: Executor) -> Selection:
    """`target.histories` are all usable, and come nearest first."""
    time = series.dates[target.date].scene.date
    candidates = target.histories[: CANDIDATES if series.request.is_cube else 64]
    guides = [Guide(date, days_between(time, series.dates[date].scene.date)) for date in candidates]
    windows = probe_windows(series.request.area) if guides else []
    probes = list(executor.map(_probe, windows, series, target.date))
    matches = list(executor.map(_match, guides, series, probes, label="ranking histories"))
    return _choose(series, target.date, matches)


def _probe(series: Prepared, index: int, window: Window) -> Image:
    date = series.dates[index]
    image, masked = date.image(window).hiding(date.clouds(window) > 0), date.masked(window)
    return image if masked is None else image.hiding(masked)


def _match(series: Prepared, probes: Sequence[Image], guide: Guide) -> Match:
    """Compare a history with the scene on the probe windows."""

    def pairs(guide: Guide) -> list[tuple[Image, Image]]:
        return [(p, guide.image(series, w)) for p, w in zip(probes, probe_windows(series.request.area), strict=True)]

    compared = pairs(guide)
    correlation = affinity.edge_correlation(compared)
    if any(shift := affinity.best_shift(correlation)):
        compared = pairs(guide := replace(guide, shift=shift))
    covers = np.concatenate([other.seen[~probe.seen] for probe, other in compared])
    return Match(guide, affinity.explained(compared), None if correlation is None else correlation.max(), covers)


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
