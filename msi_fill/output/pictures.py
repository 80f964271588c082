"""The pictures of a fill, shared by --picture, the HTML pages and the notebook figure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from msi_fill.core.bands import RGB, Band
from msi_fill.core.grid import Window
from msi_fill.core.patch import WHITE, Image, Reason, Source
from msi_fill.core.result import QUALITY_LAYERS, Filled, OutputBand
from msi_fill.errors import InputError

if TYPE_CHECKING:  # matplotlib is slow to import, and only `figure` needs it
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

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
SOURCES = {Source.CORRECTED: ("Corrected", "#f0e442"), Source.OTHER_DATES_ALONE: ("From other dates alone", "#b197fc")}
CONFLICT, EMPTY, OUTSIDE = "#d55e00", "#d6336c", "#212529"
OUTLINES = {"Filled": "#ff3df2", "Corrected": "#f0e442", "Left empty": "#00e5ff"}
OUTLINE_SIDE = 500  # a smaller picture's outline is drawn enlarged, to keep it thin
# What clear air adds to red, green and blue at the top of the atmosphere.
AIR = (0.015, 0.03, 0.055)


class TrueColour:
    """One fixed stretch of reflectance, so that dates, runs and neighbouring tiles all match."""

    def __init__(self, bands: Sequence[OutputBand]) -> None:
        roles = [band.role for band in bands]
        if not set(RGB) <= set(roles):
            raise InputError("--picture needs red, green and blue among the output's bands; name them with --bands")
        self._places, self._bands = [roles.index(role) for role in RGB], bands

    def __call__(self, filled: Filled) -> np.ndarray:
        """uint8 (RGB, y, x), with 0 for empty pixels alone."""
        seen = filled.valid[self._places].all(axis=0) & (filled.layer("reason") != Reason.OUTSIDE.value)
        return np.maximum(fixed_stretch(filled.values[self._places], self._bands, self._places), 1) * seen


@np.errstate(over="ignore", invalid="ignore")  # a nodata value may be the largest float
def fixed_stretch(values: np.ndarray, bands: Sequence[OutputBand], places: Sequence[int]) -> np.ndarray:
    """(3, y, x) stored values of the bands at these `places`, as uint8. NaN is black."""
    shown = [bands[place] for place in places]
    is_through_air = any(band.role == "cirrus" for band in bands) and [band.role for band in shown] == list(RGB)
    picture = np.empty(values.shape, np.uint8)
    for stored, band, air, tone in zip(values, shown, AIR, picture, strict=True):
        level = np.fmax(stored * np.float32(band.scale) + np.float32(band.offset - air * is_through_air), 0)
        # A gamma opens up dark forest, and the shoulder keeps the texture of desert and snow.
        level = np.tanh(3.6 * level) ** 0.65 if band.is_reflectance else np.minimum(level / WHITE, 1)
        tone[:] = 255 * level + 0.5
    return picture


@dataclass(frozen=True)
class Comparison:
    """The scene before and after, and its best history, as uint8 (y, x, RGB) under one stretch."""

    title: str
    bands: str
    before: np.ndarray
    after: np.ndarray
    history: np.ndarray | None


@dataclass(frozen=True)
class Map:
    title: str
    pixels: np.ndarray  # uint8 (y, x, RGB)
    legend: dict[str, str]  # label: colour


class Thumbnails:
    """Every `step`th pixel of the bands that are shown, gathered a window at a time."""

    def __init__(self, shape: tuple[int, int], bands: Sequence[Any], side: int | None = None) -> None:
        """`bands` are OutputBands, or Bands if no history is added."""
        self.step = -(-max(shape) // (side or SIDE))
        self.bands = bands
        self.views = _views(bands)
        self.shown = sorted({index for view in self.views.values() for index in view})
        height, width = (-(-length // self.step) for length in shape)
        self.before, self.after, self.history = np.full((3, len(self.shown), height, width), np.nan, np.float32)
        self.quality = np.zeros((len(QUALITY_LAYERS), height, width), np.float32)

    @np.errstate(over="ignore")  # a nodata value may be the largest float
    def add(
        self, window: Window, before: Any, after: Any, quality: Any, valid: Any = None, history: Image | None = None
    ) -> None:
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
        if history is not None:
            self._add_history(history.crop(*picked[1:]), self.history[place])

    def _add_history(self, history: Image, layers: np.ndarray) -> None:
        """In the scene's encoding, so that one stretch serves both."""
        spectral = [index for index, band in enumerate(self.bands) if band.spectral]
        for layer, index in zip(layers, self.shown, strict=True):
            band = self.bands[index]
            if band.role and band.role in history.roles:
                own = history.roles.index(band.role)
            elif not any(history.roles) and len(history.roles) == len(spectral) and index in spectral:
                own = spectral.index(index)
            else:
                continue
            layer[:] = np.where(history.known[own], (history.values[own] - band.offset) / band.scale, np.nan)

    def layers(self, title: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A view's three bands before, after and in the history."""
        layers = [self.shown.index(index) for index in self.views[title]]
        after = np.where(self._layer("source") == Source.EMPTY, np.nan, self.after[layers])
        return self.before[layers], after, self.history[layers]

    def comparisons(self, like: "Thumbnails | None" = None) -> list[Comparison]:
        """One for each view, under the stretch of this scene's ground, or that of the scene `like`."""
        comparisons = []
        for title, view in self.views.items():
            before, after, history = (like or self).layers(title)
            is_refused = np.isfinite(after).all(axis=0).mean() < 0.02
            ground = np.hstack([before, history]) if is_refused else after
            black, span = _stretch(ground, balanced=title == "True colour")
            names = ", ".join(dict.fromkeys(self.bands[index].name for index in view))
            pictures = [_picture(values, black, span) for values in self.layers(title)]
            has_history = np.isfinite(history).all(axis=0).any()
            comparisons.append(Comparison(title, names, pictures[0], pictures[1], pictures[2] if has_history else None))
        return comparisons

    def maps(self, refused: bool = False) -> list[Map]:
        return [self._gap_map(refused)] if refused else [self._gap_map(refused), self._error_map()]

    def outline(self) -> Map:
        """The rims of what was filled, corrected or left empty, as RGBA to lay over a picture."""
        zoom = -(-OUTLINE_SIDE // max(self.quality.shape[1:]))
        source = np.where(self._layer("reason") == Reason.OUTSIDE, 0, self._layer("source")).astype(np.uint8)
        source = source.repeat(zoom, axis=0).repeat(zoom, axis=1)
        corrected, empty = source == Source.CORRECTED.value, source == Source.EMPTY.value
        cross, width = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)), round(max(source.shape) / OUTLINE_SIDE)
        # Filled and corrected pixels mingle finely, so they share one rim. The map of the gaps tells them apart.
        estimated, left = (
            area & (cv2.erode(area.view(np.uint8), cross, iterations=width, borderValue=0) == 0)
            for area in ((source > 0) & ~empty, empty)
        )
        rims = zip(OUTLINES.items(), (estimated, estimated & corrected, left), strict=True)
        pixels = np.zeros((*source.shape, 4), np.uint8)
        return Map("Outline", pixels, _paint(pixels, [(label, f"{colour}ff", rim) for (label, colour), rim in rims]))

    def _layer(self, name: str) -> np.ndarray:
        return self.quality[QUALITY_LAYERS.index(name)]

    def _gap_map(self, refused: bool) -> Map:
        """All gaps of a refused scene are empty, and then it is their reasons that tell."""
        source, reason = self._layer("source"), self._layer("reason")
        classes = [("Observed", OBSERVED, source == Source.OBSERVED)]
        classes += [(label, colour, reason == why) for why, (label, colour) in REASONS.items()]
        classes += [(label, colour, source == kind) for kind, (label, colour) in SOURCES.items()]
        classes += [("Conflict", CONFLICT, self._layer("conflict") > 0)]
        classes += [] if refused else [("Left empty", EMPTY, source == Source.EMPTY)]
        classes += [("Outside the footprint", OUTSIDE, reason == Reason.OUTSIDE)]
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
    """Colour each class in, over those before it, and give the legend of those that show."""
    for _, colour, where in classes:
        pixels[where] = _rgb(colour)
    return {
        label: colour for label, colour, where in classes if (pixels[where][:, :3] == _rgb(colour)[:3]).all(1).any()
    }


def _rgb(colour: str) -> tuple[int, ...]:
    return tuple(bytes.fromhex(colour[1:]))


PANEL_INCHES = 4


def figure(
    after: Any, quality: Any, bands: Sequence[Band], *, before: Any = None, band_rmse: Mapping[str, float] | None = None
) -> "Figure":
    """Draw a fill. The arrays are (band, y, x), NumPy or Dask; what is None is left out."""
    from matplotlib import pyplot as plt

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


def draw(axes: "Axes", panel: Map) -> None:
    from matplotlib.patches import Patch

    axes.imshow(panel.pixels)
    axes.set_title(panel.title, parse_math=False)
    axes.set_axis_off()
    if panel.legend:
        keys = [Patch(color=colour, label=label) for label, colour in panel.legend.items()]
        axes.legend(handles=keys, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")


def _draw_bars(axes: "Axes", band_rmse: Mapping[str, float]) -> None:
    axes.bar(range(len(band_rmse)), list(band_rmse.values()))
    axes.set_xticks(range(len(band_rmse)), list(band_rmse), parse_math=False)
    axes.set_title("Error by band (RMSE on hidden clear pixels)")
    axes.spines[["top", "right"]].set_visible(False)
