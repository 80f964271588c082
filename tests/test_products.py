"""Each maker's products as they are delivered, folders of many scenes, and cubes."""

import os
import pickle
import shutil

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import rioxarray  # noqa: F401
import xarray as xr
from affine import Affine

import msi_fill
from msi_fill import InputError, fill_file, sources
from msi_fill.demo import BANDS
from msi_fill.demo.synthetic import CRS, TRANSFORM
from msi_fill.options import Options
from msi_fill.sources import open_dates, open_masks, open_scene, series_members
from msi_fill.sources.radiometry import decide

QUICK = {"method": "linear", "quiet": True}
SIX = [1, 2, 3, 7, 11, 12]
ROLES = ["blue", "green", "red", "nir", "swir16", "swir22"]
MSI, OLI, TM = (
    f"B{numbers}".replace(" ", " B").split() for numbers in ("02 03 04 08 11 12", "2 3 4 5 6 7", "1 2 3 4 5 7")
)
THEIA = "SENTINEL2B_20200601-105107-455_L2A_T31UDQ_D_V1-9"
ESUN = np.array([1983, 1796, 1536, 1031, 220, 83.44])
MOST = np.array([193, 365, 264, 221, 30.2, 16.5])
LEAST = np.array([-1.52, -2.84, -1.17, -1.51, -0.37, -0.15])


@pytest.fixture
def ground(place):
    return place.truth[SIX] / 1e4


@pytest.fixture
def save(tmp_path, write_tif):
    def save(pattern, names, layers, **profile):
        for name, layer in zip(names, layers, strict=True):
            (path := tmp_path / "product" / pattern.format(name)).parent.mkdir(parents=True, exist_ok=True)
            write_tif(path, layer, **profile)
        return tmp_path / "product"

    return save


def reflectance(scene):
    probe = scene.read(scene.grid.window)
    radiometry = decide(scene, [probe])
    image = radiometry.decode(scene.read(scene.grid.window, scene.spectral))
    assert radiometry.calibrated
    return np.where(image.known, image.values, np.nan)[[image.roles.index(role) for role in ROLES]]


def layer_gaps(path, tmp_path):
    """What `--clouds layer` fills."""
    outcome = fill_file(path, output=tmp_path / "out.tif", clouds="layer", overwrite=True, **QUICK)
    with rasterio.open(outcome.quality) as file:
        return file.read(3) == 2


@pytest.mark.parametrize(
    ("pattern", "names", "scale", "offset", "dtype"),
    [
        ("LC08_L1TP_023031_20200601_20200824_02_T1_{}.TIF", OLI, 2e-5, -0.1, "u2"),
        ("LC80230312020153LGN00_{}.TIF", OLI, 2e-5, -0.1, "u2"),
        ("LC09_L2SP_023031_20200601_20200824_02_T1_SR_{}.TIF", OLI, 2.75e-5, -0.2, "u2"),
        ("LT04_L2SP_023031_20200601_20200824_02_T1_SR_{}.TIF", TM, 2.75e-5, -0.2, "u2"),
        ("LC08_L1TP_023031_20200601_20200608_01_T1_sr_band{}.tif", "234567", 1e-4, 0, "i2"),
        ("LC08_L1TP_023031_20200601_20200824_02_T1_{}.TIF", OLI, 1, 0, "f4"),
        ("LC08_L1TP_023031_20200601_20200824_02_T1_{}.TIF", OLI, 1e-4, 0, "u2"),
        ("HLS.S30.T31UDQ.2020153T105031.v2.0.{}.tif", MSI, 1e-4, 0, "i2"),
        ("HLS.L30.T31UDQ.2020153T105031.v2.0.B0{}.tif", "234567", 1e-4, 0, "i2"),
        (THEIA + "_FRE_{}.tif", ["B2", "B3", "B4", "B8", "B11", "B12"], 1e-4, 0, "i2"),
        ("2020-06-01-00_00_2020-06-01-23_59_Sentinel-2_L2A_{}_(Raw).tiff", MSI, 1 / 65535, 0, "u2"),
        ("2020-06-01-00_00_2020-06-01-23_59_Sentinel-2_L1C_{}_(Raw).tiff", MSI, 1, 0, "f4"),
        ("2020-06-01-00_00_2020-06-01-23_59_Landsat_8-9_L2_B0{}_(Raw).tiff", "234567", 1 / 65535, 0, "u2"),
        ("MOD09GA.061_sur_refl_b0{}_1_doy2020153_aid0001.tif", "341267", 1e-4, 0, "i2"),
    ],
)
def test_band_files_give_true_reflectance_by_their_names_alone(save, ground, pattern, names, scale, offset, dtype):
    bright = ground + 0.1 * ("HLS" in pattern or "SENTINEL2B" in pattern or "Raw" in pattern)  # and no offset
    stored = (bright - offset) / scale
    scene = open_scene(save(pattern, names, (stored if dtype == "f4" else stored.round()).astype(dtype)))
    np.testing.assert_allclose(reflectance(scene), bright, atol=3e-5)
    assert str(scene.date).startswith("2020-06-01")


@pytest.mark.parametrize(("scale", "offset"), [(2.75e-5, -0.2), (1, 0)])
def test_a_landsat_export_in_degrees(tmp_path, write_tif, ground, scale, offset):
    degrees = {"crs": "EPSG:4326", "transform": Affine(30 / 111_320, 0, 10, 0, -30 / 111_320, 62)}
    path = write_tif(tmp_path / "export.tif", ((ground - offset) / scale).astype("f4"), OLI, **degrees)
    np.testing.assert_allclose(reflectance(open_scene(path)), ground, atol=1e-6)


def mtl(**fields):
    return "".join(f"    {key} = {value}\n" for key, value in fields.items()) + "END\n\0\0\0"


def test_landsat_8_before_the_collections(save, ground):
    folder = save("LC80230312014152LGN00_{}.TIF", OLI, ((ground / 2 + 0.1) / 2e-5).round().astype("u2"))
    gains = {f"REFLECTANCE_{kind}_BAND_{n}": x for kind, x in (("MULT", 2e-5), ("ADD", -0.1)) for n in range(1, 10)}
    facts = {"DATE_ACQUIRED": "2014-06-01", "SCENE_CENTER_TIME": '"16:34:10.5Z"', "SUN_ELEVATION": 30}
    (folder / "LC80230312014152LGN00_MTL.txt").write_text(mtl(SPACECRAFT_ID='"LANDSAT_8"', **facts, **gains))
    scene = open_scene(folder)
    np.testing.assert_allclose(reflectance(scene), ground, atol=3e-5)
    assert str(scene.date) == "2014-06-01T16:34:10" and scene.nodata_is_outside


@pytest.mark.parametrize("age", ["oldest", "before the collections", "no MTL"])
def test_landsat_5s_counts_become_reflectance_through_radiance(save, ground, age):
    ground = ground.clip(0, 0.28)
    radiance = ground * (ESUN * np.sin(np.radians(60)) / (np.pi * 1.014**2))[:, None, None]
    gain = (MOST - LEAST) / 254
    counts = ((radiance - LEAST[:, None, None]) / gain[:, None, None] + 1).round().astype("u1")
    start = "L5023031_03120000601_" if age == "oldest" else "LT50230312000153XXX02_"
    folder, fields = save(start + "{}" + "0" * (age == "oldest") + ".TIF", TM, counts), {}
    for n, least, most, step in zip("123457", LEAST, MOST, gain, strict=True):
        if age == "oldest":
            fields |= {f"LMIN_BAND{n}": least, f"LMAX_BAND{n}": most, f"QCALMIN_BAND{n}": 1, f"QCALMAX_BAND{n}": 255}
        else:
            fields |= {f"RADIANCE_MULT_BAND_{n}": step, f"RADIANCE_ADD_BAND_{n}": least - step}
    if age != "no MTL":
        facts = {"SPACECRAFT_ID": '"Landsat5"', "ACQUISITION_DATE": "2000-06-01", "SUN_ELEVATION": 60}
        (folder / f"{start}MTL.txt").write_text(mtl(**facts, **fields))
    np.testing.assert_allclose(reflectance(open_scene(folder)), ground, atol=0.002, rtol=0.1 * (age == "no MTL"))


def test_theia_with_its_xml_and_its_mask(tmp_path, save, ground, place):
    names, stored = ["B2", "B3", "B4", "B8", "B11", "B12"], (ground * 20000).round().astype("i2")
    stored[:, :3] = -10000
    save(THEIA + "_SRE_{}.tif", names, stored // 2)
    save("MASKS/" + THEIA + "_{}_R1.tif", ["CLM", "EDG", "MG2"], np.uint8([place.mask * 11, ~place.mask, ~place.mask]))
    folder = save(THEIA + "_FRE_{}.tif", names, stored)
    (folder / f"{THEIA}_MTD_ALL.xml").write_text(
        "<M><REFLECTANCE_QUANTIFICATION_VALUE>20000</REFLECTANCE_QUANTIFICATION_VALUE>"
        '<SPECIAL_VALUE name="nodata">-10000</SPECIAL_VALUE></M>'
    )
    assert not series_members(folder)
    scene = open_scene(shutil.make_archive(str(folder), "zip", tmp_path, "product"))
    np.testing.assert_allclose(reflectance(scene), np.where(stored < -9000, np.nan, ground), atol=1e-6)
    assert scene.nodata == -10000 and (layer_gaps(folder, tmp_path) == place.mask)[3:].all()


def test_a_snap_product_by_its_folder_or_its_header(save, ground):
    names = [name.replace("B0", "B") for name in MSI]
    extras = ["view_zenith_B2", "B_detector_footprint_B2", "sun_azimuth", "B_opaque_clouds", "B_cirrus_clouds"]
    save("s.data/{}.img", extras, ground[:5].astype("f4"), driver="ENVI")
    folder = save("s.data/{}.img", names, (ground * 1e4 + 1000).round().astype("u2"), driver="ENVI")
    np.testing.assert_allclose(reflectance(open_scene(folder / "s.data")), ground, atol=1e-6)
    band = "<Spectral_Band_Info><BAND_NAME>{}</BAND_NAME><SCALING_FACTOR>1.0E-4</SCALING_FACTOR>"
    bands = "".join(band.format(name) + "<SCALING_OFFSET>-0.1</SCALING_OFFSET></Spectral_Band_Info>" for name in names)
    start = "<PRODUCT_SCENE_RASTER_START_TIME>01-JUN-2020 10:50:31.024000</PRODUCT_SCENE_RASTER_START_TIME>"
    (folder / "s.dim").write_text(f"<Dimap_Document>{start}{bands}</Dimap_Document>")
    for path in (folder, folder / "s.dim", folder / "s.data"):
        scene = open_scene(path)
        assert [scene.bands[index].name for index in scene.spectral] == names
        assert (scene.bands[0].offset, str(scene.date)) == (-0.1, "2020-06-01T10:50:31")


@pytest.mark.parametrize(
    ("pattern", "names", "dtype", "layer", "clear", "cloud"),
    [
        ("LE07_L1TP_023031_20200601_20200824_02_T1_{}.TIF", TM, "u1", "QA_PIXEL", 5440, 5896),
        ("LC08_L1TP_023031_20200601_20200608_01_T1_{}.tif", ["sr_band4", "sr_band5"], "i2", "pixel_qa", 322, 480),
        ("HLS.S30.T31UDQ.2020153T105031.v2.0.{}.tif", MSI, "i2", "Fmask", 64, 66),
    ],
)
def test_a_products_own_layer_is_used_whatever_its_type(
    tmp_path, save, place, pattern, names, dtype, layer, clear, cloud
):
    save(pattern, names, (place.truth[SIX[: len(names)]] // (40 if dtype == "u1" else 1)).astype(dtype))
    folder = save(pattern, [layer], np.where([place.mask], cloud, clear).astype("u1" if cloud < 256 else "u2"))
    np.testing.assert_array_equal(layer_gaps(folder, tmp_path), place.mask)
    [mask] = open_masks(folder, Options())
    np.testing.assert_array_equal(mask.read(mask.grid.window).values[0] == cloud, place.mask)


def test_a_planetscope_delivery(tmp_path, save, place):
    udm2 = np.zeros((8, 96, 96), "u1")
    udm2[0], udm2[5], udm2[6] = ~place.mask, place.mask, 90
    layers = [place.truth[[0, 1, 2, 2, 3, 3, 4, 7]], udm2]
    folder = save("20200601_101503_12_2413_3B_{}_clip.tif", ["AnalyticMS_SR_8b", "udm2"], layers)
    assert [band.role for band in open_scene(folder).bands][3::2] == ["green", "red", "nir"]
    np.testing.assert_array_equal(layer_gaps(folder, tmp_path), place.mask)


def test_the_scenes_in_a_folder(tmp_path, write_tif, place):
    def listed(*files):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            write_tif(folder / file, place.truth[3, :8, :8], tags={"DATE": file[6:16]} if "tag" in file else None)
        return [str(open_scene(member).date)[5:10] for member in series_members(folder)]

    both, hls = ["06-01", "06-11"], "HLS.S30.T31UDQ.2020{}T105031.v2.0.{}.tif"
    assert listed("2020-06-01.tif", "2020-06-11.tif", "2020-06-01_mask.tif", "masks/2020-06-11.tif") == both
    assert listed("20200601/B04.tif", "20200601/B08.tif", "20200611/B04.tif", "20200611/B08.tif") == both
    assert listed("2020/6/1/B04.tif", "2020/6/1/B08.tif", "2020/6/11/B04.tif", "2020/6/11/B08.tif") == both
    assert listed(*(hls.format(day, band) for day in (153, 163) for band in ("B04", "B08", "Fmask"))) == both
    assert listed(*(f"{day}/T31_202006{day}1_{band}.tif" for day in "01" for band in ("B04", "B08"))) == both
    assert listed("a/x_20200601_B04.tif", "a/x_20200601_B08.tif", "b/x_20200611_B04.tif") == both
    assert listed("2020-06-01_SCL.tif", "2020-06-11_B04.tif", "2020-06-01_B04.tif") == both
    assert not listed("T31_20200601_B04.tif", "T31_20200601_B08.tif", "T31_20200601_SCL.tif")
    assert not listed("scene.tif", "past.tif")


def test_a_folders_date_goes_to_its_only_scene(tmp_path, write_tif, place):
    (folder := tmp_path / "2020-06-01").mkdir()
    path, mask = (write_tif(folder / name, place.truth[3]) for name in ("stack.tif", "mask.tif"))
    assert str(open_scene(path).date) == "2020-06-01" and "folder's name" in open_scene(path).notes[0]
    write_tif(folder / "past.tif", place.truth[3])
    assert open_scene(path).date is None and str(open_masks(mask, Options())[0].date) == "2020-06-01"


def test_dates_that_are_stacked_in_one_file_come_apart(tmp_path, write_tif, place):
    names = [f"{day}T160829_{day}T161810_T16TDL_{band}" for day in ("20200601", "20200611") for band in MSI]
    path = write_tif(tmp_path / "both.tif", np.concatenate([place.history[SIX], place.truth[SIX]]), names)
    first, second = open_dates(path, Options())
    assert (first.name, str(second.date)) == ("both.tif 2020-06-01T16:08:29", "2020-06-11T16:08:29")
    assert [band.name for band in second.bands] == MSI
    np.testing.assert_array_equal(second.read(second.grid.window).values, place.truth[SIX])


def cube_of(place):
    x, y = TRANSFORM @ (np.arange(96) + 0.5, np.arange(96) + 0.5)
    times = np.array(["2020-06-01T10:50:31", "2020-06-11"], "M8[ns]")
    attributes = {"scale_factor": 1e-4, "add_offset": 0.0, "_FillValue": 0}
    bands = {BANDS[n]: (("time", "y", "x"), [place.history[n], place.scene[n]], attributes) for n in SIX[::-1]}
    return xr.Dataset(bands, {"time": times, "y": y, "x": x}).rio.write_crs(CRS)


@pytest.mark.parametrize("name", ["cube.nc", "south-up.nc", "cube.zarr", "bands.nc"])
def test_a_cube_opens_lazily_as_its_dates(tmp_path, place, name):
    cube = cube_of(place).isel(y=slice(None, None, -1 if "south" in name else 1))
    if name == "bands.nc":
        cube = cube.to_dataarray("band", "values").assign_attrs(cube.B04.attrs)
    cube.to_zarr(tmp_path / name, consolidated=False) if "zarr" in name else cube.to_netcdf(tmp_path / name)
    first, second = pickle.loads(pickle.dumps(open_dates(tmp_path / name, Options())))
    assert (str(first.date), str(second.date), second.name) == (
        "2020-06-01T10:50:31",
        "2020-06-11",
        f"{name} 2020-06-11",
    )
    order = slice(None, None, 1 if "zarr" in name else -1)  # Zarr keeps none, so there they go by wavelength
    assert [band.name for band in second.bands] == MSI[order] and second.bands[0].scaling == (1e-4, 0)
    assert (second.grid.transform, second.grid.crs, second.nodata, second.dtype) == (TRANSFORM, CRS, 0, "uint16")
    np.testing.assert_array_equal(second.read(second.grid.window).values, place.scene[SIX[order]])


def test_our_own_cube_opens_without_its_quality_layers(tmp_path, place):
    cube_of(place).to_netcdf(tmp_path / "cube.nc")
    [_] = msi_fill.fill_files([tmp_path / "cube.nc"], output=tmp_path / "filled.nc", no_clouds=True, **QUICK)
    scenes = open_dates(tmp_path / "filled.nc", Options())
    assert [band.name for band in scenes[1].bands] == MSI[::-1] and scenes[1].grid.transform == TRANSFORM
    assert scenes[1].read(scenes[1].grid.window).valid.all()


def test_a_broken_cube_gets_one_line(tmp_path, place):
    cube_of(place).to_netcdf(tmp_path / "cube.nc")
    os.truncate(tmp_path / "cube.nc", 30000)
    (tmp_path / "empty.zarr").mkdir()
    for name in ("cube.nc", "empty.zarr"):
        with pytest.raises(InputError, match="truncated or corrupt"):
            sources.open_dates(tmp_path / name, Options())


def test_a_name_that_is_not_utf_8_fails_alone(tmp_path, tifs):
    try:
        bad = shutil.copy(tifs.scene, os.fsdecode(os.fsencode(tmp_path) + b"/sc\xe8ne.tif"))
    except OSError:
        pytest.skip("this file system takes only UTF-8")
    [*outcomes] = msi_fill.fill_files([bad, tifs.scene], tifs.history, output=tmp_path / "out", no_clouds=True, **QUICK)
    assert [outcome.status for outcome in outcomes] == ["failed", "filled"]
    assert "isn't UTF-8" in str(outcomes[0].error)


def test_netcdf_3s_bytes_and_a_crs_that_stands_alone(tmp_path, place, write_tif):
    mask = write_tif(tmp_path / "mask.tif", place.mask * np.uint8(200), nodata=255)
    rasterio.shutil.copy(mask, tmp_path / "mask.nc", "netCDF")
    [read] = open_masks(tmp_path / "mask.nc", Options())
    assert read.nodata == 255 and (read.read(read.grid.window).values == place.mask * 200).all()
    cube = cube_of(place).isel(time=0).drop_encoding().reset_coords("spatial_ref").rename(spatial_ref="crs")
    cube.to_netcdf(tmp_path / "alone.nc")
    assert open_scene(tmp_path / "alone.nc").grid.crs == CRS
