"""What masks and quality layers mean, and where a footprint ends."""

import numpy as np
import pytest
import rasterio
from affine import Affine

from msi_fill import InputError, fill_file, fill_files
from msi_fill.clouds import footprint
from msi_fill.core.bands import Band
from msi_fill.core.grid import Grid, Window
from msi_fill.core.patch import Reason
from msi_fill.core.scene import Scene
from msi_fill.demo import landscape
from msi_fill.engine.prepare import PackedMap
from msi_fill.options import Options
from msi_fill.sources import masks
from msi_fill.sources.arrays import ArrayPixels
from msi_fill.sources.infer import describe_mask

LAND, WATER, SNOW, CLOUD, SHADOW, CIRRUS, DILATED = 21824, 21952, 30048, 22280, 23888, 54596, 21762  # QA_PIXEL
HLS = "HLS.S30.T31UDQ.2020153T105031.v2.0.Fmask.tif"
QUICK = {"method": "linear", "quiet": True}


def read(values, name="", nodata=None, **options):
    """The reasons in (layer, pixel) values, whose `name` is a file's, or the layers'."""
    values, options = np.atleast_2d(values)[:, None], Options(**options)
    file, names = (name, "") if "." in name else ("mask.tif", name)
    bands = tuple(map(Band, names.split() or [""] * len(values)))
    pixels = ArrayPixels([values], [nodata] * len(values), values.dtype)
    grid = Grid(*values.shape[1:], Affine.identity(), None)
    mask = describe_mask(Scene(file, grid, bands, values.dtype, nodata, pixels, location=file), options)
    coding = masks.choose(mask, masks.Tally.of([mask.read(grid.window)]), masks.given_coding(options))
    return masks.Mask(mask, coding).read(grid.window)[0][0, 0]


@pytest.mark.parametrize(
    ("name", "nodata", "kept", "filled"),
    [
        ("", None, [0], [1]),
        ("", None, [0], [255]),
        ("", 0, [0], [1]),
        ("", 255, [0, 255], [1]),
        ("", 255, [0], [255]),
        ("", 255, [255], [1]),
        ("", None, [0], [1, 2, 3]),  # thick, thin and shadow
        ("", None, [0], [3, 8, 9]),  # SCL with the ground set to 0
        ("", None, [0], [1024, 2048]),
        ("", None, [2, 4, 5, 6, 7, 11], [0, 1, 3, 8, 9, 10]),
        ("", None, [4], [9]),
        ("", None, [4], []),
        ("", None, [4, 5], [0]),
        ("", 0, [0, 4], [3]),
        ("", None, [LAND, WATER, SNOW], [1, CLOUD, SHADOW, CIRRUS, DILATED]),
        ("", None, [0, LAND], [CLOUD]),
        ("", None, [5440], [5896]),  # Landsat 7
        ("not_valid", None, [0], [1]),
        ("SCL", None, [0], [1]),
        ("SCL", None, [0], [255]),
        ("SCL", None, [4], [0]),
        ("x_SCL_20m.jp2", None, [2, 4, 5, 6, 7, 11], [0, 1, 3, 8, 9, 10]),
        ("SCL", None, [*[4] * 50, 4.4, 77, -9999], [9]),
        ("QA60", None, [0, 1], [1024, 2048]),
        ("QA_PIXEL", None, [LAND, WATER, SNOW], [1, CLOUD, SHADOW, CIRRUS, DILATED]),
        ("pixel_qa", None, [322, 324, 336, 66], [1, 328, 352, 480, 224]),
        ("LC08_L1TP_023031_20200601_20200608_01_T1_pixel_qa.tif", 1, [322, 1], [480]),
        (HLS, 255, [0, 64, 96, 80, 128, 192, 255], [66, 68, 72, 194]),
        (HLS, None, [0], [2, 4]),
        (HLS, 255, [0, 255], []),
        ("BQA", None, [2720, 2724, 3744], [1, 2800, 2976, 6816]),
        ("BQA", None, [20480, 20512, 23552], [1, 53248, 61440]),
        ("Fmask", None, [64, 96], [66, 72, 255]),
        ("Fmask", 255, [0, 1, 3], [2, 4]),
        ("Fmask", None, [0, 3], [2, 4]),
        ("Fmask", None, [0, 1], [2, 4, 255]),
        ("Fmask", 0, [0, 1, 4], [2, 3]),
        ("Fmask", None, [1, 4, 5], [0, 2, 3]),
        ("Fmask", None, [1], [2, 3]),
        ("oa_fmask", 0, [1], []),
        ("oa_fmask", None, [1, 4, 5], [2, 3]),
        ("SENTINEL2B_20200601-105107-455_L2A_T31UDQ_D_V1-9_CLM_R1.tif", None, [0], [3, 5, 7, 11, 33, 128]),
        ("CLM", None, [0, 4, 5], [1, 2, 3]),
        ("20200601_LEVEL2_SEN2A_QAI.tif", 1, [0, 16, 32, 64, 2048, 8192], [2, 4, 6, 8, 2052]),
        ("scene_OCM_v1.tif", None, [0], [1, 2, 3]),
        ("state_1km", None, [8, 72, 136], [9, 10, 12, 1033]),
        ("probability", None, [0, 3, 40], [41, 100]),
        ("MSK_CLDPRB", 0, [0, 20], [60]),
        ("cloud_prob.tif", None, [0, 0.05, 0.39], [0.41, 1]),
        ("CLP", None, [0, 90], [110]),
        ("cs_cdf", None, [0.61, 1], [0, 0.59]),
        ("cs", None, [6100, 9000], [300, 5900]),
    ],
)
def test_a_mask_is_read_in_its_own_coding(name, nodata, kept, filled):
    values = np.array(kept + filled)
    for dtype in ("f4", values.dtype, np.result_type(*map(np.min_scalar_type, values.tolist()), "u1")):
        stored = values.astype("f4" if dtype == "f2" else dtype)
        assert (read(stored, name, nodata) > 0).tolist() == [False] * len(kept) + [True] * len(filled)


def test_masks_with_a_layer_for_each_class():
    udm2 = np.eye(8, 6, dtype="u1")
    udm2[6] = 90
    wanted = [Reason.CLEAR, Reason.CLEAR, Reason.SHADOW, *[Reason.CLOUD] * 3]
    assert read(udm2, "clear snow shadow haze_light haze_heavy cloud confidence udm1").tolist() == wanted
    assert read(udm2, "x_udm2_clip.tif").tolist() == read(udm2, mask_coding="udm2").tolist() == wanted
    assert read(udm2[:3, :4], "MSK_CLASSI_B00.jp2").tolist() == [2, 2, 0, 0]
    assert read(udm2[:3, :4], "QA60 MSK_CLASSI_CIRRUS MSK_CLASSI_OPAQUE").tolist() == [0, 2, 2, 0]
    assert read([[0.1, 0.5], [0.2, 0.9]], "cs cs_cdf").tolist() == [2, 0]
    with pytest.raises(InputError, match="--mask-coding"):
        read(udm2)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *(
            ("", v)
            for v in ([0, 2, 3, 5], [0, 2, 4], [1, 2, 3, 5], [0, 7, 11], [64, 66], [0, 0.3, 1], [322, 480], [0, 50])
        ),
        *(("Fmask", v) for v in ([0, 1, 2, 4], [1, 2, 4], [0, 1])),
        ("SCL", [0, 20, 90]),
        ("cs", [0, 1]),
        ("oa_fmask", [0, 1]),
        ("", [2720, 2800]),
        ("x_udm2.tif", [0, 1]),
    ],
)
def test_a_mask_in_doubt_names_the_options(name, values):
    with pytest.raises(InputError, match="--mask-values"):
        read(values, name)


@pytest.mark.parametrize(
    ("options", "filled"),
    [
        ({"mask_values": "2, 3"}, [2, 3]),
        ({"mask_values": 0}, [0]),
        ({"mask_values": np.array([1, 5])}, [1, 5]),
        ({"mask_above": 3}, [4, 5]),
        ({"mask_below": 1.5, "mask_above": 4}, [0, 1, 5]),
        ({"mask_coding": "dea-fmask"}, [2, 3]),
        ({"mask_coding": "Fmask"}, [2, 4]),
        ({"mask_coding": "binary"}, [1, 2, 3, 4, 5]),
    ],
)
def test_what_the_user_says_wins_over_the_name(options, filled):
    assert np.flatnonzero(read(np.arange(6), "SCL", 0, **options)).tolist() == filled


def quality(outcome, band="source"):
    with rasterio.open(outcome.quality) as file:
        return file.read(file.descriptions.index(band) + 1)


@pytest.fixture
def cloudy(tmp_path, place, write_tif):
    return write_tif(tmp_path / "cloudy.tif", np.where(place.mask, place.truth // 5 + 5000, place.truth))


def test_a_mask_that_is_the_other_way_round_is_refused(tmp_path, tifs, cloudy, place, write_tif):
    options = QUICK | {"no_clouds": True, "overwrite": True}
    turned, valid = (write_tif(tmp_path / name, ~place.mask) for name in ("turned.tif", "valid.tif"))
    with pytest.raises(InputError, match=r"plain cloud outside it and none inside.*--mask-values 0"):
        fill_file(cloudy, tifs.history, turned, **options)
    with pytest.raises(InputError, match="its name says"):
        fill_file(tifs.truth, tifs.history, valid, **options)
    outcome = fill_file(cloudy, tifs.history, valid, mask_values=0, **options)
    np.testing.assert_array_equal(quality(outcome) > 0, place.mask)
    assert "valid.tif is read as a gap where it is 0" in outcome.summary.notes
    negated = write_tif(tmp_path / "negated.tif", place.mask, ["clear"])
    np.testing.assert_array_equal(quality(fill_file(cloudy, tifs.history, negated, **options)) > 0, place.mask)


@pytest.mark.parametrize("how", ["cut short", "nodata"])
def test_what_a_mask_does_not_cover_is_left_to_detection(tmp_path, tifs, place, write_tif, how):
    scene = write_tif(tmp_path / "l2a.tif", np.stack([place.scene[3], place.scl[-1]]), ["B04", "SCL"])
    drawn = np.full((96, 48 if how == "cut short" else 96), 255, "u1")
    drawn[:, :48], drawn[:5, :5] = 0, 1
    mask = write_tif(tmp_path / "half.tif", drawn, nodata=255)
    outcome = fill_file(scene, tifs.history, mask, clouds="layer", **QUICK)
    wanted = np.isin(place.scl[-1], (3, 8, 9, 10))
    wanted[:, :48] = drawn[:, :48]
    assert wanted[:, 48:].any() and "covers only part" in " ".join(outcome.summary.notes)
    np.testing.assert_array_equal(quality(outcome) > 0, wanted)


def test_the_masks_of_a_series_settle_one_anothers_coding(tmp_path, place, write_tif):
    def run(name, *classes):
        for day, (clear, cloud) in enumerate(classes, 1):
            write_tif(tmp_path / f"scene_2020060{day}.tif", place.truth[1:4])
            write_tif(tmp_path / f"mask_2020060{day}.tif", np.where(place.mask, cloud, clear).astype("u1"), [name])
        patterns = {"mask": str(tmp_path / "mask_*"), "output": tmp_path / "out", "overwrite": True}
        return list(fill_files(str(tmp_path / "scene_*"), **patterns, **QUICK))

    first, second = run("Fmask", (0, 1), (0, 255))  # the second's nodata tells the coding, in which 1 is water
    assert not quality(first).any() and quality(second)[place.mask].all()
    assert all("--mask-values" in str(outcome.error) for outcome in run("classes", (0, 1), (0, 4)))


ROWS, COLUMNS = np.indices((200, 200))
NOTHING = ROWS < 0


@pytest.fixture(scope="module")
def clouds():
    return [landscape(200, seed, dates=1).mask for seed in range(4)]


@pytest.mark.parametrize("angle", [0, 13, 45, 100, 193, 290])
def test_ground_beyond_a_straight_edge_is_outside_and_clouds_are_not(angle, clouds):
    beyond = (COLUMNS - 100) * np.cos(np.radians(angle)) + (ROWS - 100) * np.sin(np.radians(angle)) > 40
    for cloud in (NOTHING, clouds[0]):
        found = footprint.beyond_swath(beyond | cloud)
        assert found[beyond].mean() > 0.99
        assert found[~beyond].mean() < 0.01


def test_clouds_on_the_border_are_gaps(clouds):
    for cloud in [*clouds, (ROWS < 60) & (COLUMNS < 60)]:
        assert cloud[[0, -1]].any() or cloud[:, [0, -1]].any()
        assert not footprint.beyond_swath(cloud).any()


def test_an_outline_is_followed_from_window_to_window():
    track = ((ROWS == 30) & (COLUMNS < 170)) | ((COLUMNS == 169) & (abs(ROWS - 95) < 66))
    track |= (ROWS == 160) & (abs(COLUMNS - 100) < 70)
    unseen, area = track | (np.hypot(ROWS - 100, COLUMNS - 100) < 10), Window(0, 0, 200, 200)
    packed = PackedMap.join(PackedMap.of(tile, unseen[None, *tile.within()]) for tile in area.tiles(64))
    np.testing.assert_array_equal(packed.joined_to_border(area).read(area), track)


def test_a_field_keeps_its_outline_and_cloud_cut_out_of_it_is_filled(tmp_path, place, write_tif):
    rows, columns = ROWS[:96, :96], COLUMNS[:96, :96]
    field = (np.hypot(rows - 47.5, columns - 47.5) < 47) & ~((columns == 40) & (rows < 70))  # with a narrow track
    history = write_tif(tmp_path / "past.tif", place.history * field, nodata=0)
    for cut in (rows < 60, place.mask):
        scene = write_tif(tmp_path / "field.tif", place.truth * (field & ~cut), nodata=0)
        outcome = fill_file(scene, history, no_clouds=True, overwrite=True, **QUICK)
        np.testing.assert_array_equal(quality(outcome, "reason") == Reason.OUTSIDE, ~field)
        np.testing.assert_array_equal(quality(outcome) == 1, field & cut)


def test_swaths_that_cross_keep_their_edges_and_stripes_that_dates_share_are_filled(tmp_path, place, write_tif):
    def outside(scene, history):
        paths = (write_tif(tmp_path / f"{n}.tif", place.truth * ~gap) for n, gap in enumerate((scene, history)))
        return quality(fill_file(*paths, no_clouds=True, overwrite=True, **QUICK), "reason") == Reason.OUTSIDE

    rows, columns = ROWS[:96, :96], COLUMNS[:96, :96]
    swath, stripes = columns + 0.3 * rows < 40, (rows + columns // 12) % 16 < 3
    np.testing.assert_array_equal(outside(swath, rows < 20), swath)
    assert not outside(stripes, stripes).any()


def test_a_historys_saturated_band_leaves_its_other_bands_useful(tmp_path, tifs, place, write_tif):
    spoilt, errors = place.history.copy(), []
    spoilt[12, place.mask] = 65535
    for history in (tifs.history, write_tif(tmp_path / "spoilt.tif", spoilt)):
        outcome = fill_file(tifs.scene, history, tifs.mask, no_clouds=True, overwrite=True, **QUICK)
        with rasterio.open(outcome.output) as file:
            errors.append(np.std((file.read() - 1.0 * place.truth)[:, place.mask]))
    assert errors[1] < 1.4 * errors[0] and (quality(outcome)[place.mask] == 1).all()


def test_values_that_are_no_reflectance_never_reach_the_screen(tmp_path, tifs, place, write_tif):
    odd = write_tif(tmp_path / "odd.tif", (place.truth / 2000).astype("f4"))
    for pair in ((odd, tifs.history), (tifs.scene, odd)):
        with pytest.raises(InputError, match=r"odd\.tif are no plausible reflectance.*--scale"):
            fill_file(*pair, **QUICK)
    assert fill_file(tifs.scene, odd, tifs.mask, no_clouds=True, **QUICK).summary.histories == ["odd.tif"]
