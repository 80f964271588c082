"""Training examples for the cloud network: real ground, with painted changes, under real and simulated skies.

Arrays are float32 (y, x, band) reflectance on the network's cells, in blue, green, red, NIR and the two SWIR bands.
Six more bands hold the detail: how one pixel of each cell differs from the smoothly enlarged cells.
"""

from dataclasses import dataclass

import cv2
import numpy as np

F4 = np.float32
PATH = np.array([0.065, 0.04, 0.024, 0.011, 0.002, 0.001], F4)  # the air's own light, which Level-2 lacks
WAVELENGTH = np.array([0.49, 0.56, 0.665, 0.84, 1.61, 2.19], F4)
# Surface reflectance of what may appear between two dates and be taken for a cloud or a shadow.
COVERS = np.array(
    [
        [0.04, 0.045, 0.055, 0.09, 0.16, 0.16],  # burn
        [0.025, 0.03, 0.035, 0.06, 0.09, 0.09],  # fresh burn
        [0.06, 0.07, 0.06, 0.035, 0.015, 0.01],  # flood
        [0.02, 0.03, 0.02, 0.015, 0.008, 0.005],  # deep water
        [0.04, 0.055, 0.07, 0.11, 0.15, 0.11],  # wet ploughed soil
        [0.02, 0.035, 0.02, 0.2, 0.09, 0.04],  # conifers
        [0.03, 0.07, 0.035, 0.45, 0.19, 0.09],  # green crop
        [0.11, 0.16, 0.22, 0.32, 0.42, 0.33],  # stubble
        [0.2, 0.3, 0.42, 0.5, 0.6, 0.55],  # sand
        [0.33, 0.39, 0.44, 0.48, 0.48, 0.4],  # salt and gravel
        [0.5, 0.52, 0.54, 0.55, 0.5, 0.42],  # white roofs and plastic
        [0.75, 0.76, 0.76, 0.68, 0.08, 0.07],  # snow
        [0.35, 0.36, 0.36, 0.4, 0.08, 0.06],  # thin snow
    ],
    F4,
)
SPOILT = 0.008  # the RMS change of reflectance from which a sky counts as spoiling a cell
FIELD = 384  # side of the stored noise fields


@dataclass
class Date:
    cells: np.ndarray  # (y, x, 14): six bands, their detail, and the detector's chances of cloud and shadow
    day: int | None
    clear: bool


@dataclass
class Place:
    dates: list[Date]
    bands: int  # 4, or with one or both SWIR bands

    def __post_init__(self) -> None:
        self.clear = [date for date in self.dates if date.clear]
        self.pairs = [
            (date, other)
            for date in self.dates
            for other in self.clear
            # An undated pair may lie weeks apart, and would teach the network to erase change under a haze.
            if not date.clear and None not in (date.day, other.day) and days_between(date, other) <= 10
        ]


def days_between(first: Date, second: Date) -> int:
    return 0 if first.day is None or second.day is None else abs(first.day - second.day)


def blur(values: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(values, (0, 0), sigma).reshape(values.shape) if sigma > 0.3 else values


def ramp(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return ((values - low) / (high - low)).clip(0, 1)


def lifted(cloudy: np.ndarray, clear: np.ndarray) -> np.ndarray:
    """A real sky as (y, x, 14): each band's transmission and added light, the opacity, and the shade."""
    cloudy, clear = blur(cloudy[..., :6], 0.6), blur(clear[..., :6], 0.6)
    added = blur(cloudy[..., :1] - clear[..., :1], 0.6).clip(0)
    opacity = (added / 0.5).clip(0, 1)
    through = (1 - opacity) ** 1.5
    light = (blur(cloudy[..., 3:4] - 0.9 * added, 1) + 0.02) / (blur(clear[..., 3:4] * through, 1) + 0.02)
    shade = (1 - light).clip(0, 0.85) * ramp(1 - light, 0.1, 0.25) * (1 - opacity)
    # Outside the clouds the two dates differ by the ground's own change, which is no part of the sky.
    sky = blur(np.maximum(ramp(added, 0.008, 0.02), ramp(shade, 0.05, 0.2)), 0.8)
    transmission = through * (1 - shade * np.array([0.45, 0.6, 0.75, 1, 1.05, 1.05], F4))
    light = cloudy - transmission * clear
    light = blur(light, 1.2) + ramp(opacity, 0.05, 0.3) * (light - blur(light, 1.2))
    return np.dstack([1 + sky * (transmission - 1), sky * light, opacity, shade])


class Examples:
    """An endless, seeded source of examples."""

    def __init__(self, places: list[Place], seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.places = [place for place in places if place.clear]
        self.real = [(place, *pair) for place in places for pair in place.pairs if self._shows(*pair)]
        self.lifted = [(lifted(cloudy.cells, clear.cells), place.bands) for place, cloudy, clear in self.real]
        dates = [(date.cells[..., :6], place.bands) for place in places for date in place.dates]
        self.overcast = [(cells, bands) for cells, bands in dates if np.quantile(cells[..., 0], 0.1) > 0.25]
        self.fields = {slope: [self._fractal(slope) for _ in range(10)] for slope in (1.3, 1.6, 1.9, 2.3)}
        self.white = self.rng.standard_normal((FIELD, FIELD, 6), F4)
        # Places with many dates count for more, but not in proportion.
        self.real_odds = np.cumsum([len(place.pairs) ** -0.6 for place, _, _ in self.real])
        self.place_odds = np.cumsum([min(len(place.clear) - 0.6, 8) ** 0.7 for place in self.places])

    def draw(self, side: int) -> dict[str, np.ndarray]:
        """One example. `spoilt` and `shadow` are NaN where the truth isn't known."""
        self.side, self.thin = side, False
        self.changed = np.zeros((side, side, 1), F4)
        if self.real and self.chance(0.18):
            scene, truth, reference, bands, spoilt, shadow = self._real()
            layer = spoilt
        else:
            # Change under a shadow or a haze is rare by chance, and is what a correction is for.
            self.thin = self.chance(0.17)
            truth, reference, bands = self._ground()
            scene, opacity, shade, bands = self._under_sky(truth, bands, 1 if self.thin else 0.73)
            self.changed *= opacity < 0.35
            size = np.sqrt(np.square(scene[..., :4] - truth[..., :4]).mean(-1, keepdims=True))
            layer = spoilt = ramp(
                np.maximum(size, np.maximum(0.12 * opacity, 0.05 * shade)), 0.6 * SPOILT, 1.4 * SPOILT
            )
            shadow = np.where(
                spoilt > 0.5, scene[..., 1:4].sum(-1, keepdims=True) < truth[..., 1:4].sum(-1, keepdims=True), F4("nan")
            )
        reference, bands, referenced = self._spoilt_reference(reference, bands, layer)
        known = np.ones_like(referenced)
        if self.chance(0.06):
            known = (self.noise(2.3, 1) < self.uniform(0, 1.5)).astype(F4)
        bands = 4 if self.chance(0.2) else bands
        present = (np.arange(6) < bands).astype(F4)
        for image in (scene, reference):
            image[..., 5] = image[..., 5] if bands == 6 else 0.65 * image[..., 4]
            image[..., 4:6] = image[..., 4:6] if bands > 4 else 0.15
        said = np.zeros_like(known)
        if self.chance(0.2):  # a quality layer: coarse, and wrong in its own ways
            flags = blur(np.nan_to_num(layer), 1.5) + self.uniform(0.1, 0.5) * self.noise(1.9, 1)
            said = np.where((flags > self.uniform(0.5, 1.2)) | (scene[..., :1] > self.uniform(0.2, 0.6)), F4(1), F4(-1))
        swir = np.full_like(known, bands > 4)
        doubt = reference[..., 12:] * referenced
        return {
            "scene": np.where(known > 0, scene[..., :6], reference[..., :6] * referenced + 0.1 * (1 - referenced)),
            "reference": reference[..., :6],
            "evidence": np.dstack([scene[..., 12:] * known, doubt, referenced, 1 - known, swir, said * known]),
            "scene_detail": scene[..., 6:12],
            "reference_detail": reference[..., 6:12] * referenced,
            "truth": truth[..., :6] + truth[..., 6:12],
            "cells": truth[..., :6],
            "changed": self.changed * known,
            "weight": known * present,
            "labels": np.where(known > 0, np.dstack([spoilt, shadow]), F4("nan")),
        }

    # Chance

    def chance(self, odds: float) -> bool:
        return self.rng.random() < odds

    def uniform(self, low: float, high: float) -> float:
        return low + (high - low) * self.rng.random()

    def log_uniform(self, low: float, high: float) -> float:
        return low * (high / low) ** self.rng.random()

    def normal(self, deviation: float, count: int = 1) -> np.ndarray:
        return deviation * self.rng.standard_normal(count, F4)

    def pick(self, choices: list, odds: np.ndarray | None = None):
        draw = self.rng.random()
        return choices[int(draw * len(choices)) if odds is None else np.searchsorted(odds, draw * odds[-1])]

    def crops(self, *images: np.ndarray) -> list[np.ndarray]:
        """The same square of each image, turned at random; small images are mirrored out."""
        ends = []
        for length in images[0].shape[:2]:
            steps = self.rng.integers(max(length - self.side, 0) + 1) + np.arange(self.side)
            mirrored = np.minimum(steps % (2 * length), 2 * length - 1 - steps % (2 * length))
            ends.append(mirrored[:: self.pick([1, -1])])
        flat = ends[0][:, None] * images[0].shape[1] + ends[1]
        flat = flat.T if self.chance(0.5) else flat
        return [image.reshape(-1, image.shape[2]).take(flat, axis=0) for image in images]

    def noise(self, slope: float, zoom: float, stretch: float = 1) -> np.ndarray:
        """(y, x, 1) fractal noise of about unit variance; a greater slope is smoother."""
        angle = self.uniform(0, 7)
        cos, sin = np.cos(angle) / zoom, np.sin(angle) / zoom
        matrix = np.array([[cos / stretch, sin / stretch, self.uniform(0, FIELD)], [-sin, cos, self.uniform(0, FIELD)]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        field = self.pick(self.fields[slope])
        return cv2.warpAffine(field, matrix, (self.side,) * 2, flags=flags, borderMode=cv2.BORDER_WRAP)[..., None]

    def grain(self) -> np.ndarray:
        top, left = self.rng.integers(FIELD - self.side, size=2)
        return self.white[top : top + self.side, left : left + self.side]

    def shifted(self, values: np.ndarray, by: np.ndarray) -> np.ndarray:
        matrix = np.array([[1, 0, by[0]], [0, 1, by[1]]], F4)
        return cv2.warpAffine(values, matrix, (self.side,) * 2, borderMode=cv2.BORDER_REFLECT).reshape(values.shape)

    def _fractal(self, slope: float) -> np.ndarray:
        frequency = np.hypot(np.fft.fftfreq(FIELD)[:, None], np.fft.rfftfreq(FIELD))
        spectrum = np.fft.rfft2(self.rng.standard_normal((FIELD, FIELD))) * np.hypot(frequency, 1 / 80) ** -slope
        field = np.fft.irfft2(spectrum)
        return ((field - field.mean()) / field.std()).astype(F4)

    # Ground

    @staticmethod
    def _shows(cloudy: Date, clear: Date) -> bool:
        return np.mean(cloudy.cells[..., 0] - clear.cells[..., 0] > 0.3) < 0.8

    def _other(self, place: Place, date: Date, *taken: Date) -> Date:
        """A clear date to compare with, more often a near one."""
        others = [other for other in place.clear if all(other is not one for one in (date, *taken))]
        if not others:
            return taken[0] if taken else date
        gaps = np.array([days_between(date, other) for other in others])
        return self.pick(others, np.cumsum((0.02 + np.exp(-gaps / 40)) * np.where(gaps < 15, 0.3, 1)))

    def _real(self) -> tuple:
        place, cloudy, clear = self.pick(self.real, self.real_odds)
        other = self._other(place, cloudy, clear)
        scene, truth, reference = self.crops(cloudy.cells, clear.cells, other.cells)
        if other is clear:
            self._vary(reference, 1.5)
        self._recolour([scene, truth, reference], 0.5)
        added = blur(scene[..., :1] - truth[..., :1], 1)
        light = (blur(scene[..., 3:4], 1) + 0.03) / (blur(truth[..., 3:4], 1) + 0.03)
        spoilt = np.where((added > 0.02) | (light < 0.75), F4(1), F4("nan"))
        spoilt[(abs(added) < 0.006) & (abs(light - 1) < 0.06)] = 0
        return (
            scene,
            truth,
            reference,
            place.bands,
            spoilt,
            np.where(spoilt == 1, (light < 0.9) & (added < 0.03), F4("nan")),
        )

    def _ground(self) -> tuple[np.ndarray, np.ndarray, int]:
        place = self.pick(self.places, self.place_odds)
        date = self.pick(place.clear)
        other = self._other(place, date)
        truth, reference = self.crops(date.cells, other.cells)
        if date.day is None and self.chance(0.65):  # such dates may be years apart
            reference[..., :12] += self.uniform(0, 0.8) * (truth - reference)[..., :12]
        corrected = truth[..., 0].min() < 0.055
        path = PATH * (not corrected)
        for image in (truth, reference):
            image[..., :6] -= path
        self._recolour([truth, reference], 1)
        for _ in range(self.pick([0, 0, 0, 0, 0, 1, 1, 1, 2]) + (other is date)):
            self._paint(*self.pick([[truth], [truth], [truth], [reference], [reference], [truth, reference]]))
        for _ in range(self.thin * self.pick([1, 2, 3])):
            self.changed = np.maximum(self.changed, self._paint(truth))
        self._vary(reference, 1 + (other is date))
        if self.chance(0.03):  # badly registered
            reference = self.shifted(reference, self.normal(1.5, 2))
        path = PATH * self.uniform(0.8, 1.35) * (corrected == self.chance(0.3))
        truth[..., :6] += path
        reference[..., :6] += PATH - path if self.chance(0.02) else path * self.uniform(0.85, 1.15)
        for image in (truth, reference):
            np.maximum(image[..., :6], 0.001, out=image[..., :6])
        return truth, reference, place.bands

    def _recolour(self, images: list[np.ndarray], strength: float) -> None:
        """Make it another place: all dates change alike."""
        gain = np.exp(self.normal(0.17 * strength) + np.cumsum(self.normal(0.08 * strength, 6)))
        soil = None
        if strength == 1 and self.chance(0.25):  # dry land
            soil, share = COVERS[self.pick([7, 7, 8, 8, 9])] * self.uniform(0.6, 1.1), self.uniform(0.2, 0.8)
            gain *= 1 - 0.7 * share
        for image in images:
            image *= np.concatenate([gain, gain, np.ones(2, F4)])
            if soil is not None:
                image[..., :6] += share * soil

    def _vary(self, image: np.ndarray, strength: float) -> None:
        """Another day's light, air and growth."""
        gain = np.exp(self.normal(0.055 * strength) + self.normal(0.02 * strength, 6))
        image *= np.concatenate([gain, gain, np.ones(2, F4)])
        image[..., :6] += self.normal(0.0045 * strength) * (0.49 / WAVELENGTH) ** self.uniform(0, 1.5)
        if self.chance(0.3 * strength):
            green = (image[..., 3:4] - 1.5 * image[..., 2:3]).clip(0)
            image[..., :6] += green * (self.normal(0.2) * np.array([-0.1, -0.05, -0.25, 1, -0.3, -0.35], F4))
        if self.chance(0.3):
            image[..., :12] = self.shifted(np.ascontiguousarray(image[..., :12]), self.normal(0.25, 2))
            image[..., 6:12] *= 1.2

    def _outline(self, image: np.ndarray, least: float = 0) -> np.ndarray:
        """(y, x, 1): the share of each cell that a change covers. Unlike a cloud's, its edge is sharp."""
        if least or self.chance(0.5):  # parcels, of at least this share of the side
            canvas, angle = (
                np.zeros((3 * self.side,) * 2, np.uint8),
                self.pick([0, self.uniform(0, 90), self.uniform(0, 90)]),
            )
            size = max(self.log_uniform(6, 80), 3 * least * self.side)
            for _ in range(self.pick([1, 1, 1, 2, 4, 8]) if size < 40 else 1):
                sides = size * self.uniform(0.6, 1.4), size * self.uniform(0.6, 1.4)
                corners = cv2.boxPoints((tuple(self.rng.uniform(0, 3 * self.side, 2)), sides, angle))
                cv2.fillConvexPoly(canvas, corners.astype(np.int32), 255)
            return cv2.resize(canvas, (self.side,) * 2, interpolation=cv2.INTER_AREA)[..., None] / F4(255)
        ground = blur(image[..., :4] @ self.normal(1, 4), 0.6)[..., None]
        ground = (ground - ground.mean()) / (ground.std() + 1e-4)
        field = ground * self.uniform(0.5, 1.5) + self.noise(1.9, self.log_uniform(0.5, 2)) * self.uniform(0.1, 0.8)
        return ramp(field, edge := self.uniform(-1, 2), edge + 0.15)

    def _paint(self, *images: np.ndarray) -> np.ndarray:
        """Lay another cover on some of the ground. Gives its share of each cell."""
        cover = self.pick(COVERS[:8] if self.thin or self.chance(0.25) else COVERS) * np.exp(
            self.normal(0.18) + self.normal(0.07, 6)
        )
        if self.chance(0.1):  # the same ground, wet, ploughed or on a slope that the sun has left
            cover = images[0][..., :6].mean((0, 1)).clip(0.01) * self.uniform(0.25, 0.7) * np.exp(self.normal(0.15, 6))
            cover[:3] += self.uniform(0, 0.03)
        share = self._outline(images[0]) * self.pick([1, 1, 1, self.uniform(0.4, 1)])
        if cover[0] > 3 * cover[4] and cover[0] > 0.2 and self.chance(0.5):  # snow lies on all open ground
            low, high = np.quantile(images[0][..., 2], [0.05, self.uniform(0.2, 0.8)]).tolist()
            share = ramp(images[0][..., 2:3], low, high + 1e-3)
        power = self.uniform(0.18, 0.7)
        for image in images:
            base = image[..., :6].clip(0) + 0.04
            painted = cover * (base / base.mean((0, 1))) ** power * (1 + self.uniform(0, 0.04) * self.grain()[..., :1])
            image[..., 6:12] *= 1 + share * (power * painted / base - 1)
            image[..., :6] += share * (painted - image[..., :6])
            if self.chance(0.35):  # the detector falls for it
                flag = 12 if cover[0] > 0.1 else 13
                image[..., flag : flag + 1] = np.maximum(
                    image[..., flag : flag + 1], ramp(blur(share, 1), 0.1, 0.6) * self.uniform(0.5, 1)
                )
        return share

    # Sky

    def _depth(self) -> tuple[np.ndarray, np.ndarray]:
        """The optical depth of some cumulus, and of that which shades this ground."""
        slope, zoom, edge = self.pick([1.6, 1.6, 1.9, 1.9, 1.3]), self.log_uniform(0.35, 2.5), self.uniform(-0.3, 2)
        steep, power = self.log_uniform(0.2, 4), self.uniform(1, 1.8)

        def cumulus() -> np.ndarray:
            if self.chance(0.4):  # a single cloud
                rows, columns = np.ogrid[: self.side, : self.side]
                away = np.hypot(rows - self.uniform(0, self.side), columns - self.uniform(0, self.side))
                field = 1.5 - 1.5 * (away[..., None] / self.log_uniform(2.5, 20)).astype(F4)
                return steep * (field + 0.5 * self.noise(slope, 0.4)).clip(0) ** power
            return steep * (self.noise(slope, zoom) - edge).clip(0) ** power

        depth = cumulus()
        casting = self.shifted(depth, self.normal(self.side / 6, 2)) if self.chance(0.5) else cumulus()
        return depth * (not self.chance(0.12)), casting * (not self.chance(0.15))

    def _simulated(self) -> tuple[np.ndarray, ...]:
        depth = casting = np.zeros((self.side, self.side, 1), F4)
        kind = self.rng.random() * self.pick([1, 1, 1, 0.48])
        if self.thin and self.chance(0.35):
            kind = 0
            depth = self.uniform(0.05, 0.4) * ramp(self.noise(2.3, self.log_uniform(1, 3)), -1, self.uniform(-0.6, 1.5))
        elif self.thin and self.chance(0.8):
            kind = 0
            casting = self.log_uniform(0.1, 1.5) * (
                self.noise(2.3, self.log_uniform(0.7, 2.5)) + self.uniform(-0.3, 1)
            ).clip(0)
        elif kind < 0.7:
            depth, casting = self._depth()
            depth = depth + blur(depth.clip(0, 1), self.uniform(2, 6)) * self.uniform(0, 0.1)  # light scattered around
        if kind > 0.48:  # haze, cirrus and stratus
            mean, spread = self.log_uniform(0.02, 0.7) * self.pick([1] * 9 + [8]), self.log_uniform(0.08, 1.2)

            def sheet() -> np.ndarray:
                field = self.noise(self.pick([1.6, 1.9, 2.3, 2.3]), self.log_uniform(0.7, 4), self.pick([1, 1, 2, 5]))
                return mean * (np.exp(0.6 * spread * field) if self.chance(0.5) else (1 + spread * field).clip(0))

            depth, casting = depth + sheet(), casting + sheet() * self.pick([0.2, 0.5, 0.5, 1, 1, 3])
        elif self.chance(0.1):  # the wide, soft shadow of a cloud that is out of sight
            casting = casting + self.log_uniform(0.2, 2) * (
                self.noise(2.3, self.log_uniform(1, 4)) + self.uniform(0, 2)
            ).clip(0)
        # The bands see a high cloud from slightly different angles.
        parallax = self.normal(self.pick([0.15, 0.4, 1]), 2)
        depths = np.dstack([self.shifted(depth, parallax * lag) for lag in (-0.5, 0, 0.5, -0.25, 0.9, 1.5)])
        blueness = (0.55 / WAVELENGTH) ** (self.uniform(-0.1, 0.5) if self.chance(0.7) else self.uniform(0.5, 1.3))
        depths *= 1 + (blueness - 1) / (1 + 2 * depth)
        opacity = depths / (1 + depths)
        if not self.thin and self.chance(0.25):  # a dense cloud with a flat top
            opacity = 1 - np.exp(-self.log_uniform(1, 8) * depths)
        swir = self.uniform(0.35, 1)
        colour = np.array([1, 0.98, 1, self.uniform(1, 1.1), swir, swir * self.uniform(0.65, 0.95)], F4)
        relief = 1 + self.uniform(0, 0.2) * self.noise(1.3, 1) * opacity[..., :1]
        light = opacity * colour * (self.uniform(0.45, 1) * relief)
        shade = blur(1 - np.exp(-self.log_uniform(1, 3 if kind > 0.48 else 12) * casting), self.log_uniform(0.4, 2.5))
        direct = np.array([0.7, 0.76, 0.82, 0.86, 0.93, 0.94], F4) ** self.log_uniform(0.7, 2)
        shade *= self.pick([1, 1, self.uniform(0.3, 1)])
        direct += self.uniform(0, 1) * (direct[3] - direct)
        through = (1 - opacity) ** self.uniform(1, 1.8)
        if self.overcast and not self.thin and kind < 0.48 and self.chance(0.35):  # the light of a real cloud
            cells, bands = self.pick(self.overcast)
            cloud = self.crops(cells)[0]
            cloud[..., bands:] = cloud[..., 3:4] * colour[bands:]
            opacity = (opacity * self.uniform(1, 2.5)).clip(0, 1)
            through, light = 1 - opacity, opacity * cloud * (self.uniform(0.2, 0.65) / cloud[..., 0].mean())
        # Clouds also light the ground beside them.
        glow = 1 + self.pick([0, self.uniform(0, 0.4)]) * blur(opacity[..., 0].copy(), self.uniform(3, 8))[..., None]
        if kind < 0.7 and not self.thin:  # and a field of clouds lights all the ground between them
            cover = ramp(np.mean((opacity[..., :1] > 0.15) | (shade > 0.4), dtype=F4), 0.08, 0.5)
            glow = glow + self.uniform(-0.02, 0.2) * cover
            light = light + self.uniform(0, 0.015) * cover * through
        return through, (1 - shade * direct) * glow, light, opacity[..., :1], shade

    def _wall(self, clear: np.ndarray) -> tuple[np.ndarray, ...]:
        """A cloud with a sharp edge, as in a mosaic. Unlike white ground, it lacks the ground's texture."""
        opacity = ramp(
            self.noise(self.pick([1.9, 2.3]), self.log_uniform(0.6, 3)), edge := self.uniform(-0.5, 1), edge + 0.05
        )
        if self.chance(0.3):
            opacity = self._outline(clear, 0.4)
        swir = self.pick([1, self.uniform(0.6, 1)])
        cloud = self.uniform(0.35, 1) * np.array([1, 1, 1, 1, swir, swir**2], F4) - self.pick([0, 0, 0.25]) * clear
        if self.overcast and self.chance(0.4):
            cells, bands = self.pick(self.overcast)
            cloud[..., :bands] = self.crops(cells)[0][..., :bands] * (self.uniform(0.28, 0.7) / cells[..., 0].mean())
        return (1 - opacity).repeat(6, axis=2), np.ones_like(clear), opacity * cloud, opacity, 0 * opacity

    def _under_sky(self, ground: np.ndarray, bands: int, odds: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """The ground as it is seen, with the sky's opacity and shade, and the bands that are still of use."""
        scene, clear = ground.copy(), ground[..., :6]
        opacity = shade = np.zeros_like(ground[..., :1])
        wall = not self.thin and self.chance(0.11)
        if self.chance(odds):
            if self.lifted and not (self.thin or wall) and self.chance(0.3):
                sky, sky_bands = self.pick(self.lifted, self.real_odds)
                if (zoom := min(self.side / min(sky.shape[:2]), 2)) > 1:
                    sky = cv2.resize(sky, None, fx=zoom, fy=zoom)
                sky, bands = self.crops(sky)[0], min(bands, sky_bands)
                transmission, light, opacity, shade = np.split(sky, [6, 12, 13], axis=2)
                seen = transmission * clear + light
            else:
                through, sun, light, opacity, shade = self._wall(clear) if wall else self._simulated()
                path = np.minimum(PATH * (clear[..., 0].min() > 0.05), clear.min((0, 1)))
                transmission = through * sun
                scattered = clear + opacity * self.uniform(0, 1) * (blur(clear, 1.5) - clear)
                seen = (scattered - path) * transmission + path * through * (1 - self.uniform(0, 0.25) * shade) + light
                if not path[0] > 0.05 and self.chance(0.4):  # Level-2 processing takes some of the haze for air
                    seen -= self.uniform(0, 0.25) * min(np.quantile(light[..., 0], 0.2), 0.08) * (0.49 / WAVELENGTH)
                    seen -= self.uniform(0, 0.25) * shade * PATH
            sky = np.ascontiguousarray((seen - clear * transmission)[..., 1:2] + 0.1 * transmission[..., 1:2])
            rough, grain = blur(abs(sky - blur(sky, 0.8)), 0.8), self.grain()
            scene[..., :6] = seen.clip(1e-4)
            scene[..., 6:12] = ground[..., 6:12] * transmission + (0.6 * rough + 0.004 * opacity + 0.001 * shade) * (
                grain[..., :1] + 0.5 * grain
            )
        self._detect(scene, opacity * (not wall or self.chance(0.5)), shade)
        return scene, opacity, shade, bands

    def _detect(self, scene: np.ndarray, opacity: np.ndarray, shade: np.ndarray) -> None:
        """Imitate the single-date detector, with more faults than it has, since it is too slow to run here."""

        def found(amount: np.ndarray, least: float, missed: float) -> np.ndarray:
            if not amount.any() or self.chance(missed):
                return np.zeros_like(amount)
            level = np.log(blur(amount, self.uniform(0.8, 2.2)) / least + 1e-3) + self.uniform(0.1, 0.7) * self.noise(
                1.9, 1
            )
            return self.pick([1, 1, self.uniform(0.6, 1)]) / (1 + np.exp(-self.uniform(2, 6) * level))

        cloud, shadow = found(opacity, self.log_uniform(0.03, 0.3), 0.1), found(shade, self.uniform(0.25, 0.7), 0.25)
        if self.chance(0.05):
            bright = blur(scene[..., :1].copy(), 1.5)
            cloud = np.maximum(cloud, found((bright / bright.mean()) ** 2, self.log_uniform(0.6, 3), 0))
        if self.chance(0.05):
            dark = blur(scene[..., 3:4].copy(), 1) + 0.02
            shadow = np.maximum(shadow, found((dark.mean() / dark) ** 2, self.log_uniform(1, 4), 0))
        scene[..., 12:13] = np.maximum(scene[..., 12:13], cloud)
        scene[..., 13:] = np.maximum(scene[..., 13:], shadow) * (1 - scene[..., 12:13])

    def _spoilt_reference(
        self, reference: np.ndarray, bands: int, spoilt: np.ndarray
    ) -> tuple[np.ndarray, int, np.ndarray]:
        """The reference may have clouds of its own, be put together from two dates, have holes, or be missing."""
        if self.chance(0.08):
            other = reference.copy()
            self._vary(other, 2)
            reference = np.where(self.noise(1.9, 1) > 0.3, other, reference)
        self.thin = False
        reference, _, _, bands = self._under_sky(reference, bands, 0.14)
        kind, known = self.rng.random(), np.ones_like(spoilt)
        if kind < 0.07:
            known *= 0
        elif kind < 0.17:
            known = (self.noise(2.3, self.log_uniform(0.5, 2)) < self.uniform(-1, 0.8)).astype(F4)
        return reference, bands, known
