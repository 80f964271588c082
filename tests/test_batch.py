"""Many scenes, a pool of histories, and the names of their outputs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import rasterio

from msi_fill.api import fill_files
from msi_fill.core.naming import input_names, output_paths, redact
from msi_fill.demo import landscape
from msi_fill.demo.synthetic import TRANSFORM
from msi_fill.engine import pool
from msi_fill.errors import InputError, UsageError
from msi_fill.options import Options

QUICK = {"method": "linear", "no_clouds": True, "quiet": True}


@pytest.fixture(scope="module")
def place():
    return landscape(48)


@pytest.fixture
def places(tmp_path, monkeypatch, place, write_tif):
    """`east` and `west`, each with a striped scene.tif, and their histories in `pool`."""
    monkeypatch.chdir(tmp_path)
    os.mkdir("pool")
    striped = place.truth.copy()
    striped[:, 40:44] = 0
    for name, columns in (("east", 1000), ("west", 0)):
        os.mkdir(name)
        transform = TRANSFORM @ rasterio.Affine.translation(columns, 0)
        write_tif(f"{name}/scene.tif", striped, transform=transform, nodata=0)
        write_tif(f"pool/{name}.tif", place.history, transform=transform)


def run(scenes="*st/*.tif", history="pool/*.tif", **options):
    return list(fill_files(scenes, history, **QUICK | options))


def statuses(outcomes):
    return [outcome.status for outcome in outcomes]


@pytest.mark.parametrize("workers", [1, 2])
def test_each_scene_gets_its_own_history_and_name_and_a_bad_one_stops_nothing(places, workers):
    Path("east/bad.tif").write_text("no raster")
    bad, east, west = run(output="filled", workers=workers)
    assert bad.status == "failed" and "bad.tif is not a raster" in bad.error
    assert (east.summary.histories, west.summary.histories) == (["east.tif"], ["west.tif"])
    names = [f"{side}_scene_filled{kind}.tif" for side in ("east", "west") for kind in (".quality", "")]
    assert sorted(os.listdir("filled")) == names


def test_a_rerun_passes_over_outputs_and_redoes_nothing(places, place, write_tif):
    assert statuses(run(report=True)) == ["filled", "filled"]
    write_tif("pool/north.tif", place.history, transform=TRANSFORM @ rasterio.Affine.translation(0, -1000))
    assert statuses(run("*st/*")) == ["skipped", "skipped"]
    assert statuses(run(sorted(Path().glob("*st/*")))) == ["skipped", "skipped"]  # as a shell expands it
    write_tif("pool/west.tif", place.truth)
    assert statuses(run()) == ["skipped", "failed"]


def test_a_script_that_leaves_a_batch_unfinished_still_exits(places):
    code = f"import msi_fill; kept = msi_fill.fill_files('*st/*.tif', 'pool/*.tif', **{QUICK}); next(kept)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_the_output_folder_is_no_scene(places):
    for status in ("filled", "skipped"):
        assert statuses(run("west/*", output="west/filled")) == [status]


def test_scenes_may_be_their_own_pool(places):
    shutil.copy("pool/west.tif", "west/past.tif")
    for _ in range(2):  # the second time, outputs lie among them
        east, past, west = run(history="*st/*.tif", overwrite=True)
        assert east.summary.histories == [] and "scene itself" in east.summary.warnings[0]
        assert west.summary.histories == ["past.tif"] and not west.summary.dropped
        assert past.status == "filled"


def test_a_scene_that_no_history_overlaps_fails(places):
    east, west = run(history="pool/west.tif")
    assert "no history overlaps" in east.error and west.status == "filled"


def test_an_unreadable_history_is_a_warning_but_a_missing_one_an_error(places):
    Path("pool/bad.tif").write_text("no raster")
    [outcome] = run("west/scene.tif")
    assert "bad.tif is not a raster" in outcome.summary.warnings[0]
    with pytest.raises(InputError, match=r"typo\.tif"):
        run(history=["pool/*.tif", "typo.tif"])


def test_a_pool_past_the_limit_is_cut_to_the_nearest_dates(places, place, write_tif, monkeypatch):
    monkeypatch.setattr(pool, "MOST_HISTORIES", 2)
    for day in (1, 9, 12, 28):
        write_tif(f"pool/202405{day:02}.tif", place.history, tags={"DATE": f"2024-05-{day:02}"})
    scene = str(write_tif("dated.tif", place.scene, tags={"DATE": "2024-05-10"}))
    [member] = pool.open_inputs(scene, "pool/*.tif", None, Options(), as_one=False).members
    names = [member.place.series.acquisitions[date].scene.name for date in member.target.histories]
    assert names == ["20240509.tif", "20240512.tif"]


def test_no_output_replaces_another_scene(places):
    shutil.copy("west/scene.tif", "west/scene_filled.tif")
    first, second = run("west/*.tif", overwrite=True)
    assert "is an input" in first.error and second.status == "filled"


def test_output_names():
    def names(*scenes):
        return [path.name for path in output_paths(scenes, "out/")]

    assert names("a/x/s.tif", "b/x/S.tif", "t.v2.jp2") == ["a_x_s_filled.tif", "b_x_S_filled.tif", "t.v2_filled.tif"]
    assert names("S2A.SAFE.zip", "https://u:p@example.com/a/s.tif?sig=1") == ["S2A_filled.tif", "s_filled.tif"]
    assert len(set(names("s.tif", "s.jp2", "a/s.tif", "b/s.tif", "a_s.tif"))) == 5
    assert input_names(["a/s.tif", "b/s.tif", "b/t.tif"]) == ["a/s.tif", "b/s.tif", "t.tif"]
    with pytest.raises(UsageError, match="give a folder"):
        output_paths(["a.tif", "b.tif"], "out.tif")


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("https://me:p@ss@example.com/a.tif?sig=x&se=y", "https://example.com/a.tif"),
        (
            "can't open /vsicurl/https://example.com/a.tif?token: 403",
            "can't open /vsicurl/https://example.com/a.tif: 403",
        ),
        ("/vsicurl?header.key=x&url=https%3A%2F%2Fexample.com%2Fa.tif%3Fsig%3Dx", "https://example.com/a.tif"),
        ("https:/me:pass@example.com/a.tif", "https:/example.com/a.tif"),
        ("is it cloudy? ask me@example.com", "is it cloudy? ask me@example.com"),
    ],
)
def test_secrets_are_dropped_from_urls(text, clean):
    assert redact(text) == clean
