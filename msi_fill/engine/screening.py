"""Finding clouds and shadows: first in each date alone, then with the dates as witnesses to one another."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from msi_fill.clouds import clouds, detector, rim, shapes, veil, witness
from msi_fill.clouds.evidence import Evidence, steps
from msi_fill.clouds.testimony import FEWEST, Witness
from msi_fill.core.grid import Grid, Window
from msi_fill.core.patch import Image, Reason, distance_to
from msi_fill.core.scene import Block, Scene
from msi_fill.sources import masks
from msi_fill.sources.radiometry import Radiometry

CHIPS_A_SIDE = 3
LARGEST_WINDOW = 2112  # pixels with the halo, which bounds the memory
MOST_WITNESSES = 3
SAME_SHOT = 0.0005  # two dates never agree this closely in every band


def can_look(scene: Scene) -> bool:
    """Whether the scene has the detector's bands, or a quality layer of its own."""
    return (
        bool(detector.usable_bands(_roles(scene.bands[index].role for index in scene.spectral)))
        or _quality_layer(scene) is not None
    )


def look_size(grid: Grid) -> tuple[int, int]:
    """The side of a window and its halo, in pixels, which together make whole chips of the detector."""
    scale = max(detector.METRES / grid.pixel_size, 1)
    halo = min(int(scale * detector.MARGIN), LARGEST_WINDOW // 16)
    side = int(scale * CHIPS_A_SIDE * (detector.CHIP - 2 * detector.MARGIN))
    return min(side, LARGEST_WINDOW - 2 * halo), halo


def look(scene: Scene, radiometry: Radiometry, window: Window) -> np.ndarray:
    """One date's packed `Evidence`, uint8 (y, x)."""
    cloud = shadow = layer = np.zeros(window.shape, np.uint8)
    roles = _roles(scene.bands[index].role for index in scene.spectral)
    if wanted := [roles.index(role) for role in detector.usable_bands(roles)]:
        image = radiometry.select(wanted).decode(scene.read(window, [scene.spectral[band] for band in wanted]))
        level = scene.level or ("l1c" if "cirrus" in roles else None)
        chances = detector.probabilities(replace(image, roles=_roles(image.roles)), scene.grid.pixel_size, level)
        cloud, shadow = (steps(chance, window.shape) for chance in chances)
    if own := _quality_layer(scene):
        index, kind = own
        reasons = masks.reasons(scene.read(window, [index]), kind)[0]
        # A layer that is blank throughout was never filled in. If the ground is missing too, the bands say so.
        layer = layer if (reasons == Reason.NODATA).all() else reasons
    return Evidence(cloud, shadow, layer).pack()


def darkest_blue(scene: Scene, radiometry: Radiometry, probes: Sequence[Block]) -> float:
    """The reflectance of the darkest ground in the probes, which is nearly all the air's own light."""
    if "blue" not in radiometry.roles:
        return 0.0
    band = radiometry.roles.index("blue")
    part = (scene.spectral[band : band + 1], slice(None, None, 2), slice(None, None, 2))
    images = [radiometry.select([band]).decode(Block(probe.values[part], probe.valid[part])) for probe in probes]
    blue = np.concatenate([image.values[image.known & (image.values != 0)] for image in images])
    return float(np.percentile(blue, 1)) if blue.size else 0.0


def flagged(evidence: np.ndarray) -> np.ndarray:
    """The pixels that look like gaps before any witness is heard."""
    return Evidence.unpack(evidence).flagged


def screen(
    images: Sequence[Image],
    evidence: Sequence[np.ndarray | None],
    darkest: Sequence[float],
    masked: np.ndarray | None,
    pixel_size: float,
) -> list[np.ndarray]:
    """A uint8 (y, x) `Reason` map for the scene and for each guide. A date without evidence gets no clouds."""
    reasons = [np.zeros(images[0].values.shape[1:], np.uint8) for _ in images]
    if any(codes is not None for codes in evidence):
        for date, verdict in _verdicts(images, evidence, darkest, pixel_size):
            reasons[date] = verdict
    # Clouds are often cut out beforehand and saved as nodata, which is a mask too.
    gap = ~images[0].known.max(axis=0) if masked is None else masked
    if gap.any() and (suspects := _missed_rim(images, reasons, gap)) is not None:
        reasons[0][suspects & (reasons[0] == Reason.CLEAR)] = Reason.SUSPECT
    return reasons


def _verdicts(
    images: Sequence[Image], evidence: Sequence[np.ndarray | None], darkest: Sequence[float], pixel_size: float
) -> Iterator[tuple[int, np.ndarray]]:
    """The `Reason` maps of the dates in which something is flagged."""
    height, width = images[0].values.shape[1:]
    scale = max(round(clouds.CELL_METRES / pixel_size), 1)
    cells = (-(-height // scale), -(-width // scale))
    small = [shapes.shrink(_telling(image), cells) for image in images]
    packed = {date: codes for date, codes in enumerate(evidence) if codes is not None}
    own = {date: Evidence.unpack(shapes.resize_codes(codes, cells)) for date, codes in packed.items()}
    # Losing some of a history's ground costs less than missing one of its clouds.
    own |= {date: clouds.with_glare(small[date], own[date]) for date in own if date > 0}
    views = [veil.View(image, clouds.unflagged(image, own.get(d)), darkest[d]) for d, image in enumerate(small)]
    veils = {d: veil.find(views[d], (views[:d] + views[d + 1 :])[:MOST_WITNESSES], own[d]) for d in own}
    own = {date: own[date].with_cloud(veils[date]) for date in own}
    clear = [clouds.unflagged(image, own.get(date)) for date, image in enumerate(small)]
    for date in (date for date in own if own[date].flagged.any()):
        verdict = clouds.judge(small[date], own[date], veils[date], _witnesses(date, small, clear), scale * pixel_size)
        clear[date] = small[date].seen & (verdict == Reason.CLEAR)
        verdict = shapes.resize_codes(verdict, (height, width))
        verdict[Evidence.unpack(packed[date]).layer == Reason.NODATA] = Reason.NODATA
        yield date, verdict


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


def _missed_rim(images: Sequence[Image], reasons: Sequence[np.ndarray], gap: np.ndarray) -> np.ndarray | None:
    """The pixels beside the scene's gaps that still look cloudy. Only a sample is looked at unless some do."""
    distance = distance_to(gap)
    picked = rim.sample(distance, ~gap & (reasons[0] == Reason.CLEAR))
    scene = images[0]
    known = shapes.gather(scene.known, picked)
    bands = np.flatnonzero(known.sum(axis=1) > len(picked) / 2)
    picked = picked[known[bands].all(axis=0)]

    # The first guide that sees most of the sample; without one, all ground is expected to look alike.
    guide, guide_reasons = Image(scene.values[:0], scene.known[:0], ()), reasons[0]
    for image, reason in zip(images[1:], reasons[1:], strict=True):
        sees = shapes.gather(image.known, picked).all(axis=0) & (reason.flat[picked] == Reason.CLEAR)
        if np.count_nonzero(sees) > len(picked) / 2:
            guide, guide_reasons, picked = image, reason, picked[sees]
            break
    wanted, given = shapes.gather(scene.values, picked)[bands], shapes.gather(guide.values, picked)
    beyond = distance.flat[picked] > rim.WIDEST
    if not len(bands) or np.count_nonzero(beyond) < FEWEST:
        return None
    line = witness.fit(wanted[:, beyond], given[:, beyond])
    if not (found := rim.find(wanted - line.predict(given), distance.flat[picked])):
        return None
    seen = scene.known[bands].all(axis=0) & guide.seen & (guide_reasons == Reason.CLEAR)
    return ~gap & rim.suspects(found, scene.values[bands] - line.predict(guide.values), seen, distance)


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
