"""The command: what it prints, its exit status, and job files."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import rasterio
from click.testing import CliRunner

from msi_fill import api, cli
from msi_fill.options import Options

QUICK = ["--method", "linear", "--no-clouds"]
USUAL = ["scene.tif", "--history", "history.tif", "--mask", "mask.tif", *QUICK]


@pytest.fixture
def run(tifs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(cli.command, words, catch_exceptions=False)


@pytest.fixture
def passed(run, monkeypatch):
    """The keywords that a command line turns into."""

    def passed(*words):
        seen = {}
        monkeypatch.setattr(api, "fill_files", lambda **options: seen.update(options) or (_ for _ in ()))
        assert (result := run(*words)).exit_code == 0, result.stderr
        return seen

    return passed


def test_help_loads_no_heavy_library():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "msi_fill", "--help"], capture_output=True, text=True, check=True
    )
    assert "--history" in imports.stdout
    loaded = {line.rpartition("|")[2].strip() for line in imports.stderr.splitlines()}
    assert "click" in loaded and not loaded & {"numpy", "rasterio", "dask", "xarray", "torch"}


def test_every_shared_option_is_on_the_command_line():
    assert {field.name for field in fields(Options)} <= {parameter.name for parameter in cli.command.params}


def test_json_goes_to_standard_output_and_the_summary_to_standard_error(run, place):
    result = run(*USUAL, "--json")
    line = json.loads(result.stdout, parse_constant=pytest.fail)
    assert result.exit_code == 0 and (line["status"], line["output"]) == ("filled", "scene_filled.tif")
    assert line["counts"]["mask"] == place.mask.sum() and line["histories"] == ["history.tif"]
    assert "history used: history.tif" in result.stderr and "scene_filled.quality.tif" in result.stderr
    again = run(*USUAL, "--quiet")
    assert (again.exit_code, again.output) == (0, "")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["missing.tif"], 1, "missing.tif doesn't exist"),
        (["notes.txt"], 1, "not a raster"),
        (["cut.tif", "--mask", "mask.tif", *QUICK], 1, "cut.tif"),
        (["scene.tif", "--history", "notes.txt"], 1, "not a raster"),
        (["scene.tif", "--mask", "all.tif", *QUICK], 3, "scene.tif"),
        (["scene.tif", "--method", "magic"], 2, "no method"),
        (["scene.tif", "--set", "steps"], 2, "STAGE.KEY=VALUE"),
        (["scene.tif", "--set", "linear.nothing=1", *QUICK], 2, "no setting"),
        (["scene.tif", "--offset", "much"], 2, "--offset"),
        (["scene.tif", "history.tif", "-o", "out.tif"], 2, "--history"),
        (["--history", "history.tif"], 2, "give a scene"),
        (["--demo", "scene.tif"], 2, "--demo"),
        (["--job", "missing.toml"], 2, "missing.toml"),
    ],
)
def test_a_failure_is_one_line_and_a_status(run, write_tif, words, status, message):
    Path("notes.txt").write_text("no raster")
    Path("cut.tif").write_bytes(Path("scene.tif").read_bytes()[:100_000])
    write_tif("all.tif", np.ones((96, 96), bool))
    before = sorted(os.listdir())
    result = run(*words)
    [line] = result.stderr.splitlines()
    assert result.exit_code == status and message in line
    assert sorted(os.listdir()) == before


def test_a_batch_ends_with_a_tally_and_its_worst_status(run, write_tif, place):
    overcast = np.zeros_like(place.scene)
    overcast[:, ::40, ::40] = 500
    write_tif("overcast.tif", overcast, nodata=0)
    assert run("overcast.tif", *USUAL).exit_code == 3
    result = run("missing.tif", "overcast.tif", *USUAL, "--json")
    assert result.exit_code == 1 and "3 scenes: 0 filled, 1 skipped, 1 too cloudy, 1 failed" in result.stderr
    assert [json.loads(line)["status"] for line in result.stdout.splitlines()] == ["failed", "too_cloudy", "skipped"]


def test_settings_are_listed(run):
    assert "dip.steps = 4000" in run("--list-settings").stdout


def test_a_job_saved_on_windows_has_paths_relative_to_itself(run):
    os.makedirs("jobs [1]/in")
    for name in ("scene.tif", "history.tif", "mask.tif"):
        shutil.move(name, "jobs [1]/in")
    lines = ["scenes = 'in\\sc*.tif'", "history = ['in\\history.tif']", 'mask = "in/mask.tif"', "output = 'out\\'"]
    lines += ["method = 'linear'", "no-clouds = true", "keep_bands = ['B04', 'B08']", "seed = 3"]
    Path("jobs [1]/job.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert run("--job", "jobs [1]/job.toml", "--seed", "0").exit_code == 0
    with rasterio.open("jobs [1]/out/scene_filled.tif") as out:
        assert out.descriptions == ("B04", "B08") and out.tags()["MSI_FILL_SEED"] == "0"


def test_the_command_line_overrides_a_jobs_settings(passed):
    os.makedirs("jobs/weights")
    Path("jobs/job.toml").write_text(
        "method = 'edge-guided'\nlift = 'dip'\nscenes = ['a.tif']\naoi = 'area.geojson'\n[set.dip]\nsteps = 500\n"
        "[set.edge_guided]\nmodel = 'weights'\ncontrolnet = 'owner/name'\nedge-source = 'edges.tif'\nsteps = 5\n"
    )
    job = "--job", "jobs/job.toml"
    options = passed(*job, "--set", "edge-guided.steps=9")
    assert (options["scenes"], options["aoi"]) == (["jobs/a.tif"], "jobs/area.geojson")
    assert options["set"] == {
        "dip.steps": 500,
        "edge-guided.model": "jobs/weights",
        "edge-guided.controlnet": "owner/name",
        "edge-guided.edge_source": "jobs/edges.tif",
        "edge-guided.steps": "9",
    }
    assert "dip.steps" not in passed(*job, "--lift", "linear")["set"]
    options = passed(*job, "b.tif", "--method", "dip")
    assert (options["scenes"], options["set"]) == (("b.tif",), {"dip.steps": 500}) and "lift" not in options


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("metod = 'linear'", "did you mean method"),
        ("seed = 1.5", "seed"),
        ("overwrite = 'perhaps'", "overwrite"),
        ("mask = ['a.tif', 'b.tif']", "one value"),
        ("history = 3", "path in quotes"),
        ('history = "C:\\data\\past.tif"', "single quotes"),
        ('history = "data\\two.tif"', "single quotes"),
        ("no-clouds = true\nno_clouds = false", "twice"),
        ("set = 'dip.steps=5'", "[set.dip]"),
    ],
)
def test_a_wrong_job_file_is_named_with_the_cause(run, text, message):
    Path("job.toml").write_text(text)
    result = run("--job", "job.toml", "scene.tif")
    assert result.exit_code == 2 and "job.toml" in result.stderr and message in result.stderr


def test_the_example_batch_runs(run):
    for folder, name in (("scenes", "truth.tif"), ("archive", "history.tif")):
        os.mkdir(folder)
        shutil.move(name, folder)
    shutil.copy(Path(__file__).parents[1] / "pipelines/batch.toml", ".")
    assert run("--job", "batch.toml", "--mask", "mask.tif", *QUICK).exit_code == 0
    assert len(os.listdir("filled")) == 3
