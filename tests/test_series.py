"""A dated series through files, cubes and lazy cubes: who helps whom, masks for each date, and regular steps."""

import inspect
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
from test_accessor import labelled, refusing_to_compute

import msi_fill
from msi_fill.accessor import MsiAccessor
from msi_fill.clouds import screen
from msi_fill.demo import landscape
from msi_fill.demo.synthetic import TRANSFORM
from msi_fill.engine import pipeline
from msi_fill.options import Options

QUICK = {"method": "linear", "quiet": True}
DAYS = pd.to_datetime(["2023-05-01", "2023-05-11", "2023-05-16", "2023-05-31", "2023-06-10"])


@pytest.fixture(scope="module")
def series():
    """A cube, its masks and its truth. The third and the last date are overcast."""
    truth = landscape(48, seed=3, dates=5, cover=0, days_apart=5).clear
    gaps = np.zeros((5, 48, 48), bool)
    gaps[1, 10:30, 10:30] = gaps[2] = gaps[4] = True
    cube = labelled(np.where(gaps[:, None], np.uint16(9000), truth), time=DAYS)
    return cube, cube.isel(band=0, drop=True).copy(data=gaps), truth


@pytest.fixture
def folder(tmp_path, monkeypatch, series, write_tif):
    monkeypatch.chdir(tmp_path)
    for name in ("scenes", "masks"):
        (tmp_path / name).mkdir()
    for day, scene, gaps in zip(DAYS, series[0].values, series[1].values, strict=True):
        write_tif(f"scenes/S2_{day:%Y%m%d}.tif", scene)
        write_tif(f"masks/cloud_{day:%Y-%m-%d}.tif", gaps)
    return tmp_path


def read(path):
    with rasterio.open(path) as file:
        return file.read()


def run(scenes="scenes", **options):
    return list(msi_fill.fill_files(scenes, **{"mask": "masks/*.tif", "output": "out/"} | QUICK | options))


def test_a_folder_fills_itself_as_a_cube_does_and_is_then_skipped(folder, series):
    cube, gaps, _ = series
    outcomes, filled = run(), cube.msi.fill(mask=gaps, **QUICK)
    assert [outcome.status for outcome in outcomes] == ["filled"] * 4 + ["too_cloudy"]
    for outcome, date in zip(outcomes[:4], filled.values, strict=False):
        np.testing.assert_array_equal(read(outcome.output), date)
    days = read(outcomes[1].quality)[3]
    np.testing.assert_array_equal(days, np.where(gaps[1], -10, 0))
    assert [outcome.status for outcome in run()] == ["skipped"] * 4 + ["too_cloudy"]


def test_each_date_is_prepared_and_screened_once_and_a_mask_for_each_spares_the_screen(folder, series, monkeypatch):
    calls = []
    for module, name in ((screen, "view"), (pipeline, "prepare")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real, name=name, **k: calls.append(name) or real(*a, **k))
    for fill in (lambda: run(mask=None), lambda: series[0].msi.fill(**QUICK)):
        calls.clear()
        fill()
        assert sorted(calls) == ["prepare"] * 5 + ["view"] * 5
    calls.clear()
    run(output="masked/")
    assert "view" not in calls


def test_a_corrupt_date_fails_alone(folder):
    path = folder / "scenes/S2_20230516.tif"
    path.write_bytes(path.read_bytes()[:3000])
    assert [outcome.status for outcome in run()][:4] == ["filled", "filled", "failed", "filled"]


def test_steps_run_over_the_dates_that_show_ground_and_keep_what_was_observed(folder, series):
    cube, gaps, truth = series
    filled = cube.assign_coords(product=("time", list("abcde"))).msi.fill(mask=gaps, every="10D", **QUICK)
    assert list(filled.time.values) == list(pd.date_range("2023-05-01", "2023-05-31", freq="10D").values)
    assert "product" not in filled.coords
    np.testing.assert_array_equal(filled[[0, 3]], truth[[0, 3]])
    assert (filled.msi.quality.source[2] == 5).all()
    assert np.abs(filled[2].values - truth[1:4].mean(axis=0)).mean() < 100
    outcomes = run(every="10D")
    assert outcomes[2].output.name == "2023-05-21_filled.tif"
    np.testing.assert_array_equal([read(outcome.output) for outcome in outcomes], filled)
    lazy = cube.chunk(time=1).msi.fill(mask=gaps, every="10D", **QUICK)
    xr.testing.assert_identical(lazy.compute(), filled)


def test_chosen_dates_are_lazy_and_never_extrapolated(series):
    cube, gaps, _ = series
    with refusing_to_compute():
        lazy = cube.to_dataset("band").chunk().msi.fill(mask=gaps, at=["2023-07-01", "20230505"], **QUICK)
    inside, beyond = lazy.compute().msi.quality.source
    assert (inside == 5).all() and (beyond == 3).all() and str(beyond.time.values).startswith("2023-07-01")


def test_tiles_of_one_overpass_are_merged_in_the_series_encoding(folder, series, write_tif):
    truth = series[2][3]
    (folder / "scenes/S2_20230531.tif").unlink()
    write_tif("scenes/west_20230531.tif", truth[..., :30], nodata=0)
    write_tif("scenes/east_20230531.tif", truth[..., 20:] + 1000, transform=TRANSFORM @ TRANSFORM.translation(20, 0))
    (folder / "masks/cloud_2023-05-31.tif").unlink()
    [outcome] = run(at="2023-05-31", no_clouds=True)
    np.testing.assert_array_equal(read(outcome.output), truth)
    assert not read(outcome.quality)[0].any() and any("same overpass" in note for note in outcome.summary.notes)


def test_a_place_on_the_edge_of_two_tiles_gets_both(tmp_path, series, write_tif):
    truth = series[2][[0, 3]]
    for day, values in zip(("20230501", "20230531"), truth, strict=True):
        write_tif(tmp_path / f"a_{day}.tif", values[..., 20:], transform=TRANSFORM @ TRANSFORM.translation(20, 0))
        write_tif(tmp_path / f"b_{day}.tif", values[..., :30])
    outcomes = run(tmp_path, mask=None, output=tmp_path / "out", every="30D", no_clouds=True)
    np.testing.assert_array_equal([read(outcome.output) for outcome in outcomes], truth)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.assign_coords(time=[*DAYS[:4], pd.NaT]).msi.fill(), "NaT"),
        (lambda a: a.msi.fill(every="fortnightly"), "pandas frequency"),
        (lambda a: a.msi.fill(every="6h"), "one step a day"),
        (lambda a: a.msi.fill(at="05/06/2023"), "dates such as"),
        (lambda a: a.msi.fill(at=[pd.NaT]), "no date"),
        (lambda a: a.drop_vars("time").msi.fill(every="5D"), "has no date"),
        (lambda a: a[0].msi.fill(every="5D"), "time"),
        (lambda a: msi_fill.fill_file("scene.tif", histories=[]), "try history"),
        (lambda a: msi_fill.fill_files("scene.tif", evry="5D"), "try every"),
    ],
)
def test_mistakes_are_named(series, call, message):
    with pytest.raises(msi_fill.MsiFillError, match=message):
        call(series[0])


@pytest.mark.parametrize("function", [msi_fill.fill, msi_fill.fill_file, msi_fill.fill_files, MsiAccessor.fill])
def test_public_functions_spell_out_and_document_every_option(function):
    parameters = inspect.signature(function).parameters
    assert all(f"    {name}: " in function.__doc__ for name in parameters if name != "self")
    defaults = {field.name: field.default for field in fields(Options)}
    assert defaults.keys() - parameters.keys() <= {"catalog", "collection", "dates"}
    assert all(parameters[name].default == default for name, default in defaults.items() if name in parameters)
