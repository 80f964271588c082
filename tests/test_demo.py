import numpy as np
import pytest
from matplotlib.image import imread

from msi_fill import fill_file, open_filled
from msi_fill.demo import BANDS, landscape, showcase


@pytest.mark.parametrize("size", [1, (7, 40), 100])
def test_a_landscape_of_any_size_is_seeded(size):
    first, again, other = (landscape(size, seed) for seed in (3, 3, 4))
    assert first.scene.shape == (len(BANDS), *np.broadcast_to(size, 2))
    assert (first.observed == again.observed).all()
    assert (first.observed != other.observed).any()


def test_each_date_is_the_truth_outside_its_share_of_cloud():
    covers = [0, 0.2, 0.7]
    made = landscape(100, dates=3, cover=covers)
    hidden = np.isin(made.scl, (3, 9))
    assert hidden.mean(axis=(1, 2)) == pytest.approx(covers, abs=0.01)
    assert not ((made.observed != made.clear).any(axis=1) & ~hidden).any()
    assert (np.diff(made.days) > np.timedelta64(0)).all()


def test_a_corner_shows_the_same_ground():
    assert np.array_equal(landscape(60, corner=20).clear, landscape(60).clear[..., :20, :20])


def test_the_demo_says_it_is_synthetic_and_can_be_rerun(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(showcase, "SIZE", 96)
    monkeypatch.setattr(showcase, "SERIES_SIZE", 64)
    monkeypatch.setattr(showcase, "COVER", (0, 0.3, 1, 0))
    for _ in range(2):
        outcome = showcase.run(tmp_path / "demo", method="linear")
        assert outcome.summary.counts["cloud"] > 0
    assert "synthetic" in capsys.readouterr().err
    assert imread(tmp_path / "demo/before-after.png").std() > 0.1
    assert len(list((tmp_path / "demo/series").glob("2024-*.tif"))) == 4
    with open_filled(tmp_path / "demo/cube.nc") as cube:
        means = cube.msi.field_means(tmp_path / "demo/fields.geojson")
    assert means.sizes == {"time": 7, "field": 4} and np.isfinite(means.ndvi + means.error90).all()


def test_its_items_are_the_same_dates_as_its_files(tmp_path):
    made, bands = landscape(48, dates=3, cover=0), ["B02", "B03", "B04", "B08"]
    outcome = fill_file(made.save_items(tmp_path / "items.json"), output=tmp_path / "cube.nc", no_clouds=True)
    with open_filled(outcome.output) as cube:
        assert np.array_equal(cube.time, made.days)
        assert np.allclose(cube[bands].to_dataarray().transpose("time", ...), made.observed[:, [1, 2, 3, 7]] / 10_000)
