import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from msi_fill.core.bands import Band
from msi_fill.core.grid import Window
from msi_fill.core.patch import Reason
from msi_fill.core.result import Filled, SelfCheck, Summary
from msi_fill.output import pictures
from msi_fill.output.pictures import figure
from msi_fill.output.report import Report

MARKUP = '<img src=x onerror="document.title=1"></title>{{ 7*7 }}$\\frac$'
BANDS = [Band(MARKUP, "blue"), Band("B03", "green"), Band("B04", "red"), Band("B08", "nir"), Band("B12", "swir22")]
SUMMARY = Summary(
    scene=MARKUP,
    method="linear",
    settings={"edge-guided.prompt": MARKUP, "edge-guided.edge_source": "https://example.org/edges.tif?sig=SECRET"},
    seed=0,
    histories=["past.tif"],
    dropped={"other.tif": "it misses the scene"},
    radiometry={"past.tif": "DN / 10000"},
    shifts={"past.tif": (1, -2)},
    self_check=SelfCheck(123.4, 0.8, 400.0, 0.7, {band.name: 50.0 + i for i, band in enumerate(BANDS)}, {}),
    warnings=[MARKUP],
    tags={},
    counts=Counter(pixels=1000, filled=300, cloud=300),
)


@pytest.fixture(scope="module")
def filled(place):
    before, after = (values[[1, 2, 3, 7, 12]] for values in (place.scene, place.truth))
    quality = np.stack(
        [place.mask, place.mask * after[0] / 10, place.mask * Reason.CLOUD, *[0 * place.mask] * 2]
    ).astype(np.float32)
    return Filled(Window(0, 0, *place.mask.shape), after, np.ones(after.shape, bool), quality, Counter(), before)


def page_of(filled, summary=SUMMARY, bands=BANDS):
    report = Report(filled.window.shape, bands)
    report.add(filled)
    return report.html(summary)


def test_thumbnails_are_the_same_however_the_windows_fall(filled, monkeypatch):
    monkeypatch.setattr(pictures, "SIDE", 20)
    thumbnails = pictures.Thumbnails(filled.window.shape, BANDS)
    for window in filled.window.tiles(31):
        thumbnails.add(window, *(a[:, *window.within()] for a in (filled.before, filled.values, filled.quality)))
    assert (thumbnails.after == filled.values[:, ::5, ::5]).all()
    assert (thumbnails.before == filled.before[:, ::5, ::5]).all()
    assert (thumbnails.quality == filled.quality[:, ::5, ::5]).all()


def test_a_whole_tiles_page_is_small(filled):
    report = Report((10980, 10980), BANDS)
    rng = np.random.default_rng(0)
    for layers, source in [("before", filled.before), ("after", filled.values), ("quality", filled.quality)]:
        kept = getattr(report.thumbnails, layers)
        kept[:] = source[:, *rng.integers(96, size=(2, *kept.shape[1:]))]  # noise, the worst to compress
        assert kept.nbytes < 25e6
    assert len(report.html(SUMMARY)) < 5e6


@pytest.mark.parametrize("count", [1, 3])
def test_unnamed_bands_and_a_run_without_estimates_still_get_a_page(filled, count):
    blank = np.full_like(filled.values[:count], np.nan, np.float32)
    bare = replace(filled, values=blank, before=blank, valid=filled.valid[:count], quality=filled.quality.copy())
    bare.quality[1] = np.nan
    page = page_of(bare, replace(SUMMARY, self_check=None), [Band(str(index)) for index in range(count)])
    assert "No estimate" in page
    assert "no self-check" in page


def test_a_links_token_stays_out_of_the_page(filled):
    page = page_of(filled)
    assert "edges.tif" in page
    assert "SECRET" not in page


def test_the_figure_draws_the_reports_panels(filled, tmp_path):
    rmse = SUMMARY.self_check.band_rmse
    drawing = figure(filled.values, filled.quality, BANDS, before=filled.before, band_rmse=rmse)
    drawing.savefig(tmp_path / "figure.png")
    titles = [axes.get_title().split(" (")[0] for axes in drawing.axes]
    views = [f"{view}, {state}" for view in ("True colour", "SWIR") for state in ("before", "filled")]
    assert titles == [*views, "Gaps", "Expected error", "Error by band"]
    assert len(figure(filled.values, None, BANDS).axes) == 2


def test_the_page_works_in_a_browser(filled, tmp_path):
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    path = tmp_path / "report.html"
    path.write_text(page_of(filled), encoding="utf-8")
    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda message: errors.append(message.text))
        page.goto(path.as_uri())

        assert page.title().startswith(MARKUP)
        assert page.inner_text("h1") == page.inner_text(".warning") == page.inner_text("#bands th") == MARKUP
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [96] * 6
        assert "30.0%" in page.inner_text(".figures")

        slider = page.locator(".slider").first
        half = slider.screenshot()
        slider.click(position={"x": 5, "y": 100})
        assert slider.screenshot() != half
        assert int(page.locator(".slider input").last.input_value()) < 5
    assert not errors
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
