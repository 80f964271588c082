"""What `fill_file` promises of the files that it writes, and of those that are already there."""

import json
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from rasterio.enums import ColorInterp

from msi_fill import __version__
from msi_fill.api import fill_file
from msi_fill.core.grid import Grid, Window
from msi_fill.errors import InputError, OutputError, TooCloudyError, UsageError
from msi_fill.output.geotiff import GeoTiff, WholeBlocks
from msi_fill.output.publish import claim

QUICK = {"method": "linear", "no_clouds": True, "quiet": True}


def fill(tifs, **changes):
    return fill_file(**{"scene": tifs.scene, "history": tifs.history, "mask": tifs.mask} | QUICK | changes)


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("cog", [False, True])
def test_clear_pixels_and_metadata_are_unchanged(tifs, place, cog):
    with rasterio.open(tifs.scene, "r+") as scene:
        scene.nodata, scene.scales, scene.units = 0, [1e-4] * 13, ["reflectance"] * 13
        scene.update_tags(AREA_OR_POINT="Point", OWNER="Zoë <&>")
        scene.update_tags(ns="survey", PLOT="7")
        scene.update_tags(2, WAVELENGTH="490", STATISTICS_MEAN="1")
    outcome = fill(tifs, cog=cog)

    assert outcome.output == tifs.scene.with_name("scene_filled.tif")
    with rasterio.open(tifs.scene) as scene, rasterio.open(outcome.output) as out:
        for name in ("crs", "transform", "dtypes", "nodata", "descriptions", "scales", "offsets", "units"):
            assert getattr(out, name) == getattr(scene, name), name
        assert np.array_equal(out.read()[:, ~place.mask], scene.read()[:, ~place.mask])
        assert not np.array_equal(out.read(), scene.read())
        assert scene.tags().items() <= out.tags().items()
        assert out.tags(ns="survey") == {"PLOT": "7"}
        assert out.tags(2) == {"WAVELENGTH": "490"}
        assert out.profile["tiled"] and out.compression.name == "deflate"
        assert (out.tags(ns="IMAGE_STRUCTURE").get("LAYOUT") == "COG") == cog
    with rasterio.open(outcome.quality) as quality:
        assert quality.descriptions[:2] == ("source", "error90") and quality.dtypes[0] == "float32"
        assert np.array_equal(quality.read(1) > 0, place.mask)


def test_tags_tell_how_the_output_was_made(tifs):
    outcome = fill(tifs, seed=7)
    with rasterio.open(outcome.output) as out:
        tags = {name.removeprefix("MSI_FILL_"): value for name, value in out.tags().items()}
    expected = {"VERSION": __version__, "METHOD": "linear", "SEED": "7", "SCENE": "scene.tif", "MASK": "mask.tif"}
    assert expected.items() <= tags.items()
    assert json.loads(tags["HISTORIES"]) == ["history.tif"]
    assert json.loads(tags["SETTINGS"]) == outcome.summary.settings
    assert json.loads(tags["COUNTS"])["filled"] == outcome.summary.counts["filled"] > 0
    assert str(tifs.scene.parent) not in str(tags)


def test_without_nodata_empty_pixels_get_one_and_a_stored_mask(tifs, write_tif, tmp_path):
    hole = np.zeros((96, 96), bool)
    hole[45:, 45:] = True
    outcome = fill(tifs, history=None, mask=write_tif(tmp_path / "hole.tif", hole), window=64)
    with rasterio.open(outcome.output) as out, rasterio.open(outcome.quality) as quality:
        empty = quality.read(1) == 3
        assert empty.any() and not empty[:64, :64].any()  # the mask is first needed after the first window
        assert out.nodata == 65535 and np.array_equal(out.read_masks(1) == 0, empty)
        assert np.array_equal((out.read() == 65535).all(axis=0), empty)


def test_a_cog_has_overviews_and_keeps_its_mask(tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (4, 600, 520), np.uint8)
    grid = Grid(600, 520, rasterio.Affine(10, 0, 0, 0, -10, 0), None)
    with GeoTiff(tmp_path / "out.part", grid, 4, values.dtype, None, threads=2) as file:
        for window in grid.window.tiles(200):
            file.write(window, values[:, *window.within()])
            file.write_mask(window, values[0][window.within()] > 9, always=False)
        file.dataset.update_tags(1, PLAIN="1")
        file.finish({"A": "b"}, overviews="average")
    assert os.listdir(tmp_path) == ["out.part"]
    with rasterio.open(tmp_path / "out.part") as cog:
        assert cog.tags(1) == {"PLAIN": "1"} and not any(cog.tag_namespaces(1))
        assert cog.overviews(1) == [2] and "alpha" not in [colour.name for colour in cog.colorinterp]
        assert np.array_equal(cog.read(), values) and np.array_equal(cog.read_masks(1) > 0, values[0] > 9)


@pytest.mark.parametrize("side", [100, 256, 300, 1024])
def test_windows_of_any_size_reach_gdal_as_whole_blocks_once(side):
    extent = Window(0, 0, 700, 530)
    values, blocks = np.arange(700 * 530).reshape(extent.shape), WholeBlocks(extent)
    total = np.zeros_like(values)
    for window in extent.tiles(side):
        for block, whole in blocks.add(window, values[window.within()]):
            assert all(edge % 256 == 0 or edge == end for edge, end in zip(block, extent, strict=True))
            total[block.within()] += whole
    assert np.array_equal(total, values)


def test_a_file_that_may_pass_4_gb_is_a_bigtiff(tmp_path):
    for side, magic in ((256, b"II*"), (10980, b"II+")):
        grid = Grid(side, side, rasterio.Affine(10, 0, 0, 0, -10, 0), None)
        with GeoTiff(tmp_path / "out.part", grid, 13, np.dtype("float32"), None, threads=1):
            pass
        with open(tmp_path / "out.part", "rb") as written:
            assert written.read(3) == magic


def test_a_rerun_is_skipped_and_any_other_run_refused(tifs, tmp_path, write_tif, place):
    first = fill(tifs)
    moved = shutil.copy(tifs.history, tmp_path / "renamed.tif")
    other = write_tif(tmp_path / "other.tif", place.truth)
    before = contents(tmp_path)
    for same in ({}, {"workers": 1}, {"history": [moved]}):
        assert fill(tifs, **same).status == "skipped"
    for change, why in (
        ({"seed": 1}, r"other settings \(seed\)"),
        ({"cog": True}, r"other settings \(cog\)"),
        ({"history": other}, "other histories"),
        ({"history": [tifs.history, other]}, "other histories"),
        ({"history": None}, "other histories"),
        ({"mask": None}, "another mask"),
        ({"scene": other, "output": first.output}, "another scene"),
        ({"report": True}, "report.html does not"),
    ):
        with pytest.raises(OutputError, match=f"{why}; pass --overwrite"):
            fill(tifs, **change)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["out.tif", "out.quality.tif", "out.report.html"])
def test_someone_elses_file_is_kept(tifs, tmp_path, name):
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(OutputError, match=f"{name} exists"):
        fill(tifs, output=tmp_path / "out.tif", report=True)
    assert contents(tmp_path) == before


def test_a_quality_file_on_its_own_gives_way_only_to_the_same_recipe(tifs):
    fill(tifs).output.unlink()
    with pytest.raises(OutputError, match=r"quality\.tif exists"):
        fill(tifs, seed=1)
    assert fill(tifs).status == "filled"


def test_overwriting_takes_away_what_described_the_old_output(tifs, tmp_path):
    output = tmp_path / "out" / "out.tif"
    fill(tifs, output=output, report=True)
    for name in ("out.tif.ovr", "out.tif.aux.xml", "out.notes.txt"):
        (output.parent / name).write_text("old")
    assert fill(tifs, output=output, overwrite=True).status == "filled"
    assert sorted(os.listdir(output.parent)) == ["out.notes.txt", "out.quality.tif", "out.tif"]


@pytest.mark.parametrize("role", ["scene", "history", "mask"])
@pytest.mark.parametrize("name", ["out.tif", "out.quality.tif"])
@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_an_input_is_never_overwritten(tifs, tmp_path, role, name, link):
    link(tmp_path / name, getattr(tifs, role))
    before = contents(tmp_path)
    with pytest.raises(OutputError, match="is an input"):
        fill(tifs, output=tmp_path / "out.tif", overwrite=True)
    assert contents(tmp_path) == before


def test_the_source_of_a_vrt_is_an_input(tifs, tmp_path):
    rasterio.shutil.copy(tifs.scene, tmp_path / "scene.vrt", driver="VRT")
    with pytest.raises(OutputError, match="is an input"):
        fill(tifs, scene=tmp_path / "scene.vrt", output=tifs.scene, overwrite=True)


def test_a_refusal_writes_nothing(tifs, tmp_path, write_tif):
    everything = write_tif(tmp_path / "all.tif", np.ones((96, 96), bool))
    before = contents(tmp_path)
    with pytest.raises(TooCloudyError):
        fill(tifs, mask=everything, output=tmp_path / "new" / "deeper" / "out.tif")
    with pytest.raises(InputError, match="its own history"):
        fill(tifs, history=tifs.scene)
    with pytest.raises(UsageError, match="GeoTIFF"):
        fill(tifs, output=tmp_path / "out.png")
    with pytest.raises(OutputError, match="Not a directory"):
        fill(tifs, output=tifs.mask / "out.tif")
    assert contents(tmp_path) == before


def test_two_runs_on_one_output_do_not_collide(tifs, tmp_path):
    output = tmp_path / "out.tif"
    with claim(output) as stage:
        stage.path(output).write_text("the first run's")
        with pytest.raises(OutputError, match="another run is writing"):
            fill(tifs, output=output, overwrite=True)
        stage.publish([output], [])
    assert output.read_text() == "the first run's"


def test_a_refused_scene_gets_its_report_which_gives_way_to_the_next_attempt(tifs, tmp_path, write_tif):
    everything, output = write_tif(tmp_path / "all.tif", np.ones((96, 96), bool)), tmp_path / "out" / "out.tif"
    for _ in range(2):
        with pytest.raises(TooCloudyError):
            fill(tifs, mask=everything, output=output, report=True)
    [page] = output.parent.iterdir()
    assert "What was taken for cloud" in page.read_text() and "</i>Mask</li>" in page.read_text()
    assert fill(tifs, output=output).status == "filled" and not page.exists()


def test_colours_are_marked_unless_the_source_marked_some(tifs):
    with rasterio.open(fill(tifs).output) as out:
        assert [colour.name for colour in out.colorinterp[:5]] == ["undefined", "blue", "green", "red", "undefined"]
    with rasterio.open(tifs.scene, "r+") as scene:
        scene.colorinterp = own = (ColorInterp.gray,) + (ColorInterp.undefined,) * 11 + (ColorInterp.red,)
    with rasterio.open(fill(tifs, overwrite=True).output) as out:
        assert out.colorinterp == own


def test_the_picture_is_an_8_bit_cog_whose_stretch_does_not_depend_on_the_scene(tifs, place, write_tif):
    pictures = []
    for name, gain in (("plain", 1), ("bright", np.where(np.arange(96) < 48, 1, 3).astype(np.uint16))):
        scene = write_tif(tifs.scene.with_stem(name), place.scene * gain)
        with rasterio.open(fill(tifs, scene=scene, picture=True, max_error=1).layers["picture"]) as picture:
            assert [colour.name for colour in picture.colorinterp] == ["red", "green", "blue"]
            assert picture.dtypes[0] == "uint8" and picture.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
            assert np.array_equal(picture.dataset_mask() == 0, place.mask)
            pictures.append(picture.read())
    assert np.array_equal(pictures[0][..., :48], pictures[1][..., :48])
    assert np.corrcoef(pictures[0][0, ~place.mask], place.scene[3, ~place.mask])[0, 1] > 0.95
    with pytest.raises(InputError, match="--picture needs red"):
        fill(tifs, picture=True, keep_bands=["B08"])


def test_white_is_not_declared_nodata_where_real_pixels_hold_it(tifs, place, write_tif):
    write_tif(tifs.scene, (place.scene[[3, 2, 1]] // 4).clip(1, 255).astype(np.uint8))
    with rasterio.open(fill(tifs, history=None, max_error=1e-3).output) as out:
        assert out.nodata is None and np.array_equal(out.dataset_mask() == 0, place.mask)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_disk_that_is_full_only_for_a_moment_never_passes_a_bad_file(tmp_path, threads):
    rng, path, failures = np.random.default_rng(0), tmp_path / "out.part", 0
    grid, limits = Grid(600, 600, rasterio.Affine(10, 0, 0, 0, -10, 0), None), resource.getrlimit(resource.RLIMIT_FSIZE)
    for turn in range(27):
        values = rng.integers(0, 3000 if turn % 2 else 2, (1, 600, 600), np.uint16)
        try:
            with rasterio.Env(GDAL_CACHEMAX=200_000), GeoTiff(path, grid, 1, values.dtype, None, threads) as file:
                for number, window in enumerate(grid.window.tiles(256)):
                    room = path.stat().st_size + turn % 3 * 1000 if 0 <= number - turn // 3 < 2 else limits[0]
                    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
                    file.write(window, values[:, *window.within()])
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
                file.finish({"A": "b"}, None)
        except OSError:
            failures += 1
        else:
            with rasterio.open(path) as written:
                assert np.array_equal(written.read(), values)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            path.unlink()
    assert failures > 5
