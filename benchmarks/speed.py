"""Time msi-fill through each interface, against the floor: reading two dates and writing one output.

CASE holds truth.tif and history-1.tif, which are mirrored out to each size. MASK is a whole tile's cloud mask, non-zero
in the gaps. Each figure is one process, from its start to its output file; the floor alone leaves out Python's start.
The full tile is timed at 40% cover only. Needs Linux or macOS.
"""

import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

FULL_TILE = 10980
METHODS = ("linear", "internal")
INTERFACES = ("command", "file", "numpy", "accessor", "to_raster")
COLUMNS = ("size", "cover", "method", "interface", "gaps", "seconds", "floors", "peak_gb")
EXISTING = click.Path(exists=True, path_type=Path)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("case", type=EXISTING)
@click.argument("mask", type=EXISTING)
@click.option(
    "--size", "sizes", type=click.IntRange(64, FULL_TILE), multiple=True, default=(256, 1024, 2745, FULL_TILE)
)
@click.option("--cover", "covers", type=click.IntRange(1, 99), multiple=True, default=(5, 40, 80), help="Percent.")
@click.option("--method", "methods", type=click.Choice(METHODS), multiple=True, default=METHODS)
@click.option("--interface", "interfaces", type=click.Choice(INTERFACES), multiple=True, default=INTERFACES)
@click.option(
    "--gaps",
    type=click.Choice(["mask", "detect"]),
    multiple=True,
    default=["mask"],
    help="mask: --mask --no-clouds. detect: cloud detection in both dates, which finds the same, painted gaps.",
)
@click.option("--workers", type=click.IntRange(1), default=2)
@click.option("--cache", type=Path, default=Path(tempfile.gettempdir(), "msi-fill-speed"), help="Keeps the inputs.")
@click.option("--json", "as_json", is_flag=True, help="JSON lines, in place of a Markdown table.")
def main(case, mask, sizes, covers, methods, interfaces, gaps, workers, cache, as_json):
    if not as_json:
        click.echo(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    for size in sizes:
        for cover in [40] if size == FULL_TILE else covers:
            paths, true_cover = prepare(case, mask, size, cover, cache)
            floor = None
            for job in [("-", "floor", "-"), *itertools.product(methods, interfaces, gaps)]:
                seconds, peak = run(paths, *job, workers, true_cover)
                floor = floor or seconds
                row = size, f"{true_cover:.0%}", *job, round(seconds, 2), round(seconds / floor, 1), round(peak, 2)
                as_table = f"| {' | '.join(map(str, row))} |"
                click.echo(json.dumps(dict(zip(COLUMNS, row, strict=True))) if as_json else as_table)


def prepare(*arguments):
    """In another process: a child's peak memory starts from its parent's, so this one must stay small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        return other.submit(_prepare, *arguments).result()


def _prepare(*arguments):
    from speed_inputs import make_inputs

    return make_inputs(*arguments, FULL_TILE)


def run(paths, method, interface, gaps, workers, cover):
    """Wall-clock seconds and peak resident gigabytes."""
    scene, history, mask = map(str, paths)
    detect = gaps == "detect"
    with tempfile.TemporaryDirectory(dir=paths[0].parent) as folder:
        output = os.path.join(folder, "out.tif")
        if interface == "command":
            words = ["-m", "msi_fill", scene, "--history", history, "-o", output, "--method", method, "--quiet"]
            words += ["--json", "--workers", str(workers), *([] if detect else ["--mask", mask, "--no-clouds"])]
        else:
            options = {"method": method, "workers": workers, "no_clouds": not detect, "quiet": True}
            job = [interface, scene, history, None if detect else mask, output, options]
            words = [str(Path(__file__).with_name("speed_job.py")), json.dumps(job)]
        seconds, peak, printed = timed(words)
    if interface == "command" and (filled := json.loads(printed)["shares"]["filled"]) < 0.97 * cover:
        raise click.ClickException(f"{method} filled only {filled:.1%} of the pixels, so its time means nothing")
    return float(printed) if interface == "floor" else seconds, peak


def timed(words):
    """Of Python with these arguments: wall-clock seconds, peak resident gigabytes and what it printed."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if os.waitstatus_to_exitcode(status) not in (0, 3):  # a series may end with an overcast date
        raise click.ClickException(f"this failed: {' '.join(words)}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, printed


if __name__ == "__main__":
    main()
