"""The sample's clear pixels as one table, grouped in small squares, and the ridge regression on them.

A residual that a whole square shares is cheap, since spreading carries it into the gap anyway. So the predictors are
fitted mostly on differences within squares. They then learn what spreading can't supply, and haze or a changed
field, which lifts a square as a whole, hardly bends them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from msi_fill.core.patch import Patch
from msi_fill.methods.regression.features import BATCH, Batch, Features, Tuning
from msi_fill.methods.regression.spread import Links

SIDE = 4
ENOUGH = 50
PENALTIES = (1.6e-5, 6.4e-5, 2.5e-4, 1e-3, 4e-3)
ODD = 3  # a square that departs from the baseline so many times the usual, squared, counts half
MOST_SQUARES = 16_000


@dataclass(frozen=True)
class Examples:
    """One row for each pixel of each patch, row by row, and a last one that pads the squares."""

    inputs: np.ndarray
    baselines: np.ndarray
    targets: np.ndarray  # the scene less the baseline
    usable: np.ndarray
    starts: list[int]  # of the patches
    links: list[Links]

    @staticmethod
    def gather(patches: Sequence[Patch], guides: Sequence[np.ndarray], features: Features) -> "Examples":
        """`guides` holds each patch's guides, completed."""
        starts = np.cumsum([0, *(patch.scene.seen.size for patch in patches)]).tolist()
        inputs = np.zeros((starts[-1] + 1, len(features.scale)), np.float32)
        baselines, targets = np.zeros((2, starts[-1] + 1, len(patches[0].scene.values)), np.float32)
        clear, guided = np.zeros((2, starts[-1] + 1), bool)
        links = [Links.even(patch.window.shape) for patch in patches]
        for patch, layers, own, start, stop in zip(patches, guides, links, starts, starts[1:], strict=False):
            for batch in features.batches(layers, np.ones(patch.window.shape, bool), own):
                inputs[start + batch.pixels], baselines[start + batch.pixels] = (
                    batch.inputs.T,
                    np.transpose(batch.baseline),
                )
            targets[start:stop] = patch.scene.values.reshape(targets.shape[1], -1).T
            clear[start:stop], guided[start:stop] = patch.scene.seen.ravel(), patch.guided.ravel()
        targets -= baselines
        usable = clear & guided if np.count_nonzero(clear & guided) >= ENOUGH else clear
        return Examples(inputs, baselines, targets, usable, starts, links)

    def batches(self, patch: int, wanted: np.ndarray) -> Iterator[Batch]:
        everywhere = np.flatnonzero(wanted)
        for pixels in np.array_split(everywhere, 1 + len(everywhere) // BATCH):
            yield Batch(
                pixels, *(table.take(self.starts[patch] + pixels, 0).T for table in (self.inputs, self.baselines))
            )

    def without(self, hidden: Sequence[np.ndarray]) -> np.ndarray:
        """The usable rows that a fold leaves to learn from."""
        return self.usable & ~np.concatenate([*(pixels.ravel() for pixels in hidden), [False]])

    def squares(self, usable: np.ndarray, stride: int) -> np.ndarray:
        """(square, pixel) rows, with the padding row in place of those that aren't usable."""
        padding, found = len(usable) - 1, []
        for start, links in zip(self.starts, self.links, strict=False):
            shape = links.right.shape
            rows = np.arange(start, start + shape[0] * shape[1], dtype=np.int32)
            rows = np.pad(np.where(usable[rows], rows, padding).reshape(shape), (0, SIDE - 1), constant_values=padding)
            found.append(sliding_window_view(rows, (SIDE, SIDE))[::stride, ::stride].reshape(-1, SIDE * SIDE))
        squares = np.concatenate(found)
        return squares[(squares != padding).any(axis=1)]


def fit_ridges(examples: Examples, folds: Sequence[np.ndarray], tuning: Tuning) -> list[np.ndarray]:
    """(feature, band) weights from all usable rows, then from each fold's, with the penalty best for the withheld."""
    size = examples.inputs.shape[1]
    step = 1 + np.count_nonzero(examples.usable) // (16 * MOST_SQUARES)
    squares = examples.squares(examples.usable, 4)[::step]
    present = examples.usable[squares]
    table = np.concatenate([examples.inputs.take(squares, axis=0), examples.targets.take(squares, axis=0)], axis=2)
    table -= table.sum(axis=(0, 1), dtype=float).astype(np.float32) / present.sum()
    table *= present[..., None]
    if tuning.baseline:
        departure = np.square(table[..., size:]).sum(axis=(1, 2)) / present.sum(axis=1, dtype=np.float32)
        table /= np.sqrt(1 + departure / (ODD * np.median(departure) + np.float32(1e-12)))[:, None, None]
    whole, count = _moments(table, present, tuning.shared), present.sum()
    # A square that a child mask touches is withheld whole, so the folds' moments follow by subtraction.
    touched = [(present & ~usable[squares]).any(axis=1) for usable in folds]
    withheld = [(_moments(table[rows], present[rows], tuning.shared), present[rows].sum()) for rows in touched]

    def solve(moments: np.ndarray, pixels: int, penalty: float) -> np.ndarray:
        damping = (penalty * pixels + 0.003 * size) * np.eye(size)
        return np.linalg.solve(moments[:size, :size] + damping, moments[:size, size:])

    def loss(penalty: float) -> float:
        total = 0.0
        for moments, pixels in withheld:
            weights = solve(whole - moments, count - pixels, penalty)
            total += (weights * (moments[:size, :size] @ weights - 2 * moments[:size, size:])).sum()
        return total

    penalty = min(PENALTIES, key=loss) if withheld else PENALTIES[1]
    fits = [solve(whole - moments, count - pixels, penalty) for moments, pixels in [(0, 0), *withheld]]
    return [weights.astype(np.float32) for weights in fits]


def _moments(table: np.ndarray, present: np.ndarray, shared: float) -> np.ndarray:
    rows = table.reshape(-1, table.shape[2])
    sums = np.ones(table.shape[1], np.float32) @ table / np.sqrt(present.sum(axis=1, keepdims=True), dtype=np.float32)
    return (rows.T @ rows).astype(float) - (1 - shared) * (sums.T @ sums).astype(float)
