"""Holding BLAS and OpenCV to one thread while any task runs: tasks are the parallelism, and sums keep their order."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import cv2
import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that it is found)
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_holders: list[list[int]] = []  # for each running task, the counts to go back to


@contextmanager
def one_thread() -> Iterator[None]:
    with _lock:
        _holders.append(_holders[0] if _holders else [count() for count, _ in _pools()])
        for _, limit in _pools() if len(_holders) == 1 else ():
            limit(1)
    try:
        yield
    finally:
        with _lock:
            counts = _holders.pop()
            for (_, limit), count in zip(_pools(), () if _holders else counts, strict=False):
                limit(count)


@cache
def _pools() -> list[tuple[Callable[[], int], Callable[[int], object]]]:
    # threadpoolctl's public setter silently ignores all threads but the first to call it, and any may run a task.
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    blas = [(lib.get_num_threads, getattr(lib, "_real_set_num_threads", lib.set_num_threads)) for lib in libraries]
    return [(cv2.getNumThreads, cv2.setNumThreads), *blas]
