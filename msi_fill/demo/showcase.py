"""`msi-fill --demo`: make up a cloudy scene, fill it, and draw the result."""

from pathlib import Path
from typing import Any

import rasterio
from matplotlib.figure import Figure

from msi_fill.api import fill_file
from msi_fill.demo.synthetic import landscape
from msi_fill.engine.batch import Outcome
from msi_fill.output.pictures import Map, Thumbnails, draw
from msi_fill.progress import say
from msi_fill.sources import open_scene

SIZE = 320


def run(folder: Path = Path("msi-fill-demo"), **options: Any) -> Outcome:
    """Write the demo's files into `folder`. `options` are those of `fill_file`."""
    quiet = options.get("quiet", False)
    folder.mkdir(parents=True, exist_ok=True)
    place = landscape(SIZE)
    scene, history = place.save(folder / "scene.tif"), place.save(folder / "history.tif", date=-2)
    say(f"Made {scene} and {history}. They are synthetic: the place and its clouds are made up.", quiet)
    options["overwrite"] = True
    outcome = fill_file(scene, history=[history], **options)
    picture = folder / "before-after.png"
    _figure(scene, outcome).savefig(picture)
    say(f"Drew {picture}", quiet)
    return outcome


def _figure(scene: Path, outcome: Outcome) -> Figure:
    original = open_scene(scene)
    window = original.grid.window
    with rasterio.open(outcome.output) as filled, rasterio.open(outcome.quality) as quality:
        thumbnails = Thumbnails(window.shape, original.bands)
        thumbnails.add(window, original.read(window).values, filled.read(), quality.read())
    view = thumbnails.comparisons()[0]
    panels = [Map("Before (a synthetic scene)", view.before, {}), Map("Filled", view.after, {}), thumbnails.maps()[1]]
    figure = Figure(figsize=(11.4, 3.7), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels)), panels, strict=True):
        draw(axes, panel)
    return figure
