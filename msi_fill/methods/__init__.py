"""Ways to fill a patch. They see arrays only. To add one, write its file and name it in REGISTRY."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msi_fill.errors import UsageError
from msi_fill.methods.settings import PATH_FLAGS, configure, describe

if TYPE_CHECKING:
    from msi_fill.methods.base import Method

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


def stages(name: str, lift: str | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The method, and its lift if it has one, by name and with their settings."""
    if name not in REGISTRY:
        raise UsageError(f"{name!r} is no method; choose from {', '.join(NAMES)}")
    if lift is not None and name not in FILL_RGB_ONLY:
        raise UsageError(f"--lift is for the two-stage methods ({', '.join(FILL_RGB_ONLY)}), and {name} has one stage")
    if lift is not None and lift not in LIFTS:
        raise UsageError(f"{lift!r} is no lift; choose from {', '.join(LIFTS)}")
    given: dict[str, dict] = {stage: {} for stage in ([name, lift or LIFTS[0]] if name in FILL_RGB_ONLY else [name])}
    for key, value in settings.items():
        stage, _, setting = key.partition(".")
        if stage not in given or not setting:
            raise UsageError(f"{key} is no setting of this run: write STAGE.KEY, with the stage {' or '.join(given)}")
        given[stage][setting] = value
    return {stage: configure(_kind(stage), stage, values) for stage, values in given.items()}


def build(name: str, lift: str | None, settings: Mapping[str, Any]) -> "Method":
    first, *rest = stages(name, lift, settings).values()
    return pkgutil.resolve_name(f"{__name__}.papers.two_stage:TwoStage")(first, *rest) if rest else first


def all_settings(name: str, lift: str | None, settings: Mapping[str, Any], flag: str | None = None) -> dict[str, Any]:
    """Every setting's value as STAGE.KEY, defaults included; or only those whose metadata has the flag."""
    return {
        f"{stage}.{field.name}": getattr(method, field.name)
        for stage, method in stages(name, lift, settings).items()
        for field in dataclasses.fields(method)
        if flag is None or field.metadata.get(flag)
    }


def path_settings() -> dict[str, str]:
    """The settings that name a file, as STAGE.KEY, each with its flag."""
    return {
        f"{stage}.{field.name}": flag
        for stage in REGISTRY
        for field in dataclasses.fields(_kind(stage))
        for flag in PATH_FLAGS
        if field.metadata.get(flag)
    }


def settings_help() -> str:
    return "\n".join(line for stage in REGISTRY for line in describe(_kind(stage), stage))


def _kind(stage: str) -> Any:
    return pkgutil.resolve_name(f"{__name__}.{REGISTRY[stage]}")
