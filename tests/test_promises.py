"""The promises that hold for any size, type, band count and mask."""

import dask.array as da
import numpy as np
import pytest
import rasterio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import msi_fill

QUICK = {"method": "linear", "no_clouds": True, "quiet": True}
SCALES = {"u1": 1 / 40, "u2": 1, "i2": 1, "u4": 1000, "i4": 1, "i8": 1, "f4": 1e-4, "f8": 1}
SEEDED = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}


@st.composite
def cases(draw, place):
    """A scene with its gaps spoiled, its history, a mask, the gap entries and a nodata value."""
    height, width = draw(st.integers(1, 70)), draw(st.integers(20, 70))
    bands = np.arange(draw(st.sampled_from([1, 2, 3, 4, 10, 12, 13, 20]))) % 13
    dtype = np.dtype(draw(st.sampled_from(sorted(SCALES))))
    truth, history = (
        (2 * SCALES[dtype.str[1:]] * 40 + date[bands, :height, :width] * float(SCALES[dtype.str[1:]])).astype(dtype)
        for date in (place.truth, place.history)
    )
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    gaps = np.zeros(truth.shape, bool)
    match draw(st.sampled_from(["none", "pixel", "speckle", "edge", "stripes", "by band"])):
        case "pixel":
            gaps[:, 0, 0] = True
        case "speckle":
            gaps[:] = rng.random((height, width)) < 0.4
        case "edge":
            gaps[:, height // 2 :, width // 2 :] = True
        case "stripes":
            gaps[:, :, 3::7] = True
        case "by band":
            gaps[:] = rng.random(truth.shape) < 0.1
    if draw(st.booleans()):
        return np.where(gaps, truth.max(), truth), history, gaps, gaps, None
    nodata = np.nan if dtype.kind == "f" else draw(st.sampled_from([0, 1, min(np.iinfo(dtype).max, 2**31 - 1)]))
    return np.where(gaps, dtype.type(nodata), truth), history, None, gaps, nodata


@settings(max_examples=30, **SEEDED)
@given(data=st.data())
def test_clear_pixels_are_kept_and_every_pixel_says_where_it_came_from(place, data):
    scene, history, mask, gaps, nodata = data.draw(cases(place))
    scene.flags.writeable = history.flags.writeable = False
    window = data.draw(st.sampled_from([None, 32]))
    filled, quality = msi_fill.fill(scene, history, mask, nodata=nodata, quality=True, window=window, **QUICK)
    assert (type(filled), filled.dtype, filled.shape) == (np.ndarray, scene.dtype, scene.shape)
    assert filled[~gaps].tobytes() == scene[~gaps].tobytes()
    np.testing.assert_array_equal(quality.source > 0, gaps.any(axis=0))
    made = gaps & (quality.source != 3)
    assert np.isfinite(filled[made]).all() and (filled[made] != nodata).all()
    assert (quality.error90[quality.source == 0] == 0).all() and np.isnan(quality.error90[quality.source == 3]).all()
    assert (quality.reason[quality.source == 3] == 5).all()  # the history sees all, so only the footprint stays empty
    assert quality.summary.counts["filled"] == made.any(axis=0).sum()


@settings(max_examples=8, **SEEDED)
@given(data=st.data())
def test_every_interface_gives_the_same_pixels(tmp_path_factory, place, write_tif, data):
    scene, history, mask, _, nodata = data.draw(cases(place))
    expected = msi_fill.fill(scene, history, mask, nodata=nodata, workers=1, **QUICK)
    lazy = msi_fill.fill(da.from_array(scene, (3, 17, 29)), history, mask, nodata=nodata, **QUICK)
    np.testing.assert_array_equal(lazy.compute(), expected)
    folder = tmp_path_factory.mktemp("interfaces")
    saving = {"names": (), "photometric": "minisblack"}
    paths = [write_tif(folder / f"{n}.tif", date, nodata=nodata, **saving) for n, date in enumerate((scene, history))]
    before = [path.read_bytes() for path in paths]
    outcome = msi_fill.fill_file(
        *paths, None if mask is None else write_tif(folder / "gap.tif", mask, **saving), **QUICK
    )
    with rasterio.open(outcome.output) as file:
        np.testing.assert_array_equal(file.read(), expected)
    assert [path.read_bytes() for path in paths] == before


def test_masked_arrays_single_bands_and_several_histories(place):
    expected = msi_fill.fill(place.scene[3], [place.history, place.truth[7]], place.mask, **QUICK)
    masked = msi_fill.fill(np.ma.array(place.scene[3], mask=place.mask), (place.history, place.truth[7]), **QUICK)
    assert type(masked) is np.ndarray and masked.shape == (96, 96) and (masked != place.scene[3]).any()
    np.testing.assert_array_equal(masked, expected)


@pytest.mark.parametrize("lazy", [False, True])
def test_each_band_has_an_error_by_name(place, lazy):
    scene = da.from_array(place.scene) if lazy else place.scene
    filled, quality = msi_fill.fill(scene, place.history, place.mask, quality=True, keep_bands="red,nir", **QUICK)
    bound = np.asarray(quality.band_error90["B08"])
    assert list(quality.band_error90) == ["B04", "B08"] and not bound[~place.mask].any()
    assert np.mean((np.abs(np.asarray(filled[1]) - place.truth[7].astype(float)) <= bound)[place.mask]) > 0.6


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((96, 96, 13)), "put its bands first"),
        (np.ones(5), r"must be \(band, y, x\)"),
        (np.ones((3, 0, 50)), "is empty"),
        (np.ones((3, 20, 20), complex), "integers or floats"),
        ("scene.tif", "call fill_file"),
    ],
)
def test_a_wrong_array_is_named(array, message):
    with pytest.raises(msi_fill.InputError, match=message):
        msi_fill.fill(array)
