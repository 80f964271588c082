"""From a source's stored numbers to reflectance, and back."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np

from msi_fill.core.bands import Band
from msi_fill.core.patch import WHITE, Image
from msi_fill.core.scene import Block, Scene
from msi_fill.errors import UsageError
from msi_fill.sources.layers import can_be_padded, padding, to_stored
from msi_fill.sources.products import LANDSAT_REFLECTANCE


def parse(offset: Any) -> dict[str, float | None]:
    """The DN that stands for zero reflectance, by file name; under "" for all others. None leaves it to the data.

    ESA writes the offset as -1000 and people speak of +1000, so the sign is ignored; 0.1 is the same in reflectance.
    """
    if offset is None:
        return {}
    if isinstance(offset, Mapping):
        pairs = [(os.fspath(name), value) for name, value in offset.items()]
    else:
        items = offset if isinstance(offset, list | tuple) else str(offset).split(",")
        pairs = [(name, value) for name, _, value in (str(item).rpartition("=") for item in items)]
    return {name.strip(): _number(value) for name, value in pairs}


def _number(value: Any) -> float | None:
    if value is None or str(value).strip() == "auto":
        return None
    try:
        size = abs(float(value))
    except (TypeError, ValueError):
        size = math.nan
    if not size < math.inf:
        raise UsageError(f"--offset takes a number such as 1000 or 0, or FILE=NUMBER; got {value}")
    return size * 10000 if size < 1 else size


def offset_for(scene: Scene, offset: Any) -> float | None:
    offsets = parse(offset)
    named = [name for name in offsets if _names(name, scene)]
    return offsets[max(named, key=len)] if named else offsets.get("")


def check_names(offset: Any, scenes: Sequence[Scene]) -> None:
    """Refuse an offset for a file that isn't there, which would otherwise be ignored in silence."""
    for name in parse(offset):
        if name and not any(_names(name, scene) for scene in scenes):
            raise UsageError(f"--offset names {name}, but the inputs are {', '.join(s.name for s in scenes)}")


def _names(name: str, scene: Scene) -> bool:
    parts = PurePath(name).parts
    by_path = bool(parts) and PurePath(scene.location).parts[-len(parts) :] == parts
    return name == scene.name or by_path or (bool(name) and os.path.abspath(name) == scene.location)


DN = 1e-4  # reflectance per Sentinel-2 count
BASELINE_OFFSET = 1000  # counts added since processing baseline 04.00
_STRETCH = 0.02, 0.35  # what the 1st and 99th percentiles of other data become
_FAINTEST_POWER = 1e-6


@dataclass(frozen=True)
class Unit:
    """One band's encoding: reflectance = (stored - zero) * gain, with the logarithm of stored for radar power."""

    gain: float
    zero: float = 0.0
    calibrated: bool = False
    floor: float = -np.inf  # the least reflectance that a fill may have
    typical_power: float | None = None

    @property
    def slope(self) -> float:
        return abs(self.gain / (self.typical_power or 1))

    @property
    def zero_is_nodata(self) -> bool:
        """Counts are offset so that 0 is free to mean nodata."""
        return self.calibrated and self.zero >= 100

    def decode(self, stored: np.ndarray, out: np.ndarray) -> None:
        if self.typical_power:
            stored = np.log(np.maximum(stored, _FAINTEST_POWER))
        exact = np.float64 if stored.dtype.itemsize > 2 and stored.dtype != np.float32 else np.float32
        if self.zero:
            stored = np.subtract(stored, self.zero, dtype=exact)
        np.multiply(stored, self.gain, out=out, dtype=np.float32)

    def encode(self, reflectance: np.ndarray) -> np.ndarray:
        stored = np.maximum(reflectance, self.floor, dtype=np.float64) / self.gain + self.zero
        return np.exp(np.minimum(stored, 80)) if self.typical_power else stored


def choose(scene: Scene, samples: Sequence[np.ndarray], offset: float | None) -> tuple[list[Unit], str]:
    """Each spectral band's unit, from its sorted samples, and a line that says why. `offset` is the user's."""
    bands = [scene.bands[index] for index in scene.spectral]
    optical = [index for index, band in enumerate(bands) if band.role]
    optical = optical or [index for index, band in enumerate(bands) if not band.is_radar]
    units, note = _optical(scene, [bands[i] for i in optical], [samples[i] for i in optical], offset)
    chosen = dict(zip(optical, units, strict=False))
    others = [band.name for index, band in enumerate(bands) if index not in chosen]
    if not chosen:
        note = "not reflectance: each band scaled by its own range"
    elif others:
        note += f"; {', '.join(others)} scaled by range"
    return [chosen.get(index) or _by_range(band, samples[index]) for index, band in enumerate(bands)], note


def _optical(
    scene: Scene, bands: Sequence[Band], samples: Sequence[np.ndarray], offset: float | None
) -> tuple[list[Unit], str]:
    """The bands' units if they are reflectance or a picture; otherwise none."""
    if not bands:
        return [], ""
    scalings = [b.scaling if np.isfinite(sum(b.scaling)) and b.scaling[0] > 0 else (1.0, 0.0) for b in bands]
    bands = [replace(b, scale=scale, offset=shift) for b, (scale, shift) in zip(bands, scalings, strict=True)]
    tagged = any((band.scale, band.offset) != (1, 0) for band in bands)
    if scene.dtype.itemsize == 1 and not tagged:
        return [Unit(WHITE / 255)] * len(bands), "8-bit picture"
    pooled = np.concatenate(
        [sample[::4] * band.scale + band.offset for band, sample in zip(bands, samples, strict=True)]
    )
    can_be_fractions, named = tagged or scene.dtype.kind == "f", any(band.role for band in bands)
    # Upper limits apply to the lower quartile, as anything may lie under the mask.
    low, quartile, high = np.percentile(pooled if pooled.size else [0.1 if can_be_fractions else 1000], [2, 25, 90])
    if can_be_fractions and low > -0.25 and high > 0.003 and (high <= 2 or (named and quartile < 1)):
        factor, note = 1.0, "reflectance"
    elif not tagged and named and _is_landsat_counts(scene, low):
        scale, shift = LANDSAT_REFLECTANCE
        bands = [replace(band, scale=scale, offset=shift) for band in bands]
        factor, note = 1.0, "Landsat Collection 2 DN"
    elif low > -2500 and quartile <= 15000 and (high > 60 if named else high - low > 300 or not pooled.size):
        factor, note = DN, "DN / 10000"
    else:
        return [], ""
    if tagged:
        note = f"scale {bands[0].scale:g} and offset {bands[0].offset:g}, as declared"
    units = [Unit(band.scale * factor, -band.offset / band.scale, calibrated=True) for band in bands]
    if offset is not None:
        units = [replace(unit, zero=offset * DN / unit.gain) for unit in units]
        note = f"{note.partition(' and ')[0]}, offset {offset:g} as given"
    else:
        excess, remark = _hidden_offset(scene, bands, _darkest(units, samples, 0.01))
        units = [replace(unit, zero=unit.zero + excess * DN / unit.gain) for unit in units]
        note += remark
    lowest = _darkest(units, samples, 0)
    return [
        replace(u, zero=round(u.zero, 6), floor=min(DN, least)) for u, least in zip(units, lowest, strict=True)
    ], note


def _is_landsat_counts(scene: Scene, low: float) -> bool:
    """Collection 2 puts zero reflectance at 7273, above nearly all of Sentinel-2's values."""
    roles = {band.role for band in scene.bands}
    landsat = scene.sensor != "msi" or (scene.grid.pixel_size > 25 and not roles & {"rededge1", "nir09"})
    return landsat and low > 6000


def _darkest(units: Sequence[Unit], samples: Sequence[np.ndarray], share: float) -> list[float]:
    """Each band's dark level, in reflectance; infinite for a band with no data."""
    return [
        float(sample[int(share * sample.size)] - unit.zero) * unit.gain if sample.size else np.inf
        for unit, sample in zip(units, samples, strict=True)
    ]


def _hidden_offset(scene: Scene, bands: Sequence[Band], darkest: Sequence[float]) -> tuple[int, str]:
    """The counts that the values are still too high by, and why we think so.

    Some band of nearly every scene comes close to zero: cirrus always, else water or shade. The date says nothing,
    since old scenes have been reprocessed, and catalogues' tags are sometimes wrong.
    """
    dark = min(darkest) / DN
    roles = {band.role for band in bands} - {None}
    if scene.sensor != "msi" or scene.nodata_is_outside or len(roles) < 3 or not np.isfinite(dark):
        return 0, ""
    if -1000 <= dark < -500:
        return -BASELINE_OFFSET, f", but 0.1 too low (darkest {dark * DN:.2f}): an offset was removed twice"
    if any(band.offset for band in bands):
        return 0, ""
    # Atmospheric correction can push some bands of water and shade well below zero, but hardly ever green.
    green = min((level / DN for band, level in zip(bands, darkest, strict=True) if band.role == "green"), default=0)
    if dark < (500 if scene.level == "l2a" and green >= BASELINE_OFFSET else 850):
        return 0, ", no offset"
    if "cirrus" in roles and dark >= 990:
        return BASELINE_OFFSET, f", less the +1000 offset (darkest {dark:.0f})"
    if "cirrus" not in roles and dark < 2000:
        return BASELINE_OFFSET, f", less a +1000 offset, as nothing is darker than {dark:.0f} (if not so: --offset 0)"
    return 0, f", no offset assumed, though nothing is darker than {dark:.0f} (if it has one: --offset 1000)"


def _by_range(band: Band, sample: np.ndarray) -> Unit:
    """Radar, temperature, an index or unknown units."""
    if not sample.size:
        return Unit(1.0)
    power = float(np.median(sample)) if band.is_radar and sample.min() > 0 and not band.offset else None
    low, high = np.percentile(np.log(sample) if power else sample, [1, 99])
    gain = (_STRETCH[1] - _STRETCH[0]) / float(high - low or abs(high) or 1)
    return Unit(gain, float(low - _STRETCH[0] / gain), typical_power=power)


_LARGEST = 100  # reflectance; beyond it a float's square could overflow
_SAMPLES_A_PROBE = 4096


@dataclass(frozen=True)
class Radiometry:
    """How one date's spectral bands are encoded."""

    units: tuple[Unit, ...]
    roles: tuple[str | None, ...]
    dtype: np.dtype
    nodata: float | None
    padded: bool  # pixels that are zero in every band are missing
    note: str

    @property
    def scale(self) -> np.ndarray:
        """Reflectance per stored unit, for each band."""
        return np.array([unit.slope for unit in self.units])

    @property
    def calibrated(self) -> bool:
        """Whether the bands with a role are true reflectance, and not just scaled to look like it."""
        return all(unit.calibrated for unit, role in zip(self.units, self.roles, strict=True) if role)

    def select(self, positions: Sequence[int]) -> "Radiometry":
        """The same for only these of the spectral bands."""
        return replace(
            self, units=tuple(self.units[p] for p in positions), roles=tuple(self.roles[p] for p in positions)
        )

    def decode(self, block: Block) -> Image:
        """The block's bands are the scene's spectral ones."""
        known = block.valid.copy()
        if self.padded and (padded := padding(block.values)).any():
            known &= ~padded
        values = np.empty(block.values.shape, np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            for stored, band, seen, unit in zip(block.values, values, known, self.units, strict=True):
                unit.decode(stored, out=band)
                if unit.zero_is_nodata:
                    seen &= stored != 0
                if stored.dtype.kind == "f" or stored.dtype.itemsize > 2:
                    np.copyto(band, 0, where=~seen)
                    np.clip(band, -_LARGEST, _LARGEST, out=band)
        return Image(values, known, self.roles)

    def encode(self, reflectance: np.ndarray) -> np.ndarray:
        """(band, ...) as stored numbers: rounded, in range, and never nodata, padding or the mark of saturation."""
        avoid = [self.nodata, 0, 65535] if self.padded else [self.nodata]
        return np.stack(
            [
                to_stored(np.atleast_1d(unit.encode(band)), self.dtype, avoid).reshape(band.shape)
                for band, unit in zip(reflectance, self.units, strict=True)
            ]
        )


def decide(scene: Scene, probes: Sequence[Block], offset: Any = None, scale: Any = None) -> Radiometry:
    """Work out a date's encoding from what it declares and from `probes`, which hold all of its bands."""
    padded = can_be_padded(scene)
    chosen, note = choose(scene, _samples(scene, probes, padded), offset_for(scene, offset))
    roles = tuple(scene.bands[index].role for index in scene.spectral)
    return Radiometry(tuple(chosen), roles, scene.dtype, scene.nodata, padded, note)


def _samples(scene: Scene, probes: Sequence[Block], padded: bool) -> list[np.ndarray]:
    """Some of each spectral band's stored numbers that are data, in rising order."""
    spectral = np.array(scene.spectral)[:, None]
    parts: list[list[np.ndarray]] = [[np.empty(0)] for _ in spectral]
    for probe in probes:
        values, valid = (array.reshape(len(array), -1) for array in (probe.values, probe.valid))
        pixels = np.arange(0, values.shape[1], values.shape[1] // _SAMPLES_A_PROBE | 1)  # odd, to move across rows
        values, valid = values[spectral, pixels], valid[spectral, pixels]
        if padded:
            valid &= ~padding(values[:, None])[0] & (values != 0)
        for part, band, seen in zip(parts, values, valid, strict=True):
            part.append(band[seen])
    return [np.sort(np.concatenate(part)) for part in parts]
