"""Seconds a step of the Deep Image Prior on 256x256x13: ours, and the same network layer by layer."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import click
import numpy as np
import torch

from msi_fill.methods.papers import fitting
from msi_fill.methods.papers.dip_network import DipFit, DipNetwork, coordinates

SHAPE = (13, 256, 256)
RATE = 0.02


def layer_by_layer(values: np.ndarray, known: np.ndarray, device: torch.device) -> Iterator[float]:
    network = DipNetwork(len(values)).to(device)
    optimiser = torch.optim.Adam(network.parameters(), RATE)
    grid = coordinates(values.shape[1:]).to(device)
    target, weight = (
        torch.tensor(array, dtype=torch.float32, device=device) for array in (values, known / known.sum())
    )

    while True:
        optimiser.zero_grad()
        loss = ((network(grid)[0] - target).square() * weight).sum()
        loss.backward()
        optimiser.step()
        yield loss.item()


def seconds_a_step(fits: list[Iterator[float]], steps: int, warm_up: int) -> float:
    """Of all the fits together, each on a thread."""
    with ThreadPoolExecutor(len(fits)) as threads:
        for count in (warm_up, steps):
            start = time.perf_counter()
            list(threads.map(list, [islice(fit, count) for fit in fits]))
    return (time.perf_counter() - start) / (steps * len(fits))


@click.command(help=__doc__)
@click.option("--steps", default=25, show_default=True, type=click.IntRange(min=1), help="Try 1000 on a GPU.")
@click.option("--windows", default=1, show_default=True, type=click.IntRange(min=1), help="Our fits at once.")
@click.option("--device", default="auto")
def main(steps: int, windows: int, device: str) -> None:
    rng = np.random.default_rng(0)
    values, known = rng.random(SHAPE, np.float32), rng.random(SHAPE) > 0.3
    plain = seconds_a_step([layer_by_layer(values, known, fitting.pick_device(device))], steps, 1)
    fits = [DipFit(values, known, RATE, rng, device) for _ in range(windows)]
    warm_up = fitting.WARM_UP + fits[0].stream.burst
    ours = seconds_a_step([fit.losses(warm_up + steps, quiet=False) for fit in fits], steps, warm_up)
    for name, seconds in {"layer by layer": plain, "ours": ours}.items():
        click.echo(f"{name}: {seconds:.4f} s a step, {4000 * seconds:.1f} s for 4,000")
    click.echo(f"{plain / ours:.1f} times as fast, on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
