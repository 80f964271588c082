"""The cloud screen and the correction on arrays, with the real detector and network."""

from dataclasses import replace

import numpy as np
import pytest

from msi_fill.clouds import correct, detector, network, screen
from msi_fill.clouds.cells import Cells, cell_size
from msi_fill.clouds.correct import Layer, Sky
from msi_fill.core.grid import Window
from msi_fill.core.patch import Image, Reason
from msi_fill.demo import landscape

ROLES = (
    *detector.BANDS[:3],
    "rededge1",
    "rededge2",
    "rededge3",
    "nir",
    "nir08",
    "nir09",
    "cirrus",
    *detector.BANDS[4:],
)
ROLES = ("coastal", *ROLES)
CELLS = Cells(Window(0, 0, 144, 144), 3)


def image(numbers, roles=ROLES):
    return Image(numbers.astype(np.float32) / 10_000, np.ones(numbers.shape, bool), roles)


def view(numbers, days=np.nan):
    return replace(screen.view(image(numbers), None, CELLS, 30, None, detect=True), days=days)


@pytest.fixture(scope="module")
def made():
    return landscape(144)


@pytest.fixture(scope="module")
def views(made):
    return view(made.scene), view(made.history)


@pytest.fixture(scope="module")
def verdict(views):
    return screen.judge(views[0], [views[1]])


@pytest.mark.parametrize(("metres", "pixels"), [(3, 10), (9.4, 3), (10, 3), (15, 2), (20, 1), (30, 1), (500, 1)])
def test_cells_are_about_30_metres(metres, pixels):
    assert cell_size(metres) == pixels


def test_cells_are_counted_from_the_scenes_corner():
    values = np.random.default_rng(0).random((30, 30), np.float32)
    whole, part = Cells(Window(0, 0, 30, 30), 3), Cells(Window(4, 8, 25, 29), 3)
    smooth = part.enlarged(part.mean(values[4:25, 8:29]))
    assert part.window == Window(1, 2, 9, 10)
    np.testing.assert_allclose(smooth[6:-6, 6:-6], whole.enlarged(whole.mean(values))[10:19, 14:23], atol=1e-6)


def test_unknown_pixels_never_enter_a_cells_mean():
    known = np.indices((12, 12))[1] < 4
    (mean,) = Cells(Window(0, 0, 12, 12), 3).known_means([np.where(known, 0.25, 9).astype(np.float32)], [known])
    np.testing.assert_allclose(mean, 0.25, rtol=1e-5)


def test_the_narrow_near_infrared_stands_in_and_three_bands_are_too_few():
    assert detector.usable_bands(("red", "green", "blue", "nir08", "swir16")) == [2, 1, 0, 3, 4]
    assert detector.usable_bands(("red", "green", "blue", "swir16")) == []


def test_a_clear_date_stores_nothing_even_beside_a_cloudy_one(views):
    assert not screen.judge(views[1], [views[0]]).any()


def test_clouds_are_told_from_shadows(made, verdict):
    brighter = CELLS.mean(made.scene[3] / made.truth[3])
    assert (verdict[Layer.SPOILT][brighter > 2] == Reason.CLOUD).mean() > 0.95
    assert (verdict[Layer.SPOILT][brighter < 0.7] == Reason.SHADOW).mean() > 0.95


def test_the_same_overpass_is_no_reference(made, views, verdict):
    level_2 = view((1.1 * made.scene - np.linspace(900, 0, 13)[:, None, None]).clip(1))
    assert screen.same_overpass(views[0], level_2)
    assert screen.same_overpass(views[0], replace(views[1], days=0))
    assert not screen.same_overpass(views[0], views[1])
    assert (screen.judge(views[0], [level_2, views[1]]) == verdict).all()


def test_a_cloudy_reference_gives_way_to_a_clear_one(made, views, verdict):
    overcast = view(np.flip(made.scene, axis=(1, 2)).clip(4000), days=-5)
    found = screen.judge(views[0], [overcast, replace(views[1], days=-20)])
    assert (found[Layer.SPOILT] == verdict[Layer.SPOILT]).mean() > 0.97


def test_a_quality_layer_alone_hides_what_it_flags(made):
    layer = np.where(made.mask, np.uint8(Reason.CLOUD), np.uint8(0))
    found = screen.judge(screen.view(image(made.scene[1:4], ROLES[1:4]), layer, CELLS, 30, None, detect=True), [])
    assert ((found[Layer.HIDDEN] > 0) == (CELLS.mean(made.mask) > 0)).all()


def test_every_band_is_corrected_and_only_where_asked(made, verdict):
    where = verdict[Layer.SPOILT].repeat(3, axis=0).repeat(3, axis=1) > 0
    scene, truth = image(made.scene), image(made.truth).values
    corrected = Sky(verdict, CELLS).corrected(scene, where, [image(made.history)]).values
    before, after = (np.abs(values - truth)[:, where].mean(axis=1) for values in (scene.values, corrected))
    assert (after < 0.4 * before).all()
    assert (corrected == scene.values)[:, ~where].all()


def test_the_surer_estimate_counts_for_more_unless_the_scene_shows_a_change():
    seen, error = np.array([[0.2, 0.2, 0.2, 0.05]]), np.full(4, 0.02)
    weight = correct.fill_weight(seen, error, np.full((1, 4), 0.2), np.array([0.005, 0.08, np.nan, 0.005]), error > 0)
    np.testing.assert_allclose(weight, [0.92, 0.04, 1, 0], atol=0.03)


def test_a_date_and_its_reference_may_both_have_a_quality_layer(made, views):
    layer = np.uint8(Reason.CLOUD) * (CELLS.mean(made.mask) > 0)
    found = screen.judge(replace(views[0], layer=layer), [replace(views[1], layer=0 * layer)])
    assert (found[Layer.SPOILT] > 0)[CELLS.mean(made.mask) == 1].mean() > 0.95
    assert (found[Layer.SPOILT] > 0)[layer == 0].mean() < 0.2


def test_a_reference_that_is_many_pixels_off_is_aligned(made, views, verdict):
    found = screen.judge(views[0], [view(np.roll(made.history, (9, -12), axis=(1, 2)))])
    inner = np.s_[-6:, 8:-8, 8:-8]
    both = (found[inner] > 0) & (verdict[inner] > 0)
    assert np.median(np.abs(found[inner].astype(int) - verdict[inner])[both]) <= 1


def test_something_odd_is_noted_only_where_no_other_date_confirms_it(made):
    snowy, hole = made.history.copy(), np.s_[16:32, 16:32]
    snowy[:, 60:78, 60:78] = np.array([7000] * 9 + [3000, 50, 800, 700])[:, None, None]
    own, other = view(snowy), view(snowy)
    assert not screen.judge(own, [replace(other, days=10)])[Layer.ODD].any()
    other.known[hole] = False
    found = screen.judge(own, [replace(other, days=10)])[:, 20:26, 20:26]
    assert ((found[Layer.ODD] * correct.ODD_STEP > 0.3) | (found[Layer.HIDDEN] > 0)).all()


def test_a_cloud_of_a_few_cells_in_a_hole_of_the_reference_is_odd_or_hidden(made):
    spotted, other = made.history.copy(), view(made.history, days=10)
    spotted[:, 66:72, 66:72], other.known[10:36, 10:36] = 3500, False
    found = screen.judge(view(spotted), [other])[:, 22:24, 22:24]
    assert ((found[Layer.ODD] * correct.ODD_STEP > 0.1) | (found[Layer.HIDDEN] > 0)).all()


def test_a_hazy_reference_that_the_detector_passes_hides_no_haze(made, views):
    hazy = replace(views[1], values=0.85 * views[1].values + np.float16(0.07))
    others = [replace(each, days=days) for each, days in ((hazy, -5), (views[1], -10), (views[1], -15))]
    assert (screen.judge(hazy, others)[Layer.SPOILT] > 0).mean() > 0.9


def test_a_flat_white_sheet_is_cloud_though_the_detector_misses_it(made, views):
    sheet = np.indices((144, 144)).sum(axis=0) < 130
    found = screen.judge(view(np.where(sheet, 6000, made.truth)), [views[1]])
    assert (found[Layer.HIDDEN] == Reason.CLOUD)[CELLS.mean(sheet) == 1].mean() > 0.95


def test_the_network_gives_the_same_in_strips(monkeypatch):
    tall = landscape((600, 60))
    scene, past = (
        screen.view(image(each), None, Cells(Window(0, 0, 600, 60), 3), 30, None, True) for each in tall.observed[::-1]
    )
    whole = screen.judge(scene, [past])
    monkeypatch.setattr(network, "STRIP", 70)
    strips = screen.judge(scene, [past])
    assert whole[Layer.SPOILT].any() and (strips[Layer.SPOILT] == whole[Layer.SPOILT]).mean() > 0.995
    assert np.abs(strips.astype(int) - whole).mean() < 0.5


def stub_network(monkeypatch, logit, ground, transparency):
    ones = np.ones((3, *logit.shape), np.float32)
    logits, transparency = np.stack([logit, -ones[0]]), ones[:1] * transparency
    found = network.Prediction(logits, ground.astype(np.float32), ones, 0 * ones[:2], transparency, -4 * ones[:1])
    monkeypatch.setattr(network, "predict", lambda *_, **__: found)


def findings(monkeypatch, date, reference, logit):
    """What is flagged when the network gives these logits, and sees a faint haze everywhere."""
    stub_network(monkeypatch, logit, date.values.astype(np.float32) - 0.01, 1)
    return screen.judge(date, [reference])[Layer.SPOILT] > 0


def test_a_faint_veil_counts_where_it_joins_a_sure_cloud(views, monkeypatch):
    logit = np.full((48, 48), -4, np.float32)
    logit[4:8], logit[30:34], logit[4:8, :4] = 1, 1, 8
    flagged = findings(monkeypatch, views[1], replace(views[1], days=10), logit)
    assert flagged[4:8, :26].all()
    assert not flagged[4:8, 40:].any()
    assert not flagged[30:34].any()


def test_the_rim_of_a_hole_in_the_reference_is_doubted_like_the_hole(views, monkeypatch):
    logit, known = np.full((48, 48), -4, np.float32), np.ones((48, 48), bool)
    logit[20:22, 20:28], known[10:20, 20:28] = 4.2, False
    assert findings(monkeypatch, views[1], replace(views[1], days=10), logit).any()
    assert not findings(monkeypatch, views[1], replace(views[1], days=10, known=known), logit).any()


@pytest.mark.parametrize(("peak", "is_doubtful"), [(6, True), (9, False)])
def test_a_bright_patch_may_be_ground_unless_some_of_it_is_surely_cloud(views, monkeypatch, peak, is_doubtful):
    logit, values = np.full((48, 48), -4, np.float32), views[1].values.copy()
    logit[10:20, 10:20], logit[11, 11], values[:, 10:20, 10:20] = 5, peak, 0.55
    stub_network(monkeypatch, logit, views[1].values, logit < 0)
    sky = Sky(screen.judge(replace(views[1], values=values), [replace(views[1], days=10)]), CELLS)
    assert (sky.doubtful[36:54, 36:54] == is_doubtful).all()
