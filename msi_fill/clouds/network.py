"""The network that compares a date with a reference date. `pipelines/train_clouds.py` makes its weights."""

from importlib.resources import files
from typing import NamedTuple

import numpy as np

from msi_fill.clouds.detector import session
from msi_fill.core.patch import rms

WEIGHTS = str(files("msi_fill.clouds") / "network.onnx")
STRIDE = 8  # sides are padded to a multiple of this
SMALLEST = 24  # cells along a side; smaller chips are mirrored out, as in training
STRIP, MARGIN = 232, 32  # rows of cells that are run at a time, to bound the memory; and of their context
NO_SWIR = 0.15  # stands in for the SWIR bands of a date that has none
UNSEEN = 0.1  # stands in where neither date shows anything


class Prediction(NamedTuple):
    """float32 (layer, y, x) each, on the cells."""

    logits: np.ndarray  # that the sky spoils the cell; and that, if so, a shadow does
    ground: np.ndarray  # its reflectance under a clear sky, in the detector's six bands
    own_gain: np.ndarray  # on the date's detail within a cell: in the visible, NIR and SWIR bands
    other_gain: np.ndarray  # on the reference's detail: in the visible and infrared bands
    transparency: np.ndarray  # from 0 where the ground is hidden to 1 where it shows
    log_error: np.ndarray  # of a pixel's error90, in reflectance

    def weakened(self, strength: np.ndarray, scene: np.ndarray) -> "Prediction":
        """With only a share of the correction in each cell of the (6, y, x) scene. What is left out may be wrong."""
        left = (1 - strength) * (self.ground - scene) * (self.ground > 0)
        return self._replace(
            ground=np.maximum(self.ground - left, 1e-4) * (self.ground > 0),
            own_gain=1 + strength * (self.own_gain - 1),
            other_gain=strength * self.other_gain,
            transparency=1 + strength * (self.transparency - 1),
            log_error=np.log(np.hypot(np.exp(self.log_error), rms(left))),
        )


def predict(
    scene: np.ndarray,
    reference: np.ndarray,
    *,
    chances: np.ndarray,
    reference_chances: np.ndarray,
    known: np.ndarray,
    referenced: np.ndarray,
    layer: np.ndarray,
    swir: bool,
) -> Prediction:
    """Run the network on cells of about 30 m.

    Args:
        scene: (6, y, x) reflectance in the detector's bands.
        reference: The same of another date.
        chances: (2, y, x): the detector's chances of cloud and shadow in the scene.
        reference_chances: The same in the reference.
        known: (y, x): where the scene has values.
        referenced: (y, x): where the reference has values.
        layer: (y, x): 1 where the scene's quality layer flags the cell, -1 where it doesn't, 0 without a layer.
        swir: Whether both dates have SWIR bands.
    """
    scene, reference = np.where(known, scene, np.where(referenced, reference, UNSEEN)), reference.copy()
    if not swir:
        scene[4:] = reference[4:] = NO_SWIR
    flags = [referenced, ~known, np.full_like(known, swir), layer * known]
    evidence = np.concatenate([chances * known, reference_chances * referenced, flags], dtype=np.float32)
    height, width = known.shape
    padding = [(0, 0), *((0, max(SMALLEST - side, -side % STRIDE)) for side in known.shape)]
    inputs = {"scene": scene, "reference": reference, "evidence": evidence}
    padded = {name: np.pad(np.asarray(part, np.float32), padding, "symmetric")[None] for name, part in inputs.items()}
    strips = []
    for rows in np.array_split(np.arange(0, height, STRIDE), -(-height // STRIP)):
        top, bottom = max(rows[0] - MARGIN, 0), rows[-1] + STRIDE
        outputs = session(WEIGHTS).run(None, {name: part[:, :, top : bottom + MARGIN] for name, part in padded.items()})
        strips.append([output[0, :, rows[0] - top : min(bottom, height) - top, :width] for output in outputs])
    return Prediction(*(np.concatenate(parts, axis=1) for parts in zip(*strips, strict=True)))
