"""ukis-csmask."""

import cv2
import numpy as np

from msi_fill.patch import Image


def detect(image: Image, pixel_size: float, level: str) -> np.ndarray:
    from ukis_csmask.mask import CSmask

    roles = [role for role in ("blue", "green", "red", "nir", "swir16", "swir22") if role in image.roles]
    values = (image.values * image.known)[[image.roles.index(role) for role in roles]].transpose(1, 2, 0)
    small = cv2.resize(values, None, fx=pixel_size / 30, fy=pixel_size / 30, interpolation=cv2.INTER_AREA)
    classes = CSmask(small, roles, level, intra_op_num_threads=1).csm[..., 0]
    return np.uint8([0, 2, 3])[cv2.resize(classes, values.shape[1::-1], interpolation=cv2.INTER_NEAREST)]
