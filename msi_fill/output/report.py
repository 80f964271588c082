"""One self-contained HTML page about a fill."""

from base64 import b64encode
from collections.abc import Sequence

import cv2
import jinja2
import numpy as np

from msi_fill.core.bands import Band
from msi_fill.core.naming import redact
from msi_fill.core.result import Filled, Summary
from msi_fill.output.pictures import Thumbnails, number

JPEG = [cv2.IMWRITE_JPEG_QUALITY, 82]
LOSSLESS_PIXELS = 400 * 400


class Report:
    """Takes each window as it streams by, and keeps only thumbnails."""

    def __init__(self, shape: tuple[int, int], bands: Sequence[Band]) -> None:
        self.shape = shape
        self.thumbnails = Thumbnails(shape, bands)

    def add(self, filled: Filled) -> None:
        self.thumbnails.add(filled.window, filled.before, filled.values, filled.quality, filled.valid)

    def html(self, summary: Summary) -> str:
        loader = jinja2.PackageLoader("msi_fill.output", "")
        templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        templates.filters |= {"address": _address, "number": number, "redact": redact}
        return templates.get_template("report.html").render(
            summary=summary,
            shape=self.shape,
            step=self.thumbnails.step,
            comparisons=self.thumbnails.comparisons(),
            maps=self.thumbnails.maps(),
        )


def _address(pixels: np.ndarray) -> str:
    """A picture as a data URL."""
    kind, settings = ("png", []) if pixels[..., 0].size <= LOSSLESS_PIXELS else ("jpeg", JPEG)
    _, encoded = cv2.imencode(f".{kind}", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), settings)
    return f"data:image/{kind};base64,{b64encode(encoded.tobytes()).decode()}"
