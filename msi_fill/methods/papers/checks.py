"""Checks on the settings of the papers' methods."""

import math
from importlib.util import find_spec

from msi_fill.errors import InputError, UsageError

EXTRAS = {
    "papers": ("torch", "safetensors"),
    "diffusion": ("torch", "diffusers", "transformers", "accelerate", "controlnet_aux"),
}


def installed(stage: str, extra: str) -> None:
    for library in EXTRAS[extra]:
        if find_spec(library) is None:
            raise InputError(f"{stage} needs {library}, which is not installed: pip install 'msi-fill[{extra}]'")


def at_least(stage: str, least: float, **settings: float | None) -> None:
    for key, value in settings.items():
        if value is not None and not least <= value < math.inf:
            raise UsageError(f"{stage}.{key} must be {least:g} or more, not {value}")


def positive(stage: str, **settings: float | None) -> None:
    for key, value in settings.items():
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{stage}.{key} must be above 0, not {value}")


def at_most(stage: str, most: float, **settings: float | None) -> None:
    for key, value in settings.items():
        if value is not None and value > most:
            raise UsageError(f"{stage}.{key} must be {most:g} or less, not {value}")
