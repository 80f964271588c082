"""The verdict on one date's clouds and shadows, from its own evidence and its witnesses.

Works on cells of 20 m, or the scene's pixels if those are larger. Distances and areas are in cells.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from msi_fill.clouds import lookalikes, testimony
from msi_fill.clouds.departure import FAINT, MARKED, SLIGHT, STRIKING
from msi_fill.clouds.evidence import CERTAIN, LIKELY, PLAUSIBLE, POSSIBLE, SURE, Evidence
from msi_fill.clouds.shapes import Blobs, dilate, joined
from msi_fill.clouds.testimony import FEWEST, Testimony, Witness
from msi_fill.core.patch import Image, Reason, distance_to

CELL_METRES = 20
BUFFER = 2  # for the fringe that is too faint to measure
FRINGE = 10  # how far haze and penumbra are followed where the detector sees nothing
WEATHER = 120  # how far from a sure cloud other clouds are expected
LONGEST_SHADOW = 400  # from its cloud
SPECK, PUFF, LARGE = 20, 200, 600  # areas: the least to trust alone; the most the detector misses; more than any roof
GLARE = 0.3  # blue reflectance


def unflagged(image: Image, evidence: Evidence | None) -> np.ndarray:
    """The cells that look clear at first sight."""
    return image.seen if evidence is None else image.seen & ~dilate(evidence.flagged, BUFFER)


def with_glare(image: Image, evidence: Evidence) -> Evidence:
    """Also flag whatever is large, white and far brighter than the rest: the detector misses featureless cloud."""
    band = dict(zip(image.roles, image.values, strict=True))
    if not (band.keys() >= {"blue", "red"} and (white := image.seen & (band["blue"] > GLARE)).any()):
        return evidence
    white &= (band["blue"] > 0.85 * band["red"]) & (band["blue"] > 2 * np.percentile(band["blue"][image.seen], 10))
    blobs = Blobs(white & ~lookalikes.snow(image))
    return evidence.with_cloud(blobs.only(blobs.area >= LARGE))


def judge(
    image: Image, evidence: Evidence, veils: np.ndarray, witnesses: Sequence[Witness], cell_metres: float
) -> np.ndarray:
    """Each cell's `Reason`. No witness can clear the `veils`."""
    snow = lookalikes.snow(image)
    cloud = (evidence.cloud >= LIKELY) | (evidence.layer == Reason.CLOUD)
    cloud &= ~dilate(snow, 2) | (evidence.cloud >= CERTAIN)
    shadow = (evidence.shadow >= LIKELY) | (evidence.layer == Reason.SHADOW)
    clear = unflagged(image, evidence)
    if np.count_nonzero(clear) < FEWEST:
        cloud, shadow, _ = _believed(cloud, shadow, evidence, np.zeros_like(clear), cell_metres)
        return _reasons(cloud, shadow, evidence)

    heard = testimony.hear(image, witnesses, clear)
    changed = lookalikes.flooded_or_burnt(image, heard.departure.expected, heard.vouched)
    cloud = heard.upheld(cloud, heard.departure.haze) | veils
    shadow = heard.upheld(shadow & ~changed, heard.departure.shade)
    cloud, shadow, weather = _believed(cloud, shadow, evidence, heard.vouched, cell_metres)
    if cloud.any() or shadow.any():
        cloud, shadow = _completed(cloud, shadow, weather, evidence, heard, image.seen & ~snow & ~changed)
    return _reasons(cloud, shadow, evidence)


def _believed(
    cloud: np.ndarray, shadow: np.ndarray, evidence: Evidence, vouched: np.ndarray, cell_metres: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The clouds and shadows to keep, and where the weather is cloudy.

    Under a clear sky a bright speck is a new roof and a dark patch a hillside, unless the product's layer flags it.
    """
    clouds, shadows = Blobs(cloud), Blobs(shadow)
    away = distance_to(_beyond_doubt(clouds, shadows, evidence, vouched))
    declared = (evidence.layer == Reason.CLOUD) | (evidence.layer == Reason.SHADOW)

    def kept(blobs: Blobs, reach: int) -> np.ndarray:
        wide = blobs.sum(declared) * cell_metres**2 >= SPECK * CELL_METRES**2
        return blobs.only(wide | blobs.touch((away < reach) | (declared & vouched)))

    return kept(clouds, WEATHER), kept(shadows, LONGEST_SHADOW), away < WEATHER


def _beyond_doubt(clouds: Blobs, shadows: Blobs, evidence: Evidence, vouched: np.ndarray) -> np.ndarray:
    seconded = (evidence.cloud >= LIKELY) & (evidence.layer == Reason.CLOUD)
    cast = shadows.only(shadows.touch(evidence.shadow >= SURE) & (shadows.area <= 4 * clouds.area.max()))
    # A small scene shows too little of a cloud for the detector to be certain.
    backed = clouds.touch(distance_to(cast) < WEATHER / 2) | (clouds.area >= cast.size / 8)
    sure_clouds = (
        (clouds.area >= LARGE)
        | (clouds.sum((evidence.cloud >= CERTAIN) | seconded) >= np.where(clouds.touch(vouched), SPECK, 2 * SPECK))
        | (clouds.touch(evidence.cloud >= SURE) & backed)
    )
    sure_shadows = shadows.sum(evidence.shadow >= CERTAIN) >= np.maximum(SPECK, shadows.area / 4)
    return clouds.only(sure_clouds) | shadows.only(sure_shadows)


def _completed(
    cloud: np.ndarray, shadow: np.ndarray, weather: np.ndarray, evidence: Evidence, heard: Testimony, ground: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add the puffs that the detector doubts or misses, and the haze and penumbra around all that is found."""
    found = heard.departure
    haze, shade = (cv2.medianBlur(score * ground, 3) for score in (found.haze, found.shade))
    maybe_cloud, maybe_shadow = evidence.cloud >= POSSIBLE, evidence.shadow >= POSSIBLE

    def small(faint: np.ndarray, strong: np.ndarray) -> np.ndarray:
        # Departure alone is never enough for anything large: floods, burns and harvests depart too.
        blobs = Blobs(faint)
        witnessed = blobs.sum(heard.vouched) > 0.8 * blobs.area
        return blobs.only((blobs.area <= PUFF) & witnessed & (blobs.sum(strong) >= 2))

    puffs = small((haze > FAINT) & found.whitened, haze > STRIKING)
    cloud = cloud | (weather & (puffs | ((haze > MARKED) & maybe_cloud)))
    shades = small((shade > FAINT) & found.dimmed, shade > MARKED) & (distance_to(cloud) < WEATHER / 4)
    shadow = shadow | (weather & (shades | ((shade > SLIGHT) & maybe_shadow & heard.vouched)))

    fringe = distance_to(cloud | shadow) <= np.where(heard.vouched, FRINGE, FRINGE / 2)
    veiled = (haze > FAINT) & (maybe_cloud | (fringe & (found.whitened | (haze > STRIKING))))
    veiled |= (evidence.cloud >= PLAUSIBLE) & ((haze > SLIGHT) | ~heard.vouched)
    darkened = (shade > FAINT) & (maybe_shadow | (fringe & found.dimmed))
    darkened |= (evidence.shadow >= PLAUSIBLE) & ((shade > SLIGHT) | ~heard.vouched)
    whole = joined(veiled | darkened, cloud | shadow)
    shadow = shadow | (whole & darkened & ~veiled)
    return whole & (cloud | ~shadow), shadow


def _reasons(cloud: np.ndarray, shadow: np.ndarray, evidence: Evidence) -> np.ndarray:
    """Add the buffer, and close small holes: their light is the clouds', and a fill would spread it."""
    if not (cloud | shadow).any():
        return np.zeros(cloud.shape, np.uint8)
    holes = Blobs(~dilate(cloud | shadow, BUFFER))
    doubted = holes.sum(np.maximum(evidence.cloud, evidence.shadow) >= POSSIBLE) > holes.area / 3
    clear = holes.only(holes.area >= np.where(doubted, PUFF, 2 * SPECK))
    reasons = np.where(distance_to(shadow) < distance_to(cloud), np.uint8(Reason.SHADOW), np.uint8(Reason.CLOUD))
    return reasons * ~clear
