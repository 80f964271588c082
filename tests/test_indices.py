"""Indices and field means: their values, their bounds, and the objects that they work on."""

import json
from pathlib import Path

import numpy as np
import pytest
import rioxarray
from rasterio.warp import transform_geom
from scipy.ndimage import gaussian_filter
from scipy.sparse import csr_array
from test_accessor import labelled, refusing_to_compute

import msi_fill
from msi_fill.core.result import OutputBand, SelfCheck, Summary
from msi_fill.demo.synthetic import CRS, TRANSFORM
from msi_fill.errors import InputError, UsageError
from msi_fill.quality import indices

QUICK = {"method": "linear", "no_clouds": True, "quiet": True}


@pytest.fixture(scope="module")
def filled(place):
    return labelled(place.scene).msi.fill(labelled(place.history), place.mask, **QUICK)


def difference(values, first, second):
    return (values[first] - values[second].astype(float)) / (values[first] + values[second].astype(float))


def box(left, top, right, bottom):
    ring = [TRANSFORM @ corner for corner in [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]]
    return {"type": "Polygon", "coordinates": [ring]}


@pytest.mark.parametrize(
    ("name", "bands", "pair"),
    [
        ("ndvi", None, (7, 3)),
        ("NDWI", None, (2, 7)),
        ("ndmi", None, (7, 11)),
        ("nbr", None, (7, 12)),
        ("ndre", ["nir08", "B5"], (8, 4)),
    ],
)
def test_an_index_has_its_formula_and_a_bound_that_holds(filled, place, name, bands, pair):
    found = filled.msi.index(name, bands)
    assert list(found) == [name, "error90"] and found.rio.crs == CRS
    np.testing.assert_allclose(found[name], difference(filled.values, *pair), atol=1e-6)
    assert not found.error90.values[~place.mask].any()
    within = abs(found[name] - difference(place.truth, *pair)) <= found.error90
    assert 0.75 < within.values[place.mask].mean() < 0.99


@pytest.mark.parametrize("correlation", [-0.8, 0, 0.95])
def test_bounds_follow_how_errors_go_together(correlation):
    rng = np.random.default_rng(0)
    noise = gaussian_filter(rng.normal(size=(2, 400, 400)), (0, 3, 3))
    errors = np.tensordot(np.linalg.cholesky([[1, correlation], [correlation, 1]]), noise / noise.std(), 1)
    together = indices.error_correlations([(np.ones((400, 400), bool), errors.reshape(2, -1).T)], ["a", "b"])
    check = SelfCheck(0, 0, 0, 0, {}, {"a": 1.645, "b": 1.645}, **together)
    bands = [OutputBand(name, scale=1e-4, is_reflectance=True) for name in "ab"]
    summary = Summary("", "", {}, 0, [], {}, {}, {}, check, [], {}, bands=bands)
    values = np.array([3000, 2000])[:, None, None] + 50 * errors
    index, bound = indices.normalised_difference(*values, np.full((400, 400), 50), indices.Pair.of(summary, "ab"))
    assert 0.85 < np.mean(abs(index - 0.2) <= bound) < 0.94

    fields = (np.arange(400)[:, None] // 16 * 25 + np.arange(400) // 16).ravel()
    coverage = csr_array((np.ones(len(fields)), (fields, np.arange(len(fields)))))
    mean, error90, *_ = indices.field_statistics(index, bound, bound > 0, coverage, summary)
    assert 0.85 < np.mean(abs(mean - 0.2) <= error90) < 0.98 and error90.mean() < 0.8 * bound.mean()


def test_a_reopened_file_gives_the_same_index_with_its_undeclared_offset_removed(filled, place, tmp_path, write_tif):
    scene, history = (write_tif(tmp_path / f"{name}.tif", getattr(place, name) + 1000) for name in ("scene", "history"))
    output = msi_fill.fill_file(scene, history, write_tif(tmp_path / "mask.tif", place.mask), **QUICK).output
    expected = filled.msi.index().isel(x=slice(20, 70))
    opened = rioxarray.open_rasterio(output)
    for reopened in (msi_fill.open_filled(output), opened, opened.sel(band=[8, 4])):
        found = reopened.isel(x=slice(20, 70)).msi.index()
        np.testing.assert_allclose(found.ndvi, expected.ndvi, atol=2e-3)
        np.testing.assert_allclose(found.error90, expected.error90, rtol=0.1)
    output.with_suffix(".quality.tif").unlink()
    with pytest.raises(InputError, match="keep the quality file"):
        msi_fill.open_filled(output)


def test_unnamed_bands_go_by_their_place_among_all_that_were_written(place, tmp_path, write_tif):
    layers = np.concatenate([place.scl[-1:], place.scene[[1, 2, 3, 7]]])
    scene, mask = write_tif(tmp_path / "scene.tif", layers), write_tif(tmp_path / "mask.tif", place.mask)
    outcome = msi_fill.fill_file(scene, mask=mask, bands="SCL,B02,B03,B04,B08", **QUICK)
    assert "SCL still says cloud" in outcome.summary.notes[-1]
    opened = rioxarray.open_rasterio(outcome.output)
    for reopened in (opened, msi_fill.open_filled(outcome.output)):
        found = reopened.msi.index().ndvi.values
        np.testing.assert_allclose(found[~place.mask], difference(layers, 4, 3)[~place.mask], atol=1e-6)


def test_a_lazy_fill_gives_a_lazy_index_in_any_layout(filled, place):
    with refusing_to_compute():
        scene = labelled(place.scene).to_dataset("band").transpose("x", "y").chunk()
        lazy = scene.msi.fill(labelled(place.history), place.mask.T, **QUICK).msi.index()
    np.testing.assert_array_equal(lazy.error90.transpose("y", "x"), filled.msi.index().error90)


def test_what_cannot_be_indexed_says_why(filled):
    for ask, why in (
        (lambda: filled.msi.index("evi"), "no index evi"),
        (lambda: filled.msi.index("x1", ["B04", "red"]), "two different bands"),
        (lambda: filled.msi.index("x1", ["B04", "B99"]), "needs B04 and B99"),
        (lambda: filled.sel(band=["B04", "B03"]).msi.index(), "B08, which can't be found"),
        (lambda: filled.msi.without_quality().msi.index(), "no quality"),
    ):
        with pytest.raises(UsageError, match=why):
            ask()


def test_an_output_of_format_1_opens_but_has_no_index():
    [path, *_] = sorted(Path(__file__).parent.glob("released/0.1.0/**/*.quality.tif"))
    reopened = msi_fill.open_filled(str(path).replace(".quality", ""))
    assert reopened.msi.summary.counts["filled"] == (reopened.msi.quality.source % 3 > 0).sum()
    with pytest.raises(UsageError, match="fill it again"):
        reopened.msi.index()


def test_a_field_mean_counts_pixels_by_area_in_any_crs(filled, place, tmp_path):
    shapes = [box(10, 20, 40.5, 60), box(0, 0, 96, 96), box(200, 200, 210, 210)]
    features = [
        {"type": "Feature", "properties": {"name": name}, "geometry": transform_geom(CRS, "OGC:CRS84", shape)}
        for name, shape in zip("ABC", shapes, strict=True)
    ]
    (tmp_path / "farm.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    means, pixels = filled.msi.field_means(tmp_path / "farm.geojson", key="name"), filled.msi.index()
    weights = np.r_[np.ones(30), 0.5]
    assert list(means.field) == list("ABC") and np.isnan(means.ndvi[2])
    assert means.ndvi[0] == pytest.approx(np.average(pixels.ndvi[20:60, 10:41].mean("y"), weights=weights), abs=1e-5)
    assert means.filled[1] == pytest.approx(place.mask.mean(), abs=1e-4)
    assert 0 < means.error90[1] < pixels.error90.mean() / 1.5
    south_up = filled.isel(y=slice(None, None, -1)).msi.field_means(shapes)
    np.testing.assert_allclose(south_up.to_array(), means.to_array(), atol=1e-5)


def test_a_field_mean_leaves_out_empty_pixels(place):
    partial = labelled(place.scene).msi.fill(labelled(place.history), place.mask, max_error=1, **QUICK)
    [mean] = partial.msi.field_means(box(0, 0, 96, 96)).to_dataframe().itertuples()
    assert mean.ndvi == pytest.approx(difference(place.scene, 7, 3)[~place.mask].mean(), abs=1e-6)
    assert (mean.error90, mean.filled, mean.empty) == (0, 0, pytest.approx(place.mask.mean()))


@pytest.mark.parametrize(
    "fields", ["absent.geojson", [], 7, {"type": "Point", "coordinates": [0, 0]}, [box(200, 200, 210, 210)]]
)
def test_fields_that_cannot_be_used_are_refused(filled, fields):
    with pytest.raises(InputError, match="field"):
        filled.msi.field_means(fields)
