"""What the default methods do with scenes, through the NumPy interface."""

import subprocess
import sys

import numpy as np
import pytest

import msi_fill
from msi_fill import methods
from msi_fill.core.patch import Source, distance_to
from msi_fill.demo import BANDS, landscape
from msi_fill.demo.synthetic import paint
from msi_fill.engine import request, sample
from msi_fill.errors import TooCloudyError, UsageError


def fill(scene, history, mask, **options):
    options = {"method": "linear", "no_clouds": True, "quiet": True, "quality": True} | options
    return msi_fill.fill(np.where(mask, 9000, scene).astype(scene.dtype), history=history, mask=mask, **options)


def rmse(filled, truth, where):
    return np.sqrt(np.square(filled.astype(float) - truth)[np.broadcast_to(where, truth.shape)].mean())


@pytest.fixture(scope="module")
def wide():
    return landscape(224, seed=1, cover=0.35)


@pytest.fixture(scope="module")
def wide_fill(wide):
    return fill(wide.truth, wide.history, wide.mask)


def test_each_step_up_is_more_accurate(wide, wide_fill):
    internal, _ = fill(wide.truth, wide.history, wide.mask, method="internal", set={"internal.steps": 250})
    errors = [rmse(found, wide.truth, wide.mask) for found in (wide.history, wide_fill[0], internal)]
    assert errors[0] > 1.3 * errors[1]
    assert errors[1] > errors[2]


def test_what_lies_under_the_mask_has_no_effect(place):
    options = {"history": place.history, "mask": place.mask, "method": "linear", "no_clouds": True, "quiet": True}
    np.testing.assert_array_equal(msi_fill.fill(place.truth, **options), msi_fill.fill(place.scene, **options))


def test_the_bound_holds_about_nine_times_in_ten_and_grows_with_depth(wide, wide_fill):
    filled, quality = wide_fill
    errors = np.sqrt(np.square(filled.astype(float) - wide.truth).mean(axis=0))
    assert 0.8 < (errors <= quality.error90)[wide.mask].mean() < 0.98
    assert not quality.error90[~wide.mask].any()
    depth = distance_to(~wide.mask)
    assert np.median(quality.error90[depth > 10]) > 1.2 * np.median(quality.error90[depth == 1])
    check = quality.summary.self_check
    assert check.rmse == pytest.approx(rmse(filled, wide.truth, wide.mask), rel=0.5)
    assert check.paste_rmse > check.rmse
    assert check.paste_ssim < check.ssim


def test_max_error_leaves_the_doubtful_pixels_empty(wide, wide_fill):
    limit = float(np.median(wide_fill[1].error90[wide.mask]))
    filled, quality = fill(wide.truth, wide.history, wide.mask, max_error=limit)
    doubtful = wide_fill[1].error90 > limit
    np.testing.assert_array_equal(quality.source == Source.EMPTY, doubtful)
    assert np.isnan(quality.error90[doubtful]).all()
    np.testing.assert_array_equal(filled, np.where(doubtful, 0, wide_fill[0]))
    assert quality.summary.self_check.rmse < 0.9 * wide_fill[1].summary.self_check.rmse


def test_small_windows_leave_no_seam(wide, wide_fill):
    filled, _ = fill(wide.truth, wide.history, wide.mask, window=48)
    assert rmse(filled, wide_fill[0], wide.mask) < 0.05 * rmse(wide_fill[0], wide.truth, wide.mask)


def test_a_scene_learned_from_a_sample_fills_nearly_as_well(wide, wide_fill, monkeypatch):
    monkeypatch.setattr(sample, "WHOLE", 100)
    monkeypatch.setattr(request, "SIDES", [64])
    filled, quality = fill(wide.truth, wide.history, wide.mask)
    assert rmse(filled, wide.truth, wide.mask) < 1.15 * rmse(wide_fill[0], wide.truth, wide.mask)
    assert np.isfinite(quality.error90).all()


@pytest.mark.parametrize("shift", [(3, -2), (-1, 0)])
def test_a_shifted_history_is_moved_back(wide, wide_fill, shift):
    moved = np.roll(np.pad(wide.history, ((0, 0), (4, 4), (4, 4)), "reflect"), shift, (1, 2))[:, 4:-4, 4:-4]
    filled, quality = fill(wide.truth, moved, wide.mask)
    assert list(quality.summary.shifts.values()) == [(-shift[0], -shift[1])]
    assert rmse(filled, wide.truth, wide.mask) < 1.1 * rmse(wide_fill[0], wide.truth, wide.mask)


def test_a_date_of_noise_is_dropped(wide, wide_fill):
    noise = np.random.default_rng(0).integers(1, 4000, wide.truth.shape, np.uint16)
    filled, quality = fill(wide.truth, [noise, wide.history], wide.mask)
    assert len(quality.summary.dropped) == 1
    np.testing.assert_array_equal(filled, wide_fill[0])


def test_each_history_serves_where_it_is_clear(wide, wide_fill):
    left = np.indices(wide.mask.shape)[1] < 112
    halves = [np.where(side, wide.history, 0) for side in (left | ~wide.mask, ~left | ~wide.mask)]
    filled, quality = fill(wide.truth, halves, wide.mask)
    assert (quality.source[wide.mask] == Source.OTHER_DATE).all()
    assert rmse(filled, wide.truth, wide.mask) < 1.1 * rmse(wide_fill[0], wide.truth, wide.mask)


@pytest.mark.parametrize("hole_in_history", [False, True])
def test_what_no_date_sees_is_filled_only_near_clear_ground(wide, wide_fill, hole_in_history):
    mask = np.zeros_like(wide.mask)
    mask[60:160, 60:160] = True
    _, quality = fill(wide.truth, np.where(mask, 0, wide.history) if hole_in_history else None, mask)
    expected = np.where(distance_to(~mask) > 32, Source.EMPTY, Source.SCENE_ALONE) * mask
    np.testing.assert_array_equal(quality.source, expected)
    guided = fill(wide.truth, wide.history, mask)[1].error90
    assert np.nanmedian(quality.error90[mask]) > np.median(guided[mask])


def test_a_narrow_hole_in_the_history_is_closed_deep_in_a_gap(wide):
    mask, hole = np.zeros((2, *wide.mask.shape), bool)
    mask[50:170, 50:170], hole[90:130, 95:125] = True, True
    filled, quality = fill(wide.truth, np.where(hole, 0, wide.history), mask)
    np.testing.assert_array_equal(quality.source, np.where(hole, Source.SCENE_ALONE, Source.OTHER_DATE) * mask)
    errors = np.sqrt(np.square(filled.astype(float) - wide.truth).mean(axis=0))
    assert (errors <= quality.error90)[hole].mean() > 0.8


@pytest.mark.parametrize("bands", [[5], [0, 4, 5, 6, 7, 8, 9, 10, 11, 12]])
def test_a_pixels_other_bands_fill_those_it_lacks(wide, wide_fill, bands):
    mask = np.zeros(wide.truth.shape, bool)
    mask[bands] = wide.mask
    filled, quality = fill(wide.truth, wide.history, mask)
    np.testing.assert_array_equal(filled[~mask], wide.truth[~mask])
    assert rmse(filled, wide.truth, mask) < 0.6 * rmse(wide_fill[0], wide.truth, mask)
    errors = np.sqrt(np.square(filled[bands].astype(float) - wide.truth[bands]).mean(axis=0))
    assert (errors <= quality.error90)[wide.mask].mean() > 0.75


def test_bands_are_filled_when_no_pixel_has_them_all(place):
    mask = np.random.default_rng(0).integers(13, size=place.mask.shape) == np.arange(13)[:, None, None]
    filled, _ = fill(place.truth, None, mask)
    assert rmse(filled, place.truth, mask) < 0.3 * place.truth.std(axis=(1, 2)).mean()


def test_a_burn_that_runs_under_a_gap_widens_the_bound_and_earns_a_warning(wide):
    rows, columns = np.indices(wide.mask.shape)
    scar, mask = np.hypot(rows - 112, columns - 112) < 40, (abs(rows - 142) < 30) & (abs(columns - 112) < 50)
    burned = paint(wide.history, BANDS, "burn", scar)
    filled, quality = fill(burned, wide.history, mask)
    errors = np.sqrt(np.square(filled.astype(float) - burned).mean(axis=0))
    assert (errors <= quality.error90)[scar & mask].mean() > 0.6
    assert any("change" in warning for warning in quality.summary.warnings)
    assert not fill(wide.history, wide.history, mask)[1].summary.warnings


@pytest.mark.parametrize("method", ["linear", "internal"])
@pytest.mark.parametrize("shape", [(1, 2), (2, 1), (3, 3), (1, 300), (40, 40)])
def test_tiny_and_flat_scenes(method, shape):
    scene, mask = np.full((2, *shape), 700, np.uint16), np.zeros(shape, bool)
    mask.flat[0] = True
    np.testing.assert_array_equal(fill(scene, scene // 2, mask, method=method)[0], scene)


def test_a_scene_with_no_clear_ground_is_refused(place):
    with pytest.raises(TooCloudyError, match="clear"):
        fill(place.truth, place.history, np.ones_like(place.mask))


def test_too_many_histories_are_refused(place):
    with pytest.raises(UsageError, match="limit"):
        fill(place.truth, [place.history] * (request.MOST_HISTORIES + 1), place.mask)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (("nearest", None, {}), "no method"),
        (("internal", "dip", {}), "one stage"),
        (("internal", None, {"dip.steps": 5}), "no setting of this run"),
        (("internal", None, {"internal.step": 5}), "steps"),
        (("internal", None, {"internal.steps": "1.5"}), "whole number"),
        (("internal", None, {"internal.steps": 0}), "above 0"),
    ],
)
def test_wrong_settings_are_named(recipe, message):
    with pytest.raises(UsageError, match=message):
        methods.build(*recipe)


def test_the_default_methods_load_no_torch():
    code = "import sys, msi_fill.api, msi_fill.methods.regression; print({'torch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
