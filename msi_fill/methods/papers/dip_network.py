"""The authors' Deep Image Prior network, layer by layer. `dip_fast` computes the same function faster."""

import torch
from torch import nn

WIDTHS = (16, 32, 64, 128, 128, 128)
MULTIPLE = 2 ** len(WIDTHS)  # of the sides
SLOPE = 0.2


def _norm(width: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(width, track_running_stats=False)


class Layer(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2)
        self.norm = _norm(outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.leaky_relu(self.norm(self.convolution(x)), SLOPE, inplace=True)


class UpStage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm = _norm(inputs)
        self.wide = Layer(inputs, outputs, 5)
        self.narrow = Layer(outputs, outputs, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.narrow(self.wide(self.norm(nn.functional.interpolate(x, scale_factor=2))))


class DipNetwork(nn.Module):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.down = nn.Sequential()
        for inputs, width in zip((2, *WIDTHS), WIDTHS, strict=False):
            self.down.extend([Layer(inputs, width, 3, stride=2), Layer(width, width, 3)])
        rising = WIDTHS[::-1]
        self.up = nn.Sequential(*map(UpStage, (rising[0], *rising), rising))
        self.head = nn.Conv2d(WIDTHS[0], outputs, 1)

    def forward(self, grid: torch.Tensor) -> torch.Tensor:
        return self.head(self.up(self.down(grid)))


def coordinates(shape: tuple[int, int]) -> torch.Tensor:
    """The network's only input: (1, 2, y, x), each pixel's row and column as shares of the sides."""
    return torch.stack(torch.meshgrid(*(torch.arange(side) / side for side in shape), indexing="ij"))[None]
