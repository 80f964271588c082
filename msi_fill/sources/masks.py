"""Reading a mask or a product's quality layer, whatever its coding."""

from collections.abc import Sequence
from functools import cache
from typing import Literal

import numpy as np

from msi_fill.core.bands import Band
from msi_fill.core.patch import Reason
from msi_fill.core.scene import Block

Kind = Literal["binary", "holes", "scl", "qa60", "qa_pixel"]
QUALITY_KINDS: tuple[Kind, ...] = ("scl", "qa_pixel", "qa60")  # the most telling first

SCL_GROUND, SCL_LAST = {4, 5, 6, 7, 11}, 11
QA60_CLOUD = 1 << 10 | 1 << 11
# Landsat Collection 2
FILL, DILATED, CIRRUS, CLOUD, SHADOW, CLEAR = (1 << bit for bit in (0, 1, 2, 3, 4, 6))


def kind(bands: Sequence[Band], distinct_values: np.ndarray) -> Kind:
    """How a mask is coded, from its band's name and the values that it holds apart from its nodata."""
    values = distinct_values[distinct_values != 0]
    has_zero = len(values) < len(distinct_values)
    if not len(values):
        return "holes"  # its nodata is all that it can mean, as in a 0/255 mask tagged with nodata 255
    if len(bands) > 1 or (values % 1).any() or values.min() < 0 or values.max() >= 2**16:
        return "binary"
    codes, role = values.astype(np.uint16), bands[0].role
    # A mask that was made from a quality layer often keeps the layer's name.
    if set(codes.tolist()) in ({1}, {255}):
        return "binary"
    # Other maps of classes number them from 0, for clear, up to 4 at most.
    classes = not has_zero or (len(codes) > 1 and codes.max() > 4)
    if codes.max() <= SCL_LAST and SCL_GROUND & set(codes.tolist()) and (role == "scl" or classes):
        return "scl"
    if role == "qa_pixel" or _looks_like_qa_pixel(codes, has_zero):
        return "qa_pixel"
    return "binary"  # QA60 too, which has no bits but those of cloud


def _looks_like_qa_pixel(codes: np.ndarray, has_zero: bool) -> bool:
    """Something is clear, nothing is both clear and cloud, and 0 is at most padding beside real confidence bits."""
    clear = codes[codes & CLEAR > 0]
    padded = len(codes) > 1 and bool((codes[codes != FILL] >> 8 & 3).all())
    return len(clear) > 0 and not (clear & (FILL | CLOUD)).any() and (padded or not has_zero)


def decode(block: Block, kind: Kind) -> np.ndarray:
    """(band, y, x): true where the mask asks for a fill."""
    if kind == "holes":
        return block.values != 0
    if kind == "binary":
        return block.valid & (block.values != 0)
    return reasons(block, kind) != Reason.CLEAR


def reasons(block: Block, kind: Kind) -> np.ndarray:
    """The `Reason` that a quality layer gives for each entry. Where it has no data itself, it gives none."""
    return _meanings(kind)[np.where(block.valid, block.values, 0).astype(np.uint16)] * block.valid


@cache
def _meanings(kind: Kind) -> np.ndarray:
    codes = np.arange(2**16)
    rules = {
        "scl": {Reason.NODATA: codes <= 1, Reason.CLOUD: np.isin(codes, (8, 9, 10)), Reason.SHADOW: codes == 3},
        "qa60": {Reason.CLOUD: codes & QA60_CLOUD > 0},
        "qa_pixel": {
            Reason.NODATA: codes & FILL > 0,
            Reason.CLOUD: codes & (DILATED | CIRRUS | CLOUD) > 0,
            Reason.SHADOW: codes & SHADOW > 0,
        },
    }[kind]
    return np.select(list(rules.values()), list(rules)).astype(np.uint8)
