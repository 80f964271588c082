import numpy as np
import pytest

from msi_fill.clouds import footprint
from msi_fill.core.bands import Band
from msi_fill.core.scene import Block
from msi_fill.demo import landscape
from msi_fill.sources import masks

LAND, WATER, SNOW, CLOUD, SHADOW, CIRRUS, DILATED = 21824, 21952, 30048, 22280, 23888, 54596, 21762  # QA_PIXEL


@pytest.mark.parametrize(
    ("role", "nodata", "kept", "filled"),
    [
        (None, None, [0], [1]),
        (None, None, [0], [255]),
        (None, None, [0], [64]),
        (None, None, [0], [-1]),
        (None, None, [0], [0.5, 1]),
        (None, 0, [0], [1]),
        (None, 255, [0, 255], [1]),
        (None, 255, [0], [255]),
        (None, None, [0], [1, 2, 3]),  # thick, thin and shadow
        (None, None, [0], [2, 4]),
        (None, None, [0], [3, 8, 9]),  # SCL with the ground set to 0
        ("scl", None, [0], [1]),
        ("scl", None, [0], [255]),
        ("scl", None, [2, 4, 5, 6, 7, 11], [0, 1, 3, 8, 9, 10]),
        (None, None, [2, 4, 5, 6, 7, 11], [0, 1, 3, 8, 9, 10]),
        (None, None, [4], [9]),
        (None, None, [4], []),
        (None, 0, [0, 4], [3]),
        ("qa60", None, [0], [1024, 2048]),
        (None, None, [0], [1024, 2048]),
        ("qa_pixel", None, [LAND, WATER, SNOW], [1, CLOUD, SHADOW, CIRRUS, DILATED]),
        (None, None, [LAND, WATER, SNOW], [1, CLOUD, SHADOW, CIRRUS, DILATED]),
        (None, None, [0, LAND], [CLOUD]),
        (None, None, [LAND], []),
        (None, None, [5440], [5896]),  # Landsat 7
    ],
)
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_mask_is_read_in_its_own_coding(role, nodata, kept, filled, dtype):
    values = np.array([[kept + filled]], float if 0.5 in filled else dtype)
    block = Block(values, values != nodata)
    kind = masks.kind([Band("mask", role)], np.unique(values[block.valid]))
    assert masks.decode(block, kind).ravel().tolist() == [False] * len(kept) + [True] * len(filled)


def test_a_mask_for_each_band_is_never_taken_for_classes():
    assert masks.kind([Band("a"), Band("b")], np.array([4, 9])) == "binary"


ROWS, COLUMNS = np.indices((200, 200))
NOTHING = ROWS < 0


@pytest.fixture(scope="module")
def clouds():
    return [landscape(200, seed, dates=1).mask for seed in range(4)]


@pytest.mark.parametrize("angle", [0, 13, 45, 100, 193, 290])
def test_ground_beyond_a_straight_edge_is_outside_and_clouds_are_not(angle, clouds):
    beyond = (COLUMNS - 100) * np.cos(np.radians(angle)) + (ROWS - 100) * np.sin(np.radians(angle)) > 40
    for cloud in (NOTHING, clouds[0]):
        found = footprint.outside([beyond | cloud, NOTHING], False)
        assert found[beyond].mean() > 0.99
        assert found[~beyond].mean() < 0.01


def test_clouds_on_the_border_are_gaps(clouds):
    corner = (ROWS < 60) & (COLUMNS < 60)
    for cloud in [*clouds, corner]:
        assert cloud[[0, -1]].any() or cloud[:, [0, -1]].any()
        assert not footprint.outside([cloud, NOTHING], False).any()
        assert not footprint.outside([cloud], False).any()


def test_nodata_that_every_date_shares_is_outside_if_it_reaches_the_border():
    radius = np.hypot(ROWS - 100, COLUMNS - 100)
    around = radius > 80 + 8 * np.sin(ROWS / 5)
    empty = around | (radius < 10)
    assert (footprint.outside([empty, empty, empty], False) == around).all()
    assert not footprint.outside([empty, empty, NOTHING], False).any()


def test_a_products_nodata_is_outside(clouds):
    assert (footprint.outside([clouds[0], NOTHING], True) == clouds[0]).all()
