"""Reading a mask or a product's quality layer, whatever its coding."""

from collections.abc import Sequence
from typing import Literal, cast

import numpy as np

from msi_fill.bands import Band
from msi_fill.patch import Reason
from msi_fill.scene import Block

Kind = Literal["binary", "scl", "qa60", "qa_pixel"]
QUALITY_KINDS = ("scl", "qa_pixel", "qa60")  # the most telling first

SCL_CLASSES = 12
QA60_CLOUD = 1 << 10 | 1 << 11
QA_PIXEL_FILL, QA_PIXEL_CLOUD, QA_PIXEL_SHADOW, QA_PIXEL_CLEAR = 0b1, 0b1110, 0b10000, 0b1000000


def kind(bands: Sequence[Band], distinct_values: np.ndarray) -> Kind:
    """How a mask is coded: by its band's name or, failing that, by the valid values that it holds."""
    if len(bands) > 1:
        return "binary"
    if bands[0].role in QUALITY_KINDS:
        return cast(Kind, bands[0].role)
    values = distinct_values[np.isfinite(distinct_values) & (distinct_values != 0)]
    if not values.size or (values % 1).any() or values.min() < 0 or values.max() >= 2**16 - 1:
        return "binary"
    codes = values.astype(np.uint16)
    if codes.max() < SCL_CLASSES and _is_scl(set(codes.tolist()), has_zero=bool((distinct_values == 0).any())):
        return "scl"
    # Every QA_PIXEL value but fill has a cloud confidence in bits 8 and 9, and is never both clear and cloud.
    observed = codes[codes != QA_PIXEL_FILL]
    if observed.size and (observed >> 8 & 3).all() and (observed >> 10).all() and not (observed & 1).any():
        return "qa_pixel"
    return "binary"  # QA60 too, whose only bits are those of cloud


def _is_scl(classes: set[int], has_zero: bool) -> bool:
    """Detectors number their classes from 0 (clear) up to 4 at most. In SCL, 0 is nodata and land starts at 4."""
    if not has_zero:
        return max(classes) >= 4
    return max(classes) > 4 and len(classes) > 1


def reasons(block: Block, kind: Kind) -> np.ndarray:
    """The `Reason` that each entry of a mask gives. Where the mask itself has no data, it gives none."""
    if kind == "binary":
        return np.where(_says(block), np.uint8(Reason.MASK), np.uint8(Reason.CLEAR))
    codes = np.where(block.valid, block.values, 0).astype(np.uint16)
    return _TABLES[kind][codes] * block.valid


def decode(block: Block, kind: Kind) -> np.ndarray:
    """(band, y, x): true where the mask asks for a fill."""
    return reasons(block, kind) != Reason.CLEAR


def _says(block: Block) -> np.ndarray:
    return block.valid & (block.values != 0)


def _tables() -> dict[str, np.ndarray]:
    codes = np.arange(2**16)
    rules = {
        "scl": (codes <= 1, np.isin(codes, (8, 9, 10)), codes == 3),
        "qa60": (codes < 0, codes & QA60_CLOUD, codes < 0),
        "qa_pixel": (codes & QA_PIXEL_FILL, codes & QA_PIXEL_CLOUD, codes & QA_PIXEL_SHADOW),
    }
    outcomes = [Reason.NODATA, Reason.CLOUD, Reason.SHADOW]
    return {name: np.select([hit != 0 for hit in rule], outcomes).astype(np.uint8) for name, rule in rules.items()}


_TABLES = _tables()
