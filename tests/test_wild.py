"""Real files, as their makers saved them."""

import numpy as np
import pytest
import rasterio

from msi_fill import InputError, TooCloudyError, fill_file
from msi_fill.sources import open_scene, series_members
from msi_fill.sources.radiometry import decide, follow_neighbours

CLEAR_SAFE, OVERCAST_SAFE = "safe-l1c-n0510-pair/S2A*", "safe-l1c-n0510-pair/S2B*"


@pytest.fixture
def wild(shared_data):
    def find(pattern):
        [path] = (shared_data / "wild").glob(pattern)
        return path

    return find


@pytest.mark.parametrize(
    ("scene", "history"),
    [
        ("gee-13band*/*S2Hand.tif", "gee-13band*/*S1Hand.tif"),
        ("gee-float64*/post*/HURST*", "gee-float64*/pre*/HURST*"),
        ("l1c-l2a*/S2L2A/*", "l1c-l2a*/S2L1C/*"),
        ("l1c-l2a*/S2L1C/*", "l1c-l2a*/S1RTC/*"),
        ("perband*/imgs_2", "perband*/imgs_1"),
    ],
)
def test_a_history_of_any_kind_beats_having_none(tmp_path, wild, write_tif, scene, history):
    source = open_scene(wild(scene))
    gap = np.zeros(source.grid.window.shape, bool)
    gap[60:110, 60:110] = True
    options = {"mask": write_tif(tmp_path / "gap.tif", gap, crs=None, transform=None), "method": "linear"}
    truth, errors = source.read(source.grid.window).values, []
    for past in (wild(history), None):
        outcome = fill_file(wild(scene), past, output=tmp_path / f"{len(errors)}.tif", no_clouds=True, **options)
        with rasterio.open(outcome.output) as file:
            filled = file.read()
        assert filled.dtype == truth.dtype and (filled == truth)[:, ~gap].all()
        errors.append(np.sqrt(np.mean((filled - truth.astype(float))[:, gap] ** 2)))
    assert errors[0] < errors[1]


@pytest.mark.parametrize("product", ["safe-l1c-zip/*.zip", "safe-l2a*/*.SAFE", CLEAR_SAFE])
def test_a_product_fills_and_keeps_its_footprint(tmp_path, wild, product):
    outcome = fill_file(wild(product), output=tmp_path / "out.tif", method="linear", no_clouds=True)
    scene = open_scene(wild(product))
    before = scene.read(scene.grid.window, scene.spectral)
    with rasterio.open(outcome.output) as file:
        after = file.read()[scene.spectral]
        assert (file.nodata, file.scales[0], file.offsets[0]) == (0, 1e-4, -0.1 if product == CLEAR_SAFE else 0)
    assert (after == before.values)[before.valid].all()
    np.testing.assert_array_equal(after.all(axis=0), before.valid.mean(axis=0) >= 0.5)


def test_landsat_7s_stripes_are_filled(tmp_path, wild):
    outcome = fill_file(wild("landsat7*/*.tif"), output=tmp_path / "out.tif", method="linear")
    counts = outcome.summary.counts
    assert counts["nodata"] > 0.2 * counts["pixels"] and "clouds can't be looked for" in outcome.summary.warnings[0]


def test_what_cannot_be_filled_is_refused_with_the_reason(tmp_path, wild):
    options = {"output": tmp_path / "out.tif", "method": "linear"}
    with pytest.raises(TooCloudyError, match="too cloudy"):
        fill_file(wild(OVERCAST_SAFE), wild(CLEAR_SAFE), **options)
    with pytest.raises(InputError, match="clouds can't be looked for"):
        fill_file(wild("l1c-l2a*/S1RTC/*"), **options)
    with pytest.raises(InputError, match="no overlap"):
        fill_file(wild("gee-float64*/post*/HURST*"), wild("gee-float64*/pre*/5-4*"), **options)
    assert not list(tmp_path.iterdir())


def test_haze_is_not_taken_for_the_offset_in_a_series(shared_data):
    scenes = list(map(open_scene, series_members(shared_data / "series" / "flanders-crops" / "scenes")))
    dates = [decide(scene, [scene.read(scene.grid.window)]) for scene in scenes]
    assert len(dates) == 118 and all(date.calibrated for date in dates)
    assert sum(date.has_offset for date in dates) == 25
    assert not any(date.has_offset for date in follow_neighbours(dates, [scene.date for scene in scenes]))
