"""The `.msi` accessor of xarray objects.

It is loaded from inside `import xarray`, whoever imports that, so its methods import what they need.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

    from msi_fill.core.result import Summary


class MsiAccessor:
    def __init__(self, data: xr.DataArray | xr.Dataset) -> None:
        self._data = data

    def fill(self, history: Any = None, mask: Any = None, *, max_days: float | None = None, **options: Any) -> Any:
        """The same kind of object with its gaps filled; lazy if any input is. Keywords match the command's options.

        `history` is an xarray object, an array laid out like this one, a path, or a list of them. With a time axis and
        no history, each date is filled from the others, at most `max_days` away. `mask` is true where to fill.
        """
        from msi_fill.arrays.labelled import fill

        return fill(self._data, history, mask, max_days, options)

    @property
    def quality(self) -> xr.Dataset:
        """Of a filled object: `source`, `error90` and `reason` for each pixel, and `band_error90` for each band."""
        from msi_fill.arrays.carried import quality

        return quality(self._data)

    @property
    def summary(self) -> Summary | list[Summary]:
        """Of a filled object: what was done, and the self-check. With a time axis, a list with one for each date."""
        from msi_fill.arrays.carried import summary

        return summary(self._data)

    def without_quality(self) -> Any:
        """A filled object less the coordinates that carry its quality."""
        from msi_fill.arrays.carried import COORDINATES

        return self._data.drop_vars(COORDINATES, errors="ignore")

    def plot(self, before: xr.DataArray | xr.Dataset | None = None) -> Figure:
        """Draw one filled date in true colour and SWIR with its gaps and errors, beside `before` if that is given."""
        from msi_fill.arrays.plotting import plot

        return plot(self._data, before)
