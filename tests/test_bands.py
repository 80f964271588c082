"""Band names in every spelling, and what is guessed without them."""

import numpy as np
import pytest

from msi_fill.core import bands
from msi_fill.demo import BANDS
from msi_fill.errors import InputError, UsageError
from msi_fill.sources import open_scene

EARTH_ENGINE_EXTRAS = ["AOT", "WVP", "SCL", "TCI_R", "TCI_G", "TCI_B", "MSK_CLDPRB", "MSK_SNWPRB", "QA10", "QA60"]


def identify(names, **hints):
    return bands.identify(names, bands.sensor_of(names, **hints))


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
        (["B4", "B5"], {"hint": "LC09_L1TP_042034"}, ["red", "nir"]),
        (["B4", "B5", "B6"], {"pixel_size": 30}, ["red", "nir", "swir16"]),
        (["B4", "B5", "B8"], {"pixel_size": 30}, ["red", "rededge1", "nir"]),
        (["red", "nir08", "qa_pixel"], {}, ["red", "nir", "qa_pixel"]),
    ],
)
def test_numbers_follow_the_sensor(names, hints, roles):
    assert [band.role for band in identify(names, **hints)] == roles


def test_layers_that_are_no_reflectance_pass_through():
    names = [*EARTH_ENGINE_EXTRAS, "MSK_CLASSI_SNOW_ICE", "SR_QA_AEROSOL", "QA_RADSAT", "ST_TRAD", "dataMask", "alpha"]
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


def test_given_names_apply_to_files_without_their_own(tmp_path, place, write_tif, tifs):
    path = write_tif(tmp_path / "four.tif", place.truth[:4], names=["Band 1", "Band 2", "Band 3", "Band 4"])
    given = ["red", "green", "blue", "nir"]
    assert names_of(path, bands=given) == given
    assert names_of(tifs.scene, bands=given) == list(BANDS)
    assert names_of(path, bands=given[:3], history=True) == ["B02", "B03", "B04", "B08"]
    with pytest.raises(InputError, match=r"3 names, but four\.tif has 4"):
        open_scene(path, bands=given[:3])
