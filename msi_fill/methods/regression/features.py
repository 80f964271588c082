"""What the predictors see of the guides at each pixel: their values, their detail and their neighbours."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from msi_fill.core.grid import Window
from msi_fill.core.patch import Patch, bounds
from msi_fill.methods.regression.gaussian import Gaussian
from msi_fill.methods.regression.guides import bands_of, completed, joint_statistics
from msi_fill.methods.regression.selection import predicting
from msi_fill.methods.regression.spread import Links
from msi_fill.methods.regression.tuning import Tuning

TILE, MARGIN = 128, 8  # features are made tile by tile, which stays in the cache and skips clear ground
DETAILS, EDGED = 16, 4  # principal components whose detail is a feature, and whose edges stop the spreading
AROUND = [(row, column) for row in (-1, 0, 1) for column in (-1, 0, 1) if row or column]
DARK = 0.03  # added before a logarithm


@dataclass(frozen=True)
class Tile:
    window: Window
    wanted: np.ndarray  # (y, x)
    features: np.ndarray  # (feature, pixel), for all the window's pixels


@dataclass(frozen=True)
class Features:
    tuning: Tuning
    joint: Gaussian | None  # None without guides
    chosen: list[int]  # the guides that predict
    axes: np.ndarray  # principal axes of the values
    tone_axes: np.ndarray  # and of their logarithms
    centre: np.ndarray
    scale: np.ndarray
    typical_step: float  # squared difference in tone between neighbours

    @staticmethod
    def fit(patches: Sequence[Patch], tuning: Tuning) -> "Features":
        nothing = np.zeros(0, np.float32)
        if not patches[0].guides:
            return Features(tuning, None, [], nothing, nothing, nothing, nothing, 1.0)
        joint = joint_statistics([patch.guides for patch in patches])
        chosen = predicting(patches, joint, tuning.own_guides)
        parts = [np.r_[bands_of(patches[0].guides, index)] for index in chosen]
        bands, ranks = np.concatenate(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))
        covariance = joint.covariance[np.ix_(bands, bands)]
        slope = 1 / (np.abs(joint.mean[bands]) + DARK)
        axes, tone_axes = (
            _principal(covariance, ranks, DETAILS),
            _principal(covariance * np.outer(slope, slope), ranks, tuning.tones),
        )
        raw = Features(tuning, joint, chosen, axes, tone_axes, nothing, nothing, 1.0)
        tables, steps = [], []
        for patch in patches[:: 1 + len(patches) // 16]:
            guides, whole = raw.guides(patch), Window(0, 0, *patch.window.shape)
            squares = whole.tiles(TILE // 2)
            for window in squares[:: 1 + 2 * (len(squares) * min(len(patches), 16) // 16)]:
                found, tone = raw._describe(guides, window)
                tables.append(found[:, ::5])
                steps.append(_steps(tone)[0][::3].ravel())
        table, step = np.concatenate(tables, axis=1), np.concatenate(steps)
        spread = table.std(axis=1)
        typical = float(np.median(step[step > 0])) if step.any() else 1.0
        return replace(raw, centre=table.mean(axis=1), scale=1 / np.maximum(spread, 2e-4), typical_step=typical)

    @property
    def kinds(self) -> dict[str, slice]:
        """Where each kind of feature lies among them."""
        if self.joint is None:
            return dict.fromkeys(("tone", "value", "fine", "broad", "neighbour"), slice(0))
        (bands, details), tones = self.axes.shape, self.tone_axes.shape[1]
        sizes = {"tone": tones, "value": bands, "fine": details, "broad": details}
        sizes["neighbour"] = len(AROUND) * min(details, self.tuning.neighboured)
        ends = np.cumsum(list(sizes.values()))
        return {name: slice(int(end) - size, int(end)) for (name, size), end in zip(sizes.items(), ends, strict=True)}

    def guides(self, patch: Patch) -> list[np.ndarray]:
        return completed(patch.guides, self.joint, self.chosen) if self.joint else []

    def tiles(self, patch: Patch, wanted: np.ndarray, links: Links) -> Iterator[Tile]:
        """Standardised features of the wanted pixels. Around them, `links` is weakened where the guides have edges."""
        guides = self.guides(patch)
        for square in Window(0, 0, *wanted.shape).tiles(TILE):
            window = bounds(wanted[square.within()]).moved(square.top, square.left)
            if window.is_empty:
                continue
            if not guides:
                yield Tile(window, wanted[window.within()], np.zeros((0, math.prod(window.shape)), np.float32))
                continue
            features, tone = self._describe(guides, window)
            for weights, step in zip((links.right, links.down), _steps(tone), strict=True):
                part = weights[window.within()]
                ease = 1 / (1 + step[: part.shape[0], : part.shape[1]] / np.float32(self.typical_step))
                part[:] = ease * np.sqrt(ease) + np.float32(0.004)
            features -= self.centre[:, None]
            features *= self.scale[:, None]
            yield Tile(window, wanted[window.within()], features)

    def _describe(self, guides: list[np.ndarray], window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Raw features, and the smoothed tone of the window with one more row and column."""
        outer = window.grown(MARGIN)
        inside = outer.clipped(Window(0, 0, *guides[0].shape[1:]))
        values = np.concatenate([guide[:, *inside.within()] for guide in guides])
        if inside != outer:
            values = np.pad(values, [(0, 0), *inside.margins(outer)], "edge")
        kinds, core = self.kinds, (slice(None), *window.within(outer))
        features = np.empty((kinds["neighbour"].stop, *window.shape), np.float32)
        features[kinds["value"]] = values[core]

        components = np.tensordot(self.axes, values, (0, 0))
        np.subtract(components[core], _blurred(components, 5, 1)[core], out=features[kinds["fine"]])
        np.subtract(components[core], _blurred(components, 15, 3)[core], out=features[kinds["broad"]])
        leading = components[: self.tuning.neighboured]
        for step, out in zip(AROUND, np.split(features[kinds["neighbour"]], len(AROUND)), strict=True):
            np.subtract(leading[:, *window.moved(*step).within(outer)], leading[core], out=out)

        np.maximum(values, 0, out=values)
        values += np.float32(DARK)
        tone = np.tensordot(self.tone_axes, np.log(values, out=values), (0, 0))
        features[kinds["tone"]] = tone[core]
        smooth = _blurred(tone[:EDGED], 3, 0.6)[:, MARGIN : 1 - MARGIN, MARGIN : 1 - MARGIN]
        return features.reshape(len(features), -1), smooth


def _blurred(layers: np.ndarray, size: int, sigma: float) -> np.ndarray:
    # All layers as one tall picture: they only bleed into each other's margins.
    return cv2.GaussianBlur(layers.reshape(-1, layers.shape[2]), (size, size), sigma).reshape(layers.shape)


def _principal(covariance: np.ndarray, ranks: np.ndarray, count: int) -> np.ndarray:
    """Axes in which a guide counts by its rank, not its contrast: a snowy date would drown the others."""
    variance = np.bincount(ranks, covariance.diagonal()) + 1e-12
    weight = np.sqrt(variance[0] / variance[ranks] / (1 + ranks))
    axes = np.linalg.eigh(covariance * np.outer(weight, weight))[1][:, ::-1][:, :count]
    return (weight[:, None] * axes).astype(np.float32)


def _steps(tone: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    right, down = tone[:, :-1, 1:] - tone[:, :-1, :-1], tone[:, 1:, :-1] - tone[:, :-1, :-1]
    return np.square(right).sum(axis=0), np.square(down).sum(axis=0)
