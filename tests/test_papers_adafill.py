import pickle

import numpy as np
import pytest
import torch
from papers_support import GAP, filled, ground, image, learned, patch_of, rmse

from msi_fill.errors import FitError, InputError, TooCloudyError, UsageError
from msi_fill.methods.base import Context
from msi_fill.methods.papers import adafill, fitting
from msi_fill.methods.papers.adafill import AdaFill
from msi_fill.methods.papers.adafill_network import AdaFillFit, AdaFillNetwork, network_input, save


def small(**settings):
    return AdaFill(**{"steps": 3, "width": 4, "blocks": 1, "crop": 32, "batch": 2} | settings)


def test_the_papers_network_has_its_parameter_count():
    with torch.device("meta"):
        assert sum(weight.numel() for weight in AdaFillNetwork(64, 8, False).parameters()) == 10_192_707


def test_boxes_have_sides_of_30_to_70_percent():
    rng = np.random.default_rng(0)
    for _ in range(50):
        mask = adafill.box(100, rng)
        height, width = mask.any(axis=1).sum(), mask.any(axis=0).sum()
        assert 30 <= min(height, width) <= max(height, width) <= 70
        assert mask.sum() == height * width


def test_a_turned_parent_keeps_its_area_within_the_scales():
    rng, parent = np.random.default_rng(0), np.zeros((90, 120), bool)
    parent[40:50, 30:90] = True
    masks = [adafill.turned(parent, 100, rng) for _ in range(30)]
    assert all(0.45 < mask.sum() / parent.sum() < 1.5 for mask in masks)
    assert any(mask.any(axis=1).sum() > 40 for mask in masks)


def test_all_three_kinds_are_drawn_and_the_parent_three_times_in_ten():
    rng, parent = np.random.default_rng(0), np.zeros((256, 256), bool)
    parent[120:130, 120:130] = True
    masks = [adafill.child_mask(parent, 256, rng) for _ in range(300)]
    parents = np.mean([mask.sum() < 200 for mask in masks])
    boxes = np.mean([200 < mask.sum() == mask.any(axis=0).sum() * mask.any(axis=1).sum() for mask in masks])
    assert (parents, boxes) == pytest.approx((0.3, 0.35), abs=0.07)


def test_training_marks_the_child_mask_alone_and_whitens_both():
    whole = network_input(patch_of(image(ground(), GAP)), 0.4, history=False)
    cut, crop = AdaFillFit(small(flips=False), [whole], Context()).example()
    child, parent = cut[3] > 0, crop[3] > 0
    assert parent[GAP].all() and child.any() and not np.array_equal(child, parent)
    assert np.array_equal((cut[:3] == 1).all(axis=0), child | parent)


def test_it_learns_the_change_since_the_history_without_clipping_bright_ground():
    past = ground((45, 50)) + np.random.default_rng(0).normal(0.2, 0.03, (45, 50)).astype(np.float32)
    truth = past + np.float32(0.1)
    found = filled(small(steps=120, width=8, batch=4, rate=0.01), patch_of(image(truth, GAP), image(past)))
    assert rmse(found[GAP], truth[GAP]) < 0.03


def test_what_lies_under_the_gap_never_reaches_the_network():
    one, other = image(ground(), GAP), image(ground(), GAP)
    other.values[GAP] = 0
    assert np.array_equal(filled(small(), patch_of(one)), filled(small(), patch_of(other)))


@pytest.mark.parametrize("shape", [(5, 7), (21, 70)])
def test_any_size_works(shape):
    found = filled(small(batch=1), patch_of(image(ground(shape), np.s_[:, 1:3])))
    assert found.shape == (3, *shape) and (found[:, 1:3] <= 0.4).all()


@pytest.mark.parametrize("trained_with_history", [False, True])
def test_a_checkpoint_fills_as_it_did_and_adapts(tmp_path, trained_with_history):
    alone = patch_of(image(ground(), GAP))
    pair = patch_of(alone.scene, image(ground(seed=1)))
    model = pickle.loads(pickle.dumps(learned(small(), pair if trained_with_history else alone).model))
    save(model.network, path := tmp_path / "a.safetensors")
    for patch in (alone, pair):
        as_saved = filled(AdaFill(str(path), steps=0), patch)
        np.testing.assert_allclose(as_saved, model.fill(patch).values, atol=1e-6)
    assert not np.allclose(filled(small(checkpoint=str(path)), pair), as_saved)
    with pytest.raises(InputError, match="has width 4 and 1 blocks"):
        filled(small(checkpoint=str(path), width=64), alone)


def test_a_missing_or_pickled_checkpoint_is_refused(tmp_path):
    method = small(checkpoint=str(tmp_path / "a.pt"))
    with pytest.raises(InputError, match="no file"):
        method.check((), ())
    torch.save({"first.weight": torch.zeros(1)}, method.checkpoint)
    with pytest.raises(InputError, match="no AdaFill checkpoint"):
        filled(method, patch_of(image(ground(), GAP)))


@pytest.mark.parametrize(("device", "timed", "seconds"), [("cpu", (4, 64), 100 * 32), ("meta", (8, 256), 100)])
def test_only_a_cpus_time_is_scaled_up_from_small_crops(monkeypatch, device, timed, seconds):
    fits = []
    monkeypatch.setattr(fitting, "seconds_a_step", lambda step: fits.append(step.__self__) or 1)
    learning, _ = small(steps=100, crop=256, batch=8).seconds((320, 320), 3, Context(device=device))
    assert (fits[0].settings.batch, fits[0].side) == timed and learning == pytest.approx(seconds)


def test_refusals():
    with pytest.raises(UsageError, match="untrained"):
        AdaFill(steps=0)
    with pytest.raises(TooCloudyError):
        filled(small(), patch_of(image(ground(), np.s_[0])))
    with pytest.raises(FitError, match="diverged"):
        filled(small(rate=1e30), patch_of(image(ground(), GAP)))
