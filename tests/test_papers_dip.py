import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import fake_cuda
import numpy as np
import pytest
import torch
from papers_support import GAP, filled, ground, image, learned, patch_of, rmse

from msi_fill.core.bands import RGB
from msi_fill.errors import FitError, UsageError
from msi_fill.methods.base import Context
from msi_fill.methods.papers import TwoStage, fitting
from msi_fill.methods.papers.adafill import AdaFill
from msi_fill.methods.papers.dip import Dip
from msi_fill.methods.papers.dip_network import DipFit, DipNetwork, FastDip, SummedTaps, Winograd, by_tap, coordinates


def new_network(bands):
    return fitting.initialised(lambda: DipNetwork(bands), np.random.default_rng(0))


def test_the_network_has_the_authors_parameter_count():
    assert sum(weight.numel() for weight in new_network(13).parameters()) == 2_442_237


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 5e-2)])
def test_the_fast_network_gives_the_same_outputs_and_gradients(dtype, tolerance):
    shape, generator = (128, 192), torch.Generator().manual_seed(0)
    plain = new_network(5).to(dtype)
    for norm in plain.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.weight.data.uniform_(0.5, 1.5, generator=generator)
            norm.bias.data.uniform_(-0.5, 0.5, generator=generator)
    twin = copy.deepcopy(plain)
    fast = FastDip(twin, shape)
    assert {type(stage.wide) for stage in fast.up} == {SummedTaps, Winograd}
    target = torch.rand((5, *shape), generator=generator, dtype=dtype)

    expected, table = plain(coordinates(shape).to(dtype))[0], fast()
    np.testing.assert_allclose(fast.as_image(table.detach().numpy()), expected.detach(), atol=tolerance / 20)

    (expected - target).square().mean().backward()
    (table - torch.tensor(fast.as_table(target.numpy()))).square().mean().backward()
    for name, weight in plain.named_parameters():
        if name.endswith("convolution.bias"):  # left out of the fast network, as BatchNorm removes it
            assert weight.grad.abs().max() < tolerance / 100
            continue
        wanted, found = weight.grad, twin.get_parameter(name).grad
        if name.endswith("wide.convolution.weight"):
            wanted, found = by_tap(wanted), fast.up[int(name.split(".")[1])].wide.weight.grad
        assert (found - wanted).norm() <= tolerance * (wanted.norm() + 1e-6), name


def test_a_step_descends_the_mse_of_the_known_entries_alone():
    scene = image(ground((40, 50)), GAP)
    fit = DipFit(scene.values, scene.known, 0.02, np.random.default_rng(0), "cpu")
    plain = new_network(3)
    errors = plain(coordinates((128, 128)))[0, :, :40, :50] - torch.tensor(scene.values)
    loss = errors[torch.tensor(scene.known)].square().mean()
    loss.backward()
    assert list(fit.losses(1)) == pytest.approx([loss.item()], rel=1e-3)
    np.testing.assert_allclose(fit.network.head.bias.grad, plain.head.bias.grad, atol=1e-4)


def new_fit(seed=0):
    scene = image(ground((40, 50)), GAP)
    return DipFit(scene.values, scene.known, 0.02, np.random.default_rng(seed), "cpu")


def test_the_steps_are_those_of_a_plain_loop_and_the_least_loss_is_kept():
    """Recorded losses won't do: the fit magnifies rounding, which differs with the processor and its threads."""
    plain, steps = new_fit(), []
    optimiser = torch.optim.Adam(plain.network.parameters(), 0.02, fused=True)
    for _ in range(6):
        output = plain.network()
        gradient = (output.detach() - plain.target) * plain.weight
        steps.append((float(gradient.view(-1) @ gradient.view(-1)) * plain.count / 4, output.detach().numpy()))
        optimiser.zero_grad()
        output.backward(gradient)
        optimiser.step()
    assert list(new_fit().losses(6)) == [loss for loss, _ in steps]
    assert steps[0][0] == pytest.approx(0.264534, rel=1e-3)  # as in release 0.1.0
    best = plain.network.as_image(min(steps, key=lambda step: step[0])[1])
    np.testing.assert_array_equal(new_fit().run(6, Context()), best[:, :40, :50])


def test_graphs_on_several_streams_give_the_plain_steps_results(monkeypatch):
    def result(seed):
        return new_fit(seed).run(8, Context())

    expected = [result(seed) for seed in (0, 1)]
    losses = list(new_fit().losses(6))
    graphs = fake_cuda.install(monkeypatch)
    with ThreadPoolExecutor(2) as threads:
        assert np.array_equal(list(threads.map(result, (0, 1))), expected)
    assert [(graph.replays, graph.calls) for graph in graphs] == [(8 - fitting.WARM_UP, None)] * 2
    assert list(new_fit().losses(6)) == losses
    assert list(new_fit().losses(2)) == losses[:2]


def test_a_step_that_cannot_be_captured_runs_uncaptured(monkeypatch, capsys):
    expected = new_fit().run(6, Context())
    graphs = fake_cuda.install(monkeypatch, refuse=True)
    assert np.array_equal(new_fit().run(6, Context(quiet=False)), expected)
    assert graphs[0].replays == 0 and "CUDA graph (CUDA error: capture invalidated)\n" in capsys.readouterr().err


def test_a_graph_is_timed_by_its_replays_and_freed(monkeypatch):
    graphs = fake_cuda.install(monkeypatch)
    monkeypatch.setattr(fitting, "seconds_a_step", lambda burst: [burst() for _ in range(3)] and 0.5)
    assert Dip(steps=10).seconds((40, 40), 3, Context()) == (0, 2.5)
    assert graphs[0].replays and graphs[0].calls is None


@pytest.mark.parametrize(("device", "windows"), [("cpu", 1), ("cuda", 4)])
def test_a_gpu_takes_several_windows_at_once(monkeypatch, device, windows):
    monkeypatch.setattr(fitting, "pick_device", torch.device)
    for method in (Dip(), TwoStage(AdaFill(), Dip())):
        assert method.windows_at_once(Context(device=device)) == windows


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_on_a_real_gpu_four_fits_are_captured_and_converge(capsys):
    scene = image(ground((128, 128)), GAP)

    def error(seed):
        fit = DipFit(scene.values, scene.known, 0.02, np.random.default_rng(seed), "cuda")
        return rmse(fit.run(500, Context(quiet=False))[scene.known], scene.values[scene.known])

    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(error, range(4))) < 0.02
    assert "warning" not in capsys.readouterr().err


def test_it_carries_a_pattern_into_a_gap_even_above_white():
    truth, gap = np.full((3, 128, 120), 0.1, np.float32), np.s_[:, 50:70, 20:100]
    truth[:, :, 60:] = 0.6
    found = filled(Dip(steps=50), patch_of(image(truth, gap)))
    assert rmse(found[gap], truth[gap]) < 0.08


def test_standardised_bands_are_fitted_alike_whatever_their_level_and_gain():
    gain = np.float32([1, 2, 4])[:, None, None]
    plain, changed = (patch_of(image(values, GAP)) for values in (ground(), ground() * gain + 0.25))
    for standardise in (True, False):
        method = Dip(steps=1, standardise=standardise)
        assert np.allclose(filled(method, changed), filled(method, plain) * gain + 0.25, atol=1e-4) == standardise


def test_the_history_is_used_unless_turned_off():
    one, other = (patch_of(image(ground(), GAP), image(ground(seed=seed))) for seed in (1, 2))
    assert not np.array_equal(filled(Dip(steps=3), one), filled(Dip(steps=3), other))
    assert np.array_equal(filled(Dip(steps=3, history=False), one), filled(Dip(steps=3, history=False), other))


def test_the_seed_alone_decides_the_result():
    patch, state = patch_of(image(ground(), GAP)), torch.get_rng_state()
    model = pickle.loads(pickle.dumps(learned(Dip(steps=2), patch).model))
    assert np.array_equal(model.fill(patch).values, filled(Dip(steps=2), patch))
    assert not np.array_equal(model.fill(patch).values, filled(Dip(steps=2), patch, seed=1))
    assert torch.equal(state, torch.get_rng_state())


def test_a_band_that_a_window_never_sees_is_learned_from_clear_ground_elsewhere():
    roles, truth = (*RGB, "nir"), ground((64, 64), 4)
    truth[3] = 0.7
    model = learned(Dip(steps=50), patch_of(image(truth, GAP, roles))).model
    assert abs(model.fill(patch_of(image(truth, np.s_[3], roles))).values[3].mean() - 0.7) < 0.07


@pytest.mark.parametrize("rate", [1e3, 1e30])
def test_a_diverged_fit_is_an_error(rate):
    with pytest.raises(FitError, match=r"diverged.*dip\.rate"):
        filled(Dip(steps=40, rate=rate), patch_of(image(ground(), GAP)))


@pytest.mark.parametrize("settings", [{"steps": 0}, {"rate": -1.0}, {"rate": float("nan")}])
def test_senseless_settings_are_refused(settings):
    with pytest.raises(UsageError, match=f"dip.{next(iter(settings))}"):
        Dip(**settings)


def test_the_estimate_counts_the_steps(monkeypatch):
    monkeypatch.setattr(fitting, "seconds_a_step", lambda step: step() and 0.5)
    assert Dip(steps=10).seconds((40, 40), 4, Context()) == (0, 5)


def test_an_unknown_device_is_named():
    with pytest.raises(UsageError, match="abacus"):
        fitting.pick_device("abacus")
