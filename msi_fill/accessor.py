"""The `.msi` accessor of xarray objects.

It is loaded from inside `import xarray`, whoever imports that, so its methods import what they need.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msi_fill.options import Options, takes_options

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

    from msi_fill.core.result import Summary


class MsiAccessor:
    def __init__(self, data: xr.DataArray | xr.Dataset) -> None:
        self._data = data

    @takes_options
    def fill(
        self,
        history: Any = None,
        mask: Any = None,
        *,
        nodata: float | None = None,
        method: str = "internal",
        lift: str | None = None,
        set: Mapping[str, Any] | None = None,
        every: Any = None,
        at: Any = None,
        max_days: float | None = None,
        clouds: str = "detect",
        no_clouds: bool = False,
        no_scene_clouds: bool = False,
        mask_coding: str | None = None,
        mask_values: Any = None,
        mask_above: float | None = None,
        mask_below: float | None = None,
        aoi: Any = None,
        max_error: float | None = None,
        bands: Sequence[str] | None = None,
        keep_bands: Sequence[str] | None = None,
        resolution: float | None = None,
        sensor: Any = None,
        scale: Any = None,
        offset: Any = None,
        seed: int = 0,
        device: str = "auto",
        window: int | None = None,
        workers: int | None = None,
        scheduler: str | None = None,
        quiet: bool = False,
    ) -> Any:
        """The same kind of object with its gaps filled; lazy if any input is.

        With a time axis and no history, each date is filled from the others.

        Args:
            history: An xarray object, an array laid out like this one, a path, or a list of them.
            mask: True where to fill, or a quality layer; for all dates or for each.
            nodata: The missing value of variables that declare none.
        """
        options = Options.among(locals())
        from msi_fill.engine.request import build_method
        from msi_fill.engine.xarray import fill_labelled

        build_method(options)
        return fill_labelled(self._data, history, mask, nodata, options)

    @property
    def quality(self) -> xr.Dataset:
        """Of a filled object: `source`, `error90`, `reason`, `days`, `conflict` and `band_error90`."""
        from msi_fill.output.xarray import quality

        return quality(self._with_quality)

    @property
    def summary(self) -> Summary | list[Summary]:
        """Of a filled object: what was done, and the self-check. With a time axis, a list with one for each date."""
        from msi_fill.output.xarray import summary

        return summary(self._with_quality)

    @takes_options
    def index(self, name: str = "ndvi", bands: str | Sequence[str] | None = None) -> xr.Dataset:
        """A normalised difference of reflectances, as `name`, and `error90`, which its error is within 9 times in 10.

        Args:
            name: ndvi, ndwi, ndmi or nbr; or with `bands`, any name for the result.
            bands: Any two bands, by name or by role, for (first - second) / (first + second).
        """
        from msi_fill.output.analysis import index

        return index(self._data, name, bands)

    @takes_options
    def field_means(
        self, fields: Any, name: str = "ndvi", bands: str | Sequence[str] | None = None, *, key: str | None = None
    ) -> xr.Dataset:
        """An index's mean over each field, with `error90`, and the shares of the field that are `filled` and `empty`.

        Pixels count by the area that the field covers of them, and empty ones are left out.

        Args:
            fields: Polygons: a GeoJSON file or mapping, a GeoDataFrame, or a list of shapes. Unless they name a CRS,
                they are in longitude and latitude if they can be, and otherwise in this object's CRS.
            name: As for `index`.
            bands: As for `index`.
            key: The property that labels each field. Default: its id, or else its position from 0.
        """
        from msi_fill.output.analysis import field_means

        return field_means(self._data, fields, name, bands, key=key)

    def without_quality(self) -> Any:
        """A filled object less the coordinates that carry its quality."""
        from msi_fill.output.xarray import QUALITY_COORDINATES

        return self._data.drop_vars(QUALITY_COORDINATES, errors="ignore")

    def plot(self, before: xr.DataArray | xr.Dataset | None = None) -> Figure:
        """Draw one filled date in true colour and SWIR with its gaps and errors.

        Args:
            before: The object that was filled, to draw beside it.
        """
        from msi_fill.output.xarray import plot

        return plot(self._with_quality, before)

    @property
    def _with_quality(self) -> Any:
        from msi_fill.output.analysis import with_quality

        return with_quality(self._data)
