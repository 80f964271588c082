"""Fill gaps in multispectral satellite scenes from other dates of the same place."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from msi_fill.errors import FitError, InputError, MsiFillError, OutputError, TooCloudyError, UsageError

if TYPE_CHECKING:
    from msi_fill.api import Quality, fill, fill_file, fill_files
    from msi_fill.output.analysis import open_filled

__version__ = "0.2.0"
__all__ = [
    "FitError",
    "InputError",
    "MsiFillError",
    "OutputError",
    "Quality",
    "TooCloudyError",
    "UsageError",
    "fill",
    "fill_file",
    "fill_files",
    "open_filled",
]

# Imported on first use, so that `msi-fill --help` loads no numerical library.
_HOMES = dict.fromkeys(("Quality", "fill", "fill_file", "fill_files"), "api") | {"open_filled": "output.analysis"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _register_accessor(xarray: Any) -> None:
    from msi_fill.accessor import MsiAccessor

    xarray.register_dataarray_accessor("msi")(MsiAccessor)
    xarray.register_dataset_accessor("msi")(MsiAccessor)


register_post_import_hook(_register_accessor, "xarray")  # now if xarray is loaded, or else when it is
