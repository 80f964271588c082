"""Filling many scenes, where one that fails doesn't stop the rest."""

import math
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from msi_fill import methods
from msi_fill.core.naming import Location, as_list, expand, input_names, is_pattern, output_paths, redact
from msi_fill.core.scene import Scene
from msi_fill.engine.runner import start_runner
from msi_fill.errors import InputError, MsiFillError, TooCloudyError, UsageError
from msi_fill.files.outcome import Outcome
from msi_fill.files.pool import Pool, is_by_product
from msi_fill.files.single import FileJob
from msi_fill.options import Options
from msi_fill.output.publish import Destination, file_ids
from msi_fill.progress import say, track


def fill_files(
    scenes: Location | Iterable[Location],
    history: Location | Iterable[Location] | None = None,
    mask: Location | None = None,
    output: Location | None = None,
    *,
    overwrite: bool = False,
    cog: bool = False,
    report: bool = False,
    **options: Any,
) -> Generator[Outcome, None, None]:
    """Fill each scene as `fill_file` does, and yield what became of it, in order. Paths may be patterns.

    A scene that fails is an outcome. What would fail them all, such as a wrong option, is raised.
    """
    chosen = Options(**options)
    method = methods.build(*chosen.stages)
    locations, is_batch = _scene_locations(as_list(scenes), chosen.quiet)
    outputs = output_paths(locations, output)
    pool = Pool(history, mask, chosen, is_batch)
    # All are opened first, so that no output replaces a file that a later scene reads.
    names = track(dict(zip(locations, input_names(locations), strict=True)).items(), "opening", chosen.quiet)
    opened = {location: _try_open(pool, location, name) for location, name in names}
    readable = [scene for scene in opened.values() if isinstance(scene, Scene)]
    protected = pool.protect(readable) | file_ids(map(Path, locations))
    pool.check_offsets(readable)

    def fill(location: str, path: Path) -> Outcome:
        scene = opened[location]
        try:
            if isinstance(scene, Exception):
                raise scene
            destination = Destination(path, overwrite, cog, report, protected)
            return FileJob(pool.inputs(location, scene), destination, chosen, runner).run()
        except Exception as error:
            if isinstance(error, UsageError) and not is_batch:
                raise
            return _failure(location, error)

    pixels = max((scene.grid.height * scene.grid.width for scene in readable), default=1)
    windows = math.ceil(pixels / (chosen.window or method.window) ** 2)
    with ExitStack() as stack:
        runner = stack.enter_context(start_runner(chosen))
        at_once = min(len(locations), runner.scenes_at_once(windows, serial=not method.quick))
        if at_once == 1:
            yield from map(fill, locations, outputs)
        else:
            chosen = replace(chosen, quiet=chosen.quiet or method.quick)  # their bars would garble each other
            threads = ThreadPoolExecutor(at_once)
            stack.callback(threads.shutdown, cancel_futures=True)
            stack.callback(runner.close)  # first, so that on Ctrl-C each scene stops and tidies up
            yield from threads.map(fill, locations, outputs)


def _scene_locations(given: list[str], quiet: bool) -> tuple[list[str], bool]:
    """The scenes, and whether they are a batch. A shell's patterns arrive expanded, so any list is taken for one."""
    if len(given) == 1 and not is_pattern(given[0]):
        return given, False
    found = expand(given)
    scenes = [location for location in found if not is_by_product(location)]
    if not scenes:
        raise InputError("all of these files are outputs of msi-fill; to fill one again, give it alone")
    if len(scenes) < len(found):
        say(f"Passing over {len(found) - len(scenes)} files that are earlier outputs or sidecars", quiet)
    return scenes, True


def _try_open(pool: Pool, location: str, name: str) -> Scene | Exception:
    try:
        return replace(pool.open(location), name=name)
    except Exception as error:
        return error


def _failure(location: str, error: Exception) -> Outcome:
    message = str(error) if isinstance(error, MsiFillError) else f"unexpected {type(error).__name__}: {error}"
    message = " ".join(message.split())
    if Path(redact(location)).name not in message:
        message = f"{location}: {message}"
    return Outcome(location, "too_cloudy" if isinstance(error, TooCloudyError) else "failed", error=redact(message))
