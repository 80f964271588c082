"""One pass over a target and its guides that maps the gaps, and gathers an overview and patches to learn from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from msi_fill.clouds import footprint, rim
from msi_fill.core.grid import Window
from msi_fill.core.patch import Image, Patch, Reason, Sample, count_depths, distance_to, grow, shrink
from msi_fill.core.scene import Scene
from msi_fill.engine.executor import Executor
from msi_fill.engine.prepare import PackedMap
from msi_fill.engine.select import Prepared, Selection

OVERVIEW_SIDE = 384
WHOLE = 700 * 700  # a scene up to this size is its own sample
SAMPLE = 40 * 128 * 128
MOST_ENTRIES = 32e6  # in a sample, which has fewer pixels if its dates have many bands
MOST_PATCHES = 128


@dataclass(frozen=True)
class Piece:
    """What one window adds to the survey."""

    reasons: PackedMap
    overview: Patch
    empty: list[np.ndarray]  # for each date, the overview's cells that hold no data at all
    unseen: PackedMap  # the pixels in which no date has data
    shore: np.ndarray  # see footprint.shared_shore
    patches: list[Patch]
    patterns: Counter[tuple[bool, ...]]
    depths: np.ndarray
    known: np.ndarray  # usable pixels in each band
    tally: np.ndarray  # pixels by Reason


@dataclass(frozen=True)
class Survey:
    area: Window
    reasons: PackedMap
    cell: int
    outside: np.ndarray  # on the overview
    beyond_swath: np.ndarray  # the part of that which lies beyond the scene's own edge
    beyond_outline: PackedMap  # the pixels that lie beyond all dates' data
    blank_is_outside: bool  # as in a product
    known: np.ndarray
    tally: np.ndarray

    @property
    def gaps(self) -> int:
        return int(self.tally.sum() - self.tally[[Reason.CLEAR, Reason.SUSPECT]].sum())

    def beyond_footprint(self, blank: np.ndarray, window: Window) -> np.ndarray:
        """The `blank` pixels beyond the outline, or in or beside a cell beyond the swath; of a product, all."""
        if self.blank_is_outside or not self.beyond_swath.any():
            return blank & (self.blank_is_outside or self.beyond_outline.read(window) > 0)
        rows, columns = (np.arange(part.start, part.stop) // self.cell for part in window.within(self.area))
        return blank & (grow(self.beyond_swath, 1)[np.ix_(rows, columns)] | (self.beyond_outline.read(window) > 0))


def hides_all_bands(reasons: np.ndarray) -> np.ndarray:
    """Nodata and masks are read band by band; these reasons hold for the whole pixel."""
    return (reasons == Reason.CLOUD.value) | (reasons == Reason.SHADOW.value) | (reasons == Reason.FAULTY.value)


def survey(series: Prepared, selection: Selection, executor: Executor) -> tuple[Survey, Sample]:
    request, scene = series.request, series.dates[selection.date].scene
    pieces = list(executor.map(_survey_window, request.area.tiles(request.side), series, selection, label="surveying"))
    return _merge(pieces, request.area, scene, request.options.resamples)


def _survey_window(series: Prepared, selection: Selection, window: Window) -> Piece:
    date, area = series.dates[selection.date], series.request.area
    cell = cell_size(area)
    image = date.corrected(window) if date.wants_screen_as_target else date.image(window)
    guides = tuple(guide.image(series, window) for guide in selection.guides)
    blanks = [date.blank(image), *(~guide.glimpsed for guide in guides)]
    image = image.hiding(blanks[0])
    # Where every date is blank there is nothing to fill.
    blank = blanks[0] if date.scene.nodata_is_outside else np.logical_and.reduce(blanks) & bool(guides)
    looks = guides and blank.any() and (series.request.options.resamples or not date.scene.nodata_is_outside)
    # Clouds and shifts aside, as the footprint goes by what the files hold.
    stored = [blanks[0], *(~series.dates[g.date].image(window).glimpsed for g in selection.guides)] if looks else []
    unseen = np.logical_and.reduce(stored) if stored else np.zeros(window.shape, bool)
    nodata, why, masked = ~image.seen, date.clouds(window).copy(), date.masked(window)
    # Clouds are often cut out beforehand and saved as nodata, which is a mask too.
    gap = blanks[0] if masked is None else np.asarray(masked.any(axis=0))
    if masked is not None:
        image = image.hiding(masked)
        why[gap] = Reason.CLEAR  # so that a mask on some bands leaves the others known
    image = image.hiding(why > 0)
    if gap.any() and (suspects := rim.missed(image, guides, gap)) is not None:
        why[suspects & (why == Reason.CLEAR)] = Reason.SUSPECT
        image = image.hiding(suspects)
    why[why == Reason.NODATA.value] = Reason.FAULTY
    why[nodata & ~hides_all_bands(why)] = Reason.NODATA
    if masked is not None:
        why[gap & ~nodata] = Reason.MASK

    patch = Patch(image, guides, window)
    return Piece(
        reasons=PackedMap.of(window, why[None]),
        overview=overview(patch, cell),
        empty=[shrink(~each, cell) == 0 for each in blanks],
        unseen=PackedMap.of(window, unseen[None]),
        shore=footprint.shared_shore(unseen, stored) if stored else np.zeros(2),
        patches=pick(patch, area, len(area.tiles(series.request.side)), series.request.context.rng("sample", window)),
        patterns=count_patterns(image),
        depths=count_depths(distance_to(image.seen)[~image.seen & ~blank]),
        known=np.array([np.count_nonzero(band) for band in image.known]),
        tally=np.array([np.count_nonzero(why == reason.value) for reason in Reason]),
    )


def _merge(pieces: Sequence[Piece], area: Window, scene: Scene, resamples: bool) -> tuple[Survey, Sample]:
    columns = len({piece.overview.window.left for piece in pieces})

    def mosaic(parts: Sequence[np.ndarray]) -> np.ndarray:
        return np.block([list(parts[start : start + columns]) for start in range(0, len(parts), columns)])

    def joined(images: Sequence[Image]) -> Image:
        return Image(
            mosaic([i.values for i in images]), mosaic([i.known for i in images]), images[0].roles, images[0].days
        )

    cell = cell_size(area)
    empty = [mosaic(parts) for parts in zip(*(piece.empty for piece in pieces), strict=True)]
    # A regular step, or a date with no data at all, is wanted wherever any date has ground.
    own_footprint = not (resamples or (empty[0].all() and len(empty) > 1))
    unseen, shared = PackedMap.join(piece.unseen for piece in pieces), np.logical_and.reduce(empty) & (len(empty) > 1)
    swath = empty[0] & own_footprint
    if own_footprint and not scene.nodata_is_outside:
        is_clipped = footprint.is_clipped(np.sum([piece.shore for piece in pieces], axis=0))
        swath = footprint.beyond_swath(swath & (not is_clipped))
        if footprint.is_striped(scene, unseen.read(area._replace(right=area.left + 1))[:, 0]):
            swath, unseen = swath | footprint.reaching_border(shared), PackedMap()
        unseen = unseen.joined_to_border(area)
    survey = Survey(
        area=area,
        reasons=PackedMap.join(piece.reasons for piece in pieces),
        cell=cell,
        outside=swath | footprint.reaching_border(shared),
        beyond_swath=swath,
        beyond_outline=unseen,
        blank_is_outside=scene.nodata_is_outside and own_footprint,
        known=np.sum([piece.known for piece in pieces], axis=0),
        tally=np.sum([piece.tally for piece in pieces], axis=0),
    )
    guides = tuple(joined(parts) for parts in zip(*(piece.overview.guides for piece in pieces), strict=True))
    overview = Patch(joined([piece.overview.scene for piece in pieces]), guides, area)
    patterns = sum((piece.patterns for piece in pieces), Counter[tuple[bool, ...]]())
    patches = [patch for piece in pieces for patch in piece.patches]
    frequent = common(patterns)
    other_gaps = patterns.total() > sum(patterns[pattern] for pattern in frequent)
    depths = np.sum([piece.depths for piece in pieces], axis=0)
    return survey, Sample(patches, overview, cell, frequent, other_gaps=other_gaps, depths=depths)


def cell_size(area: Window) -> int:
    """Pixels along the side of an overview cell: a power of two, so that windows hold whole cells."""
    cell = 4
    while area.shape[0] * area.shape[1] > (OVERVIEW_SIDE * cell) ** 2:
        cell *= 2
    return cell


def overview(patch: Patch, cell: int) -> Patch:
    # Where the scene is clear, all dates are averaged over the same pixels, so that they can be compared.
    clear = patch.scene.glimpsed
    cloudy = cv2.resize(
        (shrink(clear, cell) == 0).view(np.uint8), None, fx=cell, fy=cell, interpolation=cv2.INTER_NEAREST
    )[: clear.shape[0], : clear.shape[1]].view(bool)

    least = 0.25 * shrink(np.ones_like(clear), cell)

    def averaged(image: Image, pixels: np.ndarray) -> Image:
        weight, share = pixels.astype(np.float32), shrink(pixels, cell)
        values = (
            np.stack([shrink(band * weight, cell) for band in image.values])
            if weight.size > 256**2
            else shrink(image.values * weight, cell)
        )
        return Image(
            values / np.maximum(share, 1e-6), np.repeat([share >= least], len(values), 0), image.roles, image.days
        )

    guides = tuple(averaged(guide, guide.seen & (clear | cloudy)) for guide in patch.guides)
    return Patch(averaged(patch.scene, _complete(patch.scene)), guides, patch.window)


def pick(patch: Patch, area: Window, windows: int, rng: np.random.Generator) -> list[Patch]:
    """This window's share of the sample: squares with much clear ground, above all beside gaps.

    Where the scene shows none, they are squares that other dates see, in case it shows none anywhere.
    """
    pixels, bands = area.shape[0] * area.shape[1], sum(len(image.values) for image in (patch.scene, *patch.guides))
    if pixels <= min(WHOLE, MOST_ENTRIES / bands):
        return [patch]
    size = min(SAMPLE, MOST_ENTRIES / bands)
    side = 128 if windows * 128 * 128 <= size else 96
    if rng.random() * windows > min(MOST_PATCHES, 2 * size / side**2):
        return []
    quota = max(1, round(size / side**2 * patch.scene.known[0].size / pixels))
    clear = _complete(patch.scene)
    usable = clear & patch.guided if patch.guides else clear
    share = (shrink(usable, side) + 0.05 * shrink(clear, side) if clear.any() else shrink(patch.guided, side)).ravel()
    beside_gap = grow(shrink(~clear, side) > 0, 1).ravel()
    weight = (share**2 * (0.3 + beside_gap)).astype(float)
    if not weight.any():
        return []
    chosen = rng.choice(len(weight), min(quota, np.count_nonzero(weight)), replace=False, p=weight / weight.sum())
    squares = patch.window.tiles(side)
    return [patch.crop(squares[index]).copy() for index in sorted(chosen)]


def count_patterns(image: Image) -> Counter[tuple[bool, ...]]:
    """How often each set of known bands occurs, among the gap pixels."""
    blank = ~image.glimpsed
    partial = ~blank & ~image.seen
    found = Counter({(False,) * len(image.known): np.count_nonzero(blank)})
    if not partial.any():
        return found
    step = 1 + np.count_nonzero(partial) // 20_000
    patterns, counts = np.unique(image.known[:, partial][:, ::step].T, axis=0, return_counts=True)
    return found + Counter({tuple(p.tolist()): int(count) * step for p, count in zip(patterns, counts, strict=True)})


def common(patterns: Counter[tuple[bool, ...]]) -> list[tuple[bool, ...]]:
    """The patterns that deserve a fit of their own."""
    partial = Counter({pattern: count for pattern, count in patterns.items() if any(pattern)})
    return [pattern for pattern, count in partial.most_common(2) if count >= max(200, partial.total() / 4)]


def _complete(image: Image) -> np.ndarray:
    """The pixels that have every band that occurs here at all."""
    present = np.asarray(image.known.any(axis=(1, 2)))
    return image.seen if present.all() or not present.any() else image.select(present).seen
