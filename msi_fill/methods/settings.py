"""A method's settings are its dataclass's fields. `--set`, job files and help are all derived from them."""

import dataclasses
import os
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

from msi_fill.errors import UsageError

PATH_FLAGS = ("raster", "path", "model")  # in a field's metadata: it names a file; a model may be a hub id
WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def configure(kind: Any, stage: str, given: Mapping[str, Any]) -> Any:
    """An instance with the given settings, each either of its own type or text."""
    hints = typing.get_type_hints(kind)
    fields = {field.name: field for field in dataclasses.fields(kind)}
    values = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in fields:
            raise UsageError(f"{stage}.{key} is no setting; {stage} has: {', '.join(fields) or 'none'}")
        try:
            values[name] = _convert(value, hints[name])
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"{stage}.{key} must be {_expected(hints[name])}, not {value!r}") from None
        if fields[name].metadata.keys() & PATH_FLAGS and values[name] and os.path.exists(values[name]):
            values[name] = os.path.abspath(values[name])  # a cluster's workers run in other folders
    return kind(**values)


def describe(kind: Any, stage: str) -> list[str]:
    return [
        f"{stage}.{field.name} = {field.default!r}\n    {field.metadata.get('help', '')}".rstrip()
        for field in dataclasses.fields(kind)
    ]


def _convert(value: Any, hint: Any) -> Any:
    options = typing.get_args(hint)
    if typing.get_origin(hint) is Literal:
        return {str(option): option for option in options}[str(value)]
    if types.NoneType in options:
        return None if value is None or str(value).lower() == "none" else _convert(value, options[0])
    # Going through text refuses 1.5 and true as whole numbers.
    return WORDS[str(value).lower()] if hint is bool else hint(str(value))


def _expected(hint: Any) -> str:
    options = typing.get_args(hint)
    if typing.get_origin(hint) is Literal:
        return "one of " + ", ".join(map(str, options))
    if options:
        return f"{_expected(options[0])} or none"
    return {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[hint]
