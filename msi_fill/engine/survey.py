"""One pass over all dates that maps the gaps, and gathers the overview and the sample to learn from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from msi_fill.clouds import footprint
from msi_fill.core.grid import Window
from msi_fill.core.patch import Image, Patch, Reason, Sample, count_depths, distance_to, grow
from msi_fill.core.scene import Scene
from msi_fill.engine import sampling, screening
from msi_fill.engine.lineup import Lineup, hide_mask
from msi_fill.engine.packed import PackedMap
from msi_fill.methods.base import Context

WINDOW = 1024
HALO = 32


@dataclass(frozen=True)
class Piece:
    """What one window adds to the survey."""

    reasons: list[PackedMap]  # of the scene, then of each guide
    overview: Patch
    empty: list[np.ndarray]  # for each date, the overview's cells that hold no data at all
    patches: list[Patch]
    patterns: Counter[tuple[bool, ...]]
    depths: np.ndarray
    known: np.ndarray  # usable pixels in each band
    tally: np.ndarray  # pixels by Reason


@dataclass(frozen=True)
class Survey:
    area: Window
    reasons: list[PackedMap]
    cell: int
    outside: np.ndarray  # on the overview
    known: np.ndarray
    tally: np.ndarray

    @property
    def gaps(self) -> int:
        return int(self.tally.sum() - self.tally[[Reason.CLEAR, Reason.SUSPECT]].sum())

    def beyond_footprint(self, scene: Scene, stored: Image, window: Window) -> np.ndarray:
        """The blank pixels in or beside an overview cell that lies outside; of a product, all blank pixels."""
        if scene.nodata_is_outside:
            return _blank(stored, scene)
        if not self.outside.any():
            return np.zeros(window.shape, bool)
        rows, columns = (np.arange(part.start, part.stop) // self.cell for part in window.within(self.area))
        return grow(self.outside, 1)[np.ix_(rows, columns)] & _blank(stored, scene)


def hides_all_bands(reasons: np.ndarray) -> np.ndarray:
    """Nodata and masks are read band by band; these reasons hold for the whole pixel."""
    return (reasons == Reason.CLOUD.value) | (reasons == Reason.SHADOW.value) | (reasons == Reason.FAULTY.value)


def _blank(stored: Image, scene: Scene) -> np.ndarray:
    """The pixels that hold no data. A product's swath ends raggedly, band by band, so there most bands will do."""
    if scene.nodata_is_outside:
        return 2 * stored.known.sum(axis=0, dtype=np.uint16) < len(stored.known)
    return ~stored.glimpsed


def survey_window(
    scene: Scene,
    histories: Sequence[Scene],
    mask: Scene | None,
    lineup: Lineup,
    window: Window,
    area: Window,
    context: Context,
) -> Piece:
    outer = window.grown(HALO).clipped(area)
    core, cell = window.within(outer), sampling.cell_size(area)
    dates = [lineup.scene, *lineup.guides.values()]
    scenes = [scene, *(histories[index] for index in lineup.guides)]
    images = [date.image(source, outer) for date, source in zip(dates, scenes, strict=True)]
    blanks = [_blank(image, source) for image, source in zip(images, scenes, strict=True)]
    images = [image.hiding(blank) for image, blank in zip(images, blanks, strict=True)]
    empty = [sampling.shrink(~blank[core], cell) == 0 for blank in blanks]
    # Where every date is blank there is nothing to fill.
    blank = blanks[0] if scene.nodata_is_outside else np.logical_and.reduce(blanks) & (len(images) > 1)
    nodata = ~images[0].seen
    masked = lineup.masked(mask, outer)
    images[0] = hide_mask(images[0], scene, masked)
    masked = None if masked is None else np.asarray(masked.any(axis=0))

    evidence = [date.cloud_evidence(outer) for date in dates]
    reasons = screening.screen(images, evidence, [date.darkest for date in dates], masked, scene.grid.pixel_size)
    if masked is not None:
        reasons[0][masked] = Reason.CLEAR  # so that a mask on some bands leaves the others known
    images = [
        image.hiding(reason != Reason.CLEAR.value).crop(*core) for image, reason in zip(images, reasons, strict=True)
    ]
    why = reasons[0]
    why[why == Reason.NODATA.value] = Reason.FAULTY
    why[nodata & ~hides_all_bands(why)] = Reason.NODATA
    if masked is not None:
        why[masked & ~nodata] = Reason.MASK

    patch = Patch(images[0], tuple(images[1:]), window)
    return Piece(
        reasons=[PackedMap.of(window, reason[core]) for reason in reasons],
        overview=sampling.overview(patch, cell),
        empty=empty,
        patches=sampling.pick(patch, area, len(area.tiles(WINDOW)), context.rng("sample", window)),
        patterns=sampling.count_patterns(patch.scene),
        depths=count_depths(distance_to(patch.scene.seen)[~patch.scene.seen & ~blank[core]]),
        known=np.array([np.count_nonzero(band) for band in patch.scene.known]),
        tally=np.array([np.count_nonzero(why[core] == reason.value) for reason in Reason]),
    )


def merge(pieces: Sequence[Piece], area: Window, nodata_is_outside: bool) -> tuple[Survey, Sample]:
    columns = len({piece.overview.window.left for piece in pieces})

    def mosaic(parts: Sequence[np.ndarray]) -> np.ndarray:
        return np.block([list(parts[start : start + columns]) for start in range(0, len(parts), columns)])

    def joined(images: Sequence[Image]) -> Image:
        return Image(mosaic([i.values for i in images]), mosaic([i.known for i in images]), images[0].roles)

    cell = sampling.cell_size(area)
    empty = [mosaic(parts) for parts in zip(*(piece.empty for piece in pieces), strict=True)]
    survey = Survey(
        area=area,
        reasons=[PackedMap.join(parts) for parts in zip(*(piece.reasons for piece in pieces), strict=True)],
        cell=cell,
        outside=footprint.outside(empty, nodata_is_outside),
        known=np.sum([piece.known for piece in pieces], axis=0),
        tally=np.sum([piece.tally for piece in pieces], axis=0),
    )
    guides = tuple(joined(parts) for parts in zip(*(piece.overview.guides for piece in pieces), strict=True))
    overview = Patch(joined([piece.overview.scene for piece in pieces]), guides, area)
    patterns = sum((piece.patterns for piece in pieces), Counter[tuple[bool, ...]]())
    patches = [patch for piece in pieces for patch in piece.patches]
    common = sampling.common(patterns)
    other_gaps = patterns.total() > sum(patterns[pattern] for pattern in common)
    depths = np.sum([piece.depths for piece in pieces], axis=0)
    return survey, Sample(patches, overview, cell, common, other_gaps=other_gaps, depths=depths)
