"""The MSI_FILL_* tags: how an output was made, and whether a rerun would make the same."""

import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import rasterio

from msi_fill import __version__, methods
from msi_fill.core.grid import Window
from msi_fill.core.naming import is_local_path, redact
from msi_fill.core.result import Summary
from msi_fill.core.scene import Scene
from msi_fill.errors import OutputError
from msi_fill.options import Options
from msi_fill.output.publish import Destination
from msi_fill.sources import input_files
from msi_fill.sources.raster import open_dataset

FORMAT = 1  # of the tags, the quality file and the JSON lines
PREFIX = "MSI_FILL_"
HASHED_BYTES = 64 << 20  # a larger file is known by its size and time
IDLE_OPTIONS = ("workers", "scheduler", "quiet")  # these never change a pixel


@dataclass(frozen=True)
class Recipe:
    """Everything that decides an output. Inputs are given by their fingerprints."""

    scene: str
    mask: str | None
    histories: list[str]  # those offered
    options: dict[str, str]  # a digest of each


def option_digests(options: Options, cog: bool) -> dict[str, str]:
    stages = options.stages
    values: dict[str, Any] = vars(options) | {"cog": cog, "method": list(methods.stages(*stages))}
    del values["lift"], values["set"]  # spelled out, so that naming a default changes nothing
    values |= methods.all_settings(*stages)
    return {name: _digest(_spelling(value)) for name, value in values.items() if name not in IDLE_OPTIONS}


@dataclass(frozen=True)
class Record:
    """What an output remembers of the run that made it."""

    recipe: Recipe
    used: list[str]  # fingerprints of the histories
    layers: list[str]
    report: bool

    def difference(self, recipe: Recipe) -> str | None:
        """Why `recipe` must give another result. New histories may or may not: only a survey tells."""
        if recipe.scene != self.recipe.scene:
            return "from another scene"
        if recipe.mask != self.recipe.mask:
            return "with another mask"
        if changed := sorted({name for name, _ in recipe.options.items() ^ self.recipe.options.items()}):
            return f"with other settings ({', '.join(changed)})"
        return None if set(self.used) <= set(recipe.histories) else "with other histories"


def tags(summary: Summary, record: Record, mask: Scene | None, options: Options) -> dict[str, str]:
    facts = summary.to_dict()
    chosen = {
        field.name: value
        for field in fields(options)
        if field.name not in (*IDLE_OPTIONS, "method", "set", "seed")
        and _spelling(value := getattr(options, field.name)) != _spelling(field.default)
    }
    if "aoi" in chosen and len(str(chosen["aoi"])) > 256:  # the output's grid tells the area
        chosen["aoi"] = "a geometry"
    values = {name.upper().removeprefix(PREFIX): value for name, value in summary.tags.items()} | {
        "FORMAT": FORMAT,
        "VERSION": __version__,
        "METHOD": summary.method,
        "SETTINGS": _without_folders(summary.settings),
        "OPTIONS": _without_folders(chosen),
        "SEED": summary.seed,
        "SCENE": summary.scene,
        "HISTORIES": summary.histories,
        "MASK": mask and mask.name,
        "COUNTS": facts["counts"],
        "SELF_CHECK": facts["self_check"],
        "RECORD": asdict(record),
    }
    return {
        PREFIX + name: redact(value) if isinstance(value, str) else to_json(value)
        for name, value in values.items()
        if value is not None
    }


def _without_folders(values: Mapping[str, Any]) -> dict[str, Any]:
    """Outputs get passed around, and a path tells of its owner."""
    return {key: Path(value).name if is_local_path(value) else value for key, value in values.items()}


def to_json(value: Any) -> str:
    """Strict JSON on one line, without secrets."""
    return json.dumps(_plain(value))


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {redact(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int) else redact(str(value))


def _read_tags(path: str | Path) -> dict[str, str]:
    try:
        with open_dataset(path, driver="GTiff") as dataset:
            return dataset.tags()
    except rasterio.RasterioIOError:
        return {}


def is_ours(path: str | Path) -> bool:
    return os.path.isfile(path) and f"{PREFIX}VERSION" in _read_tags(path)


def read_record(path: Path) -> Record | None:
    """None unless the file is ours, and in today's format."""
    found = _read_tags(path) if path.is_file() else {}
    if found.get(f"{PREFIX}FORMAT") != str(FORMAT):
        return None
    try:
        values = json.loads(found[f"{PREFIX}RECORD"])
        record = Record(**values | {"recipe": Recipe(**values["recipe"])})
        return record if all(map(str.isidentifier, record.layers)) else None  # they become file names
    except (KeyError, TypeError, ValueError):
        return None


def fingerprint(scene: Scene) -> str:
    """Changes when the scene does, but not when it is moved or its URL is signed afresh."""
    # A GIS adds statistics and overviews to files that it only shows. What else sidecars hold is in `layout`.
    files = [path for path in input_files(scene) if not path.name.endswith((".aux.xml", ".ovr"))]
    grid, bands = scene.grid, [(band.name, band.scale, band.offset) for band in scene.bands]
    layout = [grid.height, grid.width, grid.transform[:6], bands, str(scene.nodata)]
    if files:
        return _digest([layout, sorted(map(_file_print, files))])
    middle = Window(0, 0, 64, 64).moved(grid.height // 2, grid.width // 2).clipped(grid.window)
    return _digest([layout, scene.name, hashlib.sha256(scene.read(middle).values.tobytes()).hexdigest()])


def _file_print(path: Path) -> str:
    status = path.stat()
    if status.st_size > HASHED_BYTES or not path.is_file():
        return f"{status.st_size} {status.st_mtime_ns}"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _spelling(value: Any) -> Any:
    """One form for a value, whether it was typed, read from a job file or passed from Python."""
    if isinstance(value, list | tuple | np.ndarray):
        return ",".join(str(_spelling(item)) for item in value)
    if isinstance(value, Mapping):
        return {key: _spelling(item) for key, item in sorted(value.items())}
    if is_local_path(value) and os.path.isfile(value):
        return _file_print(Path(value))
    if is_local_path(value) and len(Path(value).parts) > 1:
        return os.path.realpath(value)
    try:
        return repr(float(value))
    except (TypeError, ValueError):
        return str(getattr(value, "__geo_interface__", value))


def _digest(value: Any) -> str:
    return hashlib.sha256(to_json(value).encode()).hexdigest()[:16]


def kept_record(destination: Destination, recipe: Recipe) -> Record | None:
    """The record of an output that must be kept, if there is one. Refuses one that `recipe` can't have made."""
    destination.check(destination.paths(), replaceable=destination.paths())
    if destination.overwrite or not os.path.lexists(destination.output):
        return None
    record = read_record(destination.output)
    if record is None:
        raise _exists(destination, "has no record of how it was made")
    if difference := record.difference(recipe):
        raise _exists(destination, f"was made {difference}")
    if missing := [path.name for path in destination.paths(record.layers) if not path.exists()]:
        raise _exists(destination, f"{missing[0]} does not")
    return record


def check_histories(destination: Destination, kept: Record, used: Sequence[str]) -> None:
    if sorted(used) != sorted(kept.used):
        raise _exists(destination, "was made with other histories")


def old_companions(destination: Destination, recipe: Recipe) -> list[Path]:
    """The companions of an earlier output, which go with it.

    Without --overwrite, only those of this very recipe: a run that is killed while it names its files leaves them.
    """
    record = read_record(destination.quality)
    if record is None or not (destination.overwrite or record.recipe == recipe):
        return []
    return replace(destination, with_report=record.report).companions(record.layers)


def _exists(destination: Destination, why: str) -> OutputError:
    return OutputError(f"{destination.output} exists and {why}; pass --overwrite to replace it")
