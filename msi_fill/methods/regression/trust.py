"""How far to trust each predictor, and the spread residual at each depth. Child masks decide."""

from dataclasses import dataclass, field, replace

import numpy as np

DEPTHS = np.array([1, 3, 8, 24, 64], np.float32)
CAUTION = 1.0  # a few blobs are few examples, so go only part of the way that they point


@dataclass(frozen=True)
class Trust:
    typical_residual: float
    ridge: float = 1.0
    correction: float = 0.95
    regional: float = 0.8
    carried: np.ndarray = field(default_factory=lambda: np.array([1, 1, 1, 0.95, 0.7], np.float32))

    def blend(self, ridge: np.ndarray, correction: np.ndarray, regional: np.ndarray | float) -> np.ndarray:
        return self.ridge * ridge + self.correction * correction + self.regional * regional

    def at_depth(self, depth: np.ndarray) -> np.ndarray:
        whole = np.interp(np.arange(DEPTHS[-1] + 1), DEPTHS, self.carried).astype(np.float32)
        return whole.take(depth.astype(np.intp), mode="clip")

    def refined(self, error: np.ndarray, parts: np.ndarray, depth: np.ndarray, weight: np.ndarray) -> "Trust":
        """Least squares on hidden pixels. `error` is (pixel, axis), and `parts` is a Guess's."""
        inward, *terms = np.split(parts, 4, axis=1)
        terms += [inward * np.interp(depth, DEPTHS, hat)[:, None] for hat in np.eye(len(DEPTHS))]
        squared = np.square(error).sum(axis=1)
        weight = weight / np.sqrt(1 + squared / (4 * squared.mean() + 1e-12))  # one new roof shouldn't decide
        design = np.stack([(term * np.sqrt(weight)[:, None]).ravel() for term in terms], axis=1).astype(float)
        target = (error * np.sqrt(weight)[:, None]).ravel().astype(float)
        moments = design.T @ design
        damping = np.diag(CAUTION * moments.diagonal() + 0.02 * (target @ target) + 1e-12)
        change = np.clip(np.linalg.solve(moments + damping, design.T @ target), -0.7, 0.3)
        ridge, correction, regional = map(float, change[:3] + np.array([self.ridge, self.correction, self.regional]))
        carried = (self.carried + change[3:]).astype(np.float32)
        return replace(self, ridge=ridge, correction=correction, regional=regional, carried=carried)
