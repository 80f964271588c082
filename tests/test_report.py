import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from msi_fill.core.grid import Window
from msi_fill.core.patch import Image, Reason, Source
from msi_fill.core.result import Filled, OutputBand, SelfCheck, Summary, count_pixels, table
from msi_fill.output import pictures
from msi_fill.output.pictures import figure
from msi_fill.output.report import Report, frame_of, series_page

MARKUP = '<img src=x onerror="document.title=1"></title>{{ 7*7 }}$\\frac$'
ROLES = {MARKUP: "blue", "B03": "green", "B04": "red", "B08": "nir", "B12": "swir22"}
BANDS = [OutputBand(name, role, scale=1e-4, is_reflectance=True) for name, role in ROLES.items()]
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
    bands=BANDS,
)


@pytest.fixture(scope="module")
def filled(place):
    before, after = (values[[1, 2, 3, 7, 12]] for values in (place.scene, place.truth))
    quality = np.stack(
        [place.mask, place.mask * after[0] / 10, place.mask * Reason.CLOUD, *[0 * place.mask] * 2]
    ).astype(np.float32)
    history = Image(place.history[[7, 3, 2, 1, 12]] / 1e4, after > 0, ("nir", "red", "green", "blue", "swir22"))
    return Filled(
        Window(0, 0, *place.mask.shape), after, np.ones(after.shape, bool), quality, Counter(), before, {}, history
    )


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
    page = page_of(bare, replace(SUMMARY, self_check=None), [OutputBand(str(index)) for index in range(count)])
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


def test_the_history_is_shown_by_role_in_the_scenes_encoding(filled, place):
    report = Report(filled.window.shape, BANDS)
    report.add(filled)
    np.testing.assert_allclose(report.thumbnails.history, place.history[[1, 2, 3, 7, 12]], rtol=1e-6)


def test_a_large_scene_gets_insets_at_full_resolution_where_it_was_filled(filled, monkeypatch):
    monkeypatch.setattr(pictures, "SIDE", 20)
    monkeypatch.setattr("msi_fill.output.report.INSET_SIDE", 16)
    report = Report(filled.window.shape, BANDS)
    for window in filled.window.tiles(32):
        parts = {name: getattr(filled, name)[:, *window.within()] for name in ("values", "valid", "quality", "before")}
        report.add(replace(filled, window=window, history=filled.history.crop(*window.within()), **parts))
    assert len(report.insets) == 3
    for _, square, inset in report.insets:
        assert (inset.after == filled.values[:, *square.within()]).all() and 0.2 < inset.quality[0].mean() < 0.8
    assert report.html(SUMMARY).count('alt="Inset') == 9


def test_corrected_interpolated_and_conflicting_pixels_are_counted_told_and_drawn(filled):
    quality = np.zeros_like(filled.quality)
    quality[0, :24], quality[0, 24:72], quality[2, :72], quality[4, 60:72] = Source.CORRECTED, 5, Reason.CLOUD, 1
    summary = replace(SUMMARY, bands=[*BANDS, OutputBand("SCL", "scl", False)], time="2024-06-01T10:00")
    summary = summary.finished(count_pixels(*quality[::2]))
    text = "\n".join(summary.lines())
    for words in ("filled 75%", "on 25% the ground showed", "50% comes from other dates", "(12.5%) are in conflict"):
        assert words in text
    assert "views before and after disagree" in summary.warnings[-1] and "SCL still says cloud" in summary.notes[-1]
    assert table([summary])[1].split()[:5] == ["2024-06-01", "75%", "25%", "50%", "12.5%"]
    assert Summary.from_dict(summary.to_dict()).lines() == summary.lines()
    report = Report(filled.window.shape, BANDS)
    report.add(replace(filled, quality=quality))
    assert list(report.thumbnails.maps()[0].legend) == ["Observed", "Corrected", "From other dates alone", "Conflict"]
    assert list(report.thumbnails.outline().legend) == ["Filled", "Corrected"]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, which may fetch nothing and raise no error."""
    path, page, requests, errors = tmp_path / "report.html", browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text))

    def opened(html):
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield opened
    assert not errors
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]


def test_the_page_works_in_a_browser(filled, show):
    page = show(page_of(filled))
    assert page.title().startswith(MARKUP)
    assert page.inner_text("h1") == page.inner_text(".warning") == page.inner_text("#bands th") == MARKUP
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [96] * 8
    assert "30.0%" in page.inner_text(".figures") and "123 DN" in page.inner_text(".figures")

    slider = page.locator(".slider").first
    half = slider.screenshot()
    page.uncheck("#outlines")
    assert (plain := slider.screenshot()) != half
    slider.click(position={"x": 5, "y": 100})
    assert slider.screenshot() != plain
    assert int(page.locator(".slider input").last.input_value()) < 5


def test_the_series_page_works_in_a_browser(filled, show):
    frames = [
        frame_of(replace(SUMMARY, time=f"2024-06-{day}"), (96, 96), [replace(filled, values=filled.values + 20 * day)])
        for day in (30, 10, 15)
    ]
    page = show(series_page(MARKUP, frames, "cube"))
    assert (
        page.inner_text("h1") == MARKUP and MARKUP in page.inner_text("#dates") and MARKUP in page.inner_text("#facts")
    )
    assert page.locator("#strip button").all_inner_texts() == ["2024-06-10", "2024-06-15", "2024-06-30"]
    first, cursor = page.get_attribute("#after", "src"), page.get_attribute(".now", "x1")
    page.press("#date", "ArrowRight")
    assert page.inner_text("#label") == "2024-06-15" and page.get_attribute("#after", "src") != first
    assert page.get_attribute(".now", "x1") != cursor
    page.locator("#strip button").last.click()
    assert page.input_value("#date") == "2"

    red, nir = filled.values[2:4, 12:20, 12:20] + 200.0
    dots = page.locator(".curves circle title").all_text_contents()
    assert len(dots) == 27 and any("±" in dot for dot in dots)
    assert float(dots[0].split()[0]) == pytest.approx(((nir - red) / (nir + red)).mean(), abs=1e-3)
