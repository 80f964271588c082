"""Names for inputs and outputs: distinct, and free of the secrets that URLs carry."""

import glob
import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import TypeGuard
from urllib.parse import unquote

from msi_fill.errors import UsageError

Location = str | os.PathLike[str]
TIFF_SUFFIXES = (".tif", ".tiff")
CUBE_SUFFIXES = (".nc", ".zarr")
_URL = re.compile(r"""(?i)((?:https?|ftp|s3|gs|az)://?|://)(?:[^/\s]*@)?([^\s?#'"]*)(?:[?#][^\s'"]*[^\s'":;,)])?""")
_QUERY = re.compile(r"""\?[^\s'"]*=[^\s'"]*""")  # GDAL's messages may quote the end of a URL alone
_CURL_OPTIONS = re.compile(r"/vsicurl\?(?:\S*?&)?url=([^&\s]*)\S*")


def redact(text: str) -> str:
    """Drop the credentials and the query string of every URL in `text`, and escape bytes that aren't UTF-8."""
    text = re.sub("[\udc80-\udcff]", lambda match: f"%{ord(match[0]) & 255:X}", text)
    text = _CURL_OPTIONS.sub(lambda match: unquote(match[1]), text)
    return _QUERY.sub("", _URL.sub(r"\1\2", text))


def is_remote(location: str) -> bool:
    """A URL, or another of the addresses that only GDAL understands."""
    return bool(re.match(r"/vsi|[A-Za-z][\w+]+:", location)) and not os.path.lexists(location)


def is_on_network(location: str) -> bool:
    """Whether GDAL fetches it, also where it is a member of an archive or a variable of a container."""
    return bool(re.search(r"\b(https?|ftp|s3|gs|az|oss)://|/vsi(curl|s3|gs|az|adls|oss|swift)\w*[/?]", location))


def is_utf8(location: Location) -> bool:
    """Python keeps a file name's other bytes as lone surrogates."""
    return not re.search("[\ud800-\udfff]", os.fspath(location))


def is_local_path(value: object) -> TypeGuard[Location]:
    return isinstance(value, str | os.PathLike) and os.path.exists(value)


def is_pattern(location: str) -> bool:
    return not is_remote(location) and not os.path.lexists(location) and any(sign in location for sign in "*?[")


def expand(locations: Location | Iterable[Location] | None) -> list[str]:
    """Each location once, with `~` and patterns expanded, as Windows shells and job files don't."""
    found: dict[str, str] = {}
    for location in as_list(locations):
        matches = sorted(glob.glob(location, recursive=True)) if is_pattern(location) else []
        for match in matches or [location]:  # a pattern that matches nothing fails as a missing file does
            found.setdefault(_identity(match), match)
    return list(found.values())


def _identity(location: str) -> str:
    return location if is_remote(location) else os.path.abspath(location)


def as_list(locations: Location | Iterable[Location] | None) -> list[str]:
    several = [locations] if isinstance(locations, str | os.PathLike) else locations or ()
    return [os.path.expanduser(location) for location in several]


def _parts(location: str) -> tuple[str, ...]:
    return (PurePosixPath(unquote(redact(location))) if is_remote(location) else Path(os.path.abspath(location))).parts


def input_names(locations: Sequence[str]) -> list[str]:
    """File names, with as many folders as tell apart those that share one."""
    return _distinct(locations, [_parts(location)[-1] for location in locations], "/")


def _distinct(locations: Sequence[str], names: Sequence[str], separator: str) -> list[str]:
    namesakes = defaultdict(list)
    for index, name in enumerate(names):
        namesakes[name.casefold()].append(index)
    result = list(names)
    for group in namesakes.values():
        folders = [_parts(locations[index])[1:-1] for index in group]
        for depth in range(max(map(len, folders)) + 1):
            for index, folder in zip(group, folders, strict=True):
                result[index] = separator.join([*folder[max(0, len(folder) - depth) :], names[index]])
            if len({result[index].casefold() for index in group}) == len(group):
                break
        else:
            for index in group:
                result[index] = names[index]
    return _checksummed(locations, result)


def _checksummed(locations: Sequence[str], names: Sequence[str]) -> list[str]:
    """The last resort, for scene.tif and scene.jp2 in one folder."""
    uses = Counter(name.casefold() for name in names)
    keys = map(_identity, locations)
    return [
        name if uses[name.casefold()] == 1 else f"{name}_{zlib.crc32(os.fsencode(key)):08x}"
        for name, key in zip(names, keys, strict=True)
    ]


def _stem(location: str) -> str:
    name = _parts(location)[-1]
    return (name if os.path.isdir(location) else PurePosixPath(name).stem).removesuffix(".SAFE")


def output_paths(scenes: Sequence[str], output: Location | None) -> list[Path]:
    """One output for each scene: `output` itself, or NAME_filled.tif in that folder or beside the scene."""
    if output is not None and not is_utf8(output):
        raise UsageError(f"-o {redact(os.fspath(output))} isn't UTF-8, which GDAL can't write; choose another name")
    if output is None:
        folders = [Path() if is_remote(scene) else _parent(scene) for scene in scenes]
    elif _names_a_folder(os.path.expanduser(output), len(scenes)):
        folders = [Path(output).expanduser()] * len(scenes)
    else:
        return [Path(output).expanduser()]
    neighbours = defaultdict(list)
    for scene, folder in zip(scenes, folders, strict=True):
        neighbours[folder.resolve()].append(scene)
    stems: dict[str, str] = {}
    for group in neighbours.values():
        stems |= dict(zip(group, _distinct(group, [_stem(scene) for scene in group], "_"), strict=True))
    return [folder / f"{stems[scene]}_filled.tif" for scene, folder in zip(scenes, folders, strict=True)]


def _parent(scene: str) -> Path:
    return Path(scene).parent if Path(scene).name not in ("", "..") else Path(scene).resolve().parent


def _names_a_folder(output: str, scenes: int) -> bool:
    if is_remote(output):
        raise UsageError(f"-o {redact(output)}: outputs are written to local files; upload them afterwards")
    suffix = Path(output).suffix.lower()
    if suffix in CUBE_SUFFIXES:
        return False
    if os.path.isdir(output) or output.endswith(("/", os.sep)) or not suffix:
        return True
    if suffix in TIFF_SUFFIXES and scenes > 1:
        raise UsageError(
            f"-o {output} is one file, for {scenes} scenes or dates; "
            "give a folder or a cube (.nc, .zarr), and --history for each history"
        )
    if suffix not in TIFF_SUFFIXES and scenes == 1:
        raise UsageError(f"-o {output}: end it in .tif for a GeoTIFF, .nc or .zarr for a cube, or / for a folder")
    return scenes > 1
