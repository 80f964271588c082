"""How an output was made, in its MSI_FILL_* tags and its STAC Item, and whether a rerun would make the same."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.warp import transform_bounds, transform_geom

from msi_fill import __version__, methods
from msi_fill.core.grid import LON_LAT, Window
from msi_fill.core.naming import CUBE_SUFFIXES, is_local_path, is_utf8, redact
from msi_fill.core.result import FORMAT, Summary
from msi_fill.core.scene import Scene
from msi_fill.errors import InputError, OutputError
from msi_fill.options import Options
from msi_fill.output.publish import Destination, cube_tags
from msi_fill.sources import as_gdal_reads, remote
from msi_fill.sources.raster import open_dataset

PREFIX = "MSI_FILL_"
HASHED_BYTES = 64 << 20  # a larger file is known by its size and time
# These never change a pixel, or only by choosing the inputs, which are recorded themselves.
IDLE_OPTIONS = ("workers", "scheduler", "quiet", "catalog", "collection", "dates")
_EXTENSIONS = ("eo", "raster", "projection", "processing")

# Format 1 recorded every option, where format 2 leaves out those at their defaults. The rest were None or False.
_DIFFUSION_1 = {"mask_content": "history", "prompt": "a cloud-free satellite image", "negative_prompt": "", "steps": 20}
_DIFFUSION_1 |= {"enlarge": 2, "model": "stable-diffusion-v1-5/stable-diffusion-inpainting", "precision": "float32"}
_DEFAULTS_1: dict[str, dict[str, Any]] = {
    "": {"method": ["internal"], "seed": 0, "device": "auto"},
    "internal": {"steps": 700, "width": 96, "rate": 0.008},
    "dip": {"steps": 4000, "rate": 0.02, "standardise": True},
    "sd-inpaint": {**_DIFFUSION_1, "guidance": 1},
    "edge-guided": {**_DIFFUSION_1, "guidance": 7.5, "edge_scale": 0.5}
    | {"controlnet": "lllyasviel/sd-controlnet-hed", "hed": "lllyasviel/Annotators"},
    "adafill": {"steps": 800, "rate": 0.002, "batch": 8, "crop": 64, "history": True, "flips": True, "decay": True},
}


@dataclass(frozen=True)
class Recipe:
    """Everything that decides an output. Inputs are given by their fingerprints."""

    scene: str
    mask: str | None
    histories: list[str]  # those offered
    options: dict[str, str]  # a digest of each that isn't at its default
    # Gives the fingerprints of the inputs that 0.1.0 would have used, by those that they had then. It is not stored.
    from_format_1: Callable[[], Mapping[str, str]] = field(default=dict, compare=False, repr=False)


def option_digests(options: Options, cog: bool) -> dict[str, str]:
    """Defaults are left out, so that naming one changes nothing, and neither does a release that adds an option."""
    stages = methods.stages(*options.stages)
    values = vars(options) | {"cog": cog, "method": list(stages)} | methods.all_settings(*options.stages)
    defaults = _defaults(options) | {"cog": False}
    for stage, method in stages.items():
        defaults |= {f"{stage}.{name}": value for name, value in _defaults(method).items()}
    changed = _changed(values, defaults, but=(*IDLE_OPTIONS, "lift", "set"))
    return {name: _digest(_spelling(value)) for name, value in changed.items()}


def _defaults(settings: Any) -> dict[str, Any]:
    return {each.name: each.default for each in fields(settings)} if is_dataclass(settings) else {}


def _changed(values: Mapping[str, Any], defaults: Mapping[str, Any], but: Sequence[str]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if name not in but and _spelling(value) != _spelling(defaults.get(name))
    }


@dataclass(frozen=True)
class Record:
    """What an output remembers of the run that made it."""

    recipe: Recipe
    used: list[str]  # fingerprints of the histories
    layers: list[str]
    report: bool
    format: int = FORMAT

    def migrated(self, today: Recipe) -> "Record":
        """The record as today's format would have it."""
        if self.format == FORMAT:
            return self
        old, prints = self.recipe, today.from_format_1()

        def known(fingerprints: Iterable[str]) -> list[str]:
            return [prints.get(each, each) for each in fingerprints]

        def is_default(name: str, digest: str) -> bool:
            stage, _, key = name.rpartition(".")
            table = _DEFAULTS_1.get(stage, {})
            return digest in (_digest(_spelling(value)) for value in ([table[key]] if key in table else [None, False]))

        options = {n: digest for n, digest in old.options.items() if n in today.options or not is_default(n, digest)}
        # That release kept its histories in another order, and never let the scenes of a batch help each other.
        same = set(known(old.histories)) == set(today.histories) & set(prints.values())
        histories = today.histories if same else known(old.histories)
        recipe = Recipe(known([old.scene])[0], old.mask and known([old.mask])[0], histories, options)
        return replace(self, recipe=recipe, used=known(self.used))

    def difference(self, recipe: Recipe) -> str | None:
        """Why `recipe` must give another result. New histories may or may not: only a survey tells."""
        if recipe.scene != self.recipe.scene:
            return "from another scene"
        if recipe.mask != self.recipe.mask:
            return "with another mask"
        if changed := sorted({name for name, _ in recipe.options.items() ^ self.recipe.options.items()}):
            return f"with other settings ({', '.join(changed)})"
        return None if set(self.used) <= set(recipe.histories) else "with other histories"


def tags(summary: Summary, record: Record, mask: Scene | None, options: Options) -> dict[str, str]:
    facts = summary.to_dict()
    chosen = _changed(vars(options), _defaults(options), but=("workers", "scheduler", "quiet", "method", "set", "seed"))
    recipe = {each.name: getattr(record.recipe, each.name) for each in fields(Recipe) if each.compare}
    if "aoi" in chosen and len(str(chosen["aoi"])) > 256:  # the output's grid tells the area
        chosen["aoi"] = "a geometry"
    values = {name.upper().removeprefix(PREFIX): value for name, value in summary.tags.items()} | {
        "FORMAT": FORMAT,
        "VERSION": __version__,
        "METHOD": summary.method,
        "SETTINGS": without_folders(summary.settings),
        "OPTIONS": without_folders(chosen),
        "SEED": summary.seed,
        "SCENE": summary.scene,
        "HISTORIES": summary.histories,
        "MASK": mask and mask.name,
        "COUNTS": facts["counts"],
        "SELF_CHECK": facts["self_check"],
        "BANDS": facts["bands"],
        "TIME": summary.time,
        "NOTES": summary.notes,
        "WARNINGS": summary.warnings,
        "RECORD": {"recipe": recipe, "used": record.used, "layers": record.layers, "report": record.report},
    }
    return {
        PREFIX + name: redact(value) if isinstance(value, str) else to_json(value)
        for name, value in values.items()
        if value is not None
    }


def stac_item(written: Path, destination: Destination, scene: Scene, summary: Summary) -> str:
    """The JSON of the Item that describes the GeoTIFF now at `written`, for a scene that came from an Item."""
    import pystac

    inherited, time = scene.metadata.item, summary.time and np.datetime64(summary.time, "s").item()
    with open_dataset(written) as dataset:
        west, south, east, north = dataset.bounds
        ring = [(west, south), (east, south), (east, north), (west, north), (west, south)]
        outline = dataset.crs and transform_geom(dataset.crs, LON_LAT, {"type": "Polygon", "coordinates": [ring]})
        box = dataset.crs and list(transform_bounds(dataset.crs, LON_LAT, *dataset.bounds))
        grid = {"proj:epsg": dataset.crs and dataset.crs.to_epsg(), "proj:shape": dataset.shape}
        grid |= {"proj:transform": dataset.transform[:6]}
        nodata = dataset.nodata if dataset.nodata is None or math.isfinite(dataset.nodata) else str(dataset.nodata)
        stored = {"data_type": dataset.dtypes[0]} | ({} if nodata is None else {"nodata": nodata})
        values = [stored | {"scale": a, "offset": b} for a, b in zip(dataset.scales, dataset.offsets, strict=True)]
    roles = [band.spectral and band.role and re.sub(r"(?<=rededge)\d", "", band.role) for band in summary.bands]
    names = [{"name": b.name} | ({"common_name": r} if r else {}) for b, r in zip(summary.bands, roles, strict=True)]
    made = {"processing:software": {"msi-fill": __version__}, "processing:lineage": f"{summary.scene}, gaps filled"}
    item = pystac.Item(
        destination.output.stem,
        outline or None,
        box or None,
        time or datetime.now(UTC),  # STAC needs one
        inherited["properties"] | grid | made,
        stac_extensions=[f"https://stac-extensions.github.io/{name}/v1.1.0/schema.json" for name in _EXTENSIONS],
    )
    kind = pystac.MediaType.COG if destination.cog else pystac.MediaType.GEOTIFF
    bands = {"eo:bands": names, "raster:bands": values}
    item.add_asset("data", pystac.Asset(f"./{destination.output.name}", None, None, kind, ["data"], bands))
    item.add_asset("quality", pystac.Asset(f"./{destination.quality.name}", None, None, kind, ["metadata"]))
    if inherited["derived_from"]:
        item.add_link(pystac.Link("derived_from", inherited["derived_from"], pystac.MediaType.GEOJSON))
    return to_json(item.to_dict(include_self_link=False, transform_hrefs=False))


def without_folders(values: Mapping[str, Any]) -> dict[str, Any]:
    """Outputs get passed around, and a path tells of its owner."""
    return {key: Path(value).name if is_local_path(value) else value for key, value in values.items()}


def to_json(value: Any) -> str:
    """Strict JSON on one line, without secrets."""
    return json.dumps(_plain(value))


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {redact(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int) else redact(str(value))


def _read_tags(path: str | Path) -> dict[str, str]:
    if not is_utf8(path) or not (os.path.isfile(path) or os.path.isdir(path)):
        return {}
    if Path(path).suffix.lower() in CUBE_SUFFIXES:
        return cube_tags(Path(path))
    try:
        with open_dataset(path, driver="GTiff") as dataset:
            return dataset.tags()
    except rasterio.RasterioIOError:
        return {}


def is_ours(path: str | Path) -> bool:
    return f"{PREFIX}VERSION" in _read_tags(path)


def read_record(path: Path) -> Record | None:
    """None unless the file is ours, and in a format that this release knows."""
    found = _read_tags(path)
    if found.get(f"{PREFIX}FORMAT") not in ("1", str(FORMAT)):
        return None
    try:
        values = json.loads(found[f"{PREFIX}RECORD"])
        record = Record(**values | {"recipe": Recipe(**values["recipe"]), "format": int(found[f"{PREFIX}FORMAT"])})
        return record if all(map(str.isidentifier, record.layers)) else None  # they become file names
    except (KeyError, TypeError, ValueError):
        return None


class Ledger:
    """A run's inputs: each one's fingerprint, worked out once, and the state of its files when it was opened."""

    def __init__(self) -> None:
        self._prints: dict[tuple[int, Window | None], tuple[Scene, str | None]] = {}  # a held scene keeps its id
        self._states: dict[tuple[Path, ...], list] = {}
        self._hashes = cache(lambda files: sorted(map(_file_print, set(map(Path.resolve, files)))))  # cubes share them

    def fingerprint(self, scene: Scene, area: Callable[[], Window]) -> str:
        """Changes when the scene does, but not when it is moved or its URL is signed afresh.

        Where nothing else tells whether a remote file has changed, the `area` that the run uses is read.
        """
        return self._print(scene, None) or str(self._print(scene, area()))

    def _print(self, scene: Scene, area: Window | None) -> str | None:
        if (id(scene), area) not in self._prints:
            content = [_pixel_print(scene, tile) for tile in area.tiles(1024)] if area else self._versions(scene)
            self._prints[id(scene), area] = (
                scene,
                _digest([_layout(scene), str(scene.date), content]) if content else None,
            )
        return self._prints[id(scene), area][1]

    def _versions(self, scene: Scene) -> list[str]:
        """Of its local and remote files; none unless all are known."""
        bands = [band for part in (scene, scene.layer) if part and part.metadata for band in part.metadata.bands]
        rasters = dict.fromkeys(band.file for band in bands if band.file and band.file.urls)
        versions = remote.gather(lambda raster: raster.version(), rasters)
        digests = [hashlib.sha256(version.encode()).hexdigest() for version in versions if version]
        return self._hashes(_data_files(scene, scene.layer)) + digests if all(versions) else []

    @staticmethod
    def joined(fingerprints: Sequence[str]) -> str:
        return _digest(fingerprints)

    def by_format_1(self, scenes: Mapping[str, Scene]) -> dict[str, str]:
        """Today's fingerprints, by those that format 1 gave the same scenes."""

        def former(scene: Scene) -> str:
            if files := _data_files(scene):
                return _digest([_layout(scene), self._hashes(files)])
            middle = Window(0, 0, 64, 64).moved(scene.grid.height // 2, scene.grid.width // 2)
            return _digest([_layout(scene), scene.name, _pixel_print(scene, middle.clipped(scene.grid.window))])

        return {former(as_gdal_reads(scene)): today for today, scene in scenes.items()}

    def watch(self, scene: Scene) -> None:
        if (files := _data_files(scene, scene.layer)) not in self._states:
            self._states[files] = list(map(_state, files))

    def check(self, scenes: Iterable[Scene]) -> None:
        """Refuse a result that may mix two versions of a file, or be recorded under the wrong one."""
        for files, scene in {_data_files(scene, scene.layer): scene for scene in scenes}.items():
            if list(map(_state, files)) != self._states.get(files):
                raise InputError(f"{scene.name} changed while it was being read; run again once nothing writes to it")


def _layout(scene: Scene) -> list[Any]:
    grid, bands = scene.grid, [(band.name, *band.scaling) for band in scene.bands]
    return [grid.height, grid.width, grid.transform[:6], bands, str(scene.nodata)]


def _pixel_print(scene: Scene, window: Window) -> str:
    return hashlib.sha256(scene.read(window).values.tobytes()).hexdigest()


def _data_files(*scenes: Scene | None) -> tuple[Path, ...]:
    """A GIS adds statistics and overviews to files that it only shows. What else sidecars hold is in the layout."""
    files = (path for scene in scenes if scene for path in scene.files)
    return tuple(path for path in files if not path.name.endswith((".aux.xml", ".ovr")))


def _state(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _file_print(path: Path) -> str:
    status = path.stat()
    if status.st_size > HASHED_BYTES or not path.is_file():
        return f"{status.st_size} {status.st_mtime_ns}"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _spelling(value: Any) -> Any:
    """One form for a value, whether it was typed, read from a job file or passed from Python."""
    if isinstance(value, list | tuple | np.ndarray):
        return ",".join(str(_spelling(item)) for item in value)
    if isinstance(value, Mapping):
        return {key: _spelling(item) for key, item in sorted(value.items())}
    if is_local_path(value) and os.path.isfile(value):
        return _file_print(Path(value))
    if is_local_path(value) and len(Path(value).parts) > 1:
        return os.path.realpath(value)
    try:
        return repr(float(value))
    except (TypeError, ValueError):
        return str(getattr(value, "__geo_interface__", value))


def _digest(value: Any) -> str:
    return hashlib.sha256(to_json(value).encode()).hexdigest()[:16]


def kept_record(destination: Destination, recipe: Recipe) -> Record | None:
    """The record of an output that must be kept, if there is one. Refuses one that `recipe` can't have made."""
    destination.check(destination.paths(), replaceable=destination.paths())
    if destination.overwrite or not os.path.lexists(destination.output):
        return None
    record = read_record(destination.output)
    if record is None:
        raise _exists(destination, "has no record of how it was made")
    record = record.migrated(recipe)
    if difference := record.difference(recipe):
        raise _exists(destination, f"was made {difference}")
    if missing := [path.name for path in destination.paths(record.layers) if not path.exists()]:
        raise _exists(destination, f"{missing[0]} does not")
    return record


def check_histories(destination: Destination, kept: Record, used: Sequence[str]) -> None:
    if sorted(used) != sorted(kept.used):
        raise _exists(destination, "was made with other histories")


def old_companions(destination: Destination, recipe: Recipe) -> list[Path]:
    """The companions of an earlier output, which go with it.

    Without --overwrite, only those of this very recipe: a run that is killed while it names its files leaves them.
    """
    record = read_record(destination.quality)
    if record is None or not (destination.overwrite or record.migrated(recipe).recipe == recipe):
        return []
    return replace(destination, with_report=record.report).companions(record.layers)


def _exists(destination: Destination, why: str) -> OutputError:
    return OutputError(f"{destination.output} exists and {why}; pass --overwrite to replace it")
