"""What a band is, whatever its source calls it."""

from dataclasses import dataclass

RGB = ("red", "green", "blue")


@dataclass(frozen=True)
class Band:
    """One layer of a scene.

    `role` is the same for every spelling and sensor: a STAC common name (coastal, blue, green, red, rededge1,
    rededge2, rededge3, nir, nir08, nir09, cirrus, swir16, swir22), a quality layer (scl, qa60, qa_pixel), or None.
    Layers that aren't `spectral` pass through untouched and never predict.
    """

    name: str
    role: str | None = None
    spectral: bool = True
