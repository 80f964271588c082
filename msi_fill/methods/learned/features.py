"""What the predictors see of the guides at each pixel: their values, their detail and their neighbours."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from msi_fill.methods.learned.gaussian import Gaussian
from msi_fill.methods.learned.guides import completed, joint_statistics
from msi_fill.methods.learned.spread import Links
from msi_fill.patch import Patch
from msi_fill.windows import Window

TILE, MARGIN = 128, 8  # features are made tile by tile, which stays in the cache and skips clear ground
DETAILS, NEIGHBOURED, TONES, EDGED = 16, 3, 12, 4  # principal components in each kind of feature
DARK = 0.03  # added before a logarithm


@dataclass(frozen=True)
class Tile:
    window: Window
    pixels: np.ndarray  # (y, x): which of the window's pixels the rows are
    rows: np.ndarray  # (pixel, feature)


@dataclass(frozen=True)
class Features:
    joint: Gaussian | None  # None without guides
    axes: np.ndarray  # principal axes of the values
    tone_axes: np.ndarray  # and of their logarithms
    centre: np.ndarray
    scale: np.ndarray
    typical_step: float  # squared difference in tone between neighbours

    @staticmethod
    def fit(patches: Sequence[Patch]) -> "Features":
        nothing = np.zeros(0, np.float32)
        if not patches[0].guides:
            return Features(None, nothing, nothing, nothing, nothing, 1.0)
        joint = joint_statistics([patch.guides for patch in patches])
        # Detail comes above all from the best guides, so that adding a poor one doesn't dilute it.
        rank = np.concatenate([np.full(len(g.values), (1 + i) ** -0.5) for i, g in enumerate(patches[0].guides)])
        slope = rank / (np.abs(joint.mean) + DARK)
        axes = rank[:, None] * _principal(joint.covariance * np.outer(rank, rank), DETAILS)
        tone_axes = rank[:, None] * _principal(joint.covariance * np.outer(slope, slope), TONES)
        raw = Features(joint, axes.astype(np.float32), tone_axes.astype(np.float32), nothing, nothing, 1.0)
        rows, steps = [], []
        for patch in patches[:: 1 + len(patches) // 16]:
            guides, whole = raw.guides(patch), Window(0, 0, *patch.window.shape)
            for window in whole.tiles(TILE)[:: 1 + len(whole.tiles(TILE)) // 8]:
                pixels = np.zeros(window.shape, bool)
                pixels[::3, ::3] = True
                found, tone = raw._describe(guides, window, pixels)
                rows.append(found)
                steps.append(_steps(tone)[0][::3].ravel())
        table, step = np.concatenate(rows), np.concatenate(steps)
        spread = table.std(axis=0)
        typical = float(np.median(step[step > 0])) if step.any() else 1.0
        return replace(raw, centre=table.mean(axis=0), scale=1 / np.maximum(spread, 2e-4), typical_step=typical)

    @property
    def kinds(self) -> dict[str, slice]:
        """Where each kind of feature lies in a row."""
        if self.joint is None:
            return dict.fromkeys(("tone", "value", "fine", "broad", "neighbour"), slice(0))
        (bands, details), tones = self.axes.shape, self.tone_axes.shape[1]
        sizes = {"tone": tones, "value": bands, "fine": details, "broad": details}
        sizes["neighbour"] = 8 * min(details, NEIGHBOURED)
        ends = np.cumsum(list(sizes.values()))
        return {name: slice(int(end) - size, int(end)) for (name, size), end in zip(sizes.items(), ends, strict=True)}

    def guides(self, patch: Patch) -> list[np.ndarray]:
        return completed(patch.guides, self.joint) if self.joint else []

    def tiles(self, patch: Patch, wanted: np.ndarray, links: Links) -> Iterator[Tile]:
        """Standardised features of the wanted pixels. Around them, `links` is weakened where the guides have edges."""
        guides = self.guides(patch)
        for window in Window(0, 0, *wanted.shape).tiles(TILE):
            pixels = wanted[window.within()]
            if not pixels.any():
                continue
            if not guides:
                yield Tile(window, pixels, np.zeros((np.count_nonzero(pixels), 0), np.float32))
                continue
            rows, tone = self._describe(guides, window, pixels)
            for weights, step in zip((links.right, links.down), _steps(tone), strict=True):
                part = weights[window.within()]
                ease = 1 / (1 + step[: part.shape[0], : part.shape[1]] / np.float32(self.typical_step))
                part[:] = ease * np.sqrt(ease) + np.float32(0.004)
            rows -= self.centre
            rows *= self.scale
            yield Tile(window, pixels, rows)

    def _describe(self, guides: list[np.ndarray], window: Window, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Raw rows, and the smoothed tone of the window with one more row and column."""
        outer = window.grown(MARGIN)
        inside = outer.clipped(Window(0, 0, *guides[0].shape[1:]))
        values = np.concatenate([guide[:, *inside.within()] for guide in guides])
        if inside != outer:
            values = np.pad(values, [(0, 0), *inside.margins(outer)], "edge")
        flat, (height, width) = values.reshape(len(values), -1).T, outer.shape
        components = (flat @ self.axes).reshape(height, width, -1)
        tone = np.log(np.maximum(flat, 0) + np.float32(DARK)) @ self.tone_axes
        at = np.flatnonzero(np.pad(pixels, MARGIN))

        def picked(layer: np.ndarray, where: np.ndarray = at) -> np.ndarray:
            return layer.reshape(height * width, -1).take(where, axis=0)

        centre = picked(components)
        leading = np.ascontiguousarray(components[..., :NEIGHBOURED])
        offsets = np.array([-width - 1, -width, -width + 1, -1, 1, width - 1, width, width + 1])
        neighbours = picked(leading, at[:, None] + offsets).reshape(len(at), -1) - np.tile(centre[:, :NEIGHBOURED], 8)
        fine = centre - picked(cv2.GaussianBlur(components, (5, 5), 1))
        broad = centre - picked(cv2.GaussianBlur(components, (15, 15), 3))
        rows = np.concatenate([picked(tone), flat[at], fine, broad, neighbours], axis=1)
        edged = cv2.GaussianBlur(np.ascontiguousarray(tone[:, :EDGED]).reshape(height, width, -1), (3, 3), 0.6)
        return rows, edged.reshape(height, width, -1)[MARGIN : 1 - MARGIN, MARGIN : 1 - MARGIN]


def _principal(covariance: np.ndarray, count: int) -> np.ndarray:
    return np.linalg.eigh(covariance)[1][:, ::-1][:, :count]


def _steps(tone: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    right, down = tone[:-1, 1:] - tone[:-1, :-1], tone[1:, :-1] - tone[:-1, :-1]
    ones = np.ones(tone.shape[2], np.float32)
    return np.square(right) @ ones, np.square(down) @ ones
