"""The clear pixels of the sample as one table, grouped in small squares.

A residual that a whole square shares is cheap, since spreading carries it into the gap anyway. So the predictors are
fitted mostly on differences within squares. They then learn what spreading can't supply, and haze or a changed
field, which lifts a square as a whole, hardly bends them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from msi_fill.core.patch import Patch
from msi_fill.methods.regression.features import Features, Tile
from msi_fill.methods.regression.spread import Links

SIDE = 4
ENOUGH = 50


@dataclass(frozen=True)
class Examples:
    """One row for each pixel of each patch, row by row, and a last one that pads the squares."""

    inputs: np.ndarray
    targets: np.ndarray
    usable: np.ndarray
    starts: list[int]  # of the patches
    links: list[Links]
    shapes: list[tuple[int, int]]
    described: list[list[Tile]]  # the same inputs, as a Filler takes them

    @staticmethod
    def gather(patches: Sequence[Patch], features: Features) -> "Examples":
        shapes = [patch.window.shape for patch in patches]
        starts = np.cumsum([0, *(height * width for height, width in shapes)]).tolist()
        inputs = np.zeros((starts[-1] + 1, len(features.centre)), np.float32)
        targets = np.zeros((starts[-1] + 1, len(patches[0].scene.values)), np.float32)
        clear, guided = np.zeros((2, starts[-1] + 1), bool)
        links = [Links.even(shape) for shape in shapes]
        described = [
            list(features.tiles(patch, np.ones(patch.window.shape, bool), patch_links))
            for patch, patch_links in zip(patches, links, strict=True)
        ]
        for patch, start, stop, tiles in zip(patches, starts, starts[1:], described, strict=False):
            rows = inputs[start:stop].reshape(*patch.window.shape, inputs.shape[1])
            for tile in tiles if inputs.size else ():
                rows[tile.window.within()] = cv2.transpose(tile.features).reshape(*tile.window.shape, -1)
            targets[start:stop] = patch.scene.values.reshape(targets.shape[1], -1).T
            clear[start:stop], guided[start:stop] = patch.scene.seen.ravel(), patch.guided.ravel()
        usable = clear & guided if np.count_nonzero(clear & guided) >= ENOUGH else clear
        return Examples(inputs, targets, usable, starts, links, shapes, described)

    def tiles(self, patch: int, wanted: np.ndarray) -> Iterator[Tile]:
        return (Tile(tile.window, wanted[tile.window.within()], tile.features) for tile in self.described[patch])

    def without(self, hidden: Sequence[np.ndarray]) -> np.ndarray:
        """The usable rows that a fold leaves to learn from."""
        return self.usable & ~np.concatenate([*(pixels.ravel() for pixels in hidden), [False]])

    def squares(self, usable: np.ndarray, stride: int) -> np.ndarray:
        """(square, pixel) rows, with the padding row in place of those that aren't usable."""
        padding, found = len(usable) - 1, []
        for start, shape in zip(self.starts, self.shapes, strict=False):
            rows = np.arange(start, start + shape[0] * shape[1], dtype=np.int32)
            rows = np.pad(np.where(usable[rows], rows, padding).reshape(shape), (0, SIDE - 1), constant_values=padding)
            found.append(sliding_window_view(rows, (SIDE, SIDE))[::stride, ::stride].reshape(-1, SIDE * SIDE))
        squares = np.concatenate(found)
        return squares[(squares != padding).any(axis=1)]
