"""The options that every interface shares, under the command line's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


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
