"""The --offset option: one number for every file, or NAME=NUMBER for each."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from msi_fill.errors import UsageError
from msi_fill.scene import Scene


def parse(offset: Any) -> dict[str, float | None]:
    """The DN that stands for zero reflectance, by file name; under "" for all others. None leaves it to the data.

    ESA writes the offset as -1000 and people speak of +1000, so the sign is ignored; 0.1 is the same in reflectance.
    """
    if offset is None:
        return {}
    if isinstance(offset, Mapping):
        pairs = [(os.fspath(name), value) for name, value in offset.items()]
    else:
        items = offset if isinstance(offset, list | tuple) else str(offset).split(",")
        pairs = [(name, value) for name, _, value in (str(item).rpartition("=") for item in items)]
    return {name.strip(): _number(value) for name, value in pairs}


def _number(value: Any) -> float | None:
    if value is None or str(value).strip() == "auto":
        return None
    try:
        size = abs(float(value))
    except (TypeError, ValueError):
        size = math.nan
    if not size < math.inf:
        raise UsageError(f"--offset takes a number such as 1000 or 0, or FILE=NUMBER; got {value}")
    return size * 10000 if size < 1 else size


def offset_for(scene: Scene, offset: Any) -> float | None:
    offsets = parse(offset)
    named = [name for name in offsets if _names(name, scene)]
    return offsets[max(named, key=len)] if named else offsets.get("")


def check_names(offset: Any, scenes: Sequence[Scene]) -> None:
    """Refuse an offset for a file that isn't there, which would otherwise be ignored in silence."""
    for name in parse(offset):
        if name and not any(_names(name, scene) for scene in scenes):
            raise UsageError(f"--offset names {name}, but the inputs are {', '.join(s.name for s in scenes)}")


def _names(name: str, scene: Scene) -> bool:
    parts = PurePath(name).parts
    by_path = bool(parts) and PurePath(scene.location).parts[-len(parts) :] == parts
    return name == scene.name or by_path or (bool(name) and os.path.abspath(name) == scene.location)
