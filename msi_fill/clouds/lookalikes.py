"""Real changes of the ground that pass for cloud or shadow, told by their spectra."""

import numpy as np

from msi_fill.clouds.shapes import Blobs, dilate
from msi_fill.core.patch import Image

SMALLEST = 50  # cells; less than this may be the darkest heart of a shadow


def snow(image: Image) -> np.ndarray:
    """Bright, yet dark in the shortwave infrared, which water clouds are not."""
    band = dict(zip(image.roles, image.values, strict=True))
    infrared = band.get("swir16", band.get("swir22"))
    if infrared is None or "green" not in band:
        return np.zeros_like(image.seen)
    return (band["green"] > 0.25) & (infrared < np.minimum(0.3 * band["green"], 0.18)) & image.seen


def flooded_or_burnt(image: Image, expected: np.ndarray, vouched: np.ndarray) -> np.ndarray:
    """Land that has darkened in a way that no shadow can darken it, as a shadow dims every band."""
    now, then = (dict(zip(image.roles, values, strict=True)) for values in (image.values, expected))
    if not now.keys() >= {"green", "red", "nir"}:
        return np.zeros_like(vouched)
    # Water is darker in the near infrared than in the visible. So is deep shade on bare ground, but that loses its
    # green as well, and keeps a tenth of its shortwave infrared.
    watery = (now["green"] > 1.2 * now["nir"]) & (now["red"] > now["nir"]) & (then["nir"] > then["green"])
    changed = watery & (now["green"] > 0.8 * then["green"])
    if "swir22" in now:
        changed |= watery & (now["swir22"] < 0.08 * then["swir22"])
        changed |= (now["swir22"] > now["nir"]) & (now["swir22"] > 0.75 * then["swir22"])
    blobs = Blobs(changed & (now["nir"] < 0.7 * then["nir"]) & vouched)
    return dilate(blobs.only(blobs.area >= SMALLEST), 1)
