"""The files that one scene's windows are written to: the image, its quality file and any extra layers."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np

from msi_fill.grid import Grid
from msi_fill.io.destination import Destination
from msi_fill.io.geotiff import GeoTiff
from msi_fill.io.staging import Stage, writing
from msi_fill.result import QUALITY_LAYERS, Filled
from msi_fill.scene import Scene


class Writer:
    def __init__(
        self, destination: Destination, stage: Stage, scene: Scene, grid: Grid, bands: Sequence[int], threads: int
    ) -> None:
        self._destination, self._stage, self._grid, self._threads = destination, stage, grid, threads
        self._scene, self._bands = scene, list(bands)
        self._spectral = [place for place, index in enumerate(bands) if scene.bands[index].spectral]
        self._files: dict[Path, GeoTiff] = {}
        self._open = ExitStack()
        self.layers: dict[str, Path] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def add(self, filled: Filled) -> None:
        destination = self._destination
        with writing(destination.output):
            if not self._files:
                self._start()
            self._files[destination.output].write(filled.window, filled.values)
            self._write_mask(filled)
            self._files[destination.quality].write(filled.window, filled.quality)
            for name, values in filled.layers.items():
                if name not in self.layers:
                    self.layers[name] = destination.layer(name)
                    self._create(self.layers[name], len(values), values.dtype, np.nan)
                self._files[self.layers[name]].write(filled.window, values)

    def finish(self, tags: Mapping[str, str]) -> None:
        destination = self._destination
        with writing(destination.output):
            for path, file in self._files.items():
                has_classes = path == destination.quality or len(self._spectral) < len(self._bands)
                resampling = "nearest" if has_classes else "average"
                file.finish(tags, overviews=resampling if destination.cog else None)

    def _start(self) -> None:
        scene = self._scene
        image = self._create(self._destination.output, len(self._bands), scene.dtype, scene.nodata).dataset
        if scene.metadata is None:
            image.descriptions = [scene.bands[index].name for index in self._bands]
        else:
            scene.metadata.select(self._bands).write(image)
        quality = self._create(self._destination.quality, len(QUALITY_LAYERS), np.dtype("float32"), np.nan).dataset
        quality.descriptions = QUALITY_LAYERS

    def _create(self, path: Path, count: int, dtype: np.dtype, nodata: float | None) -> GeoTiff:
        file = GeoTiff(self._stage.path(path), self._grid, count, dtype, nodata, self._threads)
        self._files[path] = self._open.enter_context(file)
        return file

    def _write_mask(self, filled: Filled) -> None:
        """GeoTIFF stores one mask for all bands. Without nodata, it alone can mark a band that is left empty."""
        scene = self._scene
        had_mask = scene.metadata is not None and scene.metadata.has_stored_mask
        if scene.nodata is None or had_mask:
            valid = filled.valid[self._spectral or slice(None)]
            pixels = valid.all(axis=0) if scene.nodata is None else valid.any(axis=0)
            self._files[self._destination.output].write_mask(filled.window, np.asarray(pixels), always=had_mask)
