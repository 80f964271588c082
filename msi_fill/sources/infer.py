"""Working out what a source doesn't declare: its bands, sensor, product, level and time. Each guess leaves a note."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path, PurePath
from typing import Any, TypeVar

import numpy as np

from msi_fill.core import bands as naming
from msi_fill.core.bands import QUALITY_ROLES, RGB, Band
from msi_fill.core.scene import Scene
from msi_fill.errors import InputError, UsageError
from msi_fill.options import Options
from msi_fill.sources import masks
from msi_fill.sources.layers import UnderAlpha, only
from msi_fill.sources.sensors import L1C, PRODUCTS, SENSOR_CHOICES, SENSORS, product_named, sensor_named

T = TypeVar("T")

# Orders that come from sorting file names, told apart by where the nearly black cirrus band lies.
_SORTED_L1C = (sorted(L1C), sorted(L1C, key=lambda name: name.replace("B0", "B")))
_PLATFORM_TAGS = ("SPACECRAFT_ID", "SPACECRAFT_NAME", "PLATFORM")
_PRODUCT_TAGS = ("LANDSAT_PRODUCT_ID", "LANDSAT_SCENE_ID", "PRODUCT_URI")
_TIME_TAGS = (
    *("PRODUCT_START_TIME", "DATE", "DATETIME", "DATE_ACQUIRED", "ACQUISITION_DATE", "SENSING_TIME"),
    "TIME_COVERAGE_START",
)
# Band names that only one sensor's products have. The first that matches counts.
_TELLING_NAMES = (
    (r"sur_refl_b|nadir_reflectance_band", "modis"),
    (r"st_b6|vcid|sr_atmos_opacity|sr_cloud_qa", "tm"),
    (r"st_b10|qa_aerosol|sr_aerosol|sr_b(and)?6", "oli"),
    (r"\bgreen_i\b", "superdove"),
)


def by_file(given: Any, parse: Callable[[Any], T]) -> dict[str, T]:
    """An option that is given as VALUE or FILE=VALUE, by file name; under "" for all other files."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        pairs = [(os.fspath(name), value) for name, value in given.items()]
    else:
        items = given if isinstance(given, list | tuple) else str(given).split(",")
        pairs = [(name, value) for name, _, value in (str(item).rpartition("=") for item in items)]
    return {name.strip(): parse(value) for name, value in pairs}


def for_scene(scene: Scene, given: Any, parse: Callable[[Any], T]) -> T | None:
    """What such an option says of this scene."""
    values = by_file(given, parse)
    named = [name for name in values if _is_called(scene, name)]
    return values[max(named, key=len)] if named else values.get("")


def check_files(option: str, given: Any, parse: Callable[[Any], Any], scenes: Sequence[Scene]) -> None:
    """Refuse a wrong value, and one for a file that isn't among the scenes, which would be ignored in silence."""
    for name in by_file(given, parse):
        if name and scenes and not any(_is_called(scene, name) for scene in scenes):
            raise UsageError(f"{option} names {name}, but the inputs are {', '.join(s.name for s in scenes)}")


def _is_called(scene: Scene, name: str) -> bool:
    parts = PurePath(name).parts
    by_path = bool(parts) and PurePath(scene.location).parts[-len(parts) :] == parts
    return name == scene.name or by_path or (bool(name) and os.path.abspath(name) == scene.location)


def parse_sensor(value: Any) -> str:
    if sensor := sensor_named(str(value)):
        return sensor
    raise UsageError(f"--sensor takes {SENSOR_CHOICES}, or FILE=NAME; got {value}")


def describe(
    scene: Scene,
    given: Sequence[str] | None,
    *,
    sensor: Any = None,
    history: bool = False,
    peek: bool = True,
) -> Scene:
    """Give a freshly opened scene its bands' roles, and its sensor, product, level and time.

    The user's `given` names and `sensor` come first, then what the source declares, then its identifier,
    and last a guess, for which a few pixels are read if `peek` allows. Given names of another count are an
    error for a scene that has none of its own, and don't apply to a `history`.
    """
    tags = _tags(scene)
    product = scene.product or next(filter(None, map(product_named, _identifiers(scene))), None)
    platforms = (sensor_named(text or "") for text in (scene.sensor, *map(tags.get, _PLATFORM_TAGS)))
    said, declared = for_scene(scene, sensor, parse_sensor), next(filter(None, platforms), None)
    known = said or declared or (PRODUCTS[product].sensor if product else None)
    own, listed = scene.bands, naming.split_names(given or ())
    scene = _named(dated(scene), listed, known, history, peek)
    chosen, note = (said, "") if said else _sensor(scene, known, peek)
    chosen = _of_planet(chosen, len(scene.bands))
    bands = naming.identify(scene.bands, chosen)
    _refuse_repeats(scene, chosen)
    if not any(band.spectral for band in bands):
        bands = _as_image(scene, bands)
    if len(listed) == len(bands):
        own = naming.identify(own, chosen) if any(naming.is_known(band.name) for band in own) else ()
        is_reordered = Counter(band.role for band in own) == Counter(band.role for band in bands)
        scene = replace(scene, own_bands=own if is_reordered or not own else None)
    alphas = [index for index, band in enumerate(bands) if band.name.lower() == "alpha"]
    pixels = UnderAlpha(scene.pixels, alphas[0]) if alphas else scene.pixels
    level = scene.level or _level(bands, product)
    return replace(scene, bands=bands, pixels=pixels, sensor=chosen, product=product, level=level).noting(note)


def keep_own_names(scenes: Sequence[Scene]) -> list[Scene]:
    """Where --bands names a file that has no names, it isn't meant for one that has the same bands in another order."""
    if not any(scene.own_bands == () for scene in scenes):
        return list(scenes)
    return [
        replace(scene, bands=scene.own_bands, notes=tuple(note for note in scene.notes if "--bands" not in note))
        if scene.own_bands
        else scene
        for scene in scenes
    ]


def describe_mask(mask: Scene, options: Options) -> Scene:
    """Of a product or stack with a quality layer, that layer."""
    names = [band.name for band in mask.bands]
    names = _distinct([_named_by_file(mask)] if names == [""] else names)
    described = replace(dated(mask, alone=False), bands=naming.identify(names))
    return masks.as_mask(described, masks.given_coding(options))


def _tags(scene: Scene) -> dict[str, str]:
    return {key.upper(): text for key, text in scene.metadata.tags.get(None, {}).items()} if scene.metadata else {}


def _identifiers(scene: Scene) -> list[str]:
    """A band's file name says most, as it may be a Browser's or HLS's copy of the product that the tags name."""
    tags = _tags(scene)
    return [scene.band_file, scene.name, *(tags.get(key, "") for key in _PRODUCT_TAGS)]


def sensor_of(scene: Scene) -> str:
    """Whose numbering the bands follow, by names alone."""
    product = product_named(scene.band_file) or product_named(scene.name)
    return _of_planet(_sensor(scene, PRODUCTS[product].sensor if product else None, False)[0], len(scene.bands))


def _of_planet(sensor: str, count: int) -> str:
    return "dove" if sensor == "superdove" and count < 8 else sensor


def _named_by_file(scene: Scene) -> str:
    return naming.name_in(PurePath(scene.name).stem) or "" if scene.metadata else ""


def _named(scene: Scene, given: list[str], sensor: str | None, history: bool, peek: bool) -> Scene:
    """The scene with a distinct name for each band."""
    own = [band.name for band in scene.bands]
    layers = [index for index, name in enumerate(own) if name.lower() != "alpha"]
    if any(re.fullmatch(r"band[ _]?8a", name, re.IGNORECASE) for name in own):  # then Band 4 is no mere position
        own = [re.sub(r"^band[ _]?", "B", name, flags=re.IGNORECASE) for name in own]
    names, note = [own[index] for index in layers], ""
    has_names = any(map(naming.is_known, names)) and (bool(sensor) or not _merely_counts(names))
    if is_given := len(given) in (len(own), len(layers)):
        layers = list(range(len(own))) if len(given) == len(own) else layers
        note = f"--bands replaces its own names, {', '.join(names)}" if has_names and given != names else ""
        names = given
    elif has_names:
        note = f"--bands gives {len(given)} names for {len(own)} bands, so its own are kept" if given else ""
    elif given and not history:
        raise InputError(f"--bands gives {len(given)} names, but {scene.name} has {len(own)} bands")
    elif _are_nameless(names) and (guessed := _guess(scene, layers, _of_planet(sensor or "msi", len(layers)), peek)):
        names = list(guessed)
        note = f"its bands have no names, and are taken as {', '.join(names)} (if not so: --bands)" * (len(names) > 1)
    renamed = dict(zip(layers, names, strict=True))
    distinct = _distinct([renamed.get(index, name) for index, name in enumerate(own)])
    plain = [Band("", scale=band.scale, offset=band.offset) if is_given else band for band in scene.bands]
    bands = tuple(replace(band, name=name) for band, name in zip(plain, distinct, strict=True))
    return replace(scene, bands=bands).noting(note)


def _merely_counts(names: Sequence[str]) -> bool:
    """b1, b2, b3 and so on, in a number that is no satellite's run of bands, is how some programs say "no names"."""
    counting = [f"b{number}" for number in range(1, len(names) + 1)]
    return len(names) in (3, 4, 10, 13) and [name.lower() for name in names] == counting


def _are_nameless(names: Sequence[str]) -> bool:
    plain = all(re.fullmatch(r"[a-z]*[ _.-]*\d*", name, re.IGNORECASE) for name in names)
    return plain and len({re.sub(r"\d+", "", name) for name in names}) == 1


def _guess(scene: Scene, layers: list[int], sensor: str, peek: bool) -> Sequence[str] | None:
    by_count = {len(order): order for order in SENSORS[sensor].orders}
    if len(layers) == 1:
        return [_named_by_file(scene) or scene.bands[layers[0]].name]
    if len(layers) == 3 and scene.dtype == np.uint8:
        return RGB
    if sensor == "msi" and len(layers) in (11, 13, 14) and peek:
        sample = centre_sample(scene, layers)
        if sample.size and np.isin(sample[-1], range(12)).all() and np.median(sample[:-1]) != np.median(sample[-1]):
            return (*by_count[len(layers) - 1], "SCL")
        if sample.size and len(layers) == 13:
            levels = np.median(sample, axis=1)
            for order in _SORTED_L1C:
                if _is_cirrus(levels, order.index("B10")):
                    return order
    return by_count.get(len(layers))


def _is_cirrus(levels: np.ndarray, index: int) -> bool:
    """Whether this band is the darkest, and the one in the cirrus band's usual place is far brighter."""
    above = levels - levels.min()
    return levels.argmin() == index and above[L1C.index("B10")] > 0.1 * above.max() and levels[index] % 1000 < 100


def centre_sample(scene: Scene, bands: Sequence[int]) -> np.ndarray:
    """(band, pixel): the pixels near the middle that hold data."""
    middle = scene.grid.window._replace(top=scene.grid.height // 2, left=scene.grid.width // 2)
    window = middle._replace(bottom=middle.top, right=middle.left).grown(64).clipped(scene.grid.window)
    block = scene.read(window, bands)
    return block.values[:, block.valid.all(axis=0) & block.values.any(axis=0)]


def _distinct(names: Sequence[str]) -> list[str]:
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{name or 'band'} {position}" for position, name in enumerate(names, 1)
    ]


def _sensor(scene: Scene, known: str | None, peek: bool) -> tuple[str, str]:
    """Whose numbering the names follow, and a note if that is a guess."""
    text = " ".join(naming.words_of(band.name) for band in scene.bands)
    places = {number: index for index, band in enumerate(scene.bands) if (number := naming.number_of(band.name))}
    numbers = set(places)
    told = next((sensor for pattern, sensor in _TELLING_NAMES if re.search(pattern, text)), None)
    if sure := "msi" if numbers & {"8a", "12"} else known or told:
        return sure, ""
    thirty_metres = any(
        math.isclose(size, 30, rel_tol=0.17) for size in (scene.grid.pixel_size, scene.grid.nominal_size)
    )
    mission = re.match(r"l[cote]0[45789](?=[_.-])", scene.name.lower())
    if mission and (thirty_metres or not scene.grid.is_on_earth):
        sensor, why = sensor_named(mission[0]) or "oli", "its name"
    elif numbers == set(map(str, range(1, 9))) and scene.grid.pixel_size < 6:
        sensor, why = "superdove", "its eight bands and its pixel size"
    elif landsat := (
        (re.search(r"s[rt]_b(and)?\d|toa_band|qa_pixel|pixel_qa|bqa|lwir", text) and "its bands' names")
        or ({"5", "10", "11"} <= numbers and "its bands' names")
        or (thirty_metres and "5" in numbers and ("8" not in numbers or "10" in numbers) and "its 30 m pixels")
        or (numbers and scene.date is not None and scene.date < np.datetime64("2015-06") and "its date")
    ):
        is_old = scene.date is not None and scene.date < np.datetime64("2013-03")
        is_tm = is_old or numbers in (set("123457"), set("1234"))
        sensor, why = "tm" if is_tm or (peek and _sixth_is_thermal(scene, places)) else "oli", landsat
    elif numbers == set("1234567") and peek and _sixth_is_thermal(scene, places):
        sensor, why = "tm", "its thermal B6"
    elif not numbers or numbers & {"8", "11"}:
        return "msi", ""
    else:
        sensor, why = "msi", "default"
    note = f"its band numbers are taken as those of {SENSORS[sensor].title}, by {why} (if not so: --sensor)"
    return sensor, note if numbers else ""


def _sixth_is_thermal(scene: Scene, places: Mapping[str, int]) -> bool:
    """Kelvin vary by a few hundredths of themselves, and reflectance by far more."""
    if not {"5", "6"} <= set(places) or not (sample := centre_sample(scene, [places["5"], places["6"]])).size:
        return False
    low, middle, high = np.percentile(sample, [10, 50, 90], axis=1)
    spread = (high - low) / np.maximum(np.abs(middle), 1e-9)
    return bool((150 < middle[1] < 350 and middle[0] < 2) or spread[1] < 0.2 * spread[0])


def _refuse_repeats(scene: Scene, sensor: str) -> None:
    """Dates that are taken for more bands of one scene would spoil one another."""
    statistic = re.compile(r"_(mean|median|min|max|std\w*|var\w*|p\d+)$")
    bands = naming.identify([band.name.removesuffix(f" {place}") for place, band in enumerate(scene.bands, 1)], sensor)
    roles = Counter(b.role for b in bands if b.spectral and b.role and not statistic.search(naming.words_of(b.name)))
    if len(repeated := [role for role, count in roles.items() if count > 1]) > 1:
        raise InputError(
            f"the bands of {scene.name} repeat ({', '.join(repeated[:3])}), as if it held several dates; "
            "put each date into its bands' names, as in 20230504_B04, or into a file of its own"
        )


def _as_image(scene: Scene, bands: Sequence[Band]) -> tuple[Band, ...]:
    """With nothing else to fill, a true-colour layer or an elevation model is the image. Classes never are."""
    names = [band.name for band in bands]
    if any(band.role in QUALITY_ROLES for band in bands):
        raise InputError(f"{scene.name} has no spectral band, only {', '.join(names)}; a cloud mask goes after --mask")
    is_picture = len(bands) == 3 and all(re.search("tci|visual", name, re.IGNORECASE) for name in names)
    roles = RGB if is_picture else [None] * len(bands)
    return tuple(replace(band, role=role, spectral=True) for band, role in zip(bands, roles, strict=True))


def _level(bands: Sequence[Band], product: str | None) -> str | None:
    roles = {band.role for band in bands}
    if any(band.name.upper().startswith("SR_") for band in bands):  # Collection 1 keeps its Level-1 identifier
        return "l2a"
    if product and PRODUCTS[product].scaling and PRODUCTS[product].level:
        return PRODUCTS[product].level
    if roles & {"cirrus", "scl", "nir09"}:
        return "l1c" if "cirrus" in roles else "l2a"
    return PRODUCTS[product].level if product else None


_YEAR, _CLOCK = r"(?P<year>(?:19|20)\d\d)", r"(?P<clock>[0-2]\d(?P<colon>[:_-]?)[0-5]\d(?P=colon)[0-5]\d)"
_MONTH_AND_DAY = r"(?P<month>[01]\d)(?P=dash)(?P<day>[0-3]\d)"
_TIMES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?<![a-z0-9])l[457]\d{{6,7}}_\d{{3}}{_YEAR}(?P<dash>){_MONTH_AND_DAY}",  # the oldest Landsat products
        rf"(?<![a-z0-9])l[cote][4578]\d{{6}}{_YEAR}(?P<ordinal>\d{{3}})[a-z]{{3}}",  # Landsat before the collections
        rf"(?:[._]a|doy|[._]t\w{{5}}[._]){_YEAR}(?P<ordinal>[0-3]\d\d)(?:t?{_CLOCK})?(?!\d)",  # MODIS and HLS
        rf"(?<!\d){_YEAR}(?P<dash>[-_./]?){_MONTH_AND_DAY}(?:[t_ -]?{_CLOCK})?(?!\d)",
    )
]


def time_in(text: str) -> np.datetime64 | None:
    """The first date in a name or tag: in seconds, UTC, if it has a time of day, and otherwise in days."""
    with suppress(ValueError):
        if (moment := datetime.fromisoformat(text)).tzinfo:
            return np.datetime64(moment.astimezone(UTC).replace(tzinfo=None), "s")
    text = re.sub(r"_OPER_MSI_\w+", "", text)  # these names hold the time of processing
    for parts in (found.groupdict() for pattern in _TIMES for found in pattern.finditer(text)):
        with suppress(ValueError):
            if ordinal := parts.get("ordinal"):
                day = np.datetime64(parts["year"], "D") + np.timedelta64(int(ordinal) - 1, "D")
            else:
                day = np.datetime64("{year}-{month}-{day}".format(**parts))
            clock = ":".join(re.findall(r"\d\d", parts.get("clock") or ""))
            return np.datetime64(f"{day}T{clock}") if "" < clock < "24" else day
    return None


def dated(scene: Scene, alone: bool = True) -> Scene:
    """With the time from its tags or names; or from its folder's, if it is `alone` there or needn't be."""
    if scene.date is not None:
        return scene
    tags = _tags(scene)
    clock = tags.get("SCENE_CENTER_TIME", "")
    texts = [f"{tags[key]} {clock}".strip() for key in _TIME_TAGS if key in tags]
    times = [time for text in (*texts, *_identifiers(scene)) if (time := time_in(text)) is not None]
    if times:  # a later source may add the time of day
        timed = (time for time in times if time.dtype != "M8[D]" and time.astype("M8[D]") == times[0].astype("M8[D]"))
        return replace(scene, date=next(timed, times[0]))
    path = Path(scene.location)
    is_folder = bool(scene.location) and path.is_dir()
    if is_folder and (time := folder_time(path)) is not None:
        return replace(scene, date=time)
    if (time := folder_time(path.parent)) is None or (alone and any(_other_scenes(path))):
        return scene
    return replace(scene, date=time).noting(f"its date, {time}, is taken from its folder's name")


def folder_time(folder: Path) -> np.datetime64 | None:
    """The time in a folder's name, or in its last three as in 2020/6/1."""
    time = time_in(folder.name)
    return time_in("-".join(part.zfill(2) for part in folder.parts[-3:] if part.isdigit())) if time is None else time


def _other_scenes(path: Path) -> Iterator[Path]:
    """A scene and its history in a folder that is named for the day of the work don't share that date."""
    for other in path.parent.iterdir() if path.exists() else [path.parent]:
        is_output = ".quality." in other.name or "_filled" in other.name or other.with_suffix(".quality.tif").exists()
        is_mask = naming.is_ancillary(other.stem) or "gap" in other.stem.lower()
        if other != path and other.suffix == path.suffix and not (is_output or is_mask):
            yield other


def split_dates(scene: Scene) -> list[Scene]:
    """A scene for each date that the bands' names hold, as Earth Engine's toBands() gives. Undated bands go to all."""
    groups: dict[np.datetime64 | None, list[int]] = defaultdict(list)
    for index, band in enumerate(scene.bands):
        groups[time_in(band.name)].append(index)
    shared = groups.pop(None, [])
    if len(groups) < 2:
        return [replace(scene, date=next(iter(groups))) if groups and scene.date is None else scene]
    scenes = []
    for time, indexes in groups.items():
        part = only(scene, *indexes, *shared)
        names = [naming.name_in(band.name) or _undated(band.name) for band in part.bands]
        described = (replace(band, description=name) for band, name in zip(part.metadata.bands, names, strict=True))
        scenes.append(
            replace(
                part,
                name=f"{scene.name} {time}",
                date=time,
                product=product_named(part.bands[0].name),
                bands=tuple(replace(band, name=name) for band, name in zip(part.bands, names, strict=True)),
                metadata=replace(part.metadata, bands=tuple(described)),
            )
        )
    return scenes


def _undated(name: str) -> str:
    return re.sub(r"(?:^|_)T\d\d[A-Z]{3}(?=_)", "", _TIMES[-1].sub("", name)).strip("_-. ")
