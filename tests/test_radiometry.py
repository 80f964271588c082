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
from msi_fill.sources.arrays import Stack
from msi_fill.sources.radiometry import check_names, decide, offset_for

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
    for given in (1000, "-1000", -0.1, "a.tif=1000", ["0", "may/a.tif=1000"], {"a.tif": 1000}, "b.tif=0,1000"):
        assert offset_for(scene, given) == 1000
    assert offset_for(scene, "june/a.tif=0") is None
    with pytest.raises(UsageError, match=r"names b\.tif"):
        check_names("b.tif=0", [scene])
    with pytest.raises(UsageError, match="takes a number"):
        offset_for(scene, "yes")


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
