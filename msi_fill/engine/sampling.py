"""Cutting a large scene down to what can be learned from: an overview, and a few patches."""

from collections import Counter

import cv2
import numpy as np

from msi_fill.core.grid import Window
from msi_fill.core.patch import Image, Patch, grow

OVERVIEW_SIDE = 384
WHOLE = 700 * 700  # a scene up to this size is its own sample
SAMPLE = 40 * 128 * 128
MOST_PATCHES = 128


def cell_size(area: Window) -> int:
    """Pixels along the side of an overview cell: a power of two, so that windows hold whole cells."""
    cell = 4
    while area.shape[0] * area.shape[1] > (OVERVIEW_SIDE * cell) ** 2:
        cell *= 2
    return cell


def shrink(layer: np.ndarray, cell: int) -> np.ndarray:
    """The mean of each cell, counting what lies past the edge as 0."""
    rows, columns = (-side % cell for side in layer.shape)
    layer = np.asarray(layer, np.float32)
    padded = np.pad(layer, ((0, rows), (0, columns))) if rows or columns else layer
    return cv2.resize(padded, (padded.shape[1] // cell, padded.shape[0] // cell), interpolation=cv2.INTER_AREA)


def overview(patch: Patch, cell: int) -> Patch:
    # Where the scene is clear, all dates are averaged over the same pixels, so that they can be compared.
    clear = patch.scene.glimpsed
    cloudy = cv2.resize(
        (shrink(clear, cell) == 0).view(np.uint8), None, fx=cell, fy=cell, interpolation=cv2.INTER_NEAREST
    )[: clear.shape[0], : clear.shape[1]].view(bool)

    def averaged(image: Image, pixels: np.ndarray) -> Image:
        weight = pixels.astype(np.float32)
        share = shrink(weight, cell)
        values = np.stack([shrink(band * weight, cell) for band in image.values]) / np.maximum(share, 1e-6)
        return Image(
            values, np.repeat([share >= 0.25 * shrink(np.ones_like(weight), cell)], len(values), 0), image.roles
        )

    guides = tuple(averaged(guide, guide.seen & (clear | cloudy)) for guide in patch.guides)
    return Patch(averaged(patch.scene, _complete(patch.scene)), guides, patch.window)


def pick(patch: Patch, area: Window, windows: int, rng: np.random.Generator) -> list[Patch]:
    """This window's share of the sample: squares with much clear ground, above all beside gaps."""
    pixels = area.shape[0] * area.shape[1]
    if pixels <= WHOLE:
        return [patch] if patch.scene.known.any() else []
    if rng.random() * windows > MOST_PATCHES:
        return []
    side = 128 if windows * 128 * 128 <= SAMPLE else 96
    quota = max(1, round(SAMPLE / side**2 * patch.scene.known[0].size / pixels))
    clear = _complete(patch.scene)
    usable = clear & patch.guided if patch.guides else clear
    share = (shrink(usable, side) + 0.05 * shrink(clear, side)).ravel()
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
