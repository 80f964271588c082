"""Large inputs for timing, mirrored out from a small case."""

import warnings
from pathlib import Path

import numpy as np
import rasterio
from rasterio.windows import Window

from msi_fill.output.geotiff import creation_options

CLOUD = 9000
ROWS = 1024


def make_inputs(case: Path, mask: Path, size: int, cover: int, cache: Path, tile_size: int) -> tuple[list[Path], float]:
    """The paths of a scene, its history and its mask, made on first use; and the share of gaps."""
    folder = cache / f"{case.resolve().name}-{mask.stem}-{size}"
    folder.mkdir(parents=True, exist_ok=True)
    scene, history, gap = folder / f"scene-{cover}.tif", folder / "history.tif", folder / f"mask-{cover}.tif"
    if not history.exists():
        _mirror(case / "history-1.tif", history, size)
    if not (scene.exists() and gap.exists()):
        hidden = _gaps(mask, size, cover / 100, tile_size)
        _mirror(case / "truth.tif", scene, size, hidden)
        with rasterio.open(scene) as source, _create(gap, source, size, 1, "uint8") as target:
            target.write(hidden.view(np.uint8), 1)
        _part(gap).replace(gap)
    with rasterio.open(gap) as source:
        return [scene, history, gap], float(source.read(1).mean())


def make_series(place: Path, first: str, dates: int, size: int, cache: Path) -> Path:
    """A folder with `scenes` and `masks`. Past twelve dates they come round again, 140 days later each time."""
    folder = cache / f"{place.resolve().name}-{first}-{dates}-{size}"
    for kind in ("scenes", "masks"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
        paths = [path for path in sorted((place / kind).glob("*.tif")) if path.stem >= first][:12]
        for index in range(dates):
            small = paths[index % 12]
            large = folder / kind / f"{np.datetime64(small.stem) + np.timedelta64(140 * (index // 12), 'D')}.tif"
            if not large.exists():
                _mirror(small, large, size)
    return folder


def _gaps(mask: Path, size: int, cover: float, tile_size: int) -> np.ndarray:
    """The mask is stretched over a full tile; a smaller scene takes the square whose cover is nearest."""
    with warnings.catch_warnings(action="ignore"), rasterio.open(mask) as source:
        tile = source.read(1, out_shape=(tile_size, tile_size)) > 0
    corners = np.unique(np.linspace(0, tile_size - size, 40).astype(int))
    squares = [tile[top : top + size, left : left + size] for top in corners for left in corners]
    step = max(1, size // 256)
    return min(squares, key=lambda square: abs(square[::step, ::step].mean() - cover)).copy()


def _mirror(small: Path, large: Path, size: int, hidden: np.ndarray | None = None) -> None:
    with rasterio.open(small) as source, _create(large, source, size, source.count, source.dtypes[0]) as target:
        values, target.descriptions = source.read(), source.descriptions
        rows, columns = (np.pad(np.arange(n), (0, max(0, size - n)), "symmetric")[:size] for n in source.shape)
        for top in range(0, size, ROWS):
            strip = values[:, rows[top : top + ROWS]].take(columns, axis=2)
            if hidden is not None:
                # Bright as a cloud, and textured, so that it is as slow to decode as one.
                strip = np.where(hidden[top : top + ROWS], CLOUD - strip // 4, strip)
            target.write(strip, window=Window(0, top, size, strip.shape[1]))
    _part(large).replace(large)


def _create(path: Path, like: rasterio.DatasetReader, size: int, count: int, dtype: str) -> rasterio.io.DatasetWriter:
    grid = {"height": size, "width": size, "crs": like.crs, "transform": like.transform}
    return rasterio.open(_part(path), "w", count=count, dtype=dtype, **grid, **creation_options(np.dtype(dtype), 2))


def _part(path: Path) -> Path:
    return path.with_suffix(".part")
