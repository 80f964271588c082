"""A series written as NetCDF or Zarr, with its pictures and its page."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import xarray as xr

import msi_fill
from msi_fill.demo import landscape
from msi_fill.demo.synthetic import CRS, TRANSFORM
from msi_fill.errors import OutputError, TooCloudyError, UsageError
from msi_fill.output import cube as cubes

DAYS = ["2023-05-01", "2023-05-11", "2023-05-16", "2023-05-31", "2023-06-10"]
NAMES = ["B02", "B03", "B04", "B08"]
SUFFIXES = [".nc", ".zarr"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, write_tif):
    """Five dates with a declared scale and no nodata. The second is partly cloudy, the third and last overcast."""
    folder = tmp_path_factory.mktemp("series")
    truth = landscape(48, seed=3, dates=5, cover=0, days_apart=5).clear[:, [1, 2, 3, 7], :, :40] + 1000
    gaps = np.zeros((5, 48, 40), bool)
    gaps[1, 10:30, 10:30] = gaps[2] = gaps[4] = True
    for name in ("scenes", "masks"):
        (folder / name).mkdir()
    for day, scene, gap in zip(DAYS, truth, gaps, strict=True):
        with rasterio.open(write_tif(folder / f"scenes/{day}.tif", np.where(gap, 9000, scene), NAMES), "r+") as file:
            file.scales, file.offsets = [1e-4] * 4, [-0.1] * 4
        write_tif(folder / f"masks/{day}.tif", gap)
    return {"scenes": folder / "scenes", "mask": folder / "masks", "method": "linear", "quiet": True}


def run(inputs, output, **changes):
    return list(msi_fill.fill_files(**inputs | changes, output=output))


def fill(inputs, output, **changes):
    options = inputs | changes
    return msi_fill.fill_file(options.pop("scenes"), output=output, **options)


@pytest.fixture(scope="module")
def files(inputs, tmp_path_factory):
    return run(inputs, tmp_path_factory.mktemp("files"), picture=True, report=True, window=32)


@pytest.fixture(scope="module", params=SUFFIXES)
def cube(request, inputs, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cubes, "CHUNK", 20)  # so that windows straddle chunks
        path = tmp_path_factory.mktemp("cube") / f"cube{request.param}"
        return fill(inputs, path, picture=True, report=True, window=32)


def read(path):
    with rasterio.open(path) as file:
        return file.read()


def test_a_cube_has_the_pixels_quality_and_pictures_of_the_files(cube, files):
    with xr.open_dataset(cube.output, mask_and_scale=False) as stored:
        assert list(msi_fill.open_filled(cube.output)) == NAMES
        assert stored.B04.dims == ("time", "y", "x") and stored.B04.dtype == np.uint16
        assert list(stored.time.dt.strftime("%Y-%m-%d")) == DAYS
        for date, outcome in enumerate(files[:4]):
            np.testing.assert_array_equal(stored[NAMES].isel(time=date).to_array(), read(outcome.output))
            layers = stored.msi.quality.isel(time=date)[["source", "error90", "reason", "days", "conflict"]]
            np.testing.assert_array_equal(layers.to_array(), read(outcome.quality))
            picture = cube.layers[f"picture_{DAYS[date].replace('-', '')}"]
            np.testing.assert_array_equal(read(picture), read(outcome.layers["picture"]))
        assert [each.counts for each in stored.msi.summary] == [each.counts for each in cube.summaries]


def test_xarray_decodes_it_and_a_refused_date_is_missing(cube, files):
    with xr.open_dataset(cube.output) as decoded:
        assert decoded.rio.crs == CRS and decoded.rio.transform() == TRANSFORM
        assert decoded.B04[4].isnull().all() and decoded.B04[:4].notnull().all()
        np.testing.assert_allclose(decoded.B04[1], read(files[1].output)[2] * 1e-4 - 0.1, atol=1e-6)
        np.testing.assert_allclose(decoded.fill_error90[1], read(files[1].quality)[1] * 1e-4, rtol=1e-6)
        assert (decoded.fill_source[2] == 5).all()


def test_gdal_places_it(cube, files):
    name = f'NETCDF:"{cube.output}":B04' if cube.output.suffix == ".nc" else f'ZARR:"{cube.output}":/B04:0'
    with rasterio.open(name) as band:
        assert (band.crs, band.transform, band.nodata, band.scales[0]) == (CRS, TRANSFORM, 65535, 1e-4)
        np.testing.assert_array_equal(band.read(1), read(files[0].output)[2])


def test_an_index_is_the_same_however_it_is_reopened(cube, files):
    expected = msi_fill.open_filled(files[1].output).msi.index("ndvi").compute()
    assert (expected.error90[10:30, 10:30] > 0).all()
    with xr.open_dataset(cube.output, mask_and_scale=False) as stored:
        for reopened in (stored, msi_fill.open_filled(cube.output)):
            found = reopened.msi.index("ndvi")
            assert found.ndvi[4].isnull().all()
            for name in ("ndvi", "error90"):
                np.testing.assert_allclose(found[name][1], expected[name], atol=1e-5)


def test_the_summary_is_a_table_with_a_row_for_each_date(cube):
    heading, *rows = cube.lines()[:6]
    assert heading.split()[:3] == ["date", "filled", "interpolated"] and [row[:10] for row in rows] == DAYS
    assert rows[2].split()[1:3] == ["100%", "100%"] and "refused" in rows[4]
    assert len(json.loads(cube.to_json())["dates"]) == 5


def test_a_rerun_is_skipped_another_refused_and_overwriting_leaves_nothing_old(cube, inputs, tmp_path):
    output = Path(shutil.copytree(cube.output.parent, tmp_path / "copy")) / cube.output.name
    assert fill(inputs, output, picture=True, report=True, window=32).status == "skipped"
    with pytest.raises(OutputError, match=r"other settings .*; pass --overwrite"):
        fill(inputs, output, at=DAYS[0])
    fill(inputs, output, at=DAYS[0], keep_bands=["B04"], overwrite=True)
    assert os.listdir(output.parent) == [output.name]
    assert dict(msi_fill.open_filled(output).to_array().sizes) == {"variable": 1, "time": 1, "y": 48, "x": 40}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failure_halfway_leaves_nothing(inputs, tmp_path, monkeypatch, suffix):
    add = cubes.Cube.add

    def failing(self, date, filled):
        if date == 1:
            raise OSError(28, "No space left on device")
        add(self, date, filled)

    monkeypatch.setattr(cubes.Cube, "add", failing)
    with pytest.raises(OutputError, match="No space left"):
        fill(inputs, tmp_path / f"cube{suffix}", at=[DAYS[0], DAYS[3]])
    assert os.listdir(tmp_path) == []


def test_only_a_zarr_store_that_holds_no_input_is_replaced(inputs, tmp_path):
    folder = tmp_path / "mine.zarr"
    shutil.copytree(inputs["scenes"], folder / "scenes")
    with pytest.raises(OutputError, match="is a folder"):
        fill(inputs, folder, overwrite=True)
    (folder / ".zgroup").write_text('{"zarr_format": 2}')
    with pytest.raises(OutputError, match="is an input"):
        fill(inputs, folder, scenes=folder / "scenes", overwrite=True)
    with pytest.raises(UsageError, match="--cog"):
        fill(inputs, tmp_path / "cube.nc", cog=True)
    assert len(os.listdir(folder / "scenes")) == 5


def test_a_cube_of_refused_dates_is_refused(inputs, tmp_path):
    with pytest.raises(TooCloudyError, match="no date can be filled"):
        fill(inputs, tmp_path / "cube.nc", at=DAYS[4], report=True)
    assert os.listdir(tmp_path) == ["cube.report.html"]
    assert fill(inputs, tmp_path / "cube.nc", at=DAYS[0], report=True).status == "filled"


def test_a_cube_comes_back_as_a_cube_beside_it(cube, inputs, tmp_path):
    source = tmp_path / f"in{cube.output.suffix}"
    plain = msi_fill.open_filled(cube.output).msi.without_quality().isel(time=slice(4)).drop_encoding().load()
    plain.attrs = {}
    plain.to_netcdf(source) if source.suffix == ".nc" else plain.to_zarr(source, zarr_format=2)
    outcome = fill(inputs, None, scenes=source)
    assert outcome.output == source.with_stem("in_filled") and len(outcome.summaries) == 4
    np.testing.assert_allclose(msi_fill.open_filled(outcome.output).B08[0], plain.B08[0], atol=1e-6)


def test_a_folder_gets_one_page_which_a_rerun_can_make_from_its_files(inputs, files):
    [page] = files[0].output.parent.glob("*.html")
    assert page == files[0].report and page.name == "series.report.html"
    assert page.read_text().count("<button") == 5
    page.unlink()
    assert [outcome.status for outcome in run(inputs, page.parent, report=True, window=32)][:4] == ["skipped"] * 4
    assert page.read_text().count("<button") == 5


def test_any_band_name_makes_a_variable():
    names = ["B04", "b04", "x", "", "a/../b", ".zattrs", "near infrared"]
    expected = ["B04", "b04_2", "x_3", "band_4", "a_.._b", "_zattrs", "near infrared"]
    assert cubes.variable_names(names) == expected
