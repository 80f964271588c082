"""What is worked out once for each date, whichever targets it helps: how its numbers and its mask are read."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from msi_fill.clouds import screen
from msi_fill.core.grid import Window
from msi_fill.core.patch import Image
from msi_fill.core.scene import Block, Scene
from msi_fill.core.series import Acquisition, MaskScope
from msi_fill.engine.request import Request
from msi_fill.sources import masks
from msi_fill.sources.radiometry import Radiometry, decide

PROBE = 256
PROBES_A_SIDE = 3
RIM = 64


@dataclass(frozen=True)
class PackedMap:
    """A scene-wide map of small codes, kept compressed: a layer of a whole tile takes a few megabytes."""

    tiles: tuple[tuple[Window, bytes], ...] = ()
    layers: int = 1
    cell: int = 1  # pixels along the side of each code's square; tiles count in these cells

    @staticmethod
    def of(window: Window, codes: np.ndarray, cell: int = 1) -> "PackedMap":
        """From (layer, y, x) codes."""
        tiles = ((window, zlib.compress(np.ascontiguousarray(codes, np.uint8).data, 1)),) if codes.any() else ()
        return PackedMap(tiles, len(codes), cell)

    @staticmethod
    def join(maps: Iterable["PackedMap"]) -> "PackedMap":
        parts = list(maps)
        return replace(parts[0], tiles=tuple(tile for part in parts for tile in part.tiles)) if parts else PackedMap()

    def cells(self, window: Window, layers: int | None = None) -> np.ndarray:
        """The first layers' (layer, y, x) codes in a window of cells; 0 where there is no tile."""
        codes = np.zeros((layers or self.layers, *window.shape), np.uint8)
        for tile, data in self.tiles:
            if not (both := tile.clipped(window)).is_empty:
                unpacked = zlib.decompressobj().decompress(data, len(codes) * tile.shape[0] * tile.shape[1])
                part = np.frombuffer(unpacked, np.uint8).reshape(-1, *tile.shape)
                codes[:, *both.within(window)] = part[:, *both.within(tile)]
        return codes

    def read(self, window: Window) -> np.ndarray:
        """The first layer's (y, x) codes in a window of pixels."""
        if self.cell == 1 or not self.tiles:
            return self.cells(window, 1)[0]
        cells = cells_under(window, self.cell)
        enlarged = self.cells(cells, 1)[0].repeat(self.cell, axis=1).repeat(self.cell, axis=0)
        return enlarged[window.within(pixels_of(cells, self.cell))]


def cells_under(window: Window, cell: int) -> Window:
    return Window(window.top // cell, window.left // cell, -(-window.bottom // cell), -(-window.right // cell))


def pixels_of(cells: Window, cell: int) -> Window:
    return Window(*(edge * cell for edge in cells))


@dataclass(frozen=True)
class Date:
    """An acquisition on the series' grid, ready to be read as reflectance."""

    scene: Scene
    radiometry: Radiometry
    mask: Scene | None = None
    mask_scope: MaskScope = MaskScope.DATE
    mask_coding: Any = None
    notes: tuple[str, ...] = ()  # what was inferred, for the summary
    can_be_screened: bool = False
    wants_screen_as_target: bool = False
    wants_screen_as_history: bool = False
    verdict: PackedMap = field(default_factory=PackedMap)  # the cloud screen's; its first layer is the Reason
    held: tuple[Window, Image] | None = None  # `clear` of the whole area, in a series that is small enough

    @property
    def name(self) -> str:
        return self.scene.name

    def image(self, window: Window) -> Image:
        """The spectral bands as they are."""
        return self.radiometry.decode(self.scene.read(window, self.scene.spectral))

    def masked(self, window: Window) -> np.ndarray | None:
        """The user's gaps: (layer, y, x), with one layer or one for each spectral band."""
        if self.mask is None:
            return None
        masked = masks.decode(self.mask.read(window), self.mask_coding)
        return masked[self.scene.spectral] if len(masked) == len(self.scene.bands) else masked

    def clouds(self, window: Window) -> np.ndarray:
        """(y, x): the screen's Reason when this date is the target."""
        return (self.verdict if self.wants_screen_as_target else PackedMap()).read(window)

    def blank(self, image: Image) -> np.ndarray:
        """The pixels that hold no data. A product's swath ends raggedly, band by band, so there most bands will do."""
        if self.scene.nodata_is_outside:
            return 2 * image.known.sum(axis=0, dtype=np.uint16) < len(image.known)
        return ~image.glimpsed

    def clear(self, window: Window) -> Image:
        """The date as a history: its clouds and what its mask covers are hidden. The arrays may not be written to."""
        if self.held and window.clipped(self.held[0]) == window:
            return self.held[1].crop(*window.within(self.held[0]))
        image = self.image(window)
        if self.scene.nodata_is_outside:
            image = image.hiding(self.blank(image))
        if self.mask_scope is not MaskScope.TARGET and (masked := self.masked(window)) is not None:
            image = image.hiding(masked)
        return image.hiding(self.verdict.read(window) > 0) if self.verdict.tiles else image


def prepare(request: Request, acquisition: Acquisition, is_target: bool, is_history: bool) -> Date:
    scene, mask, options = acquisition.scene, acquisition.mask, request.options
    probes: list[Block] = [scene.read(window) for window in probe_windows(request.area) + _rim_windows(request.area)]
    has_own_mask = mask is not None and acquisition.mask_scope is MaskScope.DATE
    return Date(
        scene=scene,
        radiometry=decide(scene, probes, options.offset, options.scale),
        mask=mask,
        mask_scope=acquisition.mask_scope,
        mask_coding=mask and _mask_coding(mask, request.area),
        notes=scene.notes,
        can_be_screened=screen.can_screen(scene, options.clouds),
        wants_screen_as_target=is_target and not (options.no_clouds or options.no_scene_clouds or mask),
        wants_screen_as_history=is_history and not (options.no_clouds or has_own_mask),
    )


def probe_windows(area: Window) -> list[Window]:
    """A few windows, spread evenly, that stand for the whole area."""

    def starts(low: int, high: int) -> list[int]:
        count = int(np.clip((high - low) // PROBE, 1, PROBES_A_SIDE))
        return [max(low, low + (high - low) * (2 * i + 1) // (2 * count) - PROBE // 2) for i in range(count)]

    corners = [(top, left) for top in starts(area.top, area.bottom) for left in starts(area.left, area.right)]
    return [Window(top, left, top + PROBE, left + PROBE).clipped(area) for top, left in corners]


def _rim_windows(area: Window) -> list[Window]:
    """Small windows in the corners and mid-edges, where all that a swath's sliver covers may lie."""
    if max(area.shape) <= PROBES_A_SIDE * PROBE:
        return []
    tops, lefts = (np.linspace(low, high - RIM, 3).astype(int).tolist() for low, high in (area[::2], area[1::2]))
    return [Window(top, left, top + RIM, left + RIM).clipped(area) for top in tops for left in lefts]


def _mask_coding(mask: Scene, area: Window) -> Any:
    def distinct(window: Window) -> np.ndarray:
        block = mask.read(window)
        values = block.values[block.valid]
        # Masks come in long runs, so dropping repeats first spares most of the sort.
        return np.unique(np.append(values[:1], values[1:][values[1:] != values[:-1]]))

    return masks.kind(mask.bands, np.unique(np.concatenate(list(map(distinct, area.tiles(2048))))))
