"""Checking a request before any pixel is read, and putting all its sources on one grid."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from msi_fill import methods, sources
from msi_fill.core import bands as band_names
from msi_fill.core.grid import Grid, Window
from msi_fill.core.scene import Scene
from msi_fill.core.series import Acquisition, Series, Target
from msi_fill.engine.executor import CORES
from msi_fill.errors import InputError, MsiFillError, UsageError
from msi_fill.methods.base import Context, Method, Roles
from msi_fill.options import Options
from msi_fill.sources.align import align, aoi_window

MOST_PIXELS = 65_536**2
MOST_BANDS = 256
MOST_HISTORIES = 64  # that are given for one scene
MOST_DATES = 4096
SIDES = (1024, 768, 512, 256)  # of a window: whole blocks of the usual files
WINDOW_ENTRIES = 70e6  # in the bands of a target and its guides, which bounds the memory
AOI_MARGIN = 192  # pixels of context around an area of interest


class NoOverlapError(InputError):
    """A history that shows another place."""


@dataclass(frozen=True)
class Request:
    """What is asked of a series. It holds no source."""

    options: Options
    method: Method
    settings: dict[str, Any]
    context: Context
    grid: Grid  # of the sources
    output: Window  # what is written
    area: Window  # what is learned from
    side: int  # of the windows that are surveyed
    is_cube: bool
    is_pool: bool

    @staticmethod
    def of(series: Series, options: Options) -> "Request":
        method, scene = build_method(options), series.template
        if math.prod(scene.grid.window.shape) > MOST_PIXELS:
            size = "x".join(map(str, scene.grid.window.shape))
            raise InputError(f"{scene.name} is {size} pixels, past the limit of {MOST_PIXELS:,}; cut it into tiles")
        if len(series.targets) > MOST_DATES:
            raise InputError(f"{len(series.targets)} dates are past the limit of {MOST_DATES}; split the period")
        output = scene.grid.window if options.aoi is None else aoi_window(options.aoi, scene.grid)
        return Request(
            options=replace(options, aoi=None),
            method=method,
            settings=methods.all_settings(*options.stages),
            context=Context(options.seed, options.device, options.quiet, options.workers or CORES),
            grid=scene.grid,
            output=output,
            area=output.grown(AOI_MARGIN).clipped(scene.grid.window),
            side=_side(series),
            is_cube=series.is_cube,
            is_pool=series.is_pool,
        )

    @property
    def output_grid(self) -> Grid:
        return self.grid.crop(self.output)

    @property
    def windows(self) -> list[Window]:
        """What is filled at a time, on the output's grid."""
        return self.output_grid.window.tiles(self.options.window or min(self.method.window, self.side))

    def bands(self, scene: Scene) -> list[int]:
        """The scene's bands that are written."""
        keep = self.options.keep_bands
        return band_names.select(scene.bands, keep) if keep else list(range(len(scene.bands)))

    def aligned(self, acquisition: Acquisition, template: Scene) -> Acquisition:
        """The acquisition and its mask on the grid."""
        scene, mask = acquisition.scene, acquisition.mask
        if len(scene.bands) > MOST_BANDS:
            raise InputError(f"{scene.name} has {len(scene.bands)} bands, past the limit of {MOST_BANDS}")
        if not scene.spectral:
            raise InputError(f"{scene.name} has no spectral band; name its bands with --bands")
        if scene.grid != self.grid:
            scene = covering(scene, template)
        if mask:
            mask = covering(mask, template, mask=True)
            if len(mask.bands) not in (1, len(scene.spectral), len(scene.bands)):
                raise InputError(
                    f"{mask.name} has {len(mask.bands)} bands; a mask needs 1, or the scene's {len(scene.bands)}"
                )
        return replace(acquisition, scene=scene, mask=mask)

    def check(self, target: Target, scenes: Sequence[Scene], problems: Mapping[int, MsiFillError]) -> None:
        """Refuse a target that can't be filled. `problems` says why some dates can't be used."""
        scene = scenes[target.date]
        if target.date in problems:
            raise problems[target.date]
        self.bands(scene)
        failed = [problems[date] for date in target.histories if date in problems]
        fatal = [problem for problem in failed if not (self.is_pool or isinstance(problem, NoOverlapError))]
        if fatal or (failed and len(failed) == len(target.histories)):
            raise (fatal or failed)[0]
        self.method.check(_roles(scene), [_roles(scenes[date]) for date in target.histories if date not in problems])


def build_method(options: Options) -> Method:
    """Interfaces call this first, so that wrong usage is reported before wrong data."""
    sources.check_options(options)
    method = methods.build(*options.stages)
    if options.max_error is not None and not method.quick:
        raise UsageError(f"--max-error needs error90, and {options.method} is too slow to calibrate it")
    return method


def check_history_count(count: int) -> None:
    if count > MOST_HISTORIES:
        raise UsageError(f"{count} histories are past the limit of {MOST_HISTORIES}; pass the nearest dates")


def covering(other: Scene, scene: Scene, mask: bool = False) -> Scene:
    """`other` on the scene's grid, which it must overlap."""
    if aligned := align(other, scene.grid, mask=mask):
        return aligned
    if mask:
        raise InputError(f"{other.name}: no overlap with {scene.name}")
    raise NoOverlapError(f"{other.name}: no overlap with {scene.name}; a history must show the same place")


def _side(series: Series) -> int:
    guides = min(max(len(target.histories) for target in series.targets), 8)
    bands = (1 + guides) * max(len(acquisition.scene.spectral) for acquisition in series.acquisitions)
    return next((side for side in SIDES if side**2 * bands <= WINDOW_ENTRIES), SIDES[-1])


def _roles(scene: Scene) -> Roles:
    return tuple(scene.bands[index].role for index in scene.spectral)
