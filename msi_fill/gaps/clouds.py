"""The verdict on one date's clouds and shadows, from its own evidence and its witnesses.

Works on cells of 20 m, or the scene's pixels if those are larger. Distances and areas are in cells.
"""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from msi_fill.gaps import lookalikes, testimony
from msi_fill.gaps.evidence import CERTAIN, LIKELY, PLAUSIBLE, POSSIBLE, SURE, Evidence
from msi_fill.gaps.shapes import Blobs, dilate, distance, joined
from msi_fill.gaps.testimony import FEWEST, Testimony, Witness
from msi_fill.patch import Image, Reason

CELL_METRES = 20
BUFFER = 2  # for the fringe that is too faint to measure
FRINGE = 10  # how far haze and penumbra are followed where the detector sees nothing
WEATHER = 120  # how far from a sure cloud other clouds are expected
SPECK, PUFF, LARGE = 20, 200, 600  # areas: the least to trust alone; the most the detector misses; more than any roof
FAINT, MARKED, STRIKING = 2, 3, 4.5  # departures, in standard deviations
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
    return replace(evidence, cloud=np.maximum(evidence.cloud, blobs.only(blobs.area >= LARGE) * np.uint8(LIKELY)))


def judge(image: Image, evidence: Evidence, witnesses: Sequence[Witness]) -> np.ndarray:
    """Each cell's `Reason`."""
    snow = lookalikes.snow(image)
    cloud = (evidence.cloud >= LIKELY) | (evidence.layer == Reason.CLOUD)
    cloud &= ~dilate(snow, 2) | (evidence.cloud >= CERTAIN)
    shadow = (evidence.shadow >= LIKELY) | (evidence.layer == Reason.SHADOW)
    clear = unflagged(image, evidence)
    if np.count_nonzero(clear) < FEWEST:
        return _reasons(*_believed(cloud, shadow, evidence, image.seen))

    heard = testimony.hear(image, witnesses, clear)
    changed = lookalikes.flooded_or_burnt(image, heard.departure.expected, heard.vouched)
    cloud = _upheld(cloud, heard.departure.haze, heard, image, witnesses, clear)
    shadow = _upheld(shadow & ~changed, heard.departure.shade, heard, image, witnesses, clear)
    cloud, shadow = _believed(cloud, shadow, evidence, image.seen)
    if cloud.any() or shadow.any():
        cloud, shadow = _completed(cloud, shadow, evidence, heard, image.seen & ~snow & ~changed)
    return _reasons(cloud, shadow)


def _upheld(
    flagged: np.ndarray,
    score: np.ndarray,
    heard: Testimony,
    image: Image,
    witnesses: Sequence[Witness],
    clear: np.ndarray,
) -> np.ndarray:
    """Drop the false alarms: roofs, sand and lakes that look as another date predicts."""
    if not flagged.any():
        return flagged
    blobs = Blobs(flagged)
    witnessed = heard.vouched & image.seen
    unchanged = (blobs.sum(witnessed) >= 0.5 * blobs.area) & (blobs.mean(score > FAINT, witnessed) < 0.15)
    return blobs.only(~unchanged & ~testimony.familiar(blobs, image, witnesses, clear))


def _believed(
    cloud: np.ndarray, shadow: np.ndarray, evidence: Evidence, seen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Keep what lies near a cloud that is beyond doubt. One bright speck in a clear sky is a new roof."""
    clouds, shadows = Blobs(cloud), Blobs(shadow)
    sure = clouds.sum(evidence.cloud >= SURE) > 0
    beyond_doubt = clouds.only(
        (clouds.sum((evidence.cloud >= CERTAIN) | (evidence.layer == Reason.CLOUD)) >= SPECK)
        | (clouds.area >= min(LARGE, np.count_nonzero(seen) / 4))
        | (sure & clouds.touch(distance(shadow) < WEATHER / 2))
    ) | shadows.only(shadows.sum((evidence.shadow >= CERTAIN) | (evidence.layer == Reason.SHADOW)) >= SPECK)
    near = distance(beyond_doubt) < WEATHER
    return clouds.only(clouds.touch(near)), shadows.only(shadows.touch(near))


def _completed(
    cloud: np.ndarray, shadow: np.ndarray, evidence: Evidence, heard: Testimony, ground: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add the puffs that the detector doubts or misses, and the haze and penumbra around all that is found."""
    found = heard.departure
    haze, shade = (cv2.medianBlur(score * ground, 3) for score in (found.haze, found.shade))
    maybe_cloud, maybe_shadow = evidence.cloud >= POSSIBLE, evidence.shadow >= POSSIBLE
    nearby = distance(cloud | shadow) < WEATHER

    # Departure alone is never enough for anything large: floods, burns and harvests depart too.
    hazy, shady = Blobs((haze > MARKED) & found.whitened & heard.vouched), Blobs((shade > FAINT) & found.dimmed)
    puffs = hazy.only((hazy.area <= PUFF) & (hazy.sum(haze > STRIKING) >= 3))
    shades = shady.only((shady.area <= PUFF) & (shady.sum((shade > STRIKING) & heard.vouched) >= 3))
    cloud = cloud | (nearby & (puffs | ((haze > MARKED) & maybe_cloud)))
    shades &= distance(cloud) < WEATHER / 4
    shadow = shadow | (nearby & (shades | ((shade > FAINT) & maybe_shadow & heard.vouched)))

    fringe = distance(cloud | shadow) <= FRINGE
    veiled = (haze > FAINT) & (maybe_cloud | (fringe & (found.whitened | (haze > STRIKING))))
    veiled |= (evidence.cloud >= PLAUSIBLE) & ((haze > FAINT / 2) | ~heard.vouched)
    darkened = (shade > FAINT) & (maybe_shadow | (fringe & found.dimmed))
    darkened |= (evidence.shadow >= PLAUSIBLE) & ((shade > FAINT / 2) | ~heard.vouched)
    whole = joined(veiled | darkened, cloud | shadow)
    shadow = shadow | (whole & darkened & ~veiled)
    return whole & (cloud | ~shadow), shadow


def _reasons(cloud: np.ndarray, shadow: np.ndarray) -> np.ndarray:
    """Add the buffer, and close the holes too small to be clear ground."""
    holes = Blobs(~dilate(cloud | shadow, BUFFER))
    clear = holes.only(holes.area >= min(SPECK, cloud.size))
    reasons = np.where(distance(shadow) < distance(cloud), np.uint8(Reason.SHADOW), np.uint8(Reason.CLOUD))
    return reasons * ~clear
