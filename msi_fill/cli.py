"""The msi-fill command. Heavy imports wait until they are needed, so that --help answers at once."""

import ctypes
import io
import os
import platform
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from msi_fill import __version__, methods
from msi_fill.core.naming import redact
from msi_fill.errors import MsiFillError, UsageError
from msi_fill.jobs import override, read_job
from msi_fill.options import Options

if TYPE_CHECKING:
    from msi_fill.engine.batch import Outcome

FAILED, WRONG_USAGE, TOO_CLOUDY, INTERRUPTED = 1, 2, 3, 130
NOT_IN_JOBS = ("job", "demo", "list_settings", "version")
LISTS = ("aoi", "at", "bands", "keep_bands", "mask_values")  # typed with commas, or a list in a job file
EPILOG = """\b
Examples:
  msi-fill --demo
  msi-fill scene.tif --history past.tif
  msi-fill scenes/ -o filled/
  msi-fill scenes/ --every 10D -o cube.nc

\b
Exit status: 0 done, 1 a scene failed, 2 wrong usage,
3 nothing failed but a scene was too cloudy to fill."""


def _shared_options(command: Callable) -> Callable:
    for each in reversed(fields(Options)):
        flags = [f"--{each.name.replace('_', '-')}", *["-q"] * (each.name == "quiet")]
        kind = {} if each.metadata.get("is_flag") else {"type": click.UNPROCESSED}
        command = click.option(*flags, **kind | each.metadata)(command)
    return command


@click.command(epilog=EPILOG, no_args_is_help=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("scenes", nargs=-1, metavar="[SCENE]...")
@click.option("--history", metavar="PATH", multiple=True, help="Another date of the place, or a pattern. Repeatable.")
@click.option("--mask", metavar="PATH", help="The gaps, in place of cloud detection; a pattern gives one a date.")
@click.option("-o", "--output", metavar="PATH", help="A .tif, .nc, .zarr or folder. Default: NAME_filled.tif.")
@_shared_options
@click.option("--report", is_flag=True, help="Also write NAME_filled.report.html.")
@click.option("--picture", is_flag=True, help="Also write an 8-bit true-colour COG.")
@click.option("--cog", is_flag=True, help="Write Cloud Optimized GeoTIFFs, with overviews.")
@click.option("--overwrite", is_flag=True, help="Replace existing outputs.")
@click.option("--json", is_flag=True, help="Print one JSON line a scene on standard output.")
@click.option("--job", metavar="FILE", type=Path, help="A TOML file of these options; the command line overrides it.")
@click.option("--list-settings", is_flag=True, help="List every method's settings and exit.")
@click.option("--demo", is_flag=True, help="Make a synthetic scene in msi-fill-demo/ and fill it.")
@click.version_option(__version__, prog_name="msi-fill", message="%(prog)s %(version)s")
@click.pass_context
def command(context: click.Context, /, job: Path | None, demo: bool, list_settings: bool, **typed: Any) -> None:
    """Fill clouds, shadows and sensor gaps in each SCENE from other dates of the same place.

    Writes NAME_filled.tif, and NAME_filled.quality.tif with each pixel's source and likely error.
    """
    try:
        options = _merged(context, typed, job)
        if list_settings:
            click.echo(methods.settings_help(options.get("method", Options.method), options.get("lift")))
            return
        as_json = options.pop("json", False)
        status = (_run_demo if demo else _run_scenes)(options, as_json)
    except MsiFillError as error:
        click.echo(f"error: {redact(str(error))}", err=True)
        status = WRONG_USAGE if isinstance(error, UsageError) else FAILED
    except KeyboardInterrupt:
        click.echo("interrupted; run the command again to finish", err=True)
        os._exit(INTERRUPTED)  # files are tidied by now, and a normal exit would wait for running fits
    context.exit(status)


def main() -> None:
    _reuse_freed_memory()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # job schedulers stop a run this way
    try:
        sys.exit(command(windows_expand_args=False, standalone_mode=False))
    except click.ClickException as error:  # it may quote a link with its token
        text = io.StringIO()
        error.show(text)
        click.echo(redact(text.getvalue()), err=True, nl=False)
        sys.exit(error.exit_code)


def _reuse_freed_memory() -> None:
    """glibc gives each large array back to the system, and faulting it in again costs a tenth of a tile's time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8  # as in malloc.h
        for parameter, value in ((trim_threshold, 1 << 30), (mmap_threshold, 1 << 30), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(parameter, value)


def _merged(context: click.Context, typed: dict[str, Any], job: Path | None) -> dict[str, Any]:
    """The options that were given: the job file's, overridden by the command line's."""
    given = {name: value for name, value in typed.items() if value is not False and value not in (None, ())}
    given["set"] = dict(map(_setting, typed["set"]))
    options = override(job, _job_options(context, job), given) if job else given
    names = {key: options[key] for key in ("bands", "keep_bands") if isinstance(options.get(key), str)}
    return options | {key: [name.strip() for name in text.split(",")] for key, text in names.items()}


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"--set {text}: write STAGE.KEY=VALUE, such as dip.steps=500")
    return methods.setting_key(key), value


def _job_options(context: click.Context, job: Path) -> dict[str, Any]:
    """A job file's values, held to the same rules as typed ones."""
    parameters = {str(each.name): each for each in context.command.params if each.name not in NOT_IN_JOBS}
    options = read_job(job, parameters)
    for name, value in options.items():
        parameter = parameters[name]
        if parameter.multiple or parameter.nargs < 0 or name in LISTS:
            continue
        try:
            if isinstance(value, dict | list):
                raise click.BadParameter("it takes one value")
            options[name] = parameter.type.convert(str(value), parameter, context)
        except click.BadParameter as error:
            raise UsageError(f"{job}: {name.replace('_', '-')}: {error.message}") from error
    return options


def _run_demo(options: dict[str, Any], as_json: bool) -> int:
    if clash := sorted(options.keys() & {"scenes", "history", "mask", "output"}):
        raise UsageError(f"--demo has its own files, in msi-fill-demo/; leave out the {clash[0]}")
    from msi_fill.demo.showcase import run

    return _announce([run(**options)], as_json, options.get("quiet", False))


def _run_scenes(options: dict[str, Any], as_json: bool) -> int:
    if not (options.get("scenes") or options.get("catalog")):
        raise UsageError("give a scene to fill, or try --demo")
    from msi_fill.api import fill_files

    with closing(fill_files(**options)) as outcomes:
        return _announce(outcomes, as_json, options.get("quiet", False))


def _announce(outcomes: Iterable["Outcome"], as_json: bool, quiet: bool) -> int:
    """Print each outcome as it comes, then the tally. Returns the exit status."""
    from msi_fill.core.result import table
    from msi_fill.progress import say

    tally: Counter[str] = Counter()
    unfilled, rows = [], []
    for outcome in outcomes:
        tally[outcome.status] += 1
        if outcome.error:
            unfilled.append(f"  {outcome.status.replace('_', ' ')}: {redact(outcome.scene)}")
        if outcome.in_series and outcome.summary:
            rows.append(outcome.summary)
            say(f"{redact(outcome.scene)}: wrote {outcome.output} in {outcome.seconds:.1f} s", quiet)
        else:
            say(("error: " if outcome.error else "") + "\n".join(outcome.lines()), quiet and not outcome.error)
        if as_json:
            click.echo(outcome.to_json())
    if rows:
        say(redact("\n".join(table(rows))), quiet)
    if tally.total() > 1:
        counts = [
            f"{tally[status]} {status.replace('_', ' ')}" for status in ("filled", "skipped", "too_cloudy", "failed")
        ]
        say("\n".join([f"{tally.total()} scenes: {', '.join(counts)}", *unfilled]), quiet)
    return FAILED if tally["failed"] else TOO_CLOUDY if tally["too_cloudy"] else 0
