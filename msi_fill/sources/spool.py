"""Keeping on disk what is slow to load, as a date is screened, surveyed and filled in turn."""

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import IO

import numpy as np

from msi_fill.core.grid import Window
from msi_fill.core.scene import Block, Pixels

MOST_BYTES = 32 << 30  # and a quarter of the free space; when the spool is full it starts again
IDLE_SECONDS = 120


class Spool:
    """Arrays in a temporary file with no name, which not even a kill can leave behind."""

    def __init__(self) -> None:
        self._turn, self._used, self._room = threading.Lock(), False, 0
        self._file: IO[bytes] | None = None
        self._kept: dict[Hashable, list[Callable[[], np.ndarray]]] = {}

    def get(self, key: Hashable) -> list[np.ndarray]:
        """The arrays, if any were kept. They are mapped, so only the parts that are used are read."""
        with self._turn:
            self._used = True
            return [np.asarray(mapped()) for mapped in self._kept.get(key, ())]

    def put(self, key: Hashable, *arrays: np.ndarray) -> bool:
        """Whether they could be kept."""
        size = sum(array.nbytes for array in arrays)
        with self._turn, suppress(OSError):
            if self._file is None:
                self._room = min(MOST_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                threading.Thread(target=self._close_when_idle, daemon=True).start()
            if size <= self._room:
                if self._file.seek(0, os.SEEK_END) + size > self._room:
                    # A new file, as a reader may still have the old one mapped.
                    self._file, self._kept = tempfile.TemporaryFile(), {}  # noqa: SIM115
                self._kept[key] = [_append(self._file, array) for array in arrays]
        return key in self._kept

    def _close_when_idle(self) -> None:
        while True:
            time.sleep(IDLE_SECONDS)
            with self._turn:
                if not self._used:
                    self._file, self._kept = None, {}
                    return
                self._used = False


def _append(file: IO[bytes], array: np.ndarray) -> Callable[[], np.ndarray]:
    offset = file.seek(-file.seek(0, os.SEEK_END) % array.itemsize, os.SEEK_END)
    file.write(np.ascontiguousarray(array).data)
    file.flush()
    return partial(np.memmap, file, array.dtype, "r", offset, array.shape)


spool = Spool()
if hasattr(os, "register_at_fork"):  # a child would share the position in the file
    os.register_at_fork(after_in_child=spool.__init__)  # type: ignore[misc]


@dataclass(frozen=True, eq=False)
class Spooled(Pixels):
    """A file whose blocks each process fetches and decodes once."""

    source: Pixels
    opening: str
    extent: Window
    block: tuple[int, int]
    dtype: np.dtype
    count: int  # of bands, which mostly share their blocks

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        rows, columns = self.block
        rows *= -(-(1 << 16) // (rows * columns))  # thin strips are kept several at a time
        whole = Block(np.empty((len(bands), *window.shape), self.dtype), np.empty((len(bands), *window.shape), bool))
        for top in range(window.top // rows * rows, window.bottom, rows):
            lefts = range(window.left // columns * columns, window.right, columns)
            cells = [Window(top, left, top + rows, left + columns).clipped(self.extent) for left in lefts]
            for cell, (values, bits) in self._row(cells).items():
                part = cell.clipped(window)
                down, across = part.within(cell)
                for position, band in enumerate(bands):
                    whole.values[position, *part.within(window)] = values[band, down, across]
                    whole.valid[position, *part.within(window)] = np.unpackbits(bits[band, down], axis=1)[:, across]
        return whole

    def _row(self, cells: Sequence[Window]) -> dict[Window, list[np.ndarray]]:
        """Each cell's values and packed validity. Those that are missing come in one request."""
        found = {cell: spool.get((self.opening, cell)) for cell in cells}
        if missing := [cell for cell in cells if not found[cell]]:
            span = missing[0].joined(missing[-1])
            block = self.source.read(span, range(self.count))
            for cell in missing:
                found[cell] = [block.values[:, *cell.within(span)], np.packbits(block.valid[:, *cell.within(span)], 2)]
                spool.put((self.opening, cell), *found[cell])
        return found
