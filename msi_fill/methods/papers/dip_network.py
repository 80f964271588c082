"""The Deep Image Prior's network, and its fit to one image.

`DipNetwork` is the authors', layer by layer. `FastDip` gives the same outputs and gradients for a fraction of the
arithmetic. Nine tenths of the work is in "enlarge by 2, then convolve 5x5", and both forms of that here work on the
small image. Activations are (pixel, channel) tables, in whichever order the last step left them, since normalisation
and 1x1 convolutions don't mind; `places` says which row each pixel is in. Biases that a BatchNorm removes are left out.
"""

import math
import sys
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import nn
from torch.nn import functional

from msi_fill.methods.base import Context
from msi_fill.methods.papers import fitting, padded
from msi_fill.progress import track

WIDTHS = (16, 32, 64, 128, 128, 128)
MULTIPLE = 2 ** len(WIDTHS)  # of the sides
SLOPE = 0.2
SMALLEST_SIDE = 2 * MULTIPLE  # BatchNorm needs more than one pixel in the deepest layer
# Winograd's F(4, 3) (Lavin and Gray 2016): 4 outputs of a 3-tap filter from 6 products.
TILE = 4
TO_PRODUCTS = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
FILTER_TO_PRODUCTS = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
FROM_PRODUCTS = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
# On an enlarged image a 5-tap filter is two 3-tap filters on the small one: for the even outputs, and for the odd.
PHASES = np.array(
    [[[1, 1, 0, 0, 0], [0, 0, 1, 1, 0], [0, 0, 0, 0, 1]], [[1, 0, 0, 0, 0], [0, 1, 1, 0, 0], [0, 0, 0, 1, 1]]]
)
# Below this many pixels, transforming the filters costs more than it saves.
FEWEST_FOR_WINOGRAD = 1024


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


class _Bags(nn.Module):
    def __init__(self, matrix: sparse.csr_array) -> None:
        super().__init__()
        self.members = nn.Buffer(torch.tensor(matrix.indices, dtype=torch.int32))
        self.starts = nn.Buffer(torch.tensor(matrix.indptr, dtype=torch.int32))

    def forward(self, table: torch.Tensor) -> torch.Tensor:
        table = table.detach().contiguous()
        return functional.embedding_bag(self.members, table, self.starts, mode="sum", include_last_offset=True)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: torch.Tensor, bags: _Bags, transposed: _Bags) -> torch.Tensor:
        context.transposed = transposed
        return bags(table)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return context.transposed(gradient), None, None


class RowSums(nn.Module):
    """Row i of the result is the sum of the table's rows `members[i]`; negative members are zero padding."""

    def __init__(self, members: np.ndarray, table_rows: int) -> None:
        super().__init__()
        real = members >= 0
        entries = np.ones(real.sum()), (real.nonzero()[0], members[real])
        matrix = sparse.csr_array(entries, shape=(len(members), table_rows))
        self.bags, self.transposed = _Bags(matrix), _Bags(matrix.T.tocsr())

    def forward(self, table: torch.Tensor) -> torch.Tensor:
        return _Sum.apply(table, self.bags, self.transposed)


class SummedTaps(nn.Module):
    """Multiplies each small pixel by all 25 taps, once, and adds the products up where they belong."""

    def __init__(self, weight: torch.Tensor, places: np.ndarray) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        enlarged = np.pad(places.repeat(2, 0).repeat(2, 1), 2, constant_values=-1)
        under_taps = np.lib.stride_tricks.sliding_window_view(enlarged, (5, 5))
        self.add = RowSums(under_taps.reshape(-1, 25) * 25 + np.arange(25), places.size * 25)
        self.places = np.arange(4 * places.size).reshape(under_taps.shape[:2])

    def forward(self, table: torch.Tensor) -> torch.Tensor:
        return self.add(functional.linear(table, self.weight.flatten(0, 1)).view(-1, self.weight.shape[1]))


class Winograd(nn.Module):
    """Four 3x3 convolutions of the small image, one for each pixel of a 2x2 square, in tiles of 4x4."""

    def __init__(self, weight: torch.Tensor, places: np.ndarray) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        padded = np.pad(places, 1, constant_values=-1)
        tiles = np.lib.stride_tricks.sliding_window_view(padded, (TILE + 2, TILE + 2))[::TILE, ::TILE]
        self.cut = RowSums(tiles.transpose(2, 3, 0, 1).reshape(-1, 1), places.size)
        filters = FILTER_TO_PRODUCTS @ PHASES
        both_ways = np.einsum("pik,qjl->ijpqkl", filters, filters).reshape(-1, 25)
        self.filter_to_products = nn.Buffer(torch.tensor(both_ways, dtype=weight.dtype))
        self.to_products = nn.Buffer(torch.tensor(np.kron(TO_PRODUCTS, TO_PRODUCTS), dtype=weight.dtype))
        self.from_products = nn.Buffer(torch.tensor(np.kron(FROM_PRODUCTS, FROM_PRODUCTS), dtype=weight.dtype))
        rows = np.arange(4 * places.size).reshape(TILE, TILE, *tiles.shape[:2], 2, 2)
        self.places = rows.transpose(2, 0, 4, 3, 1, 5).reshape(2 * len(places), -1)

    def forward(self, table: torch.Tensor) -> torch.Tensor:
        _, outputs, inputs = self.weight.shape
        products = len(self.to_products)
        tiles = (self.to_products @ self.cut(table).view(products, -1)).view(products, -1, inputs)
        filters = (self.filter_to_products @ self.weight.flatten(1)).view(products, -1, inputs)
        return (self.from_products @ torch.bmm(tiles, filters.mT).flatten(1)).view(-1, outputs)


def by_tap(weight: torch.Tensor) -> torch.Tensor:
    """A convolution's (output, input, y, x) weights as (tap, output, input)."""
    return weight.detach().flatten(2).permute(2, 0, 1).contiguous()


def _normalised(x: torch.Tensor, norm: nn.BatchNorm2d) -> torch.Tensor:
    return functional.batch_norm(x, None, None, norm.weight, norm.bias, training=True, eps=norm.eps)


def _activated(x: torch.Tensor, norm: nn.BatchNorm2d) -> torch.Tensor:
    return functional.leaky_relu_(_normalised(x, norm), SLOPE)


class FastUpStage(nn.Module):
    def __init__(self, stage: UpStage, places: np.ndarray) -> None:
        super().__init__()
        form = Winograd if places.size >= FEWEST_FOR_WINOGRAD and not np.any(np.mod(places.shape, TILE)) else SummedTaps
        self.norm, self.wide_norm, self.narrow = stage.norm, stage.wide.norm, stage.narrow
        self.wide = form(by_tap(stage.wide.convolution.weight), places)

    def forward(self, table: torch.Tensor) -> torch.Tensor:
        # Enlarging changes neither mean nor variance, so the small image can be normalised instead.
        table = _activated(self.wide(_normalised(table, self.norm)), self.wide_norm)
        return _activated(functional.linear(table, self.narrow.convolution.weight.flatten(1)), self.narrow.norm)


class FastDip(nn.Module):
    """Takes over the weights of `network`, for images of one shape. Its output is a (pixel, band) table."""

    def __init__(self, network: DipNetwork, shape: tuple[int, int]) -> None:
        super().__init__()
        grid = coordinates(shape).to(network.head.weight.dtype)
        self.grid = nn.Buffer(grid.contiguous(memory_format=torch.channels_last))
        self.down: Any = network.down
        self.down.to(memory_format=torch.channels_last)
        self.head = network.head
        self.up = nn.Sequential()
        self.places: np.ndarray = np.arange(shape[0] * shape[1] // MULTIPLE**2).reshape(shape[0] // MULTIPLE, -1)
        for stage in network.up:
            fast = FastUpStage(stage, self.places)  # type: ignore[arg-type]
            self.up.append(fast)
            self.places = fast.wide.places

    def forward(self) -> torch.Tensor:
        x: torch.Tensor = self.grid
        for layer in self.down:
            convolution = layer.convolution
            x = _activated(functional.conv2d(x, convolution.weight, None, convolution.stride, 1), layer.norm)
        table = self.up(x[0].permute(1, 2, 0).flatten(0, 1))
        return functional.linear(table, self.head.weight.flatten(1), self.head.bias)

    def as_table(self, image: np.ndarray) -> np.ndarray:
        """A (band, y, x) image in the order of the output."""
        return np.ascontiguousarray(image.reshape(len(image), -1).T[self.places.argsort(axis=None)])

    def as_image(self, table: np.ndarray) -> np.ndarray:
        return np.moveaxis(table[self.places], -1, 0)


class DipFit:
    def __init__(self, values: np.ndarray, known: np.ndarray, rate: float, rng: np.random.Generator, device: str):
        self.shape = values.shape[1:]
        target, known = (padded(image, MULTIPLE, SMALLEST_SIDE) for image in (values, known))
        network = FastDip(fitting.initialised(lambda: DipNetwork(len(values)), rng), target.shape[1:])
        self.count = max(int(known.sum()), 1)
        on = fitting.pick_device(device)
        self.stream = fitting.stream_on(on)
        with self.stream.current():
            self.network = network.to(on)
            self.target = torch.tensor(network.as_table(target), dtype=torch.float32, device=on)
            self.weight = torch.tensor(network.as_table(known) * (2 / self.count), dtype=torch.float32, device=on)
            self.least, self.best = torch.tensor(math.inf, device=on), self.target.clone()
        fused = on.type in ("cpu", "cuda") or None
        self.optimiser = torch.optim.Adam(network.parameters(), rate, fused=fused, capturable=on.type == "cuda")
        fitting.keep_freed_memory()

    def step(self) -> torch.Tensor:
        """Gives the loss times 4 / count. To be captured, it must read nothing back, and keep its state in place."""
        output = self.network()
        # The gradient of the MSE over the known entries, written out: autograd makes three more passes for it.
        gradient = (output.detach() - self.target).mul_(self.weight)
        loss = gradient.view(-1) @ gradient.view(-1)
        better = loss < self.least
        self.best.copy_(torch.where(better, output.detach(), self.best))
        self.least.copy_(torch.where(better, loss, self.least))
        self.optimiser.zero_grad()
        output.backward(gradient)
        self.optimiser.step()
        return loss

    def losses(self, steps: int, quiet: bool = True) -> Generator[float, None, None]:
        """Take the steps, and give each one's loss."""
        with closing(self.stream.repeat(self.step, self.optimiser, steps, quiet)) as found:
            yield from (loss * self.count / 4 for loss in found)

    def seconds_a_step(self) -> float:
        burst = self.stream.burst
        with closing(self.losses(sys.maxsize)) as losses:
            return fitting.seconds_a_step(lambda: list(islice(losses, burst))) / burst

    def run(self, steps: int, context: Context) -> np.ndarray:
        """The output with the least loss: at the paper's rate the last one may be in a spike."""
        seen = []
        with closing(self.losses(steps, context.quiet)) as losses:
            for loss in track(losses, "dip", context.quiet, steps):
                seen.append(loss)
                fitting.check_progress(seen, "dip")
        with self.stream.current():
            best = self.best.cpu().numpy()
        return self.network.as_image(best)[:, : self.shape[0], : self.shape[1]]
