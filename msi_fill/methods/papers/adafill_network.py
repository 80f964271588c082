"""AdaFill's network: its checkpoints, its training on one scene or on many, and filling with it."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from msi_fill.core.patch import Image, Patch
from msi_fill.errors import InputError, TooCloudyError
from msi_fill.methods.base import Context, Estimate, Model
from msi_fill.methods.papers import fitting, padded, rgb_history, white_point
from msi_fill.methods.papers.adafill import SMALLEST_CROP, AdaFill, child_mask
from msi_fill.progress import track

MULTIPLE = 4  # of the sides
HOLES, HISTORY = 3, slice(4, None)  # channels of the input
DEFAULT_WIDTH, DEFAULT_BLOCKS = 16, 4
MASK_SIDE = 256  # the paper's masks are drawn at this size; smaller crops see a part of one
HISTORY_DROPPED = 0.1  # share of crops that lose the history, so that the network can fill where that is cloudy too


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
        network = fitting.initialised(
            lambda: AdaFillNetwork(width or DEFAULT_WIDTH, blocks or DEFAULT_BLOCKS, history), rng
        )
        if network.shortcut is not None:
            nn.init.dirac_(network.shortcut.weight)
        return network
    try:
        state = load_file(Path(checkpoint).expanduser())
        first = state["first.weight"]
        depth = len({name.split(".")[1] for name in state if name.startswith("middle.")})
        network = fitting.initialised(lambda: AdaFillNetwork(len(first), depth, history), rng)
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


def network_input(patch: Patch, white: float, history: bool) -> np.ndarray:
    """(channel, y, x): RGB in -1..1 with holes at +1, and the holes; the history's RGB, and where it is known."""
    scene = patch.scene
    channels = [np.where(scene.seen, _signed(scene, white), 1), ~scene.seen[None]]
    if history:
        past = rgb_history(patch.guides) or scene.hiding(np.array(True))
        channels += [np.where(past.seen, _signed(past, white), 0), past.seen[None]]
    return np.concatenate(channels, dtype=np.float32)


def _signed(image: Image, white: float) -> np.ndarray:
    return np.clip(image.values * (2 / white) - 1, -1, 1)


class AdaFillFit:
    def __init__(self, settings: AdaFill, images: Sequence[np.ndarray], context: Context) -> None:
        """`images` come from `network_input`."""
        self.settings, self.context, self.rng = settings, context, context.rng("adafill")
        side = min(settings.crop, max(max(image.shape[1:]) for image in images))
        self.side = side + -side % MULTIPLE
        self.images = [padded(image, 1, self.side, mirror=True) for image in images]
        clear = np.array([(1 - image[HOLES]).sum(dtype=float) for image in self.images])
        if not clear.any():
            raise TooCloudyError("adafill has no pixel with clear red, green and blue to learn from")
        self.shares = clear / clear.sum()
        self.device = fitting.pick_device(context.device)
        history = len(images[0]) > HISTORY.start
        network = start(settings.checkpoint, settings.width, settings.blocks, history, self.rng)
        self.network = network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimiser = torch.optim.Adam(self.network.parameters(), settings.rate, betas=(0.5, 0.9))
        self.losses: list[float] = []
        fitting.keep_freed_memory()

    def example(self) -> tuple[np.ndarray, np.ndarray]:
        """An input with a child mask cut into it, and the crop that it was made from."""
        rng = self.rng
        image = self.images[rng.choice(len(self.images), p=self.shares)]
        parent = image[HOLES] > 0
        crop = image[:, *self._square_around(~parent)]
        child = child_mask(parent, max(self.side, min(MASK_SIDE, max(parent.shape))), rng)
        child = child[self._square_around(child)]
        if self.settings.flips:
            crop = np.flip(crop, tuple(axis for axis in (1, 2) if rng.random() < 0.5))
        cut = crop.copy()
        cut[:HOLES, child] = 1
        cut[HOLES] = child  # the real gaps stay white, but unmarked, as in the paper
        if rng.random() < HISTORY_DROPPED:
            cut[HISTORY] = 0
        return cut, crop

    def _square_around(self, pixels: np.ndarray) -> tuple[slice, ...]:
        middle = np.unravel_index(self.rng.choice(np.flatnonzero(pixels)), pixels.shape)
        corner = np.clip(np.array(middle) - self.side // 2, 0, np.array(pixels.shape) - self.side)
        return tuple(slice(start, start + self.side) for start in corner)

    def step(self) -> None:
        examples = zip(*(self.example() for _ in range(self.settings.batch)), strict=True)
        cut, crops = (_tensor(np.stack(batch), self.device) for batch in examples)
        scored = 1 - crops[:, HOLES, None]
        if self.network.shortcut is not None:
            scored *= cut[:, HOLES, None]  # outside the child mask, the shortcut is only in the way
        loss = ((self.network(cut) - crops[:, :HOLES]).abs() * scored).sum() / (3 * scored.sum()).clamp(min=1)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        self.losses.append(loss.item())

    def run(self) -> AdaFillNetwork:
        steps, rate = self.settings.steps, self.settings.rate
        for step in track(range(steps), "adafill", self.context.quiet):
            if self.settings.decay:
                self.optimiser.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * step / steps)) / 2
            self.step()
            fitting.check_progress(self.losses, "adafill")
        self.optimiser.zero_grad()
        return self.network.cpu().eval().requires_grad_(False)


def _tensor(batch: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.tensor(batch, device=device).contiguous(memory_format=torch.channels_last)


@dataclass(frozen=True)
class AdaFillModel(Model):
    network: AdaFillNetwork
    white: float
    device: str
    save_stages: bool

    def fill(self, patch: Patch) -> Estimate:
        device = fitting.pick_device(self.device)
        image = network_input(patch, self.white, history=self.network.shortcut is not None)
        output = copy.deepcopy(self.network).to(device)(_tensor(padded(image, MULTIPLE, mirror=True)[None], device))
        painted = (output[0, :, : image.shape[1], : image.shape[2]].cpu().numpy() + 1) * (self.white / 2)
        values = np.where(patch.scene.known, patch.scene.values, painted)
        return Estimate(values, layers={"rgb": values} if self.save_stages else {})


def adapt(settings: AdaFill, patches: Sequence[Patch], context: Context) -> AdaFillModel:
    white = white_point([patch.scene for patch in patches])
    history = settings.history and bool(patches[0].guides)
    network = AdaFillFit(settings, [network_input(patch, white, history) for patch in patches], context).run()
    return AdaFillModel(network, white, context.device, settings.save_stages)


def seconds(settings: AdaFill, shape: tuple[int, int], context: Context) -> tuple[float, float]:
    """From a few steps. Filling a pixel takes a third of the work of training on it."""
    trial, size = replace(settings, crop=min(settings.crop, max(*shape, SMALLEST_CROP))), shape
    pixels = trial.batch * trial.crop**2
    if fitting.pick_device(context.device).type == "cpu":
        # Time grows with the area, so small crops tell. A GPU takes as long for those as for large ones.
        trial = replace(trial, crop=min(trial.crop, 64), batch=min(trial.batch, 4))
        size = (trial.crop, trial.crop)
    image = context.rng("adafill", "timing").random((8 if settings.history else 4, *size), np.float32)
    image[HOLES] = 0
    a_pixel = fitting.seconds_a_step(AdaFillFit(trial, [image], context).step) / (trial.batch * trial.crop**2)
    return a_pixel * settings.steps * pixels, a_pixel * shape[0] * shape[1] / 3
