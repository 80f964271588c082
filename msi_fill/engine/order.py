"""Checking a request before any pixel is read, and putting all its sources on the scene's grid."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from msi_fill import methods
from msi_fill.core import bands as band_names
from msi_fill.core.grid import Window
from msi_fill.core.scene import Scene
from msi_fill.engine import screening
from msi_fill.errors import InputError, UsageError
from msi_fill.methods.base import Context, Method, Roles
from msi_fill.options import Options
from msi_fill.sources import open_scene
from msi_fill.sources.align import align, aoi_window

MOST_PIXELS = 65_536**2
MOST_BANDS = 256
MOST_HISTORIES = 64
AOI_MARGIN = 192  # pixels of context around an area of interest


@dataclass(frozen=True)
class Order:
    """All that a task needs to know of the request. It holds no pixels."""

    name: str
    options: Options
    method: Method
    settings: dict[str, Any]
    context: Context
    output: Window  # what is written
    area: Window  # what is learned from
    window: int
    bands: list[int]
    spectral_names: list[str]
    written: list[bool]  # for each spectral band
    wants_scene_clouds: bool
    unscreened: list[str]  # optical histories in which clouds can't be looked for
    placed_by_shape: bool  # files without a CRS: only their content says that they show one place
    dropped: dict[str, str]
    lenient: bool


@dataclass(frozen=True)
class Sources:
    scene: Scene
    histories: list[Scene]
    mask: Scene | None
    rasters: dict[str, Scene]

    def each(self, change: Callable[[Scene], Scene]) -> "Sources":
        rasters = {name: change(raster) for name, raster in self.rasters.items()}
        return Sources(change(self.scene), list(map(change, self.histories)), self.mask and change(self.mask), rasters)


def place_order(
    scene: Scene, histories: Sequence[Scene], mask: Scene | None, options: Options, lenient: bool
) -> tuple[Order, Sources]:
    recipe = options.stages
    method = methods.build(*recipe)
    if options.max_error is not None and not method.quick:
        raise UsageError(f"--max-error needs error90, and {options.method} is too slow to calibrate it")
    _check_limits(scene, histories)
    unused = {} if method.uses_history else {history.name: "these settings use no history" for history in histories}
    histories = [] if unused else histories
    aligned = [align(history, scene.grid) for history in histories]
    guides = [history for history in aligned if history]
    if histories and not guides:
        names = ", ".join(history.name for history in histories)
        raise InputError(f"{names}: no overlap with {scene.name}; a history must show the same place")
    rasters = {
        key.partition(".")[2]: covering(open_scene(path), scene)
        for key, path in methods.all_settings(*recipe, flag="raster").items()
        if path
    }
    if mask:
        mask = covering(mask, scene, mask=True)
        if len(mask.bands) not in (1, len(scene.spectral), len(scene.bands)):
            raise InputError(
                f"{mask.name} has {len(mask.bands)} bands; a mask needs 1, or the scene's {len(scene.bands)}"
            )
    method.check(_roles(scene), [_roles(guide) for guide in guides])

    output = scene.grid.window if options.aoi is None else aoi_window(options.aoi, scene.grid)
    written = band_names.select(scene.bands, options.keep_bands) if options.keep_bands else range(len(scene.bands))
    order = Order(
        name=scene.name,
        options=replace(options, aoi=None),
        method=method,
        settings=methods.all_settings(*recipe),
        context=Context(options.seed, options.device, options.quiet, options.workers or os.cpu_count() or 1),
        output=output,
        area=output.grown(AOI_MARGIN).clipped(scene.grid.window),
        window=options.window or method.window,
        bands=list(written),
        spectral_names=[scene.bands[index].name for index in scene.spectral],
        written=[index in written for index in scene.spectral],
        wants_scene_clouds=not (options.no_clouds or options.no_scene_clouds or mask),
        unscreened=[
            g.name
            for g in guides
            if not (options.no_clouds or screening.can_look(g) or any(b.is_radar for b in g.bands))
        ],
        placed_by_shape=scene.grid.crs is None and scene.metadata is not None,
        dropped=unused
        | {h.name: "it misses the scene" for h, found in zip(histories, aligned, strict=True) if not found},
        lenient=lenient,
    )
    return order, Sources(scene, guides, mask, rasters)


def _check_limits(scene: Scene, histories: Sequence[Scene]) -> None:
    if len(histories) > MOST_HISTORIES:
        raise UsageError(f"{len(histories)} histories are past the limit of {MOST_HISTORIES}; pass the nearest dates")
    if math.prod(scene.grid.window.shape) > MOST_PIXELS:
        size = "x".join(map(str, scene.grid.window.shape))
        raise InputError(f"{scene.name} is {size} pixels, past the limit of {MOST_PIXELS:,} in all; cut it into tiles")
    for source in (scene, *histories):
        if len(source.bands) > MOST_BANDS:
            raise InputError(f"{source.name} has {len(source.bands)} bands, past the limit of {MOST_BANDS}")
        if not source.spectral:
            raise InputError(f"{source.name} has no spectral band; name its bands with --bands")


def covering(other: Scene, scene: Scene, mask: bool = False) -> Scene:
    """`other` on the scene's grid, which it must overlap."""
    if aligned := align(other, scene.grid, mask=mask):
        return aligned
    raise InputError(f"{other.name}: no overlap with {scene.name}")


def _roles(scene: Scene) -> Roles:
    return tuple(scene.bands[index].role for index in scene.spectral)
