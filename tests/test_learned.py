"""The parts of `linear` and `internal`, each against a slow and obvious reference."""

import numpy as np
import pytest
from scipy import ndimage
from skimage.metrics import structural_similarity

from msi_fill.core.grid import Window
from msi_fill.core.patch import WHITE, Sample, count_depths
from msi_fill.engine.prepare import PackedMap
from msi_fill.methods.regression import model, network
from msi_fill.methods.regression.guides import Gaussian
from msi_fill.methods.regression.spread import SCREENING, Drift, Links, spread
from msi_fill.quality.holdout import ssim_map


def exact_spread(values, known, links):
    from scipy import sparse
    from scipy.sparse.linalg import spsolve

    index = np.arange(known.size).reshape(known.shape)
    pairs = np.r_[index[:, :-1].ravel(), index[:-1].ravel()], np.r_[index[:, 1:].ravel(), index[1:].ravel()]
    weights = sparse.csr_array(
        (np.r_[links.right[:, :-1].ravel(), links.down[:-1].ravel()], pairs), (known.size,) * 2, dtype=float
    )
    weights, gap = weights + weights.T, ~known.ravel()
    system = sparse.diags_array(weights.sum(axis=1) + SCREENING) - weights
    return spsolve(system[gap][:, gap].tocsc(), weights[gap][:, ~gap] @ values.ravel()[~gap])


@pytest.mark.parametrize(
    ("shape", "tolerance"), [((31, 40), 1e-4), ((1, 70), 1e-4), ((70, 1), 1e-4), ((161, 150), 0.1), ((520, 513), 0.1)]
)
def test_spreading_solves_its_equation(shape, tolerance):
    rng = np.random.default_rng(0)
    values, shapes, ease = (
        ndimage.gaussian_filter(rng.normal(size=shape), sigma) for sigma in (6, 9 + shape[0] // 20, 2)
    )
    known = shapes > np.median(shapes)
    ease = (0.4 * np.exp(0.7 * ease / ease.std())).astype(np.float32)
    links = Links(np.pad(ease[:, 1:], [(0, 0), (0, 1)]), np.pad(ease[1:], [(0, 1), (0, 0)]))
    found = spread(values[known, None].astype(np.float32), np.flatnonzero(known), known, links, np.flatnonzero(~known))[
        :, 0
    ]
    exact = exact_spread(values, known, links)
    assert np.sqrt(np.mean((found - exact) ** 2)) < tolerance * exact.std()


def test_a_gaussian_fitted_with_holes_completes_a_channel_from_the_others():
    rng = np.random.default_rng(0)
    free = rng.normal(size=(3000, 2))
    values = np.column_stack([free, free @ [2, -1] + 5]).astype(np.float32)
    known = rng.random(values.shape) > 0.2
    gaussian = Gaussian.fit(np.where(known, values, 99).astype(np.float32), known)
    only_last = np.tile([True, True, False], (len(values), 1))
    assert np.abs(gaussian.complete(values * only_last, only_last) - values).mean() < 0.03
    assert gaussian.variance_left(only_last[:1]) < 0.05 < gaussian.variance_left(np.array([[True, False, False]]))


def test_the_networks_gradient_is_that_of_its_loss():
    rng = np.random.default_rng(0)
    outputs, targets, usable = rng.normal(size=(3, 16, 5)), rng.normal(size=(3, 16, 4)), rng.random((3, 16)) > 0.3

    def loss(outputs):
        error, weight = outputs[..., :-1] - targets, usable[..., None]
        error = error - 0.8 * (error * weight).sum(1, keepdims=True) / weight.sum(1, keepdims=True)
        return 4 * network.HUBER**2 * np.sqrt(1 + (error**2).mean(-1) / network.HUBER**2)[usable].sum()

    direction = rng.normal(size=outputs.shape) * [1, 1, 1, 1, 0]
    slope = (loss(outputs + 1e-5 * direction) - loss(outputs - 1e-5 * direction)) / 2e-5
    assert (network._loss_gradient(outputs, targets, usable, 0.8) * direction).sum() == pytest.approx(slope, rel=1e-4)


def test_enlarged_bands_keep_their_blocks():
    rng = np.random.default_rng(0)
    band = rng.random((16, 16), np.float32).repeat(2, 0).repeat(2, 1)[1:, 1:]
    known = np.ones(band.shape, bool)
    known[10:20, 10:20] = False
    assert model.is_blocky(band, known)
    assert not model.is_blocky(rng.random(band.shape), known)
    snapped = model.snapped(np.where(known, band, rng.random(band.shape, np.float32)), known)
    np.testing.assert_allclose(snapped[10, 10:20], band[10, 10:20], atol=1e-3)  # these share a block with row 9
    assert np.ptp(snapped[11:13, 11:13]) == 0


def test_drift_reaches_into_a_wide_hole_and_is_the_same_in_every_window():
    ramp = np.tile(np.linspace(-1, 1, 128, dtype=np.float32), (1, 128, 1))
    known = np.ones((128, 128), bool)
    known[40:90, 75:110] = False
    drift = Drift.fit(ramp, known, Window(100, 100, 4196, 4196), 32)
    middle = Window(2100, 3000, 2200, 3100)
    assert drift.at(middle).mean() == pytest.approx(ramp[0, 0, 92] - ramp[:, known].mean(), abs=0.15)
    np.testing.assert_allclose(drift.at(middle.grown(37))[:, 37:-37, 37:-37], drift.at(middle), atol=1e-6)


def test_ssim_is_scikit_images():
    first, second = np.random.default_rng(0).random((2, 40, 40), np.float32) * WHITE
    second = (first + second) / 2
    _, reference = structural_similarity(first, second, data_range=WHITE, full=True)
    np.testing.assert_allclose(ssim_map(first[None], second[None])[3:-3, 3:-3], reference[3:-3, 3:-3], atol=1e-4)


def test_hidden_pixels_are_weighed_to_the_depth_of_the_real_gaps():
    real, hidden = np.repeat([1.0, 10], [100, 300]), np.repeat([1.0, 10], [500, 100])
    weights = Sample([], None, 4, depths=count_depths(real)).depth_weights(hidden)
    assert np.average(hidden, weights=weights) == pytest.approx(real.mean())


def test_a_packed_map_reads_any_window():
    codes, whole = np.random.default_rng(0).integers(0, 4, (50, 70), np.uint8), Window(0, 0, 50, 70)
    packed = PackedMap.join(PackedMap.of(tile, codes[None, *tile.within()]) for tile in whole.tiles(32))
    np.testing.assert_array_equal(packed.read(whole.grown(3)), np.pad(codes, 3))
