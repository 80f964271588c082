"""Choosing the histories that guide a scene, and lining them up with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from msi_fill.core.grid import Window
from msi_fill.core.patch import Image
from msi_fill.core.scene import Scene
from msi_fill.engine import screening
from msi_fill.engine.dates import Date
from msi_fill.methods import affinity
from msi_fill.sources import masks

MOST_GUIDES = 8
UNRELATED = "nothing in it matches the scene"


@dataclass(frozen=True)
class Lineup:
    scene: Date
    mask_kind: Any
    guides: dict[int, Date]  # by place among the histories, best first
    dropped: dict[str, str]

    def masked(self, mask: Scene | None, window: Window) -> np.ndarray | None:
        """The user's gaps: one layer, or one for each band."""
        return None if mask is None else masks.decode(mask.read(window), self.mask_kind)


@dataclass(frozen=True)
class Match:
    date: Date
    explained: float | None
    edges: float | None
    covers: np.ndarray  # which of the probes' gap pixels it sees

    @property
    def unrelated(self) -> bool:
        if self.edges is None or self.explained is None:
            return False
        # Two unrelated landscapes explain some of each other by chance, and so do a small scene's edges.
        return (self.edges < 0.06 and self.explained < 0.3) or (self.edges < 0.25 and self.explained < 0.01)


def hide_mask(image: Image, scene: Scene, masked: np.ndarray | None) -> Image:
    if masked is None:
        return image
    return image.hiding(masked[scene.spectral] if len(masked) == len(scene.bands) else masked)


def probe_scene(scene: Scene, date: Date, mask: Scene | None, mask_kind: Any, window: Window) -> Image:
    masked = Lineup(date, mask_kind, {}, {}).masked(mask, window)
    return _screened(hide_mask(date.image(scene, window), scene, masked), date, window)


def match(probes: Sequence[Image], parts: Sequence[Scene], date: Date, windows: Sequence[Window]) -> Match:
    """Compare a history with the scene on the probe windows."""

    def pairs(date: Date) -> list[tuple[Image, Image]]:
        return [(p, _screened(date.image(h, w), date, w)) for p, h, w in zip(probes, parts, windows, strict=True)]

    compared = pairs(date)
    correlation = affinity.edge_correlation(compared)
    if any(shift := affinity.best_shift(correlation)):
        compared = pairs(date := replace(date, shift=shift))
    covers = np.concatenate([other.seen[~probe.seen] for probe, other in compared])
    return Match(date, affinity.explained(compared), None if correlation is None else correlation.max(), covers)


def choose(scene: Date, mask_kind: Any, matches: Sequence[Match], dropped: dict[str, str]) -> Lineup:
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
    dropped = dropped | {matches[index].date.name: f"{MOST_GUIDES} others serve better" for index in waiting}
    dropped |= {found.date.name: UNRELATED for found in matches if found.unrelated}
    return Lineup(scene, mask_kind, {index: matches[index].date for index in ranked if index in chosen}, dropped)


def _screened(image: Image, date: Date, window: Window) -> Image:
    evidence = date.cloud_evidence(window)
    return image if evidence is None else image.hiding(screening.flagged(evidence))
