"""Farmland with woods, a river and a town, as Sentinel-2 would see it on any day of the year."""

import cv2
import numpy as np
from scipy.spatial import KDTree


def smooth(rng: np.random.Generator, shape: tuple[int, int], scale: float) -> np.ndarray:
    """Noise of about unit variance whose features are `scale` pixels wide."""
    knots = rng.standard_normal((int(shape[0] / scale) + 3, int(shape[1] / scale) + 3), np.float32)
    return cv2.resize(knots, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)[: shape[0], : shape[1]]


def fractal(rng: np.random.Generator, shape: tuple[int, int], scale: float, roughness: float = 0.55) -> np.ndarray:
    """Noise with detail at every size from `scale` down to two pixels."""
    weights = [roughness**octave for octave in range(int(np.log2(scale)))]
    total = np.sum([weight * smooth(rng, shape, scale / 2**octave) for octave, weight in enumerate(weights)], axis=0)
    return total / np.float32(np.linalg.norm(weights))


def blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image.astype(np.float32), (0, 0), sigma)


METRES = (60, 10, 10, 10, 20, 20, 20, 10, 20, 60, 60, 20, 20)

# Top-of-atmosphere reflectance x 10000, in band order.
CROP = (1150, 880, 1020, 500, 1000, 2900, 3900, 3850, 4300, 1300, 14, 1750, 720)
STRAW = (1400, 1300, 1420, 1750, 2000, 2350, 2650, 2650, 2950, 950, 16, 3300, 2050)
SOIL = (1330, 1150, 1120, 1280, 1420, 1620, 1800, 1760, 1980, 660, 14, 2750, 2250)
TREES = (1080, 780, 780, 420, 680, 1900, 2450, 2400, 2750, 820, 11, 1200, 490)
WATER = (1250, 1100, 860, 500, 420, 360, 340, 280, 250, 90, 7, 90, 50)
ROOF = (1450, 1300, 1300, 1650, 1750, 1900, 2050, 2000, 2200, 700, 15, 2650, 2350)
PAVING = (1500, 1380, 1300, 1340, 1380, 1500, 1620, 1560, 1700, 540, 13, 1900, 1680)

# For each crop: the day of its peak, the days it stays green, and its densest cover. The last is pasture.
CALENDAR = np.array([(135, 45, 0.95), (160, 40, 0.9), (205, 45, 1.0), (225, 55, 0.85), (170, 150, 0.7)], np.float32)

ESTATE = 72  # pixels between the roads
PLOTS = 16  # fields along each side of an estate, at most


class Ground:
    def __init__(self, rng: np.random.Generator, shape: tuple[int, int]) -> None:
        self.shape = shape
        rows, columns = np.indices(shape, np.float32)
        self.field, self.road, streets = _parcels(rng, rows, columns)
        fields = int(self.field.max()) + 1
        self.calendar = CALENDAR[rng.integers(len(CALENDAR), size=fields)] + rng.normal(0, (9, 4, 0.03), (fields, 3))
        self.soil = rng.uniform(0.8, 1.2, fields).astype(np.float32)[self.field] + 0.07 * fractal(rng, shape, 32)
        self.vigour = 0.92 + 0.07 * fractal(rng, shape, 16, 0.7)
        self.canopy = 1 + 0.12 * fractal(rng, shape, 8, 1.0)
        self.woods = fractal(rng, shape, 64) > 0.95
        self.hedge = (_borders(self.field) & (rng.random(fields) < 0.4)[self.field]).astype(np.float32)

        meander = 0.3 * columns + 13 * np.sin(columns / 23 + rng.uniform(0, 6)) + 9 * smooth(rng, shape, 48)
        from_river = np.abs((rows - 0.55 * min(shape[0], 400) - meander + 200) % 400 - 200)
        self.water = from_river < 3.5 + 7 * np.maximum(smooth(rng, shape, 56), 0) ** 2
        self.woods |= blur(self.water, 3) > 0.1 + 0.08 * smooth(rng, shape, 9)

        centre = rng.uniform(0.25, 0.45, 2) * np.minimum(shape, 300)
        from_town = np.hypot((rows - centre[0] + 150) % 300 - 150, (columns - centre[1] + 150) % 300 - 150)
        town = from_town + 7 * fractal(rng, shape, 16) < 0.14 * min(*shape, 256)
        self.roofs = town & ~streets & (smooth(rng, shape, 2) > -0.4)
        self.roof_tone = 1 + 0.22 * smooth(rng, shape, 2)
        self.road |= town & streets
        self.gardens = town

    def on(self, day: int, rng: np.random.Generator) -> np.ndarray:
        """Reflectance x 10000 (band, y, x) on a day of the year."""
        peak, length, densest = self.calendar.T
        since_peak = ((day - peak + 182) % 365 - 182) / length
        green = densest * np.exp(-(since_peak**2)) * rng.uniform(0.9, 1.05, len(peak))
        ripe = np.exp(-(((since_peak - 1.1) / 0.7) ** 2))
        cover = np.clip(green.astype(np.float32)[self.field] * self.vigour + 0.02 * smooth(rng, self.shape, 6), 0, 1)
        leaves = np.float32(0.9 + 0.15 * np.cos((day - 190) / 58)) * self.canopy

        image = _spectrum(SOIL) * self.soil * (1 + 0.03 * smooth(rng, self.shape, 48))
        for spectrum, tone, share in [
            (STRAW, self.vigour, ripe.astype(np.float32)[self.field]),
            (CROP, 1, cover),
            (TREES, leaves, np.maximum(0.55 * self.hedge, self.woods | self.gardens)),
            (ROOF, self.roof_tone, self.roofs),
            (PAVING, 1, np.float32(0.75) * self.road),
            (WATER, np.float32(rng.uniform(0.95, 1.1)), self.water),
        ]:
            image += share * (_spectrum(spectrum) * tone - image)
        # The air's own glow doesn't vary with the ground, so it flattens the blue bands.
        image[:2] += _spectrum((0.5, 0.25)) * (_spectrum(CROP)[:2] - image[:2])
        image *= rng.normal(1, 0.012, (len(METRES), 1, 1)).astype(np.float32)
        image *= 1 + 0.008 * rng.standard_normal(image.shape, np.float32)
        return np.stack([blur(band, metres / 20) for band, metres in zip(image, METRES, strict=True)])


def _parcels(rng: np.random.Generator, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each pixel's field number, the roads between estates, and a street grid that follows the fields."""
    cells = np.indices((rows.shape[0] // ESTATE + 2, rows.shape[1] // ESTATE + 2)).reshape(2, -1).T
    centres = ((cells + rng.uniform(-0.4, 0.4, cells.shape)) * ESTATE).astype(np.float32)
    estate = KDTree(centres).query(np.stack([rows, columns], axis=-1))[1]
    angle, width, length = rng.uniform((0, 9, 18), (np.pi, 18, 36), (len(centres), 3)).astype(np.float32).T[:, estate]
    down, right = rows - centres[estate, 0], columns - centres[estate, 1]
    along, across = down * np.cos(angle) + right * np.sin(angle), right * np.cos(angle) - down * np.sin(angle)
    strip = np.floor(across / width + 0.3 * np.sin(across / 11)).astype(int) % PLOTS
    plot = np.floor(along / length + 0.37 * (strip // 2)).astype(int) % PLOTS
    return (estate * PLOTS + strip) * PLOTS + plot, _borders(estate), (along % 9 < 1.3) | (across % 7 < 1.3)


def _borders(labels: np.ndarray) -> np.ndarray:
    return (np.diff(labels, axis=0, prepend=labels[:1]) != 0) | (np.diff(labels, axis=1, prepend=labels[:, :1]) != 0)


def _spectrum(values: tuple[float, ...]) -> np.ndarray:
    return np.array(values, np.float32)[:, None, None]
