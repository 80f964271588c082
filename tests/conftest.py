"""Fixtures for every test: a small synthetic place as arrays and as files, and the real data where it is present."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
from loopback import serving

from msi_fill.demo import BANDS, landscape
from msi_fill.demo.synthetic import CRS, TRANSFORM
from msi_fill.sources import remote

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real scenes in ../shared/data are absent")
    return SHARED_DATA


@pytest.fixture(scope="session")
def place():
    """96 x 96 pixels: `scene`, `history` and `truth` (13, y, x) uint16, which are read-only, and `mask` (y, x)."""
    made = landscape(96)
    made.observed.flags.writeable = made.clear.flags.writeable = False
    return made


@pytest.fixture(scope="session")
def write_tif():
    """Save (band, y, x) or (y, x) on the demo's grid. Thirteen bands get Sentinel-2's names, unless `names=()`."""

    def write(path, values, names=None, tags=None, **profile):
        values = np.asarray(values, np.uint8 if values.dtype == bool else None).reshape(-1, *values.shape[-2:])
        count, height, width = values.shape
        profile = {"driver": "GTiff", "crs": CRS, "transform": TRANSFORM, "dtype": values.dtype} | profile
        with rasterio.open(path, "w", count=count, height=height, width=width, **profile) as file:
            file.write(values)
            file.update_tags(**tags or {})
            if names or (names is None and count == len(BANDS)):
                file.descriptions = tuple(names or BANDS)
        return Path(path)

    return write


@pytest.fixture
def tifs(tmp_path, place, write_tif):
    """The paths of `place`'s `scene`, `history`, `truth` and `mask`, as GeoTIFFs in `tmp_path` with no nodata."""
    names = ("scene", "history", "truth", "mask")
    return SimpleNamespace(**{name: write_tif(tmp_path / f"{name}.tif", getattr(place, name)) for name in names})


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path` on 127.0.0.1."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setitem(remote.DEFAULTS, "GDAL_HTTP_RETRY_DELAY", "0.001")
    with serving(tmp_path) as server:
        yield server
