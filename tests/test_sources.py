"""Opening files, folders and products, and what is carried over from them."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp

from msi_fill import InputError, fill_file
from msi_fill.demo import BANDS
from msi_fill.demo.synthetic import TRANSFORM
from msi_fill.options import Options
from msi_fill.sources import open_masks, open_scene

QUICK = {"method": "linear", "no_clouds": True, "quiet": True}
SAFE_XML = """<n1:Level-2A_User_Product xmlns:n1="urn:s2"><PRODUCT_START_TIME>2023-05-04T10:00:00Z</PRODUCT_START_TIME>
<BOA_QUANTIFICATION_VALUE>10000</BOA_QUANTIFICATION_VALUE>{}</n1:Level-2A_User_Product>"""


def whole(scene):
    return scene.read(scene.grid.window)


@pytest.fixture
def safe(tmp_path, place, write_tif):
    """A Level-2A product of baseline 05.00, with B04 at two resolutions."""
    root = tmp_path / "S2A_MSIL2A_20230504T100000.SAFE"
    layers = {name: place.scene[BANDS.index(name)] + 1000 for name in BANDS} | {"SCL": place.scl[-1]}
    for metres, names in {10: "B02 B03 B04 B08", 20: "B04 B8A B11 B12 SCL", 60: "B01"}.items():
        folder, step = root / "GRANULE" / "L2A_T32" / "IMG_DATA" / f"R{metres}m", metres // 10
        folder.mkdir(parents=True)
        for name in names.split():
            profile = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}
            path = folder / f"T32_20230504T100000_{name}_{metres}m.jp2"
            write_tif(path, layers[name][::step, ::step], transform=TRANSFORM @ Affine.scale(step), **profile)
    offsets = "".join(f'<BOA_ADD_OFFSET band_id="{index}">-1000</BOA_ADD_OFFSET>' for index in range(13))
    (root / "MTD_MSIL2A.xml").write_text(SAFE_XML.format(offsets))
    return root


def test_a_safe_opens_as_a_folder_a_zip_or_its_manifest(safe, place):
    archive = shutil.make_archive(str(safe), "zip", safe.parent, safe.name)
    for path in (safe, archive, safe / "MTD_MSIL2A.xml"):
        scene = open_scene(path)
        assert [band.name for band in scene.bands] == ["B01", "B02", "B03", "B04", "B08", "B8A", "B11", "B12", "SCL"]
        assert (scene.level, str(scene.date), scene.nodata, scene.nodata_is_outside) == (
            "l2a",
            "2023-05-04T10:00:00",
            0,
            True,
        )
        values = whole(pickle.loads(pickle.dumps(scene))).values
        np.testing.assert_array_equal(values[3], place.scene[3] + 1000)
        np.testing.assert_array_equal(values[0], place.scene[0, ::6, ::6].repeat(6, 0).repeat(6, 1) + 1000)
    assert list(map(str, set(open_scene(archive).files))) == [archive]
    np.testing.assert_array_equal(whole(open_scene(safe, resolution=20)).values[3], place.scene[3, ::2, ::2] + 1000)
    assert [band.role for band in open_masks(safe, Options())[0].bands] == ["scl"]


def test_an_output_made_from_a_safe_gives_true_reflectance(safe, tifs, place):
    with rasterio.open(fill_file(safe, tifs.history, tifs.mask, **QUICK).output) as output:
        assert (output.nodata, output.descriptions[4], output.scales[-1], output.offsets[-1]) == (0, "B08", 1, 0)
        nir = output.read(5) * output.scales[4] + output.offsets[4]
        np.testing.assert_array_equal(output.read(9)[::2, ::2], place.scl[-1, ::2, ::2])
    assert np.abs(nir - place.truth[7] / 10000)[place.mask].mean() < 0.04


@pytest.mark.parametrize(("mission", "roles"), [("LC08", ["red", "nir"]), ("LE07", ["nir", "swir16"])])
def test_landsat_collection_2_as_a_folder_or_a_tar(tmp_path, place, write_tif, mission, roles):
    product = f"{mission}_L2SP_042034_20210704_20210713_02_T1"
    (folder := tmp_path / "download").mkdir()
    for layer in ("SR_B4", "SR_B5", "QA_PIXEL", "SR_QA_AEROSOL"):
        write_tif(folder / f"{product}_{layer}.TIF", place.truth[3] + 8000)
    write_tif(folder / f"{product}_ST_TRAD.TIF", place.truth[3].astype("i2"))
    bare = open_scene(folder)
    (folder / f"{product}_MTL.txt").write_text(
        f'  LANDSAT_PRODUCT_ID = "{product}"\r\n  DATE_ACQUIRED = 2021-07-04\r\n'
    )
    for scene in (bare, open_scene(folder), open_scene(shutil.make_archive(str(tmp_path / product), "tar", folder))):
        assert [band.role for band in scene.bands] == [*roles, "qa_pixel", None] and scene.spectral == [0, 1]
        assert (scene.bands[0].scale, scene.bands[0].offset, scene.dtype) == (2.75e-5, -0.2, "uint16")
        assert scene.nodata_is_outside == (mission == "LC08") and whole(scene).valid.all()


def test_a_vrt_with_a_type_and_nodata_for_each_band(tmp_path, write_tif):
    bands = ""
    for number, (dtype, name, nodata) in enumerate([("u1", "Byte", 7), ("i2", "Int16", 9)], 1):
        write_tif(tmp_path / f"{number}.tif", np.array([[7, 9]], dtype))
        bands += f"""<VRTRasterBand dataType="{name}" band="{number}"><NoDataValue>{nodata}</NoDataValue><SimpleSource>
            <SourceFilename relativeToVRT="1">{number}.tif</SourceFilename></SimpleSource></VRTRasterBand>"""
    (tmp_path / "both.vrt").write_text(f'<VRTDataset rasterXSize="2" rasterYSize="1">{bands}</VRTDataset>')
    scene = open_scene(tmp_path / "both.vrt")
    assert whole(scene).valid[:, 0].tolist() == [[False, True], [True, False]]
    assert {path.name for path in scene.files} == {"both.vrt", "1.tif", "2.tif"}


def test_the_variables_of_a_netcdf_file_are_bands(tmp_path, place, write_tif):
    rasterio.shutil.copy(write_tif(tmp_path / "two.tif", place.truth[:2].astype("i2")), tmp_path / "two.nc", "netCDF")
    np.testing.assert_array_equal(whole(open_scene(tmp_path / "two.nc")).values, place.truth[:2])


def test_a_url_is_read_and_its_token_is_kept_out_of_names_and_errors(tifs, place, monkeypatch):
    rasterio.shutil.copy(tifs.scene, tifs.scene.with_name("cog.tif"), "COG")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with subprocess.Popen(
        [sys.executable, "-c", RANGE_SERVER], cwd=tifs.scene.parent, stdout=subprocess.PIPE
    ) as server:
        try:
            address = f"http://127.0.0.1:{int(server.stdout.readline())}"
            scene = open_scene(f"{address}/cog.tif?token=secret")
            np.testing.assert_array_equal(whole(scene).values, place.scene)
            with pytest.raises(InputError, match="404") as error:
                open_scene(f"{address}/absent.tif?token=secret")
        finally:
            server.kill()
    assert scene.name == "cog.tif" and not scene.files and "secret" not in scene.location + str(error.value)


RANGE_SERVER = """
import http.server, pathlib

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        file = pathlib.Path(self.path[1:].partition("?")[0])
        if not file.is_file():
            return self.send_error(404)
        content = file.read_bytes()
        first, last = map(int, self.headers.get("Range", f"=0-{len(content)}").partition("=")[2].split("-"))
        part = content[first : last + 1]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", len(part))
        self.send_header("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(content)}")
        self.end_headers()
        self.wfile.write(part * (self.command == "GET"))

    do_HEAD = do_GET

server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


def test_nodata_and_a_stored_mask_both_count(tmp_path, place, write_tif):
    values = place.truth.copy()
    values[4, 5] = 7
    with rasterio.open(path := write_tif(tmp_path / "masked.tif", values, nodata=7), "r+") as file:
        file.write_mask(~place.mask)
    scene = open_scene(path)
    np.testing.assert_array_equal(whole(scene).valid, ~place.mask & (values != 7))
    assert scene.metadata.has_stored_mask


def test_alpha_hides_pixels_but_an_8_bit_infrared_band_is_no_alpha(tmp_path, place, write_tif):
    values = np.concatenate([place.truth, ~place.mask[None] * np.uint16(65535)])
    with rasterio.open(path := write_tif(tmp_path / "alpha.tif", values), "r+") as file:
        file.colorinterp = [*file.colorinterp[:13], ColorInterp.alpha]
    scene = open_scene(path)
    assert [band.name for band in scene.bands] == [*BANDS, "alpha"] and len(scene.spectral) == 13
    np.testing.assert_array_equal(whole(scene).valid[3], ~place.mask)
    aerial = open_scene(write_tif(tmp_path / "aerial.tif", (place.truth[[3, 2, 1, 7]] // 40).astype("u1")))
    assert [band.role for band in aerial.bands] == ["red", "green", "blue", "nir"]


def test_a_painted_mask_is_read_without_its_alpha(tmp_path, tifs, place, write_tif):
    painted = np.stack([place.mask * 255, place.mask * 0, place.mask * 0, np.full((96, 96), 255)]).astype("u1")
    mask = write_tif(tmp_path / "painted.png", painted, driver="PNG", crs=None, transform=None)
    assert fill_file(tifs.scene, tifs.history, mask, **QUICK).summary.counts["mask"] == place.mask.sum()


def test_all_metadata_reaches_the_output(tmp_path, tifs, place, write_tif):
    points = [GroundControlPoint(row, column, 10 + column, 50 - row) for row, column in ((0, 0), (0, 96), (96, 0))]
    path = write_tif(
        tmp_path / "rich.tif", place.scene[:2], ["rot", "B8"], crs="EPSG:4326", transform=None, gcps=points
    )
    with rasterio.open(path, "r+") as file:
        file.scales, file.offsets, file.units = (1e-4, 2e-4), (0, -0.1), ("1", "sr")
        file.colorinterp = ColorInterp.red, ColorInterp.undefined
        file.update_tags(SITE="Åland", NS="north")
        file.update_tags(ns="SURVEY", CREW="2")
        file.update_tags(2, WAVELENGTH="842", STATISTICS_MEAN="5")
    output = fill_file(path, tifs.history, tifs.mask, aoi="8,4,96,96", **QUICK).output
    with rasterio.open(path) as before, rasterio.open(output) as after:
        for name in ("descriptions", "scales", "offsets", "units", "colorinterp", "nodata", "dtypes"):
            assert getattr(after, name) == getattr(before, name)
        assert before.tags().items() <= after.tags().items() and after.tags(ns="SURVEY") == {"CREW": "2"}
        assert after.tags(2) == {"WAVELENGTH": "842"}
        assert [(p.row, p.col, p.x) for p in after.gcps[0]] == [(p.row - 4, p.col - 8, p.x) for p in points]


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    return path


def scrambled(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 500] = b"\xff" * 500
    path.write_bytes(content)
    return path


def copied(tifs, name, driver, **options):
    rasterio.shutil.copy(
        tifs.mask if driver in ("PNG", "JPEG") else tifs.scene, tifs.scene.with_name(name), driver, **options
    )
    return tifs.scene.with_name(name)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda tifs: tifs.scene.with_name("absent.tif"), "absent.tif doesn't exist"),
        (lambda tifs: __file__, "not a raster"),
        (lambda tifs: tifs.scene.parent, "no file for each band"),
        (lambda tifs: cut(tifs.scene), "truncated or corrupt"),
        (lambda tifs: cut(copied(tifs, "a.tif", "COG")), "truncated or corrupt"),
        (lambda tifs: cut(copied(tifs, "a.jp2", "JP2OpenJPEG")), "truncated or corrupt"),
        (lambda tifs: cut(copied(tifs, "a.jpg", "JPEG")), "truncated or corrupt"),
        (lambda tifs: cut(copied(tifs, "a.png", "PNG")), "truncated or corrupt"),
        (lambda tifs: scrambled(copied(tifs, "a.tif", "GTiff", compress="deflate")), "truncated or corrupt"),
        (lambda tifs: tifs.scene.rename(tifs.scene.with_suffix(".zip")), "truncated or corrupt"),
    ],
)
def test_a_bad_file_gets_one_line(tifs, make, message, capfd):
    with pytest.raises(InputError, match=message) as error:
        whole(open_scene(make(tifs)))
    assert "\n" not in str(error.value) and not capfd.readouterr().err


def test_a_folder_of_two_scenes_is_refused(tmp_path, place, write_tif):
    for name in ("may_B04.tif", "june_B04.tif"):
        write_tif(tmp_path / name, place.truth[3])
    with pytest.raises(InputError, match="B04 of several scenes"):
        open_scene(tmp_path)
