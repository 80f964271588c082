# ruff: noqa: F811
import logging
import os
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from papers_support import GAP, filled, ground, image, learned, patch_of
from safetensors.torch import load_file
from tiny_diffusion import FULL, networks, offline_hub, tiny_models  # noqa: F401

from msi_fill.errors import FitError, InputError, UsageError
from msi_fill.methods.base import Context
from msi_fill.methods.papers.diffusion import EdgeGuided, SdInpaint

pytest.importorskip("diffusers")

SCENE, PAST = image(ground(), GAP), image(ground(seed=1))
PAIR = patch_of(SCENE, PAST)
CPU = Context(0, "cpu")


@pytest.fixture
def edge_guided(tiny_models):
    return EdgeGuided(steps=2, **tiny_models)


@pytest.fixture
def plain(tiny_models):
    return SdInpaint(steps=2, model=tiny_models["model"])


def differ(a, b):
    return np.abs(a - b).max() > 1e-5


def test_full_size_parameter_counts():
    with torch.device("meta"):
        counts = [sum(weight.numel() for weight in network.parameters()) for network in networks(FULL).values()]
    assert counts == [859_535_364, 361_279_120, 83_653_863, 123_060_480]


@pytest.mark.parametrize("name", ["plain", "edge_guided"])
def test_the_history_under_the_mask_reaches_the_model(name, request):
    method = request.getfixturevalue(name)
    if name == "edge_guided":
        method = replace(method, edge_source="fixed")
    other = image(ground(seed=1))
    other.values[GAP] = 0.02
    one, two = (patch_of(SCENE, past, edge_source=PAST) for past in (PAST, other))
    assert differ(filled(method, one), filled(method, two))
    blank = replace(method, mask_content="blank")
    assert np.array_equal(filled(blank, one), filled(blank, two))


def test_the_edges_alone_change_the_output(edge_guided):
    method = replace(edge_guided, edge_source="given")
    squares = image(np.broadcast_to(np.indices((32, 32)).sum(axis=0) // 8 % 2 * np.float32(0.4), (3, 32, 32)))
    assert differ(*(filled(method, patch_of(SCENE, PAST, edge_source=source)) for source in (PAST, squares)))


def test_a_thin_stripe_reaches_the_model_as_a_gap_and_nothing_else_changes(edge_guided):
    stripe = np.s_[:, 9:12]  # between the rows that the stock pipeline samples
    patch, masks = patch_of(image(ground(), stripe), PAST), []
    unet = edge_guided.painter(CPU).pipeline.unet
    with unet.register_forward_pre_hook(lambda _, inputs: masks.append(inputs[0][0, 4])):
        found = filled(edge_guided, patch)
    assert masks[0].sum(axis=1).tolist() == [0, 0, 8, 0, 0, 0, 0, 0]
    assert np.array_equal(found != patch.scene.values, ~patch.scene.known)


@pytest.mark.parametrize(("shape", "enlarge"), [((21, 37), 2), ((70, 27), 1)])
def test_odd_sizes_work_and_layers_are_saved(edge_guided, shape, enlarge):
    patch = patch_of(image(ground(shape), GAP), image(ground(shape, seed=1), np.s_[:, :4]))
    model = learned(replace(edge_guided, enlarge=enlarge, save_stages=True), patch).model
    estimate = pickle.loads(pickle.dumps(model)).fill(patch)
    assert np.array_equal(estimate.layers["rgb"], estimate.values) and (estimate.values <= 0.4).all()
    assert estimate.layers["edges"].shape == (1, *shape)
    assert not estimate.layers["edges"][0, :4].any() and estimate.layers["edges"][0, 4:].all()


def test_reflectance_goes_to_the_model_and_back_without_loss_even_when_bright(edge_guided, monkeypatch):
    vae = edge_guided.painter(CPU).pipeline.vae
    seen = []
    monkeypatch.setattr(vae, "decode", lambda *_, **__: (seen[-1],))
    past = ground(seed=1) * np.float32(0.9) + np.float32(0.4)
    with vae.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        found = filled(replace(edge_guided, enlarge=1), patch_of(image(ground() + 0.4, GAP), image(past)))
    np.testing.assert_allclose(found[GAP], past[GAP], atol=1e-6)


@pytest.mark.parametrize("change", [{"prompt": "sea"}, {"negative_prompt": "fog"}, {"guidance": 3}, {"steps": 3}])
def test_each_setting_acts(edge_guided, change):
    assert differ(filled(edge_guided, PAIR), filled(replace(edge_guided, **change), PAIR))


def test_models_load_once_with_their_own_noise_schedule(edge_guided):
    painter = edge_guided.painter(CPU)
    assert replace(edge_guided, prompt="sea").painter(Context(1, "cpu")) is painter
    assert type(painter.pipeline.scheduler).__name__ == "UniPCMultistepScheduler"
    assert painter.pipeline.scheduler.config.beta_schedule == "scaled_linear"


def test_a_model_that_gives_nan_is_an_error(edge_guided):
    decoder = edge_guided.painter(CPU).pipeline.vae.decoder
    with decoder.register_forward_hook(lambda *call: call[2] * np.nan), pytest.raises(FitError, match="not numbers"):
        filled(edge_guided, PAIR)


def test_edge_scale_zero_is_plain_inpainting(edge_guided, plain):
    unsteered, steered = filled(replace(edge_guided, edge_scale=0), PAIR), filled(edge_guided, PAIR)
    expected = filled(replace(plain, guidance=7.5), PAIR)
    np.testing.assert_allclose(unsteered, expected, atol=1e-6)
    assert differ(steered, expected)


def test_a_hub_id_loads_from_the_cache_and_is_tagged_with_its_revision(tiny_models, offline_hub):
    revision, sources = "0123456789" * 4, {name: f"some-owner/{name}" for name in tiny_models}
    for name, folder in tiny_models.items():
        cached = offline_hub / f"models--some-owner--{name}"
        shutil.copytree(folder, cached / "snapshots" / revision, copy_function=os.link)
        (cached / "refs").mkdir()
        (cached / "refs" / "main").write_text(revision)
    tags = learned(EdgeGuided(**sources), PAIR).tags
    assert tags == {"device": "cpu", "precision": "float32"} | {k: f"{v}@{revision}" for k, v in sources.items()}


def test_bin_weights_load_without_a_false_error(plain, tmp_path, caplog, monkeypatch):
    folder = shutil.copytree(plain.model, tmp_path / "pickled")
    for path in folder.glob("*/diffusion_pytorch_model.safetensors"):
        torch.save(load_file(path), path.with_suffix(".bin"))
        path.unlink()
    monkeypatch.setattr(logging.getLogger("diffusers"), "propagate", True)
    assert np.array_equal(filled(replace(plain, model=str(folder)), PAIR), filled(plain, PAIR))
    assert not caplog.text


def test_without_the_weights_one_line_says_how_to_get_them(offline_hub):
    with pytest.raises(InputError, match=r"hf download stable-diffusion-v1-5/.*sd-inpaint\.model=FOLDER") as caught:
        learned(SdInpaint(), PAIR)
    assert "\n" not in str(caught.value)


def test_a_damaged_or_missing_folder_is_named(edge_guided, tmp_path):
    method = replace(edge_guided, hed=str(tmp_path))
    with pytest.raises(InputError, match=r"edge-guided\.hed: there is no ControlNetHED\.pth"):
        method.check((), [()])
    (tmp_path / "ControlNetHED.pth").write_text("cut short")
    with pytest.raises(InputError, match="download it again"):
        learned(method, PAIR)


def test_refusals(edge_guided):
    with pytest.raises(InputError, match="--history"):
        edge_guided.check((), ())
    with pytest.raises(UsageError, match="CPU"):
        learned(replace(edge_guided, offload=True), PAIR)
    with pytest.raises(UsageError, match=r"edge-guided\.edge_scale"):
        EdgeGuided(edge_scale=-1)
