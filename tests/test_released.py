"""What release 0.1.0 wrote still opens. tests/released/make.py made the files with that release."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import rioxarray
import xarray as xr
from papers_support import read, run

import msi_fill
from msi_fill import cli

SCENE = ("scene.tif", "--history", "history.tif")


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "released/0.1.0", tmp_path / "moved"))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def status(*words):
    return json.loads(run(cli.command, *words, "--json", "--quiet"))["status"]


@pytest.mark.parametrize("words", [SCENE, ("--job", "job.toml")], ids=["command", "job"])
def test_a_finished_run_is_skipped(words):
    before = contents()
    assert status(*words) == "skipped"
    assert contents() == before


def test_an_output_is_kept_from_other_settings_and_replaced_on_request():
    before = contents()
    assert "other settings (seed)" in run(cli.command, *SCENE, "--seed", 1, status=1)
    assert contents() == before
    assert status(*SCENE, "--method", "linear", "--overwrite") == "filled"
    assert len(read("scene_filled.quality.tif")) == 5


def test_a_job_file_fills_as_it_did():
    assert status("--job", "job.toml", "-o", "again/") == "filled"
    old, new, gap = read("job/scene_filled.tif"), read("again/scene_filled.tif"), read("mask.tif")[0] > 0
    assert np.array_equal(new[:, ~gap], old[:, ~gap])
    np.testing.assert_allclose(new[:, gap].mean(axis=1), old[:, gap].mean(axis=1), rtol=0.03)


def test_a_checkpoint_paints_what_it_did():
    settings = ["--set", "adafill.checkpoint=adafill.safetensors", "--set", "adafill.steps=0", "--lift", "linear"]
    run(cli.command, *SCENE, "--mask", "mask.tif", "--no-clouds", "--method", "adafill", *settings, "-o", "new.tif")
    np.testing.assert_allclose(read("new.tif")[:3, read("mask.tif")[0] > 0], np.load("adafill-rgb.npy"), atol=1)


def test_an_output_opens_with_its_quality_file():
    source, error90, reason = read("scene_filled.quality.tif")
    for filled in (msi_fill.open_filled("scene_filled.tif"), rioxarray.open_rasterio("scene_filled.tif")):
        quality = filled.msi.quality
        assert np.array_equal(quality.source, source) and np.array_equal(quality.reason, reason)
        assert np.array_equal(quality.error90, error90)
        assert filled.msi.summary.counts["filled"] == np.count_nonzero(source)


@pytest.mark.parametrize("name", ["array.nc", "cube.nc"])
def test_a_saved_xarray_result_opens(name):
    saved = xr.load_dataset(name, decode_coords="all")
    if name == "cube.nc":
        assert [summary.counts["filled"] > 0 for summary in saved.msi.summary] == [False, True]
    filled = saved.isel(time=1) if name == "cube.nc" else saved.reflectance
    source, error90, _ = read("scene_filled.quality.tif")
    quality = filled.msi.quality
    assert np.array_equal(quality.source, source) and np.allclose(quality.error90, error90)
    assert (quality.band_error90.sel(band="B08").values[source > 0] > 0).all()
    assert filled.msi.summary.self_check.rmse == pytest.approx(25.57, abs=0.01)
    assert filled.msi.plot().axes
    assert "fill_source" not in filled.msi.without_quality().coords
    with pytest.raises(msi_fill.UsageError, match="fill it again"):  # that release stored no correlation of errors
        filled.msi.index("ndvi")
