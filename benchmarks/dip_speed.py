"""Seconds a step of the Deep Image Prior on 256x256x13: ours, and the same network layer by layer."""

import time
from collections.abc import Callable

import click
import numpy as np
import torch

from msi_fill.methods.papers import fitting
from msi_fill.methods.papers.dip_fit import DipFit
from msi_fill.methods.papers.dip_network import DipNetwork, coordinates

SHAPE = (13, 256, 256)
RATE = 0.02


def layer_by_layer(values: np.ndarray, known: np.ndarray, device: torch.device) -> Callable[[], float]:
    network = DipNetwork(len(values)).to(device)
    optimiser = torch.optim.Adam(network.parameters(), RATE)
    grid = coordinates(values.shape[1:]).to(device)
    target, weight = (
        torch.tensor(array, dtype=torch.float32, device=device) for array in (values, known / known.sum())
    )

    def step() -> float:
        optimiser.zero_grad()
        loss = ((network(grid)[0] - target).square() * weight).sum()
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


@click.command(help=__doc__)
@click.option("--steps", default=15, show_default=True, type=click.IntRange(min=1))
@click.option("--device", default="auto")
def main(steps: int, device: str) -> None:
    rng = np.random.default_rng(0)
    values, known = rng.random(SHAPE, np.float32), rng.random(SHAPE) > 0.3
    rivals = {
        "layer by layer": layer_by_layer(values, known, fitting.pick_device(device)),
        "ours": DipFit(values, known, RATE, rng, device).step,
    }
    seconds = {}
    for name, step in rivals.items():
        times = []
        for _ in range(steps + 1):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        seconds[name] = np.median(times[1:])
        click.echo(f"{name}: {seconds[name]:.4f} s a step")
    click.echo(f"{seconds['layer by layer'] / seconds['ours']:.1f} times as fast, on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
