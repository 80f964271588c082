"""Pixel sizes, warping and areas of interest."""

import json

import numpy as np
import pytest
from affine import Affine
from rasterio.crs import CRS
from rasterio.warp import calculate_default_transform, reproject, transform_bounds

from msi_fill.core.grid import LON_LAT, Grid, Window
from msi_fill.demo import synthetic
from msi_fill.errors import InputError, UsageError
from msi_fill.options import Options
from msi_fill.sources import open_masks, open_scene
from msi_fill.sources.align import align, aoi_window

UTM, TRANSFORM = CRS.from_user_input(synthetic.CRS), synthetic.TRANSFORM
GRID = Grid(96, 96, TRANSFORM, UTM)
DISTRICT = Window(10, 20, 50, 45)
BOUNDS = (*TRANSFORM @ (20, 50), *TRANSFORM @ (45, 10))


def whole(scene):
    return scene.read(scene.grid.window)


@pytest.mark.parametrize(
    ("crs", "transform", "metres"),
    [
        (UTM, TRANSFORM, 10),
        (LON_LAT, Affine(2e-4, 0, 10, 0, -1e-4, 60), 11.1),
        (CRS.from_epsg(3857), Affine(20, 0, 0, 0, -20, 8_400_000), 10),
        (CRS.from_epsg(2263), Affine(100, 0, 1e6, 0, -100, 2e5), 30.5),
        (None, Affine.identity(), 10),
    ],
    ids=["UTM", "degrees", "Web Mercator at 60 N", "feet", "no CRS"],
)
def test_pixel_size_is_on_the_ground(crs, transform, metres):
    assert Grid(10, 10, transform, crs).pixel_size == pytest.approx(metres, rel=0.01)


def test_a_history_cut_on_the_same_lattice_keeps_its_numbers(tmp_path, place, write_tif):
    path = write_tif(tmp_path / "cut.tif", place.truth[:, 10:50, 20:45], transform=GRID.crop(DISTRICT).transform)
    block = whole(align(open_scene(path), GRID))
    np.testing.assert_array_equal(block.values[:, 10:50, 20:45], place.truth[:, 10:50, 20:45])
    assert block.valid.sum() == 13 * 40 * 25


def test_another_crs_is_warped_as_gdal_does_and_alike_in_every_window(tmp_path, write_tif):
    transform, width, height = calculate_default_transform(
        UTM, LON_LAT, 96, 96, *TRANSFORM @ (0, 96), *TRANSFORM @ (96, 0)
    )
    rows, columns = np.mgrid[:height, :width]
    source = (2000 + 500 * np.sin(rows / 9) + 500 * np.cos(columns / 7)).astype("f4")
    warped = align(open_scene(write_tif(tmp_path / "lonlat.tif", source, crs=LON_LAT, transform=transform)), GRID)
    expected = np.zeros((96, 96), "f4")
    reproject(source, expected, transform, src_crs=LON_LAT, dst_transform=TRANSFORM, dst_crs=UTM, resampling=2)
    block = whole(warped)
    assert np.abs(block.values[0] - expected)[3:-3, 3:-3].max() < 10  # a pixel's step is up to 70
    np.testing.assert_array_equal(warped.read(DISTRICT).values, block.values[:, *DISTRICT.within()])


@pytest.mark.parametrize("nodata", [0, None], ids=["one band's nodata", "untagged padding"])
@pytest.mark.parametrize("size", [4, 10, 25])
def test_gaps_are_not_blended_into_their_edges(tmp_path, write_tif, nodata, size):
    side = 960 // size
    values = np.full((2, side, side), 1000, "u2")
    values[: 1 if nodata == 0 else 2, side // 3 : side // 2] = 0
    transform = TRANSFORM @ Affine.translation(0.3, 0.3) @ Affine.scale(size / 10)
    block = whole(align(open_scene(write_tif(tmp_path / "gap.tif", values, nodata=nodata, transform=transform)), GRID))
    assert (block.values[block.valid] == 1000).all() and 0.75 < block.valid[0].mean() < 0.86
    assert block.valid[1, 40, 40] == (nodata == 0)


def test_a_coarser_resolution_averages_bands_and_picks_classes(tmp_path, place, write_tif):
    values = np.stack([place.truth[3], place.scl[-1]])
    scene = open_scene(write_tif(tmp_path / "two.tif", values, ["B04", "SCL"]), resolution=20)
    band, classes = whole(scene).values
    assert scene.grid.transform == TRANSFORM @ Affine.scale(2)
    np.testing.assert_allclose(band, values[0].reshape(48, 2, 48, 2).mean(axis=(1, 3)), atol=0.51)
    np.testing.assert_array_equal(classes, values[1, 1::2, 1::2])


def test_a_coarse_mask_keeps_its_classes(tmp_path, place, write_tif):
    classes = place.scl[-1, ::2, ::2]
    [mask] = open_masks(
        write_tif(tmp_path / "T31_SCL_20m.tif", classes, transform=TRANSFORM @ Affine.scale(2)), Options()
    )
    assert mask.bands[0].role == "scl"
    np.testing.assert_array_equal(whole(align(mask, GRID, mask=True)).values[0], classes.repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize("epsg", [32601, 32750, 3031, 3035])
def test_another_place_misses(tmp_path, place, write_tif, epsg):
    assert align(open_scene(write_tif(tmp_path / "far.tif", place.truth, crs=f"EPSG:{epsg}")), GRID) is None


def test_without_a_crs_shapes_must_match(tmp_path, place, write_tif):
    bare = open_scene(write_tif(tmp_path / "bare.tif", place.truth, crs=None, transform=None))
    np.testing.assert_array_equal(whole(align(bare, GRID)).values, place.truth)
    assert whole(align(bare, GRID.at_resolution(20))).valid.shape == (13, 48, 48)
    with pytest.raises(InputError, match=r"bare\.tif is 96x96 pixels and the scene 25x40; it has no CRS"):
        align(bare, GRID.crop(DISTRICT))


def polygon(west, south, east, north):
    return {
        "type": "Polygon",
        "coordinates": [[[west, south, 0], [east, south, 0], [east, north, 0], [west, south, 0]]],
    }


def test_an_area_in_any_form(tmp_path):
    named = {"type": "FeatureCollection", "features": [{"type": "Feature", "geometry": polygon(*BOUNDS)}]}
    named["crs"] = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{UTM.to_epsg()}"}}
    (tmp_path / "area.geojson").write_text(json.dumps(named), encoding="utf-8-sig")
    for aoi in (BOUNDS, ", ".join(map(str, BOUNDS)), str(list(BOUNDS)), tmp_path / "area.geojson", polygon(*BOUNDS)):
        assert aoi_window(aoi, GRID) == DISTRICT
    degrees = transform_bounds(UTM, LON_LAT, *BOUNDS)
    for aoi in (degrees, polygon(*degrees)):
        assert np.abs(np.subtract(aoi_window(aoi, GRID), DISTRICT)).max() <= 3
    assert aoi_window("20,10,45,50", Grid(96, 96, Affine.identity(), None)) == DISTRICT
    assert aoi_window("-180,-90,180,90", GRID) == GRID.window


@pytest.mark.parametrize(
    ("aoi", "error", "message"),
    [
        ("-70,-30,-69,-29", InputError, "outside the scene"),
        ("1,2,3", UsageError, "neither a GeoJSON file nor bounds"),
        ("missing.geojson", UsageError, "neither a GeoJSON file nor bounds"),
        ("5,2,3,4", UsageError, "each minimum before its maximum"),
        (__file__, InputError, "can't be read as GeoJSON"),
    ],
)
def test_a_wrong_area_is_named(aoi, error, message):
    with pytest.raises(error, match=message):
        aoi_window(aoi, GRID)


@pytest.mark.parametrize("west", [179.99, -180.01, -180])
def test_a_grid_across_the_antimeridian_is_warped_whole(tmp_path, write_tif, west):
    """The last source is a strip around the whole world."""
    step, width = (0.002, 10) if west != -180 else (0.002, 180_000)
    longitudes = (west + step * (np.arange(width) + 0.5)) % 360
    values = np.tile(np.where(longitudes < 180, 1000, 2000).astype("u2"), (10, 1))
    path = write_tif(tmp_path / "fiji.tif", values, crs=LON_LAT, transform=Affine(step, 0, west, 0, -step, -16.79))
    x, y = transform_bounds(LON_LAT, "EPSG:32760", 180, -16.8, 180, -16.8)[:2]
    grid = Grid(96, 96, Affine(10, 0, x - 480, 0, -10, y + 480), CRS.from_epsg(32760))
    block = whole(align(open_scene(path), grid))
    assert block.valid.mean() > (0.6 if west == -180 else 0.999) and block.valid[0, :, [0, -1]].all()
    assert (block.values[0, :, 0] == 1000).all() and (block.values[0, :, -1] == 2000).all()
    assert aoi_window("179.999,-16.801,-179.999,-16.799", grid).shape == pytest.approx((23, 22), abs=2)
