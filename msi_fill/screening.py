"""Finding clouds and shadows: first in each date alone, then with the dates as witnesses to one another."""

from collections.abc import Sequence

import numpy as np

from msi_fill.gaps import clouds, departure, detector, masks, rim, shapes
from msi_fill.gaps.evidence import Evidence, steps
from msi_fill.gaps.testimony import FEWEST, Witness
from msi_fill.grid import Grid
from msi_fill.io.radiometry import Radiometry
from msi_fill.methods.witness import predict
from msi_fill.patch import Image, Reason
from msi_fill.scene import Scene
from msi_fill.windows import Window

CHIPS_A_SIDE = 3
LARGEST_WINDOW = 2112  # pixels with the halo, which bounds the memory
MOST_WITNESSES = 3
RIM_PROBE = 256 * 512  # pixels that are enough to tell whether a mask misses its clouds' rims
SAME_SHOT = 0.0005  # two dates never agree this closely in every band


def can_look(scene: Scene) -> bool:
    """Whether the scene has the detector's bands, or a quality layer of its own."""
    return bool(detector.usable_bands(band.role for band in scene.bands)) or _quality_layer(scene) is not None


def look_size(grid: Grid) -> tuple[int, int]:
    """The side of a window and its halo, in pixels, which together make whole chips of the detector."""
    scale = max(detector.METRES / grid.pixel_size, 1)
    halo = min(int(scale * detector.MARGIN), LARGEST_WINDOW // 16)
    side = int(scale * CHIPS_A_SIDE * (detector.CHIP - 2 * detector.MARGIN))
    return min(side, LARGEST_WINDOW - 2 * halo), halo


def look(scene: Scene, radiometry: Radiometry, window: Window) -> np.ndarray:
    """One date's packed `Evidence`, uint8 (y, x)."""
    cloud = shadow = layer = np.zeros(window.shape, np.uint8)
    roles = [scene.bands[index].role for index in scene.spectral]
    if wanted := [roles.index(role) for role in detector.usable_bands(roles)]:
        image = radiometry.select(wanted).decode(scene.read(window, [scene.spectral[band] for band in wanted]))
        level = scene.level or ("l1c" if "cirrus" in roles else None)
        chances = detector.probabilities(image, scene.grid.pixel_size, level)
        cloud, shadow = (steps(chance, window.shape) for chance in chances)
    if own := _quality_layer(scene):
        index, kind = own
        reasons = masks.reasons(scene.read(window, [index]), kind)[0]
        # A layer that is blank throughout was never filled in. If the ground is missing too, the bands say so.
        layer = layer if (reasons == Reason.NODATA).all() else reasons
    return Evidence(cloud, shadow, layer).pack()


def flagged(evidence: np.ndarray) -> np.ndarray:
    """The pixels that look like gaps before any witness is heard."""
    return Evidence.unpack(evidence).flagged


def screen(
    images: Sequence[Image], evidence: Sequence[np.ndarray | None], masked: np.ndarray | None, pixel_size: float
) -> list[np.ndarray]:
    """A uint8 (y, x) `Reason` map for the scene and for each guide. A date without evidence gets no clouds."""
    height, width = shape = images[0].values.shape[1:]
    reasons = [np.zeros(shape, np.uint8) for _ in images]
    if any(codes is not None for codes in evidence):
        scale = max(round(clouds.CELL_METRES / pixel_size), 1)
        cells = (-(-height // scale), -(-width // scale))
        small = [shapes.shrink(_telling(image), cells) for image in images]
        seen = [None if codes is None else Evidence.unpack(shapes.resize_codes(codes, cells)) for codes in evidence]
        clear = [clouds.unflagged(*date) for date in zip(small, seen, strict=True)]
        for date, (codes, own) in enumerate(zip(evidence, seen, strict=True)):
            if codes is None or own is None or (date == 0 and not own.flagged.any()):
                continue
            verdict = clouds.judge(small[date], own, _witnesses(date, small, clear), wary=date > 0)
            clear[date] = small[date].seen & (verdict == Reason.CLEAR)
            reasons[date] = shapes.resize_codes(verdict, (height, width))
            reasons[date][Evidence.unpack(codes).layer == Reason.NODATA] = Reason.NODATA
    # Clouds are often cut out beforehand and saved as nodata, which is a mask too.
    gap = ~images[0].known.any(axis=0) if masked is None else masked
    if gap.any():
        reasons[0][_missed_rim(images[:2], reasons[:2], gap) & (reasons[0] == Reason.CLEAR)] = Reason.SUSPECT
    return reasons


def _witnesses(date: int, images: Sequence[Image], clear: Sequence[np.ndarray]) -> list[Witness]:
    """The first few other dates that share enough clear ground with this one."""
    image, witnesses = images[date], []
    for other, trusted in zip(images, clear, strict=True):
        if other is image or len(witnesses) == MOST_WITNESSES:
            continue
        seen = other.seen & image.seen
        if other.roles == image.roles:  # a copy shows the same clouds, and proves nothing
            copied = (np.abs(other.values - image.values) < SAME_SHOT).all(axis=0)
            seen &= trusted | ~copied
        shared = seen & trusted & clear[date]
        if np.count_nonzero(shared) >= FEWEST:
            witnesses.append(Witness(predict(image.values, other.values, shared), seen, seen & trusted))
    return witnesses


def _missed_rim(images: Sequence[Image], reasons: Sequence[np.ndarray], gap: np.ndarray) -> np.ndarray:
    """The pixels beside the scene's gaps that still look cloudy. Only a few rows are looked at unless some do."""
    distance = shapes.distance(gap)

    def measure(rows: slice) -> tuple[departure.Departure, np.ndarray] | None:
        scene, *guides = (
            _telling(image.crop(rows, slice(None))).hiding(reason[rows] != Reason.CLEAR)
            for image, reason in zip(images, reasons, strict=True)
        )
        seen = scene.seen
        clear = seen & (distance[rows] > rim.WIDEST)
        for guide in guides:
            if np.count_nonzero(shared := clear & guide.seen) >= max(FEWEST, np.count_nonzero(clear) / 2):
                return departure.measure(scene, predict(scene.values, guide.values, shared), shared), seen & guide.seen
        return (departure.measure_alone(scene, clear), seen) if np.count_nonzero(clear) >= FEWEST else None

    rows = slice(None, None, 1 + gap.size // RIM_PROBE)
    if (probe := measure(rows)) and (width := rim.width(probe[0], distance[rows], probe[1])):
        found, _ = probe if rows.step == 1 else measure(slice(None)) or probe
        return rim.suspects(found, distance, width)
    return np.zeros_like(gap)


def _telling(image: Image) -> Image:
    """Six bands at most: those that show clouds best, or any that the date has."""
    present = np.flatnonzero(image.known.any(axis=(1, 2))).tolist() or [0]
    named = [band for role in detector.BANDS for band in present if image.roles[band] == role]
    bands = named if len(named) >= 3 else present[:: -(-len(present) // len(detector.BANDS))]
    return Image(image.values[bands], image.known[bands], tuple(image.roles[band] for band in bands))


def _quality_layer(scene: Scene) -> tuple[int, masks.Kind] | None:
    roles = [band.role for band in scene.bands]
    return next(((roles.index(kind), kind) for kind in masks.QUALITY_KINDS if kind in roles), None)
