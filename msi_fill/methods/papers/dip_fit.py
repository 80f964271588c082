"""Fitting the Deep Image Prior to one image."""

import math

import numpy as np
import torch

from msi_fill.methods.base import Context
from msi_fill.methods.papers import fitting
from msi_fill.methods.papers.dip_fast import FastDip
from msi_fill.methods.papers.dip_network import MULTIPLE, DipNetwork
from msi_fill.methods.papers.images import padded
from msi_fill.progress import track

SMALLEST_SIDE = 2 * MULTIPLE  # BatchNorm needs more than one pixel in the deepest layer


class DipFit:
    def __init__(self, values: np.ndarray, known: np.ndarray, rate: float, rng: np.random.Generator, device: str):
        self.shape = values.shape[1:]
        target, known = (padded(image, MULTIPLE, SMALLEST_SIDE) for image in (values, known))
        on = fitting.pick_device(device)
        self.network = FastDip(fitting.initialised(lambda: DipNetwork(len(values)), rng), target.shape[1:]).to(on)
        self.optimiser = torch.optim.Adam(self.network.parameters(), rate, fused=on.type == "cpu" or None)
        self.count = max(int(known.sum()), 1)
        self.target = torch.tensor(self.network.as_table(target), dtype=torch.float32, device=on)
        self.weight = torch.tensor(self.network.as_table(known) * (2 / self.count), dtype=torch.float32, device=on)
        self.losses: list[float] = []
        self.least_loss, self.best = math.inf, self.target
        fitting.keep_freed_memory()

    def step(self) -> None:
        output = self.network()
        # The gradient of the MSE over the known entries, written out: autograd makes three more passes for it.
        gradient = (output.detach() - self.target).mul_(self.weight)
        loss = float(gradient.view(-1) @ gradient.view(-1)) * self.count / 4
        self.losses.append(loss)
        if loss < self.least_loss:
            self.least_loss, self.best = loss, output.detach()
        self.optimiser.zero_grad()
        output.backward(gradient)
        self.optimiser.step()

    def run(self, steps: int, context: Context) -> np.ndarray:
        """The output with the least loss: at the paper's rate the last one may be in a spike."""
        for _ in track(range(steps), "dip", context.quiet):
            self.step()
            fitting.check_progress(self.losses, "dip")
        return self.network.as_image(self.best.cpu().numpy())[:, : self.shape[0], : self.shape[1]]
