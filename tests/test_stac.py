"""STAC Items, static catalogues, and an API that is served on 127.0.0.1."""

import json
from types import SimpleNamespace

import numpy as np
import pystac
import pytest
import rasterio
from affine import Affine
from rasterio.warp import transform_bounds

from msi_fill import fill_file, fill_files
from msi_fill.demo import BANDS, landscape
from msi_fill.demo.synthetic import CRS, TRANSFORM
from msi_fill.errors import InputError, UsageError
from msi_fill.options import Options
from msi_fill.sources import stac
from msi_fill.sources.catalog import Catalog

QUICK = {"method": "linear", "no_clouds": True, "quiet": True}
SIDE, EPSG = 64, int(CRS.partition(":")[2])
FOUR = {"B08": "nir", "B04": "red", "B03": "green", "B02": "blue"}  # not in spectral order
BOX = transform_bounds(CRS, "EPSG:4326", *rasterio.transform.array_bounds(SIDE, SIDE, TRANSFORM))
AOI = ",".join(map(str, BOX))


@pytest.fixture(scope="module")
def place():
    return landscape(SIDE)


@pytest.fixture
def make(tmp_path, place, write_tif):
    """An Item with a file for each band. Only the Item says that 1000 is zero and 1 is nodata."""

    def make(day, gap=False, base=tmp_path, query="", box=BOX, name=None, collection="s2", **properties):
        name, assets = name or f"S2_{day}", {}
        (tmp_path / name).mkdir(exist_ok=True)
        for band, common in FOUR.items():
            values = (place.truth if gap else place.history)[BANDS.index(band)] + 1000
            write_tif(tmp_path / name / f"{band}.tif", np.where(place.mask & gap, 1, values))
            assets[band] = {"href": f"{base}/{name}/{band}.tif{query}", "type": "image/tiff; application=geotiff"}
            assets[band]["eo:bands"] = [{"name": band, "common_name": common}]
            assets[band]["raster:bands"] = [{"nodata": 1, "scale": 1e-4, "offset": -0.1}]
        assets["visual"] = {"href": f"{base}/absent.tif", "type": "image/tiff", "roles": ["visual"]}
        west, south, east, north = box
        ring = [[west, south], [east, south], [east, north], [west, north], [west, south]]
        properties |= {"datetime": f"{day}T10:20:30Z", "platform": "sentinel-2a", "proj:epsg": EPSG}
        properties |= {"proj:shape": [SIDE, SIDE], "proj:transform": list(TRANSFORM)[:6]}
        item = {"type": "Feature", "stac_version": "1.0.0", "id": name, "collection": collection, "links": []}
        item["stac_extensions"] = ["https://stac-extensions.github.io/projection/v1.1.0/schema.json"]
        item |= {"bbox": list(box), "geometry": {"type": "Polygon", "coordinates": [ring]}}
        return item | {"properties": properties, "assets": assets}

    return make


def save(path, document):
    path.write_text(json.dumps(document))
    return path


def pixels(path):
    with rasterio.open(path) as dataset:
        return dataset.read()


def truth(place):
    return place.truth[[BANDS.index(band) for band in sorted(FOUR)]]


def is_filled(path, place):
    error = pixels(path) - 1000.0 - truth(place)
    return not error[:, ~place.mask].any() and np.sqrt(np.mean(error[:, place.mask] ** 2)) < 400


def test_an_item_is_filled_as_it_declares_and_its_output_has_an_item(make, place, tmp_path):
    scene = make("2023-06-10", gap=True)
    scene["links"] = [{"rel": "self", "href": "https://example.com/item.json?sig=secret"}]
    outcome = fill_file(save(tmp_path / "a.json", scene), make("2023-06-01"), output=tmp_path / "out", **QUICK)
    assert outcome.output.name == "S2_2023-06-10_filled.tif" and is_filled(outcome.output, place)
    with rasterio.open(outcome.output) as dataset:
        assert dataset.descriptions == ("B02", "B03", "B04", "B08") and dataset.nodata == 1
        np.testing.assert_allclose([dataset.scales, dataset.offsets], [[1e-4] * 4, [-0.1] * 4])
    written = pystac.Item.from_file(outcome.output.with_suffix(".json"))
    assert written.datetime.isoformat() == "2023-06-10T10:20:30+00:00"
    assert written.get_single_link("derived_from").href == "https://example.com/item.json"
    np.testing.assert_allclose(written.bbox, BOX)
    again = stac.open_item(*stac.read_items(written))
    assert [band.name for band in again.bands] == sorted(FOUR)
    np.testing.assert_allclose([band.scaling for band in again.bands], [(1e-4, -0.1)] * 4)
    np.testing.assert_array_equal(again.read(again.grid.window).values, pixels(outcome.output))


@pytest.mark.parametrize("stored", [0, 1000])
def test_the_pixels_decide_where_earth_search_declares_two_offsets(make, place, write_tif, tmp_path, stored):
    item = make("2023-06-10", **{"earthsearch:boa_offset_applied": True})
    for band, values in zip(sorted(FOUR), truth(place), strict=True):
        write_tif(item["assets"][band]["href"], values + stored)
    with rasterio.open(fill_file(item, output=tmp_path / "out", **QUICK).output) as dataset:
        np.testing.assert_allclose(dataset.offsets, -stored / 1e4)


def static_catalogue(items, folder):
    catalogue = pystac.Catalog("all", "Items")
    catalogue.add_child(child := pystac.Catalog("year", "Items"))
    child.add_items(map(pystac.Item.from_dict, items))
    catalogue.normalize_hrefs(str(folder / "static"))
    catalogue.make_all_asset_hrefs_relative()
    catalogue.save(pystac.CatalogType.SELF_CONTAINED)
    return catalogue


FORMS = {
    "collection file": lambda items, at: save(at.folder / "i.json", {"type": "FeatureCollection", "features": items}),
    "item files": lambda items, at: [save(at.folder / f"{n}.json", item) for n, item in enumerate(items)],
    "pystac items": lambda items, at: list(map(pystac.Item.from_dict, items)),
    "pystac collection": lambda items, at: pystac.ItemCollection(items),
    "pystac catalogue": lambda items, at: static_catalogue(items, at.folder),
    "catalogue folder": lambda items, at: static_catalogue(items, at.folder) and at.folder / "static",
    "catalogue url": lambda items, at: static_catalogue(items, at.folder) and f"{at.url}/static/catalog.json",
}


@pytest.mark.parametrize("form", FORMS)
def test_items_are_a_series_and_a_rerun_skips_it(make, place, server, form):
    given = FORMS[form]([make("2023-06-01"), make("2023-06-10", gap=True)], server)
    clear, filled = fill_files(given, output=server.folder / "out", **QUICK)
    assert [clear.output.name, filled.output.name] == ["S2_2023-06-01_filled.tif", "S2_2023-06-10_filled.tif"]
    assert filled.summary.histories == ["S2_2023-06-01"] and is_filled(filled.output, place)
    assert {outcome.status for outcome in fill_files(given, output=server.folder / "out", **QUICK)} == {"skipped"}


def test_a_broken_item_fails_alone(make, tmp_path):
    items = [make("2023-06-01"), make("2023-06-05"), make("2023-06-10", gap=True)]
    (tmp_path / "S2_2023-06-05" / "B03.tif").unlink()
    outcomes = list(fill_files(items, output=tmp_path / "out", **QUICK))
    assert [outcome.status for outcome in outcomes] == ["filled", "failed", "filled"]
    assert "S2_2023-06-05 has its B03" in outcomes[1].error


def test_an_id_cannot_lead_out_of_the_output_folder(make, tmp_path):
    outcome = fill_file(make("2023-06-01") | {"id": "../a/b.c"}, output=tmp_path / "out", **QUICK)
    assert outcome.output == tmp_path / "out" / "a_b.c_filled.tif"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("<html>", "isn't JSON"),
        ("{}", "no STAC Item"),
        ('{"type": "FeatureCollection", "features": []}', "holds no Items"),
        ('{"features": [{"type": "Feature", "properties": {}}]}', "no STAC Item"),
        ('{"id": "a", "properties": {}, "assets": {"x": {"href": "x.xml"}}}', "no GeoTIFF"),
        ('{"id": "a", "properties": {}, "assets": {"x": 1}}', "doesn't follow STAC"),
    ],
)
def test_what_is_no_stac_is_refused(tmp_path, text, problem):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=problem):
        fill_file(tmp_path / "a.json", **QUICK)


def test_one_asset_of_several_bands_in_stac_1_1(place, write_tif, tmp_path):
    write_tif(tmp_path / "image.tif", truth(place)[::-1])
    bands = [{"name": f"x{n}", "eo:common_name": common} for n, common in enumerate(FOUR.values())]
    asset = {"href": "image.tif", "bands": bands, "nodata": 7, "raster:scale": 2e-4}
    period = {"datetime": None, "start_datetime": "2023-06-01T02:00:00+02:00", "end_datetime": "2023-06-03T00:00:00Z"}
    path = save(tmp_path / "a.json", {"id": "a", "properties": period, "assets": {"data": asset}})
    scene = stac.open_item(*stac.read_items(path))
    assert [(band.name, band.scale) for band in scene.bands] == [(name, 2e-4) for name in reversed(FOUR.values())]
    assert (scene.nodata, scene.date) == (7, np.datetime64("2023-06-02"))
    np.testing.assert_array_equal(scene.read(scene.grid.window).values, truth(place))


@pytest.fixture
def api(server, make, place, write_tif):
    """A year of Items, another place and another collection, and a dated scene that has gaps."""
    days = [str(day) for day in np.arange("2023-01-03", "2023-12-31", 15, dtype="M8[D]")]
    server.items = [make(day, gap=day == "2023-06-17", base=server.url) for day in days]
    server.items.append(make("2023-06-18", base=server.url, box=(0, 0, 1, 1), name="elsewhere"))
    scene = write_tif(
        server.folder / "2023-06-17.tif", np.where(place.mask, 0, truth(place) + 1000), sorted(FOUR), nodata=0
    )
    options = {"catalog": f"{server.url}/api", "output": server.folder / "out", **QUICK}

    def opened():
        return sorted({path[3:13] for path in server.requests if path.endswith(".tif")})

    return SimpleNamespace(scene=scene, options=options, opened=opened)


def test_a_catalogue_finds_the_nearest_dates_through_pages_and_a_busy_server(server, api, place):
    server.faults["api/search"] = [429, None, 503, 503]
    server.items[10]["properties"]["eo:cloud_cover"] = 100  # 2 June
    outcome = fill_file(api.scene, offset="2023-06-17.tif=1000", **api.options)
    assert is_filled(outcome.output, place) and len(server.searches) > 2
    opened = api.opened()
    assert {"2023-05-18", "2023-07-02"} <= set(opened) and len(opened) <= 8
    assert not {"2023-06-02", "2023-06-17"} & set(opened) and not any("elsewhere" in path for path in server.requests)


def test_a_catalogue_gives_a_series_with_each_overpass_once(server, api, make, place):
    half = (*BOX[:2], (BOX[0] + BOX[2]) / 2, BOX[3])
    server.items.append(make("2023-06-17", base=server.url, box=half, name="next_tile"))
    outcomes = list(fill_files(aoi=AOI, dates="2023-06-01/2023-07-02", **api.options))
    assert [outcome.error for outcome in outcomes] == [None] * 3
    assert [outcome.output.name[3:13] for outcome in outcomes] == ["2023-06-02", "2023-06-17", "2023-07-02"]
    assert api.opened() == ["2023-06-02", "2023-06-17", "2023-07-02"] and is_filled(outcomes[1].output, place)


def test_an_api_that_takes_only_get_and_a_search_given_by_its_address(server, api):
    server.methods = ["GET"]
    found, _ = Catalog(Options(catalog=f"{server.url}/api", aoi=AOI, dates="2023-06/2023-07")).series()
    listed = stac.read_items(f"{server.url}/api/search?datetime=2023-06-01/2023-08-01&bbox={AOI}")
    assert [str(item)[8:] for item in found] == ["06-02", "06-17", "07-02", "07-17"] == [str(i)[8:] for i in listed]


def test_a_search_across_the_antimeridian(make):
    boxes = {"2023-06-01": (179, 0, 180, 1), "2023-06-02": (-180, 0, -179, 1), "2023-06-03": (0, 0, 1, 1)}
    items = pystac.ItemCollection([make(day, box=box) for day, box in boxes.items()])
    aoi = {"type": "MultiPoint", "coordinates": [[830e3, 50e3], [840e3, 60e3]]}
    aoi["crs"] = {"properties": {"name": "EPSG:32660"}}
    found, _ = Catalog(Options(catalog=items, aoi=aoi, dates="2023")).series()
    assert list(map(str, found)) == ["S2_2023-06-01", "S2_2023-06-02"]


def test_a_static_catalogue_is_searched_too(make, api, place, tmp_path):
    static_catalogue([make("2023-06-01"), make("2019-06-01")], tmp_path)
    outcome = fill_file(api.scene, **api.options | {"catalog": tmp_path / "static" / "catalog.json"})
    assert outcome.summary.histories == ["S2_2023-06-01"]


@pytest.mark.parametrize("status", [429, 503, 401])
def test_a_search_that_keeps_failing_gives_its_status(server, api, status):
    server.faults["api/search"] = [status] * 50
    with pytest.raises(InputError, match=f"HTTP {status}") as error:
        fill_file(api.scene, **api.options | {"catalog": f"{server.url}/api?key=secret"})
    assert "secret" not in str(error.value) and not (server.folder / "out").exists()


def test_what_a_search_lacks_is_named(server, api, make, tifs):
    with pytest.raises(InputError, match=r"has no Item.*--dates"):
        fill_file(api.scene, dates="2019", **api.options)
    with pytest.raises(InputError, match=r"has no Item.*--dates"):
        list(fill_files(aoi=AOI, dates="2019", **api.options))
    with pytest.raises(InputError, match=r"no date.*--dates"):
        fill_file(tifs.scene, **api.options)
    with pytest.raises(UsageError, match="--aoi and --dates"):
        list(fill_files(aoi=AOI, **api.options))
    with pytest.raises(UsageError, match="FROM/TO"):
        list(fill_files(aoi=AOI, dates="summer", **api.options))
    server.items.append(make("2023-06-19", collection="radar"))
    with pytest.raises(InputError, match=r"radar, s2.*--collection"):
        fill_file(api.scene, **api.options)
    assert not api.opened()


def test_signed_assets_are_read_and_their_tokens_are_written_nowhere(server, make, place):
    server.token = "sig=secret"
    items = [make(f"2023-06-0{day}", day == 9, server.url, "?sig=secret", name=f"day {day}") for day in (1, 9)]
    outcomes = list(fill_files(items, output=server.folder / "out", report=True, **QUICK))
    assert is_filled(outcomes[1].output, place) and "secret" not in repr(outcomes)
    assert not [path for path in (server.folder / "out").iterdir() if b"secret" in path.read_bytes()]


def test_the_planetary_computers_assets_are_signed(server, make, place, monkeypatch):
    monkeypatch.setenv("VSICURL_PC_SAS_TOKEN_URL", f"{server.url}/token/")
    monkeypatch.setattr(stac, "SIGNING_CATALOG", "127.0.0.1")
    monkeypatch.setattr(stac, "SIGNED_STORAGE", "127.0.0.1")
    server.token = "sig=fresh"
    item = make("2023-06-09", gap=True, base=server.url, query="?se=2020-01-01T00:00:00Z&sig=expired")
    item["links"] = [{"rel": "root", "href": f"{server.url}/api"}]
    outcome = fill_file(item, make("2023-06-01"), output=server.folder / "out", **QUICK)
    assert is_filled(outcome.output, place) and server.requests.count("token/s2") == 1


def test_a_rerun_notices_the_changed_mask_of_a_helping_date(make, place, write_tif, tmp_path):
    def run():
        return list(fill_files(items, mask=tmp_path / "*_mask.tif", output=tmp_path / "out", **QUICK))[1]

    items = [make("2023-06-01"), make("2023-06-10", gap=True)]
    write_tif(tmp_path / "S2_2023-06-10_mask.tif", place.mask)
    write_tif(tmp_path / "S2_2023-06-01_mask.tif", np.zeros((SIDE, SIDE), bool))
    assert [run().status, run().status] == ["filled", "skipped"]
    write_tif(tmp_path / "S2_2023-06-01_mask.tif", np.tri(SIDE, k=-50, dtype=bool))
    assert "with other histories" in run().error


def test_real_stackstac(make, place):
    stackstac = pytest.importorskip("stackstac")
    items = [make("2023-06-01"), make("2023-06-10", gap=True)]
    for item in items:  # stackstac takes nodata from the files
        for band in FOUR:
            with rasterio.open(item["assets"][band]["href"], "r+") as dataset:
                dataset.nodata = 1
    filled = stackstac.stack(items, assets=sorted(FOUR), epsg=EPSG).msi.fill(**QUICK)
    error = filled.values[1] * 1e4 - truth(place)
    assert np.abs(error[:, ~place.mask]).max() < 0.01 and np.sqrt(np.mean(error[:, place.mask] ** 2)) < 400


# For each real Item: the stored number of a reflectance x 10000, and its cloud layer with the value of clear ground.
WILD = {
    "dea-landsat8-ard": (lambda r: r.astype("i2"), "oa_fmask", np.uint8(1)),
    "planetary-computer-sentinel2-l2a": (lambda r: r, "SCL", np.uint8(4)),
    "stactools-sentinel2-l2a": (lambda r: r + 1000, "scl", np.uint8(4)),
    "usgs-landsat8-l2": (lambda r: ((r / 1e4 + 0.2) / 2.75e-5).astype("u2"), "qa_pixel", np.uint16(21824)),
}
NAMES = "coastal blue green red rededge1 rededge2 rededge3 nir nir08 nir09 cirrus swir16 swir22".split()  # noqa: SIM905
DEA = {"coastal_aerosol": "B01", "blue": "B02", "green": "B03", "red": "B04", "nir": "B08", "swir_1": "B11"}
ASSETS = dict(zip([*NAMES, *BANDS], BANDS * 2, strict=True)) | {f"nbart_{k}": band for k, band in DEA.items()}
ASSETS |= {"nbart_swir_2": "B12"}


@pytest.mark.parametrize("name", WILD)
def test_a_real_item_gives_the_fill_of_its_files(shared_data, place, write_tif, tmp_path, name):
    stored, layer, clear = WILD[name]

    def local(date, values):
        item = json.loads((shared_data / "wild" / "stac" / f"{name}.json").read_text())
        item["properties"]["datetime"], item["id"] = f"{date}T00:00:00Z", date
        (tmp_path / date).mkdir()
        for key, asset in item["assets"].items():
            asset["href"] = str(tmp_path / date / f"{key}.tif")
            if key == layer:
                write_tif(asset["href"], np.full((SIDE, SIDE), clear))
            elif key in ASSETS:
                step = round(asset.get("gsd", 10)) // 10 if "sentinel" in name else 1
                grid = TRANSFORM @ Affine.scale(step if "sentinel" in name else 3)
                write_tif(asset["href"], stored(values[BANDS.index(ASSETS[key]), ::step, ::step]), transform=grid)
        return item

    items = local("2023-06-10", place.truth), local("2023-06-01", place.history)
    mask = write_tif(tmp_path / "gap.tif", place.mask, crs=None)
    options = {"mask": mask, **QUICK}
    from_items = fill_file(*items, output=tmp_path / "items.tif", **options)
    from_files = fill_file(tmp_path / "2023-06-10", tmp_path / "2023-06-01", output=tmp_path / "files.tif", **options)
    assert from_items.summary.counts["filled"] == place.mask.sum()
    assert [band.role for band in from_items.summary.bands][:4] == ["coastal", "blue", "green", "red"]
    assert all(band.is_reflectance for band in from_items.summary.bands if band.spectral)
    np.testing.assert_allclose(pixels(from_items.output), pixels(from_files.output), atol=1)


def test_a_cube_covers_an_area_that_lies_across_two_tiles(make, place, write_tif, tmp_path):
    items = []
    for day in ("2023-06-01", "2023-06-10"):
        for tile, left in (("west", 0), ("east", 24)):
            items.append(make(day, gap=day == "2023-06-10", name=f"{tile}_{day}"))
            for path in (tmp_path / f"{tile}_{day}").iterdir():
                write_tif(path, pixels(path)[..., left : left + 40], transform=TRANSFORM @ Affine.translation(left, 0))
    [outcome] = fill_files(items, aoi=AOI, at="2023-06-10", output=tmp_path / "out", **QUICK)
    assert is_filled(outcome.output, place)
