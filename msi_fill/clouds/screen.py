"""Judging one date's sky, on coarse cells: from the detector, the date's quality layer and the other dates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy import fft, ndimage, special

from msi_fill.clouds import correct, detector, network
from msi_fill.clouds.cells import Cells
from msi_fill.clouds.correct import Layer
from msi_fill.clouds.footprint import joined
from msi_fill.core.patch import Image, Reason, grow, rms

SURE = (3.0, 4.6)  # the logits nearby between which a correction grows from nothing to its full strength
PLAIN, PLAIN_LOGIT = 0.06, 1.2  # a correction of this size in reflectance counts as that much surer
DARK = 0.55  # of the other references' near infrared, below which one may be in shade
SURE_ALONE = 1.7  # with no reference, the logit nearby from which a finding counts
OVERRULES = 10  # with no reference, the logit from which the network overrules the detector on a thick cloud
SHADOW_REACH, NO_CLOUD_LOGIT = 301, 1.8  # a finding may be so much less sure with no cloud among so many cells across
SURE_THICK = 7  # the logit that nearly every thick cloud reaches somewhere, and a new white roof doesn't
EDGE_ERROR = 2.6  # over bright ground, the network cuts a cloud's edge short, and is too sure there
REACH = 9  # cells across what counts as nearby
JOINED = 24  # cells: so far from a sure finding, one that joins it counts in full
TRACE = 0.35  # the transparency from which a thicker cloud leaves a trace of the ground
CLEAR_ENOUGH, SURE_ENOUGH = 0.5, 0.06  # the transparency and error90 of a corrected cell that is good to learn from
OPAQUE = 0.12  # a cloud that adds less blue than this always leaves a trace of the ground
LAYER_CHANCE = 0.98  # that a quality layer's flag is right, where nothing else can tell
DETECTED = 0.85  # with no reference, the detector's chance from which a cell and its neighbours are flagged
NEARLY_AS_CLEAR = 0.2  # by this much less doubt, a farther date takes a nearer one's place as the reference
USUAL = 0.98  # the share of the confirmed ground that an odd cell is stranger than
MATCHED, LEAST_MATCH = 320, 0.25  # two dates are aligned on this many cells a side, if they correlate so well
SAME_OVERPASS_CORRELATION = 0.97
AIR = np.array([0.065, 0.04, 0.024, 0.011, 0.002, 0.001], np.float32)[:, None, None]  # Level-1 less Level-2


@dataclass(frozen=True)
class View:
    """One date on the cells."""

    values: np.ndarray  # (band, y, x) reflectance in the first four to six of the detector's bands; or in none
    known: np.ndarray  # (y, x)
    chances: np.ndarray  # (2, y, x): of cloud and of shadow, by the detector
    layer: np.ndarray | None  # (y, x) `Reason`, by the date's own quality layer
    level: str | None
    can_correct: bool = True  # a correction is known for each of its bands
    days: float = np.nan  # from the date that is being judged

    @property
    def doubt(self) -> np.ndarray:
        """(2, y, x): the chances of cloud and shadow, raised by the quality layer."""
        chances = self.chances.astype(np.float32)
        if self.layer is None:
            return chances
        flags = np.stack([self.layer == Reason.CLOUD.value, self.layer == Reason.SHADOW.value])
        return np.maximum(chances, np.float32(LAYER_CHANCE) * flags)


def view(
    image: Image,
    layer: np.ndarray | None,
    cells: Cells,
    metres: float,
    level: str | None,
    detect: bool,
    alone: bool = False,
) -> View:
    """Reduce a date to the cells, and run the detector on it.

    Args:
        image: The date's reflectance, in `cells.pixels`.
        layer: The (y, x) `Reason` that its own quality layer gives each pixel, if it has one.
        cells: The grid to reduce it to.
        metres: The side of a cell.
        level: "l1c" or "l2a", if it is known.
        detect: Whether to run the detector. If not, the date is taken as its layer describes it.
        alone: There is no other date to compare it with.
    """
    known = cells.mean(image.glimpsed) > 0
    if layer is not None:
        kinds = Reason.NODATA, Reason.CLOUD, Reason.SHADOW
        found = [cells.mean((layer == kind.value) & image.glimpsed) > 0 for kind in kinds]
        layer = np.select(found, kinds).astype(np.uint8)
    roles = [role if has.any() else None for role, has in zip(image.roles, image.known, strict=True)]
    values, chances = np.zeros((0, *known.shape), np.float32), np.zeros((2, *known.shape), np.float32)
    if bands := detector.usable_bands(roles):
        means = cells.known_means([image.values[band] for band in bands], [image.known[band] for band in bands])
        values = np.stack(means).clip(-0.1, 2)
        chances = detector.probabilities(values, known, metres, level, alone) if detect else chances
    return View(values.astype(np.float16), known, chances.astype(np.float16), layer, level)


def judge(date: View, others: Sequence[View]) -> np.ndarray:
    """uint8 (layer, y, x): the layers that `correct.Layer` names, and a packed sky. All are 0 on clear ground.

    Args:
        date: The date to judge.
        others: Other dates of the same cells, nearest in time first. They may be cloudy, or have other bands.
    """
    layers = np.zeros((correct.LAYERS, *date.known.shape), np.uint8)
    if not len(date.values) or not date.known.any():
        layers[Layer.HIDDEN] = layers[Layer.SPOILT] = 0 if date.layer is None else date.layer
        return layers
    found, reference, confirmed = _against(date, others)
    logit, is_shadow = _logits(date, found, reference.known)
    strength = _strength(date, found, logit, reference.known)
    flagged = (logit > 0) & (strength > 0) & date.known
    if flagged.any():
        layers = _verdict(date, reference, found.weakened(strength, _six(date.values)), logit, flagged, is_shadow)
    odd = _oddness(date, confirmed & ~flagged, ~confirmed & ~flagged, logit > 0)
    layers[Layer.ODD] = (odd / correct.ODD_STEP).clip(0, 255)
    if date.layer is not None:
        layers[: Layer.FAINT, date.layer == Reason.NODATA.value] = Reason.NODATA
    return layers


def _verdict(
    date: View,
    reference: View,
    found: network.Prediction,
    logit: np.ndarray,
    flagged: np.ndarray,
    is_shadow: np.ndarray,
) -> np.ndarray:
    """The layers of a date in which something is flagged."""
    chance, transparency, added = special.expit(logit), found.transparency[0], date.values[0] - found.ground[0]
    poor = (transparency < CLEAR_ENOUGH) | (found.log_error[0] > np.log(SURE_ENOUGH))
    # The network may see new white ground under a cloud. It is far more often cloud.
    usual = np.median(reference.values[0][reference.known]) if reference.known.any() else np.inf
    whiter = found.ground[0] - np.where(reference.known, reference.values[0], usual)
    white = flagged & ((date.chances[0] > DETECTED) | ~_may_be_snow(found.ground)) & (whiter > OPAQUE)
    found.log_error[0][white] = np.log(2 * whiter[white])
    # A small patch whose texture shows, but which is changed far more than the cells around it, may be ground.
    size = rms(date.values[:4] - found.ground[:4])
    lone = (transparency > TRACE / 2) & (size > 2 * cv2.blur(size, (3 * REACH, 3 * REACH)) + PLAIN / 3)
    # So may a bright patch that is nowhere surely cloud.
    bright = flagged & (added > OPAQUE) & reference.known
    chance[white | grow(lone | (bright & ~joined(bright, logit > SURE_THICK)), 1)] *= correct.DOUBTFUL**2
    # The edge of a thick cloud cuts through cells, which then look clearer than some of their pixels are.
    core = white | (flagged & ((added > OPAQUE) | ((transparency < TRACE) & ~is_shadow)))
    thick = grow(core, 2 if reference.known.any() else 1) & date.known
    edge = grow(core, 4) & ~core & ~is_shadow
    found.log_error[0][edge] = np.log(EDGE_ERROR * np.maximum(np.exp(found.log_error[0]), size)[edge])
    flagged = flagged | thick
    spoilt = flagged * np.where(is_shadow, np.uint8(Reason.SHADOW), np.uint8(Reason.CLOUD))
    hidden = spoilt * (poor | thick | (not date.can_correct))
    faint = flagged & ~grow(white, 1) & ((added < OPAQUE) | (transparency > TRACE))
    return np.concatenate([[hidden, spoilt, faint, 0 * spoilt], correct.pack(chance, found) * grow(flagged, 1)])


def _against(date: View, others: Sequence[View]) -> tuple[network.Prediction, View, np.ndarray]:
    """What the network finds against the dates before and after; the clearest of them; and where any looks clear."""
    others = [other for other in others if len(other.values) and other.known.any() and not same_overpass(date, other)]
    bands = min(len(date.values), max((len(other.values) for other in others), default=6))
    others = [_aligned(date, other) for other in others if len(other.values) >= bands]
    others = _with_haze(others) if len(others) > 2 else others
    before, after = [other for other in others if not other.days > 0], [other for other in others if other.days > 0]
    sides = [before, after] if before and after else [others, others[1:]] if len(others) > 1 else [others]
    references = [_reference(date, side, bands) for side in sides]
    found = [_compare(date, reference, bands) for reference in references]
    clear = [each.known * (1 - each.chances.sum(axis=0)).clip(0) for each in references]
    if len(found) == 2:
        found = [_combined(found[0], found[1], *clear)]
    np.maximum(found[0].ground, 1e-4, out=found[0].ground)
    found[0].ground[bands:] = 0
    return (
        found[0],
        _reference(date, references, bands) if len(references) > 1 else references[0],
        np.max(clear, axis=0) > 0.5,
    )


def _logits(date: View, found: network.Prediction, referenced: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The logit that each cell is spoilt, and whether by a shadow.

    With nothing to compare with, the detector knows more kinds of ground than the network, so it has the first say.
    """
    logit, is_shadow = found.logits[0], found.logits[1] > 0
    if not referenced.all():
        cloud, shadow = date.doubt
        alone = special.logit((cloud + shadow).clip(1e-4, 1 - 1e-4)) - special.logit(np.float32(DETECTED))
        alone = cv2.dilate(alone, np.ones((3, 3), np.uint8))
        # The detector can miss a cloud that is wide and smooth.
        alone = np.where((date.values[0] - found.ground[0] > OPAQUE) & (logit > OVERRULES), logit, alone)
        logit = np.where(referenced, logit, np.maximum(alone, logit) if referenced.any() else alone)
        is_shadow = np.where(referenced | (cloud + shadow < 0.2), is_shadow, shadow > cloud)
    return logit, is_shadow


def _strength(date: View, found: network.Prediction, logit: np.ndarray, referenced: np.ndarray) -> np.ndarray:
    """The share of its correction that each cell gets: a finding counts only near a sure one, and fades out from it.

    A veil that runs on from a sure cloud counts in full. Elsewhere a faint haze must be surer than the rest, as the air
    and the season can look just like it over a whole scene.
    With no sure cloud in sight, so must a shadow, which may be a hillside or a wet field; and so must a patch in a hole
    of the reference, which may be a roof. The network carries its opinion of that patch a little past the hole's edge.
    """
    # Over snow, which changes its brightness with the light, any correction is large.
    snow = _may_be_snow(found.ground) & (found.ground[0] > 2 * OPAQUE)
    plain = (rms(date.values[:4] - found.ground[:4]) / PLAIN).clip(0, 1) * ~snow
    sure = logit + PLAIN_LOGIT * plain * referenced
    is_shadow = found.logits[1] > 0
    cloud = cv2.dilate(((logit > SURE[1]) & ~is_shadow).view(np.uint8), np.ones((SHADOW_REACH,) * 2, np.uint8))
    sure -= NO_CLOUD_LOGIT * ((cloud == 0) & np.where(grow(~referenced, 2), referenced.any(), is_shadow))
    if date.layer is not None:
        sure += SURE[1] * ((date.layer > 0) & (logit > 0))

    def nearby(logits: np.ndarray) -> np.ndarray:
        return cv2.blur(cv2.dilate(logits.clip(-1, SURE[1] + 1), np.ones((REACH, REACH), np.uint8)), (REACH, REACH))

    # A cell that has a reference must pass its own, higher bar to vouch for one that has none.
    alone = nearby(sure - np.float32(SURE[0] - SURE_ALONE) * referenced) > SURE_ALONE
    certain = (sure > SURE[1]) & date.known
    veil = joined((logit > 0) & date.known, certain) & grow(certain, JOINED)
    near = (nearby(np.where(veil, np.maximum(sure, SURE[1]), sure)) - SURE[0]) / (SURE[1] - SURE[0])
    return np.where(referenced, near, alone).clip(0, 1).astype(np.float32)


def _may_be_snow(ground: np.ndarray) -> np.ndarray:
    """Unlike cloud, snow is dark in the SWIR. A date without that band has 0 there."""
    return ground[4] < 0.6 * ground[0]


def _oddness(date: View, usual: np.ndarray, unconfirmed: np.ndarray, suspected: np.ndarray) -> np.ndarray:
    """The RMS departure of unconfirmed patches that are suspected, or look like none of the usual cells; else 0.

    It may be a small cloud, a shadow or snow, or just as well a lake. Only another date could tell.
    """
    usual, unconfirmed = usual & date.known, unconfirmed & date.known
    if np.count_nonzero(usual) < 100 or not unconfirmed.any():
        return np.zeros(usual.shape, np.float32)
    sample = date.values[:, usual][:, :: 1 + np.count_nonzero(usual) // 10_000].astype(np.float32)
    around = unconfirmed | (usual & grow(unconfirmed, 1))
    values, typical = date.values[:, around].astype(np.float32), np.median(sample, axis=1, keepdims=True)
    seen, asked = (np.log(each.clip(0) + 0.02) - np.log(typical.clip(0) + 0.02) for each in (sample, values))
    whitening = np.linalg.inv(np.linalg.cholesky(np.cov(seen) + 0.05**2 * np.eye(len(seen)))).astype(np.float32)
    size, strange = np.zeros(usual.shape, np.float32), np.zeros_like(usual)
    size[around] = rms(values - typical)
    strange[around] = rms(whitening @ asked) > np.quantile(rms(whitening @ seen), USUAL)
    # A narrow patch that runs on into the confirmed ground is a river or a road.
    narrow = ndimage.binary_opening(strange & ~joined(strange, usual), np.ones((2, 2)))
    patches = (ndimage.binary_opening(strange, np.ones((3, 3))) | narrow | suspected) & unconfirmed
    return cv2.dilate(size * patches, np.ones((3, 3), np.uint8))


def same_overpass(date: View, other: View) -> bool:
    """Whether two products show the same moment, and so the same clouds, whatever their grids and levels."""
    if abs(other.days) < 0.005 or abs(other.days) >= 1:  # between the two, one may be dated to the day alone
        return abs(other.days) < 1
    # The ground may look alike on two days, but clouds never do.
    both = date.known & other.known
    cloudy = both & (date.chances[0] > 0.5)
    if np.count_nonzero(cloudy) < 16:
        return False
    pairs = [(date.values[band][cells], other.values[band][cells]) for band in (0, 3) for cells in (both, cloudy)]
    with np.errstate(invalid="ignore", divide="ignore"):
        return not any(np.corrcoef(*pair)[0, 1] < SAME_OVERPASS_CORRELATION for pair in pairs)


def _aligned(date: View, other: View) -> View:
    """The other date moved by whole cells, if its texture plainly matches better so."""
    middle = tuple(slice(max(side - MATCHED, 0) // 2, (side + MATCHED) // 2) for side in date.known.shape)

    def texture(each: View) -> np.ndarray:
        nir = each.values[3][middle].astype(np.float32)
        return (nir - cv2.blur(nir, (5, 5))).clip(-0.03, 0.03) * (each.known[middle] & (each.chances[0][middle] < 0.5))

    own, theirs = texture(date), texture(other)
    scores = fft.irfft2(fft.rfft2(own) * fft.rfft2(theirs).conj(), own.shape)
    scores /= np.linalg.norm(own) * np.linalg.norm(theirs) + 1e-9
    best = np.unravel_index(scores.argmax(), own.shape)
    if scores[best] < max(LEAST_MATCH, 1.3 * scores[0, 0], 8 / np.sqrt(own.size)):
        return other
    steps = [
        np.arange(side) - (at + n // 2) % n + n // 2
        for side, at, n in zip(date.known.shape, best, own.shape, strict=True)
    ]
    rows, columns = np.ix_(*(step.clip(0, len(step) - 1) for step in steps))
    inside = (rows[:, 0] == steps[0])[:, None] & (columns[0] == steps[1])
    return replace(
        other,
        values=other.values[:, rows, columns],
        known=other.known[rows, columns] & inside,
        chances=other.doubt[:, rows, columns],
        layer=None,
    )


def _with_haze(dates: Sequence[View]) -> list[View]:
    """Doubt a reference where it is bluer or far darker than most: the detector passes even haze and shade."""
    shape = dates[0].known.shape[::-1]
    small = [-(-side // 6) for side in shape]
    layers = [[each.values[0], each.values[3], each.doubt.sum(axis=0) + ~each.known] for each in dates]
    shrunk = [cv2.resize(layer.astype("f4"), small, interpolation=cv2.INTER_AREA) for each in layers for layer in each]
    means = np.reshape(shrunk, (len(dates), 3, *small[::-1]))
    clear = means[:, 2:] < 0.5
    blue, nir = np.nanmedian(np.where(clear | ~clear.any(axis=0), means[:, :2], np.nan), axis=0)
    found = np.stack(
        [(means[:, 0] - blue - 0.005) / 0.04, (DARK - means[:, 1] / nir.clip(0.05)) / 0.3 * (nir > 0.05)], axis=1
    ).clip(0, 0.6)
    return [
        replace(each, chances=np.maximum(each.chances, [cv2.resize(layer, shape) for layer in doubt]))
        for each, doubt in zip(dates, found, strict=True)
    ]


def _six(values: np.ndarray) -> np.ndarray:
    """All six bands as float32. The second SWIR band is mostly two thirds of the first."""
    return np.concatenate([values, *[0.65 * values[-1:]] * (6 - len(values))], dtype=np.float32)


def _reference(date: View, others: Sequence[View], bands: int) -> View:
    """Each cell from the nearest date that looks clear around it, or else from the least doubtful."""
    values, chances = (np.zeros((count, *date.known.shape), np.float32) for count in (bands, 2))
    least = np.full(date.known.shape, np.inf, np.float32)
    for other in others:
        doubt = other.doubt
        around = cv2.blur(cv2.dilate(doubt.sum(axis=0), np.ones((5, 5), np.uint8)), (5, 5))
        better = other.known & (around < least - NEARLY_AS_CLEAR)
        air = {("l1c", "l2a"): 1, ("l2a", "l1c"): -1}.get((date.level or "", other.level or ""), 0) * AIR[:bands]
        np.copyto(values, other.values[:bands] + air, where=better)
        np.copyto(chances, doubt, where=better)
        np.copyto(least, around, where=better)
        if least.max() < NEARLY_AS_CLEAR:
            break
    return View(values, np.isfinite(least), chances, None, date.level)


def _compare(date: View, reference: View, bands: int) -> network.Prediction:
    return network.predict(
        _six(date.values[:bands]),
        _six(reference.values),
        chances=date.chances,
        reference_chances=reference.chances,
        known=date.known,
        referenced=reference.known,
        layer=np.zeros_like(date.known) if date.layer is None else np.where(date.layer > 0, 1, -1),
        swir=bands > 4,
    )


def _combined(
    first: network.Prediction, second: network.Prediction, first_clear: np.ndarray, second_clear: np.ndarray
) -> network.Prediction:
    """Weigh two comparisons by how clear their references are. What either explains is most likely ground."""
    weight = special.expit(4 * (first_clear - second_clear))
    found = network.Prediction(*(weight * a + (1 - weight) * b for a, b in zip(first, second, strict=True)))
    say = special.expit(4 * (first_clear - second_clear) + np.sign(second.logits[0] - first.logits[0]))
    found.logits[0] = say * first.logits[0] + (1 - say) * second.logits[0]
    return found
