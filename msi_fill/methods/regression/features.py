"""What the predictors see of the guides at each pixel: their values, their detail and their neighbours."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from msi_fill.core.grid import Window
from msi_fill.core.patch import bounds
from msi_fill.methods.regression.spread import Links

TILE, MARGIN = 128, 8  # features are made tile by tile, which skips clear ground
BATCH = 4096  # pixels at a time, to stay in the cache
MOST_VALUES = 48  # more channels than this give way to their principal components
EDGED = 4  # principal components whose edges stop the spreading
AROUND = [(row, column) for row in (-1, 0, 1) for column in (-1, 0, 1) if row or column]
DARK = 0.03  # added before a logarithm
EMPHASIS = {"tone": 1.0, "value": 0.3, "fine": 0.5, "broad": 0.5, "neighbour": 0.4}


@dataclass(frozen=True)
class Tuning:
    """What differs between predicting from a few dates, from a series, and from some of the pixel's own bands."""

    tones: int = 12  # principal components of the logarithms
    details: int = 16  # principal components whose detail is a feature
    neighboured: int = 4  # and whose eight neighbours are
    baseline: bool = False  # the first guide is an estimate of the scene, and the predictors correct it
    shared: float = 0.02  # the ridge's weight on what a square's pixels have in common, against 1 on how they differ
    discount: float = 0.8  # the share of a square's mean error that a network is forgiven
    noise: float = 0.05  # added to a network's inputs in training
    network_inputs: int | None = None  # None for all the features
    network_size: float = 1.0  # a factor on their width, by which their learning rate is divided
    effort: float = 1.0  # a factor on their steps


FROM_OTHER_DATES = Tuning()
FROM_SERIES = Tuning(
    tones=16,
    details=28,
    neighboured=6,
    baseline=True,
    shared=0.07,
    discount=0.7,
    noise=0.1,
    network_inputs=96,
    network_size=0.5,
)
# In a large scene, filling costs more than learning, and minor components add little.
FOR_LARGE_SCENES = Tuning(details=9, network_inputs=56)
# Own bands show the day's haze and harvests, so finer and wider patterns in them can be believed.
FROM_OWN_BANDS = Tuning(tones=16, neighboured=8, discount=0.6, noise=0.015)


class Batch(NamedTuple):
    pixels: np.ndarray  # flat indexes
    inputs: np.ndarray  # (feature, pixel)
    baseline: np.ndarray | float  # (band, pixel), or 0


@dataclass(frozen=True)
class Features:
    """Made from the guides' completed (channel, y, x) layers."""

    tuning: Tuning
    baseline: int  # how many of the first channels are the baseline
    axes: np.ndarray  # (component, channel): principal axes of the values
    tone_axes: np.ndarray  # and of their logarithms
    centre: np.ndarray  # of the tones and values; details have none
    scale: np.ndarray
    emphasis: np.ndarray  # each feature's standard deviation once scaled: less for minor components, being noisy
    typical_step: float  # squared difference in tone between neighbours

    @staticmethod
    def fit(guides: Sequence[np.ndarray], sizes: Sequence[int], tuning: Tuning) -> "Features":
        """From some patches' layers, in which each guide has so many bands."""
        nothing = np.zeros((0, 0), np.float32)
        if not sizes:
            return Features(tuning, 0, nothing, nothing, nothing.ravel(), nothing.ravel(), nothing.ravel(), 1.0)
        step = 1 + int(np.sqrt(sum(layers[0].size for layers in guides) / 8000))
        values = np.concatenate([layers[:, ::step, ::step].reshape(len(layers), -1) for layers in guides], axis=1)
        mean, ranks = values.mean(axis=1), np.repeat(np.arange(len(sizes)), sizes)
        values = values - mean[:, None]
        covariance, slope = (values @ values.T).astype(float), 1 / (np.abs(mean) + DARK)
        axes = _principal(covariance, ranks, MOST_VALUES if len(mean) > MOST_VALUES else tuning.details)
        tone_axes = _principal(covariance * np.outer(slope, slope), ranks, tuning.tones)
        raw = Features(tuning, sizes[0] * tuning.baseline, axes, tone_axes, nothing, nothing, nothing, 1.0)
        tables, steps = [], []
        for layers in guides[:: 1 + len(guides) // 16]:
            squares = Window(0, 0, *layers.shape[1:]).tiles(TILE // 2)
            for window in squares[:: 1 + 2 * (len(squares) * min(len(guides), 16) // 16)]:
                planes = raw._planes(layers, window)
                tables.append(raw._gather(planes, _inner(np.ones(window.shape, bool))[::5]))
                steps.append(_steps(planes["tone"])[0][::3].ravel())
        table, step_sizes = np.concatenate(tables, axis=1), np.concatenate(steps)
        deviation, emphasis = np.maximum(table.std(axis=1), 2e-4), np.zeros(len(table), np.float32)
        for kind, part in raw.kinds.items():
            emphasis[part] = EMPHASIS[kind] * (deviation[part] / deviation[part].max()) ** 0.3
        typical = float(np.median(step_sizes[step_sizes > 0])) if step_sizes.any() else 1.0
        centre, scale = table[: raw.kinds["value"].stop].mean(axis=1), emphasis / deviation
        return replace(raw, centre=centre, scale=scale, emphasis=emphasis, typical_step=typical)

    @cached_property
    def kinds(self) -> dict[str, slice]:
        """Where each kind of feature lies among them."""
        details = min(len(self.axes), self.tuning.details)
        sizes = {"tone": len(self.tone_axes), "value": min(self.axes.shape[1], MOST_VALUES)}
        sizes |= {"fine": details, "broad": details, "neighbour": len(AROUND) * min(details, self.tuning.neighboured)}
        ends = np.cumsum(list(sizes.values())).tolist()
        return {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}

    @cached_property
    def leading(self) -> np.ndarray | slice:
        """The features that networks take."""
        most = self.tuning.network_inputs
        return slice(None) if most is None else np.sort(np.argsort(-self.emphasis, kind="stable")[:most])

    def batches(self, layers: np.ndarray, wanted: np.ndarray, links: Links) -> Iterator[Batch]:
        """Scaled features of the wanted pixels. Around them, `links` is weakened where the guides have edges."""
        for square in Window(0, 0, *wanted.shape).tiles(TILE):
            window = bounds(wanted[square.within()]).moved(square.top, square.left)
            if window.is_empty:
                continue
            rows, columns = np.nonzero(wanted[window.within()])
            pixels = (rows + window.top) * wanted.shape[1] + columns + window.left
            if not len(layers):
                yield Batch(pixels, np.zeros((0, len(pixels)), np.float32), 0.0)
                continue
            planes, inner = self._planes(layers, window), _inner(wanted[window.within()])
            for weights, step in zip((links.right, links.down), _steps(planes["tone"]), strict=True):
                ease = 1 / (1 + step / np.float32(self.typical_step))
                part = weights[window.within()]
                np.copyto(part, ease * np.sqrt(ease) + np.float32(0.004), where=part > 0)
            for start in range(0, len(pixels), BATCH):
                at = inner[start : start + BATCH]
                inputs = self._gather(planes, at)
                inputs[: len(self.centre)] -= self.centre[:, None]
                inputs *= self.scale[:, None]
                baseline = _flat(planes["guides"][: self.baseline]).take(at, axis=1) if self.baseline else 0.0
                yield Batch(pixels[start : start + BATCH], inputs, baseline)

    def describe(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Error features: how unusual and how rough the ground is, and what kind it is."""
        if not len(inputs):
            return {}
        found = {}
        for kind in ("tone", "broad", "neighbour"):
            part, emphasis = (array[self.kinds[kind]][:12] for array in (inputs, self.emphasis))
            found[kind] = 0.5 * np.log(emphasis**-2 / len(part) @ np.square(part) + 0.05)
        tones = inputs[self.kinds["tone"]][:4]
        tones = (tones / self.emphasis[: len(tones), None]).clip(-3, 3)
        return found | {f"tone {number}": tone for number, tone in enumerate(tones)}

    def _planes(self, layers: np.ndarray, window: Window) -> dict[str, np.ndarray]:
        """The images that features are read from, over the window and its margin."""
        outer = window.grown(MARGIN)
        inside = outer.clipped(Window(0, 0, *layers.shape[1:]))
        values = layers[:, *inside.within()]
        values = values.copy() if inside == outer else np.pad(values, [(0, 0), *inside.margins(outer)], "edge")
        components = (self.axes @ _flat(values)).reshape(-1, *outer.shape)
        logarithms = np.maximum(_flat(values), np.zeros(values[0].size, np.float32))
        logarithms += np.float32(DARK)
        details = components[: self.tuning.details]
        return {
            "guides": values,
            "tone": (self.tone_axes @ np.log(logarithms, out=logarithms)).reshape(-1, *outer.shape),
            "value": components if len(values) > MOST_VALUES else values,
            "fine": details - _blurred(details, 5, 1),
            "broad": details - _blurred(details, 15, 3),
            "neighbour": details[: self.tuning.neighboured],
        }

    def _gather(self, planes: dict[str, np.ndarray], at: np.ndarray) -> np.ndarray:
        """(feature, pixel), unscaled, at flat indexes into the planes."""
        inputs = np.empty((self.kinds["neighbour"].stop, len(at)), np.float32)
        for kind in ("tone", "value", "fine", "broad"):
            _flat(planes[kind]).take(at, axis=1, out=inputs[self.kinds[kind]], mode="clip")
        leading = _flat(planes["neighbour"])
        around = inputs[self.kinds["neighbour"]].reshape(len(leading), len(AROUND), len(at))
        leading.take(at + np.dot(AROUND, [[planes["neighbour"].shape[2]], [1]]), axis=1, out=around, mode="clip")
        around -= leading.take(at, axis=1)[:, None]
        return inputs


def _flat(layers: np.ndarray) -> np.ndarray:
    return layers.reshape(len(layers), -1)


def _inner(wanted: np.ndarray) -> np.ndarray:
    """The flat indexes of a window's pixels, in an image that has a margin too."""
    return np.flatnonzero(np.pad(wanted, MARGIN))


def _blurred(layers: np.ndarray, size: int, sigma: float) -> np.ndarray:
    # All layers as one tall picture: they only bleed into each other's margins.
    return cv2.GaussianBlur(layers.reshape(-1, layers.shape[2]), (size, size), sigma).reshape(layers.shape)


def _principal(covariance: np.ndarray, ranks: np.ndarray, count: int) -> np.ndarray:
    """Axes in which a guide counts by its rank, not its contrast: a snowy date would drown the others."""
    variance = np.bincount(ranks, covariance.diagonal()) + 1e-12
    weight = np.sqrt(variance[0] / variance[ranks]) / (1 + ranks)
    axes = np.linalg.eigh(covariance * np.outer(weight, weight))[1][:, ::-1][:, :count]
    return (weight * axes.T).astype(np.float32)


def _steps(tone: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The squared change in tone from each pixel inside the margin to the next on its right, and below."""
    tone = _blurred(tone[:EDGED], 3, 0.6)[:, MARGIN : 1 - MARGIN, MARGIN : 1 - MARGIN]
    right, down = tone[:, :-1, 1:] - tone[:, :-1, :-1], tone[:, 1:, :-1] - tone[:, :-1, :-1]
    return np.square(right).sum(axis=0), np.square(down).sum(axis=0)
