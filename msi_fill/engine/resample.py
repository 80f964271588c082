"""Making one cube of a series: one encoding, one date for each overpass, and regular steps."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from msi_fill.core.grid import Window
from msi_fill.core.patch import LEAST_CLEAR
from msi_fill.core.scene import Block, Pixels, Scene
from msi_fill.core.series import OVERPASS, Acquisition, Series, Target, helpers
from msi_fill.engine.executor import Executor
from msi_fill.engine.prepare import Date, prepare, probe_windows
from msi_fill.engine.request import MOST_DATES, Request
from msi_fill.errors import InputError, MsiFillError, TooCloudyError, UsageError
from msi_fill.options import Options
from msi_fill.sources.align import GridMap, resample
from msi_fill.sources.layers import empty_value
from msi_fill.sources.masks import DECODED

Dates = dict[int, Date]


def check(series: Series, options: Options) -> None:
    """Refuse what can't be put on a time axis."""
    for target in series.targets:
        if (scene := series.acquisitions[target.date].scene).date is None:
            raise InputError(f"{scene.name} has no date; give it one in its name (2023-05-21), a DATE tag or `time`")
    if options.resamples:
        times = [series.acquisitions[target.date].scene.date for target in series.targets]
        steps(options, min(times), max(times))  # type: ignore[type-var]


def on_whole_grid(series: Series, options: Options) -> Series:
    """The series with its first target's grid grown over the neighbouring tiles of the same overpasses."""
    first, scenes = series.template, [series.acquisitions[target.date].scene for target in series.targets]
    times = np.array([scene.date for scene in scenes if scene.grid == first.grid], "M8[s]")
    extent = first.grid.window
    for grid in {s.grid for s in scenes if s.grid != first.grid and (abs(times - s.date) <= OVERPASS).any()}:
        # A tile of the next zone mostly shows the same ground at an angle, and would only add empty corners.
        if grid.is_on_earth and first.grid.is_on_earth and (grid.crs == first.grid.crs or options.aoi is not None):
            corners = GridMap(first.grid, grid).places(*np.array([[0, grid.width] * 2, [0, 0, *[grid.height] * 2]]))
            columns, rows = np.rint(corners).astype(int).tolist()
            tile = Window(min(rows), min(columns), max(rows), max(columns))
            if not tile.grown(1).clipped(first.grid.window).is_empty:
                extent = extent.joined(tile)
    acquisitions, index = list(series.acquisitions), series.targets[0].date
    acquisitions[index] = replace(acquisitions[index], scene=resample(first, first.grid.crop(extent)))
    return replace(series, acquisitions=acquisitions)


def steps(options: Options, first: Any = None, last: Any = None) -> np.ndarray:
    """The times to write: those of `at`, or else `every` step from the day of `first` to that of `last`."""
    import pandas as pd  # slow to import

    try:
        if options.at is None:
            option = f"--every {options.every}"
            times = pd.date_range(pd.Timestamp(first).normalize(), pd.Timestamp(last).normalize(), freq=options.every)
        else:
            option = f"--at {options.at}"
            given = options.at.split(",") if isinstance(options.at, str) else np.ravel(options.at)
            texts = [str(time).strip() for time in given]  # as text, 20230521 is a day and no count of nanoseconds
            times = pd.to_datetime(texts, format="ISO8601", utc=True).tz_localize(None).sort_values()
    except (TypeError, ValueError, ZeroDivisionError):
        example = "a pandas frequency such as 10D or MS" if options.at is None else "dates such as 2023-05-21"
        raise UsageError(f"{option}: give {example}") from None
    if not len(times) or times.hasnans:
        raise UsageError(f"{option} names no date of this series")
    if times.normalize().has_duplicates or len(times) > MOST_DATES:
        raise UsageError(f"{option}: at most one step a day, and {MOST_DATES} in all, can be written")
    return times.values.astype("M8[ns]")


def merge_overpasses(
    request: Request, series: Series, dates: Dates, problems: Mapping[int, MsiFillError]
) -> tuple[Series, Dates]:
    """The targets in time order, one for each overpass, and all in the commonest encoding among them."""
    usable = sorted((t.date for t in series.targets if t.date in dates), key=lambda index: dates[index].scene.date)  # type: ignore[arg-type, return-value]
    if not usable:
        raise problems[series.targets[0].date]
    commonest = Counter(_encoding(dates[index]) for index in usable).most_common(1)[0][0]
    template = next(dates[index] for index in usable if _encoding(dates[index]) == commonest)
    others = [index for index in usable if _matching_bands(dates[index].scene, template.scene) is None]
    notes = [f"{dates[index].name} has other bands or another level, so it only helps" for index in others]
    notes += [f"left out: {problems[target.date]}" for target in series.targets if target.date not in dates]

    overpasses: list[list[int]] = []
    for index in (index for index in usable if index not in others):
        if overpasses and dates[index].scene.date - dates[overpasses[-1][0]].scene.date <= OVERPASS:  # type: ignore[operator]
            overpasses[-1].append(index)
        else:
            overpasses.append([index])
    merged, absorbed = dict(dates), {index for parts in overpasses for index in parts[1:]}
    for parts in overpasses:
        date = _merged(request, [dates[index] for index in parts], template)
        merged[parts[0]] = replace(date, notes=(*date.notes, *notes))
    histories = {target.date: target.histories for target in series.targets}
    targets = [
        Target(first, tuple(date for date in histories[first] if date in dates and date not in absorbed))
        for first, *_ in overpasses
    ]
    return replace(series, targets=targets), {index: date for index, date in merged.items() if index not in absorbed}


def to_steps(request: Request, series: Series, dates: Dates, executor: Executor) -> tuple[Series, Dates]:
    """A target for each step: that day's clearest acquisition, or else a date with no data."""
    own = [target.date for target in series.targets if target.date in dates]
    ground = dict(zip(own, executor.map(_clear_share, [dates[index] for index in own], request), strict=True))
    showing = [dates[index].scene.date for index in own if ground[index] >= LEAST_CLEAR]
    if not showing:
        raise TooCloudyError("too cloudy to fill: no date of the series shows ground")
    by_day = {dates[index].scene.date.astype("M8[D]").item(): index for index in sorted(own, key=ground.__getitem__)}  # type: ignore[union-attr]
    template, acquisitions, observed = dates[own[0]], list(series.acquisitions), list(dates)
    time_of_day = showing[0] - showing[0].astype("M8[D]")  # type: ignore[union-attr]
    scenes, dates, targets = [acquisition.scene for acquisition in acquisitions], dict(dates), []
    for step in steps(request.options, showing[0], showing[-1]):
        day = step.astype("M8[D]")
        if (index := by_day.get(day.item())) is None:
            index = len(scenes)
            scenes.append(replace(template.scene, name=str(day), date=day + time_of_day, pixels=_Blank(template.scene)))
            acquisitions.append(Acquisition(scenes[index]))
            dates[index] = Date(scenes[index], template.radiometry)
        targets.append(Target(index, helpers(scenes, index, observed, request.options.max_days), step))
    return replace(series, acquisitions=acquisitions, targets=targets), dates


def _clear_share(request: Request, date: Date) -> float:
    return float(np.mean([date.clear(window).glimpsed.mean() for window in probe_windows(request.area)]))


def _encoding(date: Date) -> tuple:
    scene, units = date.scene, tuple((unit.gain, unit.zero) for unit in date.radiometry.units if unit.calibrated)
    return tuple(band.name for band in scene.bands), scene.dtype, str(scene.nodata), scene.level, units


def _matching_bands(scene: Scene, template: Scene) -> list[int | None] | None:
    """For each of the template's bands, the scene's own. None if it lacks a spectral one, or has another level."""
    known = {band.role or band.name: index for index, band in enumerate(scene.bands)}
    found = [known.get(band.role or band.name) for band in template.bands]
    same_level = len({scene.level, template.level} - {None}) < 2
    return found if same_level and all(found[index] is not None for index in template.spectral) else None


def _merged(request: Request, parts: Sequence[Date], template: Date) -> Date:
    first, recoded = parts[0], [part.name for part in parts if _encoding(part) != _encoding(template)]
    if len(parts) == 1 and not recoded:
        return first
    pixels, mask = _Mosaic(tuple(parts), template), first.mask
    scene = replace(template.scene, name=first.name, date=first.scene.date, pixels=pixels, notes=())
    scene = replace(scene, layer=first.scene.layer if len(parts) == 1 else None)
    if len(parts) > 1 and any(part.mask for part in parts):
        mask = Scene(first.name, scene.grid, (DECODED,), np.dtype("uint8"), None, _MosaicMask(pixels))
    date = prepare(request, Acquisition(scene, mask, first.mask_scope), True, True)
    notes = [note for part in parts for note in part.notes]
    notes += [f"merged with {part.name}, of the same overpass" for part in parts[1:]]
    notes += ["its numbers were converted to the series' encoding"] * bool(recoded)
    return replace(date, radiometry=template.radiometry, notes=tuple(notes))


@dataclass(frozen=True, eq=False)
class _Blank(Pixels):
    like: Scene

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        shape, dtype = (len(bands), *window.shape), self.like.dtype
        return Block(np.full(shape, empty_value(self.like.nodata, dtype), dtype), np.zeros(shape, bool))


@dataclass(frozen=True, eq=False)
class _Mosaic(Pixels):
    """Each pixel from the first part that has it, in the template's encoding."""

    parts: tuple[Date, ...]
    template: Date

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        like = self.template.scene
        whole = _Blank(like).read(window, range(len(like.bands)))
        for part, block, chosen in self.choose(window):
            sources = _matching_bands(part.scene, like) or []
            recode = _encoding(part) != _encoding(self.template)
            image = part.radiometry.decode(block.crop(bands=part.scene.spectral))
            for band, source in ((band, source) for band, source in enumerate(sources) if source is not None):
                values, valid = block.values[source], block.valid[source]
                if like.bands[band].spectral:
                    own = part.scene.spectral.index(source)
                    valid = image.known[own]
                    if recode:
                        unit = self.template.radiometry.select([like.spectral.index(band)])
                        values = unit.encode(image.values[own][None])[0]
                np.copyto(whole.values[band], values, "unsafe", chosen & valid)
                whole.valid[band] |= chosen & valid
        return whole.crop(bands=bands)

    def choose(self, window: Window) -> list[tuple[Date, Block, np.ndarray]]:
        """The parts that are needed, each with its numbers and the pixels that it gives."""
        found, waiting = [], np.ones(window.shape, bool)
        for part in self.parts:
            if waiting.any():
                block = part.scene.read(window)
                blank = part.blank(part.radiometry.decode(block.crop(bands=part.scene.spectral)))
                found.append((part, block, waiting & ~blank))
                waiting = waiting & blank
        return found


@dataclass(frozen=True, eq=False)
class _MosaicMask(Pixels):
    mosaic: _Mosaic

    def read(self, window: Window, bands: Sequence[int]) -> Block:
        gaps = np.zeros((1, *window.shape), np.uint8)
        for part, _, chosen in self.mosaic.choose(window):
            if (masked := part.masked(window)) is not None:
                gaps[0] |= chosen & masked.any(axis=0)
        return Block(gaps, np.ones(gaps.shape, bool))
