"""What is worked out once for each date, whichever targets it helps: how its numbers and its mask are read."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from msi_fill.clouds import detector, footprint
from msi_fill.clouds.cells import Cells
from msi_fill.clouds.correct import Layer, Sky
from msi_fill.core.grid import Window
from msi_fill.core.patch import Image, Reason, grow
from msi_fill.core.scene import Block, Scene
from msi_fill.core.series import Acquisition, MaskScope
from msi_fill.engine.request import Request
from msi_fill.errors import InputError, MsiFillError
from msi_fill.sources import masks
from msi_fill.sources.masks import Coding, Mask, Tally
from msi_fill.sources.radiometry import Radiometry, decide, follow_neighbours

PROBE = 256
PROBES_A_SIDE = 3
RIM = 64
CLOUD_LEVELS = (0.2, 0.25, 0.3, 0.4)  # of blue reflectance
MOST_CLASSES = 256
MOST_PATTERNS = 64  # of missing bands that are completed in one window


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

    def read(self, window: Window, layer: int = 0) -> np.ndarray:
        """One layer's (y, x) codes in a window of pixels."""
        if self.cell == 1 or not self.tiles:
            return self.cells(window, layer + 1)[layer]
        cells = cells_under(window, self.cell)
        enlarged = self.cells(cells, layer + 1)[layer].repeat(self.cell, axis=1).repeat(self.cell, axis=0)
        return enlarged[window.within(pixels_of(cells, self.cell))]

    def joined_to_border(self, area: Window) -> "PackedMap":
        """The patches of a map of 0 and 1 that reach the edge of `area`. They are followed from tile to tile."""
        tiles = [tile for tile, _ in self.tiles]
        found: dict[Window, PackedMap] = {}
        waiting = {tile: None for tile in tiles if tile.grown(1).clipped(area) != tile.grown(1)}
        while waiting:
            outer = (tile := waiting.popitem()[0]).grown(1)
            inside = outer.clipped(area)
            seeds = np.pad(PackedMap.join(found.values()).read(inside) > 0, inside.margins(outer), constant_values=True)
            reached = footprint.joined(self.read(tile) > 0, grow(seeds, 1)[1:-1, 1:-1])
            if (reached & ~seeds[1:-1, 1:-1]).any():
                found[tile] = PackedMap.of(tile, reached[None])
                waiting |= {other: None for other in tiles if other != tile and not other.clipped(outer).is_empty}
        return PackedMap.join(found.values())


def cells_under(window: Window, cell: int) -> Window:
    return Window(window.top // cell, window.left // cell, -(-window.bottom // cell), -(-window.right // cell))


def pixels_of(cells: Window, cell: int) -> Window:
    return Window(*(edge * cell for edge in cells))


@dataclass(frozen=True)
class Moments:
    """How a date's bands go together."""

    mean: np.ndarray
    covariance: np.ndarray

    @staticmethod
    def of(pixels: np.ndarray) -> "Moments | None":
        """From (band, pixel) reflectance."""
        return Moments(pixels.mean(axis=1), np.cov(pixels)) if 3 <= len(pixels) < pixels.shape[1] / 4 else None

    def completed(self, image: Image) -> Image:
        """With a pixel's few missing bands, such as saturated ones, predicted from its others."""
        if image.known.all() or not (partial := image.glimpsed & ~image.seen).any():
            return image
        values, known = image.values.copy(), image.known.copy()
        pixels, patterns = values[:, partial], known[:, partial]
        waiting = 3 * patterns.sum(axis=0) >= 2 * len(patterns)
        for _ in range(MOST_PATTERNS):
            if not waiting.any():
                break
            given = patterns[:, waiting.argmax()].copy()
            alike = waiting & (patterns == given[:, None]).all(axis=0)
            among = self.covariance[np.ix_(given, given)] + 1e-6 * np.eye(given.sum())
            weights = np.linalg.solve(among, self.covariance[np.ix_(given, ~given)])
            deviation = pixels[np.ix_(given, alike)] - self.mean[given, None]
            pixels[np.ix_(~given, alike)] = self.mean[~given, None] + weights.T @ deviation
            patterns[:, alike], waiting = True, waiting & ~alike
        values[:, partial], known[:, partial] = pixels, patterns
        return replace(image, values=values, known=known)


@dataclass(frozen=True)
class Date:
    """An acquisition on the series' grid, ready to be read as reflectance."""

    scene: Scene
    radiometry: Radiometry
    mask: Scene | None = None
    mask_scope: MaskScope = MaskScope.DATE
    mask_coding: Coding = masks.CODINGS["binary"]
    mask_is_partial: bool = False  # it leaves some of the data to the cloud screen
    tally: Tally | None = None  # of a mask of classes
    polarity: int = 0  # 1 if the plain cloud lies inside the mask, -1 if outside, and 0 if that can't be told
    moments: Moments | None = None  # of a history
    layer: Mask | None = None  # its own quality layer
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
        masked = Mask(self.mask, self.mask_coding).read(window)[0] > 0
        return masked[self.scene.spectral] if len(masked) == len(self.scene.bands) else masked

    def clouds(self, window: Window, layer: Layer = Layer.HIDDEN) -> np.ndarray:
        """(y, x): the screen's Reason when this date is the target."""
        reasons = (self.verdict if self.wants_screen_as_target else PackedMap()).read(window, layer)
        if self.mask and self.mask_is_partial and reasons.any():
            return reasons * ~Mask(self.mask, self.mask_coding).read(window)[1].any(axis=0)
        return reasons

    def layer_reasons(self, window: Window) -> np.ndarray | None:
        """(y, x): the `Reason` that the date's own quality layer gives."""
        reasons = self.layer.read(window)[0][0] if self.layer else None
        # A layer that is blank throughout was never filled in. If the ground is missing too, the bands say so.
        return None if reasons is None or (reasons == Reason.NODATA.value).all() else reasons

    @property
    def screens_without_mask(self) -> bool:
        """Whether the screen is blind to what the mask covers. It isn't if that is used when the date helps another."""
        return not (self.wants_screen_as_history and self.mask_scope is MaskScope.TARGET)

    def sky(self, window: Window) -> Sky:
        cells = Cells(window, self.verdict.cell)
        return Sky(self.verdict.cells(cells.window), cells)

    def corrected(self, window: Window) -> Image:
        """The spectral bands, with the thin cloud and shadow taken out that the screen sees through."""
        outer = window.grown(2 * self.verdict.cell).clipped(self.scene.grid.window).joined(window)
        hidden, spoilt = self.verdict.cells(cells_under(outer, self.verdict.cell), 2)
        if np.array_equal(hidden, spoilt):
            return self.image(window)
        image, masked = self.image(outer), self.masked(outer) if self.screens_without_mask else None
        thin = self.verdict.read(outer, Layer.SPOILT) != self.verdict.read(outer)
        values = self.sky(outer).corrected(image if masked is None else image.hiding(masked), thin).values
        return Image(values, image.known, image.roles).crop(*window.within(outer))

    def blank(self, image: Image) -> np.ndarray:
        """The pixels that hold no data. A product's swath ends raggedly, band by band, so there most bands will do."""
        if self.scene.nodata_is_outside:
            return 2 * image.known.sum(axis=0, dtype=np.uint16) < len(image.known)
        return ~image.glimpsed

    def clear(self, window: Window) -> Image:
        """The date as a history: its clouds and what its mask covers are hidden. The arrays may not be written to."""
        if self.held and window.clipped(self.held[0]) == window:
            return self.held[1].crop(*window.within(self.held[0]))
        image = self.corrected(window)
        if self.scene.nodata_is_outside:
            image = image.hiding(self.blank(image))
        if self.mask_scope is not MaskScope.TARGET and (masked := self.masked(window)) is not None:
            image = image.hiding(masked)
        image = image.hiding(self.verdict.read(window) > 0) if self.verdict.tiles else image
        return self.moments.completed(image) if self.moments else image


def prepare(request: Request, acquisition: Acquisition, is_target: bool, is_history: bool) -> Date:
    scene, mask, options = acquisition.scene, acquisition.mask, request.options
    windows = probe_windows(request.area)
    probes = [scene.read(window) for window in windows + _rim_windows(request.area)]
    date = Date(scene, decide(scene, probes, options.offset, options.scale), mask, acquisition.mask_scope)
    notes, given = [f"{scene.name}: {note}" for note in scene.notes], masks.given_coding(options)
    if mask:
        tally = Tally.of(mask.read(tile) for tile in request.area.tiles(2048))
        try:
            mask = replace(mask, coding=masks.choose(mask, tally, given))
        except InputError:
            if len(tally.values) > MOST_CLASSES:
                raise
            return replace(date, tally=tally)  # the other dates' masks may settle it
        date = replace(
            date, mask=mask, mask_coding=mask.coding, tally=tally if len(tally.values) <= MOST_CLASSES else None
        )
        date = replace(date, polarity=_polarity(date, Mask(mask, mask.coding), windows, probes))
        if not (options.no_clouds or masks.is_whole(mask, date.mask_coding, tally)):
            date = replace(date, mask_is_partial=_leaves_data(date, mask, request.area))
        notes.append(f"{mask.name} is read as {date.mask_coding.title}")
        notes += [f"{mask.name} covers only part of the scene; the rest is left to detection"] * date.mask_is_partial
    is_masked = bool(mask) and not date.mask_is_partial
    as_target = is_target and not (options.no_clouds or options.no_scene_clouds or is_masked)
    as_history = is_history and not (options.no_clouds or (is_masked and date.mask_scope is MaskScope.DATE))
    if as_target or as_history:
        layer, note = _own_layer(scene, windows, None if mask else given, options.clouds == "layer")
        date, notes = replace(date, layer=layer), [*notes, note]
    if is_history:
        date = replace(date, moments=Moments.of(_whole_pixels(date, probes[: len(windows)])))
    has_bands = _has_bands(date) and date.radiometry.calibrated
    return replace(
        date,
        notes=tuple(filter(None, notes)),
        can_be_screened=date.layer is not None or (has_bands and options.clouds == "detect"),
        wants_screen_as_target=as_target,
        wants_screen_as_history=as_history,
    )


def _thinned(date: Date, probe: Block, step: int) -> Image:
    return date.radiometry.decode(probe.crop(np.s_[::step, ::step], date.scene.spectral))


def _whole_pixels(date: Date, probes: Sequence[Block]) -> np.ndarray:
    images = [_thinned(date, probe, max(probe.values.shape[1] // 40, 1)) for probe in probes]
    return np.concatenate([image.values[:, image.seen] for image in images], axis=1)


def _has_bands(date: Date) -> bool:
    return bool(detector.usable_bands(["nir" if role == "nir08" else role for role in date.radiometry.roles]))


def _own_layer(scene: Scene, windows: Sequence[Window], given: Coding | None, needed: bool) -> tuple[Mask | None, str]:
    """The date's quality layer, and a note of how it is read."""
    if not (layer := masks.quality_layer(scene, given)):
        return None, ""
    layer = masks.as_mask(replace(layer, name=f"{scene.name}'s {layer.bands[0].name}"), None)
    try:
        coding = masks.choose(layer, Tally.of(map(layer.read, windows)), given, is_own=True, product=scene.product)
    except InputError as error:
        if needed:
            raise
        return None, f"a layer was not used: {error}"
    return Mask(layer, coding), f"the {layer.bands[0].name} layer is read as {coding.title}"


def _leaves_data(date: Date, mask: Scene, area: Window) -> bool:
    """Whether the scene has data, more than a sliver, of which the mask says nothing."""
    for tile in area.tiles(1024):
        if (left := ~Mask(mask, date.mask_coding).read(tile)[1].any(axis=0)).any():
            left &= date.image(tile).glimpsed
            if cv2.erode(left.view(np.uint8), np.ones((5, 5), np.uint8), borderValue=0).any():
                return True
    return False


def _polarity(date: Date, mask: Mask, windows: Sequence[Window], probes: Sequence[Block]) -> int:
    roles = date.radiometry.roles
    used = [roles.index(role) for role in ("blue", "red", "swir16") if role in roles]
    if not ({"blue", "red"} <= set(roles) and date.radiometry.calibrated):
        return 0
    inside, outside = [], []
    for window, probe in zip(windows, probes, strict=False):
        image = _thinned(date, probe, 2)
        blue, red, *swir = image.values[used]
        # Sand is red, and snow dark in the short-wave infrared.
        white = blue * ((blue > 0.85 * red) & (swir[0] > 0.4 * blue if swir else True))
        masked, judged = (np.any(each[:, ::2, ::2], axis=0) for each in mask.read(window))
        judged &= image.known[used].all(axis=0)
        inside.append(white[judged & masked])
        outside.append(white[judged & ~masked])
    sides = [np.concatenate(side) for side in (inside, outside)]
    if min(map(len, sides)) < 25:
        return 0
    # Several levels, as a mask of thick cloud leaves the thin with the ground.
    within, beyond = ((side[:, None] > CLOUD_LEVELS).mean(axis=0) for side in sides)
    return int((within > np.maximum(0.1, 10 * beyond)).any()) - int((beyond > np.maximum(0.1, 10 * within)).any())


def reconcile(request: Request, dates: Mapping[int, Date]) -> dict[int, Date | MsiFillError]:
    """Settle what one date can't tell from the dates that are stored alike, and refuse those that stay in doubt."""
    settled = _with_codings(request, dates)
    dates = {index: date for index, date in settled.items() if isinstance(date, Date)}
    alike: dict[tuple, list[int]] = defaultdict(list)
    for index, date in dates.items():
        alike[date.scene.bands, date.scene.dtype, date.scene.level].append(index)
    # One date's mask may just have missed its cloud, and a mask for all dates isn't meant to cover any.
    polarity = sum(date.polarity for date in dates.values() if date.mask_scope is MaskScope.DATE)
    for group in alike.values():
        doubted = np.mean([not dates[index].radiometry.calibrated for index in group]) > 0.5
        found = follow_neighbours([dates[i].radiometry for i in group], [dates[i].scene.date for i in group])
        for index, radiometry in zip(group, found, strict=True):
            date = replace(dates[index], radiometry=radiometry)
            settled[index] = _inverted(date, polarity) or _unscaled(request, date, bool(doubted)) or date
    return settled


def _with_codings(request: Request, dates: Mapping[int, Date]) -> dict[int, Date | MsiFillError]:
    """A mask that is in doubt is read as all those of its kind together are. If they too are in doubt, none is used."""
    kinds: dict[tuple, list[tuple[int, Scene, Tally]]] = defaultdict(list)
    for index, date in dates.items():
        if (mask := date.mask) and date.tally:
            kinds[masks.family(mask), len(mask.bands), mask.dtype, str(mask.nodata)].append((index, mask, date.tally))
    settled: dict[int, Date | MsiFillError] = dict(dates)
    for kind in kinds.values():
        if doubtful := [(index, mask) for index, mask, _ in kind if not mask.coding]:
            try:
                coding = masks.choose(doubtful[0][1], Tally.join([tally for *_, tally in kind]), None)
                for index, mask in doubtful:
                    acquisition = Acquisition(dates[index].scene, replace(mask, coding=coding), dates[index].mask_scope)
                    settled[index] = prepare(request, acquisition, True, True)
            except InputError as error:
                settled |= {index: error for index, *_ in kind}
    return settled


def _inverted(date: Date, polarity: int) -> InputError | None:
    if not date.mask or date.mask_coding.is_given or date.mask_coding.cloud:
        return None
    if polarity < 0 and date.mask_scope is MaskScope.DATE:
        why = "there is plain cloud outside it and none inside"
    elif polarity <= 0 and date.mask_coding.below is None and masks.says_clear(date.mask):
        why = "its name says that it marks what to keep"
    else:
        return None
    options = (
        "--mask-values 0; if not, --mask-coding binary"
        if date.mask_coding.is_nonzero
        else "--mask-below X; if not, --mask-above X"
    )
    return InputError(f"{date.mask.name} seems to be the other way round, as {why}; if so, pass {options}")


def _unscaled(request: Request, date: Date, like_others: bool) -> InputError | None:
    """Clouds are found by their reflectance. A picture has none, and is treated as one that lacks the bands."""
    is_wanted = request.options.clouds == "detect" and (date.wants_screen_as_target or date.wants_screen_as_history)
    if not (is_wanted and _has_bands(date)) or (date.radiometry.calibrated and not like_others):
        return None
    if date.scene.dtype.itemsize == 1 and not date.wants_screen_as_target:
        return None
    why = "like most dates' values" if date.radiometry.calibrated else date.radiometry.note
    return InputError(
        f"the values of {date.name} are no plausible reflectance ({why}), so its clouds can't be found; give the "
        "reflectance of one unit with --scale, such as 0.0001 or 1/65535, or pass --no-clouds"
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
