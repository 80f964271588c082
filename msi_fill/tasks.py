"""The engine's steps as Dask tasks: run stage by stage when there is a runner, and left as one graph otherwise."""

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
from dask.delayed import Delayed, delayed
from threadpoolctl import ThreadpoolController

from msi_fill.io.layers import Unread
from msi_fill.progress import track
from msi_fill.runner import Runner
from msi_fill.scene import Pixels, Scene
from msi_fill.windows import Window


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
        return task(function, *args) if self.runner is None else function(*args)

    def run(self, function: Callable, *args: Any) -> Any:
        """As `call`, for work that belongs on a worker."""
        return self.each("", [task(function, *map(self.share, args))])[0]

    def share(self, value: Any) -> Any:
        return value if self.runner is None else self.runner.share(value)


def task(function: Callable, *args: Any) -> Delayed:
    """A delayed call. Arguments may be tasks, or lists of them; nothing else is looked into or hashed."""
    name = f"{function.__name__.strip('_')}-{uuid.uuid4().hex}"
    return delayed(_call)(function, *map(_argument, args), dask_key_name=name)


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


class _Opaque:
    def __init__(self, value: Any) -> None:
        self.value = value


def _argument(value: Any) -> Any:
    if isinstance(value, list):
        return [_argument(item) for item in value]
    return value if isinstance(value, Delayed) else _Opaque(value)


def _opened(value: Any) -> Any:
    if isinstance(value, list):
        return [_opened(item) for item in value]
    return value.value if isinstance(value, _Opaque) else value


def _call(function: Callable, *args: Any) -> Any:
    with _ONE_THREAD.held():
        return function(*map(_opened, args))


class _OneThread:
    """Holds BLAS and OpenCV to one thread while any task runs: tasks are the parallelism, and sums keep their order."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._blas = _thread_pools().limit(limits=1, user_api="blas")
                self._opencv = cv2.getNumThreads()
                cv2.setNumThreads(1)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._blas.restore_original_limits()
                    cv2.setNumThreads(self._opencv)


_thread_pools = cache(ThreadpoolController)
_ONE_THREAD = _OneThread()
