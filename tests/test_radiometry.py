"""From stored numbers to reflectance and back, for each way that they come."""

from dataclasses import replace

import numpy as np
import pytest
from affine import Affine

from msi_fill.core.bands import Band
from msi_fill.core.grid import Grid
from msi_fill.demo import BANDS
from msi_fill.errors import UsageError
from msi_fill.options import Options
from msi_fill.sources import check_options
from msi_fill.sources.arrays import Stack
from msi_fill.sources.radiometry import decide, follow_neighbours

LANDSAT = [f"SR_B{number}" for number in range(1, 8)]


def scene_of(values, names=None, nodata=None, **scaling):
    names = names or [""] * len(values)
    grid = Grid(*values.shape[1:], Affine.identity(), None)
    stack = Stack("scene", [values], [Band(name, **scaling) for name in names], [nodata] * len(values), grid)
    return stack.image(Options())


def decoded(values, names=None, nodata=None, given=None, **scaling):
    scene = scene_of(values, names, nodata, **scaling)
    block = scene.read(scene.grid.window)
    radiometry = decide(scene, [block], given)
    return radiometry, radiometry.decode(block)


@pytest.mark.parametrize("bands", [slice(None), [1, 2, 3, 7]], ids=["13 bands", "4 bands"])
@pytest.mark.parametrize(
    ("store", "scaling"),
    [
        (lambda dn: dn, {}),
        (lambda dn: dn + 1000, {}),
        (lambda dn: dn.astype("f8"), {}),
        (lambda dn: (dn / 10000).astype("f4"), {}),
        (lambda dn: dn / 10000 + 0.1, {}),
        (lambda dn: dn / 10000 - 0.1, {}),
        (lambda dn: dn + 1000, {"scale": 1e-4, "offset": -0.1}),
        (lambda dn: dn + 1000, {"scale": 1e-4}),
        (lambda dn: dn + 1000, {"offset": -1000}),
        (lambda dn: dn, {"scale": 1e-4, "offset": -0.1}),
        (lambda dn: dn.astype("i4") * 4, {"scale": 2.5e-5}),
    ],
)
def test_every_encoding_gives_the_same_reflectance_and_comes_back(place, bands, store, scaling):
    stored = store(place.truth[bands])
    radiometry, image = decoded(stored, **scaling)
    assert image.values.dtype == np.float32 and image.known.all() and radiometry.calibrated
    np.testing.assert_allclose(image.values, place.truth[bands] / 10000, atol=1e-6)
    np.testing.assert_allclose(radiometry.encode(image.values), stored, rtol=1e-6, atol=1e-7)


def test_negative_surface_reflectance_does_not_hide_the_offset(place):
    values = np.delete(place.truth, 10, axis=0) + 1000
    values[:2, :20] = 700
    np.testing.assert_allclose(decoded(values)[1].values[:2, :20], -0.03, atol=1e-6)


def test_landsat_counts_are_told_from_reflectance_times_10000(place):
    reflectance = place.truth[[0, 1, 2, 3, 7, 11, 12]] / 10000
    for stored in ((reflectance + 0.2) / 2.75e-5, reflectance * 10000):
        np.testing.assert_allclose(decoded(stored.round().astype("u2"), LANDSAT)[1].values, reflectance, atol=2e-5)


def test_the_offset_can_be_overridden_for_all_or_by_file(place):
    np.testing.assert_allclose(decoded(place.truth + 1000, given=0)[1].values, place.truth / 10000 + 0.1, atol=1e-6)
    scene = replace(scene_of(place.truth), name="a.tif", location="/data/may/a.tif")
    probes = [scene.read(scene.grid.window)]
    for given in (1000, "-1000", -0.1, "a.tif=1000", ["0", "may/a.tif=1000"], {"a.tif": 1000}, "b.tif=0,1000"):
        assert decide(scene, probes, given).units[0].zero == 1000
    assert decide(scene, probes, "june/a.tif=1000").units[0].zero == 0
    with pytest.raises(UsageError, match=r"--scale names b\.tif"):
        check_options(Options(scale="b.tif=1"), [scene])


@pytest.mark.parametrize(
    "wrong",
    [
        *({"offset": "yes"}, {"scale": 0}, {"scale": "10000"}, {"scale": "1/0"}, {"sensor": "spot"}),
        *({"mask_coding": "x"}, {"mask_values": "a,b"}, {"mask_values": []}, {"mask_above": np.nan}),
        {"mask_coding": "scl", "mask_below": 1},
    ],
)
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(UsageError, match="--" + next(iter(wrong)).replace("_", "-")):
        check_options(Options(**wrong))


@pytest.mark.parametrize("declared", [{"scale": 1e-4, "offset": 0.0}, {"offset": 0.0}])
def test_a_declared_offset_of_zero_stands_on_bright_ground(place, declared):
    bright = place.truth[[1, 2, 3, 7]] + 1000
    np.testing.assert_allclose(decoded(bright, **declared)[1].values, bright / 10000, atol=1e-6)


@pytest.mark.parametrize("factor", [5, 6.5535, 100, 0.01])
@pytest.mark.parametrize("dtype", ["f4", "u2"])
def test_values_on_an_unknown_scale_are_no_reflectance_until_it_is_given(place, factor, dtype):
    scale = 1 / factor / (1 if dtype == "f4" else 1e4)
    stored = (place.truth / 1e4 / scale).astype("u4" if dtype == "u2" else dtype)
    scene = scene_of(stored)
    probes = [scene.read(scene.grid.window)]
    assert not decide(scene, probes).calibrated
    radiometry = decide(scene, probes, scale=scale if scale < 100 else "99.99")
    assert radiometry.calibrated
    np.testing.assert_allclose(radiometry.decode(probes[0]).values, place.truth / 1e4, atol=0.011)


def test_an_impossible_declared_scale_gives_way(place):
    radiometry, image = decoded(place.truth, scale=10000.0)
    assert "its declared scale gives no reflectance" in radiometry.note
    np.testing.assert_allclose(image.values, place.truth / 10000, atol=1e-6)


@pytest.mark.parametrize(
    ("store", "fill"),
    [
        (lambda dn: dn.astype("i2"), -10000),
        (lambda dn: dn.astype("i2"), -1000),
        (lambda dn: dn.astype("i2"), -28672),
        (lambda dn: (dn / 1e4).astype("f4"), -0.1),
        (lambda dn: dn / 1e4, -0.1),
        (lambda dn: (dn / 1e4).astype("f4"), -1),
        (lambda dn: (dn / 1e4).astype("f4"), 6.5535),
        (lambda dn: dn, 65535),
        (lambda dn: dn.astype("f4"), 65535),
    ],
)
def test_untagged_fill_and_saturation_are_missing_band_by_band_also_beside_radar(place, store, fill):
    values = store(np.concatenate([place.truth, place.truth[:1]]))
    missing = np.zeros(values.shape, bool)
    missing[:13, :, :40] = missing[12, 50:60, 50:60] = True
    values[missing] = fill
    radiometry, image = decoded(values, [*BANDS, "VV"])
    np.testing.assert_array_equal(image.known, ~missing)
    np.testing.assert_allclose(image.values[:13, :50, 40:], place.truth[:, :50, 40:] / 1e4, atol=1e-6)
    assert radiometry.calibrated


def test_zeros_beside_weather_and_landsats_scaled_nodata_are_missing(place):
    values = np.concatenate([place.truth[[1, 2, 3, 7]], np.full((1, 96, 96), 29000, "u2")])
    values[:4, :9] = 0
    known = decoded(values, ["B2", "B3", "B4", "B8", "temperature"])[1].known
    assert not known[:4, :9].any() and known[4].all() and known[:, 9:].all()
    scaled = np.concatenate([place.truth[[1, 2, 3, 7]] / 1e4, 290 + place.truth[:1] / 100]).astype("f4")
    scaled[:4, :9], scaled[4, :9] = -0.2, 149
    known = decoded(scaled, [*LANDSAT[1:5], "ST_B10"])[1].known
    assert not known[:, :9].any() and known[:, 9:].all()


def test_a_hazy_date_follows_its_neighbours_and_a_change_of_baseline_is_seen(place):
    clear = place.truth[[1, 2, 3, 7]]
    hazy, overcast = (clear * 0.7 + 1750).astype("u2"), clear // 4 + 5000
    dates = [clear, hazy, clear, clear + 1000, clear, overcast, clear, *[clear + 1000] * 2, overcast, clear + 1000]
    times = np.datetime64("2021-10-01") + np.arange(len(dates)) * np.timedelta64(15, "D")
    settled = follow_neighbours([decoded(date)[0] for date in dates], times)
    assert [each.units[0].zero for each in settled] == [0, 0, 0, 1000, 0, 0, 0, 1000, 1000, 1000, 1000]
    assert "as on the other dates" in settled[1].note
    for scene, zero in ((hazy, 0), (clear // 5 + 1600, 0), (clear + 1000, 1000)):
        assert follow_neighbours([decoded(scene)[0], decoded(clear)[0]], [None, None])[0].units[0].zero == zero


def test_a_hazy_date_follows_its_neighbours_where_their_declared_offset_is_impossible(place):
    clear = place.truth[[1, 2, 3, 7]]
    hazy = (clear * 0.7 + 1750).astype("u2")
    times = np.datetime64("2023-05-01") + np.arange(4) * np.timedelta64(5, "D")
    for added in (0, 1000):
        dates = [decoded(date + added, scale=1e-4, offset=-0.1)[0] for date in (clear, hazy, clear, clear)]
        assert [each.units[0].zero for each in follow_neighbours(dates, times)] == [added] * 4


@pytest.mark.parametrize(("dtype", "fill"), [("u2", 0), ("f4", 0), ("i2", -9999), ("f4", np.nan), ("f8", np.inf)])
def test_padding_is_a_gap_and_a_dark_band_is_not(place, dtype, fill):
    values = place.truth.astype(dtype)
    values[:, :, :10], values[1, 50:60, 50:60] = fill, 0
    _, image = decoded(values)
    assert not image.known[:, :, :10].any() and image.known[:, :, 10:].all() and np.isfinite(image.values).all()


def test_zero_is_nodata_in_any_band_once_there_is_an_offset(place):
    values = place.truth + 1000
    values[4, 7] = 0
    np.testing.assert_array_equal(decoded(values)[1].known, values > 0)


def test_in_one_band_a_run_of_zeros_is_a_gap_and_a_lone_zero_is_not(place):
    values = place.truth[:1].copy()
    values[0, 20], values[0, 50, 50] = 0, 0
    assert np.argwhere(~decoded(values)[1].seen)[:, 0].tolist() == [20] * 96


def test_a_pictures_black_is_data_and_its_white_is_bright_ground():
    values = np.zeros((3, 8, 8), np.uint8)
    values[:, 4:] = 255
    radiometry, image = decoded(values)
    assert image.roles == ("red", "green", "blue") and image.known.all() and not radiometry.calibrated
    assert image.values.max() == pytest.approx(0.4)
    np.testing.assert_array_equal(radiometry.encode(image.values * 2), values)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("VV", lambda z: 4 * z - 12),
        ("VH", lambda z: 10 ** (0.4 * z - 1.2)),
        ("ST_B10", lambda z: 3 * z + 290),
        ("NDVI", lambda z: z / 4),
        ("", lambda z: 1e9 * z),
        ("", lambda z: 1e-9 * z),
    ],
)
def test_other_units_are_scaled_to_look_like_reflectance(name, make):
    stored = make(np.random.default_rng(0).normal(size=(1, 50, 50)))
    radiometry, image = decoded(stored, [name])
    assert image.values.std() > 0.05 and np.mean((image.values > 0) & (image.values < 0.4)) > 0.97
    np.testing.assert_allclose(radiometry.encode(image.values), stored, atol=1e-5 * np.abs(stored).max())


@pytest.mark.parametrize(("dtype", "nodata"), [("u2", None), ("u2", 1), ("i2", 32767), ("u4", 0), ("f4", 1000)])
def test_a_fill_is_never_nodata_or_padding(place, dtype, nodata):
    radiometry, _ = decoded(place.truth.astype(dtype), nodata=nodata)
    stored = radiometry.encode(np.tile(np.float32([-5, 0, 1e-4, 0.1, 6.5535, 99]), (len(BANDS), 1)))
    assert stored.dtype == dtype and stored.min() > 0 and not np.isin(stored, [nodata, 65535]).any()
    assert (np.diff(stored.astype(float)) >= 0).all()
