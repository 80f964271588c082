"""Cloud screening from file to file, with the real detector."""

import numpy as np
import pytest
import rasterio
from scipy import ndimage

import msi_fill
from msi_fill.api import fill_file
from msi_fill.core.patch import Source
from msi_fill.demo import BANDS, landscape
from msi_fill.demo.synthetic import CLOUD, EVENTS, blend, paint
from msi_fill.errors import TooCloudyError


def read(path):
    with rasterio.open(path) as file:
        return file.read()[:, :256, :256]


def rmse(filled, truth, where):
    return np.sqrt(np.mean((filled[:, where] - truth[:, where].astype(float)) ** 2))


@pytest.fixture
def fill(tmp_path, write_tif):
    """Fill arrays or files; gives the result and where it is observed."""

    def run(*inputs, names=None, **options):
        paths = [
            write_tif(tmp_path / f"{index}.tif", given, names if given.ndim == 3 else None)
            if isinstance(given, np.ndarray)
            else given
            for index, given in enumerate(inputs)
        ]
        outcome = fill_file(*paths, output=tmp_path / "out.tif", method="linear", overwrite=True, **options)
        return read(outcome.output), read(outcome.quality)[0] == Source.OBSERVED

    return run


@pytest.fixture(scope="module")
def made():
    return landscape(192)


@pytest.mark.parametrize("bands", [range(13), (1, 2, 3, 7)])
def test_clouds_and_shadows_go_and_the_rest_stays(made, fill, bands):
    bands = list(bands)
    filled, observed = fill(made.scene[bands], made.history[bands], names=[BANDS[band] for band in bands])
    visible = np.abs(made.scene.astype(int) - made.truth).max(axis=0) > 400
    assert observed[visible].mean() < 0.01
    assert observed[~made.mask].mean() > 0.8
    assert rmse(filled, made.truth[bands], made.mask) < 0.2 * rmse(made.scene, made.truth, made.mask)


def test_a_quality_layer_is_enough_without_the_detectors_bands(made, fill):
    scene, history = (np.concatenate([made.observed[date, 1:4], made.scl[date][None]]) for date in (1, 0))
    filled, observed = fill(scene, history, names=[*BANDS[1:4], "SCL"])
    assert observed[made.mask].mean() < 0.02
    assert (filled[-1] == scene[-1]).all()


def run(scene, history, mask=None, **options):
    """Fill 13-band arrays; gives the values and the quality."""
    return msi_fill.fill(scene, history, mask, quality=True, bands=BANDS, method="linear", quiet=True, **options)


def hazy(image):
    depth = np.linspace(0.06, 0.2, image.shape[2])
    return (image + depth * (CLOUD[:, None, None] - image)).astype(np.uint16)


def test_a_scene_with_no_clear_pixel_is_corrected_within_its_bound(made):
    filled, quality = run(hazy(made.truth), made.history)
    error = np.sqrt(np.square(filled - made.truth.astype(float)).mean(axis=0))
    assert (quality.source == Source.CORRECTED).mean() > 0.9
    assert rmse(filled, made.truth, error >= 0) < 0.4 * rmse(hazy(made.truth), made.truth, error >= 0)
    assert (error <= quality.error90).mean() > 0.8


def test_a_burn_under_haze_survives(made):
    scar = np.zeros(made.mask.shape, bool)
    scar[60:120, 50:110] = True
    burnt = paint(made.truth, BANDS, "burn", scar)
    filled, _ = run(hazy(burnt), made.history)
    assert rmse(filled, burnt, scar) < 0.35 * rmse(made.truth, burnt, scar)


def test_what_a_mask_hides_never_enters_the_fill(made):
    mask = np.indices(made.mask.shape)[0] // 40 == 2
    first, second = (
        run(np.where(mask, value, made.truth), hazy(made.history), mask)[0] for value in (made.truth, 9000)
    )
    assert (first == second).all()


def test_the_verdict_and_the_correction_do_not_depend_on_the_windows(made):
    (whole, quality), (parts, other) = (run(made.scene, made.history, window=side) for side in (256, 64))
    assert (quality.reason == other.reason).all()
    assert (quality.source == other.source).all()
    corrected = quality.source == Source.CORRECTED
    assert rmse(whole, parts, corrected) < 0.15 * rmse(whole, made.truth, corrected)


def test_a_wide_flat_cloud_is_neither_snow_nor_learned_from():
    made = landscape(128, seed=3, cover=0.7)
    filled, _ = run(made.scene, made.history)
    assert np.mean(filled[1] > made.truth[1] + 1000) < 0.002


def test_without_a_history_a_shadow_that_is_found_is_lightened(made):
    filled, quality = run(made.scene, None)
    shaded = (made.scl[-1] == 3) & (made.scene[7] < 0.6 * made.truth[7]) & (quality.source > 0)
    assert (quality.source == Source.CORRECTED)[shaded].mean() > 0.7
    assert rmse(filled, made.truth, shaded) < 0.9 * rmse(made.scene, made.truth, shaded)


def test_a_chip_of_32_pixels_is_screened(made):
    part = np.s_[:, 80:112, 80:112]
    assert (run(hazy(made.truth)[part], made.history[part])[1].source > 0).mean() > 0.9
    assert (run(made.truth[part], made.history[part])[0] == made.truth[part]).all()


@pytest.mark.parametrize("name", ["finland-l2a", "forest", "landsat8", "lazio", "savanna", "suburb", "tropical"])
def test_no_cloud_is_left_in_a_real_scene(shared_data, fill, name):
    scene, history = (shared_data / "cloudy" / name / f"{date}.tif" for date in ("scene", "history"))

    def glow(values, least):
        blue = 0 if name == "finland-l2a" else 1
        gain = ndimage.median_filter(values[blue] - read(history)[blue].astype(float), 7)
        return np.mean(gain > np.quantile(gain, 0.3) + least)

    filled = fill(scene, history)[0]
    assert glow(read(scene), 600) > 0.003
    assert glow(filled, 600) < 0.001
    assert glow(filled, 300) < 0.5 * glow(read(scene), 300)  # some faint haze may stay


@pytest.mark.parametrize(
    ("first", "day", "last"), [("2017-09", "2017-10-23", "2017-12"), ("2018-10-2", "2018-11-27", "2019")]
)
def test_a_step_keeps_no_cloud_from_a_date_that_is_hard_to_correct(shared_data, tmp_path, first, day, last):
    scenes = [path for path in (shared_data / "series/flanders-crops/scenes").iterdir() if first < path.stem < last]
    outcome = fill_file(scenes, output=tmp_path / "step.nc", at=[day], method="linear", quiet=True)
    with msi_fill.open_filled(outcome.output) as cube:
        fields = cube.B02.values[0, :, 36:]  # the village lies to their left
    assert np.quantile(ndimage.uniform_filter(fields, 3), 0.995) < 0.09 * 10_000


def test_an_overcast_scene_is_refused(shared_data, fill, tmp_path):
    with pytest.raises(TooCloudyError, match="too cloudy"):
        fill(shared_data / "cloudy/overcast/scene.tif", shared_data / "cloudy/overcast/history.tif")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["train/beihai", "train/cupertino", "train/czech-clearcut-b", "bench/dubai"])
def test_a_clear_scene_is_left_alone(shared_data, fill, name):
    for history in (shared_data / name / "history-1.tif", None):
        assert fill(shared_data / name / "truth.tif", history)[1].mean() >= 0.99


@pytest.fixture
def farmland(shared_data):
    return [read(shared_data / f"train/saclay_e/{name}.tif") for name in ("truth", "history-1", "gap")]


@pytest.mark.parametrize("event", EVENTS)
def test_real_change_in_a_clear_scene_is_left_alone(farmland, fill, event):
    truth, history, gap = farmland
    assert fill(paint(truth, BANDS, event, gap[0] > 0), history)[1].mean() >= 0.995


def test_a_hillside_in_autumn_shade_is_no_cloud_shadow(shared_data, fill):
    summer, autumn = (shared_data / f"wild/perband-tif-pair-l1c/imgs_{date}" for date in (1, 2))
    assert fill(autumn, summer)[1].mean() >= 0.995


def test_a_real_burn_scar_is_left_alone(shared_data, fill):
    dates = [shared_data / f"wild/gee-float64-pair/{date}_fire/HURST_20250107.tif" for date in ("post", "pre")]
    assert fill(*dates)[1].mean() >= 0.995


def test_a_rim_that_the_mask_misses_is_kept_and_not_learned_from(shared_data, farmland, fill):
    truth, history, _ = farmland
    cloudy = read(shared_data / "cloudy/tropical/scene.tif")
    cloud = ndimage.gaussian_filter(cloudy[1], 1.5) > 1500
    scene, tight = blend(truth, cloudy, cloud), ndimage.binary_erosion(cloud, iterations=3, border_value=1)
    best, got = (fill(scene, history, mask, no_clouds=True)[0] for mask in (cloud, tight))
    assert (got == scene)[:, ~tight].all()
    assert rmse(got, truth, tight) <= 1.15 * rmse(best, truth, tight)


def test_a_cloud_in_the_history_never_shows(shared_data, farmland, fill):
    truth, history, _ = farmland
    overcast = read(shared_data / "cloudy/overcast/scene.tif")
    history[:, 64:192, 64:192] = np.pad(overcast, ((0, 0), (0, 27), (0, 28)), "symmetric")
    filled, _ = fill(truth, history, np.indices(truth.shape[1:])[0] // 50 == 3)
    assert (filled[1] > truth[1] + 800).mean() < 0.001
