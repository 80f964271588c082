"""Change on the ground, such as a burn or a flood, that runs up to a gap's edge.

Spreading carries some of it in, but where it ends can't be seen. A pixel within its reach has either changed or not,
so its error may be the whole size of the change.
"""

import numpy as np
from scipy import sparse

CELL = 20  # pixels; a change must hold along this much of the edge
FEWEST = 36  # pixels of the edge in a cell
LEAST = 2.0  # typical residuals
LIKELY = 0.1  # the share of a pixel's surroundings that has changed, from which the change counts in full
SETTLED = 8  # pixels from the edge, within which the visible ground still tells


def along_shore(residual: np.ndarray, where: tuple[np.ndarray, ...], typical: float) -> np.ndarray:
    """For (pixel, band) residuals beside the gaps: whether each lies in a change, and that times the change's size."""
    rows, columns = (axis // CELL for axis in where)
    cells = rows * (columns.max(initial=0) + 1) + columns
    if not len(cells):
        return np.zeros((0, 2), np.float32)
    counts = np.bincount(cells)
    sums = sparse.csr_array((np.ones(len(cells), np.float32), (cells, np.arange(len(cells))))) @ residual
    size = (np.sqrt(np.square(sums).mean(axis=1)) / np.maximum(counts, FEWEST))[cells]
    changed = size > LEAST * typical
    return np.column_stack([changed, changed * size]).astype(np.float32)


def under_gap(spread: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """The error that unseen change may cause, in reflectance, from `along_shore` spread into the gap."""
    share, sized = spread.T
    return np.maximum(sized, 0) / np.maximum(share, np.float32(LIKELY)) * np.minimum(depth / SETTLED, 1)
