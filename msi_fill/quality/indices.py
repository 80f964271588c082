"""Normalised differences and their means over fields, each with its own `error90`.

The errors of two bands go together, and so do those of neighbouring pixels. The self-check measures both.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from msi_fill.core.result import Summary

# (first - second) / (first + second), by role.
INDICES = {"ndvi": ("nir", "red"), "ndwi": ("green", "nir"), "ndmi": ("nir", "swir16"), "nbr": ("nir", "swir22")}
LAGS = (1, 2, 4, 8, 16, 32)  # pixels
MOST_FACTORS = 13
MOST_PIXELS = 3000
DARKEST = 1e-4  # a sum of reflectances below which a ratio means nothing


def error_correlations(parts: Sequence[tuple[np.ndarray, np.ndarray]], names: Sequence[str]) -> dict[str, Any]:
    """The fields of `SelfCheck` that say how errors go together, between bands and across the ground.

    Each part is a (y, x) mask of hidden pixels, and their (pixel, band) errors divided by their `error90`. The dot
    product of two bands' factors is the correlation of their errors. The correlogram has a value for each of `LAGS`.
    """
    step = 1 + sum(len(errors) for _, errors in parts) // MOST_PIXELS
    pooled = np.concatenate([errors[::step] for _, errors in parts])
    spread = np.quantile(np.abs(pooled[::2]), 0.9, axis=0) + 1e-12

    def limited(errors: np.ndarray) -> np.ndarray:
        """The bound is a quantile, so the few largest errors must not decide. A shared bias is kept: it is an error."""
        scaled = errors / spread
        return scaled / np.sqrt(np.maximum(np.einsum("ij,ij->i", scaled, scaled) / len(names), 1))[:, None]

    pooled = limited(pooled)
    pooled /= np.linalg.norm(pooled, axis=0) + 1e-12
    variances, vectors = np.linalg.eigh(pooled.T @ pooled)
    factors = (vectors * np.sqrt(variances.clip(0)))[:, ::-1][:, :MOST_FACTORS]

    products, squares = np.zeros((2, len(LAGS)))
    for hidden, errors in parts:
        number = np.full(np.add(hidden.shape, LAGS[-1]), -1, np.int32)
        number[: hidden.shape[0], : hidden.shape[1]][hidden] = np.arange(len(errors))
        rows, columns = np.divmod(np.flatnonzero(hidden)[:: 2 * step], hidden.shape[1])
        lags = np.array(LAGS)[:, None]
        others = np.stack([number[rows + lags, columns], number[rows, columns + lags]])
        _, lag, own = np.nonzero(others >= 0)
        first, second = limited(errors[:: 2 * step])[own], limited(errors[others[others >= 0]])
        products += np.bincount(lag, np.einsum("ij,ij->i", first, second), len(LAGS))
        squares += np.bincount(lag, sum(np.einsum("ij,ij->i", each, each) for each in (first, second)) / 2, len(LAGS))
    measured = np.where(squares > 10 * len(names), products / np.maximum(squares, 1e-12), 1)
    return {
        "band_error_factors": dict(zip(names, factors.astype(float).round(3).tolist(), strict=True)),
        "error_correlogram": np.minimum.accumulate(measured.clip(0, 1)).round(3).tolist(),
    }


def roles_of(name: str, available: Sequence[str | None]) -> list[str]:
    """A named index's two roles. Products at 20 m have only the narrow near-infrared band."""
    return [
        "nir08" if role == "nir" and role not in available and "nir08" in available else role for role in INDICES[name]
    ]


class Pair(NamedTuple):
    """Two bands of one date. Reflectance is value * scale + offset, and its bound is error90 * ratio."""

    scales: np.ndarray
    offsets: np.ndarray
    ratios: np.ndarray
    correlation: float

    @staticmethod
    def of(summary: Summary, names: Sequence[str]) -> "Pair":
        """For stored values. With no self-check, each band's bound is error90 and their errors are unrelated."""
        bands = [next(band for band in summary.bands if band.name == name) for name in names]
        scales, offsets = np.array([(band.scale, band.offset) if band.is_reflectance else (1, 0) for band in bands]).T
        check = summary.self_check
        ratios, factors = (check.band_error_ratio, check.band_error_factors) if check else ({}, {})
        correlation = np.dot(factors[names[0]], factors[names[1]]) if factors.keys() >= set(names) else 0
        return Pair(
            scales, offsets, scales * [ratios.get(name, 1) for name in names], float(np.clip(correlation, -1, 1))
        )


def normalised_difference(
    first: np.ndarray, second: np.ndarray, error90: np.ndarray, pair: Pair
) -> tuple[np.ndarray, np.ndarray]:
    """The index and its bound, as float32. Reflectance below 0, which is noise, counts as 0."""
    a, b = (
        np.maximum(values * np.float32(scale) + np.float32(offset), 0, dtype=np.float32)
        for values, scale, offset in zip((first, second), pair.scales, pair.offsets, strict=True)
    )
    total = np.where(a + b >= DARKEST, a + b, np.float32(np.nan))
    index = (a - b) / total
    from_a, from_b = b * np.float32(pair.ratios[0]), a * np.float32(pair.ratios[1])
    variance = np.maximum(from_a**2 + from_b**2 - 2 * pair.correlation * from_a * from_b, 0)
    return index, np.minimum(2 * error90 * np.sqrt(variance) / total**2, 1 + np.abs(index))


def field_statistics(
    index: np.ndarray, bound: np.ndarray, is_filled: np.ndarray, coverage: Any, summary: Summary
) -> np.ndarray:
    """(4, field): the mean, its bound, and the shares of each field that are filled and that are empty.

    `coverage` is a sparse (field, pixel) matrix of the share of each pixel that lies in each field.
    """
    correlogram = summary.self_check.error_correlogram if summary.self_check else []
    known = np.isfinite(index).ravel()
    index, bound = (np.where(known, layer.ravel(), 0) for layer in (index, bound))
    with np.errstate(invalid="ignore", divide="ignore"):
        whole, area, summed = coverage.sum(axis=1), coverage @ known, coverage @ bound
        # As many equally uncertain pixels would give the same sum, and the same sum of squares.
        pixels = summed**2 / (coverage.power(2) @ bound**2)
        error90 = summed / area * averaging_factor(np.nan_to_num(pixels, nan=1), correlogram)
        filled, empty = (coverage @ part / whole for part in (known & is_filled.ravel(), ~known))
        return np.stack([coverage @ index / area, error90, filled.clip(max=1), empty.clip(max=1)])


def averaging_factor(pixels: np.ndarray, correlogram: Sequence[float]) -> np.ndarray:
    """The error of the mean of a square of this many pixels, as a share of one pixel's."""
    if not correlogram:  # unmeasured, so nothing may be taken to cancel
        return np.ones_like(pixels)
    sides = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64])
    correlations = []
    for side in sides:
        steps = np.arange(side)
        pairs = (side - steps) * np.where(steps, 2, 1)
        by_step = np.interp(np.hypot(steps, steps[:, None]), (0, *LAGS), (1, *correlogram))
        correlations.append(pairs @ by_step @ pairs / side**4)
    return np.sqrt(np.interp(np.sqrt(pixels), sides, correlations))
