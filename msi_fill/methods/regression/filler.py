"""Filling pixels that lack every band: predict them from the guides, then spread the residual in from their edge."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from msi_fill.core.grid import Window
from msi_fill.core.patch import Patch, distance_to, grow
from msi_fill.methods.regression import change
from msi_fill.methods.regression.features import Features, Tile
from msi_fill.methods.regression.predictor import CUES, Predictor
from msi_fill.methods.regression.regional import Regional
from msi_fill.methods.regression.spread import Links, spread
from msi_fill.methods.regression.trust import Trust

BATCH = 8192
SHORE = 2  # pixels of clear ground that are predicted, for their residual
MOMENTUM = 0.9  # how far the residual's slope at the edge carries on


@dataclass(frozen=True)
class Guess:
    """`values` is (band, y, x). The rest is for the gap pixels, row by row."""

    values: np.ndarray
    cues: np.ndarray  # (cue, pixel)
    depth: np.ndarray
    change: np.ndarray  # how much the pixel may have changed unseen
    parts: np.ndarray  # (pixel, part): what was spread in, then each predictor's share, along the axes asked for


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
        values, cues, shares = self._predict(patch.window, tiles, axes)
        shore = np.flatnonzero(known & grow(~known, SHORE)).astype(np.int32)
        rows, columns = np.divmod(shore, known.shape[1])
        residual = (patch.scene.values[:, rows, columns] - values[:, rows, columns]).T
        slope = residual - _neighbourly(residual, shore, links)
        drift = self.trust.regional * self.regional.near(rows + patch.window.top, columns + patch.window.left)
        changed = change.along_shore(residual + drift, (rows, columns), self.trust.typical_residual)
        unrest = _rms(residual) - self.trust.typical_residual
        edge = np.column_stack([residual + MOMENTUM * slope, unrest, changed, shares[:, rows, columns].T])
        inward = spread(edge, shore, known, links)

        gap = np.flatnonzero(~known)
        depth, typical = distance_to(known).take(gap), self.trust.typical_residual
        table, carried = np.empty((3 + len(cues), len(gap)), np.float32), _rms(inward[:, :bands])
        brightness, flat = np.empty(len(gap), np.float32), values.reshape(bands, -1)
        for start in range(0, len(gap), BATCH):
            part = slice(start, start + BATCH)
            filled = flat.take(gap[part], axis=1)
            filled += inward[part, :bands].T * self.trust.at_depth(depth[part])
            for band, found in zip(flat, filled, strict=True):
                band[gap[part]] = found
            brightness[part] = _rms(filled.T)
        table[0] = np.log(carried + 0.5 * typical)
        table[1] = np.log(np.maximum(inward[:, bands] + typical, 0) + 0.05 * typical)
        table[2] = np.log(brightness + 0.02)
        cues.reshape(len(cues), -1).take(gap, axis=1, out=table[3:], mode="clip")
        parts = shares.reshape(len(shares), known.size).take(gap, axis=1).T - inward[:, bands + 3 :]
        if axes is not None:
            parts = np.column_stack([inward[:, :bands] @ axes, parts])
        return Guess(values, table, depth, change.under_gap(inward[:, bands + 1 : bands + 3], depth), parts)

    def _predict(self, window: Window, tiles: Iterable[Tile], axes: np.ndarray | None) -> list[np.ndarray]:
        """(layer, y, x) each: the bands, the predictor's cues, and each predictor's share along the axes."""
        sizes = len(self.mean), CUES, 0 if axes is None else 3 * axes.shape[1]
        layers = [np.zeros((size, *window.shape), np.float32) for size in sizes]
        for tile in tiles:
            opinions = self.predictor(tile.features, tile.wanted)
            drift = self.regional.at(tile.window.moved(window.top, window.left)).reshape(opinions.ridge.shape)
            found = [self.trust.blend(opinions.ridge, opinions.correction, drift) + self.mean[:, None], opinions.cues]
            if axes is not None:
                found.append(np.concatenate([axes.T @ part for part in (opinions.ridge, opinions.correction, drift)]))
            for layer, part in zip(layers, found, strict=False):
                layer[:, *tile.window.within()] = part.reshape(-1, *tile.window.shape)
        return layers


def _rms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows) / np.float32(rows.shape[1]))


def _neighbourly(values: np.ndarray, at: np.ndarray, links: Links) -> np.ndarray:
    """Each of the pixels' values, averaged with those of its neighbours that are among them."""
    others, weights = links.neighbours(at)
    rows = np.searchsorted(at, others).clip(max=max(len(at) - 1, 0))
    weights = weights * (at[rows] == others)
    total = np.einsum("ij,ijk->ik", weights, values[rows]) + 0.1 * values
    return total / (weights.sum(axis=1, keepdims=True) + 0.1)
