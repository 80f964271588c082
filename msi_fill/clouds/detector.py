"""ukis-csmask's networks, run directly: its own class reloads the model at each call and drops the probabilities."""

import json
import threading
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from itertools import pairwise, product
from typing import Any

import numpy as np
from scipy import ndimage, special

from msi_fill.clouds.shapes import shrink
from msi_fill.core.patch import Image

BANDS = ("blue", "green", "red", "nir", "swir16", "swir22")
METRES = 30  # on 10 m pixels it takes towns for clouds
CHIP = 256  # the only size that the networks take
MARGIN = 16  # of each chip, which serves as context only
# Air alone reflects more blue than this, so darker ground has been corrected for it.
DARKEST_BLUE_FROM_SPACE = 0.055

_loading = threading.Lock()


def usable_bands(roles: Iterable[str | None]) -> tuple[str, ...]:
    """The bands of the best network that these can feed; none if there is none."""
    present = set(roles)
    return next((bands for bands in (BANDS, BANDS[:4]) if present >= set(bands)), ())


def probabilities(image: Image, pixel_size: float, level: str | None) -> np.ndarray:
    """The chances of cloud and of shadow, (2, y, x) at about 30 m."""
    height, width = (max(1, round(side * min(pixel_size / METRES, 1))) for side in image.values.shape[1:])
    small = shrink(image, (height, width))
    bands = usable_bands(role for role, known in zip(small.roles, small.known, strict=True) if known.any())
    chances = np.zeros((2, height, width), np.float32)
    if not bands:
        return chances
    layers = [small.roles.index(role) for role in bands]
    values = np.stack([_bridged(small.values[layer], small.known[layer]) for layer in layers])
    level = level or ("l2a" if np.percentile(values[0], 1) < DARKEST_BLUE_FROM_SPACE else "l1c")
    with _loading:
        session, mean, deviation = _network(len(bands), level)

    padding = [(max(CHIP - side, 0) // 2, (max(CHIP - side, 0) + 1) // 2) for side in (height, width)]
    values = np.pad((values - mean) / deviation, [(0, 0), *padding], "symmetric")
    seen = small.known[layers].max(axis=0)
    for (top, rows), (left, columns) in product(_chips(height), _chips(width)):
        if seen[rows, columns].any():
            logits = session.run(None, {"input": values[None, :, top : top + CHIP, left : left + CHIP]})[0][0]
            down, across = padding[0][0] - top, padding[1][0] - left
            kept = logits[:, rows.start + down : rows.stop + down, columns.start + across : columns.stop + across]
            chances[:, rows, columns] = special.softmax(kept, axis=0)[1:]
    return chances * seen


def _chips(length: int) -> list[tuple[int, slice]]:
    """Along one side: where each chip starts, and the part that is taken from it."""
    spare = max(length - CHIP, 0)
    starts = np.linspace(0, spare, 1 + -(-spare // (CHIP - 2 * MARGIN))).astype(int).tolist()
    cuts = [0, *((first + second + CHIP) // 2 for first, second in pairwise(starts)), length]
    return [(start, slice(*ends)) for start, ends in zip(starts, pairwise(cuts), strict=True)]


def _bridged(band: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Give each hole the nearest known value: the networks take black for shadow."""
    if known.all():
        return band
    return band[tuple(ndimage.distance_transform_edt(~known, return_distances=False, return_indices=True))]


@cache
def _network(bands: int, level: str) -> tuple[Any, np.ndarray, np.ndarray]:
    import onnxruntime

    folder, name = files("ukis_csmask"), f"model_{bands}b_{level}"
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1  # windows already run in parallel
    settings.enable_cpu_mem_arena = False  # an arena never gives its memory back
    session = onnxruntime.InferenceSession(str(folder / f"{name}.onnx"), settings, ["CPUExecutionProvider"])
    statistics = json.loads((folder / f"{name}.json").read_bytes())["data"]["dataset_statistics"]["img"]
    mean, deviation = np.array(statistics[:2], np.float32)[..., None, None]
    return session, mean, deviation
