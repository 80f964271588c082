"""The runner for a dask.distributed cluster."""

import pickle
import warnings
from concurrent.futures import CancelledError
from typing import Any

import cloudpickle
import distributed
from dask.delayed import Delayed, delayed

from msi_fill.engine.runner import POLL_SECONDS, Runner
from msi_fill.errors import MsiFillError, UsageError

CONNECT_SECONDS = 10
WORKER_SECONDS = 120  # long enough for a lost worker to be replaced


class ClusterRunner(Runner):
    """Workers read and fill; results come back to this process. `workers` caps the tasks that run at once."""

    def __init__(self, address: str, workers: int | None = None) -> None:
        super().__init__(workers)
        self._address, self._cap = address, workers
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

    def share(self, value: Any) -> Any:
        # Scattered data dies with its worker; the scheduler can run a task again.
        return delayed(self._client.submit(pickle.loads, cloudpickle.dumps(value), pure=False))

    def scenes_at_once(self, windows: int, serial: bool) -> int:
        # A second scene has work for the cluster while the first learns.
        return max(2, (self._processes if serial else self.workers) // windows)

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

    def _depth(self, serial: bool) -> int:
        self._count_workers()
        return self._processes if serial else self._cap or 2 * self.workers

    def _submit(self, task: Delayed) -> Any:
        return self._client.compute(task)

    def _is_done(self, future: Any) -> bool:
        try:
            future.exception(timeout=POLL_SECONDS)
        except TimeoutError:
            self._count_workers()
        except CancelledError as error:
            raise self._lost() from error
        return future.done()

    def _result(self, future: Any) -> Any:
        try:
            return future.result()
        except distributed.KilledWorker as error:
            raise MsiFillError("Dask workers keep dying on one task; give each more memory or fewer threads") from error
        except CancelledError as error:
            raise self._lost() from error
