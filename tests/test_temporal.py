"""Series: dates that show no ground, change between two views, and the choice and alignment of the dates."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.ndimage import gaussian_filter

import msi_fill
from msi_fill.core.patch import Source

BANDS = ["B02", "B03", "B04", "B08", "B11", "B12"]
START = pd.Timestamp("2023-05-01")
ROWS, COLUMNS = np.mgrid[:64, :64]
SCAR = np.hypot(ROWS - 32, COLUMNS - 32) < 12
GAP = np.hypot(ROWS - 32, COLUMNS - 32) < 20
FOREST, BURN, FLOOD = [400, 600, 400, 3000, 1500, 700], [450, 500, 550, 900, 1600, 1700], [600, 700, 500, 300, 100, 80]


def ground(size=64):
    rng = np.random.default_rng(0)
    texture = sum(gaussian_filter(rng.normal(size=(size, size)), sigma) * sigma for sigma in (1, 3))
    return 1 + 0.1 * texture / texture.std()


def scenes(count, changed=(), spectrum=BURN):
    """(date, band, y, x): a forest, in which the scar has another spectrum on the `changed` dates."""
    rng = np.random.default_rng(1)
    covers = [
        np.where(SCAR & (date in changed), *np.reshape([spectrum, FOREST], (2, 6, 1, 1))) for date in range(count)
    ]
    values = covers * ground() * rng.uniform(0.98, 1.02, (count, 1, 1, 1))
    return (values + rng.normal(0, 12, values.shape)).astype(np.float32)


def fill(values, days, date, gap=True, **options):
    """One date's values, quality and summary, with `gap` hidden on it."""
    times = START + pd.to_timedelta(days, "D")
    axes = {"y": -10.0 * np.arange(values.shape[2]), "x": 10.0 * np.arange(values.shape[3])}
    cube = xr.DataArray(values.copy(), {"time": times, "band": BANDS} | axes)
    mask = xr.zeros_like(cube.isel(band=0, drop=True), bool)
    mask.values[date] = gap
    filled = cube.where(~mask, 9000).msi.fill(mask=mask, quiet=True, **{"method": "linear"} | options)
    return filled.values[date], filled.msi.quality.isel(time=date), filled.msi.summary[date]


def error(first, second):
    return np.sqrt(np.square(first - second).mean(axis=0))


def test_an_overcast_date_is_estimated_with_a_bound_that_holds():
    truth, within = scenes(9), []
    for date in (2, 3, 4, 5, 6):
        values, quality, summary = fill(truth, np.arange(9) * 7, date)
        assert (quality.source == Source.OTHER_DATES_ALONE).all()
        assert error(values, truth[date]).mean() < 45
        within.append((error(values, truth[date]) <= quality.error90.values).mean())
    assert 0.75 < np.mean(within) < 0.98
    assert not quality.conflict.any()
    assert set(summary.self_check.band_error_ratio) == set(BANDS)


@pytest.mark.parametrize(("count", "date"), [(6, 0), (6, 5), (2, 1)])
def test_an_overcast_date_is_never_extrapolated(count, date):
    _, quality, summary = fill(scenes(count), np.arange(count) * 7, date)
    assert (quality.source == Source.EMPTY).all()
    assert "before and after" in summary.refusal


def test_haze_that_a_mask_let_through_stays_out():
    truth = scenes(9)
    hazy = truth.copy()
    hazy[3] += 900 * (COLUMNS / 64) * np.reshape([1, 0.9, 0.85, 0.6, 0.4, 0.3], (6, 1, 1))
    values, quality, _ = fill(hazy, np.arange(9) * 7, 4)
    assert error(values, truth[4]).mean() < 0.35 * error((hazy[3] + hazy[5]) / 2, truth[4]).mean()
    assert not quality.conflict.any()


def test_other_years_show_a_season_that_this_one_missed():
    days = np.array([day + 365 * year for year in range(3) for day in (0, 60, 120, 180, 240, 300)])
    truth = scenes(len(days))
    truth[:, 3] *= (1 + 0.4 * np.cos(2 * np.pi * (days - 180) / 365))[:, None, None]
    values, *_ = fill(truth, days, 9)
    assert error(values, truth[9]).mean() < 0.4 * error((truth[8] + truth[10]) / 2, truth[9]).mean()


@pytest.mark.parametrize("gap", [GAP, True], ids=["partly hidden", "overcast"])
@pytest.mark.parametrize(
    ("days", "changed", "spectrum"),
    [
        ([0, 3, 10], False, BURN),
        ([0, 7, 10], True, FLOOD),
        ([0, 5, 10, 13, 20, 25, 30], False, FLOOD),
        ([0, 5, 10, 17, 20, 25, 30], True, BURN),
    ],
)
def test_conflicting_views_give_the_nearer_side_and_a_bound_for_both(days, changed, spectrum, gap):
    count, date = len(days), len(days) // 2
    sides = [scenes(count, range(first, count), spectrum) for first in (date + 1, date)]
    values, quality, _ = fill(sides[0], days, date, gap)
    assert (error(values, sides[changed][date]) < 0.15 * error(sides[0][date], sides[1][date]))[SCAR].mean() > 0.95
    assert (error(values, sides[not changed][date]) <= quality.error90.values)[SCAR].mean() > 0.95
    assert (quality.conflict == SCAR).values[GAP].mean() > 0.98
    assert np.median(quality.error90.values[GAP & ~SCAR]) < 150


def test_a_flood_that_one_date_shows_is_a_conflict_and_a_missed_shadow_is_none():
    days, shaded = [0, 5, 10, 17, 20, 25, 30], [0.75, 0.6, 0.5, 0.3, 0.25, 0.25] * np.array(FOREST)
    assert fill(scenes(7, [4], FLOOD), days, 3)[1].conflict.values[SCAR].mean() > 0.95
    values, quality, _ = fill(scenes(7, [4], shaded), days, 3)
    assert not quality.conflict.any()
    assert error(values, scenes(7)[3])[SCAR].mean() < 200


def test_the_visible_part_of_a_change_outweighs_nearness_in_time():
    truth, gap = scenes(7, range(3, 7)), GAP & (COLUMNS > 25)
    values, quality, _ = fill(truth, [0, 5, 10, 11, 20, 25, 30], 3, gap)
    assert error(values, truth[3])[SCAR & gap].mean() < 0.18 * error(truth[0], truth[-1])[SCAR].mean()
    assert quality.conflict.values[SCAR & gap].mean() > 0.95


@pytest.mark.parametrize("gap", [GAP, True], ids=["partly hidden", "overcast"])
@pytest.mark.parametrize("date", [4, 7])
def test_a_step_does_not_leak_into_the_dates_around_it(date, gap):
    truth = scenes(12, range(6, 12))
    values, *_ = fill(truth, np.arange(12) * 7, date, gap)
    assert error(values, truth[date])[SCAR].mean() < 0.1 * error(truth[0], truth[-1])[SCAR].mean()


def test_a_misplaced_date_is_aligned_and_an_unrelated_one_dropped():
    truth = scenes(7)
    moved = truth.copy()
    moved[2], moved[4] = np.roll(truth[2], (9, -12), (1, 2)), truth[4, :, ::-1, ::-1]
    values, _, summary = fill(moved, np.arange(7) * 7, 3, GAP)
    assert (-9, 12) in summary.shifts.values()
    assert list(summary.dropped.values()) == ["nothing in it matches the scene"]
    assert error(values, truth[3])[GAP].mean() < 20


def test_a_lone_history_that_is_far_off_is_aligned():
    wide = (np.reshape(FOREST, (6, 1, 1)) * ground(160)).astype(np.float32)
    scene, history, gap = wide[:, :128, :128], 1.1 * wide[:, 30:158, 17:145], np.pad(GAP, (64, 0))
    options = {"method": "linear", "no_clouds": True, "quiet": True, "quality": True}
    filled, quality = msi_fill.fill(scene, history, gap, **options)
    assert list(quality.summary.shifts.values()) == [(30, 17)]
    assert error(filled, scene)[gap].mean() < 10
    assert quality.summary.self_check.paste_rmse < 10  # as its colour is matched


def test_only_the_dates_that_contribute_are_listed():
    days = [0, 2, 4, 6, 8, 48, 50, 52, 92, 94, 96, 98, 100]
    *_, summary = fill(scenes(len(days)), days, 6)
    assert set(summary.histories[:2]) == {"2023-06-18", "2023-06-22"}
    assert len(summary.histories) <= 8
