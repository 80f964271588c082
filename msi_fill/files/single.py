"""Filling one scene, from files to files."""

import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.delayed import delayed

from msi_fill import methods
from msi_fill.core.naming import Location, as_list, output_paths
from msi_fill.core.result import Filled, Summary
from msi_fill.engine import pipeline
from msi_fill.engine.runner import Runner, start_runner
from msi_fill.files.outcome import Outcome
from msi_fill.files.pool import Inputs, Pool
from msi_fill.options import Options
from msi_fill.output import provenance
from msi_fill.output.geotiff import Writer
from msi_fill.output.provenance import Record
from msi_fill.output.publish import Destination, Stage, claim, writing
from msi_fill.progress import track
from msi_fill.sources.raster import bounded_cache


def fill_file(
    scene: Location,
    history: Location | Iterable[Location] | None = None,
    mask: Location | None = None,
    output: Location | None = None,
    *,
    overwrite: bool = False,
    cog: bool = False,
    report: bool = False,
    **options: Any,
) -> Outcome:
    """Fill a scene's gaps and write it, with its quality file, as GeoTIFF. Keywords match the command's options.

    Returns the paths written and the summary. If the same call has already made the output, nothing is done and the
    outcome's status is "skipped". Whatever else stops the fill raises an `MsiFillError`.
    """
    chosen = Options(**options)
    methods.build(*chosen.stages)
    [location] = as_list(scene)
    [path] = output_paths([location], output)
    pool = Pool(history, mask, chosen, batch=False)
    inputs = pool.inputs(location, pool.open(location))
    protected = pool.protect([inputs.scene])
    pool.check_offsets([inputs.scene])
    with start_runner(chosen) as runner:
        return FileJob(inputs, Destination(path, overwrite, cog, report, protected), chosen, runner).run()


@dataclass(frozen=True)
class FileJob:
    """One scene on its way to disk."""

    inputs: Inputs
    destination: Destination
    options: Options
    runner: Runner

    def run(self) -> Outcome:
        start, destination = time.perf_counter(), self.destination
        with claim(destination.output) as stage, bounded_cache(self.inputs.scenes()):
            record, summary = self._make(stage)
        return Outcome(
            self.inputs.location,
            "filled" if summary else "skipped",
            destination.output,
            destination.quality,
            destination.report,
            {name: destination.layer(name) for name in record.layers},
            summary,
            seconds=round(time.perf_counter() - start, 2),
        )

    def _make(self, stage: Stage) -> tuple[Record, Summary | None]:
        """There is no summary if the output was up to date."""
        inputs, destination = self.inputs, self.destination
        recipe = inputs.recipe(self.options, destination.cog)
        old = provenance.old_companions(destination, recipe)
        kept = provenance.kept_record(destination, recipe)
        if kept is None:
            destination.check(destination.paths(), replaceable=old)
        elif kept.recipe.histories == recipe.histories:
            return kept, None

        plan = pipeline.plan(inputs.scene, inputs.histories, inputs.mask, self.options, self.runner)
        used = [inputs.fingerprints[name] for name in plan.summary.histories]
        if kept:
            provenance.check_histories(destination, kept, used)
            return kept, None

        record, summary = self._write(plan, stage, Record(recipe, used, [], destination.with_report))
        paths = destination.paths(record.layers)
        destination.check(paths, replaceable=old)
        with writing(destination.output):
            stage.publish(paths, destination.outdated([*reversed(paths), *old]))
        return record, summary

    def _write(self, plan: pipeline.Plan, stage: Stage, record: Record) -> tuple[Record, Summary]:
        scene, destination = self.inputs.scene, self.destination
        report = None
        if destination.report:
            from msi_fill.output.report import Report

            report = Report(plan.grid.window.shape, [scene.bands[index] for index in plan.bands])
        counts: Counter[str] = Counter()
        tasks = map(plan.task, plan.windows)
        windows = self.runner.stream(tasks if report else map(delayed(_without_before), tasks), serial=plan.serial)
        with (
            closing(windows),
            Writer(destination, stage, scene, plan.grid, plan.bands, self.runner.writer_threads) as writer,
        ):
            quiet = self.options.quiet or len(plan.windows) == 1
            for filled in track(windows, f"filling {scene.name}", quiet, total=len(plan.windows)):
                writer.add(filled)
                counts.update(filled.counts)
                if report:
                    report.add(filled)
            summary = replace(plan.summary.finished(counts), warnings=[*self.inputs.warnings, *plan.summary.warnings])
            record = replace(record, layers=list(writer.layers))
            writer.finish(provenance.tags(summary, record, self.inputs.mask, self.options))
        if report and destination.report:
            with writing(destination.output):
                stage.path(destination.report).write_text(report.html(summary), encoding="utf-8")
        return record, summary


def _without_before(filled: Filled) -> Filled:
    """Only the report needs the scene as it was, which is a third of what a worker would send."""
    return replace(filled, before=np.empty(0))
