"""`.msi.plot`: one filled date as the report's panels."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from msi_fill.arrays import carried
from msi_fill.errors import UsageError
from msi_fill.output.pictures import figure
from msi_fill.sources.xarray import Labelled, Layout, on_grid


def plot(filled: Labelled, before: Labelled | None) -> Figure:
    layout = Layout.of(filled, "scene")
    if layout.time is not None:
        if filled.sizes[layout.time] > 1:
            raise UsageError(f"plot() draws one date; choose it first, with .isel({layout.time}=0) or .sel()")
        return plot(filled.squeeze(layout.time), before)
    [stack] = layout.stacks()
    quality, names, band_rmse = None, None, None
    if all(name in filled.coords for name in carried.COORDINATES):
        layout = Layout.of(filled.persist(), "scene")  # or each panel would run the fill again
        [stack] = layout.stacks()
        layers = [layout.data.coords[name].transpose(layout.y, layout.x).data for name in carried.LAYERS.values()]
        quality, names = np.stack(layers), carried.band_names(filled)
        check = carried.summary(layout.data).self_check  # type: ignore[union-attr]
        band_rmse = check.band_rmse if check else None
    bands = stack.image(names, history=True, in_graph=False).bands
    earlier = None if before is None else _matching(before, layout)
    return figure(np.concatenate(stack.parts), quality, bands, before=earlier, band_rmse=band_rmse)


def _matching(before: Labelled, filled: Layout) -> Any:
    """The same date, pixels and bands of the unfilled object, as (band, y, x)."""
    own = Layout.of(before, "before")
    data = on_grid(own.data, own.y, own.x, own.grid, filled.grid)
    for dim in (own.time, own.band):
        if (
            dim in data.indexes
            and dim in filled.data.coords
            and not data[dim].variable.equals(filled.data[dim].variable)
        ):
            data = data.sel({dim: filled.data[dim].values})
    if hasattr(data, "data_vars"):
        data = data[[array.name for array in filled.arrays]]
    return np.concatenate(Layout.of(data, "before").stacks()[0].parts)
