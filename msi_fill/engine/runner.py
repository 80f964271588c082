"""Running Dask tasks with a bounded number in flight, on threads or on a cluster."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any, Self

from dask.delayed import Delayed
from dask.system import CPU_COUNT

from msi_fill.options import Options

DEFAULT_WORKERS = min(CPU_COUNT, 16)  # more would cost memory and wait on the one writer
POLL_SECONDS = 0.2


class Runner:
    """Threads on this machine. Scenes that run side by side share them."""

    def __init__(self, workers: int | None = None) -> None:
        self.workers = workers or DEFAULT_WORKERS
        self.writer_threads = max(1, min(self.workers, CPU_COUNT) // 2)  # compressing is under half the work
        self._threads = ThreadPoolExecutor(self.workers, "msi-fill")
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End every stream, without waiting for the tasks that are running."""
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def share(self, value: Any) -> Any:
        """Something to pass to many tasks in place of a large value, so that it travels once."""
        return value

    def scenes_at_once(self, windows: int, serial: bool) -> int:
        """How many scenes of so many windows keep the workers busy."""
        return 1 if serial else max(1, self.workers // windows)

    def stream(self, tasks: Iterable[Delayed], serial: bool = False) -> Generator[Any, None, None]:
        """Each task's result, in order. A `serial` task takes a whole machine."""
        flying: deque[Any] = deque()
        try:
            for task in tasks:
                if self._closed.is_set():
                    raise CancelledError
                depth = self._depth(serial)
                if not depth:
                    yield task.compute(scheduler="synchronous")
                    continue
                flying.append(self._submit(task))
                while len(flying) >= depth:
                    yield self._next(flying)
            while flying:
                yield self._next(flying)
        finally:
            for future in flying:
                future.cancel()

    def _depth(self, serial: bool) -> int:
        """Tasks in flight, or 0 to run each in the calling thread. The spare ones cover for a slow window."""
        return 0 if serial or self.workers == 1 else 2 * self.workers + 1

    def _next(self, flying: deque[Any]) -> Any:
        while not self._is_done(flying[0]):
            if self._closed.is_set():
                raise CancelledError
        return self._result(flying.popleft())

    def _submit(self, task: Delayed) -> Any:
        return self._threads.submit(task.compute, scheduler="synchronous")

    def _is_done(self, future: Future) -> bool:
        return bool(wait([future], POLL_SECONDS).done)

    def _result(self, future: Any) -> Any:
        return future.result()


def start_runner(options: Options) -> Runner:
    """The runner that `workers` and `scheduler` ask for."""
    if options.scheduler is None:
        return Runner(options.workers)
    from msi_fill.engine.cluster import ClusterRunner

    return ClusterRunner(options.scheduler, options.workers)
