"""Working out what a source holds from its names: its bands, sensor, level and date."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np

from msi_fill.core import bands as naming
from msi_fill.core.bands import QUALITY_ROLES, RGB, Band
from msi_fill.core.scene import Scene
from msi_fill.errors import InputError
from msi_fill.options import Options
from msi_fill.sources.layers import UnderAlpha

L1C = ("B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B10", "B11", "B12")
L2A = tuple(name for name in L1C if name != "B10")
_BY_COUNT = {
    13: L1C,
    12: L2A,
    10: tuple(name for name in L2A if name not in ("B01", "B09")),
    4: ("B02", "B03", "B04", "B08"),
}
# Orders that come from sorting file names, told apart by where the nearly black cirrus band lies.
_SORTED_L1C = (sorted(L1C), sorted(L1C, key=lambda name: name.replace("B0", "B")))
_DATE_TAGS = ("PRODUCT_START_TIME", "DATE", "DATETIME", "DATE_ACQUIRED", "ACQUISITION_DATE", "SENSING_TIME")


def describe(
    scene: Scene,
    given: Sequence[str] | None,
    *,
    sensor: Any = None,
    history: bool = False,
    hint: str = "",
    peek: bool = True,
) -> Scene:
    """Give a freshly opened scene's bands their roles.

    The source's own names come first, then the `given` ones, then a guess from the count, for which a few pixels are
    read if `peek` allows. Given names of another count are an error for a scene, and don't apply to a `history`.
    """
    hint = f"{scene.name} {hint}"
    names = _names(scene, naming.split_names(given or ()), history, peek)
    sensor = naming.sensor_of(names, hint, scene.grid.pixel_size)
    identified = naming.identify(_distinct(names), sensor)
    if not any(band.spectral for band in identified):
        identified = _as_image(scene, identified)
    bands = tuple(
        replace(new, scale=old.scale, offset=old.offset) for new, old in zip(identified, scene.bands, strict=True)
    )
    alphas = [index for index, band in enumerate(bands) if band.name.lower() == "alpha"]
    pixels = UnderAlpha(scene.pixels, alphas[0]) if alphas else scene.pixels
    level = scene.level or _level(bands, hint)
    date = scene.date if scene.date is not None else _date(scene)
    return replace(scene, bands=bands, pixels=pixels, sensor=sensor, level=level, date=date)


def describe_mask(mask: Scene, options: Options | None = None) -> Scene:
    names = [band.name for band in mask.bands]
    return replace(mask, bands=naming.identify(_distinct([_named_by_file(mask)] if names == [""] else names)))


def _named_by_file(scene: Scene) -> str:
    return naming.name_in(PurePath(scene.name).stem) or "" if scene.metadata else ""


def _names(scene: Scene, given: list[str], history: bool, peek: bool) -> list[str]:
    own = [band.name for band in scene.bands]
    layers = [index for index, name in enumerate(own) if name.lower() != "alpha"]
    if any(re.fullmatch(r"band[ _]?8a", name, re.IGNORECASE) for name in own):  # then Band 4 is no mere position
        own = [re.sub(r"^band[ _]?", "B", name, flags=re.IGNORECASE) for name in own]
    names = [own[index] for index in layers]
    if any(map(naming.is_known, names)) and not _merely_counts(names):
        return own
    if len(given) == len(own):
        return given
    if given and len(given) != len(layers) and not history:
        raise InputError(f"--bands gives {len(given)} names, but {scene.name} has {len(own)} bands")
    if len(given) != len(layers):
        nameless = all(re.fullmatch(r"[a-z]*[ _.-]*\d*", name, re.IGNORECASE) for name in names)
        nameless = nameless and len({re.sub(r"\d+", "", name) for name in names}) == 1
        given = list(_guess(scene, layers, peek) or names) if nameless else names
    renamed = dict(zip(layers, given, strict=True))
    return [renamed.get(index, name) for index, name in enumerate(own)]


def _merely_counts(names: Sequence[str]) -> bool:
    """b1, b2, b3 and so on, in a number that is no satellite's run of bands, is how some programs say "no names"."""
    counting = [f"b{number}" for number in range(1, len(names) + 1)]
    return len(names) in (3, 4, 10, 13) and [name.lower() for name in names] == counting


def _guess(scene: Scene, layers: list[int], peek: bool) -> Sequence[str] | None:
    if len(layers) == 1:
        return [_named_by_file(scene) or scene.bands[layers[0]].name]
    if len(layers) == 3 and scene.dtype == np.uint8:
        return RGB
    if len(layers) in (11, 13, 14) and peek:
        sample = centre_sample(scene, layers)
        if sample.size and np.isin(sample[-1], range(12)).all() and np.median(sample[:-1]) != np.median(sample[-1]):
            rest = _BY_COUNT.get(len(layers) - 1, ())
            return (*rest, "SCL")
        if sample.size and len(layers) == 13:
            levels = np.median(sample, axis=1)
            for order in _SORTED_L1C:
                if _is_cirrus(levels, order.index("B10")):
                    return order
    return _BY_COUNT.get(len(layers))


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


def _as_image(scene: Scene, bands: Sequence[Band]) -> tuple[Band, ...]:
    """With nothing else to fill, a true-colour layer or an elevation model is the image. Classes never are."""
    names = [band.name for band in bands]
    if any(band.role in QUALITY_ROLES for band in bands):
        raise InputError(f"{scene.name} has no spectral band, only {', '.join(names)}; a cloud mask goes after --mask")
    is_picture = len(bands) == 3 and all(re.search("tci|visual", name, re.IGNORECASE) for name in names)
    return tuple(map(Band, names, RGB) if is_picture else map(Band, names))


def _level(bands: Sequence[Band], hint: str) -> str | None:
    roles = {band.role for band in bands}
    if "cirrus" in roles:
        return "l1c"
    if "scl" in roles or "nir09" in roles or any(band.name.upper().startswith("SR_") for band in bands):
        return "l2a"
    if re.search(r"MSIL2A|_L2S[PR]_", hint):
        return "l2a"
    return "l1c" if re.search(r"MSIL1C|_L1(TP|GT|GS)_", hint) else None


def _date(scene: Scene) -> np.datetime64 | None:
    tags = {key.upper(): text for key, text in scene.metadata.tags.get(None, {}).items()} if scene.metadata else {}
    for text in (*(tags.get(key, "") for key in _DATE_TAGS), scene.name):
        if found := re.search(r"(?<!\d)((?:19|20)\d\d)-?([01]\d)-?([0-3]\d)(?!\d)", text):
            with suppress(ValueError):
                return np.datetime64("-".join(found.groups()))
    return None
