"""Pre-train AdaFill on a folder of clear rasters or pictures, and save a checkpoint for --set adafill.checkpoint."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import numpy as np

from msi_fill import methods
from msi_fill.core.grid import Window
from msi_fill.core.patch import Image, Patch
from msi_fill.core.scene import Scene
from msi_fill.engine.prepare import probe_windows
from msi_fill.errors import InputError, MsiFillError
from msi_fill.jobs import read_job
from msi_fill.methods.base import Context
from msi_fill.methods.papers import has_rgb, rgb, white_point
from msi_fill.methods.papers.adafill_network import AdaFillFit, network_input, save
from msi_fill.progress import say
from msi_fill.sources import open_scene
from msi_fill.sources.align import align
from msi_fill.sources.radiometry import Radiometry, decide

SUFFIXES = {".tif", ".tiff", ".jp2", ".vrt", ".png", ".jpg", ".jpeg"}
TILE = 512
MOST_PIXELS = 64_000_000  # held in memory: 2 GB with histories


def places(folder: Path, dates: bool, bands: Sequence[str] | None) -> list[list[Scene]]:
    """The rasters with red, green and blue, in groups that show one place."""
    groups = defaultdict(list)
    for path in sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES):
        try:
            scene = open_scene(path, bands=bands)
            if not has_rgb(tuple(band.role for band in scene.bands)):
                raise InputError("it has no bands known as red, green and blue")
        except InputError as error:
            say(f"skipped {path}: {error}", quiet=False)
        else:
            groups[path.parent if dates else path].append(scene)
    if not groups:
        raise InputError(f"{folder} holds no raster with red, green and blue; name unnamed bands with --bands")
    return list(groups.values())


def _radiometry(scene: Scene) -> Radiometry:
    return decide(scene, [scene.read(window) for window in probe_windows(scene.grid.window)], None)


def _rgb(scene: Scene, radiometry: Radiometry, window: Window) -> Image:
    return rgb(radiometry.decode(scene.read(window, scene.spectral)))


def tiles(scene: Scene, others: Sequence[Scene], rng: np.random.Generator) -> Iterator[Patch]:
    """The scene's tiles in random order, with one of the other dates as their history."""
    history = align(others[rng.integers(len(others))], scene.grid) if others else None
    dates = [(date, _radiometry(date)) for date in filter(None, [scene, history])]
    windows = scene.grid.window.tiles(TILE)
    for index in rng.permutation(len(windows)):
        image, *guides = (_rgb(*date, windows[index]) for date in dates)
        yield Patch(image, tuple(guides), windows[index])


def training_images(groups: Sequence[Sequence[Scene]], history: bool, rng: np.random.Generator) -> list[np.ndarray]:
    """One tile of each raster in turn, until memory is full."""
    rasters = [
        tiles(scene, [other for other in group if history and other is not scene], rng)
        for group in groups
        for scene in group
    ]
    turns = deque(rasters[index] for index in rng.permutation(len(rasters)))
    images, pixels = [], 0
    while turns and pixels < MOST_PIXELS:
        raster = turns.popleft()
        if patch := next(raster, None):
            images.append(network_input(patch, white_point([patch.scene]), history))
            pixels += images[-1][0].size
            turns.append(raster)
    return images


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="A new file.")
@click.option(
    "--dates", is_flag=True, help="Rasters that share a folder are dates of one place: use them as histories."
)
@click.option("--job", type=click.Path(path_type=Path), help="Take the adafill settings from this job file.")
@click.option("--set", "given", multiple=True, metavar="adafill.KEY=VALUE", help="As for msi-fill; 5000 steps.")
@click.option("--bands", help="Band names for files that carry none, such as B02,B03,B04.")
@click.option("--seed", default=0, type=click.IntRange(min=0))
@click.option("--device", default="auto")
def main(
    folder: Path,
    output: Path,
    dates: bool,
    job: Path | None,
    given: list[str],
    bands: str | None,
    seed: int,
    device: str,
) -> None:
    try:
        from_job = read_job(job, ("method", "lift", "set")).get("set", {}) if job else {}
        chosen = {"adafill.steps": 5000} | from_job | dict(item.partition("=")[::2] for item in given)
        settings = methods.stages("adafill", None, chosen)["adafill"]
        context = Context(seed, device, quiet=False)
        output.open("x").close()  # so that hours of training don't end at a path that can't be written
        output.unlink()
        groups = places(folder, dates, bands.split(",") if bands else None)
        images = training_images(groups, dates and settings.history, context.rng("tiles"))
        say(f"training on {len(images)} tiles of {sum(map(len, groups))} rasters", quiet=False)
        save(AdaFillFit(settings, images, context).run(), output)
    except (MsiFillError, OSError) as error:
        raise click.ClickException(str(error)) from error
    say(f"wrote {output}", quiet=False)


if __name__ == "__main__":
    main()
