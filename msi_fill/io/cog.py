"""Copying a finished GeoTIFF to a Cloud Optimized one, with all its tags.

GDAL's copy takes either the bands' plain tags or the tags in namespaces, never both, and an update afterwards would
break the layout. So plain tags travel in a namespace of ours, whose name is then blanked out of the header.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import rasterio.shutil

from msi_fill.io.opening import open_dataset

_NAMESPACE = "MSI_FILL_PLAIN_TAGS"
_ATTRIBUTE = f' domain="{_NAMESPACE}"'.encode()


def copy_as_cog(source: Path, target: Path, options: Mapping[str, Any], resampling: str) -> None:
    """`options` are those that `source` was created with. It is scratch: its tags are changed."""
    with open_dataset(source, "r+") as dataset:
        for index in dataset.indexes:
            dataset.update_tags(index, ns=_NAMESPACE, **dataset.tags(index))
    rasterio.shutil.copy(
        source,
        target,
        driver="COG",
        level=options["zlevel"],
        predictor="STANDARD" if options["predictor"] == 2 else "NO",
        overview_resampling=resampling,
        copy_src_mdd="YES",
        **{name: options[name] for name in ("compress", "bigtiff", "num_threads")},
    )
    with open_dataset(target) as cog:
        coarsest = len(cog.overviews(1)) - 1 if cog.overviews(1) else None  # its pixels come first
        header_size = int(cog.get_tag_item("BLOCK_OFFSET_0_0", "TIFF", 1, coarsest))
    with target.open("rb+") as file:
        header = file.read(header_size)
        file.seek(0)
        file.write(header.replace(_ATTRIBUTE, b" " * len(_ATTRIBUTE)))
