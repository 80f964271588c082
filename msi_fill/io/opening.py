"""Opening a raster without rasterio's warning that it has no georeference, which we handle."""

import threading
import warnings
from pathlib import Path
from typing import Any

import rasterio
from rasterio.errors import NotGeoreferencedWarning

_turn = threading.Lock()  # warning filters are global


def open_dataset(path: str | Path, mode: str = "r", **options: Any) -> Any:
    with _turn, warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        return rasterio.open(path, mode, **options)
