"""Self-contained HTML pages: one about a fill, and one about a series."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import jinja2
import numpy as np
from scipy.sparse import csr_array

from msi_fill.core.grid import Window
from msi_fill.core.naming import redact
from msi_fill.core.patch import Source
from msi_fill.core.result import Filled, OutputBand, Summary, date_labels
from msi_fill.output.pictures import OUTLINES, Thumbnails, fixed_stretch, number
from msi_fill.quality import indices

JPEG = [cv2.IMWRITE_JPEG_QUALITY, 82]
LOSSLESS_PIXELS = 400 * 400
INSETS, INSET_SIDE = 3, 256
SERIES_SIDE = 512
PLOTS, PLOT_SIDE = 3, 8  # the NDVI curves are of 3 x 3 squares of 8 x 8 pixels


def _gather(thumbnails: Thumbnails, filled: Filled, area: Window) -> None:
    """Add what a window holds of the `area` that the thumbnails show."""
    part = filled.window.clipped(area)
    if part.is_empty:
        return
    cut = part.within(filled.window)
    before = filled.before[:, *cut] if filled.before.size else None
    values, quality, valid = (array[:, *cut] for array in (filled.values, filled.quality, filled.valid))
    history = filled.history.crop(*cut) if filled.history else None
    thumbnails.add(part.moved(-area.top, -area.left), before, values, quality, valid, history)


class Report:
    """Takes each window as it streams by, and keeps only thumbnails and a few insets."""

    def __init__(self, shape: tuple[int, int], bands: Sequence[OutputBand]) -> None:
        self.shape, self.bands = shape, bands
        self.thumbnails = Thumbnails(shape, bands)
        self.insets: list[tuple[int, Window, Thumbnails]] = []

    def add(self, filled: Filled) -> None:
        _gather(self.thumbnails, filled, Window(0, 0, *self.shape))
        if self.thumbnails.step == 1:
            return
        source = filled.layer("source")

        def interest(square: Window) -> int:
            """Seams and colour casts show where filled and observed ground meet."""
            part = source[square.within(filled.window)]
            observed, empty = np.count_nonzero(part == Source.OBSERVED), np.count_nonzero(part == Source.EMPTY)
            return int(min(observed + part.size // 8, part.size - observed - empty))

        square = max(filled.window.tiles(INSET_SIDE), key=interest)
        if score := interest(square):
            inset = Thumbnails(square.shape, self.bands)
            _gather(inset, filled, square)
            self.insets = sorted([*self.insets, (score, square, inset)], key=lambda each: each[:2])[-INSETS:]

    def html(self, summary: Summary) -> str:
        thumbnails = self.thumbnails
        return _render(
            "report.html",
            subject="refusal" if summary.refusal else "fill",
            summary=summary,
            shape=self.shape,
            step=thumbnails.step,
            unit=_unit(self.bands),
            comparisons=thumbnails.comparisons(),
            outline=thumbnails.outline(),
            maps=thumbnails.maps(refused=bool(summary.refusal)),
            insets=[(square, inset.comparisons(thumbnails)[0], inset.outline()) for _, square, inset in self.insets],
        )


@dataclass(frozen=True)
class Frame:
    """What the series' page keeps of a date. The pictures are data URLs."""

    summary: Summary
    shape: tuple[int, int]
    before: str | None
    after: str
    outline: str
    ndvi: np.ndarray  # (4, plot), as `indices.field_statistics` gives; NaN without the bands


def _plots(shape: tuple[int, int]) -> list[Window]:
    rows, columns = ((np.arange(PLOTS) + 0.5) * side / PLOTS for side in shape)
    squares = (Window(int(row), int(column), int(row), int(column)) for row in rows for column in columns)
    return [square.grown(PLOT_SIDE // 2).clipped(Window(0, 0, *shape)) for square in squares]


class FrameMaker:
    """Takes each window of one date of a series."""

    def __init__(self, shape: tuple[int, int], bands: Sequence[OutputBand]) -> None:
        self.shape, self.bands = shape, bands
        self.thumbnails = Thumbnails(shape, bands, SERIES_SIDE)
        roles = [band.role for band in bands]
        wanted = indices.roles_of("ndvi", roles)
        self._pair = [roles.index(role) for role in wanted] if set(wanted) <= set(roles) else []
        self._plots = _plots(shape)
        self._pixels = np.full((4, len(self._plots), PLOT_SIDE, PLOT_SIDE), np.nan, np.float32)
        self._has_before = False

    def add(self, filled: Filled) -> None:
        _gather(self.thumbnails, filled, Window(0, 0, *self.shape))
        self._has_before = bool(filled.before.size)
        for place, plot in enumerate(self._plots if self._pair else ()):
            if not (part := plot.clipped(filled.window)).is_empty:
                cut = part.within(filled.window)
                source, error90 = filled.layer("source")[cut], filled.layer("error90")[cut]
                known = filled.valid[self._pair, *cut] & (source != Source.EMPTY)
                values = np.where(known, filled.values[self._pair, *cut], np.nan)
                self._pixels[:, place, *part.within(plot)] = [*values, error90, source]

    def frame(self, summary: Summary) -> Frame:
        title, places = next(iter(self.thumbnails.views.items()))
        before, after = (
            _address(np.dstack(list(fixed_stretch(values, self.bands, places))), lossless_pixels=128 * 128)
            for values in self.thumbnails.layers(title)[:2]
        )
        ndvi = np.full((4, len(self._plots)), np.nan)
        if self._pair:
            first, second, error90, source = self._pixels
            pair = indices.Pair.of(summary, [self.bands[place].name for place in self._pair])
            coverage = csr_array(np.eye(len(self._plots)).repeat(PLOT_SIDE**2, axis=1))
            pixels = indices.normalised_difference(first, second, error90, pair)
            ndvi = indices.field_statistics(*pixels, source > 0, coverage, summary)
        outline = _address(self.thumbnails.outline().pixels)
        return Frame(summary, self.shape, before if self._has_before else None, after, outline, ndvi)


def frame_of(summary: Summary, shape: tuple[int, int], windows: Iterable[Filled]) -> Frame:
    maker = FrameMaker(shape, summary.bands)
    for filled in windows:
        maker.add(filled)
    return maker.frame(summary)


def series_page(title: str, frames: Sequence[Frame], subject: str) -> str:
    """A date slider, a strip of all dates, and NDVI curves with their bounds. A rerun knows it by its `subject`."""
    frames = sorted(frames, key=lambda frame: frame.summary.time or "")
    summaries = [frame.summary for frame in frames]
    times = np.arange(len(frames), dtype=float)
    if all(summary.time for summary in summaries):
        times = np.array([summary.time for summary in summaries], "M8[s]").astype(float)
    across = (100 * (times - times[0]) / (np.ptp(times) or 1)).round(2)
    ndvi = np.array([frame.ndvi for frame in frames]).round(3)
    lowest = np.nanmin(ndvi[:, 0], initial=0)
    return _render(
        "series.html",
        title=title,
        subject=subject,
        frames=frames,
        labels=date_labels(summaries),
        shape=frames[0].shape,
        unit=_unit(summaries[0].bands),
        legend=OUTLINES,
        across=across.tolist(),
        bottom=float(np.floor(4 * lowest) / 4),
        plots=list(zip(_plots(frames[0].shape), [_curve(across, *each[:3]) for each in ndvi.T], strict=True)),
        has_ndvi=np.isfinite(ndvi[:, 0]).any(),
    )


def _curve(across: np.ndarray, mean: np.ndarray, bound: np.ndarray, filled: np.ndarray) -> list[list[list[float]]]:
    """The runs of dates that have a value, each a list of [x, mean, bound, filled share]."""
    points = np.column_stack([across, mean, np.nan_to_num(bound), filled])
    runs = np.split(points, np.flatnonzero(np.isnan(mean)))
    return [known.tolist() for run in runs if len(known := run[np.isfinite(run[:, 1])])]


def _unit(bands: Sequence[OutputBand]) -> tuple[str, str]:
    """The unit of errors, in short and in full."""
    band = next((band for band in bands if band.is_reflectance), None)
    if band is None:
        return "", "the scene's own units"
    if band.scale == 1:
        return "", "reflectance"
    return "DN", f"DN, where 1 DN is a reflectance of {band.scale:g}"


def _render(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("msi_fill.output", "")
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    templates.filters |= {"address": _address, "number": number, "redact": redact}
    return templates.get_template(template).render(**values)


def _address(pixels: np.ndarray, lossless_pixels: int = LOSSLESS_PIXELS) -> str:
    """An RGB or RGBA picture as a data URL."""
    is_clear = pixels.shape[2] == 4
    kind, settings = "jpeg", JPEG
    if is_clear or pixels[..., 0].size <= lossless_pixels:
        kind, settings = "png", [cv2.IMWRITE_PNG_COMPRESSION, 4]
    reordered = cv2.cvtColor(pixels, cv2.COLOR_RGBA2BGRA if is_clear else cv2.COLOR_RGB2BGR)
    return f"data:image/{kind};base64,{b64encode(cv2.imencode(f'.{kind}', reordered, settings)[1].tobytes()).decode()}"
