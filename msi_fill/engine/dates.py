"""What is worked out for each date alone: how its numbers read, and where it looks cloudy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from msi_fill.core.grid import Window
from msi_fill.core.patch import Image
from msi_fill.core.scene import Block, Scene
from msi_fill.engine import screening
from msi_fill.engine.packed import PackedMap
from msi_fill.engine.tasks import Stages, after, staged, task
from msi_fill.sources import masks
from msi_fill.sources.layers import Unread
from msi_fill.sources.radiometry import Radiometry, decide

PROBE = 256
PROBES_A_SIDE = 3
RIM = 64


@dataclass(frozen=True)
class Date:
    name: str
    radiometry: Radiometry
    darkest: float  # blue reflectance
    evidence: PackedMap | None  # None when no clouds were looked for
    shift: tuple[int, int] = (0, 0)  # the scene's pixel (0, 0) shows at this row and column

    def image(self, scene: Scene, window: Window) -> Image:
        wanted = window.moved(*self.shift)
        inside = wanted.clipped(scene.grid.window)
        if inside == wanted or inside.is_empty:
            return self.radiometry.decode(scene.read(wanted, scene.spectral))
        # A shift uncovers a few pixels at the scene's edge. The last ones stand in for them.
        block = scene.read(inside, scene.spectral)
        padding = [(0, 0), *inside.margins(wanted)]
        return self.radiometry.decode(
            Block(np.pad(block.values, padding, "edge"), np.pad(block.valid, padding, "edge"))
        )

    def cloud_evidence(self, window: Window) -> np.ndarray | None:
        return None if self.evidence is None else self.evidence.read(window.moved(*self.shift))


def probe_windows(area: Window) -> list[Window]:
    """A few windows, spread evenly, that stand for the whole area."""

    def starts(low: int, high: int) -> list[int]:
        count = int(np.clip((high - low) // PROBE, 1, PROBES_A_SIDE))
        return [max(low, low + (high - low) * (2 * i + 1) // (2 * count) - PROBE // 2) for i in range(count)]

    corners = [(top, left) for top in starts(area.top, area.bottom) for left in starts(area.left, area.right)]
    return [Window(top, left, top + PROBE, left + PROBE).clipped(area) for top, left in corners]


def _rim_windows(area: Window) -> list[Window]:
    """Small windows in the corners and mid-edges, where all that a swath's sliver covers may lie."""
    if max(area.shape) <= PROBES_A_SIDE * PROBE:
        return []
    tops, lefts = (np.linspace(low, high - RIM, 3).astype(int).tolist() for low, high in (area[::2], area[1::2]))
    return [Window(top, left, top + RIM, left + RIM).clipped(area) for top in tops for left in lefts]


def study(scene: Scene, area: Window, offset: Any, look_for_clouds: bool, stages: Stages) -> Any:
    """The scene's Date, or a task that gives it."""
    windows = probe_windows(area) + _rim_windows(area)
    probes = stages.each("probing", [task(_read, staged(scene, window), window) for window in windows])
    described = scene.with_pixels(Unread())
    radiometry = stages.call(decide, described, probes, offset)
    darkest = stages.call(screening.darkest_blue, described, radiometry, probes)
    if not (look_for_clouds and screening.can_look(scene)):
        return stages.call(Date, scene.name, radiometry, darkest, None)
    side, halo = screening.look_size(scene.grid)
    scene = after(scene, darkest)
    pairs = [(core, core.grown(halo).clipped(scene.grid.window)) for core in area.tiles(side)]
    looks = [task(_look, staged(scene, outer), radiometry, core, outer) for core, outer in pairs]
    evidence = stages.call(PackedMap.join, stages.each("finding clouds", looks))
    return stages.call(Date, scene.name, radiometry, darkest, evidence)


def mask_kind(mask: Scene, area: Window, stages: Stages) -> Any:
    """How the mask's numbers are to be read, or a task that gives it."""
    windows = area.tiles(2048)
    found = stages.each("reading the mask", [task(_distinct, staged(mask, window), window) for window in windows])
    return stages.call(_kind, mask.bands, found)


def _read(scene: Scene, window: Window) -> Block:
    return scene.read(window)


def _look(scene: Scene, radiometry: Radiometry, core: Window, outer: Window) -> PackedMap:
    return PackedMap.of(core, screening.look(scene, radiometry, outer)[core.within(outer)])


def _distinct(mask: Scene, window: Window) -> np.ndarray:
    block = mask.read(window)
    values = block.values[block.valid]
    # Masks come in long runs, so dropping repeats first spares most of the sort.
    return np.unique(np.append(values[:1], values[1:][values[1:] != values[:-1]]))


def _kind(bands: Sequence, found: list[np.ndarray]) -> Any:
    return masks.kind(bands, np.unique(np.concatenate(found)))
