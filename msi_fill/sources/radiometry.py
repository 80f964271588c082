"""From a source's stored numbers to reflectance, and back."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np

from msi_fill.core.bands import NUMBERING, RGB, Band
from msi_fill.core.patch import WHITE, Image
from msi_fill.core.scene import Block, Scene
from msi_fill.errors import UsageError
from msi_fill.sources import sensors
from msi_fill.sources.infer import for_scene
from msi_fill.sources.layers import FILLS, SHIFTED_ZEROS, can_be_padded, holds, padding, to_stored
from msi_fill.sources.sensors import BROWSER, LANDSAT_1, LANDSAT_2, PRODUCTS, TEN_THOUSAND, Scaling

DN = 1e-4  # reflectance per Sentinel-2 count
BASELINE_OFFSET = 1000  # counts added since processing baseline 04.00
_STRETCH = 0.02, 0.35  # what the 1st and 99th percentiles of other data become
_FAINTEST_POWER = 1e-6
_POSSIBLE = -0.5, 6.4  # beyond these reflectances lie only fill values and Sentinel-2's mark of saturation
_LANDSAT_SATURATED = 20000  # in Collection 1's surface reflectance


def parse_offset(value: Any) -> float | None:
    """ESA writes the offset as -1000 and people speak of +1000, so the sign is ignored. None leaves it to the data."""
    if value is None or str(value).strip() == "auto":
        return None
    if not (size := abs(_number(value))) < math.inf:
        raise UsageError(f"--offset takes a number such as 1000 or 0, or FILE=NUMBER; got {value}")
    return size


def parse_scale(value: Any) -> float:
    if not 0 < (scale := _number(value)) < 100:
        raise UsageError(f"--scale takes the reflectance of one stored unit, such as 0.0001 or 1/65535; got {value}")
    return scale


def _number(value: Any) -> float:
    try:
        return float(Fraction(str(value)))
    except (ValueError, ArithmeticError):
        return math.nan


@dataclass(frozen=True)
class Unit:
    """One band's encoding: reflectance = (stored - zero) * gain, with the logarithm of stored for radar power."""

    gain: float
    zero: float = 0.0
    calibrated: bool = False
    floor: float = -np.inf  # the least reflectance that a fill may have
    typical_power: float | None = None
    marks: tuple[float, ...] = ()  # stored numbers that mean no data, or saturation

    @property
    def slope(self) -> float:
        return abs(self.gain / (self.typical_power or 1))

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


def choose(scene: Scene, samples: Sequence[np.ndarray], offset: float | None, scale: float | None) -> "Radiometry":
    """Each spectral band's unit, from its sorted samples. The last two are the user's."""
    bands = [scene.bands[index] for index in scene.spectral]
    optical = [place for place in scene.optical if not bands[place].is_radar]
    units, note, darkest = _optical(scene, [bands[i] for i in optical], [samples[i] for i in optical], offset, scale)
    chosen = dict(zip(optical, units, strict=False))
    others = [band.name for index, band in enumerate(bands) if index not in chosen]
    if not chosen:
        note = "not reflectance: each band scaled by its own range"
    elif others:
        note += f"; {', '.join(others)} scaled by range"
    # The largest 16-bit number is data in a stretched picture, but not beside reflectance or in radar.
    units = [
        chosen.get(index) or _by_range(band, samples[index], [f for f in FILLS if f < 0 or chosen or band.is_radar])
        for index, band in enumerate(bands)
    ]
    flags = tuple(np.isin(range(len(bands)), scene.optical if can_be_padded(scene) else []).tolist())
    return Radiometry(tuple(units), tuple(band.role for band in bands), scene.dtype, scene.nodata, flags, note, darkest)


def _optical(
    scene: Scene, bands: Sequence[Band], samples: Sequence[np.ndarray], offset: float | None, scale: float | None
) -> tuple[list[Unit], str, dict[str, float]]:
    """The bands' units if they are reflectance or a picture; why; and their dark counts if the offset is a guess."""
    readings = _readings(scene, bands, samples, scale) if bands else ()
    scalings, note, is_settled = next((r for r in readings if scale or _could_be(r[0], bands, samples)), ([], "", True))
    if not scalings:
        return [Unit(WHITE / 255)] * len(bands) * (scene.dtype.itemsize == 1), "8-bit picture", {}
    units = [Unit(gain, -shift / gain, calibrated=True) for gain, shift in scalings]
    doubt, darkest = _doubt(bands, units, samples), {}
    if offset is not None:  # in reflectance if below 1; else in counts, which for reflectance are Sentinel-2's
        counts = [1 / unit.gain if offset < 1 else 1 if unit.gain < 0.05 else DN / unit.gain for unit in units]
        units = [replace(unit, zero=offset * count) for unit, count in zip(units, counts, strict=True)]
        note = f"{note.partition(' and ')[0]}, offset {offset:g} as given"
    elif scene.sensor == "msi" and not scene.has_manifest:
        levels = zip(bands, _darkest(units, samples, 0.01), strict=True)
        darkest = {band.role: level / DN for band, level in levels if band.role and level < np.inf}
        excess, remark = _hidden_offset(scene, darkest, is_settled) if len(darkest) >= 3 else (0, "")
        if len(darkest) >= 3 and all(round(unit.zero * unit.gain / DN) == BASELINE_OFFSET for unit in units):
            # Only dark ground shows that a declared offset is wrong, so a hazy date may have to follow the others.
            darkest = {role: level + BASELINE_OFFSET for role, level in darkest.items()}
        elif not remark or excess < 0 or is_settled:
            darkest = {}
        units, note = [replace(unit, zero=unit.zero + excess * DN / unit.gain) for unit in units], note + remark
    units = [replace(unit, zero=round(unit.zero, 6), calibrated=bool(scale) or not doubt) for unit in units]
    units = [
        replace(unit, floor=min(DN, least), marks=_marks(scene, unit))
        for unit, least in zip(units, _darkest(units, samples, 0), strict=True)
    ]
    return units, note + f"; too {doubt} for reflectance" * bool(doubt), darkest


def _readings(
    scene: Scene, bands: Sequence[Band], samples: Sequence[np.ndarray], scale: float | None
) -> Iterator[tuple[list[Scaling], str, bool]]:
    """The ways to read the bands, the best founded first: their scalings, why, and whether the offset is settled."""
    declared = [band.scaling if np.isfinite(band.scaling).all() and band.scaling[0] > 0 else (1, 0) for band in bands]
    # 1 and 0 together are how GDAL says nothing.
    has_offset = any(band.offset is not None and (band.scale, band.offset) != (1, 0) for band in bands)
    product, count = PRODUCTS.get(scene.product or ""), len(bands)
    usual = product.scaling if product else None
    is_settled, aside = has_offset or bool(usual), ""
    if scale:
        landsat = (LANDSAT_2,) if scene.sensor == "msi" else (LANDSAT_1, LANDSAT_2)
        implied = next((shift for gain, shift in landsat if math.isclose(gain, scale, rel_tol=1e-3)), 0)
        scalings = [(scale, shift * scale / gain if has_offset else implied) for gain, shift in declared]
        note = f"scale {scale:g} as given" + f" and offset {scalings[0][1]:g}" * bool(scalings[0][1])
        yield scalings, note, is_settled or bool(implied) or scale not in (1, DN)
    if any(scaling != (1, 0) for scaling in declared):
        note = f"scale {declared[0][0]:g}" + f" and offset {declared[0][1]:g}" * has_offset + ", as declared"
        yield declared, note, is_settled
        yield [(gain * DN, shift * DN) for gain, shift in declared], note, is_settled
        aside = " (its declared scale gives no reflectance)"
    if product and not product.is_reflectance:
        return
    if scene.dtype.itemsize == 1:
        yield from _eight_bit_readings(scene, bands, usual)
        return
    lows = [float(sample[sample.size // 50]) for sample in samples if sample.size] or [0]
    # A file that was rescaled often keeps its name.
    if usual and (
        scene.dtype == np.uint16 if usual == BROWSER else not usual[1] or min(lows) > -usual[1] / usual[0] / 2
    ):
        yield [usual] * count, f"scale {usual[0]:.3g} and offset {usual[1]:g}, as in {scene.product} files{aside}", True
    if scene.dtype.kind == "f":
        yield [(1, 0)] * count, f"reflectance{aside}", is_settled
    if counts := _landsat_counts(scene, bands, lows):
        yield (
            [counts] * count,
            f"taken as Landsat {'Collection 2' if counts == LANDSAT_2 else 'Level 1'} DN{aside}",
            True,
        )
    yield [TEN_THOUSAND] * count, f"DN / 10000{aside}", is_settled


def _eight_bit_readings(
    scene: Scene, bands: Sequence[Band], usual: Scaling | None
) -> Iterator[tuple[list[Scaling], str, bool]]:
    sun = sensors.morning_sun(scene.grid, scene.date)
    by_number = sensors.thematic_mapper_scalings(scene.product, scene.date, sun, {})
    by_role = {NUMBERING["tm"][str(number)]: scaling for number, scaling in by_number.items()}
    if all(band.role in by_role for band in bands):
        note = f"{scene.product} with no MTL: its usual gains are assumed, and the sun at ten o'clock"
        yield [by_role[band.role or ""] for band in bands], note, True
    if usual == BROWSER:
        yield [(1 / 255, 0)] * len(bands), f"DN / 255, as in {scene.product} files", True


def _landsat_counts(scene: Scene, bands: Sequence[Band], lows: Sequence[float]) -> Scaling | None:
    """Level 2 puts zero reflectance at 7273 and Level 1 at 5000, above nearly all of Sentinel-2's dark values."""
    roles = [band.role for band in bands]
    is_coarse = max(scene.grid.pixel_size, scene.grid.nominal_size) > 25 and not {"rededge1", "nir09"} & set(roles)
    if not any(roles) or not (scene.sensor in ("oli", "tm") or (scene.sensor == "msi" and is_coarse)):
        return None
    # The air lifts the blue of Level 1 far above its other dark values.
    is_lifted = len(lows) == len(roles) and "blue" in roles and min(lows) < 6800 < lows[roles.index("blue")] - 700
    if min(lows) > 4800 and scene.sensor != "tm" and (scene.level == "l1c" or (is_lifted and not scene.level)):
        return LANDSAT_1
    return LANDSAT_2 if np.median(lows) > 6000 and min(lows) > 4000 else None


def _could_be(scalings: Sequence[Scaling], bands: Sequence[Band], samples: Sequence[np.ndarray]) -> bool:
    """Whether this reading puts the values in the range of reflectance at all."""
    pooled = np.concatenate([s[::4] * gain + shift for (gain, shift), s in zip(scalings, samples, strict=True)])
    if not pooled.size:
        return True
    # Upper limits apply to the lower quartile, as anything may lie under the mask.
    low, quartile, high = np.percentile(pooled, [2, 25, 90])
    if any(band.role for band in bands):
        return bool(low > -0.25 and quartile <= 1.5 and high > 0.003)
    if scalings[0][0] == 1 or any(band.scaling != (1, 0) for band in bands):
        return bool(low > -0.25 and 0.003 < high <= 2)
    return bool(low > -0.25 and quartile <= 1.5 and high - low > 0.03)


def _doubt(bands: Sequence[Band], units: Sequence[Unit], samples: Sequence[np.ndarray]) -> str:
    """Whether no ground or cloud is as "bright" or as "dark" as this, so that the scale must be another."""
    levels = {
        band.role: (sample[(np.array([0.5, 0.75, 0.98]) * sample.size).astype(int)] - unit.zero) * unit.gain
        for band, unit, sample in zip(bands, units, samples, strict=True)
        if sample.size
    }
    infrared = [levels[role] for role in ("nir", "nir08", "swir16") if role in levels]
    if not (infrared and {"blue", "red"} <= set(levels)):
        return ""
    brightest, blue, red = np.max(infrared, axis=0), levels["blue"], levels["red"]
    # What is that bright is cloud or snow, and so white. Land is never black in the infrared.
    swir = levels.get("swir16", 0 * blue)
    if (
        ((brightest > 0.9) & (blue < 0.6 * brightest))[:2].any()
        or brightest[1] > 2
        or brightest[2] > 2.5
        or swir[1] > 1.2
    ):
        return "bright"
    is_land = brightest[0] > 1.5 * max(red[0], blue[0]) > 0
    return "dark" if max(brightest[2], blue[2]) < (0.06 if is_land else 0.01) else ""


def _marks(scene: Scene, unit: Unit) -> tuple[float, ...]:
    marks = [float(fill) for fill in FILLS if fill < 0 or fill * unit.gain > 1.01]  # a Browser's 65535 is only white
    marks += [32767] * (scene.dtype == np.int16)
    product = PRODUCTS.get(scene.product or "")
    if unit.zero * unit.gain >= 0.01 or (product and product.nodata == 0 and scene.dtype == np.uint8):
        marks.append(0)  # counts are offset so that 0 is free to mean nodata
    elif not unit.zero and not (product and product.scaling and not product.scaling[1]):
        shifts = {"msi": [-0.1], "oli": [-0.1, -0.2], "tm": [-0.2]}.get(scene.sensor or "", [])
        marks += [round(shift / unit.gain, 6) for shift in shifts]  # and this is that 0, with the offset removed
    return (*marks, *[_LANDSAT_SATURATED] * (scene.sensor in ("oli", "tm") and (unit.gain, unit.zero) == TEN_THOUSAND))


def _darkest(units: Sequence[Unit], samples: Sequence[np.ndarray], share: float) -> list[float]:
    """Each band's dark level, in reflectance; infinite for a band with no data."""
    return [
        float(sample[int(share * sample.size)] - unit.zero) * unit.gain if sample.size else np.inf
        for unit, sample in zip(units, samples, strict=True)
    ]


def _hidden_offset(scene: Scene, darkest: Mapping[str, float], is_settled: bool) -> tuple[int, str]:
    """The counts that the values are still too high by, and why we think so.

    Some band of nearly every scene comes close to zero: cirrus always, else water or shade. The date says nothing,
    since old scenes have been reprocessed, and catalogues' tags are sometimes wrong.
    """
    dark, roles = min(darkest.values()), set(darkest)
    product = PRODUCTS.get(scene.product or "")
    if -1000.01 <= dark < -500 and not (product and product.scaling):
        return -BASELINE_OFFSET, f", but 0.1 too low (darkest {dark * DN:.2f}): an offset was removed twice"
    if is_settled:
        looks_offset = "cirrus" in roles and dark >= 990
        return 0, f", though nothing is darker than {dark:.0f} (if it has an offset: --offset 1000)" * looks_offset
    # Atmospheric correction can push some bands of water and shade well below zero, but hardly ever green.
    if dark < (500 if scene.level == "l2a" and darkest.get("green", 0) >= BASELINE_OFFSET else 850):
        return 0, ", no offset"
    if "cirrus" in roles and dark >= 990:
        return BASELINE_OFFSET, f", less the +1000 offset (darkest {dark:.0f})"
    if "cirrus" not in roles and dark < 2000:
        return BASELINE_OFFSET, f", less a +1000 offset, as nothing is darker than {dark:.0f} (if not so: --offset 0)"
    return 0, f", no offset assumed, though nothing is darker than {dark:.0f} (if it has one: --offset 1000)"


def _by_range(band: Band, sample: np.ndarray, marks: Sequence[float]) -> Unit:
    """Radar, temperature, an index or unknown units."""
    if not sample.size:
        return Unit(1.0, marks=tuple(marks))
    power = float(np.median(sample)) if band.is_radar and sample.min() > 0 and not band.offset else None
    low, high = np.percentile(np.log(sample) if power else sample, [1, 99])
    gain = (_STRETCH[1] - _STRETCH[0]) / float(high - low or abs(high) or 1)
    return Unit(gain, float(low - _STRETCH[0] / gain), typical_power=power, marks=tuple(marks))


_LARGEST = 100  # reflectance; beyond it a float's square could overflow
_SAMPLES_A_PROBE = 4096


@dataclass(frozen=True)
class Radiometry:
    """How one date's spectral bands are encoded."""

    units: tuple[Unit, ...]
    roles: tuple[str | None, ...]
    dtype: np.dtype
    nodata: float | None
    optical: tuple[bool, ...]  # the bands that tell padding; none where there can be none
    note: str
    darkest: Mapping[str, float] = field(default_factory=dict)  # counts by role, where they decided the offset
    contrast: float = 0  # with them, the counts from dark to bright ground in the band that has the most
    otherwise: "Radiometry | None" = None  # with the other offset, where nothing is dark enough to be sure

    @property
    def scale(self) -> np.ndarray:
        """Reflectance per stored unit, for each band."""
        return np.array([unit.slope for unit in self.units])

    @property
    def calibrated(self) -> bool:
        """Whether the bands with a role are true reflectance, and not just scaled to look like it."""
        return all(unit.calibrated for unit, role in zip(self.units, self.roles, strict=True) if role)

    @property
    def has_offset(self) -> bool:
        return any(unit.zero for unit, role in zip(self.units, self.roles, strict=True) if role)

    def select(self, positions: Sequence[int]) -> "Radiometry":
        """The same for only these of the spectral bands."""
        units, roles, optical = (tuple(each[p] for p in positions) for each in (self.units, self.roles, self.optical))
        return replace(self, units=units, roles=roles, optical=optical)  # type: ignore[arg-type]

    def decode(self, block: Block) -> Image:
        """The block's bands are the scene's spectral ones."""
        known = block.valid.copy()
        if any(self.optical) and (padded := padding(block.values, np.flatnonzero(self.optical).tolist())) is not None:
            known &= ~padded
        values = np.empty(block.values.shape, np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            for stored, band, seen, unit in zip(block.values, values, known, self.units, strict=True):
                unit.decode(stored, out=band)
                if (marked := holds(stored, unit.marks)).any():
                    seen &= ~marked
                    band[marked] = 0
                if stored.dtype.kind == "f" or stored.dtype.itemsize > 2:
                    if unit.calibrated:
                        seen &= (band > _POSSIBLE[0]) & (band < _POSSIBLE[1])
                    np.copyto(band, 0, where=~seen)
                    np.clip(band, -_LARGEST, _LARGEST, out=band)
        return Image(values, known, self.roles)

    def encode(self, reflectance: np.ndarray) -> np.ndarray:
        """(band, ...) as stored numbers: rounded, in range, and never nodata, padding or the mark of saturation."""
        avoid = [self.nodata, 0, 65535] if any(self.optical) else [self.nodata]
        return np.stack(
            [
                to_stored(np.atleast_1d(unit.encode(band)), self.dtype, [*avoid, *unit.marks]).reshape(band.shape)
                for band, unit in zip(reflectance, self.units, strict=True)
            ]
        )


def decide(scene: Scene, probes: Sequence[Block], offset: Any = None, scale: Any = None) -> Radiometry:
    """Work out a date's encoding from what it declares and from `probes`, which hold all of its bands."""
    samples = _samples(scene, probes, scene.optical if can_be_padded(scene) else [])
    scale = for_scene(scene, scale, parse_scale)
    found = choose(scene, samples, for_scene(scene, offset, parse_offset), scale)
    if not found.darkest:
        return found
    bright, dark = (np.array(_darkest(found.units, samples, share)) for share in (0.9, 0.01))
    shown = [role in found.darkest for role in found.roles]
    found = replace(found, contrast=float(np.max(bright[shown] - dark[shown])) / DN)
    if not found.has_offset and min(found.darkest.values()) < 2000:
        return found
    otherwise = choose(scene, samples, 0 if found.has_offset else BASELINE_OFFSET * DN, scale)
    return replace(found, otherwise=otherwise)


def _samples(scene: Scene, probes: Sequence[Block], optical: Sequence[int]) -> list[np.ndarray]:
    """Some of each spectral band's stored numbers that are data, in rising order."""
    spectral = np.array(scene.spectral)[:, None]
    parts: list[list[np.ndarray]] = [[np.empty(0)] for _ in spectral]
    for probe in probes:
        values, valid = (array.reshape(len(array), -1) for array in (probe.values, probe.valid))
        pixels = np.arange(0, values.shape[1], values.shape[1] // _SAMPLES_A_PROBE | 1)  # odd, to move across rows
        values, valid = values[spectral, pixels], valid[spectral, pixels]
        valid &= ~holds(values, (*FILLS, *SHIFTED_ZEROS[:4], *[0] * bool(optical)))
        if optical and (padded := padding(values[:, None], optical)) is not None:
            valid &= ~padded[:, 0]
        for part, band, seen in zip(parts, values, valid, strict=True):
            part.append(band[seen])
    return [np.sort(np.concatenate(part)) for part in parts]


def follow_neighbours(dates: Sequence[Radiometry], times: Sequence[np.datetime64 | None]) -> list[Radiometry]:
    """Among dates that are stored alike, one whose dark ground is hidden takes the offset of the nearest others.

    Haze lifts the darkest values as the offset does, but never by 1000 in every band, nor twice by the same amounts.
    """
    guessed = [index for index, date in enumerate(dates) if date.darkest]
    plain = [index for index in guessed if not dates[index].otherwise and dates[index].darkest.get("green", 0) < 1000]
    if len(guessed) < 3 or any(times[index] is None for index in guessed):
        return [_unless_hazy(date, [dates[index] for index in plain]) for date in dates]
    days = {index: float(times[index].astype("M8[D]").astype(int)) for index in guessed}  # type: ignore[union-attr]

    def nearest(index: int, among: Sequence[int], count: int) -> list[int]:
        return sorted((other for other in among if other != index), key=lambda o: abs(days[o] - days[index]))[:count]

    def is_alike(index: int, other: int, lift: float) -> bool:
        own, theirs = dates[index].darkest, dates[other].darkest
        slack = {role: 110 + (role not in RGB) * 0.25 * max(theirs[role] + lift - 1000, 0) for role in theirs}
        return all(abs(own[role] - lift - theirs[role]) <= slack[role] for role in own.keys() & theirs.keys())

    def is_surely_offset(index: int) -> bool:
        if "cirrus" in dates[index].darkest:
            return dates[index].darkest["cirrus"] < 1100
        twins = sum(is_alike(index, other, 0) for other in nearest(index, guessed, 6) if dates[other].has_offset)
        return not plain or twins > 1 or any(is_alike(index, other, 1000) for other in nearest(index, plain, 4))

    sure = plain + [index for index in guessed if dates[index].has_offset and is_surely_offset(index)]
    settled = list(dates)
    for index in set(guessed) - set(sure):
        votes = [dates[other].has_offset for other in nearest(index, sure, 3)]
        if dates[index].otherwise and 2 * sum(votes) != len(votes):
            settled[index] = _following(dates[index], 2 * sum(votes) > len(votes))
    return settled


def _following(date: Radiometry, has_offset: bool) -> Radiometry:
    chosen = date.otherwise if date.otherwise and date.has_offset != has_offset else date
    how = "less a +1000 offset" if has_offset else "no offset"
    note = re.sub(
        r", (no offset|less|offset)[^;]*", f", {how}, as on the other dates (if not so: --offset)", chosen.note
    )
    return replace(chosen, note=note, otherwise=None)


def _unless_hazy(date: Radiometry, plain: Sequence[Radiometry]) -> Radiometry:
    """With few dates, a guessed offset stands unless, without it, the date looks like none of those that have none."""
    if (
        not (plain and date.otherwise and date.has_offset and "blue" in date.darkest)
        or date.darkest.get("cirrus", 1100) < 1100
    ):
        return date
    blue = date.darkest["blue"] - BASELINE_OFFSET
    is_like = (
        abs(blue - each.darkest.get("blue", blue)) < 400 and date.contrast > 0.4 * min(each.contrast, 3000)
        for each in plain
    )
    return date if any(is_like) else _following(date, False)
