"""What is known of sensors and their products: identifiers, band orders and how they store reflectance."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from msi_fill.core.grid import Grid

Scaling = tuple[float, float]  # reflectance = stored * scale + offset
TEN_THOUSAND: Scaling = 1e-4, 0.0
BROWSER: Scaling = 1 / 65535, 0.0  # the 16-bit downloads of the Copernicus and EO Browsers
LANDSAT_1: Scaling = 2e-5, -0.1  # of Landsat 8 and 9, before the sun's height is allowed for
LANDSAT_2: Scaling = 2.75e-5, -0.2  # Collection 2

L1C = ("B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B10", "B11", "B12")
L2A = tuple(name for name in L1C if name != "B10")


def _numbered(*numbers: int) -> tuple[str, ...]:
    return tuple(f"B{number}" for number in numbers)


@dataclass(frozen=True)
class Sensor:
    title: str
    spellings: str  # a pattern for its name or its platform's, in lower case with no punctuation
    orders: Sequence[Sequence[str]]  # the usual stacks of its bands, each of another length


SENSORS = {  # with the keys of bands.NUMBERING
    "msi": Sensor(
        "Sentinel-2",
        r"msi|s(entinel)?2[a-d]?|(hls)?s30",
        (L1C, L2A, [name for name in L2A if name not in ("B01", "B09")], ("B02", "B03", "B04", "B08")),
    ),
    "oli": Sensor(
        "Landsat 8 and 9",
        r"oli2?(tirs)?|(landsat|l[co]?)0?[89]|(hls)?l30",
        (_numbered(*range(1, 12)), _numbered(*range(1, 8)), _numbered(*range(2, 8)), _numbered(2, 3, 4, 5)),
    ),
    "tm": Sensor(
        "Landsat 4 to 7",
        r"e?tm|(landsat|l[te]?)0?[457]",
        (_numbered(*range(1, 8)), _numbered(1, 2, 3, 4, 5, 7), _numbered(1, 2, 3, 4)),
    ),
    "modis": Sensor("MODIS", r"modis|terra|aqua", (_numbered(*range(1, 8)),)),
    "superdove": Sensor("PlanetScope", r"superdove|planet(scope)?8?|psbsd", (_numbered(*range(1, 9)),)),
    "dove": Sensor("four-band PlanetScope", r"dove|planet(scope)?4|ps2(sd)?", (_numbered(1, 2, 3, 4),)),
}
SENSOR_CHOICES = "sentinel-2, landsat-4 to landsat-9, modis or planetscope"


def sensor_named(text: str) -> str | None:
    """The key in SENSORS for a sensor or platform in any spelling, such as LANDSAT_8 or Sentinel-2B."""
    plain = re.sub(r"[^a-z0-9]", "", text.lower())
    return next((key for key, sensor in SENSORS.items() if re.fullmatch(sensor.spellings, plain)), None)


@dataclass(frozen=True)
class Product:
    identifier: str  # a pattern for whole words of a file's name
    sensor: str | None
    level: str | None = None
    scaling: Scaling | None = None  # of its 16-bit integers; with one, no other offset is looked for
    nodata: float | None = None  # what its band files hold, though they may not declare it
    is_reflectance: bool = True


_PATH_ROW = r"_\d{6}"
_DOWNLOAD = r"\d\d[_:-]\d\d_{}_{}_\w+?_\(raw\)"
_PLANET = r"\d{8}_\d{6}_(\d\d?_)?[0-9a-f]{4}(_3b)?_analytic(ms)?"
PRODUCTS = {  # the first that matches counts
    "Theia": Product(r"sentinel2[a-dx]_\d{8}-\d{6}-\d{3}_l[23]a", "msi", "l2a", TEN_THOUSAND, -10000),
    "HLS S30": Product(r"hls[._]s30[._]t\w{5}", "msi", "l2a", TEN_THOUSAND),
    "HLS L30": Product(r"hls[._]l30[._]t\w{5}", "oli", "l2a", TEN_THOUSAND),
    "FORCE": Product(r"\d{8}_level2_\w{5}_boa", None, "l2a", TEN_THOUSAND),
    "Browser L1C": Product(_DOWNLOAD.format("sentinel-2", "l1c"), "msi", "l1c", BROWSER),
    "Browser L2A": Product(_DOWNLOAD.format("sentinel-2", "l2a"), "msi", "l2a", BROWSER),
    "Browser OLI": Product(_DOWNLOAD.format(r"landsat_8(-9)?", "l[12]"), "oli", None, BROWSER),
    "Browser TM": Product(_DOWNLOAD.format(r"landsat_(4-5_tm|7_etm\+?)", "l[12]"), "tm", None, BROWSER),
    "Sentinel-2 L1C": Product(r"msil1c|s2[a-d]_\w+_l1c", "msi", "l1c"),
    "Sentinel-2 L2A": Product(r"msil2a|s2[a-d]_\w+_l2a", "msi", "l2a"),
    "Landsat 8-9 Level 2": Product(rf"l[co]0[89]_l2s[pr]{_PATH_ROW}", "oli", "l2a", LANDSAT_2, 0),
    "Landsat 4-7 Level 2": Product(rf"l[te]0[457]_l2s[pr]{_PATH_ROW}", "tm", "l2a", LANDSAT_2, 0),
    "Landsat 8-9 Level 1": Product(
        rf"l[co]0[89]_l1\w\w{_PATH_ROW}|l[co]8\d{{13}}[a-z]{{3}}\d\d", "oli", "l1c", LANDSAT_1, 0
    ),
    "Landsat 7 Level 1": Product(
        rf"le07_l1\w\w{_PATH_ROW}|le7\d{{13}}[a-z]{{3}}\d\d|l7\d{{7}}_\d{{11}}", "tm", "l1c", None, 0
    ),
    "Landsat 4-5 Level 1": Product(
        rf"lt0[45]_l1\w\w{_PATH_ROW}|lt[45]\d{{13}}[a-z]{{3}}\d\d|l[45]\d{{6}}_\d{{11}}", "tm", "l1c", None, 0
    ),
    "Landsat 8-9 export": Product(rf"l[co]0[89]{_PATH_ROW}_\d{{8}}", "oli"),
    "Landsat 4-7 export": Product(rf"l[te]0[457]{_PATH_ROW}_\d{{8}}", "tm"),
    "MODIS": Product(r"m[oyc]d(09|43)[a-z][a-z0-9][._](a\d{7}|\d{3})|sur_refl_b0\d", "modis", "l2a", TEN_THOUSAND),
    "PlanetScope": Product(rf"{_PLANET}_sr", "superdove", "l2a", TEN_THOUSAND),
    "PlanetScope TOA": Product(rf"{_PLANET}\w*_toar", "superdove", "l1c", TEN_THOUSAND),
    "PlanetScope radiance": Product(_PLANET, "superdove", "l1c", is_reflectance=False),
}


@lru_cache(1024)
def product_named(text: str) -> str | None:
    """The key in PRODUCTS of the product whose whole identifier is in `text`."""
    for name, product in PRODUCTS.items():
        if re.search(rf"(?<![a-z0-9])(?:{product.identifier})(?![a-z0-9])", text.lower()):
            return name
    return None


# By band number: the sun's irradiance (Chander et al. 2009), and the usual radiances of DN 1 and DN 255.
_THEMATIC_MAPPERS = {
    "Landsat 4-5 Level 1": {
        **{1: (1983, -1.52, 193), 2: (1796, -2.84, 365), 3: (1536, -1.17, 264)},
        **{4: (1031, -1.51, 221), 5: (220, -0.37, 30.2), 7: (83.44, -0.15, 16.5)},
    },
    "Landsat 7 Level 1": {
        **{1: (1997, -6.2, 191.6), 2: (1812, -6.4, 196.5), 3: (1533, -5, 152.9)},
        **{4: (1039, -5.1, 241.1), 5: (230.8, -1, 31.06), 7: (84.9, -0.35, 10.8)},
    },
}


def thematic_mapper_scalings(
    product: str | None, date: np.datetime64 | None, sun: float, radiances: Mapping[int, Scaling]
) -> dict[int, Scaling]:
    """From the 8-bit counts of Landsat 4 to 7 to reflectance, by band number; nothing for other products.

    `sun` is the sine of its elevation. `radiances` is the scaling from counts to radiance, where that is known.
    """
    distance = 1 - 0.01672 * math.cos(2 * math.pi * (_day_of_year(date) - 4) / 365.25)
    scalings = {}
    for number, (irradiance, least, most) in _THEMATIC_MAPPERS.get(product or "", {}).items():
        gain, bias = radiances.get(number, ((most - least) / 254, least - (most - least) / 254))
        factor = math.pi * distance**2 / (irradiance * sun)
        scalings[number] = gain * factor, bias * factor
    return scalings


def morning_sun(grid: Grid, date: np.datetime64 | None) -> float:
    """The sine of the sun's elevation at ten o'clock, when Landsat passes."""
    latitude = math.radians(grid.centre[1] if grid.is_on_earth else 35)
    declination = math.radians(-23.44) * math.cos(2 * math.pi * (_day_of_year(date) + 10) / 365.25)
    height = math.sin(latitude) * math.sin(declination) + math.cos(latitude) * math.cos(declination) * math.sqrt(0.75)
    return max(height, 0.1)


def _day_of_year(date: np.datetime64 | None) -> float:
    """An equinox, if the date is unknown."""
    return 80 if date is None else float((date - date.astype("M8[Y]")) / np.timedelta64(1, "D")) + 1
