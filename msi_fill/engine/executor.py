"""Running a stage's tasks, a bounded number at a time, on threads or on a Dask cluster."""

import functools
import os
import pickle
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Self, TypeVar

import cloudpickle
import cv2
import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that its threads are limited too)
from threadpoolctl import ThreadpoolController

from msi_fill.errors import MsiFillError, UsageError
from msi_fill.options import Options
from msi_fill.progress import track
from msi_fill.sources.remote import stop_waiting_on

T = TypeVar("T")
R = TypeVar("R")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
MOST_WORKERS = 16  # by default; more would cost memory and wait on the one writer
POLL_SECONDS = 0.2
CONNECT_SECONDS = 10
WORKER_SECONDS = 120  # long enough for a lost worker to be replaced


class Executor:
    """Threads on this machine. With one worker, tasks run in the calling thread."""

    def __init__(self, workers: int | None = None, quiet: bool = True) -> None:
        self.workers, self.quiet = workers or min(CORES, MOST_WORKERS), quiet
        self.writer_threads = min(self.workers, CORES)  # over clear ground, compressing is most of the work
        self._closed = threading.Event()
        self._threads = ThreadPoolExecutor(self.workers, "msi-fill", stop_waiting_on, (self._closed,))
        self._local = threading.local()
        self._exit = ExitStack()

    def __enter__(self) -> Self:
        self._exit.enter_context(one_blas_thread())
        return self

    def __exit__(self, *_: object) -> None:
        with self._exit:
            self.close()

    def close(self) -> None:
        """End every `map`, without waiting for the tasks that are running."""
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def map(
        self,
        function: Callable[..., R],
        items: Sequence[Any],
        *shared: Any,
        label: str = "",
        at_once: int | None = None,
    ) -> Generator[R, None, None]:
        """`function(*shared, item)` for each item, in order. Heavy tasks say how many one machine can run `at_once`.

        What is `shared` travels to a cluster once, however many calls name it.
        """
        quiet = self.quiet or not label or len(items) < 2 or self._is_side_by_side
        with closing(self._results(function, items, shared, at_once)) as results:
            yield from track(results, label, quiet, len(items))

    def call(self, function: Callable[..., R], *shared: Any) -> R:
        """One task."""
        [result] = self.map(function, shared[-1:], *shared[:-1])
        return result

    def side_by_side(
        self, function: Callable[[T], R], targets: Sequence[T], windows: int, serial: bool
    ) -> Generator[R, None, None]:
        """`function` of each target, in order and in this process; as many at once as keep the workers busy."""
        at_once = min(len(targets), self._targets_at_once(windows, serial))
        if at_once <= 1:
            yield from map(function, targets)
            return

        def enter() -> None:
            self._local.side_by_side = True
            stop_waiting_on(self._closed)

        threads = ThreadPoolExecutor(at_once, initializer=enter)
        try:
            yield from threads.map(function, targets)
        except BaseException:
            self.close()  # so that on Ctrl-C each target stops and tidies up
            raise
        finally:
            threads.shutdown(cancel_futures=True)

    @property
    def _is_side_by_side(self) -> bool:
        """Then this thread's bars would garble the others'."""
        return getattr(self._local, "side_by_side", False)

    def _results(
        self, function: Callable, items: Iterable, shared: tuple, at_once: int | None
    ) -> Generator[Any, None, None]:
        running: deque[Any] = deque()
        try:
            for item in items:
                if self._closed.is_set():
                    raise CancelledError
                if not (depth := self._depth(at_once)):
                    yield function(*shared, item)
                    continue
                running.append(self._submit(function, shared, item))
                while len(running) >= depth:
                    yield self._next(running)
            while running:
                yield self._next(running)
        finally:
            for future in running:
                future.cancel()

    def _next(self, running: deque[Any]) -> Any:
        while not self._is_done(running[0]):
            if self._closed.is_set():
                raise CancelledError
        return self._result(running.popleft())

    def _targets_at_once(self, windows: int, serial: bool) -> int:
        return 1 if serial else self.workers // windows

    def _depth(self, at_once: int | None) -> int:
        """Tasks under way, or 0 to run each in the calling thread. The spare ones cover for a slow window."""
        return 0 if 1 in (at_once, self.workers) else at_once or 2 * self.workers + 1

    def _submit(self, function: Callable, shared: tuple, item: Any) -> Any:
        return self._threads.submit(function, *shared, item)

    def _is_done(self, future: Any) -> bool:
        return bool(wait([future], POLL_SECONDS).done)

    def _result(self, future: Any) -> Any:
        return future.result()


class ClusterExecutor(Executor):
    """Workers read and fill; results come back to this process. `workers` caps the tasks that run at once."""

    def __init__(self, address: str, workers: int | None, quiet: bool) -> None:
        import distributed  # slow to import

        super().__init__(workers, quiet)
        self._address, self._cap = address, workers
        self._sent: dict[int, Any] = {}
        self._sending = threading.Lock()
        # A model is sent once a scene, which is what this warning recommends.
        warnings.filterwarnings("ignore", "Sending large graph", module="distributed")
        try:
            self._client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except ValueError as error:
            raise UsageError(f"--scheduler {address}: {error}; give an address like tcp://127.0.0.1:8786") from error
        except OSError as error:
            raise MsiFillError(f"no Dask scheduler answers at {address}; start one with `dask scheduler`") from error
        try:
            self._count_workers()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        super().close()
        self._client.close()

    def _count_workers(self) -> None:
        """Follow a cluster that grows and shrinks."""
        try:
            if self._client.status != "running":
                raise OSError(self._client.status)
            if not (threads := self._client.nthreads()):
                self._client.wait_for_workers(1, timeout=WORKER_SECONDS)
                threads = self._client.nthreads()
        except TimeoutError as error:
            raise MsiFillError(f"the cluster has no workers; start some with `dask worker {self._address}`") from error
        except OSError as error:
            raise self._lost() from error
        self._processes = max(1, min(len(threads), self._cap or len(threads)))
        self.workers = max(1, min(sum(threads.values()), self._cap or sum(threads.values())))

    def _lost(self) -> MsiFillError:
        return MsiFillError(f"lost the Dask scheduler at {self._address}; run the command again once it is back")

    def _targets_at_once(self, windows: int, serial: bool) -> int:
        # A second target has work for the cluster while the first learns.
        return max(2, (self._processes if serial else self.workers) // windows)

    def _depth(self, at_once: int | None) -> int:
        self._count_workers()
        return self._processes if at_once else self._cap or 2 * self.workers

    def _submit(self, function: Callable, shared: tuple, item: Any) -> Any:
        sent = list(map(self._share, shared))
        return self._client.submit(_on_worker, function, cloudpickle.dumps(item), *sent, pure=False)

    def _share(self, value: Any) -> Any:
        """A future of the value, kept for as long as the value lives."""
        with self._sending:
            if (future := self._sent.get(id(value))) is None:
                # Scattered data dies with its worker; the scheduler can run a task again.
                future = self._client.submit(pickle.loads, cloudpickle.dumps(value), pure=False)
                if hasattr(value, "__weakref__"):
                    self._sent[id(value)] = future
                    weakref.finalize(value, self._sent.pop, id(value))
            return future

    def _is_done(self, future: Any) -> bool:
        try:
            future.exception(timeout=POLL_SECONDS)
        except TimeoutError:
            self._count_workers()
        except CancelledError as error:
            raise self._lost() from error
        return future.done()

    def _result(self, future: Any) -> Any:
        from distributed import KilledWorker

        try:
            return future.result()
        except KilledWorker as error:
            raise MsiFillError("Dask workers keep dying on one task; give each more memory or fewer threads") from error
        except CancelledError as error:
            raise self._lost() from error


def start_executor(options: Options) -> Executor:
    """The executor that `workers` and `scheduler` ask for."""
    if options.scheduler is None:
        return Executor(options.workers, options.quiet)
    return ClusterExecutor(options.scheduler, options.workers, options.quiet)


def _on_worker(function: Callable[..., R], item: bytes, *shared: Any) -> R:
    """The item comes pickled, as Dask would look into a tuple for tasks and keys."""
    with one_blas_thread():
        return function(*shared, pickle.loads(item))


_limit_lock = threading.Lock()
_limits: list[list[int]] = []  # for each holder, the thread counts to go back to


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Hold BLAS and OpenCV to one thread: tasks are the parallelism, and sums keep their order."""
    with _limit_lock:
        _limits.append(_limits[0] if _limits else [cv2.getNumThreads(), *(lib.num_threads for lib in _blas())])
        if len(_limits) == 1:
            _set_threads([1] * len(_limits[0]))
    try:
        yield
    finally:
        with _limit_lock:
            counts = _limits.pop()
            if not (_limits or sys.is_finalizing()):  # no thread can start once Python is exiting
                _set_threads(counts)


def _set_threads(counts: list[int]) -> None:
    def set_blas() -> None:
        for library, count in zip(_blas(), counts[1:], strict=True):
            if library.num_threads != count:
                library.set_num_threads(count)

    cv2.setNumThreads(counts[0])
    # threadpoolctl obeys one thread until that ends. So ask from one that ends at once, then from this one, which it
    # may be obeying already.
    brief = threading.Thread(target=set_blas)
    brief.start()
    brief.join()
    set_blas()


@functools.cache
def _blas() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers
