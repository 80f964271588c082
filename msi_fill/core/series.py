"""The unit of work: the acquisitions of one place, and which of them are to be filled."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from msi_fill.core.grid import Grid
from msi_fill.core.result import Summary
from msi_fill.core.scene import Scene
from msi_fill.errors import UsageError

OVERPASS = np.timedelta64(5, "m")  # neighbouring tiles are seconds apart, and the next satellite ten minutes or more


class MaskScope(Enum):
    TARGET = auto()  # it marks the gaps when this date is filled, and says nothing when the date helps another
    SERIES = auto()  # one mask for all dates: it holds when this date helps another, which is screened as well
    DATE = auto()  # this date's own clouds: it always holds, and none are detected


@dataclass(frozen=True)
class Acquisition:
    scene: Scene
    mask: Scene | None = None
    mask_scope: MaskScope = MaskScope.DATE


@dataclass(frozen=True)
class Target:
    """A date to fill, and the dates that may help. Both are positions among the acquisitions."""

    date: int
    histories: tuple[int, ...] = ()
    step: np.datetime64 | None = None  # the regular step that it stands for


@dataclass(frozen=True)
class Series:
    """All acquisitions are brought onto the first target's grid."""

    acquisitions: Sequence[Acquisition]
    targets: Sequence[Target]
    is_cube: bool = False  # the targets make one result, so one that is too cloudy stays empty and is no error
    is_pool: bool = False  # the user didn't choose each history, so one that can't be used is only left out

    @property
    def template(self) -> Scene:
        return self.acquisitions[self.targets[0].date].scene


@dataclass(frozen=True)
class FilledArrays:
    """A filled series as (date, layer, y, x) arrays of NumPy or Dask."""

    scene: Scene  # whose bands and encoding they have
    grid: Grid
    bands: list[int]  # those of the scene's that were kept
    steps: np.ndarray | None  # the dates' times, if they are not the acquisitions'
    values: Any
    valid: Any
    quality: Any
    summaries: list[Any]  # each a Summary, or a Delayed that gives it

    @property
    def spectral_names(self) -> list[str]:
        return [self.scene.bands[band].name for band in self.bands if self.scene.bands[band].spectral]


def days_between(start: np.datetime64 | None, end: np.datetime64 | None) -> float:
    """NaN unless both are known."""
    return np.nan if start is None or end is None else float((end - start) / np.timedelta64(1, "D"))


def nearest(days: Sequence[float], max_days: float | None = None) -> list[int]:
    """The positions of the dates that lie `days` away, nearest first, from before and after in turn; undated last."""
    by_distance = np.argsort(np.abs(days), kind="stable").tolist()
    dated = [n for n in by_distance if np.isfinite(days[n]) and (max_days is None or round(abs(days[n])) <= max_days)]
    sides = [n for n in dated if days[n] < 0], [n for n in dated if days[n] >= 0]
    turn = {n: place for side in sides for place, n in enumerate(side)}
    return sorted(dated, key=turn.__getitem__) + [n for n in by_distance if np.isnan(days[n])]


def helpers(scenes: Sequence[Scene], date: int, among: Sequence[int], max_days: float | None) -> tuple[int, ...]:
    """Those of the dates `among` that may help `date`, nearest first. In an undated series, by their position."""
    others = [other for other in among if other != date]
    days = [days_between(scenes[date].date, scenes[other].date) for other in others]
    if max_days is not None and np.isnan(days).any():
        undated = next(scenes[index].name for index in (date, *others) if scenes[index].date is None)
        raise UsageError(f"max_days needs a `time` for the scene and every history, and {undated} has none")
    if date in among and np.isnan(days).all():
        days = [other - date for other in others]
    return tuple(others[position] for position in nearest(days, max_days))


def error_ratios(summary: Summary, names: Sequence[str]) -> np.ndarray:
    """For each band, what `error90` is multiplied by to give that band's own bound."""
    ratios = summary.self_check.band_error_ratio if summary.self_check else {}
    return np.array([ratios.get(name, 1) for name in names], np.float32)
