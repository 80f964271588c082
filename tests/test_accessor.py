"""The xarray accessor, on what real loaders return."""

import subprocess
import sys
from datetime import UTC, datetime

import dask
import numpy as np
import pytest
import rasterio
import rioxarray
import xarray as xr
from distributed import Client, LocalCluster

import msi_fill
from msi_fill.core.grid import Window
from msi_fill.core.series import nearest
from msi_fill.demo import BANDS, landscape
from msi_fill.demo.synthetic import CRS, TRANSFORM
from msi_fill.sources import arrays, spool

QUICK = {"method": "linear", "no_clouds": True, "quiet": True}


def labelled(values, **coords):
    height, width = values.shape[-2:]
    coords |= {"band": list(BANDS), "y": TRANSFORM.f - 10 * (np.arange(height) + 0.5)}
    coords |= {"x": TRANSFORM.c + 10 * (np.arange(width) + 0.5)}
    return xr.DataArray(values, coords, ("time", "band", "y", "x")[-values.ndim :]).rio.write_crs(CRS)


def refusing_to_compute():
    def refuse(*args, **kwargs):
        raise AssertionError("something was computed")

    return dask.config.set(scheduler=refuse)


@pytest.fixture(scope="module")
def expected(place):
    filled = msi_fill.fill(place.scene, place.history, place.mask, **QUICK)
    assert (filled != place.scene).any()
    return filled


@pytest.fixture(scope="module")
def filled(place):
    return labelled(place.scene).msi.fill(labelled(place.history), place.mask, **QUICK)


@pytest.fixture(scope="module")
def series():
    """Four dates, their masks and their truth. The third is wholly masked."""
    made = landscape(64, seed=2, dates=4, cover=[0.2, 0.0, 0.0, 0.3])
    times = np.datetime64("2023-05-01") + np.array([0, 10, 20, 60], "m8[D]")
    gaps = np.zeros((4, 64, 64), bool)
    gaps[0, 10:40, 10:40] = gaps[3, 20:50, 20:50] = gaps[2] = True
    cube = labelled(np.where(gaps[:, None], np.uint16(9000), made.clear), time=times)
    return cube, cube.isel(band=0, drop=True).copy(data=gaps), made.clear


@pytest.mark.parametrize("order", ["msi_fill, xarray", "xarray, msi_fill"])
def test_the_accessor_is_there_in_either_import_order(order):
    code = f"import sys, {order}; xarray.DataArray([1]).msi, xarray.Dataset().msi; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_importing_the_package_loads_no_numerical_library():
    subprocess.run([sys.executable, "-c", "import sys, msi_fill; assert 'numpy' not in sys.modules"], check=True)


@pytest.mark.parametrize("options", [{}, {"no_clouds": True, "window": 48}], ids=["detected", "masked"])
def test_files_arrays_and_the_accessor_give_the_same_pixels(tifs, place, options):
    options = {"method": "linear", "quiet": True, **options}
    masked = "no_clouds" in options
    outcome = msi_fill.fill_file(tifs.scene, [tifs.history], tifs.mask if masked else None, **options)
    with rasterio.open(outcome.output) as output, rasterio.open(outcome.quality) as layers:
        pixels, error = output.read(), layers.read(2)
    assert (pixels != place.scene).any()
    mask = place.mask if masked else None
    np.testing.assert_array_equal(msi_fill.fill(place.scene, place.history, mask, **options), pixels)
    scene, history = (rioxarray.open_rasterio(path, chunks={"x": 40, "band": 5}) for path in (tifs.scene, tifs.history))
    with refusing_to_compute():
        lazy = scene.msi.fill(history, mask, **options)
        assert lazy.chunks and lazy.msi.quality.band_error90.chunks
    computed = lazy.compute()
    np.testing.assert_array_equal(computed, pixels)
    np.testing.assert_array_equal(computed.msi.quality.error90, error)
    assert computed.msi.summary.counts["filled"] == outcome.summary.counts["filled"]


def counting_loads(array):
    loads = []
    counted = array.data.map_blocks(lambda chunk: loads.append(chunk.shape) or chunk, meta=array.data)
    return array.copy(data=counted), loads


def test_the_chunks_of_a_small_lazy_cube_are_loaded_once(series):
    cube, loads = counting_loads(series[0].chunk(time=2, x=32))
    cube.msi.fill(mask=series[1], **QUICK).compute()
    assert len(loads) == 2 * 2


@pytest.mark.parametrize(("room", "least", "most"), [(1 << 30, 9, 9), (4 * 13 * 32 * 32 * 2, 19, 98), (0, 80, 98)])
def test_chunks_are_loaded_once_if_the_disk_has_room_and_read_rightly_if_not(place, monkeypatch, room, least, most):
    monkeypatch.setattr(spool, "MOST_BYTES", room)
    monkeypatch.setattr(arrays, "spool", spool.Spool())
    array, loads = counting_loads(labelled(place.scene).chunk(x=32, y=32))
    [date] = arrays.dates_of(array.data[None])
    whole = Window(0, 0, 96, 96)
    for tile in 2 * whole.tiles(32):
        part = (slice(None), *tile.grown(4).clipped(whole).within())
        np.testing.assert_array_equal(date[part], place.scene[part])
    assert least <= len(loads) <= most


def test_variables_may_be_chunked_in_any_way(place):
    scene = labelled(place.scene).isel(band=[1, 2, 3, 7]).to_dataset("band")
    chunked = scene.chunk(x=75, y=20).assign(B08=scene.B08.chunk(x=7))
    lazy = chunked.msi.fill(place.history, place.mask, window=32, **QUICK)
    xr.testing.assert_equal(lazy.compute(), scene.msi.fill(place.history, place.mask, window=32, **QUICK))


def test_a_cluster_gives_the_same_pixels_from_persisted_or_local_arrays(place, expected):
    scene, history = labelled(place.scene), labelled(place.history)
    local = {"n_workers": 1, "processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**local) as cluster, Client(cluster):
        lazy = scene.chunk(x=48).persist().msi.fill(history.chunk().persist() + 0, place.mask, **QUICK)
        np.testing.assert_array_equal(lazy, expected)
        sent = scene.msi.fill(history, place.mask, scheduler=cluster.scheduler_address, **QUICK)
    assert sent.chunks is None and (sent.values == expected).all()


def test_labels_and_encoding_are_kept_and_the_result_can_be_saved(tmp_path, place, write_tif):
    path = write_tif(tmp_path / "scene.tif", np.where(place.mask, 0, place.scene), nodata=0, tags={"SITE": "here"})
    scene = rioxarray.open_rasterio(path, masked=True)
    filled = scene.msi.fill(place.history, **QUICK)
    assert not filled.isnull().any()
    xr.testing.assert_identical(filled.msi.without_quality(), scene.copy(data=filled.data))
    assert (filled.dtype, filled.encoding) == (scene.dtype, scene.encoding)
    filled.rio.to_raster(tmp_path / "out.tif")
    with rasterio.open(tmp_path / "out.tif") as saved:
        assert (saved.descriptions, saved.transform, saved.dtypes[0]) == (tuple(BANDS), TRANSFORM, "uint16")
    assert filled.rio.reproject("EPSG:4326").rio.crs == "EPSG:4326"


@pytest.mark.parametrize("chunks", [None, {}])
def test_quality_survives_netcdf_and_band_arithmetic(tmp_path, place, filled, chunks):
    if chunks is not None:
        filled = labelled(place.scene.astype("f4")).chunk().msi.fill(place.history, place.mask, **QUICK)
    filled.astype("f4").to_netcdf(tmp_path / "filled.nc")
    saved = xr.load_dataarray(tmp_path / "filled.nc")
    red, nir = saved.sel(band="B04"), saved.sel(band="B08")
    ndvi = (nir - red) / (nir + red)
    np.testing.assert_array_equal(ndvi.msi.quality.source > 0, place.mask)
    assert ndvi.msi.summary.counts["mask"] == place.mask.sum()


def test_each_band_has_its_own_error(filled):
    quality, ratios = filled.msi.quality, filled.msi.summary.self_check.band_error_ratio
    assert quality.band_error90.dims == ("band", "y", "x") and ratios["B08"] != ratios["B10"]
    np.testing.assert_allclose(quality.band_error90.sel(band="B08"), quality.error90 * ratios["B08"], rtol=1e-6)


def test_plot_draws_before_and_after(filled, place):
    titles = [axes.get_title() for axes in filled.msi.plot(before=labelled(place.scene)).axes]
    assert sum("before" in title for title in titles) == sum("filled (" in title for title in titles) == 2


def test_an_unfilled_object_has_no_quality(place):
    with pytest.raises(msi_fill.UsageError, match="carries no quality"):
        _ = labelled(place.scene).msi.quality


def as_stackstac(array):
    """Corner labels, the CRS in attributes, and a time axis."""
    array = array.drop_vars("spatial_ref").assign_coords(x=array.x - 5, y=array.y + 5)
    array.encoding = {}
    return array.expand_dims(time=[np.datetime64("2023-05-01")]).assign_attrs(crs=str(CRS), transform=TRANSFORM)


def as_xee(array):
    """A variable for each band, x before y, south first, and a scale_factor that is the pixel size."""
    dataset = array.drop_vars("spatial_ref").to_dataset("band").rename(x="X", y="Y").transpose("X", "Y").sortby("Y")
    for variable in dataset.values():
        variable.encoding = {"scale_factor": 10}
    return dataset.assign_attrs(crs=str(CRS))


@pytest.mark.parametrize(
    ("dress", "undress"),
    [
        (lambda a: a.transpose("x", "band", "y"), lambda a: a.transpose("band", "y", "x")),
        (lambda a: a.to_dataset("band"), lambda d: d.to_dataarray()),
        (lambda a: a.to_dataset(name="band_data"), lambda d: d.band_data),
        (as_stackstac, lambda a: a[0]),
        (as_xee, lambda d: d.to_dataarray().transpose(..., "Y", "X")[:, ::-1]),
    ],
    ids=["transposed", "dataset", "one variable", "stackstac", "xee"],
)
def test_every_layout_gives_the_same_pixels(place, expected, dress, undress):
    scene, mask = dress(labelled(place.scene)), labelled(place.scene)[0].copy(data=place.mask)
    filled = scene.msi.fill(labelled(place.history), mask, **QUICK)
    np.testing.assert_array_equal(undress(filled), expected)
    xr.testing.assert_identical(filled.msi.without_quality().coords.to_dataset(), scene.coords.to_dataset())
    assert type(filled) is type(scene) and filled.attrs == scene.attrs and filled.sizes == scene.sizes


def test_stale_long_names_are_read_through_the_band_numbers(tifs, place):
    scene = rioxarray.open_rasterio(tifs.scene).sel(band=[8, 4, 3, 2])
    filled = scene.msi.fill(tifs.history, place.mask, **QUICK)
    assert list(filled.msi.quality.band) == ["B08", "B04", "B03", "B02"]


def test_variables_keep_their_own_types_and_other_layers_pass_through(place):
    scene = labelled(place.scene).to_dataset("band")
    scene["B02"] = scene.B02.astype("f4").where(~place.mask)
    scene["cloud_probability"] = scene.B03 / 7
    scene["sun_elevation"] = 40.5
    filled = scene.msi.fill(place.history, place.mask, **QUICK)
    assert dict(filled.dtypes) == dict(scene.dtypes) and not filled.B02.isnull().any()
    np.testing.assert_array_equal(filled.cloud_probability, scene.cloud_probability)
    np.testing.assert_array_equal(filled.B08.values[~place.mask], place.scene[7][~place.mask])
    assert np.abs(filled.B08.values - place.truth[7].astype(float))[place.mask].mean() < 400


def test_a_district_of_some_bands_matches_the_file(tifs, tmp_path):
    west, north = TRANSFORM.c + 200, TRANSFORM.f - 100
    options = {"aoi": (west, north - 600, west + 400, north), "keep_bands": ["nir", "B4"], "resolution": 20, **QUICK}
    outcome = msi_fill.fill_file(tifs.scene, tifs.history, tifs.mask, **options)
    filled = rioxarray.open_rasterio(tifs.scene).msi.fill(tifs.history, tifs.mask, **options)
    filled.rio.to_raster(tmp_path / "district.tif")
    with rasterio.open(outcome.output) as one, rasterio.open(tmp_path / "district.tif") as other:
        assert (other.descriptions, other.shape, other.transform) == (("B08", "B04"), (30, 20), one.transform)
        np.testing.assert_array_equal(one.read(), other.read())


def test_each_date_of_a_cube_is_filled_from_the_others(series):
    cube, gaps, truth = series
    filled = cube.msi.fill(mask=gaps, **QUICK)
    for date in (0, 3):  # their gaps overlap, and the third date is all cloud: none of that may leak in
        assert np.abs(filled[date].values - truth[date].astype(float))[:, gaps[date].values].mean() < 300
    np.testing.assert_array_equal(filled[1], cube[1])
    with refusing_to_compute():
        lazy = cube.chunk(time=1).msi.fill(mask=gaps.chunk()[::-1], **QUICK)
    xr.testing.assert_identical(lazy.compute(), filled)


def test_a_date_that_cannot_be_filled_is_declared_nodata_and_never_zero(series):
    cube, gaps, _ = series
    lost = cube[:3].msi.fill(mask=gaps[:3], **QUICK).sel(time="2023-05-21")
    assert lost.rio.nodata == 65535 and (lost == 65535).all()
    assert (lost.msi.quality.source == 3).all() and lost.msi.summary.refusal


def test_max_days_limits_the_dates_that_help(series):
    cube, gaps, _ = series
    summaries = cube.msi.fill(mask=gaps.values, max_days=15, **QUICK).msi.summary
    assert (summaries[0].histories, summaries[3].histories) == (["2023-05-11"], [])


def test_the_nearest_dates_on_both_sides_come_first():
    assert nearest([-40, 3, np.nan, 5, 8, -20]) == [1, 5, 3, 0, 4, 2]


def test_an_odc_stac_cube_with_an_offset_on_one_date(tmp_path, series, write_tif):
    pystac, odc_stac = pytest.importorskip("pystac"), pytest.importorskip("odc.stac")
    truth, hole = series[2][:2], np.s_[..., 20:40, 20:40]
    items = []
    for date, offset in enumerate((0, 1000)):
        item = pystac.Item(str(date), None, None, datetime(2023, 5, 1 + date, tzinfo=UTC), {})
        item.stac_extensions = ["https://stac-extensions.github.io/projection/v1.1.0/schema.json"]
        for name, band in {"blue": 1, "green": 2, "red": 3, "nir": 7}.items():
            values = truth[date, band] + offset
            values[hole] *= 1 - date
            fields = {"proj:epsg": rasterio.CRS.from_user_input(CRS).to_epsg(), "proj:shape": [64, 64]}
            fields |= {"proj:transform": list(TRANSFORM)[:6], "raster:bands": [{"data_type": "uint16", "nodata": 0}]}
            path = write_tif(tmp_path / f"{date}-{name}.tif", values, nodata=0)
            item.add_asset(name, pystac.Asset(str(path), media_type="image/tiff", roles=["data"], extra_fields=fields))
        items.append(item)
    cube = odc_stac.load(items, chunks={}, stac_cfg={"*": {"assets": {"*": {"data_type": "uint16", "nodata": 0}}}})
    with refusing_to_compute():
        filled = cube.msi.fill(**QUICK)
    filled = filled.compute()
    assert filled.odc.geobox == cube.odc.geobox and filled.red.attrs == cube.red.attrs and filled.red.dtype == "uint16"
    assert np.abs(filled.red.values[1] - 1000.0 - truth[1, 3])[hole].mean() < 200
    notes = filled.msi.summary[1].radiometry
    assert "+1000" in notes["2023-05-02"] and "no offset" in notes["2023-05-01"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.msi.fill(methd="linear"), "try method"),
        (lambda a: a.expand_dims(run=2).msi.fill(), "only one can be its bands"),
        (lambda a: a.isel(x=[0, 1, 2, 30]).msi.fill(), "evenly spaced"),
        (lambda a: a.msi.fill(a, max_days=5), "needs a `time`"),
        (lambda a: a.msi.fill(a.assign_coords(x=a.x + 50_000)), "no overlap"),
        (lambda a: a.msi.fill(a, np.zeros((5, 5))), "must match in shape"),
    ],
)
def test_mistakes_are_named(place, call, message):
    with pytest.raises(msi_fill.MsiFillError, match=message):
        call(labelled(place.scene))
