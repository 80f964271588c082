"""The pictures of a fill, shared by the HTML report and the notebook figure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from msi_fill.core.bands import RGB, Band
from msi_fill.core.grid import Window
from msi_fill.core.patch import Reason, Source
from msi_fill.core.result import QUALITY_LAYERS

SIDE = 1000  # the longest side of a thumbnail
# After true colour, the first of these whose bands the scene has.
INFRARED_VIEWS = (
    ("SWIR", ("swir22", "nir", "red")),
    ("SWIR", ("swir22", "nir08", "red")),
    ("SWIR", ("swir16", "nir", "red")),
    ("Near infrared", ("nir", "red", "green")),
)
OBSERVED, NOT_ESTIMATED = "#e9ecef", "#8d99a6"
REASONS = {
    Reason.CLOUD: ("Cloud", "#56b4e9"),
    Reason.SHADOW: ("Shadow", "#00588c"),
    Reason.MASK: ("Mask", "#009e73"),
    Reason.NODATA: ("Nodata", "#e69f00"),
}
EMPTY, OUTSIDE = "#d6336c", "#212529"


@dataclass(frozen=True)
class Comparison:
    """The scene before and after, as uint8 (y, x, RGB) under one stretch."""

    title: str
    bands: str
    before: np.ndarray
    after: np.ndarray


@dataclass(frozen=True)
class Map:
    title: str
    pixels: np.ndarray  # uint8 (y, x, RGB)
    legend: dict[str, str]  # label: colour


class Thumbnails:
    """Every `step`th pixel of the bands that are shown, gathered a window at a time."""

    def __init__(self, shape: tuple[int, int], bands: Sequence[Band]) -> None:
        self.step = -(-max(shape) // SIDE)
        self.bands = bands
        self.views = _views(bands)
        self.shown = sorted({index for view in self.views.values() for index in view})
        height, width = (-(-length // self.step) for length in shape)
        self.before, self.after = np.full((2, len(self.shown), height, width), np.nan, np.float32)
        self.quality = np.zeros((len(QUALITY_LAYERS), height, width), np.float32)

    @np.errstate(over="ignore")  # a nodata value may be the largest float
    def add(self, window: Window, before: Any, after: Any, quality: Any, valid: Any = None) -> None:
        """Take in (band, y, x) arrays, NumPy or Dask. Any but `after` may be None."""
        picked = np.s_[:, -window.top % self.step :: self.step, -window.left % self.step :: self.step]
        place = (slice(None), *Window(*(-(-edge // self.step) for edge in window)).within())
        self.after[place] = after[picked][self.shown]
        if before is not None:
            self.before[place] = before[picked][self.shown]
        if valid is not None:
            self.after[place][~np.asarray(valid[picked][self.shown])] = np.nan
        if quality is not None:
            self.quality[place] = quality[picked]

    def comparisons(self) -> list[Comparison]:
        comparisons = []
        for title, view in self.views.items():
            layers = [self.shown.index(index) for index in view]
            after = np.where(self._layer("source") == Source.EMPTY, np.nan, self.after[layers])
            black, span = _stretch(after, balanced=title == "True colour")
            names = ", ".join(dict.fromkeys(self.bands[index].name for index in view))
            pictures = (_picture(values, black, span) for values in (self.before[layers], after))
            comparisons.append(Comparison(title, names, *pictures))
        return comparisons

    def maps(self) -> list[Map]:
        return [self._gap_map(), self._error_map()]

    def _layer(self, name: str) -> np.ndarray:
        return self.quality[QUALITY_LAYERS.index(name)]

    def _gap_map(self) -> Map:
        source, reason = self._layer("source"), self._layer("reason")
        empty, outside = source == Source.EMPTY, reason == Reason.OUTSIDE
        classes = [("Observed", OBSERVED, source == Source.OBSERVED)]
        classes += [(label, colour, (reason == why) & ~empty) for why, (label, colour) in REASONS.items()]
        classes += [("Left empty", EMPTY, empty & ~outside), ("Outside the footprint", OUTSIDE, outside)]
        pixels = np.zeros((*source.shape, 3), np.uint8)
        return Map("Gaps", pixels, _paint(pixels, classes))

    def _error_map(self) -> Map:
        error, observed = self._layer("error90"), self._layer("source") == Source.OBSERVED
        estimated = np.isfinite(error) & ~observed
        pixels, legend = np.zeros((*error.shape, 3), np.uint8), {}
        if estimated.any():
            top = float(np.percentile(error[estimated], 99)) or 1.0
            pixels = _heat(np.where(estimated, error / top, 0))
            ticks = np.linspace(0.2, 1, 5)
            colours = _heat(ticks[None])[0]
            legend = {number(top * tick): "#" + bytes(rgb).hex() for tick, rgb in zip(ticks, colours, strict=True)}
        classes = [("Observed", OBSERVED, observed), ("No estimate", NOT_ESTIMATED, ~observed & ~estimated)]
        return Map("Expected error (error90)", pixels, _paint(pixels, classes) | legend)


def number(value: float) -> str:
    """Three significant digits, for DN and for reflectance alike."""
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _views(bands: Sequence[Band]) -> dict[str, list[int]]:
    index = {band.role: position for position, band in enumerate(bands)}
    infrared = [view for view in INFRARED_VIEWS if index.keys() >= set(view[1])]
    views = [view for view in [("True colour", RGB), *infrared[:1]] if index.keys() >= set(view[1])]
    spectral = [position for position, band in enumerate(bands) if band.spectral] or [0]
    fallback = {"False colour": spectral[:3]} if len(spectral) >= 3 else {"Grey": spectral[:1] * 3}
    return {title: [index[role] for role in roles] for title, roles in views} or fallback


def _stretch(values: np.ndarray, balanced: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each band's black and span. Taking off its own black removes the air's blue glow from true colour."""
    ground = values[:, np.isfinite(values).all(axis=0)]
    dark, light = np.percentile(ground, (1, 98), axis=1) if ground.size else (np.zeros(3), np.ones(3))
    span = np.full(3, (light - dark).max()) if balanced else light - dark
    span = np.where(span > 0, span, 1)
    return (dark - 0.1 * span)[:, None, None], span[:, None, None]


@np.errstate(over="ignore")
def _picture(values: np.ndarray, black: np.ndarray, span: np.ndarray) -> np.ndarray:
    # The soft shoulder keeps the texture of clouds, which are several times brighter than the ground.
    tone = 1 - np.exp(-1.25 * np.maximum(np.nan_to_num((values - black) / span), 0))
    return np.ascontiguousarray((255 * tone).round().astype(np.uint8).transpose(1, 2, 0))


def _heat(share: np.ndarray) -> np.ndarray:
    """From pale yellow at 0 to dark purple at 1."""
    levels = (255 - 225 * np.clip(share, 0, 1)).astype(np.uint8)
    return cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB)


def _paint(pixels: np.ndarray, classes: Sequence[tuple[str, str, np.ndarray]]) -> dict[str, str]:
    """Colour each class in, and give the legend of those that occur."""
    for _, colour, where in classes:
        pixels[where] = tuple(bytes.fromhex(colour[1:]))
    return {label: colour for label, colour, where in classes if where.any()}


PANEL_INCHES = 4


def figure(
    after: Any, quality: Any, bands: Sequence[Band], *, before: Any = None, band_rmse: Mapping[str, float] | None = None
) -> Figure:
    """Draw a fill. The arrays are (band, y, x), NumPy or Dask; what is None is left out."""
    thumbnails = Thumbnails(after.shape[1:], bands)
    thumbnails.add(Window(0, 0, *after.shape[1:]), before, after, quality)
    views = thumbnails.comparisons()
    rows = [[Map(f"{view.title}, filled ({view.bands})", view.after, {}) for view in views]]
    if before is not None:
        rows.insert(0, [Map(f"{view.title}, before", view.before, {}) for view in views])
    columns = [list(column) for column in zip(*rows, strict=True)]
    if quality is not None:
        columns.append(thumbnails.maps())

    depth = max(map(len, columns))
    heights = [1.0] * depth + [0.5] * bool(band_rmse)
    drawing = plt.figure(figsize=(PANEL_INCHES * len(columns), PANEL_INCHES * sum(heights)), layout="constrained")
    plt.close(drawing)  # or a notebook shows it twice
    cells = drawing.add_gridspec(len(heights), len(columns), height_ratios=heights)
    for across, column in enumerate(columns):
        for down, panel in enumerate(column):
            draw(drawing.add_subplot(cells[down, across]), panel)
    if band_rmse:
        _draw_bars(drawing.add_subplot(cells[depth, :]), band_rmse)
    return drawing


def draw(axes: Axes, panel: Map) -> None:
    axes.imshow(panel.pixels)
    axes.set_title(panel.title, parse_math=False)
    axes.set_axis_off()
    if panel.legend:
        keys = [Patch(color=colour, label=label) for label, colour in panel.legend.items()]
        axes.legend(handles=keys, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")


def _draw_bars(axes: Axes, band_rmse: Mapping[str, float]) -> None:
    axes.bar(range(len(band_rmse)), list(band_rmse.values()))
    axes.set_xticks(range(len(band_rmse)), list(band_rmse), parse_math=False)
    axes.set_title("Error by band (RMSE on hidden clear pixels)")
    axes.spines[["top", "right"]].set_visible(False)
