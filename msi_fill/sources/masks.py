"""Reading a mask or a product's quality layer: the table of codings, and choosing among them."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import PurePath

import numpy as np

from msi_fill.core.bands import Band, words_of
from msi_fill.core.grid import Window
from msi_fill.core.patch import Reason
from msi_fill.core.scene import Block, Scene
from msi_fill.errors import InputError, UsageError
from msi_fill.options import Options
from msi_fill.sources.layers import Flags, NodataAsValue, not_nodata, only

STRAY = 0.01  # the share of pixels that may hold a value foreign to the coding
_EMPTY_QA60 = np.datetime64("2022-01-25"), np.datetime64("2024-02-29")


@dataclass(frozen=True)
class Coding:
    """What a mask's numbers mean. It lists classes, or patterns of bits that must all be set, or has thresholds."""

    name: str  # for --mask-coding
    title: str
    called: str = ""  # a pattern for whole words of a layer's or file's name
    cloud: tuple[float, ...] = ()
    shadow: tuple[int, ...] = ()
    nodata: tuple[int, ...] = ()
    last: int | None = None  # the highest class, nodata aside; None for bits
    above: float | None = None  # in the table, as shares of the mask's range
    below: float | None = None
    layers: tuple[str, ...] = ()  # the bands of a mask that has one for each bit
    is_given: bool = False  # by the user
    nodata_means: Reason | None = None  # by default the mask has no say there

    @property
    def is_nonzero(self) -> bool:
        return not (self.cloud or self.above is not None or self.below is not None)

    def is_called(self, name: str) -> bool:
        return bool(self.called and re.search(rf"(?:^|_)(?:{self.called})(?:_|$)", words_of(name)))


def _bits(*places: int) -> tuple[int, ...]:
    return tuple(1 << place for place in places)


_UDM2 = ("clear", "snow", "shadow", "haze_light", "haze_heavy", "cloud", "confidence", "udm1")
_CLASSI = ("msk_classi_opaque", "msk_classi_cirrus", "msk_classi_snow_ice")
_TABLE = (  # the most telling first, for a product that has several
    Coding("scl", "SCL", "scl|scene_classification", (8, 9, 10), (3,), (0, 1), last=11),
    Coding("qa-pixel", "Landsat QA_PIXEL", "qa_?pixel|pixel_quality", _bits(1, 2, 3), _bits(4), _bits(0)),
    Coding("pixel-qa", "Landsat Collection 1 pixel_qa", "pixel_?qa", _bits(5), _bits(3), _bits(0)),
    Coding("bqa", "Landsat Collection 1 BQA", "bqa", (1 << 4, 3 << 11), (3 << 7,), _bits(0)),
    Coding("early-bqa", "Landsat 8's BQA before the collections", "", (3 << 14, 3 << 12), (), _bits(0)),
    Coding("dea-fmask", "Fmask with 1 for clear", "oa_(s2)?fmask", (2,), (3,), (0,), last=5),
    Coding("fmask", "Fmask with 0 for clear", "c?fmask[234]?", (4,), (2,), (255,), last=4),
    Coding("hls-fmask", "HLS Fmask", r"hls_[sl]30_\w+_(fmask|qa)", _bits(1, 2), _bits(3), (255,)),
    Coding("maja", "MAJA CLM", "clm", _bits(1, 2, 3, 4, 7), _bits(0, 5, 6)),
    Coding("maja-simple", "MAJA's simplified classes", "", (1, 2), (3,), last=5),
    Coding("force-qai", "FORCE QAI", "qai|quality_assurance_information", _bits(1, 2), _bits(3), _bits(0)),
    Coding("udm2", "Planet UDM2", "udm2", _bits(3, 4, 5), _bits(2), layers=_UDM2),
    Coding("omnicloudmask", "OmniCloudMask", "ocm|omni_?cloud_?mask", (1, 2), (3,), last=3),
    Coding("modis-state", "MODIS state", r"state_?(1km|qa)|sur_refl_state", (1, 2), _bits(2)),
    Coding("cloud-score", "Cloud Score+", "cs|cs_?cdf|cs_?plus|cloud_?score_?plus", below=0.6),
    Coding(
        "probability",
        "cloud probability",
        "(cloud_?)?prob(a|s|ability|abilities)?|cldprb|clp|s2cloudless|cloud_confidence",
        above=0.4,
    ),
    Coding("msk-classi", "MSK_CLASSI", "msk_classi", _bits(0, 1), layers=_CLASSI),
    Coding("qa60", "QA60", "qa60", _bits(10, 11)),
    Coding("binary", "0 for clear"),
)
CODINGS = {coding.name: coding for coding in _TABLE}
_HOLES = Coding("binary", "0 for clear and its nodata for a gap", nodata_means=Reason.CLOUD)
_PATCHES = Coding("binary", "a gap wherever it has data", nodata_means=Reason.CLEAR)
DECODED = Band("mask", "gaps")  # of a mask that we made ourselves, to which no option applies
SAYS_CLEAR = re.compile(
    r"(?<!no_)(?<!not_)(?<![a-z])(is)?(valid|clear|good|usable|keep|data_?mask|cloud_?free)(_|$|mask)"
)
HOW_TO_SAY = "say what to fill with --mask-values 2,3, --mask-above X, --mask-below X or --mask-coding NAME"


def given_coding(options: Options) -> Coding | None:
    """What the user says that the mask means."""
    values, above, below, name = options.mask_values, options.mask_above, options.mask_below, options.mask_coding
    has_rule = any(option is not None for option in (values, above, below))
    if name is not None:
        if has_rule:
            raise UsageError("--mask-coding and --mask-values, --mask-above or --mask-below say the same; give one")
        if (key := words_of(str(name)).replace("_", "-")) not in CODINGS:
            raise UsageError(f"--mask-coding takes {', '.join(CODINGS)}; got {name}")
        return replace(CODINGS[key], is_given=True)
    if not has_rule:
        return None
    listed = () if values is None else values.split(",") if isinstance(values, str) else values
    try:
        classes = tuple(map(float, listed if isinstance(listed, Iterable) else [listed]))
        above, below = (None if limit is None else float(limit) for limit in (above, below))
        if not np.isfinite([*classes, above or 0, below or 0]).all() or (values is not None and not classes):
            raise ValueError
    except (TypeError, ValueError):
        said = ", ".join(str(option) for option in (values, above, below) if option is not None)
        raise UsageError(
            f"--mask-values takes numbers such as 2,3, --mask-above and --mask-below one; got {said}"
        ) from None
    rules = {"": ", ".join(f"{value:g}" for value in classes) or None, "above ": above, "below ": below}
    title = " or ".join(f"{word}{rule}" for word, rule in rules.items() if rule is not None)
    return Coding("given", f"a gap where it is {title}", cloud=classes, last=0, above=above, below=below, is_given=True)


def named_coding(*names: str) -> Coding | None:
    """The coding that the first telling name calls for."""
    if any(map(CODINGS["hls-fmask"].is_called, names)):
        return CODINGS["hls-fmask"]
    return next((coding for name in names for coding in _TABLE if coding.is_called(name)), None)


def _names(mask: Scene) -> tuple[str, str]:
    return mask.bands[0].name if len(mask.bands) == 1 else "", PurePath(mask.name).stem if mask.location else ""


def quality_layer(scene: Scene, given: Coding | None = None) -> Scene | None:
    """The most telling cloud layer that a product or stack has, as one band."""
    words = [words_of(band.name) for band in scene.bands]
    is_blank_period = scene.date is not None and _EMPTY_QA60[0] <= scene.date < _EMPTY_QA60[1]
    for coding in (given, *_TABLE) if given else _TABLE:
        if coding.layers:
            is_named = len(words) == len(coding.layers) and (coding.is_given or coding.is_called(_names(scene)[1]))
            places = [words.index(layer) if layer in words else None for layer in coding.layers]
            if is_named or sum(place is not None for place in places) > len(places) / 2:
                pixels = Flags(scene.pixels, tuple(places if None not in places[:2] else range(len(words))))
                bands = (Band(coding.name, coding.name, spectral=False),)
                return replace(only(scene, 0), bands=bands, dtype=np.dtype("uint8"), nodata=None, pixels=pixels)
        found = [n for n, band in enumerate(scene.bands) if not band.spectral and coding.is_called(band.name)]
        if scene.layer and coding.is_called(scene.layer.bands[0].name):
            return scene.layer
        if found and not coding.layers and not (coding.name == "qa60" and is_blank_period):
            return only(scene, max(found, key=lambda index: "cdf" in words[index]))
    return None


def as_mask(scene: Scene, given: Coding | None) -> Scene:
    """Of a product or stack, its quality layer. Once aligned, a mask is invalid only where it doesn't reach."""
    is_per_band = not scene.metadata and scene.dtype == np.uint8 and any(b.spectral and b.role for b in scene.bands)
    layer = (len(scene.bands) > 1 and not is_per_band and quality_layer(scene, given)) or scene
    if given and given.layers and layer.bands[0].role != given.name:
        raise InputError(f"{given.title} has {len(given.layers)} layers, but {scene.name} has {len(scene.bands)}")
    mask = replace(layer, name=scene.name, location=scene.location, date=scene.date)
    return replace(mask, pixels=NodataAsValue(mask.pixels, mask.nodata))


@dataclass(frozen=True)
class Tally:
    """The values that a mask holds, its nodata among them, and how many pixels hold each."""

    values: np.ndarray
    counts: np.ndarray
    is_complete: bool = True  # the mask reached every pixel

    @staticmethod
    def of(blocks: Iterable[Block]) -> "Tally":
        parts = []
        for block in blocks:
            flat = block.values.ravel() if block.valid.all() else block.values[block.valid]
            # Masks come in long runs, which spares most of the sort. Of a noisy one, some runs will do.
            starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)[: len(flat)]
            step = 1 + len(starts) // 100_000
            runs = Tally(
                flat[starts[::step]], step * np.diff(starts, append=len(flat))[::step], flat.size == block.values.size
            )
            parts.append(Tally.join([runs]))
        return Tally.join(parts)

    @staticmethod
    def join(parts: Sequence["Tally"]) -> "Tally":
        values, places = np.unique(np.concatenate([part.values for part in parts]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([part.counts for part in parts]))
        return Tally(values.astype(float), counts, all(part.is_complete for part in parts))

    def share(self, values: Iterable[float]) -> float:
        return float(self.counts[np.isin(self.values, list(values))].sum() / max(self.counts.sum(), 1))

    def without(self, nodata: float | None) -> "Tally":
        kept = np.isfinite(self.values) & (self.values != nodata)
        return Tally(self.values[kept], self.counts[kept])

    def fits(self, coding: Coding) -> bool:
        if coding.last is None or not self.values.size:
            return True
        return self.share([*range(coding.last + 1), *coding.nodata, 255]) > 1 - 10 * STRAY

    def __le__(self, values: Iterable[float]) -> bool:
        return bool(np.isin(self.values, list(values)).all())


def choose(mask: Scene, tally: Tally, given: Coding | None, is_own: bool = False, product: str | None = None) -> Coding:
    """The mask's coding: as the user says, or as its name does, or as is plain from its values.

    A product's own layer is what its name says, while a user's mask may only have been made from that layer.
    """
    if mask.coding or mask.bands == (DECODED,):
        return mask.coding or replace(CODINGS["binary"], is_given=True)
    data, named = tally.without(mask.nodata or None), family(mask)
    if named and named.name == "fmask" and "HLS" in (product or ""):
        named = CODINGS["hls-fmask"]
    if not (found := given or (_named(mask, named, tally, is_own) if named else _unnamed(mask, tally))):
        shown = ", ".join(f"{value:g}" for value in data.values[:8]) + ", ..." * (len(data.values) > 8)
        either = "; it may be fmask (0 is clear) or dea-fmask (1 is clear)" * bool(named and named.name == "fmask")
        raise InputError(f"{mask.name} holds {shown}, whose meaning isn't plain{either}; {HOW_TO_SAY}")
    return _ranged(found, mask, data)


def family(mask: Scene) -> Coding | None:
    """The coding that the mask's layer or file is named for."""
    return named_coding(*_names(mask)) if len(mask.bands) == 1 else None


def _named(mask: Scene, named: Coding, tally: Tally, is_own: bool) -> Coding | None:
    data = tally.without(mask.nodata or None)
    if named.name == "fmask":
        return _fmask(tally, mask.nodata)
    if named.layers and mask.bands[0].role != named.name:  # one layer alone, which of UDM2 may be `clear`
        return None if named.name == "udm2" else _unnamed(mask, tally)
    is_all_clear = data <= (0,) and 0 not in named.nodata
    if (data <= (0, 1) or data <= (0, 255)) and not (is_own or is_all_clear or named.layers):
        if named.name == "dea-fmask":
            return named if mask.nodata == 0 or not data.share([0]) else None
        return _unnamed(mask, tally) if named.below is None else named if mask.dtype.kind == "f" else None
    if named.name == "maja" and data <= range(6) and data.share((2, 4)):  # which are no patterns of its bits
        return CODINGS["maja-simple"]
    if named.name == "bqa" and data.values.max(initial=0) >= 1 << 14:
        return CODINGS["early-bqa"]
    return named if data.fits(named) else None


def _fmask(tally: Tally, nodata: float | None) -> Coding | None:
    """Three codings share the name. Each is told by values that the others lack, or by its nodata."""
    data = tally.without(255)
    if nodata is None and any(set(tally.values.tolist()) == {0, other} for other in (1, 255)):
        return None  # a clear scene, or a plain mask that was made from the layer
    if data.share(range(6)) < 0.5 and data.values.size:
        return CODINGS["hls-fmask"]
    zero, one, four, five = (data.share([value]) for value in (0, 1, 4, 5))
    if five > STRAY / 10 or (one and not (zero or four)):
        return CODINGS["dea-fmask"]
    if data.share([8, 10, 12, 32]) > STRAY / 10:  # its shadow and water, where no aerosol level is set
        return CODINGS["hls-fmask"]
    if nodata == 255 or tally.share([255]) or (not one and nodata != 0):
        return CODINGS["fmask"]
    return CODINGS["dea-fmask"] if nodata == 0 and one else None


def _unnamed(mask: Scene, tally: Tally) -> Coding | None:
    data = tally.without(mask.nodata or None)
    if data <= (0,):  # its nodata is all that it can mean, as in a 0/255 mask tagged with nodata 255
        return _HOLES if len(tally.values) > len(data.values) else CODINGS["binary"]
    if len(data.values) == 1 and len(tally.values) > 1 and data <= (1, 255):
        return _PATCHES
    is_picture = mask.name.lower().endswith((".png", ".bmp"))
    # 3, 8, 9 and 10 are SCL with its ground set to 0, and 1024 and 2048 are QA60.
    if any(data <= plain for plain in (range(4), (0, 255), (0, 3, 8, 9, 10), (0, 1024, 2048, 3072))):
        return CODINGS["binary"]
    if len(mask.bands) == 1 and _is_plainly_scl(data.without(mask.nodata)):
        return CODINGS["scl"]
    if len(mask.bands) == 1 and _is_plainly_qa_pixel(data.without(0).values):
        return CODINGS["qa-pixel"]
    return CODINGS["binary"] if is_picture else None


def _is_plainly_scl(data: Tally) -> bool:
    """Other maps of classes end at 5 and start from their clear class, 0 or 1, which SCL keeps for what is missing."""
    zero, ground = data.share([0]), data.share([4, 5, 6, 7, 11])
    if not (data <= range(12) and ground > data.share([1, 2])):
        return False
    if not zero:
        return not data.share([1]) or data.values.max() > 5
    has_land = data.share([4]) and data.share([5])
    if data.values.max() > 5:
        return bool(data.share([4, 5, 6]) and (zero < ground or has_land))
    return bool(has_land and data <= (0, 4, 5))


def _is_plainly_qa_pixel(values: np.ndarray) -> bool:
    """Every value but fill has a cloud confidence, and is either clear or in or beside a cloud."""
    codes = values[values != 1].astype(np.int64)
    is_coded = codes.size and (values % 1 == 0).all() and (codes >> 8 & 3).all() and (codes >> 10 & 3).all()
    return bool(is_coded and values.max() < 2**16 and ((codes & 64 > 0) != (codes & 0b1010 > 0)).all())


def _ranged(coding: Coding, mask: Scene, data: Tally) -> Coding:
    """The table's thresholds in the mask's own numbers, which run to 1, 100, 255 or 10000."""
    share = coding.below if coding.above is None else coding.above
    if share is None or coding.name == "given":
        return coding
    least = 255 if "clp" in words_of(" ".join(_names(mask))).split("_") else 1
    is_fraction = mask.dtype.kind == "f" and (bool((data.values % 1).any()) or coding.below is not None)
    ranges = [full for full in (1, 100, 255, 10000) if (full == 1 and is_fraction) or full >= max(least, 100)]
    full = next((f for f in ranges if data.counts[data.values > f * 1.001].sum() <= STRAY * data.counts.sum()), 10000)
    side = "below" if coding.above is None else "above"
    return replace(coding, title=f"{coding.title}, a gap {side} {share * full:g}", **{side: share * full})  # type: ignore[arg-type]


def says_clear(mask: Scene) -> bool:
    """Whether the mask's name says that it marks what to keep."""
    layer, file = map(words_of, _names(mask))
    return bool(SAYS_CLEAR.search(layer) or (SAYS_CLEAR.search(file) and not re.search("cloud|gap", layer)))


def is_whole(mask: Scene, coding: Coding, tally: Tally) -> bool:
    """Whether the mask plainly has a say on every pixel of its `tally`."""
    block = Block(tally.values[None, None].astype(mask.dtype), np.ones((1, 1, len(tally.values)), bool))
    return tally.is_complete and bool(_reasons(block, coding, mask.nodata)[1].all())


@dataclass(frozen=True)
class Mask:
    scene: Scene
    coding: Coding

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        return _reasons(self.scene.read(window), self.coding, self.scene.nodata)


def _reasons(block: Block, coding: Coding, nodata: float | None) -> tuple[np.ndarray, np.ndarray]:
    """(band, y, x) twice: the `Reason` that a mask gives for each entry, and where it has a say at all."""
    values, judged = block.values, block.valid
    is_class = nodata in coding.cloud and coding.last is not None
    blank = None if is_class or (nodata == 0 and 0 not in coding.nodata) else nodata
    if coding.nodata_means is not None:
        has_data = not_nodata(values, [blank] * len(values))
        return np.where(
            has_data, (values != 0) * np.uint8(Reason.CLOUD), np.uint8(coding.nodata_means)
        ) * judged, judged
    if blank is not None or values.dtype.kind == "f":
        judged = judged & not_nodata(values, [blank] * len(values))
    if coding.is_nonzero:
        found = values != 0
    elif coding.name == "given" or not coding.cloud:
        limits = -math.inf if coding.below is None else coding.below, math.inf if coding.above is None else coding.above
        found = np.isin(values, coding.cloud) | (values < limits[0]) | (values > limits[1])
    else:
        if values.dtype.itemsize > 2:
            judged = judged & (values > -(2**15)) & (values < 2**16)
            values = np.rint(np.where(judged, values, 0)).astype(np.int32)
        return _meanings(coding)[values.astype(np.uint16, copy=False)] * judged, judged
    return (found & judged) * np.uint8(Reason.CLOUD), judged


@cache
def _meanings(coding: Coding) -> np.ndarray:
    codes = np.arange(2**16)

    def marks(listed: Sequence[float]) -> np.ndarray:
        if coding.last is not None:
            return np.isin(codes, listed)
        return np.logical_or.reduce([codes < 0, *(codes & int(bits) == bits for bits in listed)])

    rules = {Reason.NODATA: coding.nodata, Reason.CLOUD: coding.cloud, Reason.SHADOW: coding.shadow}
    return np.select(list(map(marks, rules.values())), list(rules)).astype(np.uint8)
