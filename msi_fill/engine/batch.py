"""Filling files: a run's targets in turn or side by side, where one that fails doesn't stop the rest."""

import os
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from msi_fill.core.naming import CUBE_SUFFIXES, Location, output_paths, redact
from msi_fill.core.result import FORMAT, Summary, table
from msi_fill.engine.deliver import SeriesPage, Shared, write_cube, write_files
from msi_fill.engine.executor import Executor, start_executor
from msi_fill.engine.pool import Inputs, Locations, Member, Place, open_inputs
from msi_fill.engine.request import build_method
from msi_fill.errors import MsiFillError, TooCloudyError, UsageError
from msi_fill.options import Options
from msi_fill.output.provenance import to_json
from msi_fill.output.publish import Destination
from msi_fill.progress import say

Status = Literal["filled", "skipped", "too_cloudy", "failed"]
SHORTEST_SERIES = 3


@dataclass(frozen=True)
class Outcome:
    """What became of one scene, step or cube."""

    scene: str  # as it was given, less a link's secrets
    status: Status
    output: Path | None = None
    quality: Path | None = None  # a cube holds its own
    report: Path | None = None
    layers: dict[str, Path] = field(default_factory=dict)
    summary: Summary | None = None  # of a scene or step that was filled
    error: str | None = None
    seconds: float = 0.0
    in_series: bool = False  # its summary is better shown as a row of the series' table
    summaries: Sequence[Summary] = ()  # of a cube that was filled: one for each date

    def to_json(self) -> str:
        facts = self.summary.to_dict() if self.summary else {}
        facts |= {"dates": [summary.to_dict() for summary in self.summaries]} if self.summaries else {}
        own = {name: value for name, value in vars(self).items() if name not in ("summary", "summaries", "in_series")}
        return to_json({"format": FORMAT} | facts | own)

    def lines(self) -> list[str]:
        if self.error:
            lines = [self.error, *[f"  {self.report} shows what was taken for cloud"] * bool(self.report)]
        elif self.status == "skipped":
            lines = [f"{self.scene}: skipped, as {self.output} is up to date"]
        else:
            layers = [f"{len(self.layers)} pictures"] if self.summaries and self.layers else self.layers.values()
            written = dict.fromkeys(filter(None, [self.output, self.quality, *layers, self.report]))
            told = self.summary.lines() if self.summary else table(self.summaries)
            lines = [*told, f"  wrote {', '.join(map(str, written))} in {self.seconds:.1f} s"]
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
    scenes, history, mask = (list(each) if isinstance(each, Iterator) else each for each in (scenes, history, mask))
    given = scenes[0] if isinstance(scenes, list | tuple) and len(scenes) == 1 else scenes
    inputs = None
    if delivery.output is None and (cube := _cube_beside(given)):
        inputs = open_inputs(scenes, history, mask, options, options.resamples)
        if options.resamples or len(inputs.members) > 1:  # one date is a scene, whatever its format
            delivery, inputs = replace(delivery, output=cube), None
    if options.resamples and delivery.output is None:
        raise UsageError("--every and --at need -o: a folder, NAME.nc or NAME.zarr")
    if delivery.is_cube and delivery.cog:
        raise UsageError("--cog is for GeoTIFFs; leave it out, or give a folder with -o")
    as_one = delivery.is_cube or options.resamples
    inputs = inputs or open_inputs(scenes, history, mask, options, as_one)
    with start_executor(options) as executor:
        batch = _Batch(inputs, delivery, options, executor, alone, fills_itself=not history)
        if not as_one:
            yield from batch.files(inputs.members)
            return
        yield from (batch.failure(member.location, member.error) for member in inputs.members if member.error)
        if batch.places:
            yield from batch.cube(given) if delivery.is_cube else batch.steps()


def _cube_beside(given: object) -> Path | None:
    """NAME_filled.nc for NAME.nc, and the same for Zarr."""
    if not isinstance(given, str | os.PathLike) or Path(given).suffix.lower() not in CUBE_SUFFIXES:
        return None
    path = Path(given).expanduser()
    return path.with_stem(f"{path.stem}_filled") if path.exists() else None


class _Batch:
    def __init__(
        self, inputs: Inputs, delivery: Delivery, options: Options, executor: Executor, alone: bool, fills_itself: bool
    ) -> None:
        self.inputs, self.delivery, self.options, self.executor = inputs, delivery, options, executor
        self.alone, self.fills_itself = alone, fills_itself
        as_one, method = delivery.is_cube or options.resamples, build_method(options)
        self.places = {
            each.place: Shared(each.place, options, executor, as_one) for each in inputs.members if each.place
        }
        grids = [place.series.template.grid for place in self.places]
        pixels = max((grid.height * grid.width for grid in grids), default=1)
        self.windows = -(-pixels // (options.window or method.window) ** 2) if options.aoi is None else 1
        self.serial = not method.quick

    def cube(self, given: object) -> Iterator[Outcome]:
        [shared], [path] = self.places.values(), output_paths(["cube"], self.delivery.output)
        name = os.fspath(given) if isinstance(given, str | os.PathLike) else path.name
        start, destination = time.perf_counter(), self._destination(path)
        try:
            record, summaries = write_cube(shared, destination, self.windows, self.serial)
            outcome = replace(_written(name, destination, record.layers, bool(summaries), start), summaries=summaries)
        except UsageError:
            raise
        except Exception as error:
            outcome = self.failure(name, error, destination.report)
        yield outcome

    def steps(self) -> Iterator[Outcome]:
        [shared] = self.places.values()
        try:
            targets = shared.screened().series.targets
        except UsageError:
            raise
        except MsiFillError as error:
            yield self.failure(self.inputs.members[0].location, error)
            return
        days = [(str(target.step)[:10], target) for target in targets]
        yield from self.files([Member(day, f"{day}.tif", shared.place, target) for day, target in days])

    def files(self, members: Sequence[Member]) -> Iterator[Outcome]:
        if self.alone and len(members) > 1:
            raise UsageError(f"this makes {len(members)} outputs; call fill_files(), or write NAME.nc or NAME.zarr")
        paths = output_paths([member.label for member in members], self.delivery.output)
        pages: dict[Place | None, SeriesPage] = {}
        for member, path in zip(members, paths, strict=True):
            if member.place:
                self.places[member.place].waiting += 1
                if self.delivery.report and member.place not in pages and len(members) > 1 and self._is_series(member):
                    taken = [page.path for page in pages.values()]
                    pages[member.place] = SeriesPage(self._destination(path), member.place.series.template.grid, taken)

        # A series' targets run together, so that what they share is soon freed. Stalled ones keep nobody waiting.
        rank = {place: number for number, place in enumerate(self.places)}
        turns = [len(rank) if member.later else rank[member.place] if member.place else -1 for member in members]
        order = sorted(range(len(members)), key=turns.__getitem__)

        def fill(index: int) -> Outcome:
            return self._file(members[index], paths[index], pages.get(members[index].place))

        done: dict[int, Outcome] = {}
        turn = 0
        with closing(self.executor.side_by_side(fill, order, self.windows, self.serial)) as outcomes:
            for index, outcome in zip(order, outcomes, strict=True):
                done[index] = outcome
                while turn in done:
                    yield done.pop(turn)
                    turn += 1
        for page in pages.values():
            try:
                page.write()
                say(f"The series' page is {page.path}", self.options.quiet or not page.path.exists())
            except Exception as error:
                yield self.failure(str(page.path), error)

    def _file(self, member: Member, path: Path, page: SeriesPage | None) -> Outcome:
        member = member.later() if member.later else member
        if not (member.place and member.target):
            return self.failure(member.location, member.error)
        shared = self.places.get(member.place) or Shared(member.place, self.options, self.executor, False)
        series = member.place.series
        metadata = (series.template if shared.as_one else series.acquisitions[member.target.date].scene).metadata
        destination = replace(self._destination(path), with_item=bool(metadata and metadata.item))
        if page and (self.fills_itself or shared.as_one):
            destination = replace(destination, with_report=False)
        start = time.perf_counter()
        try:
            record, summary = write_files(member, member.target, shared, destination, page)
        except Exception as error:
            return self.failure(member.location, error, destination.report)
        finally:
            shared.release()
        outcome = _written(member.location, destination, record.layers, bool(summary), start)
        report = outcome.report or (page.path if page else None)
        return replace(outcome, summary=summary, report=report, in_series=self._is_series(member))

    def _is_series(self, member: Member) -> bool:
        series = member.place.series if member.place else None
        if series is None or self.options.resamples:
            return series is not None
        dated = (series.acquisitions[target.date].scene.date is not None for target in series.targets)
        return len(series.targets) >= SHORTEST_SERIES and all(dated)

    def _destination(self, path: Path) -> Destination:
        wish = self.delivery
        return Destination(path, wish.overwrite, wish.cog, wish.report, self.inputs.protected, wish.picture)

    def failure(self, location: str, error: Exception | None, report: Path | None = None) -> Outcome:
        """The outcome of an error, unless it stops the run."""
        if error and (self.alone or (isinstance(error, UsageError) and not self.inputs.is_batch)):
            raise error
        message = str(error) if isinstance(error, MsiFillError) else f"unexpected {type(error).__name__}: {error}"
        message = " ".join(message.split())
        if Path(redact(location)).name not in message:
            message = f"{location}: {message}"
        if not isinstance(error, TooCloudyError):
            return Outcome(redact(location), "failed", error=redact(message))
        shown = report if report and report.exists() else None
        return Outcome(redact(location), "too_cloudy", report=shown, error=redact(message))


def _written(name: str, destination: Destination, layers: Sequence[str], is_new: bool, start: float) -> Outcome:
    files = destination.output, destination.quality, destination.report, {n: destination.layer(n) for n in layers}
    return Outcome(
        redact(name), "filled" if is_new else "skipped", *files, seconds=round(time.perf_counter() - start, 2)
    )
