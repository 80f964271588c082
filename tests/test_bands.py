"""Band names in every spelling, and what is guessed without them."""

import numpy as np
import pytest
from affine import Affine
from rasterio.crs import CRS

from msi_fill.core import bands
from msi_fill.core.grid import Grid
from msi_fill.core.scene import Scene
from msi_fill.demo import BANDS
from msi_fill.errors import InputError, UsageError
from msi_fill.sources import open_scene
from msi_fill.sources.infer import describe, keep_own_names, time_in

EIGHT = [f"B{number}" for number in range(1, 9)]
EARTH_ENGINE_EXTRAS = ["AOT", "WVP", "SCL", "TCI_R", "TCI_G", "TCI_B", "MSK_CLDPRB", "MSK_SNWPRB", "QA10", "QA60"]


def identify(names, file="scene.tif", metres=10, crs="EPSG:32631", sensor=None, **facts):
    size = metres / 111_320 if crs == "EPSG:4326" else metres
    grid = Grid(4, 4, Affine(size, 0, 5, 0, -size, 60), CRS.from_user_input(crs))
    scene = Scene(file, grid, tuple(map(bands.Band, names)), np.dtype("u2"), None, None, location=file, **facts)
    return describe(scene, None, sensor=sensor, peek=False).bands


@pytest.mark.parametrize(
    "name",
    [
        "B4",
        "B04",
        "b04",
        "red",
        "Red",
        "B4, central wavelength 665 nm",
        "Band 3: B04",
        "B4_median",
        "red_mean",
        "T31TCJ_20240120T105341_B04_10m",
        "SR_B4",
        "sr_band4",
        "cloud_free_B04",
        "triangle_B04",
        "red-jp2",
    ],
)
def test_red_in_any_spelling(name):
    [band] = identify([name])
    assert (band.role, band.spectral) == ("red", True)


@pytest.mark.parametrize(
    ("names", "hints", "roles"),
    [
        (["B8", "B8A", "B5"], {}, ["nir", "nir08", "rededge1"]),
        (["nir", "nir08", "Red Edge 2", "SWIR1"], {}, ["nir", "nir08", "rededge2", "swir16"]),
        (["SR_B1", "SR_B5", "SR_B6", "ST_B10"], {}, ["coastal", "nir", "swir16", None]),
        (["SR_B1", "SR_B4", "ST_B6"], {}, ["blue", "nir", None]),
        (["B4", "B5"], {"file": "LC09_L1TP_042034_20220101.tif"}, ["red", "nir"]),
        (["B4", "B5", "B6"], {"metres": 30}, ["red", "nir", "swir16"]),
        (["B4", "B5", "B8"], {"metres": 30}, ["red", "rededge1", "nir"]),
        (["red", "nir08", "qa_pixel"], {}, ["red", "nir", "qa_pixel"]),
        (["B4", "B5", "B6"], {"metres": 30, "crs": "EPSG:4326"}, ["red", "nir", "swir16"]),
        (["B1", "B2", "B3", "B4", "B5", "B7"], {"metres": 30}, ["blue", "green", "red", "nir", "swir16", "swir22"]),
        (["B4", "B5"], {"metres": 30, "date": np.datetime64("2009-05-01")}, ["nir", "swir16"]),
        (["B5", "B9", "B10", "B11"], {"metres": 15}, ["nir", "cirrus", None, None]),
        (["B3", "B4"], {"file": "tile04.tif"}, ["green", "red"]),
        (["B3", "B4"], {"file": "LE07_plot.tif"}, ["green", "red"]),
        (["B3", "B4"], {"file": "like_landsat_7.tif"}, ["green", "red"]),
        (["B3", "B4"], {"file": "LE07_plot.tif", "metres": 30}, ["red", "nir"]),
        (["B3", "B4"], {"file": "LT50230312000153XXX02.tif"}, ["red", "nir"]),
        (["B05", "B06"], {"file": "HLS.L30.T31UDQ.2020153T105031.v2.0.tif"}, ["nir", "swir16"]),
        (["B05", "B06"], {"file": "HLS.S30.T31UDQ.2020153T105031.v2.0.tif", "metres": 30}, ["rededge1", "rededge2"]),
        (["sur_refl_b01", "sur_refl_b02", "sur_refl_b05"], {}, ["red", "nir", None]),
        (["Nadir_Reflectance_Band3", "Nadir_Reflectance_Band6"], {}, ["blue", "swir16"]),
        (["coastal_blue", "blue", "green_i", "green", "yellow"], {}, ["coastal", "blue", None, "green", None]),
        (EIGHT, {"metres": 3}, ["coastal", "blue", None, "green", None, "red", "rededge1", "nir"]),
        (EIGHT[:4], {"file": "20200601_101503_0f4e_3B_AnalyticMS_SR.tif"}, ["blue", "green", "red", "nir"]),
        (["BROADNIR", "NIR"], {}, ["nir", "nir08"]),
        (["SR_B3", "SR_B4", "SR_B6"], {"sensor": "landsat-5"}, ["red", "nir", None]),
        (["B4", "B5"], {"metres": 30, "sensor": ["modis", "scene.tif=Sentinel-2"]}, ["red", "rededge1"]),
    ],
)
def test_numbers_follow_the_sensor(names, hints, roles):
    assert [band.role for band in identify(names, **hints)] == roles


def test_layers_that_are_no_reflectance_pass_through():
    names = [*EARTH_ENGINE_EXTRAS, "MSK_CLASSI_SNOW_ICE", "SR_QA_AEROSOL", "QA_RADSAT", "ST_TRAD", "dataMask", "alpha"]
    names += ["view_zenith_B8A", "B_detector_footprint_B2", "state_1km", "SolarZenith", "pixel_qa", "haze_light"]
    assert [band.name for band in identify([*names, "NDVI", "VV"]) if band.spectral] == ["NDVI", "VV"]


def test_bands_are_kept_by_any_spelling_in_the_order_asked():
    assert bands.select(identify(BANDS), "nir, B4,b02,nir08") == [7, 3, 1, 8]
    assert bands.select(identify(["blue", "red", "SCL"]), ["B04", "scl"]) == [1, 2]
    with pytest.raises(UsageError, match="asks for B13, but the scene has B01"):
        bands.select(identify(BANDS), ["B13"])


def names_of(path, **options):
    return [band.name for band in open_scene(path, **options).bands]


@pytest.mark.parametrize(
    "names",
    [
        list(BANDS),
        sorted(BANDS),
        sorted(BANDS, key=lambda name: name.replace("B0", "B")),
        *([name for name in BANDS if name not in gone] for gone in (["B10"], ["B01", "B09", "B10"])),
        ["B02", "B03", "B04", "B08"],
    ],
)
def test_unnamed_stacks_are_recognised(tmp_path, place, write_tif, names):
    values = place.truth[[BANDS.index(name) for name in names]]
    assert names_of(write_tif(tmp_path / "stack.tif", values, names=())) == names


def test_a_thirteenth_band_of_classes_is_scl(tmp_path, place, write_tif):
    values = np.concatenate([np.delete(place.truth, 10, axis=0), place.scl[-1:]])
    assert names_of(write_tif(tmp_path / "stack.tif", values, names=()))[-3:] == ["B11", "B12", "SCL"]


def test_given_names_win_wherever_their_count_fits(tmp_path, place, write_tif, tifs):
    path = write_tif(tmp_path / "four.tif", place.truth[:4], names=["Band 1", "Band 2", "Band 3", "Band 4"])
    given = ["red", "green", "blue", "nir"]
    assert names_of(path, bands=given) == given
    named = open_scene(write_tif(tmp_path / "named.tif", place.truth[:4], ["B2", "B3", "B4", "B8"]), bands=given)
    assert [band.role for band in named.bands] == given and "replaces its own names, B2" in named.notes[0]
    assert names_of(tifs.scene, bands=given) == list(BANDS)
    assert names_of(path, bands=given[:3], history=True) == ["B02", "B03", "B04", "B08"]
    with pytest.raises(InputError, match=r"3 names, but four\.tif has 4"):
        open_scene(path, bands=given[:3])


def test_a_guess_is_noted_and_a_fact_is_not(tmp_path, place, write_tif, tifs):
    assert not open_scene(tifs.scene).notes
    assert "taken as B02, B03, B04, B08" in open_scene(write_tif(tmp_path / "a.tif", place.truth[:4])).notes[0]
    coarse = write_tif(tmp_path / "b.tif", place.truth[:2], ["B4", "B5"], transform=Affine(30, 0, 5e5, 0, -30, 5e6))
    assert "Landsat 8 and 9, by its 30 m pixels (if not so: --sensor)" in open_scene(coarse).notes[0]


@pytest.mark.parametrize(("sixth", "nir"), [(295, 3), (None, 4)])
def test_a_sixth_band_in_kelvin_tells_landsat_5_from_8(tmp_path, place, write_tif, sixth, nir):
    values = (place.truth[[1, 2, 3, 7, 11, 11, 12]] / 1e4).astype("f4")
    values[5] += sixth or 0
    path = write_tif(tmp_path / "toa.tif", values, EIGHT[:7], transform=Affine(30, 0, 5e5, 0, -30, 5e6))
    assert open_scene(path).bands[nir].role == "nir"


@pytest.mark.parametrize(
    "names", [["0_B2", "0_B4", "1_B2", "1_B4"], ["B2", "B4", "B2_1", "B4_1"], ["red", "nir", "red", "nir"]]
)
def test_bands_that_repeat_with_no_dates_are_refused(names):
    with pytest.raises(InputError, match=r"repeat .* several dates"):
        identify(names)
    assert len(identify(["B2_min", "B4_min", "B2_max", "B4_max"])) == 4


@pytest.mark.parametrize(
    ("text", "time"),
    [
        ("2020-06-01.tif", "2020-06-01"),
        ("ndvi_2020_06_01", "2020-06-01"),
        ("S2A_MSIL2A_20200601T105031_N0214_R051_T31UDQ_20200603T125244.SAFE", "2020-06-01T10:50:31"),
        ("SENTINEL2B_20200601-105107-455_L2A_T31UDQ_D_V1-9", "2020-06-01T10:51:07"),
        ("LC08_L2SP_201012_20200601_20200824_02_T1", "2020-06-01"),
        ("LT50230312000153XXX02", "2000-06-01"),
        ("L5023031_03120000601_B10.TIF", "2000-06-01"),
        ("HLS.S30.T31UDQ.2020153T105031.v2.0.B04.tif", "2020-06-01T10:50:31"),
        ("MOD09GA.A2020153.h18v04.061.2020340160535", "2020-06-01"),
        ("20200601_101503_0f4e_3B_AnalyticMS_SR.tif", "2020-06-01T10:15:03"),
        ("2020-06-01-00_00_2020-06-01-23_59_Sentinel-2_L2A_B04_(Raw).tiff", "2020-06-01"),
        ("2020-06-01T01:30:00+02:00", "2020-05-31T23:30:00"),
        ("S2A_OPER_MSI_L1C_TL_EPA__20160811T174848_A000262_T33TUH_B02", "None"),
        ("plot_20201399.tif", "None"),
        ("01-06-2020.tif", "None"),
    ],
)
def test_the_time_in_a_name(text, time):
    assert str(time_in(text)) == time


def test_names_that_are_given_for_an_unnamed_file_leave_a_named_one_alone(tmp_path, place, write_tif):
    given, own = ["red", "green", "blue", "nir"], ["B2", "B3", "B4", "B8"]
    paths = write_tif(tmp_path / "bare.tif", place.truth[:4]), write_tif(tmp_path / "named.tif", place.truth[:4], own)
    bare, named = (open_scene(path, bands=given) for path in paths)
    assert [[band.name for band in scene.bands] for scene in keep_own_names([bare, named])] == [given, own]
    assert [band.name for band in keep_own_names([named, named])[1].bands] == given
