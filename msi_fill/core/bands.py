"""What a band is, whatever its source calls it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from msi_fill.errors import UsageError

RGB = ("red", "green", "blue")
QUALITY_ROLES = ("scl", "qa_pixel", "qa60")

# The role of each band number: Sentinel-2, Landsat 8 and 9, Landsat 4 to 7, MODIS, and PlanetScope's 8 and 4 bands.
NUMBERING = {
    "msi": {
        **{"1": "coastal", "2": "blue", "3": "green", "4": "red", "5": "rededge1", "6": "rededge2", "7": "rededge3"},
        **{"8": "nir", "8a": "nir08", "9": "nir09", "10": "cirrus", "11": "swir16", "12": "swir22"},
    },
    "oli": {
        **{"1": "coastal", "2": "blue", "3": "green", "4": "red", "5": "nir"},
        **{"6": "swir16", "7": "swir22", "9": "cirrus"},
    },
    "tm": {"1": "blue", "2": "green", "3": "red", "4": "nir", "5": "swir16", "7": "swir22"},
    "modis": {"1": "red", "2": "nir", "3": "blue", "4": "green", "6": "swir16", "7": "swir22"},
    "superdove": {"1": "coastal", "2": "blue", "4": "green", "6": "red", "7": "rededge1", "8": "nir"},
    "dove": {"1": "blue", "2": "green", "3": "red", "4": "nir"},
}
ROLES = tuple(NUMBERING["msi"].values())  # by wavelength
_WORDS: dict[str, str | None] = {role: role for role in ROLES} | {
    **{"r": "red", "g": "green", "b": "blue", "aerosol": "coastal", "coastalaerosol": "coastal"},
    **{"re1": "rededge1", "re2": "rededge2", "re3": "rededge3", "rededge": "rededge1", "nir1": "nir"},
    **{"nearinfrared": "nir", "nir2": "nir08", "narrownir": "nir08", "nirnarrow": "nir08", "rededge4": "nir08"},
    **{"watervapor": "nir09", "watervapour": "nir09", "swir1": "swir16", "swir2": "swir22"},
    **{"coastalblue": "coastal", "greeni": None, "greenii": "green", "yellow": None, "broadnir": "nir"},
    **{"scl": "scl", "sceneclassification": "scl", "qa60": "qa60"},
    **{"qapixel": "qa_pixel", "pixelquality": "qa_pixel"},
}
_NUMBER = re.compile(r"(?:^|_)(?:(?:s[rt]|toa|reflectance)_band|s[rt]_b|b)0?(\d{1,2}a?)(?:_|$)")
_ANCILLARY = re.compile(
    r"(?:^|_)(?:scl|(?:sr_|st_|pixel_)?b?qa\d*(?:_[a-z]+)?|aot|wvp|tci(?:_[rgb])?|pvi|visual|alpha|msk_\w+|[a-z]*mask"
    r"|cl[dmp]|snw|snow|quality|clouds?|cs(?:_cdf)?|probability|(?:st_)?(?:[dtu]rad|atran|cdist|emis|emsd)"
    r"|(?:sr_)?atmos_opacity|[sv][az]a|angles?|(?:sun|view|solar|sensor|relative)?(?:azimuth|zenith)[a-z]*|dem"
    r"|elevation|slope|aspect|labels?|class(?:es|ification)?|landcover"
    r"|qai|ocm|udm[12]?|state(?:qa|_1km)?|qc|dayofyear|day_of_year|num_observations|gflags|obscov|iobs_res|q_scan)(?:_|$)"
)
# Whole names only: SNAP's angles and flags for each band, and layers of Planet's mask.
_FLAGS = re.compile(r"(?:view_(?:zenith|azimuth)|b_\w+)_b\d+a?|clear|valid|shadow|haze_(?:light|heavy)|confidence")
_RADAR = re.compile(r"(?:^|_)(?:vv|vh|hh|hv)(?:_|$)")
_THERMAL = re.compile(r"(?:^|_)(?:lwir\d*|thermal|tirs?\d*|b6_vcid_\d)(?:_|$)")
_PATTERNS = (_NUMBER, _ANCILLARY, _RADAR, _THERMAL)


@dataclass(frozen=True)
class Band:
    """One layer of a scene.

    `role` is the same for every spelling and sensor: a STAC common name (coastal, blue, green, red, rededge1,
    rededge2, rededge3, nir, nir08, nir09, cirrus, swir16, swir22), a quality layer (scl, qa60, qa_pixel), or None.
    Layers that aren't `spectral` pass through untouched and never predict.
    """

    name: str
    role: str | None = None
    spectral: bool = True
    scale: float | None = None  # value = stored * scale + offset; each is None unless the source declares it
    offset: float | None = None

    @property
    def scaling(self) -> tuple[float, float]:
        """The scale and offset, with 1 and 0 for what isn't declared."""
        return 1.0 if self.scale is None else self.scale, self.offset or 0.0

    @property
    def is_radar(self) -> bool:
        return bool(_RADAR.search(words_of(self.name)))


@lru_cache(1024)
def words_of(name: str) -> str:
    """`name` in lower case, its words joined by underscores, less a trailing resolution or format."""
    return re.sub(r"(_\d+m|_jp2)+$", "", "_".join(re.findall(r"[a-z0-9]+", name.lower())))


@lru_cache(1024)
def number_of(name: str) -> str | None:
    found = _NUMBER.findall(words_of(name))
    return found[-1] if found else None


@lru_cache(1024)
def _word(name: str) -> str:
    """The key of _WORDS that the name spells out, or its last words (s2_red), or its first (red_median)."""
    words = words_of(name).split("_")
    parts = [words[start:] for start in range(len(words))] + [words[:-stop] for stop in range(1, len(words))]
    spellings = ["".join(part) for part in parts]
    return next((text for text in spellings if text in _WORDS and (len(text) > 1 or len(words) == 1)), "")


def is_known(name: str) -> bool:
    """Whether the name says what the layer holds."""
    return bool(_word(name)) or any(pattern.search(words_of(name)) for pattern in _PATTERNS)


def name_in(stem: str) -> str | None:
    """The band name that ends a file name: B04 in T31TCJ_20240120T105341_B04_10m, SR_B4 in LC08_..._T1_SR_B4."""
    if _FLAGS.fullmatch(words_of(stem)):
        return None
    stem = re.sub(r"([_. -]\d+m|[_. -]\(raw\)|(_1)?_doy\d+_aid\d+)+$", "", stem, flags=re.IGNORECASE)
    for word in list(re.finditer(r"[A-Za-z0-9]+", stem))[-3:]:
        words = words_of(ending := stem[word.start() :])
        if (len(words) > 1 and words.replace("_", "") in _WORDS) or any(p.fullmatch(words) for p in _PATTERNS):
            return ending
    return None


def identify(layers: Sequence[Band | str], sensor: str = "msi") -> tuple[Band, ...]:
    """The bands with their roles, where they declare none. One that means nothing to us is spectral with no role."""
    bands = [Band(layer) if isinstance(layer, str) else layer for layer in layers]
    roles = [band.role or _role(band.name, sensor) for band in bands]
    spelled = [_word(band.name) for band in bands]
    if "broadnir" in spelled:  # FORCE's plain NIR is the narrow one
        roles = ["nir08" if word == "nir" else role for word, role in zip(spelled, roles, strict=True)]
    if "nir" not in roles and sensor != "msi":  # STAC calls Landsat's only NIR band nir08
        roles = ["nir" if role == "nir08" else role for role in roles]
    return tuple(
        replace(band, role=role, spectral=role in ROLES or (band.spectral and not role and not is_ancillary(band.name)))
        for band, role in zip(bands, roles, strict=True)
    )


@lru_cache(1024)
def is_ancillary(name: str) -> bool:
    """In cloud_free_B04 the band's own name comes last, and wins."""
    return bool(_FLAGS.fullmatch(words_of(name)) or _ANCILLARY.search(words_of(name_in(name) or name)))


def _role(name: str, sensor: str) -> str | None:
    spelled = _WORDS.get(_word(name))
    if spelled in QUALITY_ROLES:
        return spelled
    if is_ancillary(name):
        return None
    number = number_of(name)
    return NUMBERING[sensor].get(number) if number else spelled


def sort_key(band: Band) -> tuple[bool, int, str]:
    """Spectral bands by wavelength, then the rest by name."""
    roles = [*ROLES, band.role]
    return not band.spectral, roles.index(band.role), band.name


def split_names(names: str | Sequence[str]) -> list[str]:
    """Names as typed: a list, or one string with commas."""
    listed = names.split(",") if isinstance(names, str) else names
    return [str(name).strip() for name in listed if name and str(name).strip()]


def select(bands: Sequence[Band], names: str | Sequence[str]) -> list[int]:
    """The indexes of the bands that `names` ask for, in that order, under any spelling or by position from 1."""
    chosen = [_find(bands, name) for name in split_names(names)]
    if not chosen:
        raise UsageError("--keep-bands names no band")
    return list(dict.fromkeys(chosen))


def _find(bands: Sequence[Band], name: str) -> int:
    number, role = number_of(name), _WORDS.get(_word(name))
    names = " ".join([name, *(band.name for band in bands)]).lower()
    if number and not any(number_of(band.name) for band in bands):
        role = NUMBERING["oli" if re.search("sr_b|qa_pixel|lwir", names) else "msi"].get(number)
    for matches in (
        [words_of(band.name) == words_of(name) for band in bands],
        [bool(number) and band.spectral and number_of(band.name) == number for band in bands],
        [bool(role) and band.role == role for band in bands],
        [name == str(position) for position in range(1, len(bands) + 1)],
    ):
        if any(matches):
            return matches.index(True)
    raise UsageError(f"--keep-bands asks for {name}, but the scene has {', '.join(band.name for band in bands)}")
