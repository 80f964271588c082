"""Each pixel through time: a Gaussian process in which a view counts less the more it looks hazy or shaded.

The weights of the dates are solved on cells of a few pixels, from the ground around each, and interpolated. The
constants were fitted by leaving out clear dates of six real series, and checked on three others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import uniform_filter

from msi_fill.core.patch import Image, Patch, nearness, shrink

CELL = 8  # pixels
MOST_CELLS = 128  # from which each date is judged
ROUNDS = 2
LEAST_WEIGHT = 0.02
SAME_DAY = 1.0  # a view this near, in days, is both before and after
# A view's noise, against the kernel's variance. Haze is blue that the other dates don't predict, in units of HAZY.
LEAST_NOISE, FOR_COVER, FOR_CLOUD_NEARBY = 0.0066, 0.1, 0.63
FOR_MISFIT, FOR_SHADE, FOR_HAZE = 0.046, 0.07, 0.34
HAZY = 0.02
OTHER_YEAR, REPLACED = 270, 0.05  # days; and the difference in reflectance that makes a noise of 1
WORST, TIMES = 0.2, 10  # this share of a date's cells misfit by at most so many times the next worst
AROUND = 3  # dates on each side
DEHAZED = 0.44  # the share of a date's excess blue that is taken off all its bands
LEAST_MISFIT = 0.007  # reflectance


def kernel(lag: np.ndarray) -> np.ndarray:
    """The covariance of a pixel's values so many days apart."""
    lag = np.abs(lag)
    seasons = 2.35 * np.exp(-1.9 * np.sin(np.pi * lag / 365.25) ** 2 - lag / 4600)
    # Sentinel-2 repeats its viewing angle every five days, and each satellite its own every ten.
    orbits = 0.014 * (np.abs(lag - 5 * np.round(lag / 5)) < 0.05) + 0.007 * (
        np.abs(lag - 10 * np.round(lag / 10)) < 0.05
    )
    return np.exp(-lag / 76) + 0.1 * np.exp(-0.5 * (lag / 59) ** 2) + seasons + orbits + 6.5


class Interpolated(NamedTuple):
    values: np.ndarray  # (band, y, x)
    variance: np.ndarray  # (row, column) of the cells, in the kernel's units
    activity: np.ndarray  # likewise: how much the cell varies from date to date, against the scene's usual


@dataclass(frozen=True)
class Temporal:
    """What is known of each dated guide that has the scene's bands."""

    dates: list[int]  # their places among the guides
    days: np.ndarray
    noise: np.ndarray
    spoilt: np.ndarray  # the part of it that is due to cloud cover and haze
    haze: np.ndarray  # reflectance
    mean: np.ndarray  # of each band
    unit: float  # the usual squared misfit of a date to the others

    @staticmethod
    def fit(patches: Sequence[Patch]) -> "Temporal | None":
        """None if there is no such guide."""
        dates = [
            index
            for index, guide in enumerate(patches[0].guides)
            if np.isfinite(guide.days)
            and guide.like(patches[0].scene)
            and any(p.guides[index].seen.any() for p in patches)
        ]
        if not dates:
            return None
        days = np.array([patches[0].guides[index].days for index in dates])
        model = Temporal(dates, days, 0 * days, 0 * days, 0 * days, np.zeros(0), 1.0)
        parts = [_cells(model.views(patch), CELL, CELL) for patch in patches[:: 1 + len(patches) // 24]]
        values, shares, nearby = map(np.concatenate, zip(*parts, strict=True))
        cover = 1 - shares.sum(axis=0) / max(shares.max(axis=1).sum(), 1e-6)
        kept = np.flatnonzero(shares.any(axis=1))
        kept = kept[np.linspace(0, len(kept) - 1, min(len(kept), MOST_CELLS)).astype(int)]
        values, seen, nearby = values[kept], shares[kept] > 0, nearby[kept]
        counts = seen.sum(axis=0) + 1e-3
        base = LEAST_NOISE + FOR_COVER * cover
        model = replace(model, noise=base + 0.017, mean=values.sum(axis=(0, 1)) / np.float32(max(seen.sum(), 1)))
        noise, blue = model.noise + FOR_CLOUD_NEARBY * nearby, haze_band(patches[0].scene)
        for _ in range(ROUNDS):
            residuals, scaled = model._left_out(values, seen, noise)
            # The worst cells may have changed for good, which is no fault of the date.
            squares = np.square(scaled).mean(axis=2)
            worst = np.take_along_axis(np.sort(squares, axis=0), -1 - (WORST * counts).astype(int)[None], axis=0)
            misfit, excess = np.minimum(squares, TIMES * worst).sum(axis=0) / counts, residuals @ blue
            unit = float(np.median(misfit[counts >= 0.2 * counts.max()])) + LEAST_MISFIT**2
            spoilt = base + FOR_HAZE * _positive(excess.sum(axis=0) / counts / HAZY) ** 2
            haze = DEHAZED * _positive(excess).sum(axis=0) / counts
            model = replace(model, noise=spoilt + FOR_MISFIT * misfit / unit, spoilt=spoilt, haze=haze, unit=unit)
            noise = model._local_noise(values, seen, nearby, residuals, scaled, blue)
        return model

    def views(self, patch: Patch) -> list[Image]:
        return [patch.guides[index].like(patch.scene) or patch.guides[index] for index in self.dates]

    def relevance(self, guides: int) -> np.ndarray:
        """For each of so many guides, how much it should say of the scene."""
        found = np.full(guides, 0.3)
        found[self.dates] = nearness(self.days) / (1 + self.noise)
        return found

    def without(self, place: int, most: int) -> "Temporal":
        """The model of one of its dates, from the others that say most of it."""
        days = self.days - self.days[place]
        kept = [other for other in np.argsort(-nearness(days) / (1 + self.noise)).tolist() if other != place][:most]
        dates = [self.dates[other] for other in kept]
        return Temporal(dates, days[kept], self.noise[kept], self.spoilt[kept], self.haze[kept], self.mean, self.unit)

    def contributing(self) -> list[int]:
        """The guides that have a real share in the estimate, the largest first."""
        weights = np.linalg.solve(self._among + np.diag(self.noise), kernel(self.days))
        return [self.dates[place] for place in np.argsort(-weights) if abs(weights[place]) > 2 * LEAST_WEIGHT]

    def estimate(self, patch: Patch, cell: int = 1) -> Interpolated:
        """The scene's date from the others alone. A pixel of the patch stands for `cell` of the scene's."""
        views, side = self.views(patch), max(CELL // cell, 1)
        shape = views[0].seen.shape
        grid = tuple(-(-size // side) for size in shape)
        values, shares, nearby = _cells(views, side, side * cell)
        seen = shares > 0
        residuals, scaled = self._left_out(values, seen, self.noise + FOR_CLOUD_NEARBY * nearby)
        noise = self._local_noise(values, seen, nearby, residuals, scaled, haze_band(patch.scene))
        # Ground that changes much is followed closely, and steady ground is averaged over more dates.
        trust = seen / (noise + 0.3)
        activity = (np.square(scaled).mean(axis=2) * trust).sum(axis=1) / (trust.sum(axis=1) + 1e-9) / self.unit + 0.03
        noise = noise / activity[:, None] + self._replaced(values, trust)
        across = kernel(self.days) * seen
        weights = np.linalg.solve(self._covariance(seen, noise), across[..., None])[..., 0]
        variance = np.maximum(kernel(np.zeros(1)) - (weights * across).sum(axis=1), 0)

        # A date with next to no weight is only kept for pixels that no other sees.
        visible, weighty = np.stack([view.seen for view in views]), np.abs(weights).max(axis=0) > LEAST_WEIGHT
        used = np.flatnonzero(weighty | (visible & ~visible[weighty].any(axis=0)).any(axis=(1, 2)))
        if not len(used):
            used = np.arange(1)
        maps, visible = (
            np.stack([enlarged(weights[:, place].reshape(grid), side, shape) for place in used]),
            visible[used],
        )
        # What a cell's weights give to dates that miss the pixel goes to those that see it.
        spare = (_positive(maps) + (1e-3 * nearness(self.days[used]) ** 3).astype(np.float32)[:, None, None]) * visible
        maps *= visible
        maps += spare * ((1 - maps.sum(axis=0)) / np.maximum(spare.sum(axis=0), np.float32(1e-20)))
        found = self.mean[:, None, None] * ~visible.any(axis=0) - np.tensordot(
            self.haze[used].astype(np.float32), maps, 1
        )
        for place, weight in zip(used, maps, strict=True):
            found += views[place].values * weight
        return Interpolated(found, variance.reshape(grid), activity.reshape(grid))

    def seen(self, patch: Patch) -> np.ndarray:
        """(y, x): some date sees the pixel."""
        return np.logical_or.reduce([view.seen for view in self.views(patch)])

    @cached_property
    def _among(self) -> np.ndarray:
        return kernel(self.days[:, None] - self.days)

    def _covariance(self, seen: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """(cell, date, date), in which a date that misses the cell stands apart."""
        covariance = self._among * (seen[:, :, None] & seen[:, None])
        np.einsum("ijj->ij", covariance)[:] += noise
        return covariance

    def _left_out(self, values: np.ndarray, seen: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(cell, date, band): what the other dates fail to predict; and that over its expected size."""
        precision = np.linalg.inv(self._covariance(seen, noise))
        variance = 1 / np.einsum("ijj->ij", precision)
        compared = seen & (seen.sum(axis=1, keepdims=True) > 1)
        residuals = precision @ ((values - self.mean) * seen[..., None]) * (variance * compared)[..., None]
        return residuals, residuals / np.sqrt(_positive(variance - noise) + 0.05)[..., None]

    def _local_noise(
        self,
        values: np.ndarray,
        seen: np.ndarray,
        nearby: np.ndarray,
        residuals: np.ndarray,
        scaled: np.ndarray,
        blue: np.ndarray,
    ) -> np.ndarray:
        """Haze and shade pass, so a view that dates on one side bear out has neither."""
        haze = _positive(np.minimum(residuals @ blue, self._rise(values @ blue, seen))) / HAZY
        darker = _positive(-residuals.mean(axis=2))
        passing = _positive(np.minimum(darker, self._rise(-values.mean(axis=2), seen))) / (darker + 1e-9)
        shade = (passing * scaled.mean(axis=2)) ** 2 / self.unit
        return self.noise + FOR_CLOUD_NEARBY * nearby + FOR_HAZE * haze**2 + FOR_SHADE * shade

    def _replaced(self, values: np.ndarray, trust: np.ndarray) -> np.ndarray:
        """(cell, date): the noise of another year's view whose ground was another, as after a felling."""
        weights = trust * nearness(self.days) ** 2
        near = np.einsum("ij,ijk->ik", weights, values) / (weights.sum(axis=1, keepdims=True) + 1e-12)
        apart = np.square(values - near[:, None]).mean(axis=2) / REPLACED**2
        return np.square(apart) * (np.abs(self.days) > OTHER_YEAR) * (trust > 0)

    def _rise(self, signal: np.ndarray, seen: np.ndarray) -> np.ndarray:
        """(cell, date): how far the signal stands above the lowest of a few dates before, and of a few after."""
        turn = np.argsort(np.argsort(self.days))
        lag, known = turn - turn[:, None], np.where(seen, signal, np.inf)[:, None]
        lows = [np.where((side * lag > 0) & (side * lag <= AROUND), known, np.inf).min(axis=2) for side in (-1, 1)]
        return signal - np.nan_to_num(lows, posinf=-1.0).max(axis=0)


def enlarged(cells: np.ndarray, side: int, shape: tuple[int, ...]) -> np.ndarray:
    """A map of cells, interpolated to their pixels."""
    return cv2.resize(cells.astype(np.float32), None, fx=side, fy=side)[: shape[0], : shape[1]]


def _cells(views: Sequence[Image], side: int, pixels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(cell, date, band) means; and (cell, date) the share that is seen, and the share of cloud around."""
    shares = shrink(np.stack([view.seen for view in views]), side)
    ground = np.maximum(shares.max(axis=0), 1e-6)  # what no date sees is no cloud
    values = np.stack(
        [shrink(view.values if view.seen.all() else view.values * view.seen.astype(np.float32), side) for view in views]
    )
    values /= np.maximum(shares, 1e-6)[:, None]
    reach = (3, 3) if pixels <= 2 * CELL else (1, 1)
    nearby = uniform_filter(ground - shares, (1, *reach)) / uniform_filter(ground, reach)
    count = len(views)
    return (
        values.reshape(count, -1, ground.size).transpose(2, 0, 1),
        shares.reshape(count, -1).T,
        nearby.reshape(count, -1).T,
    )


def haze_band(image: Image) -> np.ndarray:
    """Weights that pick the band in which haze shows most; zeros if there is none."""
    role = next((role for role in ("blue", "green") if role in image.roles), "")
    return np.array([own == role for own in image.roles], float)


def _positive(values: np.ndarray) -> np.ndarray:
    return values * (values > 0)
