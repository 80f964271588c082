"""The engine's steps as Dask tasks: run stage by stage when there is a runner, and left as one graph otherwise."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef

from msi_fill.core.grid import Window
from msi_fill.core.scene import Pixels, Scene
from msi_fill.engine.runner import Runner
from msi_fill.engine.threads import one_thread
from msi_fill.progress import track
from msi_fill.sources.layers import Unread


@dataclass(frozen=True)
class Stages:
    runner: Runner | None
    quiet: bool

    def each(self, label: str, tasks: Sequence[Delayed]) -> list[Any]:
        """The tasks' results, or the tasks themselves."""
        if self.runner is None:
            return list(tasks)
        return list(track(self.runner.stream(tasks), label, self.quiet, len(tasks)))

    def call(self, function: Callable, *args: Any) -> Any:
        """The function's result, or a task that gives it."""
        return task(function, *args) if self.runner is None else _call(function, *args)

    def run(self, function: Callable, *args: Any) -> Any:
        """As `call`, for work that belongs on a worker. A bar of one step would tell nothing."""
        return replace(self, quiet=True).each("", [task(function, *map(self.share, args))])[0]

    def share(self, value: Any) -> Any:
        return value if self.runner is None else self.runner.share(value)


def task(function: Callable, *args: Any) -> Delayed:
    """A delayed call. Arguments may be tasks, or lists of them; nothing else is looked into or hashed.

    `dask.delayed` would optimise and copy the whole graph behind each list of tasks, at every call.
    """
    name = f"{function.__name__.strip('_')}-{uuid.uuid4().hex}"
    needed: dict[Any, Any] = {}

    def node(value: Any) -> Any:
        if isinstance(value, list):
            return List(*map(node, value))
        if isinstance(value, Delayed):
            needed[value.__dask_layers__()] = value  # the chunks of one array share a layer
            return TaskRef(value.key)
        return DataNode(None, value)

    call = Task(name, _call, function, *map(node, args))
    return Delayed(name, HighLevelGraph.from_collections(name, {name: call}, list(needed.values())))


def staged(scene: Scene, window: Window) -> Scene | Delayed:
    """The scene as a task's argument, readable within `window`."""
    window = window.clipped(scene.grid.window)
    pixels = scene.pixels.staged(window)
    return task(_with_pixels, scene.with_pixels(Unread()), pixels) if isinstance(pixels, Delayed) else scene


def after(scene: Scene, gate: Any) -> Scene:
    """The scene for a pass that starts once `gate` is done."""
    return scene.with_pixels(scene.pixels.after(gate)) if isinstance(gate, Delayed) else scene


def _with_pixels(scene: Scene, pixels: Pixels) -> Scene:
    return scene.with_pixels(pixels)


def _call(function: Callable, *args: Any) -> Any:
    with one_thread():
        return function(*args)
