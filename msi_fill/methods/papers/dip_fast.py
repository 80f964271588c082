"""`DipNetwork`, with the same outputs and gradients for a fraction of the arithmetic.

Nine tenths of the network's work is in "enlarge by 2, then convolve 5x5". Both forms of it here work on the small
image. Activations are (pixel, channel) tables, in whichever order the last step left them, since normalisation and 1x1
convolutions don't mind; `places` says which row each pixel is in. Biases that a BatchNorm removes are left out.
"""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import nn
from torch.nn import functional

from msi_fill.methods.papers.dip_network import MULTIPLE, SLOPE, DipNetwork, UpStage, coordinates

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
