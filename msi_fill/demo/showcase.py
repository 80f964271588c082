"""`msi-fill --demo`: make up a cloudy scene and a series, fill them, and draw the results."""

from pathlib import Path
from typing import Any

import rasterio
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.dates import DateFormatter
from matplotlib.figure import Figure, SubFigure

from msi_fill.api import fill_file
from msi_fill.core.grid import Window
from msi_fill.demo.synthetic import BANDS, Landscape, landscape
from msi_fill.engine.batch import Outcome
from msi_fill.errors import UsageError
from msi_fill.output.analysis import field_means, open_filled
from msi_fill.output.pictures import Map, Thumbnails, draw
from msi_fill.progress import say
from msi_fill.sources import open_scene

SIZE, SERIES_SIZE = 320, 128
COVER = (0, 0.3, 0, 0.45, 0, 1, 0.25, 0)  # of the series' dates
DAYS_APART = 20


def run(folder: Path = Path("msi-fill-demo"), **options: Any) -> Outcome:
    """Write the demo's files into `folder`, and return the scene's outcome.

    `options` are those of `fill_file`. They apply to the scene alone, so that the series stays quick.
    """
    quiet = options.get("quiet", False)
    if options.keys() & {"every", "at"}:
        raise UsageError(f"--demo has its own steps; run it, and then give {folder / 'series'} with --every or --at")
    folder.mkdir(parents=True, exist_ok=True)
    place = landscape(SIZE)
    scene, history = place.save(folder / "scene.tif"), place.save(folder / "history.tif", date=-2)
    series = landscape(SIZE, dates=len(COVER), cover=COVER, days_apart=DAYS_APART, corner=SERIES_SIZE)
    dates, fields = series.save_series(folder / "series"), series.save_fields(folder / "fields.geojson")
    items = series.save_items(folder / "items.json")
    say(f"Made {scene}, {history}, and {len(dates)} dates in {dates[0].parent} and {items}; all synthetic.", quiet)

    options["overwrite"] = True
    outcome = fill_file(scene, history=[history], **options)
    cube = folder / "cube.nc"
    fill_file(dates, output=cube, every="10D", method="linear", overwrite=True, quiet=True)
    figure = Figure(figsize=(11.4, 9), layout="constrained")
    above, below = figure.subfigures(2, squeeze=False, height_ratios=(3.7, 5.3))[:, 0]
    thumbnails = _draw_scene(above, scene, outcome)
    with open_filled(cube) as filled:
        say(f"Filled the series at {filled.sizes['time']} dates, and wrote {cube}", quiet)
        _draw_series(below, series, filled.compute(), fields, thumbnails)
    figure.savefig(picture := folder / "before-after.png")
    say(f"Drew {picture}", quiet)
    return outcome


def _draw_scene(figure: SubFigure, scene: Path, outcome: Outcome) -> Thumbnails:
    original = open_scene(scene)
    window = original.grid.window
    with rasterio.open(outcome.output) as filled, rasterio.open(outcome.quality) as quality:
        thumbnails = Thumbnails(window.shape, original.bands)
        thumbnails.add(window, original.read(window).values, filled.read(), quality.read())
    view = thumbnails.comparisons()[0]
    panels = [Map("Before (a synthetic scene)", view.before, {}), Map("Filled", view.after, {}), thumbnails.maps()[1]]
    for axes, panel in zip(figure.subplots(1, len(panels)), panels, strict=True):
        draw(axes, panel)
    return thumbnails


def _draw_series(figure: SubFigure, series: Landscape, filled: xr.Dataset, fields: Path, like: Thumbnails) -> None:
    cells = figure.add_gridspec(3, len(series.days), height_ratios=(1, 1, 1.5))
    stack = filled[list(BANDS)].to_dataarray()
    for date, day in enumerate(series.days):
        thumbnails = Thumbnails(series.mask.shape, like.bands)
        thumbnails.add(Window(0, 0, *series.mask.shape), series.observed[date], stack.sel(time=day).values, None)
        view = thumbnails.comparisons(like)[0]
        for row, (label, pixels) in enumerate({"A series": view.before, "Filled": view.after}.items()):
            axes = figure.add_subplot(cells[row, date], xticks=[], yticks=[])
            axes.imshow(pixels)
            axes.set(title="" if row else f"{day.item():%d %b}", ylabel="" if date else label)
    _draw_curves(figure.add_subplot(cells[2, :]), field_means(filled, fields))


def _draw_curves(axes: Axes, means: xr.Dataset) -> None:
    for name in means.field.values:
        curve = means.sel(field=name)
        axes.plot(curve.time, curve.ndvi, ".-", label=f"Field {name}")
        axes.fill_between(curve.time, curve.ndvi - curve.error90, curve.ndvi + curve.error90, alpha=0.2)
    axes.set(ylabel="NDVI, with error90")
    axes.xaxis.set_major_formatter(DateFormatter("%d %b"))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    axes.spines[["top", "right"]].set_visible(False)
