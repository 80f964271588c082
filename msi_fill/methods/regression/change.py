"""Change on the ground that a gap hides, such as a burn or a flood.

It may run up to a gap's edge. Spreading carries some of it in, but where it ends can't be seen. Or it may show only
as a conflict between the views before and after, and then its day is unknown. Either way a pixel has changed or it
hasn't, so its error may be the whole size of the change.
"""

from typing import NamedTuple

import cv2
import numpy as np
from scipy import sparse

from msi_fill.core.patch import Image, Patch, grow, rms
from msi_fill.methods.regression.temporal import SAME_DAY, Temporal, haze_band

CELL = 20  # pixels; a change must hold along this much of the edge
FEWEST = 36  # pixels of the edge in a cell
LEAST = 2.0  # typical residuals
LIKELY = 0.1  # the share of a pixel's surroundings that has changed, from which the change counts in full
SETTLED = 8  # pixels from the edge, within which the visible ground still tells

# Two views conflict where they differ by this much reflectance, more for each day between them, and by so many
# times their usual difference. The region runs on while the difference keeps a share of that.
LEAST_STEP, STEP_A_DAY, UNUSUAL, RIM = 0.03, 0.0005, 4.0, 0.5
USUAL, USUAL_A_DAY = 0.006, 0.001  # the most that counts as their usual difference
STEADY = 3.0  # a step is so many times the change to the next view on either side
LOSS, FOR_LOSS = 0.1, 1.8  # a fall in NDVI, which is abrupt more often than a rise; it eases both tests by this
WHITE = 0.04  # a step in blue, beyond which the brighter side is snow or cloud
DAYS_FOR_NOISE = 40  # a view whose cloud and haze make a noise of 1 is as good as a clean one this much further off
MOST_GAIN = 1.1  # in matching a view's colour to the scene's
LIFT = np.float32(0.1)  # added before a ratio, so that the match is part gain and part offset
FEWEST_VISIBLE = 12  # pixels of a change, whose state then counts as much as nearness in time
ALIKE = 0.9  # the cosine between the spectra of two changes of one kind
STEP_MARGIN = 1.2  # on the size of a conflict, for the bound to cover both sides
NEAR_SIDE, ON_SIDE = 0.25, 0.1  # of the way from one side to the other


def along_edge(residual: np.ndarray, where: tuple[np.ndarray, ...], typical: float) -> dict[str, np.ndarray]:
    """For (pixel, band) residuals beside the gaps: whether each lies in a change, and that times the change's size."""
    rows, columns = (axis // CELL for axis in where)
    cells = rows * (columns.max(initial=0) + 1) + columns
    counts = np.bincount(cells, minlength=1)
    members = sparse.csr_array(
        (np.ones(len(cells), np.float32), (cells, np.arange(len(cells)))), (len(counts), len(cells))
    )
    size = (rms((members @ residual).T) / np.maximum(counts, FEWEST))[cells].astype(np.float32)
    changed = size > LEAST * typical
    return {"changed": changed.astype(np.float32), "change": changed * size}


def under_gap(spread: dict[str, np.ndarray], depth: np.ndarray) -> np.ndarray:
    """The error that unseen change may cause, in reflectance, from `along_edge` spread into the gap."""
    return np.abs(spread["change"]) / np.maximum(spread["changed"], np.float32(LIKELY)) * np.minimum(depth / SETTLED, 1)


class Side(NamedTuple):
    """Each pixel's best view on one side of the scene's date, in the scene's colours."""

    values: np.ndarray  # (band, y, x)
    days: np.ndarray  # (y, x) distance; NaN where there is no view
    rank: np.ndarray  # (y, x) place among the views
    views: list[Image]  # best first


def settle(temporal: Temporal, patch: Patch, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the views before and after conflict, put the likelier one in the filled `values`.

    Gives (y, x) those pixels, and the error in reflectance that covers both sides.
    """
    ranked = np.argsort(np.abs(temporal.days) + DAYS_FOR_NOISE * temporal.spoilt)
    sides = [[place for place in ranked if sign * temporal.days[place] > -SAME_DAY] for sign in (-1, 1)]
    if not all(sides):
        return np.zeros_like(patch.scene.seen), np.zeros_like(values[0])
    views, filled = temporal.views(patch), np.where(patch.scene.known, patch.scene.values, values)
    before, after = (_side([views[place] for place in side], temporal.days[side], filled) for side in sides)
    conflict, step = _resolve(before, after, patch.scene, values)
    return conflict, np.float32(STEP_MARGIN) * step * conflict


def _side(views: list[Image], days: np.ndarray, scene: np.ndarray) -> Side:
    values, distance, rank = (
        scene.copy(),
        np.full(scene.shape[1:], np.nan, np.float32),
        np.zeros(scene.shape[1:], np.uint8),
    )
    step = 1 + max(distance.shape) // 24
    for margin in (2, 0):  # a cloud's rim only where nothing else shows
        for place, view in enumerate(views):
            if not (missing := np.isnan(distance)).any():
                break
            if (taken := missing & ~grow(~view.seen, margin)).any():
                shared, gain = view.seen[::step, ::step], np.ones((len(scene), 1, 1), np.float32)
                if shared.any():
                    own, other = (np.abs(image[:, ::step, ::step][:, shared]) + LIFT for image in (scene, view.values))
                    gain[:, 0, 0] = np.median(own / other, axis=1).clip(1 / MOST_GAIN, MOST_GAIN)
                np.copyto(values, view.values * gain + LIFT * (gain - 1), where=taken)
                distance[taken], rank[taken] = abs(days[place]), place
    return Side(values, distance, rank, views)


def _resolve(before: Side, after: Side, scene: Image, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    step, conflict = rms(after.values - before.values), np.zeros_like(scene.seen)
    lost = _greenness(before.values, scene) - _greenness(after.values, scene) > LOSS
    at, region = _regions(step, before.days + after.days, np.where(lost, np.float32(FOR_LOSS), np.float32(1)))
    if not len(at):
        return conflict, step
    first, second, visible = _taken(before.values, at), _taken(after.values, at), scene.seen.take(at)
    sizes, shown_pixels = np.bincount(region), np.bincount(region, visible)

    def mean(quantity: np.ndarray) -> np.ndarray:
        return np.bincount(region, quantity) / sizes

    def progress(image: np.ndarray) -> np.ndarray:
        """0 if a pixel is like the view before, 1 if like that after."""
        along = ((_taken(image, at) - first) * (second - first)).sum(axis=0)
        return (along / (np.square(second - first).sum(axis=0) + 1e-12)).clip(0, 1)

    # A step stands out from how the ground varies on either side, as surf, growth and a missed cloud don't.
    # Its darker side may be brief, as a flood is, unless it is darker in every band, as a missed shadow is.
    shift, size = np.array([mean(band) for band in second - first]), mean(step.take(at))
    darkens = shift.sum(axis=0) < 0
    steady = np.where(mean(lost.take(at)) > 0.5, STEADY / FOR_LOSS, STEADY)
    varies = [steady * mean(rms(_next(side, at) - _taken(side.values, at))) > size for side in (before, after)]
    shaded = np.where(darkens, shift, -shift).max(axis=0) < 0
    abrupt = ~np.where(darkens, varies[0] | (varies[1] & shaded), varies[1] | (varies[0] & shaded))

    # What shows of a region decides, or else what the fill learned from changes of its kind, or else time.
    chance = mean(before.days.take(at) / (before.days.take(at) + after.days.take(at) + 1e-6))
    chance = np.where(np.abs(haze_band(scene) @ shift) > np.maximum(WHITE, size / 2), darkens, chance)
    filled, weight = progress(values), shown_pixels / FEWEST_VISIBLE
    shown = np.bincount(region, progress(scene.values) * visible) / np.maximum(shown_pixels, 1)
    kinds, examples = shift / (np.linalg.norm(shift, axis=0) + 1e-12), np.argsort(-shown_pixels)[:100]
    learned = (kinds.T @ kinds[:, examples] > ALIKE) @ shown_pixels[examples] > FEWEST_VISIBLE
    shown = np.where(learned & (weight <= 1), mean(filled), shown)
    changed = np.where(learned, shown, (chance + weight * shown) / (1 + weight))[region] > 0.501
    gradual = learned & (np.abs(shown - 0.5) < 0.5 - NEAR_SIDE)

    kept = (abrupt & ~gradual)[region] & ~scene.glimpsed.take(at)
    conflict.put(at[kept], True)
    # A fill that has learned from the change is only moved towards its side.
    off = changed - filled
    moved = _taken(values, at) + (off - off.clip(-ON_SIDE, ON_SIDE)) * (second - first)
    chosen = np.where(learned[region], moved, np.where(changed, second, first))
    values[:, *np.divmod(at[kept], values.shape[2])] = chosen[:, kept]
    return conflict, step


def _greenness(values: np.ndarray, like: Image) -> np.ndarray:
    """(y, x) NDVI; 0 without its bands."""
    nir = next((role for role in ("nir", "nir08") if role in like.roles), None)
    if not nir or "red" not in like.roles:
        return np.zeros_like(values[0])
    high, low = values[like.roles.index(nir)], values[like.roles.index("red")]
    return (high - low) / (np.abs(high + low) + np.float32(0.02))


def _regions(step: np.ndarray, span: np.ndarray, leniency: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flat indexes of the pixels where the step is large, and the number of each one's connected region."""
    known = step[np.isfinite(span)]
    # The cap lets a change of the whole scene stand out, if it was quick.
    usual = np.minimum(np.median(known[:: 1 + len(known) // 5000]) if len(known) else 0, USUAL + USUAL_A_DAY * span)
    excess = np.nan_to_num(step / np.maximum(LEAST_STEP + STEP_A_DAY * span, UNUSUAL * usual / leniency)).astype(
        np.float32
    )
    if not (core := ~grow(excess < 1, 1)).any():
        return np.zeros(0, int), np.zeros(0, int)
    large = (cv2.medianBlur(excess, 3) > RIM) & (excess > 0)
    labels = cv2.connectedComponents(large.view(np.uint8), connectivity=4)[1]
    cored = np.unique(labels[core])
    at = np.flatnonzero(np.isin(labels, cored))
    return at, np.searchsorted(cored, labels.take(at))


def _next(side: Side, at: np.ndarray) -> np.ndarray:
    """(band, pixel): the second best view on that side, or the best again."""
    values, rank = _taken(side.values, at), side.rank.take(at)
    for place in reversed(range(1, min(rank.max(initial=0) + 5, len(side.views)))):
        further = side.views[place].seen.take(at) & (rank < place)
        values[:, further] = side.views[place].values[:, *np.divmod(at[further], side.days.shape[1])]
    return values


def _taken(values: np.ndarray, at: np.ndarray) -> np.ndarray:
    return values[:, *np.divmod(at, values.shape[2])]
