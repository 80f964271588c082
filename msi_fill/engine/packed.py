"""A scene-wide map of small codes, kept compressed: a whole tile's takes a few megabytes."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from msi_fill.core.grid import Window


@dataclass(frozen=True)
class PackedMap:
    tiles: tuple[tuple[Window, bytes], ...] = ()

    @staticmethod
    def of(window: Window, codes: np.ndarray) -> "PackedMap":
        if not codes.any():
            return PackedMap()
        return PackedMap(((window, zlib.compress(np.ascontiguousarray(codes, np.uint8).data, 1)),))

    @staticmethod
    def join(maps: Iterable["PackedMap"]) -> "PackedMap":
        return PackedMap(tuple(tile for part in maps for tile in part.tiles))

    def read(self, window: Window) -> np.ndarray:
        """The (y, x) codes, 0 where there is no tile."""
        codes = np.zeros(window.shape, np.uint8)
        for tile, data in self.tiles:
            if not (both := tile.clipped(window)).is_empty:
                unpacked = np.frombuffer(zlib.decompress(data), np.uint8).reshape(tile.shape)
                codes[both.within(window)] = unpacked[both.within(tile)]
        return codes
