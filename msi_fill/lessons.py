"""What a method learns from, and what it shows of its own reliability."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from msi_fill.patch import Patch

DEPTH_STEPS = np.array([1.5, 3, 6, 12, 24, 48], np.float32)  # pixels from clear ground


def count_depths(depth: np.ndarray) -> np.ndarray:
    return -np.diff([depth.size, *(np.count_nonzero(depth > step) for step in DEPTH_STEPS), 0])


@dataclass(frozen=True)
class Sample:
    """What a method may learn from. A small scene is one patch."""

    patches: Sequence[Patch]
    overview: Patch  # the whole scene, averaged over squares of `cell` pixels
    cell: int
    # Which bands are known (a flag for each) in the commonest pixels that lack only some.
    patterns: Sequence[tuple[bool, ...]] = ()
    # Child masks: for each fold and patch, the (y, x) clear pixels to withhold.
    folds: Sequence[Sequence[np.ndarray]] = ()
    other_gaps: bool = True  # some gap pixel has none of the patterns
    depths: np.ndarray = field(default_factory=lambda: np.ones(len(DEPTH_STEPS) + 1))  # of the scene's gap pixels

    def depth_weights(self, depth: np.ndarray) -> np.ndarray:
        """Weights, with a mean of 1, under which hidden pixels lie as deep as the real gaps do."""
        have, want = count_depths(depth), self.depths + 1e-9
        # What is deeper than any well-sampled step falls to the deepest such step.
        last = max(np.flatnonzero(have >= 0.02 * have.sum()), default=0)
        ratio = want / np.maximum(have, 0.005 * have.sum())
        ratio[last:] = want[last:].sum() / max(have[last:].sum(), 1)
        weights = ratio[np.searchsorted(DEPTH_STEPS, depth)]
        return (weights / weights.mean()).astype(np.float32)


@dataclass(frozen=True)
class Cues:
    """Signs of how wrong some filled pixels may be, row by row."""

    given: tuple[bool, ...]  # the bands that these pixels were filled from; each such kind is calibrated apart
    pixels: np.ndarray  # (y, x)
    table: np.ndarray  # (cue, pixel)
    depth: np.ndarray
    change: np.ndarray  # the reflectance by which change at the gap's edge, if it runs on, may make the pixel wrong
    scale: np.ndarray  # a known factor on the error, from the pixel's own bands or from missing guides


@dataclass(frozen=True)
class Rehearsal:
    """A sample patch with a child mask hidden, filled by a model that never saw the hidden pixels."""

    fold: int
    patch: Patch
    hidden: np.ndarray
    values: np.ndarray  # (band, y, x)
    cues: Cues

    @property
    def errors(self) -> np.ndarray:
        """(hidden pixel, band)"""
        return self.values[:, self.hidden].T - self.patch.scene.values[:, self.hidden].T
