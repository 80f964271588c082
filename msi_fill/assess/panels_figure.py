"""The report's panels as a matplotlib figure."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from msi_fill.assess.panels import Map, Thumbnails
from msi_fill.bands import Band
from msi_fill.windows import Window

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
