"""What to do about files that are already where a scene's outputs go."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msi_fill.errors import OutputError
from msi_fill.files.provenance import Recipe, Record, read_record
from msi_fill.io.destination import Destination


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
