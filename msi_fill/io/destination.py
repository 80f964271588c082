"""Where a scene's files go, and which existing files they may replace."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from msi_fill.errors import OutputError
from msi_fill.io.staging import SIDECARS

REPORT_SUFFIX = ".report.html"
FileId = tuple[int, int]


def file_ids(paths: Iterable[Path]) -> frozenset[FileId]:
    """What the existing ones among these files are, whichever link or spelling leads to them."""
    return frozenset((status.st_dev, status.st_ino) for status in (path.stat() for path in paths if path.exists()))


@dataclass(frozen=True)
class Destination:
    output: Path
    overwrite: bool = False
    cog: bool = False
    with_report: bool = False
    inputs: frozenset[FileId] = frozenset()  # never replaced

    def layer(self, name: str) -> Path:
        return self.output.with_suffix(f".{name}.tif")

    @property
    def quality(self) -> Path:
        return self.layer("quality")

    @property
    def report(self) -> Path | None:
        return self.output.with_suffix(REPORT_SUFFIX) if self.with_report else None

    def companions(self, layers: Iterable[str] = ()) -> list[Path]:
        return [self.quality, *map(self.layer, layers), *filter(None, [self.report])]

    def paths(self, layers: Iterable[str] = ()) -> list[Path]:
        """In the order of publishing: the output comes last, so where it exists, the rest does."""
        return [*self.companions(layers), self.output]

    def is_input(self, path: Path) -> bool:
        return bool(file_ids([path]) & self.inputs)

    def check(self, paths: Iterable[Path], replaceable: Iterable[Path]) -> None:
        """Refuse to write `paths` over an input or, unless told to, over a file that isn't `replaceable`."""
        for path in paths:
            if self.is_input(path):
                raise OutputError(f"{path} is an input and is never overwritten; choose another name with -o")
            if path.is_dir():
                raise OutputError(f"{path} is a folder; choose another name with -o")
            if os.path.lexists(path) and not self.overwrite and path not in replaceable:
                raise OutputError(f"{path} exists; pass --overwrite to replace it")

    def outdated(self, paths: Iterable[Path]) -> list[Path]:
        """Those of `paths` that exist, with the overviews and statistics that a GIS saved beside them."""
        candidates = [Path(f"{path}{sidecar}") for path in dict.fromkeys(paths) for sidecar in ("", *SIDECARS)]
        return [path for path in candidates if os.path.lexists(path) and not path.is_dir() and not self.is_input(path)]
