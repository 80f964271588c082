"""Where a scene's files go, which files they may replace, and naming them only once all are whole."""

import errno
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from msi_fill.core.naming import CUBE_SUFFIXES
from msi_fill.errors import OutputError

SIDECARS = (".aux.xml", ".ovr", ".msk")  # GDAL reads these as part of the raster that they are named after


class Stage:
    """A hidden folder beside the output, which this run alone writes in."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, final: Path) -> Path:
        """Where to write the file that will be `final`."""
        return self.folder / f"{final.name}.part"

    def publish(self, finals: list[Path], outdated: Iterable[Path]) -> None:
        """Move `outdated` away and `finals` into place, each in order. An exception puts everything back."""
        arriving = [
            (staged, Path(f"{final}{sidecar}"))
            for final in finals
            for sidecar in (*SIDECARS, "")
            if (staged := Path(f"{self.path(final)}{sidecar}")).exists()
        ]
        for staged, _ in arriving:
            for path in filter(Path.is_file, [staged, *staged.rglob("*")]):
                with path.open("rb+") as file:
                    os.fsync(file.fileno())  # or a power cut could leave the name without the bytes
        leaving = [(path, self.folder / f"{path.name}.old") for path in outdated]
        with ExitStack() as undo:
            for source, target in leaving + arriving:
                undo.callback(_move_back, target, source)
                source.replace(target)
            undo.pop_all()


@contextmanager
def claim(output: Path) -> Iterator[Stage]:
    """Reserve `output` for this run, which proves that it can be written. Leaves nothing but what is published."""
    folder = output.with_name(f".{output.name}.partial")
    with ExitStack() as cleanup:
        with writing(output):
            for parent in reversed([parent for parent in output.parents if not parent.exists()]):
                cleanup.callback(_remove_if_empty, parent)
            _lock(output, cleanup)
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            shutil.rmtree(folder, ignore_errors=True)  # what a killed run left
            folder.mkdir()
        yield Stage(folder)


@contextmanager
def writing(output: Path) -> Iterator[None]:
    """Turn the system's complaints into one line."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"can't write {output}: {error.strerror or error}; choose another place with -o") from error


def _lock(output: Path, cleanup: ExitStack) -> None:
    """The system frees this lock when its process dies, so a killed run blocks no other."""
    if any(parent.is_file() for parent in output.parents):
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    output.parent.mkdir(parents=True, exist_ok=True)
    path = output.with_name(f".{output.name}.lock")
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise OutputError(f"another run is writing {output}; wait for it, or choose another name with -o") from error
    cleanup.callback(lock.release)
    cleanup.callback(_remove_lock, path)


def _remove_lock(path: Path) -> None:
    """Safe while it is held: filelock won't lock a file that has been removed. On Windows it removes the file."""
    with suppress(OSError):
        path.unlink()


def _move_back(target: Path, source: Path) -> None:
    if not os.path.lexists(source):
        target.replace(source)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


REPORT_SUFFIX = ".report.html"
FileId = tuple[int, int]


def file_ids(paths: Iterable[Path]) -> frozenset[FileId]:
    """What the existing ones among these files are, whichever link or spelling leads to them."""
    return frozenset((status.st_dev, status.st_ino) for status in (path.stat() for path in paths if path.exists()))


def page_subject(path: Path) -> str | None:
    """What one of our pages says that it is about. None for any other file."""
    with suppress(OSError), path.open(errors="replace") as file:
        if found := re.search(r'<meta name="generator" content="msi-fill ([^"]*)">', file.read(1000)):
            return found[1]
    return None


def cube_tags(path: Path) -> dict[str, Any]:
    """A cube's own attributes; none if it can't be read."""
    import xarray as xr

    engine = {"engine": "zarr", "consolidated": True} if path.is_dir() else {"engine": "netcdf4"}
    with suppress(OSError, ValueError, KeyError), xr.open_dataset(path, decode_cf=False, **engine) as cube:  # type: ignore[arg-type]
        return dict(cube.attrs)
    return {}


@dataclass(frozen=True)
class Destination:
    """An output, and the companions that are named after it."""

    output: Path
    overwrite: bool = False
    cog: bool = False
    with_report: bool = False
    inputs: frozenset[FileId] = frozenset()  # never replaced
    with_picture: bool = False
    with_item: bool = False

    @property
    def is_zarr(self) -> bool:
        return self.output.suffix.lower() == ".zarr"

    def layer(self, name: str) -> Path:
        return self.output.with_suffix(f".{name}.tif")

    @property
    def quality(self) -> Path:
        return self.output if self.output.suffix.lower() in CUBE_SUFFIXES else self.layer("quality")

    @property
    def item(self) -> Path | None:
        return self.output.with_suffix(".json") if self.with_item else None

    @property
    def report(self) -> Path | None:
        return self.output.with_suffix(REPORT_SUFFIX) if self.with_report else None

    def companions(self, layers: Iterable[str] = ()) -> list[Path]:
        layers = dict.fromkeys([*layers, *["picture"] * self.with_picture])
        paths = [self.quality, *map(self.layer, layers), self.report, self.item]
        return [path for path in paths if path and path != self.output]

    def orphans(self) -> list[Path]:
        """The report of a refusal, which gives way to the next attempt."""
        report = self.output.with_suffix(REPORT_SUFFIX)
        return [report] if not self.output.exists() and page_subject(report) == "refusal" else []

    def paths(self, layers: Iterable[str] = ()) -> list[Path]:
        """In the order of publishing: the output comes last, so where it exists, the rest does."""
        return [*self.companions(layers), self.output]

    def is_input(self, path: Path) -> bool:
        return bool(file_ids([path, *(path.rglob("*") if self._is_store(path) else ())]) & self.inputs)

    def _is_store(self, path: Path) -> bool:
        """The only kind of folder that is ever replaced."""
        return (
            self.is_zarr and path == self.output and any((path / name).is_file() for name in (".zgroup", "zarr.json"))
        )

    def check(self, paths: Iterable[Path], replaceable: Iterable[Path]) -> None:
        """Refuse to write `paths` over an input or, unless told to, over a file that isn't `replaceable`."""
        for path in paths:
            if self.is_input(path):
                raise OutputError(f"{path} is an input and is never overwritten; choose another name with -o")
            if path.is_dir() and not self._is_store(path):
                raise OutputError(f"{path} is a folder; choose another name with -o")
            if os.path.lexists(path) and not self.overwrite and path not in replaceable:
                raise OutputError(f"{path} exists; pass --overwrite to replace it")

    def outdated(self, paths: Iterable[Path]) -> list[Path]:
        """Those of `paths` that exist, with the overviews and statistics that a GIS saved beside them."""
        candidates = [Path(f"{path}{sidecar}") for path in dict.fromkeys(paths) for sidecar in ("", *SIDECARS)]
        files = [path for path in candidates if os.path.lexists(path) and (self._is_store(path) or not path.is_dir())]
        return [path for path in files if not self.is_input(path)]
