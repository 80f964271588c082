"""Job files: the command's options, and optionally its scenes, in TOML."""

import difflib
import glob
import os
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from msi_fill import methods
from msi_fill.core.naming import is_pattern, is_remote
from msi_fill.errors import UsageError
from msi_fill.options import Options

SYNONYMS = {"scene": "scenes", "histories": "history"}
PATH_OPTIONS = ("scenes", "history", "mask", "output", "catalog")


def read_job(path: Path, known: Collection[str]) -> dict[str, Any]:
    """The file's options by their Python names, with its relative paths made relative to the file."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"can't read the job file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        hint = "; write a path with / or in 'single quotes'" if "\\" in str(error) or "hex" in str(error) else ""
        raise UsageError(f"{path} is not valid TOML: {error}{hint}") from error

    job: dict[str, Any] = {}
    for key, value in table.items():
        name = SYNONYMS.get(key, key.replace("-", "_"))
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, n=1)
            advice = f"did you mean {close[0].replace('_', '-')}?" if close else "a method's settings go under [set]"
            raise UsageError(f"{path}: there is no option {key}; {advice}")
        if name in job:
            raise UsageError(f"{path}: {key} is given twice")
        job[name] = value

    for name in PATH_OPTIONS:
        if isinstance(job.get(name), list):
            job[name] = [_beside(path, name, item) for item in job[name]]
        elif name in job:
            job[name] = _beside(path, name, job[name])
    if isinstance(job.get("aoi"), str) and Path(job["aoi"]).suffix[1:].isalpha():  # a file, and not bounds
        job["aoi"] = _beside(path, "aoi", job["aoi"])
    if "set" in job:
        job["set"] = _settings(path, job["set"])
    return job


def _settings(path: Path, table: Any) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError(f"{path}: write settings as a table, such as [set.dip] followed by steps = 500")
    return {methods.setting_key(key): value for key, value in _flatten(table).items()}


def override(path: Path, job: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The job's options under those `given`. Settings of a stage that the latter replace are dropped with it."""
    methods.look_in(path.parent)
    options = job | given
    method = options.get("method", Options.method)
    if "method" in given and "lift" not in given and method not in methods.FILL_RGB_ONLY:
        options.pop("lift", None)
    lift, settings = options.get("lift"), job.get("set", {})
    if given.keys() & {"method", "lift"}:
        before = (methods.stage_of(job[key]) for key in ("method", "lift") if key in job)
        replaced = {*methods.NAMES, *before} - methods.stage_names(method, lift).keys()
        settings = {key: value for key, value in settings.items() if key.partition(".")[0] not in replaced}
    for key, kind in methods.path_settings(method, lift).items() if settings else ():
        if settings.get(key):
            located = _beside(path, key, settings[key])
            if kind != "model" or os.path.exists(located):  # any other is a hub id
                settings[key] = located
    return options | {"set": settings | given.get("set", {})}


def _flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _beside(job: Path, name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"{job}: {name} takes a path in quotes, not {value!r}")
    if not value.isprintable() and any(sign in value for sign in "\b\t\n\f\r"):
        raise UsageError(f"{job}: a backslash in {name} was read as an escape; write / or use 'single quotes'")
    if is_remote(value):
        return value
    value = os.path.expanduser(value.replace("\\", "/"))
    joined = os.path.join(job.parent, value)
    return os.path.join(glob.escape(str(job.parent)), value) if is_pattern(joined) and is_pattern(value) else joined
