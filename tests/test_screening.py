"""The witness's verdicts, on synthetic ground with the detector's evidence written by hand."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from msi_fill.clouds import detector
from msi_fill.clouds.evidence import CERTAIN, SURE, Evidence
from msi_fill.core.patch import Image, Reason
from msi_fill.demo import BANDS, landscape
from msi_fill.demo.synthetic import CLOUD, EVENTS, SHADE, blend, paint
from msi_fill.engine import screening

SIZE = 192
ROLES = {"B02": "blue", "B03": "green", "B04": "red", "B08": "nir", "B11": "swir16", "B12": "swir22"}
NOWHERE = np.zeros((SIZE, SIZE), bool)


def disc(row, column, radius):
    return np.hypot(*(np.indices((SIZE, SIZE)) - np.array([row, column])[:, None, None])) < radius


def image(values, hidden=False):
    known = np.ones(values.shape, bool) & ~np.asarray(hidden)
    return Image(values.astype(np.float32) / 10000, known, tuple(ROLES.get(name) for name in BANDS))


def evidence(cloud=NOWHERE, shadow=NOWHERE, layer=NOWHERE, step=CERTAIN):
    return Evidence(cloud * np.uint8(step), shadow * np.uint8(step), layer * np.uint8(Reason.CLOUD)).pack()


def clouded(values, opacity):
    return blend(values, CLOUD[:, None, None], opacity)


def screen(dates, seen, masked=None, darkest=None):
    images = [image(values, masked is not None and not index and masked) for index, values in enumerate(dates)]
    return screening.screen(images, seen, darkest or [0] * len(dates), masked, 10)


@pytest.fixture(scope="module")
def ground():
    return landscape(SIZE, seed=1)


def test_haze_shade_and_puffs_that_the_detector_missed_are_found(ground):
    core, halo, shade, puff = disc(90, 90, 25), disc(90, 90, 37), disc(62, 62, 16), disc(160, 150, 5)
    scene = blend(ground.truth, ground.truth * SHADE[:, None, None], shade)
    scene = clouded(scene, np.maximum(core, 0.1 * (halo | puff)))
    reasons, _ = screen([scene, ground.history], [evidence(core), evidence()])
    assert (reasons[halo | puff] == Reason.CLOUD).mean() > 0.97
    assert (reasons[shade & ~disc(90, 90, 41)] == Reason.SHADOW).mean() > 0.9
    assert (reasons[~ndimage.binary_dilation(halo | shade | puff, iterations=10)] == Reason.CLEAR).mean() > 0.98


@pytest.mark.parametrize(("opacity", "flagged"), [(0.15, disc(90, 90, 60)), (1, NOWHERE)])
def test_a_cloud_over_the_whole_window_is_not_taken_for_the_days_air(ground, opacity, flagged):
    reasons, _ = screen([clouded(ground.truth, opacity * ~NOWHERE), ground.history], [evidence(flagged), evidence()])
    assert (reasons == Reason.CLOUD).mean() > 0.97


def test_air_that_the_whole_date_shares_is_no_cloud(ground):
    cloud = disc(90, 90, 25)
    dates, seen = [clouded(ground.truth + 700, cloud), ground.history], [evidence(cloud), evidence()]
    assert screen(dates, seen, darkest=[0.14, 0.07])[0][~disc(90, 90, 45)].mean() < 0.02


@pytest.mark.parametrize("flagged", [(True, False), (False, True), (True, True)])
def test_a_flagged_roof_that_both_dates_show_is_no_cloud(ground, flagged):
    roof = disc(60, 60, 16)
    dates = [clouded(values, 0.6 * roof) for values in (ground.truth, ground.history)]
    seen = [evidence(disc(60, 60, 19) & flag) for flag in flagged]
    assert not np.any(screen(dates, seen))
    assert screen([dates[0]], [evidence(roof)])[0][roof].all()


def test_clouds_that_overlap_or_are_copies_do_not_clear_one_another(ground):
    here, there = disc(80, 80, 30), disc(90, 95, 36)
    scene = clouded(ground.truth, here)
    for history, cloud in [(clouded(ground.history, there), there), (scene, here)]:
        reasons = screen([scene, history], [evidence(here), evidence(cloud)])
        assert reasons[0][here].all()
        assert reasons[1][cloud].all()


def test_a_quality_layer_adds_what_the_detector_missed_but_not_its_false_alarms(ground):
    cloud, alarm = disc(50, 140, 25), disc(140, 50, 25)
    reasons, _ = screen([clouded(ground.truth, 0.3 * cloud), ground.history], [evidence(layer=cloud | alarm), None])
    assert reasons[cloud].all()
    assert not reasons[alarm].any()


def test_a_new_roof_under_a_clear_sky_is_kept(ground):
    roof = disc(60, 60, 10)
    assert not screen([clouded(ground.truth, roof), ground.history], [evidence(roof, step=SURE), None])[0].any()


@pytest.mark.parametrize("event", EVENTS)
def test_real_change_beside_a_cloud_survives_being_flagged(ground, event):
    cloud, changed = disc(50, 50, 30), disc(110, 110, 50)
    scene = clouded(paint(ground.truth, BANDS, event, changed), cloud)
    seen = evidence(cloud, layer=changed) if event == "snow" else evidence(cloud, shadow=changed)
    reasons, _ = screen([scene, ground.history], [seen, evidence()])
    assert reasons[cloud].all()
    assert (reasons[changed] == Reason.CLEAR).mean() > 0.75


def test_a_featureless_cloud_in_a_history_is_found_without_the_detector(ground):
    cloud = disc(70, 70, 50)
    _, reasons = screen([ground.truth, clouded(ground.history, cloud)], [None, evidence()], ground.mask)
    assert reasons[cloud].all()


@pytest.mark.parametrize("dates", [1, 2])
def test_only_a_mask_that_misses_a_rim_has_suspects(ground, dates):
    tight = ndimage.binary_erosion(ground.mask, iterations=3, border_value=1)
    stack, nothing = [ground.scene, ground.history][:dates], [None] * dates
    assert not screen(stack, nothing, ground.mask)[0].any()
    reasons = screen(stack, nothing, tight)[0]
    assert set(np.unique(reasons)) == {Reason.CLEAR, Reason.SUSPECT}
    assert reasons[ndimage.binary_dilation(tight, iterations=3) & ~tight].all()
    assert reasons[~ground.mask].astype(bool).mean() < 0.05


def test_change_that_runs_up_to_a_mask_is_no_rim(ground):
    burn = disc(96, 96, 60)
    hidden = burn & (np.indices(burn.shape)[1] < 96)
    assert not screen([paint(ground.truth, BANDS, "burn", burn), ground.history], [None, None], hidden)[0].any()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 13), st.sampled_from([0.5, 10, 60]), st.integers(0, 99))
def test_any_input_gets_a_verdict(height, width, bands, pixel_size, seed):
    rng = np.random.default_rng(seed)
    shape = (bands, height, width)

    def some():
        return np.broadcast_to(np.arange(width) < rng.choice([0, 0.3, 1]) * width, shape[1:]).copy()

    roles = tuple(ROLES.get(name) for name in BANDS[:bands])
    dates = [Image(rng.random(shape, np.float32) * (seed % 3), np.stack([~some()] * bands), roles) for _ in range(3)]
    seen = [rng.integers(256, size=shape[1:], dtype=np.uint8) * some(), None, some() * np.uint8(CERTAIN)]
    with np.errstate(all="raise", under="ignore"):
        reasons = screening.screen(dates, seen, [0] * len(dates), some() if seed % 2 else None, pixel_size)
    assert [(r.shape, r.dtype) for r in reasons] == [(shape[1:], np.uint8)] * 3
    assert not reasons[1].any()


def test_the_detector_agrees_with_its_own_package_across_chips():
    from ukis_csmask.mask import CSmask

    cloudy = image(np.pad(landscape(128).scene, ((0, 0), (0, 140), (0, 128)), "symmetric"))
    layers = cloudy.values[[cloudy.roles.index(role) for role in detector.BANDS]].transpose(1, 2, 0)
    theirs = CSmask(layers, list(detector.BANDS), intra_op_num_threads=1).csm[..., 0]
    cloud, shadow = detector.probabilities(cloudy, detector.METRES, None)
    assert 0.1 < (theirs == 1).mean() < 0.5
    assert (np.argmax([1 - cloud - shadow, cloud, shadow], axis=0) == theirs).mean() > 0.96
