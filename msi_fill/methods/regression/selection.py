"""Which guides predict. The others, which would add more noise than news, only stand in for their holes."""

from collections.abc import Sequence

import numpy as np

from msi_fill.core.patch import Patch
from msi_fill.methods.regression.gaussian import Gaussian
from msi_fill.methods.regression.guides import gathered, sparse_pixels

LEAST_GAIN = 0.1  # of the squared error, on ground that the fit didn't see
BLOCK, FOLDS = 24, 4
PENALTY = 2e-3


def predicting(patches: Sequence[Patch], joint: Gaussian, own: int) -> list[int]:
    """The best date, then each that lowers a regression's error most, for as long as that pays.

    The first `own` guides are bands of the scene itself, which always predict.
    """
    sizes = [len(guide.values) for guide in patches[0].guides]
    if len(sizes) <= own + 1:
        return list(range(len(sizes)))
    moments = _moments_by_fold(patches, joint)
    total, owner = moments.sum(axis=0), np.repeat(np.arange(len(sizes)), sizes)
    targets = np.arange(len(owner) + 1, len(total))

    def error(guides: list[int]) -> float:
        inputs = np.append(np.flatnonzero(np.isin(owner, guides)), len(owner))
        among, across, found = np.ix_(inputs, inputs), np.ix_(inputs, targets), 0.0
        for fold in moments:
            rest = total - fold
            weights = np.linalg.solve(rest[among] + np.diag(PENALTY * total.diagonal()[inputs] + 1e-9), rest[across])
            found += fold.diagonal()[targets].sum() + (weights * (fold[among] @ weights - 2 * fold[across])).sum()
        return found

    chosen = list(range(own))
    while left := [guide for guide in range(len(sizes)) if guide not in chosen]:
        best = min(left, key=lambda guide: error([*chosen, guide]))
        if len(chosen) > own and error([*chosen, best]) > (1 - LEAST_GAIN) * error(chosen):
            break
        chosen.append(best)
    return chosen


def _moments_by_fold(patches: Sequence[Patch], joint: Gaussian) -> np.ndarray:
    """Products of the guides' bands, a constant and the scene's bands, summed over blocks that take turns."""
    tables, folds = [], []
    for index, (patch, pixels) in enumerate(zip(patches, sparse_pixels([p.scene for p in patches]), strict=True)):
        pixels &= patch.scene.seen
        rows, columns = np.nonzero(pixels)
        inputs = joint.complete(*gathered(patch.guides, pixels)) - joint.mean
        tables.append(np.column_stack([inputs, np.ones(len(rows)), patch.scene.values[:, pixels].T]))
        folds.append((2 * (rows // BLOCK) + columns // BLOCK + index) % FOLDS)
    table, fold = np.concatenate(tables), np.concatenate(folds)
    targets = table[:, len(joint.mean) + 1 :]
    targets -= targets.sum(axis=0) / max(len(targets), 1)
    return np.array([table[fold == turn].T @ table[fold == turn] for turn in range(FOLDS)])
