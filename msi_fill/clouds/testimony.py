"""What the other dates say about one: where it departs from them, and where it looks as it always does."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from msi_fill.clouds import departure
from msi_fill.clouds.departure import FAINT, STRIKING, Departure
from msi_fill.clouds.shapes import Blobs, gather, sample
from msi_fill.core.patch import Image

FEWEST = 100  # clear pixels to fit anything on


@dataclass(frozen=True)
class Witness:
    """Another date's account of the one being screened."""

    expected: np.ndarray  # (band, y, x), the screened date as predicted from this one
    seen: np.ndarray  # (y, x), where it has data
    trusted: np.ndarray  # where it also looks clear


@dataclass(frozen=True)
class Testimony:
    image: Image
    witnesses: Sequence[Witness]
    clear: np.ndarray
    departure: Departure
    vouched: np.ndarray  # (y, x), where the departure is from another date, not just from the usual ground

    def upheld(self, flagged: np.ndarray, score: np.ndarray) -> np.ndarray:
        """Drop the false alarms: roofs, sand and lakes that look as another date predicts."""
        if not flagged.any():
            return flagged
        blobs = Blobs(flagged)
        unchanged = (blobs.sum(self.vouched) >= blobs.area / 2) & (blobs.mean(score > FAINT, self.vouched) < 0.15)
        # A wide false alarm may still hold a real cloud.
        within = (cv2.medianBlur(score, 5) > STRIKING) & self.vouched
        return blobs.only(~self._familiar(blobs)) & (blobs.only(~unchanged) | within)

    def _familiar(self, blobs: Blobs) -> np.ndarray:
        """The blobs that another date has flagged too and shows alike, pixel for pixel: ground, as clouds move."""
        brightness = self.image.values.mean(axis=0)
        usual = np.median(brightness[self.clear])
        alike = np.zeros(blobs.count, bool)
        for witness in self.witnesses:
            if not (witness.seen & ~witness.trusted & blobs.pixels).any():
                continue
            now, then = brightness - usual, witness.expected.mean(axis=0) - usual
            moments = (now, then, now * now, then * then, now * then)
            now_mean, then_mean, now_square, then_square, product = (blobs.mean(m, witness.seen) for m in moments)
            variances = np.maximum((now_square - now_mean**2) * (then_square - then_mean**2), 1e-20)
            correlation = (product - now_mean * then_mean) / np.sqrt(variances)
            unexplained = now_square + then_square - 2 * product
            seen = blobs.sum(witness.seen)
            compared = (seen >= np.maximum(12, 0.2 * blobs.area)) & (blobs.sum(witness.trusted) < 0.7 * seen)
            alike |= compared & (correlation > 0.8) & (unexplained < 0.3 * now_square)
        return alike


def hear(image: Image, witnesses: Sequence[Witness], clear: np.ndarray) -> Testimony:
    """Measure each pixel against the closest witness that is clear there."""

    def miss(witness: Witness) -> float:
        picked = sample(witness.trusted & clear)
        return float(np.abs(gather(image.values, picked) - gather(witness.expected, picked)).mean())

    found, vouched = departure.measure_alone(image, clear), np.zeros_like(clear)
    for witness in sorted(witnesses, key=miss, reverse=True):
        measured = departure.measure(image, witness.expected, clear & witness.trusted)
        found, vouched = departure.prefer(measured, witness.trusted, found), vouched | witness.trusted
    return Testimony(image, witnesses, clear, found, vouched)
