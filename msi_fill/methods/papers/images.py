"""Array work that the papers' methods share."""

from collections.abc import Sequence

import numpy as np

from msi_fill.core.bands import RGB
from msi_fill.core.patch import WHITE, Image
from msi_fill.methods.base import Roles


def has_rgb(roles: Roles) -> bool:
    return set(RGB) <= set(roles)


def rgb_bands(roles: Roles) -> list[int]:
    """Where red, green and blue are. An image without them, such as radar, is shown by its first bands."""
    return [roles.index(role) for role in RGB] if has_rgb(roles) else [band % len(roles) for band in range(3)]


def rgb(image: Image) -> Image:
    bands = rgb_bands(image.roles)
    return Image(image.values[bands], image.known[bands], RGB)


def mosaic(guides: Sequence[Image]) -> Image | None:
    """The one history that the papers' methods take: the best, its gaps patched from others with the same bands."""
    if not guides:
        return None
    values, known, roles = guides[0].values, guides[0].known, guides[0].roles
    for guide in guides[1:]:
        if guide.roles == roles:
            values, known = np.where(known, values, guide.values), known | guide.known
    return Image(values, known, roles)


def rgb_history(guides: Sequence[Image]) -> Image | None:
    in_colour = [guide for guide in guides if has_rgb(guide.roles)]
    return mosaic([rgb(guide) for guide in in_colour or guides[:1]])


def white_point(images: Sequence[Image]) -> float:
    """The papers' white, raised for a scene of sand or snow that it would clip."""
    values = np.concatenate([image.values[image.known] for image in images])
    return max(WHITE, float(np.quantile(values, 0.995))) if values.size else WHITE


def padded(image: np.ndarray, multiple: int, least: int = 0, mirror: bool = False) -> np.ndarray:
    """Extend the last two axes, at their ends, to a multiple."""
    extra = [(0, max(-side % multiple, least - side)) for side in image.shape[-2:]]
    return np.pad(image, [(0, 0)] * (image.ndim - 2) + extra, "symmetric" if mirror else "constant")
