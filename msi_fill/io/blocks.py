"""Cutting and joining windows into a file's blocks.

GDAL must be handed whole blocks only. It keeps a half-written block in its cache, from where any thread that reads may
evict it, and the other half then races with that write and pixels are lost.
"""

import math
from collections.abc import Iterator

import numpy as np

from msi_fill.windows import Window

BLOCK = 256


class WholeBlocks:
    def __init__(self, extent: Window) -> None:
        self._extent = extent
        self._waiting: dict[Window, tuple[np.ndarray, int]] = {}  # each with the number of pixels that it lacks

    def add(self, window: Window, values: np.ndarray) -> Iterator[tuple[Window, np.ndarray]]:
        """Take a window's (..., y, x) values, and yield the blocks that are now complete. Windows may not overlap."""
        top, left = (edge // BLOCK * BLOCK for edge in (window.top, window.left))
        bottom, right = (math.ceil(edge / BLOCK) * BLOCK for edge in (window.bottom, window.right))
        cover = Window(top, left, bottom, right).clipped(self._extent)
        if cover == window:
            yield window, values
            return
        for block in cover.tiles(BLOCK):
            if block not in self._waiting:
                self._waiting[block] = np.empty(values.shape[:-2] + block.shape, values.dtype), math.prod(block.shape)
            whole, lacking = self._waiting.pop(block)
            part = window.clipped(block)
            whole[..., *part.within(block)] = values[..., *part.within(window)]
            if lacking := lacking - math.prod(part.shape):
                self._waiting[block] = whole, lacking
            else:
                yield block, whole
