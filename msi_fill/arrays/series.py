"""Filling every date of a cube: which other dates may help, and what of them is hidden."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.delayed import Delayed

from msi_fill.arrays.assembly import Result, Run
from msi_fill.core.grid import Window
from msi_fill.core.scene import Block, Pixels, Scene
from msi_fill.engine.dates import mask_kind
from msi_fill.engine.order import MOST_HISTORIES, covering
from msi_fill.engine.tasks import Stages, task
from msi_fill.errors import UsageError
from msi_fill.progress import track
from msi_fill.sources import masks

CANDIDATES = 24  # the dates that the engine chooses among, unless max_days says how far to look


def fill_dates(
    run: Run, scenes: Sequence[Scene], gaps: Sequence[Scene | None], histories: Sequence[Scene], max_days: float | None
) -> list[Result]:
    """Fill each scene from the histories or, with none, from the other scenes."""
    others = histories or [_hiding(scene, mask, run) for scene, mask in zip(scenes, gaps, strict=True)]
    dates: dict = {}

    def fill(index: int) -> Result:
        pool = others if histories else [*others[:index], *others[index + 1 :]]
        by_position = range(len(pool)) if histories else [n - index for n in range(len(others)) if n != index]
        return run.fill(scenes[index], nearest(scenes[index], pool, max_days, by_position), gaps[index], dates)

    if run.runner is None:
        return [fill(index) for index in range(len(scenes))]
    windows = len(scenes[0].grid.window.tiles(run.options.window or run.method.window))
    threads = ThreadPoolExecutor(run.runner.scenes_at_once(windows, not run.method.quick))
    try:
        return list(track(threads.map(fill, range(len(scenes))), "Filling dates", run.options.quiet, len(scenes)))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def nearest(scene: Scene, others: Sequence[Scene], max_days: float | None, steps: Sequence[int]) -> list[Scene]:
    """The dates that may help, nearest first, from before and after in turn. Undated ones lie `steps` away."""
    if max_days is not None and not max_days >= 0:
        raise UsageError(f"max_days must be 0 or more, not {max_days}")
    if scene.date is None or any(other.date is None for other in others):
        if max_days is not None:
            raise UsageError("max_days needs a `time` coordinate of dates, on the scene and on every history")
        days = np.array(steps, float)
    else:
        days = np.array([(other.date - scene.date) / np.timedelta64(1, "D") for other in others])  # type: ignore[operator]
    by_distance = [
        n for n in np.argsort(np.abs(days), kind="stable") if max_days is None or round(abs(days[n])) <= max_days
    ]
    sides = [n for n in by_distance if days[n] < 0], [n for n in by_distance if not days[n] < 0]
    turn = {n: place for side in sides for place, n in enumerate(side)}
    return [others[n] for n in sorted(by_distance, key=turn.__getitem__)][
        : CANDIDATES if max_days is None else MOST_HISTORIES
    ]


def _hiding(scene: Scene, mask: Scene | None, run: Run) -> Scene:
    """The date as a history: what its mask covers is no help to the others."""
    if mask is None:
        return scene
    aligned = covering(mask, scene, mask=True)
    kind = mask_kind(aligned, scene.grid.window, Stages(run.runner, quiet=True))
    layers = len(aligned.bands)
    layer_of = {band: band for band in range(layers)} if layers == len(scene.bands) else {}
    layer_of = layer_of or {band: min(position, layers - 1) for position, band in enumerate(scene.spectral)}
    return scene.with_pixels(_Masked(scene.pixels, aligned.pixels, kind, layer_of))


@dataclass(frozen=True, eq=False)
class _Masked(Pixels):
    source: Pixels
    mask: Pixels
    kind: Any
    layer_of: dict[int, int]  # the mask's layer for each band that it covers

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        block = self.source.read(window, bands)
        hidden = masks.decode(self.mask.read(window, range(max(self.layer_of.values()) + 1)), self.kind)
        valid = block.valid.copy()
        for seen, band in zip(valid, bands, strict=True):
            if band in self.layer_of:
                seen &= ~hidden[self.layer_of[band]]
        return Block(block.values, valid)

    def staged(self, window: Window) -> Any:
        parts = self.source.staged(window), self.mask.staged(window), self.kind
        return task(_Masked, *parts, self.layer_of) if any(isinstance(part, Delayed) for part in parts) else self

    def after(self, gate: Any) -> Pixels:
        return replace(self, source=self.source.after(gate), mask=self.mask.after(gate))
