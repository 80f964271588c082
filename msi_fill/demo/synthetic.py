"""Dates of one made-up place, with their clouds and with events on the ground."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase

import cv2
import numpy as np
import rasterio
from affine import Affine
from rasterio.features import shapes
from rasterio.transform import array_bounds
from rasterio.warp import transform_bounds, transform_geom

from msi_fill.demo.ground import WATER, Ground, fractal

CLOUD = np.array((5600, 5500, 5300, 5500, 5550, 5800, 6000, 5800, 6100, 2900, 90, 4700, 3600), np.float32)
# What is left in full shadow: skylight and the air's glow, both strongest in the blue.
SHADE = np.array((0.86, 0.76, 0.63, 0.52, 0.46, 0.38, 0.36, 0.33, 0.33, 0.35, 0.8, 0.25, 0.24), np.float32)
SHADOW_OFFSET = (14, 10)  # pixels up and to the left


def overcast(rng: np.random.Generator, image: np.ndarray, cover: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The image with `cover` of its pixels under cloud or shadow, and where each of the two falls."""
    height, width = image.shape[1:]
    up, left = SHADOW_OFFSET
    depth = fractal(rng, (height + up, width + left), 64, 0.45)
    overhead, sunward = depth[:height, :width], depth[up:, left:]
    base = np.quantile(np.maximum(overhead, sunward), 1 - cover) if cover else np.inf
    opacity, shadow = (1 - np.exp(-4 * np.maximum(layer - base, 0)) for layer in (overhead, sunward))
    billows = 0.9 + 0.08 * fractal(rng, (height, width), 16) + 0.25 * np.clip(overhead - sunward, -0.6, 0.6)
    shaded = image * (1 - shadow * (1 - SHADE[:, None, None]))
    return shaded + opacity * (CLOUD[:, None, None] * billows - shaded), opacity > 0, shadow > 0


BANDS = ("B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B10", "B11", "B12")
CRS = "EPSG:32633"
TRANSFORM = Affine(10, 0, 500_000, 0, -10, 5_000_000)
MIDSUMMER = np.datetime64("2024-06-28")


@dataclass(frozen=True)
class Landscape:
    """Dates in time order, as uint16 reflectance x 10000. The last is the scene, and the one before its history."""

    days: np.ndarray  # datetime64 (date,)
    observed: np.ndarray  # (date, band, y, x)
    clear: np.ndarray  # the same without clouds
    scl: np.ndarray  # uint8 (date, y, x), Sentinel-2's scene classes
    fields: np.ndarray  # int32 (y, x), each field's number; 0 where nothing is farmed

    @property
    def scene(self) -> np.ndarray:
        return self.observed[-1]

    @property
    def history(self) -> np.ndarray:
        return self.observed[-2]

    @property
    def truth(self) -> np.ndarray:
        return self.clear[-1]

    @property
    def mask(self) -> np.ndarray:
        """(y, x): the scene's clouds and shadows. Everywhere else the scene equals the truth."""
        return np.isin(self.scl[-1], (3, 9))

    def save(self, path: Path, date: int = -1, bands: Sequence[str] = (*BANDS, "SCL")) -> Path:
        """Write one date as a GeoTIFF."""
        named = dict(zip(BANDS, self.observed[date], strict=True), SCL=self.scl[date])
        layers = np.stack([named[band] for band in bands])
        count, height, width = layers.shape
        with rasterio.open(
            path, "w", "GTiff", width, height, count, CRS, TRANSFORM, "uint16", nodata=0, compress="deflate"
        ) as file:
            file.write(layers)
            file.descriptions = tuple(bands)
            file.update_tags(DATE=str(self.days[date]), SYNTHETIC="made by msi-fill's demo; not a real place")
        return path

    def save_series(self, folder: Path) -> list[Path]:
        """Write every date into `folder`, as DATE.tif."""
        folder.mkdir(parents=True, exist_ok=True)
        return [self.save(folder / f"{day}.tif", date) for date, day in enumerate(self.days)]

    def save_items(self, path: Path, bands: Sequence[str] = ("B02", "B03", "B04", "B08")) -> Path:
        """Write every date as a STAC Item, with a file for each of these bands in the folder `assets` beside them."""
        import pystac

        (folder := path.resolve().with_name("assets")).mkdir(parents=True, exist_ok=True)
        extent = array_bounds(*self.mask.shape, TRANSFORM)
        west, south, east, north = box = list(transform_bounds(CRS, "OGC:CRS84", *extent))
        ring = [[west, south], [east, south], [east, north], [west, north], [west, south]]
        grid = {"proj:epsg": int(CRS.partition(":")[2]), "proj:shape": self.mask.shape, "proj:transform": TRANSFORM[:6]}
        items, outline = [], {"type": "Polygon", "coordinates": [ring]}
        for date, day in enumerate(self.days):
            items.append(pystac.Item(f"demo-{day}", outline, box, day.astype("M8[s]").item(), dict(grid)))
            for band in bands:
                file = self.save(folder / f"{day}_{band}.tif", date, [band])
                items[-1].add_asset(band, pystac.Asset(str(file), media_type=pystac.MediaType.GEOTIFF, roles=["data"]))
        pystac.ItemCollection(items).save_object(str(path))
        return path

    def save_fields(self, path: Path, count: int = 4) -> Path:
        """Write the outlines of the `count` largest fields as GeoJSON, with the ids A, B and so on."""
        outlines = [shape for shape, _ in shapes(self.fields, self.fields > 0, transform=TRANSFORM)]
        outlines.sort(key=lambda shape: -cv2.contourArea(np.array(shape["coordinates"][0], np.float32)))
        features = [
            {"type": "Feature", "id": name, "properties": {}, "geometry": transform_geom(CRS, "OGC:CRS84", shape)}
            for name, shape in zip(ascii_uppercase, outlines[:count], strict=False)
        ]
        path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
        return path


def landscape(
    size: int | tuple[int, int] = 256,
    seed: int = 0,
    *,
    dates: int = 2,
    cover: float | Sequence[float] = 0.3,
    days_apart: int = 20,
    corner: int | None = None,
) -> Landscape:
    """Make up a place.

    Args:
        size: Its side in pixels, or its height and width.
        seed: Another seed gives another place.
        dates: How many dates to make, around midsummer.
        cover: The share under cloud or shadow: one for each date, or one for the last alone.
        days_apart: The time between two dates.
        corner: Keep only this many of the first rows and columns.
    """
    shape = (size, size) if isinstance(size, int) else size
    covers = list(cover) if isinstance(cover, Sequence) else [0.0] * (dates - 1) + [cover]
    days = MIDSUMMER + days_apart * (np.arange(dates) - dates // 2)
    land, seasons, weather = np.random.default_rng(seed).spawn(3)
    ground = Ground(land, shape)
    observed, clear, scl = [], [], []
    for day, share in zip(days, covers, strict=True):
        image = ground.on(day.item().timetuple().tm_yday, seasons)[:, :corner, :corner]
        cloudy, cloud, shadow = overcast(weather, image, share)
        clear.append(_stored(image))
        observed.append(_stored(cloudy))
        scl.append(
            np.select([cloud, shadow, ground.water[:corner, :corner], image[7] > 2.3 * image[3]], [9, 3, 6, 4], 5)
        )
    farmed = ~(ground.water | ground.woods | ground.gardens | ground.road | (ground.hedge > 0))
    fields = ((ground.field + 1) * farmed)[:corner, :corner].astype(np.int32)
    return Landscape(days, np.stack(observed), np.stack(clear), np.array(scl, np.uint8), fields)


def _stored(image: np.ndarray) -> np.ndarray:
    return np.maximum(image.round(), 1).astype(np.uint16)


SNOW = (8100, 8000, 7800, 8000, 8000, 7900, 7700, 7200, 7200, 3800, 60, 800, 650)
CHAR = (1150, 900, 700, 650, 720, 820, 900, 900, 1000, 350, 12, 1600, 1600)
# Each event's spectrum, and how much of the ground's own texture shows through it.
EVENTS = {"flood": (WATER, 0.02), "burn": (CHAR, 0.2), "snow": (SNOW, 0.2)}


def paint(values: np.ndarray, names: Sequence[str], event: str, where: np.ndarray) -> np.ndarray:
    """The (band, y, x) stack after a flood, a burn or snow on `where`."""
    spectrum, showing = EVENTS[event]
    cover = np.array([spectrum[BANDS.index(name)] for name in names])[:, None, None]
    return blend(values, cover, (1 - showing) * where)


def blend(values: np.ndarray, cover: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    return ((1 - opacity) * values + opacity * cover).round().astype(values.dtype)
