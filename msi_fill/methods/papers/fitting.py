"""What the papers' fits share: the device, CUDA graphs, seeded weights, a test for divergence and a timer."""

import math
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from msi_fill.errors import FitError, UsageError
from msi_fill.methods.papers import GPU_LOCK
from msi_fill.progress import say

N = TypeVar("N", bound=nn.Module)
Step = Callable[[], torch.Tensor]  # one step of a fit, which gives its loss
WARM_UP = 3  # steps before a capture, in which Adam, cuDNN and cuBLAS allocate their state
POLL_SECONDS = 0.001


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        with GPU_LOCK:
            return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"torch can't use the device {name!r} here; try --device cpu") from error


class Stream:
    """Where one fit's steps run. This one takes them as they come."""

    burst = 1  # steps between two readings of the loss

    @contextmanager
    def current(self) -> Iterator[None]:
        """Every use of the fit's tensors belongs inside."""
        yield

    def repeat(
        self, step: Step, optimiser: torch.optim.Optimizer, steps: int, quiet: bool
    ) -> Generator[float, None, None]:
        """Take the steps, and give each one's loss."""
        for _ in range(steps):
            yield step().item()


class CudaStream(Stream):
    """Captures the step as a CUDA graph and replays it, as launching its small kernels takes longer than running them.

    Fits on several threads take turns to queue a burst of steps, and the GPU runs their streams side by side.
    """

    burst = 25

    def __init__(self, device: torch.device) -> None:
        with GPU_LOCK:
            self.side = torch.cuda.Stream(device)

    @contextmanager
    def current(self) -> Iterator[None]:
        with GPU_LOCK, torch.cuda.stream(self.side):
            yield

    def repeat(
        self, step: Step, optimiser: torch.optim.Optimizer, steps: int, quiet: bool
    ) -> Generator[float, None, None]:
        # A capturable optimiser warns, on its first step, that it is not being captured.
        with self.current(), warnings.catch_warnings(action="ignore", category=UserWarning):
            first = [step().item() for _ in range(min(steps, WARM_UP))]
        yield from first
        if steps <= WARM_UP:
            return
        with self.current():
            optimiser.zero_grad()
            graph = self._captured(step, quiet)
        try:
            for done in range(WARM_UP, steps, self.burst):
                yield from self._burst(graph.replay if graph else step, min(self.burst, steps - done))
        finally:
            with self.current():
                if graph:
                    graph.free()

    def _captured(self, step: Step, quiet: bool) -> "_Graph | None":
        try:
            return _Graph(step, self.side)
        except RuntimeError as error:  # capturing runs nothing, so the fit is as it was
            cause = str(error).strip().partition("\n")[0]
            say(f"warning: this fit will be slow, as its step can't be captured as a CUDA graph ({cause})", quiet)
            return None

    def _burst(self, step: Step, steps: int) -> list[float]:
        with self.current():
            losses = torch.stack([step() for _ in range(steps)])
        while True:  # a blocking wait would hold the lock, and leave the other streams with nothing queued
            with self.current():
                if self.side.query():
                    return losses.tolist()
            time.sleep(POLL_SECONDS)


class _Graph:
    def __init__(self, step: Step, side: torch.cuda.Stream) -> None:
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=side):
            self.loss = step()

    def replay(self) -> torch.Tensor:
        self.graph.replay()
        return self.loss.clone()  # the next replay writes to the same memory

    def free(self) -> None:
        """At a known time: left to the garbage collector, it could happen during another fit's capture."""
        self.graph.reset()


def stream_on(device: torch.device) -> Stream:
    return CudaStream(device) if device.type == "cuda" else Stream()


def seeded(rng: np.random.Generator) -> torch.Generator:
    return torch.Generator().manual_seed(int(rng.integers(2**62)))


def initialised(build: Callable[[], N], rng: np.random.Generator) -> N:
    """A new network with torch's usual starting weights, but drawn from `rng` and not from the global generator."""
    with torch.device("meta"):
        network = build()
    generator = seeded(rng)
    for module in network.to_empty(device="cpu").modules():
        if isinstance(module, nn.Conv2d):
            bound = 1 / math.sqrt(module.weight[0].numel())
            for parameter in module.parameters():
                nn.init.uniform_(parameter, -bound, bound, generator)
        elif isinstance(module, nn.BatchNorm2d):
            module.reset_parameters()
    return network


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's activations back to the system, which costs a sixth of the step.

    Freeing one large block raises its thresholds for that (see mallopt(3), M_MMAP_THRESHOLD). Harmless elsewhere.
    """
    np.empty(31 << 20, np.uint8)


def check_progress(losses: Sequence[float], stage: str) -> None:
    """Raise if the fit has left the numbers, or has settled far above where it began. Early spikes are normal."""
    runaway = len(losses) >= 30 and min(losses[-20:]) > max(2 * losses[0], 0.1)
    if runaway or not math.isfinite(losses[-1]):
        raise FitError(
            f"the {stage} fit diverged: its loss went from {losses[0]:.3g} to {losses[-1]:.3g} in {len(losses)} steps; "
            f"lower {stage}.rate"
        )


def seconds_a_step(step: Callable[[], object]) -> float:
    step()  # the first is slow
    times: list[float] = []
    while len(times) < 5 and sum(times) < 1:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return median(times)
