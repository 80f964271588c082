"""The options that every interface shares, under the command line's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from msi_fill.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Options:
    method: str = "internal"
    lift: str | None = None
    set: Mapping[str, Any] = field(default_factory=dict)  # {"dip.steps": 500}
    no_clouds: bool = False
    no_scene_clouds: bool = False
    aoi: Any = None
    max_error: float | None = None
    bands: Sequence[str] | None = None
    keep_bands: Sequence[str] | None = None
    resolution: float | None = None
    offset: Any = None
    window: int | None = None  # side of a window in pixels; by default the method's own
    seed: int = 0
    device: str = "auto"
    workers: int | None = None
    scheduler: str | None = None
    quiet: bool = False

    def __post_init__(self) -> None:
        for name, least in (("seed", 0), ("workers", 1), ("window", 16)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}")
        for name in ("max_error", "resolution"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and float(value) > 0):
                raise UsageError(f"{name.replace('_', '-')} must be a number above 0, not {value!r}")
