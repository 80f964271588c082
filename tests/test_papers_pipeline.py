# ruff: noqa: F811
"""The two stages together, and the papers' methods through the command, the job files and the scripts."""

import subprocess
import sys
from dataclasses import dataclass, field

import numpy as np
import pytest
import rasterio
from papers_support import GAP, ROOT, filled, ground, image, patch_of, read, run, script
from safetensors.numpy import load_file
from tiny_diffusion import offline_hub, tiny_models  # noqa: F401

from msi_fill import cli, methods
from msi_fill.demo import BANDS
from msi_fill.errors import InputError
from msi_fill.jobs import override
from msi_fill.methods.base import Estimate, Learned, Method
from msi_fill.methods.papers import TwoStage
from msi_fill.methods.papers.adafill import AdaFill
from msi_fill.methods.papers.diffusion import EdgeGuided, SdInpaint
from msi_fill.methods.papers.dip import Dip

QUICK_ADAFILL = ["--set", "adafill.steps=2", "--set", "adafill.width=4", "--set", "adafill.blocks=1"]
tables = script("benchmarks/paper_tables.py")
pretrain = script("pipelines/pretrain_adafill.py")


@dataclass(frozen=True)
class Painter(Method):
    """Paints band i with `level` + i / 100, and keeps what it was shown."""

    level: float
    shown: list = field(default_factory=list)

    def learn(self, sample, context):
        self.shown.append(sample)
        return Learned(self)

    def fill(self, patch):
        self.shown.append(patch)
        return Estimate(self.level + np.indices(patch.scene.values.shape)[0] / 100)


def as_set(stage, settings):
    return [word for key, value in settings.items() for word in ("--set", f"{stage}.{key}={value}")]


@pytest.fixture
def fill(tifs):
    def command(*words, status=0):
        common = [tifs.scene, "--history", tifs.history, "--mask", tifs.mask, "--no-clouds", "--overwrite"]
        return run(cli.command, *common, *words, status=status)

    return command


@pytest.fixture
def cases(tmp_path, place, write_tif):
    folder = tmp_path / "cases" / "farm"
    folder.mkdir(parents=True)
    for name, values in {"truth": place.truth, "history-1": place.history, "gap": place.mask}.items():
        write_tif(folder / f"{name}.tif", values)
    return folder.parent


def test_the_lift_is_given_stage_ones_rgb_as_known():
    first, lift = Painter(0.1), Painter(0.3)
    scene = image(ground(bands=4), GAP, ("blue", "green", "red", "nir"))
    found = filled(TwoStage(first, lift), patch_of(scene))
    assert np.array_equal(first.shown[1].scene.values, scene.values[[2, 1, 0]])
    assert lift.shown[0].patterns == [(True, True, True, False)]
    assert lift.shown[1].scene.known.all(axis=(1, 2)).tolist() == [True, True, True, False]
    np.testing.assert_allclose(found[:, 10, 12], [0.12, 0.11, 0.1, 0.33], rtol=1e-6)
    assert np.array_equal(found[scene.known], scene.values[scene.known])


def test_the_dip_lift_takes_no_history_unless_told():
    assert not TwoStage(AdaFill(history=False), Dip()).uses_history
    assert TwoStage(AdaFill(history=False), Dip(history=True)).uses_history


def test_a_scene_without_rgb_is_refused():
    with pytest.raises(InputError, match=r"green.*--bands"):
        TwoStage(AdaFill(), Dip()).check(("red", "blue", "nir"), ())


def test_settings_can_be_listed_without_torch():
    code = "import sys, msi_fill.methods as m; m.settings_help(); m.build('adafill', None, {}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "msi_fill.methods.papers.diffusion" in modules and not {"torch", "diffusers"} & set(modules)


@pytest.mark.parametrize(
    ("method", "missing", "extra"),
    [
        ("dip", "torch", "papers"),
        ("adafill", "safetensors", "papers"),
        ("edge-guided", "torch", "diffusion"),
        ("sd-inpaint", "diffusers", "diffusion"),
    ],
)
def test_without_its_extra_a_method_says_in_one_line_what_to_install(fill, monkeypatch, method, missing, extra):
    monkeypatch.setitem(sys.modules, missing, None)
    said = fill("--method", method, status=1)
    assert said == f"error: {method} needs {missing}, which is not installed: pip install 'msi-fill[{extra}]'\n"


def test_the_job_files_hold_the_papers_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def method(name):
        job = tables.job(name)
        return methods.build(job["method"], job.get("lift"), job["set"])

    assert method("edge-guided") == TwoStage(EdgeGuided(), Dip())
    assert method("sd-inpaint") == TwoStage(SdInpaint(), Dip())
    assert method("direct-dip") == method("ideal-rgb") == Dip(4000, 0.02, history=False)
    assert method("direct-dip-history") == Dip(4000, 0.02, history=True)
    paper = {"rate": 1e-4, "crop": 256, "width": 64, "blocks": 8, "history": False, "flips": False, "decay": False}
    assert method("zerofill-paper").first == AdaFill(steps=5000, **paper)
    assert method("adafill-paper").first == AdaFill("adafill.safetensors", steps=1000, **paper)


def test_a_jobs_missing_checkpoint_is_not_taken_from_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "adafill.safetensors").touch()
    options = override(tmp_path / "jobs/job.toml", tables.job("adafill-paper"), {})
    assert options["set"]["adafill.checkpoint"] == str(tmp_path / "jobs/adafill.safetensors")


def test_edge_guided_runs_from_its_job_file(fill, tifs, place, tiny_models):
    settings = tiny_models | {"steps": 2, "enlarge": 1, "save_stages": True, "edge_source": tifs.truth}
    fill("--job", ROOT / "pipelines/edge-guided.toml", "--set", "dip.steps=2", *as_set("edge-guided", settings))
    output = tifs.scene.with_name("scene_filled.tif")
    found = read(output)
    assert np.array_equal(found[:, ~place.mask], place.scene[:, ~place.mask])
    stage_one = read(output.with_suffix(".rgb.tif"))[:, place.mask] * 10000
    np.testing.assert_allclose(found[[3, 2, 1]][:, place.mask], stage_one, atol=1)
    assert read(output.with_suffix(".edges.tif")).shape == (1, *place.mask.shape)
    with rasterio.open(output) as file:
        tags = " ".join(file.tags().values())
    assert all(fact in tags for fact in ("float32", "cpu", "local folder controlnet"))


def test_nan_never_reaches_a_model(fill, tifs, place, write_tif, tiny_models):
    hole = np.pad(np.ones((30, 30), bool), 33)
    write_tif(tifs.scene, np.where(hole, np.nan, place.scene / 1e4).astype("f4"))
    write_tif(tifs.history, np.where(np.arange(96) < 40, np.nan, place.history / 1e4).astype("f4"))
    fill(
        "--method", "edge-guided", "--lift", "linear", *as_set("edge-guided", tiny_models | {"steps": 2, "enlarge": 1})
    )
    assert np.isfinite(read(tifs.scene.with_name("scene_filled.tif"))).all()


def test_without_weights_the_command_writes_nothing(fill, tifs, offline_hub):
    assert "hf download" in fill("--method", "sd-inpaint", status=1)
    assert not list(tifs.scene.parent.glob("*filled*"))


def test_adafill_fills_a_plain_picture(tmp_path, place, write_tif):
    picture = np.clip(place.truth[[3, 2, 1]] / 12, 1, 254).astype(np.uint8)
    plain = {"driver": "PNG", "crs": None, "transform": None}
    scene = write_tif(tmp_path / "photo.png", np.where(place.mask, 255, picture).astype(np.uint8), **plain)
    mask = write_tif(tmp_path / "mask.png", place.mask * np.uint8(255), **plain)
    run(cli.command, scene, "--mask", mask, "--method", "adafill", *QUICK_ADAFILL)
    found = read(tmp_path / "photo_filled.tif")
    assert np.array_equal(found[:, ~place.mask], picture[:, ~place.mask]) and found[:, place.mask].max() < 255


def test_pretraining_makes_a_checkpoint_for_the_pretraining_table(cases, tmp_path):
    checkpoint = tmp_path / "adafill.safetensors"
    said = run(pretrain.main, cases, "--dates", "-o", checkpoint, *QUICK_ADAFILL)
    assert "2 tiles of 2 rasters" in said and "gap.tif" in said
    assert load_file(checkpoint)["first.weight"].shape == (4, 8, 3, 3)
    assert "exists" in run(pretrain.main, cases, "-o", checkpoint, status=1)

    words = ["--table", "pretraining", "--set", f"adafill.checkpoint={checkpoint}", *QUICK_ADAFILL]
    rows = [line.split("|") for line in run(tables.main, cases, *words).splitlines()[-3:]]
    assert [row[1].strip() for row in rows] == ["no-adaptation", "zerofill", "adafill"]
    assert len({float(row[5]) for row in rows}) == 3


def test_pretraining_refuses_a_folder_with_no_rgb(tmp_path, place, write_tif):
    write_tif(tmp_path / "mask.tif", place.mask)
    assert "no raster" in run(pretrain.main, tmp_path, "-o", tmp_path / "a.safetensors", status=1)
    assert not (tmp_path / "a.safetensors").exists()


def test_scores_tell_the_gap_from_the_whole():
    truth, gap = ground((40, 40)) * 1e4, np.zeros((40, 40), bool)
    gap[:20, :20] = True
    assert tables.scores(truth, truth, gap, 4000) == pytest.approx([1, 1, 0, 0])
    whole, inside, *errors = tables.scores(truth + 300 * gap, truth, gap, 4000)
    assert inside < whole < 1 and errors == pytest.approx([150, 300], rel=1e-4)


def test_tables_two_and_three(cases, tmp_path, place):
    rows = [word for name in ("linear", "ideal-rgb-linear", "direct-dip", "adafill") for word in ("--row", name)]
    words = ["--table", "2", "--table", "3", "--set", "dip.steps=1", "--keep", tmp_path / "kept", *rows]
    two, three = run(tables.main, cases, *words, status=1).split("Table III")
    assert "| adafill | not run: it needs --set adafill.checkpoint" in two and "ideal-rgb" not in three
    error = (read(tmp_path / "kept/farm/linear.tif") - place.truth.astype(float))[:, place.mask]
    for text, part in ((two, error), (three, error[1:4])):
        assert text.split("| linear |")[1].splitlines()[0].endswith(f" {np.sqrt(np.mean(part**2)):.4g} |")
    wrong = (read(tmp_path / "kept/farm/ideal-rgb-linear.tif") != place.truth).any(axis=(1, 2))
    assert wrong.tolist() == [name not in ("B02", "B03", "B04") for name in BANDS]


def test_table_one_varies_one_setting_at_a_time(cases, tiny_models):
    assert len(list(tables.parameter_rows())) == 19  # as in the paper
    words = ["--row", "edge-guided mask_content=blank", "--row", "edge-guided edge_scale=0.1"]
    lines = run(tables.main, cases, "--table", "1", *words, *as_set("edge-guided", tiny_models | {"enlarge": 1}))
    blank, weak = (line.split("|")[2:6] for line in lines.splitlines()[-2:])
    assert blank != weak and all(float(cell) > 0 for cell in blank + weak)


def test_the_speed_benchmark_reports_both_networks(monkeypatch):
    speed = script("benchmarks/dip_speed.py")
    monkeypatch.setattr(speed, "SHAPE", (3, 128, 128))
    said = run(speed.main, "--steps", 1, "--device", "cpu")
    assert [line.split(":")[0] for line in said.splitlines()[:2]] == ["layer by layer", "ours"]
