"""Filling files: each target from its plan to its outputs, where one that fails doesn't stop the rest."""

import threading
import time
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from msi_fill.core.naming import Location, output_paths, redact
from msi_fill.core.result import FORMAT, Summary
from msi_fill.core.series import Target
from msi_fill.engine import pipeline, resample
from msi_fill.engine.executor import Executor, start_executor
from msi_fill.engine.pool import Locations, Member, Place, open_inputs
from msi_fill.engine.request import build_method
from msi_fill.errors import MsiFillError, TooCloudyError, UsageError
from msi_fill.options import Options
from msi_fill.output import provenance
from msi_fill.output.geotiff import Writer
from msi_fill.output.provenance import Recipe, Record, to_json
from msi_fill.output.publish import Destination, Stage, claim, writing
from msi_fill.sources.raster import bounded_cache

CUBE_SUFFIXES = (".nc", ".zarr")

Status = Literal["filled", "skipped", "too_cloudy", "failed"]


@dataclass(frozen=True)
class Outcome:
    """What became of one scene, step or cube."""

    scene: str  # as it was given, less a link's secrets
    status: Status
    output: Path | None = None
    quality: Path | None = None
    report: Path | None = None
    layers: dict[str, Path] = field(default_factory=dict)
    summary: Summary | None = None  # only when filled
    error: str | None = None
    seconds: float = 0.0
    in_series: bool = False  # its summary is better shown as a row of the series' table

    def to_json(self) -> str:
        facts = self.summary.to_dict() if self.summary else {}
        own = {name: value for name, value in vars(self).items() if name not in ("summary", "in_series")}
        return to_json({"format": FORMAT} | facts | own)

    def lines(self) -> list[str]:
        if self.error:
            lines = [self.error]
        elif self.summary is None:
            lines = [f"{self.scene}: skipped, as {self.output} is up to date"]
        else:
            written = filter(None, [self.output, self.quality, *self.layers.values(), self.report])
            lines = [*self.summary.lines(), f"  wrote {', '.join(map(str, written))} in {self.seconds:.1f} s"]
        return [redact(line) for line in lines]


@dataclass(frozen=True)
class Delivery:
    """What the user wants written."""

    output: Location | None
    overwrite: bool
    cog: bool
    report: bool
    picture: bool

    @property
    def is_cube(self) -> bool:
        return self.output is not None and Path(self.output).suffix.lower() in CUBE_SUFFIXES


def run(
    scenes: Locations, history: Locations, mask: Locations, delivery: Delivery, options: Options, alone: bool = False
) -> Generator[Outcome, None, None]:
    """Each outcome in order. If the run must have one output `alone`, what stops it is raised."""
    build_method(options)
    as_one = delivery.is_cube or options.resamples
    if options.resamples and delivery.output is None:
        raise UsageError("--every and --at need -o: a folder, NAME.nc or NAME.zarr")
    inputs = open_inputs(scenes, history, mask, options, as_one)
    raises = (Exception,) if alone else () if inputs.is_batch else (UsageError,)

    def destination(path: Path) -> Destination:
        return Destination(path, delivery.overwrite, delivery.cog, delivery.report, inputs.protected)

    with start_executor(options) as executor:
        places = {m.place: _Shared(m.place, options, executor, as_one) for m in inputs.members if m.place}
        members = inputs.members
        if as_one:
            for member in (member for member in members if member.error):
                yield _failure(member.location, member.error, raises)
            if not places:
                return
            [shared] = places.values()
            try:
                screened = shared.screened()
            except MsiFillError as error:
                yield _failure(members[0].location, error, (*raises, UsageError))
                return
            if delivery.is_cube:
                raise UsageError("cubes can't be written yet")
            days = [str(target.step.astype("M8[D]")) for target in screened.series.targets]
            members = [
                Member(day, f"{day}.tif", shared.place, t) for day, t in zip(days, screened.series.targets, strict=True)
            ]
        if alone and len(members) > 1:
            raise UsageError(f"this makes {len(members)} outputs; call fill_files(), or write NAME.nc or NAME.zarr")
        paths = output_paths([member.label for member in members], delivery.output)
        for member in members:
            if member.place:
                places[member.place].waiting += 1

        def fill(index: int) -> Outcome:
            member = members[index]
            if not (member.place and member.target):
                return _failure(member.location, member.error, raises)
            shared = places[member.place]
            try:
                return _Job(member, member.target, shared, destination(paths[index])).run()
            except Exception as error:
                return _failure(member.location, error, raises)
            finally:
                shared.release()

        # A series' targets run together, so that what they share is soon freed.
        rank = {place: number for number, place in enumerate(places)}
        order = sorted(range(len(members)), key=lambda index: rank.get(members[index].place, -1))
        method = build_method(options)
        pixels = max(
            (place.series.template.grid.height * place.series.template.grid.width for place in places), default=1
        )
        windows = -(-pixels // (options.window or method.window) ** 2) if options.aoi is None else 1
        done: dict[int, Outcome] = {}
        turn = 0
        with closing(executor.side_by_side(fill, order, windows, not method.quick)) as outcomes:
            for index, outcome in zip(order, outcomes, strict=True):
                done[index] = outcome
                while turn in done:
                    yield done.pop(turn)
                    turn += 1


class _Shared:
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
                if self.as_one:
                    resample.check(self.place.series, self.options)
                checked = pipeline.check_series(self.place.series, self.options)
                if target:
                    checked.check(target)
                self._screened = pipeline.screen(checked, self.executor, self.as_one)
            return self._screened

    def release(self) -> None:
        with self._lock:
            self.waiting -= 1
            if not self.waiting:
                self._screened = None


@dataclass(frozen=True)
class _Job:
    """One target on its way to disk."""

    member: Member
    target: Target
    shared: _Shared
    destination: Destination

    def run(self) -> Outcome:
        start, destination, series = time.perf_counter(), self.destination, self.shared.place.series
        with claim(destination.output) as stage, bounded_cache(self.shared.place.scenes()):
            record, summary = self._make(stage)
        return Outcome(
            redact(self.member.location),
            "filled" if summary else "skipped",
            destination.output,
            destination.quality,
            destination.report,
            {name: destination.layer(name) for name in record.layers},
            summary,
            seconds=round(time.perf_counter() - start, 2),
            in_series=self.shared.as_one or (len(series.targets) > 2 and bool(summary and summary.time)),
        )

    def _make(self, stage: Stage) -> tuple[Record, Summary | None]:
        """There is no summary if the output was up to date."""
        shared, destination = self.shared, self.destination
        recipe: Recipe = shared.place.recipe(None if shared.as_one else self.target, shared.options, destination.cog)
        old = provenance.old_companions(destination, recipe)
        kept = provenance.kept_record(destination, recipe)
        if kept is None:
            destination.check(destination.paths(), replaceable=old)
        elif kept.recipe.histories == recipe.histories:
            return kept, None

        screened = shared.screened(self.target)
        plan = pipeline.plan(screened, self.target, shared.executor, for_report=destination.with_report)
        if not screened.request.is_cube:
            pipeline.raise_refusal(plan)
        used = [] if shared.as_one else shared.place.used(plan.summary.histories)
        if kept:
            provenance.check_histories(destination, kept, used)
            return kept, None

        record, summary = self._write(screened, plan, stage, Record(recipe, used, [], destination.with_report))
        paths = destination.paths(record.layers)
        destination.check(paths, replaceable=old)
        with writing(destination.output):
            stage.publish(paths, destination.outdated([*reversed(paths), *old]))
        return record, summary

    def _write(
        self, screened: pipeline.Screened, plan: pipeline.Plan, stage: Stage, record: Record
    ) -> tuple[Record, Summary]:
        date, grid = screened.prepared.dates[self.target.date], screened.request.output_grid
        scene, destination, executor = date.scene, self.destination, self.shared.executor
        report = None
        if destination.report:
            from msi_fill.output.report import Report  # matplotlib is slow to import

            report = Report(grid.window.shape, [scene.bands[index] for index in plan.bands])
        counts: Counter[str] = Counter()
        with (
            closing(pipeline.fill(screened, plan, executor)) as windows,
            Writer(destination, stage, scene, grid, plan.bands, executor.writer_threads) as writer,
        ):
            for filled in windows:
                writer.add(filled)
                counts.update(filled.counts)
                if report:
                    report.add(filled)
            summary = plan.summary.finished(counts)
            summary = replace(summary, warnings=[*self.shared.place.warnings, *self.member.warnings, *summary.warnings])
            record = replace(record, layers=list(writer.layers))
            writer.finish(provenance.tags(summary, record, date.mask, self.shared.options))
        if report and destination.report:
            with writing(destination.output):
                stage.path(destination.report).write_text(report.html(summary), encoding="utf-8")
        return record, summary


def _failure(location: str, error: Exception | None, raises: Sequence[type[Exception]]) -> Outcome:
    if isinstance(error, tuple(raises)):
        raise error
    message = str(error) if isinstance(error, MsiFillError) else f"unexpected {type(error).__name__}: {error}"
    message = " ".join(message.split())
    if Path(redact(location)).name not in message:
        message = f"{location}: {message}"
    return Outcome(
        redact(location), "too_cloudy" if isinstance(error, TooCloudyError) else "failed", error=redact(message)
    )
