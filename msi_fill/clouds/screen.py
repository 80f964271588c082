"""The cloud screen: a view of each date on a coarse grid, and a verdict on it from the other dates' views."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from msi_fill.clouds import clouds, detector, shapes, veil, witness
from msi_fill.clouds.evidence import Evidence, steps
from msi_fill.clouds.testimony import FEWEST, Witness
from msi_fill.core.grid import Window
from msi_fill.core.patch import Image, Reason
from msi_fill.core.scene import Scene
from msi_fill.sources import masks

BLOCK, HALO = 1008, 24  # cells
MOST_REFERENCES = MOST_WITNESSES = 3
SAME_SHOT = 0.0005  # two dates never agree this closely in every band


@dataclass(frozen=True)
class View:
    """One date on the coarse grid."""

    image: Image
    evidence: Evidence | None
    detected: bool
    darkest: float
    metres: float
    days: float = np.nan  # of a reference, from the date that is judged


def cell_size(pixel_size: float) -> int:
    return max(round(clouds.CELL_METRES / pixel_size), 1)


def can_screen(scene: Scene, how: str) -> bool:
    """Whether the scene has a quality layer of its own or, unless only that is trusted, the detector's bands."""
    roles = _roles(scene.bands[index].role for index in scene.spectral)
    return _quality_layer(scene) is not None or (how == "detect" and bool(detector.usable_bands(roles)))


def layer_reasons(scene: Scene, window: Window) -> np.ndarray | None:
    """(y, x): the `Reason` that the scene's own quality layer gives."""
    if not (own := _quality_layer(scene)):
        return None
    reasons = masks.reasons(scene.read(window, [own[0]]), own[1])[0]
    # A layer that is blank throughout was never filled in. If the ground is missing too, the bands say so.
    return None if (reasons == Reason.NODATA).all() else reasons


def view(image: Image, layer: np.ndarray | None, pixel_size: float, cell: int, level: str | None, detect: bool) -> View:
    height, width = image.values.shape[1:]
    cells, telling = (height // cell, width // cell), _telling(image)
    cloud = shadow = np.zeros(cells, np.uint8)
    if detect and detector.usable_bands(telling.roles):
        chances = detector.probabilities(telling, pixel_size, level or ("l1c" if "cirrus" in image.roles else None))
        cloud, shadow = (steps(chance, cells) for chance in chances)
    own = 0 * cloud if layer is None else shapes.resize_codes(layer, cells)
    small = shapes.shrink(telling, cells)
    blue = small.values[0][small.known[0]]
    darkest = float(np.percentile(blue, 1)) if blue.size else 0.0
    evidence = Evidence(cloud, shadow, own) if detect or layer is not None else None
    return View(small, evidence, detect, darkest, cell * pixel_size)


def judge(view: View, references: Sequence[View]) -> np.ndarray:
    """uint8 (layer, y, x). The first layer is the `Reason`."""
    if view.evidence and not view.detected:
        return view.evidence.layer[None]
    views = [view, *references]
    small = [each.image for each in views]
    own = {date: each.evidence for date, each in enumerate(views) if each.evidence}
    if 0 not in own:
        return np.zeros((1, *view.image.seen.shape), np.uint8)
    seen = [veil.View(v.image, clouds.unflagged(v.image, v.evidence), v.darkest) for v in views]
    veils = veil.find(seen[0], seen[1:], own[0])
    own[0] = own[0].with_cloud(veils)
    clear = [clouds.unflagged(image, own.get(date)) for date, image in enumerate(small)]
    if not own[0].flagged.any():
        return np.zeros((1, *view.image.seen.shape), np.uint8)
    verdict = clouds.judge(small[0], own[0], veils, _witnesses(0, small, clear), view.metres)
    verdict[own[0].layer == Reason.NODATA] = Reason.NODATA
    return verdict[None]


def _witnesses(date: int, images: Sequence[Image], clear: Sequence[np.ndarray]) -> list[Witness]:
    """The first few other dates that share enough clear ground with this one."""
    image, witnesses = images[date], list[Witness]()
    for other, trusted in zip(images, clear, strict=True):
        if other is image or len(witnesses) == MOST_WITNESSES:
            continue
        seen = other.seen & image.seen
        if other.roles == image.roles:  # a copy shows the same clouds, and proves nothing
            copied = (np.abs(other.values - image.values) < SAME_SHOT).all(axis=0)
            seen &= trusted | ~copied
        shared = seen & trusted & clear[date]
        if np.count_nonzero(shared) >= FEWEST:
            picked = shapes.sample(shared)
            line = witness.fit(shapes.gather(image.values, picked), shapes.gather(other.values, picked))
            witnesses.append(Witness(line.predict(other.values), seen, seen & trusted))
    return witnesses


def _telling(image: Image) -> Image:
    """Six bands at most: those that show clouds best, or any that the date has."""
    roles = _roles(image.roles)
    present = np.flatnonzero(image.known.any(axis=(1, 2))).tolist() or [0]
    named = [band for role in detector.BANDS for band in present if roles[band] == role]
    bands = named if len(named) >= 3 else present[:: -(-len(present) // len(detector.BANDS))]
    return Image(image.values[bands], image.known[bands], tuple(roles[band] for band in bands))


def _roles(roles: Iterable[str | None]) -> tuple[str | None, ...]:
    """The narrow near infrared stands in for the broad one, which Landsat and Sentinel-2's 20 m grid lack."""
    roles = tuple(roles)
    return roles if "nir" in roles else tuple("nir" if role == "nir08" else role for role in roles)


def _quality_layer(scene: Scene) -> tuple[int, masks.Kind] | None:
    roles = [band.role for band in scene.bands]
    return next(((roles.index(kind), kind) for kind in masks.QUALITY_KINDS if kind in roles), None)
