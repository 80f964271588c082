"""Train the cloud network on folders of scenes, and export it as msi_fill/clouds/network.onnx."""

from collections import deque
from pathlib import Path

import click
import cv2
import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from train_clouds_network import Network, by_band
from train_clouds_skies import Date, Examples, Place

from msi_fill.clouds import detector, network, screen
from msi_fill.clouds.cells import Cells, cell_size
from msi_fill.engine.prepare import Date as Prepared
from msi_fill.errors import InputError
from msi_fill.sources import open_scene
from msi_fill.sources.radiometry import decide

SIDES = (24, 32, 48, 32, 48, 64, 40, 88)  # of the crops, in cells
CELLS_A_STEP = 18_000
LARGEST = 2048  # pixels along a side that are read from a scene


def read_place(folder: Path, all_clear: bool, offset: int | None) -> list[Place]:
    """The folder's scenes, which share one grid, on cells of two sizes."""
    found = []
    for path in sorted(folder.glob("*.tif")):
        try:
            scene = open_scene(path)
            window = scene.grid.window.tiles(LARGEST)[0]
            image = Prepared(scene, decide(scene, [scene.read(window)], offset)).image(window)
        except InputError as error:
            click.echo(f"skipped {path}: {error}", err=True)
            continue
        if (bands := detector.usable_bands(image.roles)) and image.known[bands].mean() > 0.99:
            cell = cell_size(metres := scene.grid.pixel_size)
            view = screen.view(image, None, Cells(window, cell), cell * metres, scene.level, detect=True)
            day = None if scene.date is None else int(scene.date.astype("M8[D]").astype(int))
            found.append((image.values[bands], view.chances.astype(np.float32), day))
    if not found:
        raise click.ClickException(f"{folder} holds no GeoTIFF with blue, green, red and near-infrared bands")
    if len({values.shape for values, _, _ in found}) > 1:
        raise click.ClickException(f"the scenes in {folder} differ in size or bands; a folder is one place")
    clear = [True] * len(found) if all_clear else _which_are_clear(*zip(*found, strict=True))
    return [
        Place(
            [Date(_on_cells(*each[:2], size), each[2], is_clear) for each, is_clear in zip(found, clear, strict=True)],
            len(found[0][0]),
        )
        for size in ((cell - 1, cell) if cell > 1 else (1, 2))
    ]


def _which_are_clear(images: tuple, chances: tuple, dates: tuple) -> list[bool]:
    """Those that the detector passes, and that are neither bluer nor darker than the dates around them."""
    days = np.array([day or 0 for day in dates])
    passed = np.array([np.mean(chance.sum(axis=0) > 0.5) < 0.015 for chance in chances])
    blue, nir = (
        np.array([np.quantile(image[band], share) for image in images]) for band, share in ((0, 0.25), (3, 0.8))
    )

    def is_clear(index: int) -> bool:
        away = abs(days - days[index])
        near, closest = passed & (away <= 25), [other for other in np.argsort(away) if passed[other] and other != index]
        brightest = np.max([images[other][0] for other in closest[:4] or [index]], axis=0)
        added = np.quantile(cv2.GaussianBlur(images[index][0] - brightest, (0, 0), 3), [0.9, 0.99])
        hazy = blue[index] >= blue[near].min() + 0.015 or (added >= (0.012, 0.1)).any()
        return bool(not hazy and nir[index] > 0.8 * np.median(nir[near]))

    return [bool(passed[index]) and is_clear(index) for index in range(len(images))]


def _on_cells(values: np.ndarray, chances: np.ndarray, size: int) -> np.ndarray:
    """As `Date.cells` describes."""
    values = np.concatenate([values, 0.65 * values[-1:], 0.4 * values[-1:]])[:6]
    height, width = (side // size for side in values.shape[1:])
    values = values[:, : height * size, : width * size]
    means = [cv2.resize(band, (width, height), interpolation=cv2.INTER_AREA) for band in values]
    detail = [
        (band - cv2.resize(mean, band.shape[::-1]))[::size, ::size] for band, mean in zip(values, means, strict=True)
    ]
    return np.dstack([*means, *detail, *(cv2.resize(chance, (width, height)) for chance in chances)])


def draw(examples: Examples, side: int) -> dict[str, Tensor]:
    drawn = [examples.draw(side) for _ in range(max(3, CELLS_A_STEP // side**2))]
    stacks = {name: np.stack([each[name] for each in drawn], dtype=np.float32) for name in drawn[0]}
    return {name: torch.from_numpy(stack).permute(0, 3, 1, 2) for name, stack in stacks.items()}


def loss(model: Network, batch: dict[str, Tensor]) -> Tensor:
    logits, ground, own, other, _, log_error, corrected = model(batch["scene"], batch["reference"], batch["evidence"])
    pixel = ground + by_band(own) * batch["scene_detail"] + by_band(other) * batch["reference_detail"]
    weight, known = batch["weight"], batch["weight"][:, :1]
    squared = ((pixel - batch["truth"]).square() * weight).sum(1, keepdim=True) / weight.sum(1, keepdim=True).clamp(
        min=1
    )
    # Logarithms, so that an easy crop or pixel counts as much as a hard one.
    crops = squared.sum((1, 2, 3)) / known.sum((1, 2, 3)).clamp(min=1)
    fit = 0.5 * torch.log(crops + 0.006**2).mean() + 0.25 * torch.log(squared + 0.008**2).mean()
    # The scene's own correction is trained apart as well, or it is never learned where the reference serves.
    thin = weight * (batch["scene"][:, :1] - batch["cells"][:, :1] < 0.15)
    alone = torch.log(((corrected - batch["cells"]).square() * thin).mean(1) + 0.015**2).mean()
    labels = batch["labels"]
    entropy = F.binary_cross_entropy_with_logits(logits, labels.nan_to_num(), reduction="none") * ~labels.isnan()
    spoilt, shadow = entropy.mean((0, 2, 3))
    miss = 0.5 * torch.log(squared.detach() + 0.002**2) - log_error
    bound = torch.maximum(0.9 * miss, -0.1 * miss) * known * (torch.sigmoid(logits[:, :1].detach()) + 0.02)
    # The logarithms forgive a few large errors, such as a burn that is lost under a shadow.
    lost = (batch["changed"] * torch.sqrt(squared + 1e-5)).mean()
    return fit + 50 * lost + 0.08 * alone + 2 * spoilt + 0.3 * shadow + bound.mean()


def orthogonalised(gradient: Tensor) -> Tensor:
    """Muon's update, by Newton-Schulz steps. `torch.optim.Muon` takes no convolution kernels."""
    matrix = gradient.reshape(len(gradient), -1)
    tall = matrix.shape[0] > matrix.shape[1]
    matrix = (matrix.T if tall else matrix) / (matrix.norm() + 1e-8)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return (matrix.T if tall else matrix).reshape(gradient.shape)


def fit(model: Network, examples: Examples, steps: int, rate: float) -> Network:
    kernels = [each for each in model.parameters() if each.ndim == 4 and each is not model.head[-1].weight]
    adam = torch.optim.Adam(
        [each for each in model.parameters() if all(each is not k for k in kernels)], betas=(0.9, 0.98)
    )
    momenta = [torch.zeros_like(kernel) for kernel in kernels]
    average, drawn, losses = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.996)), deque(), []
    for step in range(steps):
        if step % 2 and len(drawn) > 60:  # drawing is slow, so each batch serves again later, turned over
            batch = {name: part.flip(2, 3) for name, part in drawn.popleft().items()}
        else:
            drawn.append(batch := draw(examples, SIDES[step // 2 % len(SIDES)]))
        model.zero_grad()
        (value := loss(model, batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2)
        now = rate * min((step + 1) / 60, 1, (1 - step / steps) / 0.9 + 0.01)
        adam.param_groups[0]["lr"] = now / 5
        adam.step()
        with torch.no_grad():
            for kernel, momentum in zip(kernels, momenta, strict=True):
                momentum.lerp_(kernel.grad, 0.08)
                kernel.mul_(1 - 0.02 * now).sub_(orthogonalised(kernel.grad.lerp(momentum, 0.92)), alpha=now)
        average.update_parameters(model)
        losses.append(value.item())
        if len(losses) % 200 == 0:
            click.echo(f"step {step + 1}: loss {np.mean(losses[-200:]):.3f}")
    return average.module


def load(path: Path) -> Network:
    model = Network()
    weights = {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in onnx.load(path).graph.initializer}
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    return model


def export(model: Network, path: Path) -> None:
    names, example = ["scene", "reference", "evidence"], tuple(torch.rand(1, count, 32, 32) for count in (6, 6, 8))
    sides = {name: {2: "y", 3: "x"} for name in names}
    torch.onnx.export(
        model.eval(), example, path, input_names=names, dynamic_axes=sides, dynamo=False, opset_version=17
    )


FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, type=FOLDER)
@click.option(
    "--clear", multiple=True, type=FOLDER, help="A place whose scenes are all clear. In FOLDERS, a rule finds those."
)
@click.option("-o", "--output", type=Path, default=network.WEIGHTS, help="By default, the package's own weights.")
@click.option("--start", type=click.Path(exists=True, path_type=Path), help="Weights to go on from, at a lower --rate.")
@click.option("--steps", default=30_000, show_default=True)
@click.option("--rate", default=0.008, show_default=True)
@click.option("--offset", type=int, help="The scenes' radiometric offset, which is hard to tell on a hazy date.")
@click.option("--seed", default=0)
def main(
    folders: tuple[Path, ...],
    clear: tuple[Path, ...],
    output: Path,
    start: Path | None,
    steps: int,
    rate: float,
    offset: int | None,
    seed: int,
) -> None:
    places = [place for folder in (*folders, *clear) for place in read_place(folder, folder in clear, offset)]
    if not any(place.clear for place in places):
        raise click.ClickException("no scene is clear; give folders that each hold the dates of one place")
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    model = load(start) if start else Network()
    export(fit(model.to(memory_format=torch.channels_last), Examples(places, seed), steps, rate), output)


if __name__ == "__main__":
    main()
