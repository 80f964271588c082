"""What the papers' fits share: the device, seeded weights, a test for divergence and a stopwatch."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from msi_fill.errors import FitError, UsageError

N = TypeVar("N", bound=nn.Module)


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"torch can't use the device {name!r} here; try --device cpu") from error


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
