"""From a source's stored numbers to reflectance, and back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from msi_fill.io import units
from msi_fill.io.offsets import offset_for
from msi_fill.io.validity import can_be_padded, padding, to_stored
from msi_fill.patch import Image
from msi_fill.scene import Block, Scene

_LARGEST = 100  # reflectance; beyond it a float's square could overflow
_SAMPLES_A_PROBE = 4096


@dataclass(frozen=True)
class Radiometry:
    """How one date's spectral bands are encoded."""

    units: tuple[units.Unit, ...]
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


def decide(scene: Scene, probes: Sequence[Block], offset: Any = None) -> Radiometry:
    """Work out a date's encoding from what it declares and from `probes`, which hold all of its bands."""
    padded = can_be_padded(scene)
    chosen, note = units.choose(scene, _samples(scene, probes, padded), offset_for(scene, offset))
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
