"""ukis-csmask's networks, run directly: its own class reloads the model at each call and drops the probabilities."""

import json
import threading
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from itertools import pairwise, product
from typing import Any

import cv2
import numpy as np
from scipy import special

from msi_fill.clouds.cells import METRES

BANDS = ("blue", "green", "red", "nir", "swir16", "swir22")
CHIP = 256  # the only size that the networks take
MARGIN = 16  # of each chip, which serves as context only
# Air alone reflects more blue than this, so darker ground has been corrected for it.
DARKEST_BLUE_FROM_SPACE = 0.055

_loading = threading.Lock()


def usable_bands(roles: Sequence[str | None]) -> list[int]:
    """Where the first four, five or six of `BANDS` are among the roles; nothing if one of the four is missing.

    The narrow near infrared stands in for the broad one, which Landsat and Sentinel-2's 20 m grid lack.
    """
    found = []
    for role in BANDS:
        name = "nir08" if role == "nir" and role not in roles else role
        if name not in roles:
            break
        found.append(roles.index(name))
    return found if len(found) >= 4 else []


def probabilities(
    values: np.ndarray, known: np.ndarray, metres: float, level: str | None, alone: bool = True
) -> np.ndarray:
    """The chances of cloud and of shadow, (2, y, x), from (band, y, x) reflectance on cells of `metres`.

    A date that isn't `alone` will be compared with others, which finds its small clouds. So it is shrunk to fit one
    chip, or at most to half the resolution, which takes a quarter of the time.
    The networks take black for shadow, so cells that aren't `known` should hold their neighbours' values.
    """
    if not known.any():
        return np.zeros((2, *known.shape), np.float32)
    values = values[: 6 if len(values) == 6 else 4]
    level = level or ("l2a" if np.percentile(values[0, ::2, ::2], 1) < DARKEST_BLUE_FROM_SPACE else "l1c")
    scale = metres / METRES if metres < 0.8 * METRES else 1
    if not alone:
        scale = min(scale, max(CHIP / max(known.shape), metres / (2 * METRES)))
    height, width = (max(1, round(side * scale)) for side in known.shape)
    values = np.stack([cv2.resize(band, (width, height), interpolation=cv2.INTER_AREA) for band in values])
    seen = cv2.resize(known.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA) > 0
    model = files("ukis_csmask") / f"model_{len(values)}b_{level}"
    mean, deviation = _statistics(f"{model}.json")

    padding = [(max(CHIP - side, 0) // 2, (max(CHIP - side, 0) + 1) // 2) for side in (height, width)]
    values = np.pad((values - mean) / deviation, [(0, 0), *padding], "symmetric")
    chances = np.zeros((2, height, width), np.float32)
    for (top, rows), (left, columns) in product(_chips(height), _chips(width)):
        if seen[rows, columns].any():
            chip = values[None, :, top : top + CHIP, left : left + CHIP]
            logits = session(f"{model}.onnx").run(None, {"input": chip})[0][0]
            down, across = padding[0][0] - top, padding[1][0] - left
            kept = logits[:, rows.start + down : rows.stop + down, columns.start + across : columns.stop + across]
            chances[:, rows, columns] = special.softmax(kept, axis=0)[1:]
    return np.stack([cv2.resize(chance, known.shape[::-1]) for chance in chances]) * known


def session(path: str) -> Any:
    """The ONNX model at `path`, loaded once."""
    with _loading:
        return _session(path)


@cache
def _session(path: str) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1  # blocks already run in parallel
    settings.enable_cpu_mem_arena = False  # an arena never gives its memory back
    return onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])


@cache
def _statistics(path: str) -> np.ndarray:
    with open(path, "rb") as file:
        return np.array(json.load(file)["data"]["dataset_statistics"]["img"][:2], np.float32)[..., None, None]


def _chips(length: int) -> list[tuple[int, slice]]:
    """Along one side: where each chip starts, and the part that is taken from it."""
    spare = max(length - CHIP, 0)
    starts = np.linspace(0, spare, 1 + -(-spare // (CHIP - 2 * MARGIN))).astype(int).tolist()
    cuts = [0, *((first + second + CHIP) // 2 for first, second in pairwise(starts)), length]
    return [(start, slice(*ends)) for start, ends in zip(starts, pairwise(cuts), strict=True)]
