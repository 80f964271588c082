"""Filling one scene, from files to files."""

import os
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from msi_fill import engine, methods, provenance
from msi_fill.errors import OutputError
from msi_fill.io.destination import Destination, file_ids
from msi_fill.io.geotiff import gdal_settings
from msi_fill.io.sources import input_files
from msi_fill.io.staging import Stage, claim, writing
from msi_fill.io.writer import Writer
from msi_fill.naming import Location, as_list, output_paths
from msi_fill.options import Options
from msi_fill.outcome import Outcome
from msi_fill.pool import Inputs, Pool
from msi_fill.progress import track
from msi_fill.provenance import Recipe, Record
from msi_fill.result import Summary
from msi_fill.runner import Runner, start_runner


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
    methods.build(chosen.method, chosen.lift, chosen.set)
    [location] = as_list(scene)
    [path] = output_paths([location], output)
    pool = Pool(history, mask, chosen, batch=False)
    inputs = pool.inputs(location, pool.open(location))
    protected = file_ids([*pool.files(), *input_files(inputs.scene)])
    with start_runner(chosen) as runner:
        return fill_inputs(inputs, Destination(path, overwrite, cog, report, protected), chosen, runner)


def fill_inputs(inputs: Inputs, destination: Destination, options: Options, runner: Runner) -> Outcome:
    start = time.perf_counter()
    recipe = Recipe(
        provenance.fingerprint(inputs.scene),
        inputs.mask and provenance.fingerprint(inputs.mask),
        list(inputs.fingerprints.values()),
        provenance.option_digests(options, destination.cog),
    )
    with gdal_settings(), claim(destination.output) as stage:
        old = provenance.read_record(destination.quality)
        old_paths = replace(destination, with_report=old.report).paths(old.layers) if old else []
        destination.check(destination.paths(), replaceable=old_paths + [destination.output])
        must_match = os.path.lexists(destination.output) and not destination.overwrite
        if must_match:
            old = _matching_record(destination, recipe)
            if old.recipe.histories == recipe.histories:
                return _outcome(inputs, destination, old, None, start)

        plan = engine.plan(inputs.scene, inputs.histories, inputs.mask, options, runner)
        assert isinstance(plan.summary, Summary)
        used = [inputs.fingerprints[name] for name in plan.summary.histories]
        if must_match and old:
            if sorted(used) != sorted(old.used):
                raise _exists(destination, "was made with other histories")
            return _outcome(inputs, destination, old, None, start)

        record = Record(recipe, used, [], destination.with_report)
        summary, record = _write(plan, plan.summary, record, inputs, destination, stage, options, runner)
        paths = destination.paths(record.layers)
        destination.check(paths, replaceable=old_paths)
        with writing(destination.output):
            stage.publish(paths, destination.outdated(reversed(old_paths + paths)))
    return _outcome(inputs, destination, record, summary, start)


def _matching_record(destination: Destination, recipe: Recipe) -> Record:
    """The record of the existing output, which must be whole and may be what `recipe` makes."""
    record = provenance.read_record(destination.output)
    if record is None:
        raise _exists(destination, "has no record of how it was made")
    if difference := record.difference(recipe):
        raise _exists(destination, f"was made {difference}")
    if missing := [path.name for path in destination.paths(record.layers) if not path.exists()]:
        raise _exists(destination, f"{missing[0]} does not")
    return record


def _exists(destination: Destination, why: str) -> OutputError:
    return OutputError(f"{destination.output} exists and {why}; pass --overwrite to replace it")


def _write(
    plan: engine.Plan,
    summary: Summary,
    record: Record,
    inputs: Inputs,
    destination: Destination,
    stage: Stage,
    options: Options,
    runner: Runner,
) -> tuple[Summary, Record]:
    report = None
    if destination.report:
        from msi_fill.assess.report import Report  # matplotlib is slow to import

        report = Report(plan.grid.window.shape, [inputs.scene.bands[index] for index in plan.bands])
    counts: Counter[str] = Counter()
    with Writer(destination, stage, inputs.scene, plan.grid, plan.bands, runner.writer_threads) as writer:
        windows = runner.stream(map(plan.task, plan.windows), serial=plan.serial)
        for filled in track(windows, f"Filling {inputs.scene.name}", options.quiet, total=len(plan.windows)):
            writer.add(filled)
            counts.update(filled.counts)
            if report:
                report.add(filled)
        summary = replace(summary, counts=counts, warnings=[*inputs.warnings, *summary.warnings])
        record = replace(record, layers=list(writer.layers))
        writer.finish(provenance.tags(summary, record, inputs.mask, options))
    if report and destination.report:
        with writing(destination.output):
            stage.path(destination.report).write_text(report.html(summary), encoding="utf-8")
    return summary, record


def _outcome(
    inputs: Inputs, destination: Destination, record: Record, summary: Summary | None, start: float
) -> Outcome:
    layers: dict[str, Path] = {name: destination.layer(name) for name in record.layers}
    paths = destination.output, destination.quality, destination.report, layers
    return Outcome(
        inputs.location, "filled" if summary else "skipped", *paths, summary, None, time.perf_counter() - start
    )
