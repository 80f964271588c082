"""Ways to fill a patch, by name, and the public names that a method of your own needs (see docs/extending.md).

A method's settings are its dataclass's fields. `--set`, job files and `--list-settings` all derive from them.
"""

import dataclasses
import hashlib
import importlib
import inspect
import os
import pkgutil
import sys
import traceback
import types
import typing
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from msi_fill.errors import UsageError

if TYPE_CHECKING:
    from msi_fill.core.patch import ErrorFeatures, Holdout, Image, Patch, Sample
    from msi_fill.methods.base import Context, Estimate, Learned, Method, Model, SlowMethod

__all__ = [
    "Context",
    "ErrorFeatures",
    "Estimate",
    "Holdout",
    "Image",
    "Learned",
    "Method",
    "Model",
    "Patch",
    "Sample",
    "SlowMethod",
]

# Named as text, so that the command can list them without loading any.
REGISTRY = {
    "internal": "regression:Internal",
    "linear": "regression:Linear",
    "dip": "papers.dip:Dip",
    "edge-guided": "papers.diffusion:EdgeGuided",
    "sd-inpaint": "papers.diffusion:SdInpaint",
    "adafill": "papers.adafill:AdaFill",
}
NAMES = tuple(REGISTRY)
LIFTS = ("dip", "internal", "linear")
FILL_RGB_ONLY = ("edge-guided", "sd-inpaint", "adafill")
PATH_FLAGS = ("raster", "path", "model")  # in a field's metadata: it names a file; a model may be a hub id
WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
TYPES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", Path: "a path"}


def __getattr__(name: str) -> Any:
    """The public names are imported on first use, so that `msi-fill --help` loads no numerical library."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = map(importlib.import_module, ("msi_fill.core.patch", "msi_fill.methods.base"))
    return next(getattr(home, name) for home in homes if hasattr(home, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def stage_of(name: str) -> str:
    """The STAGE of a method's settings: our name for it, or its class in lower case."""
    return name.rpartition(":")[2].lower().replace("_", "-")


def stage_names(name: str, lift: str | None) -> dict[str, str]:
    """The method, and its lift if it has one, each by the STAGE of its settings."""
    if not _is_own(name) and name not in NAMES:
        raise UsageError(f"{name!r} is no method; choose from {', '.join(NAMES)}, or name your own as 'MODULE:CLASS'")
    if lift is None and name not in FILL_RGB_ONLY:
        return {stage_of(name): name}
    if name not in FILL_RGB_ONLY and not _is_own(name):
        raise UsageError(f"--lift is for the two-stage methods ({', '.join(FILL_RGB_ONLY)}), and {name} has one stage")
    lift = LIFTS[0] if lift is None else lift
    if not _is_own(lift) and lift not in LIFTS:
        raise UsageError(f"{lift!r} is no lift; choose from {', '.join(LIFTS)}, or name your own as 'MODULE:CLASS'")
    if stage_of(name) == stage_of(lift):
        raise UsageError(f"{name} and its lift {lift} would share the settings {stage_of(name)}.KEY; rename your class")
    return {stage_of(name): name, stage_of(lift): lift}


def setting_key(key: str) -> str:
    """STAGE.KEY in one spelling: stages have hyphens, settings underscores, and either may be typed for the other."""
    stage, dot, setting = str(key).strip().rpartition(".")
    return stage_of(stage) + dot + setting.replace("-", "_")


def stages(name: str, lift: str | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The method, and its lift if it has one, by stage and with their settings."""
    names = stage_names(name, lift)
    given: dict[str, dict] = {stage: {} for stage in names}
    for key, value in settings.items():
        stage, _, setting = setting_key(key).partition(".")
        if stage not in given or not setting:
            raise UsageError(f"{key} is no setting of this run: write STAGE.KEY, with the stage {' or '.join(given)}")
        given[stage][setting] = value
    return {stage: _configured(_kind(names[stage]), stage, values) for stage, values in given.items()}


def build(name: str, lift: str | None, settings: Mapping[str, Any]) -> "Method":
    first, *rest = stages(name, lift, settings).values()
    return pkgutil.resolve_name(f"{__name__}.papers:TwoStage")(first, *rest) if rest else first


def all_settings(name: str, lift: str | None, settings: Mapping[str, Any], flag: str | None = None) -> dict[str, Any]:
    """Every setting's value as STAGE.KEY, defaults included; or only those whose metadata has the flag.

    A method from outside also has STAGE.class, its name and a digest of its code, so that a rerun notices an edit.
    """
    values = {
        f"{stage}.{field.name}": getattr(method, field.name)
        for stage, method in stages(name, lift, settings).items()
        for field in _fields(type(method))
        if flag is None or field.metadata.get(flag)
    }
    own = {stage: each for stage, each in stage_names(name, lift).items() if _is_own(each) and flag is None}
    return values | {f"{stage}.class": f"{each} {_digest(_kind(each))}" for stage, each in own.items()}


def path_settings(name: str = NAMES[0], lift: str | None = None) -> dict[str, str]:
    """The settings that name a file, as STAGE.KEY, each with its flag: of our methods, and of those named."""
    return {key: flag for key, field in _known(name, lift).items() for flag in PATH_FLAGS if field.metadata.get(flag)}


def settings_help(name: str = NAMES[0], lift: str | None = None) -> str:
    """The settings of our methods and of those named, with their defaults."""
    return "\n".join(
        f"{key}{_shown_default(field)}\n    {field.metadata.get('help', '')}".rstrip()
        for key, field in _known(name, lift).items()
    )


def look_in(folder: str | Path) -> None:
    """Look for MODULE:CLASS in this folder too. It comes last, so that no file there can stand in for a library."""
    if (path := os.path.abspath(folder)) not in sys.path:
        sys.path.append(path)


def _is_own(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def _known(name: str, lift: str | None) -> dict[str, dataclasses.Field]:
    names = dict(zip(NAMES, NAMES, strict=True)) | stage_names(name, lift)
    return {f"{stage}.{field.name}": field for stage, each in names.items() for field in _fields(_kind(each))}


def _kind(name: str) -> Any:
    if not _is_own(name):
        return pkgutil.resolve_name(f"{__name__}.{REGISTRY[name]}")
    from msi_fill.methods.base import Method

    module, _, attribute = name.partition(":")
    if module.endswith(".py") or not all(part.isidentifier() for part in (*module.split("."), attribute)):
        raise UsageError(f"{name} is no MODULE:CLASS; for the class Flat in flat.py, in this folder, write flat:Flat")
    found = _imported(module)
    if (kind := getattr(found, attribute, None)) is None:
        raise UsageError(f"{name}: there is no {attribute} in {getattr(found, '__file__', None) or module}")
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise UsageError(f"{name} is no method: it must be a class that derives from msi_fill.methods.Method")
    if inspect.isabstract(kind):
        raise UsageError(f"{name} is not complete: it must define {', '.join(sorted(kind.__abstractmethods__))}")
    return kind


def _imported(module: str) -> types.ModuleType:
    import cloudpickle

    look_in(".")
    importlib.invalidate_caches()  # the file may be newer than this process
    package = module.partition(".")[0]
    if package not in sys.modules and find_spec(package) is None:
        raise UsageError(f"there is no module {package}: put {package}.py in the current folder, or install it")
    try:
        found = importlib.import_module(module)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise UsageError(
            f"can't import {module}: {type(error).__name__}: {' '.join(str(error).split())}{where}"
        ) from error
    if package != "msi_fill" and "site-packages" not in Path(getattr(found, "__file__", None) or "").parts:
        cloudpickle.register_pickle_by_value(sys.modules[package])  # not installed, so a cluster's workers lack it
    return found


@cache  # the class that runs is the one that was imported, whatever happens to its file later
def _digest(kind: type) -> str:
    """Of the files that define the class and its bases outside this package. A notebook's class has none."""
    modules = (sys.modules.get(base.__module__) for base in kind.__mro__ if not base.__module__.startswith("msi_fill."))
    paths = [Path(getattr(module, "__file__", None) or "") for module in modules if module is not sys.modules["abc"]]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).hexdigest()[:8]


def _fields(kind: type) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(kind) if field.init] if dataclasses.is_dataclass(kind) else []


def _is_required(field: dataclasses.Field) -> bool:
    return field.default is field.default_factory is dataclasses.MISSING


def _shown_default(field: dataclasses.Field) -> str:
    if _is_required(field):
        return " (required)"
    return f" = {field.default if field.default_factory is dataclasses.MISSING else field.default_factory()!r}"


def _configured(kind: Any, stage: str, given: Mapping[str, Any]) -> Any:
    """An instance with the given settings, each either of its own type or text."""
    fields = {field.name: field for field in _fields(kind)}
    values = {}
    for key, value in given.items():
        if key not in fields:
            raise UsageError(f"{stage}.{key} is no setting; {stage} has: {', '.join(fields) or 'none'}")
        hint = typing.get_type_hints(kind)[key]
        try:
            values[key] = _convert(value, hint)
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"{stage}.{key} must be {_expected(hint)}, not {value!r}") from None
        if fields[key].metadata.keys() & PATH_FLAGS and values[key] and os.path.exists(values[key]):
            values[key] = _convert(os.path.abspath(values[key]), hint)  # a cluster's workers run in other folders
    if missing := [key for key, field in fields.items() if _is_required(field) and key not in values]:
        raise UsageError(f"{stage}.{missing[0]} has no default; give --set {stage}.{missing[0]}=VALUE")
    return kind(**values)


def _convert(value: Any, hint: Any) -> Any:
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return {str(option): option for option in options}[str(value)]
    if types.NoneType in options:
        return None if value is None or str(value).lower() == "none" else _convert(value, options[0])
    if origin in (tuple, list):
        items = value if isinstance(value, tuple | list) else str(value).split(",")
        return origin(_convert(item, options[0]) for item in items)
    if hint not in TYPES:
        raise TypeError(hint)
    # Going through text refuses 1.5 and true as whole numbers.
    return WORDS[str(value).lower()] if hint is bool else hint(str(value))


def _expected(hint: Any) -> str:
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return "one of " + ", ".join(map(str, options))
    if types.NoneType in options:
        return f"{_expected(options[0])} or none"
    if origin in (tuple, list):
        return f"a list with commas, each {_expected(options[0])}"
    return TYPES.get(hint, "declared as int, float, bool, str, Path, a Literal or a tuple of those to be set")
