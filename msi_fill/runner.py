"""Running Dask tasks with a bounded number in flight."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dask.delayed import Delayed


class Runner:
    def __init__(self, workers: int | None = None) -> None:
        self.workers = workers or os.cpu_count() or 1

    def share(self, value: Any) -> Any:
        """Something to pass to many tasks in place of a large value, so that it travels once."""
        return value

    def stream(self, tasks: Iterable[Delayed], serial: bool = False) -> Iterator[Any]:
        """Each task's result, in order."""
        workers = 1 if serial else self.workers
        with ThreadPoolExecutor(workers) as pool:
            flying: deque = deque()
            for task in tasks:
                flying.append(pool.submit(task.compute, scheduler="synchronous"))
                if len(flying) > workers:
                    yield flying.popleft().result()
            while flying:
                yield flying.popleft().result()
