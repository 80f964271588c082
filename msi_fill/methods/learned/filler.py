"""Filling pixels that lack every band: predict them from the guides, then spread the residual in from their edge."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from msi_fill.methods.learned.features import Features, Tile
from msi_fill.methods.learned.predictor import Predictor
from msi_fill.methods.learned.regional import Regional
from msi_fill.methods.learned.spread import Links, spread
from msi_fill.methods.learned.trust import Trust
from msi_fill.patch import Patch, distance_to, grow

SHORE = 2  # pixels of clear ground that are predicted, for their residual
MOMENTUM = 0.5  # how far the residual's slope at the edge carries on


@dataclass(frozen=True)
class Guess:
    """For the gap pixels, row by row."""

    values: np.ndarray  # (pixel, band)
    cues: np.ndarray  # (pixel, cue)
    depth: np.ndarray
    change: np.ndarray  # the size of `carried`, in typical residuals
    carried: np.ndarray  # the part of `values` that was spread in
    parts: np.ndarray  # each predictor's part in `values`, along the axes that were asked for


@dataclass(frozen=True)
class Filler:
    features: Features
    predictor: Predictor
    mean: np.ndarray
    regional: Regional
    trust: Trust

    def fill(self, patch: Patch) -> Guess:
        links = Links.even(patch.window.shape)
        return self.guess(patch, self.features.tiles(patch, grow(~patch.scene.seen, SHORE), links), links)

    def guess(self, patch: Patch, tiles: Iterable[Tile], links: Links, axes: np.ndarray | None = None) -> Guess:
        """`axes` (band, n) asks for each predictor's part too, which is what trust is fitted on."""
        known, bands = patch.scene.seen, len(self.mean)
        extra = 0 if axes is None else axes.shape[1]
        # Rows come tile by tile. `row` finds a pixel's.
        row, count, blocks = np.zeros(known.shape, np.int32), 0, []
        for tile in tiles:
            opinions = self.predictor(tile.rows)
            drift = self.regional.at(tile.window.moved(patch.window.top, patch.window.left))[tile.pixels]
            predicted = self.trust.blend(opinions.ridge, opinions.correction, drift) + self.mean
            parts = [] if axes is None else [part @ axes for part in (opinions.ridge, opinions.correction, drift)]
            blocks.append(np.concatenate([predicted, *parts, opinions.cues], axis=1))
            row[tile.window.within()][tile.pixels] = np.arange(count, count := count + len(predicted))
        table = np.concatenate(blocks)
        del blocks

        shore = np.flatnonzero(known & grow(~known, SHORE)).astype(np.int32)
        beside = table[row.ravel()[shore], : bands + 3 * extra]
        residual = patch.scene.values[:, *np.unravel_index(shore, known.shape)].T - beside[:, :bands]
        slope = residual - _neighbourly(residual, shore, links)
        edge = np.column_stack([residual + MOMENTUM * slope, _rms(residual), np.ones(len(shore)), beside[:, bands:]])
        inward = spread(edge.astype(np.float32), shore, known, links)

        table, depth = table.take(row[~known], axis=0), distance_to(known)[~known]
        carried, unrest, support = inward[:, :bands], inward[:, bands], np.clip(inward[:, bands + 1], 0, 1)
        values = table[:, :bands] + self.trust.at_depth(depth)[:, None] * carried
        carried_size, floor = _rms(carried), self.trust.typical_residual
        cues = np.column_stack(
            [
                np.log(0.5 * floor + carried_size),
                np.log(np.maximum(unrest, 0) + (1.05 - support) * floor),
                np.log(_rms(values) + 0.02),
                table[:, bands + 3 * extra :],
            ]
        )
        parts = table[:, bands : bands + 3 * extra] - inward[:, bands + 2 :]
        return Guess(values, cues, depth, carried_size / floor, carried, parts)


def _rms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows) / np.float32(rows.shape[1]))


def _neighbourly(values: np.ndarray, at: np.ndarray, links: Links) -> np.ndarray:
    """Each of the pixels' values, averaged with those of its neighbours that are among them."""
    others, weights = links.neighbours(at)
    rows = np.searchsorted(at, others).clip(max=max(len(at) - 1, 0))
    weights = weights * (at[rows] == others)
    total = np.einsum("ij,ijk->ik", weights, values[rows]) + 0.1 * values
    return total / (weights.sum(axis=1, keepdims=True) + 0.1)
