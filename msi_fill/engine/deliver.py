"""From a target's windows to files under their final names: GeoTIFFs for one date, or one cube for all."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from msi_fill.core.grid import Grid
from msi_fill.core.result import FORMAT, Filled, Summary
from msi_fill.core.series import Target
from msi_fill.engine import pipeline
from msi_fill.engine.executor import Executor
from msi_fill.engine.pool import Member, Place
from msi_fill.errors import InputError, OutputError, TooCloudyError
from msi_fill.options import Options
from msi_fill.output import provenance
from msi_fill.output.geotiff import Picture, Writer, declared_scaling
from msi_fill.output.provenance import PREFIX, Record
from msi_fill.output.publish import REPORT_SUFFIX, Destination, Stage, claim, page_subject, writing
from msi_fill.progress import track
from msi_fill.sources.raster import bounded_cache

if TYPE_CHECKING:  # the pages' libraries are slow to import
    from msi_fill.output.report import Frame

# A cube has these in each date's summary.
_DATE_TAGS = ("SCENE", "HISTORIES", "MASK", "COUNTS", "SELF_CHECK", "BANDS", "TIME", "NOTES", "WARNINGS")


class Shared:
    """A series is screened when its first target needs it, and forgotten after its last."""

    def __init__(self, place: Place, options: Options, executor: Executor, as_one: bool) -> None:
        self.place, self.options, self.executor, self.as_one = place, options, executor, as_one
        self.waiting = 0
        self._screened: pipeline.Screened | None = None
        self._lock = threading.Lock()

    def screened(self, target: Target | None = None) -> pipeline.Screened:
        """A `target` that can't be filled is refused before any pixel is read."""
        with self._lock, bounded_cache(self.place.scenes()):
            if self._screened is None:
                checked = pipeline.check_series(self.place.series, self.options, self.as_one)
                if target:
                    checked.check(target)
                self._screened = pipeline.screen(checked, self.executor, self.as_one)
            return self._screened

    def release(self) -> None:
        with self._lock:
            self.waiting -= 1
            if self.waiting <= 0:
                self._screened = None


@dataclass(frozen=True)
class _Run:
    """One target, planned."""

    shared: Shared
    screened: pipeline.Screened
    plan: pipeline.Plan
    warnings: Sequence[str] = ()

    @property
    def grid(self) -> Grid:
        return self.screened.request.output_grid

    def stream(self, *takers: Callable[[Filled], None]) -> Summary:
        """Give each window to the takers, and return the finished summary."""
        counts: Counter[str] = Counter()
        with closing(pipeline.fill(self.screened, self.plan, self.shared.executor)) as windows:
            for filled in windows:
                counts.update(filled.counts)
                for take in takers:
                    take(filled)
        summary = self.plan.summary.finished(counts)
        return replace(summary, warnings=[*self.shared.place.warnings, *self.warnings, *summary.warnings])

    def page(self, kind: str, wanted: bool) -> list[Any]:
        """A Report or a FrameMaker in a list, which is empty if none is wanted."""
        if not wanted:
            return []
        from msi_fill.output import report

        maker = report.Report if kind == "report" else report.FrameMaker
        return [maker(self.grid.window.shape, self.plan.summary.bands)]


@contextmanager
def _claimed(destination: Destination, place: Place, target: Target | None) -> Iterator[Stage]:
    with claim(destination.output) as stage, bounded_cache(place.scenes()):
        try:
            yield stage
        except InputError:
            place.check_unchanged(target)  # a file that is being rewritten reads as a corrupt one
            raise


def _write_text(stage: Stage, path: Path, text: str) -> None:
    with writing(path):
        stage.path(path).write_text(text, encoding="utf-8", errors="replace")


def _publish(stage: Stage, destination: Destination, paths: list[Path], old: Sequence[Path]) -> None:
    destination.check(paths, replaceable=old)
    with writing(destination.output):
        stage.publish(paths, destination.outdated([*reversed(paths), *old]))


class SeriesPage:
    """The one page of a series that is written as GeoTIFFs."""

    def __init__(self, first: Destination, grid: Grid, taken: Sequence[Path]) -> None:
        self.frames: list[Frame] = []
        self.skipped: list[Destination] = []
        # A rerun renews its own page. That of another place in the same folder is kept.
        self._subject = f"series {grid.transform.c:.10g} {grid.transform.f:.10g}"
        names = (f"series{REPORT_SUFFIX}", f"{first.output.stem}.series{REPORT_SUFFIX}")
        plain, own = map(first.output.with_name, names)
        is_free = plain not in taken and (not plain.exists() or page_subject(plain) == self._subject)
        self.path, self._first = plain if is_free else own, first

    def write(self) -> None:
        from msi_fill.output.analysis import replay
        from msi_fill.output.report import frame_of, series_page

        if not (self.frames or self.skipped) or (self.path.exists() and not self.frames):
            return
        frames = self.frames + [frame_of(*replay(each.output, each.quality)) for each in self.skipped]
        with claim(self.path) as stage:
            _write_text(stage, self.path, series_page(self.path.resolve().parent.name, frames, self._subject))
            own = [self.path] * (page_subject(self.path) == self._subject)
            _publish(stage, replace(self._first, output=self.path), [self.path], own)


def write_files(
    member: Member, target: Target, shared: Shared, destination: Destination, page: SeriesPage | None
) -> tuple[Record, Summary | None]:
    """One date as GeoTIFFs. There is no summary if they were up to date."""
    place, own = shared.place, None if shared.as_one else target
    with _claimed(destination, place, own) as stage:
        recipe = place.recipe(own, shared.options, destination.cog)
        old = [*provenance.old_companions(destination, recipe), *destination.orphans()]
        kept = provenance.kept_record(destination, recipe)
        if kept is None:
            destination.check(destination.paths(), replaceable=old)
        if kept is None or kept.recipe.histories != recipe.histories:
            screened = shared.screened(target)
            plan = pipeline.plan(screened, target, shared.executor, destination.with_report or page is not None)
            run = _Run(shared, screened, plan, member.warnings)
            if plan.fitted.refusal and not screened.request.is_cube:
                if not kept and isinstance(plan.fitted.refusal, TooCloudyError):
                    _show_refusal(run, stage, destination, old, page)
                pipeline.raise_refusal(plan)
            used = [] if shared.as_one else place.used(plan.summary.histories)
            if kept:
                provenance.check_histories(destination, kept, used)
        if kept:
            if page and kept.format == FORMAT:  # format 1 doesn't say how its numbers are read
                page.skipped.append(destination)
            return kept, None

        date, bands = screened.prepared.dates[target.date], plan.summary.bands
        reports, makers = run.page("report", destination.with_report), run.page("frame", page is not None)
        threads = shared.executor.writer_threads
        with Writer(destination, stage, date.scene, run.grid, plan.bands, threads, bands) as writer:
            summary = run.stream(*(each.add for each in (writer, *reports, *makers)))
            record = Record(recipe, used, list(writer.layers), destination.with_report)
            writer.finish(provenance.tags(summary, record, date.mask, shared.options))
        if destination.report:
            _write_text(stage, destination.report, reports[0].html(summary))
        if destination.item:
            item = provenance.stac_item(stage.path(destination.output), destination, date.scene, summary)
            _write_text(stage, destination.item, item)
        place.check_unchanged(own)
        _publish(stage, destination, destination.paths(record.layers), old)
    if page:
        page.frames.append(makers[0].frame(summary))
    return record, summary


def _show_refusal(
    run: _Run, stage: Stage, destination: Destination, old: Sequence[Path], page: SeriesPage | None
) -> None:
    """A refused scene gets no image, but its report shows what was taken for cloud."""
    reports, makers = run.page("report", destination.with_report), run.page("frame", page is not None)
    if not (reports or makers):
        return
    summary = run.stream(*(each.add for each in (*reports, *makers)))
    if page:
        page.frames.append(makers[0].frame(summary))
    if path := destination.report:
        _write_text(stage, path, reports[0].html(summary))
        _publish(stage, destination, [path], [path] * (path in old))


def write_cube(shared: Shared, destination: Destination, windows: int, serial: bool) -> tuple[Record, list[Summary]]:
    """All dates as one cube, several at a time if they have few `windows`. No summaries if it was up to date."""
    from msi_fill.output.cube import Cube

    place, executor, output = shared.place, shared.executor, destination.output
    with _claimed(destination, place, None) as stage, ExitStack() as files:
        recipe = place.recipe(None, shared.options, False)
        old = [*provenance.old_companions(destination, recipe), *destination.orphans()]
        if kept := provenance.kept_record(replace(destination, with_picture=False), recipe):
            if destination.with_picture and not kept.layers:
                raise OutputError(f"{output} exists and its pictures do not; pass --overwrite to replace it")
            return kept, []
        wants_pictures, destination = destination.with_picture, replace(destination, with_picture=False)
        destination.check(destination.paths(), replaceable=old)
        screened = shared.screened()
        targets, dates, grid = screened.series.targets, screened.prepared.dates, screened.request.output_grid
        times = [dates[each.date].scene.date if each.step is None else each.step for each in targets]
        pictures = _picture_names(times) if wants_pictures else []
        record = Record(recipe, [], pictures, destination.with_report)
        # A run that was killed while it named its files has left these.
        left = {path: provenance.read_record(path) for path in map(destination.layer, pictures)}
        old += [path for path, found in left.items() if found and found.recipe == recipe]
        destination.check(destination.paths(pictures), replaceable=old)

        first = pipeline.plan(screened, targets[0], executor, destination.with_report)
        scene, bands = dates[targets[0].date].scene, first.summary.bands
        encoding = scene.dtype, scene.nodata, declared_scaling(scene, first.bands, bands)
        with writing(output):
            cube = files.enter_context(Cube(stage.path(output), destination.is_zarr, grid, times, bands, *encoding))

        def fill(number: int) -> tuple[Summary, list["Frame"]]:
            plan = pipeline.plan(screened, targets[number], executor, destination.with_report) if number else first
            run = _Run(shared, screened, plan)
            makers = run.page("frame", destination.with_report)
            with writing(output), ExitStack() as own:
                paths = [stage.path(destination.layer(name)) for name in pictures[number : number + 1]]
                drawn = [own.enter_context(Picture(path, grid, bands, executor.writer_threads)) for path in paths]
                summary = run.stream(lambda filled: cube.add(number, filled), *(each.add for each in (*makers, *drawn)))
                for picture in drawn:
                    picture.finish(provenance.tags(summary, record, None, shared.options), "average")
            return summary, [maker.frame(summary) for maker in makers]

        with closing(executor.side_by_side(fill, range(len(targets)), windows, serial)) as results:
            done = list(track(results, f"filling {output.name}", shared.options.quiet or windows > 1, len(targets)))
        summaries = [summary for summary, _ in done]
        is_refused = all(summary.refusal for summary in summaries)
        if path := destination.report:
            from msi_fill.output.report import series_page

            frames = [frame for _, [frame] in done]
            _write_text(stage, path, series_page(output.name, frames, "refusal" if is_refused else "cube"))
        if is_refused:
            if path:
                _publish(stage, destination, [path], [path] * (path in old))
            raise TooCloudyError(f"no date can be filled; the first, {summaries[0].scene}: {summaries[0].refusal}")
        tags = provenance.tags(summaries[0], record, None, shared.options)
        with writing(output):
            cube.finish(summaries, {k: text for k, text in tags.items() if k.removeprefix(PREFIX) not in _DATE_TAGS})
        place.check_unchanged(None)
        _publish(stage, destination, destination.paths(pictures), old)
    return record, summaries


def _picture_names(times: Sequence[Any]) -> list[str]:
    """By day, or by the second if a day has several dates."""
    days = np.array(times, "M8[D]")
    exact = days if len(set(days)) == len(days) else np.array(times, "M8[s]")
    return ["picture_" + str(time).replace("-", "").replace(":", "") for time in exact]
