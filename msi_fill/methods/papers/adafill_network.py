"""AdaFill's network, and its checkpoints."""

from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from msi_fill.errors import InputError
from msi_fill.methods.papers.fitting import initialised

MULTIPLE = 4  # of the sides
HOLES, HISTORY = 3, slice(4, None)  # channels of the input
DEFAULT_WIDTH, DEFAULT_BLOCKS = 16, 4


def _layer(inputs: int, outputs: int, stride: int = 1, enlarge: bool = False) -> nn.Sequential:
    resize = [nn.Upsample(scale_factor=2)] if enlarge else []
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(True), *resize, nn.Conv2d(inputs, outputs, 3, stride, 1))


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class AdaFillNetwork(nn.Module):
    """Takes RGB in -1..1 and a mask, then the same for the history if it has one. The paper's is (64, 8, False)."""

    def __init__(self, width: int, blocks: int, history: bool) -> None:
        super().__init__()
        self.first = nn.Conv2d(8 if history else 4, width, 3, padding=1)
        deep = 4 * width
        self.encoder = nn.Sequential(_layer(width, 2 * width, stride=2), _layer(2 * width, deep, stride=2))
        self.middle = nn.Sequential(*(Residual(_layer(deep, deep), _layer(deep, deep)) for _ in range(blocks)))
        self.decoder = nn.Sequential(
            _layer(deep, 2 * width, enlarge=True), _layer(2 * width, width, enlarge=True), _layer(width, 3)
        )
        # Ours: the history's fine detail would not survive the encoder, so it also goes straight to the output.
        self.shortcut = nn.Conv2d(3, 3, 3, padding=1, bias=False) if history else None

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = self.decoder(self.middle(self.encoder(self.first(image))))
        if self.shortcut is not None:
            x = x + self.shortcut(image[:, HISTORY][:, :3].clamp(-0.95, 0.95).atanh())
        return x.tanh()


def save(network: AdaFillNetwork, path: Path) -> None:
    save_file({name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}, path)


def start(
    checkpoint: str | None, width: int | None, blocks: int | None, history: bool, rng: np.random.Generator
) -> AdaFillNetwork:
    if not checkpoint:
        network = initialised(lambda: AdaFillNetwork(width or DEFAULT_WIDTH, blocks or DEFAULT_BLOCKS, history), rng)
        if network.shortcut is not None:
            nn.init.dirac_(network.shortcut.weight)
        return network
    try:
        state = load_file(Path(checkpoint).expanduser())
        first = state["first.weight"]
        depth = len({name.split(".")[1] for name in state if name.startswith("middle.")})
        network = initialised(lambda: AdaFillNetwork(len(first), depth, history), rng)
        # Weights for a history are dropped or start at 0, so that the network behaves as it did without one.
        state["first.weight"] = nn.functional.pad(first, (0, 0, 0, 0, 0, network.first.in_channels - first.shape[1]))
        shortcut = state.pop("shortcut.weight", torch.zeros(3, 3, 3, 3))
        network.load_state_dict(state | ({"shortcut.weight": shortcut} if history else {}))
    except (OSError, SafetensorError, LookupError, RuntimeError) as error:
        raise InputError(
            f"{checkpoint} is no AdaFill checkpoint; make one with pipelines/pretrain_adafill.py"
        ) from error
    if width not in (None, len(first)) or blocks not in (None, depth):
        raise InputError(
            f"{checkpoint} has width {len(first)} and {depth} blocks; adafill.width and adafill.blocks must agree"
        )
    return network
