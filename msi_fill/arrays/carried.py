"""A fill's quality, carried as coordinates so that it follows selections, `.compute()` and saving."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.delayed import Delayed

from msi_fill.arrays.assembly import Result, error_ratios
from msi_fill.core.patch import Reason, Source
from msi_fill.core.result import QUALITY_LAYERS, SelfCheck, Summary
from msi_fill.engine.tasks import task
from msi_fill.errors import UsageError
from msi_fill.sources.xarray import Labelled, Layout

LAYERS = {name: f"fill_{name}" for name in QUALITY_LAYERS}
SUMMARY = "fill_summary"
COORDINATES = [*LAYERS.values(), SUMMARY]
_LAZY_TEXT = np.dtype("S131072")  # room for the most bands and histories; xarray can't save lazy objects


def coordinates(layout: Layout, results: Sequence[Result], bands: Sequence[str]) -> dict[str, xr.Variable]:
    dated = [] if layout.time is None else [layout.time]
    order = [dim for dim in layout.arrays[0].dims if dim in (layout.time, layout.y, layout.x)]

    def joined(parts: Sequence[Any]) -> Any:
        return np.stack(parts) if dated else parts[0]

    def layer(name: str, dtype: Any, attributes: dict) -> xr.Variable:
        data = joined([result.quality[QUALITY_LAYERS.index(name)].astype(dtype) for result in results])
        return xr.Variable([*dated, layout.y, layout.x], data, attributes).transpose(*order)

    reasons = [reason for reason in Reason if reason <= Reason.OUTSIDE]
    return {
        LAYERS["source"]: layer("source", np.uint8, _flags(list(Source))),
        LAYERS["error90"]: layer("error90", np.float32, {"bands": json.dumps(list(bands))}),
        LAYERS["reason"]: layer("reason", np.uint8, _flags(reasons)),
        LAYERS["days"]: layer("days", np.float32, {}),
        LAYERS["conflict"]: layer("conflict", np.uint8, {}),
        SUMMARY: xr.Variable(dated, joined([_text(result.summary) for result in results])),
    }


def _flags(members: Sequence[Any]) -> dict[str, Any]:
    return {"flag_values": list(map(int, members)), "flag_meanings": " ".join(m.name.lower() for m in members)}


def _text(summary: Summary | Delayed, dtype: Any = bytes) -> Any:
    if isinstance(summary, Delayed):
        return da.from_delayed(task(_text, summary, _LAZY_TEXT), (), _LAZY_TEXT)
    return np.array(json.dumps(summary.to_dict(), default=str), dtype)


def _parsed(text: bytes) -> Summary:
    fields = json.loads(text)
    del fields["shares"]
    fields["counts"] = Counter(fields["counts"])
    fields["shifts"] = {name: tuple(shift) for name, shift in fields["shifts"].items()}
    fields["self_check"] = fields["self_check"] and SelfCheck(**fields["self_check"])
    return Summary(**fields)


def _check(data: Labelled) -> None:
    if any(name not in data.coords for name in COORDINATES):
        raise UsageError("this object carries no quality: ask the result of .msi.fill(), or a selection from it")


def band_names(data: Labelled) -> list[str]:
    """The spectral bands that were filled."""
    return json.loads(data.coords[LAYERS["error90"]].attrs["bands"])


def summary(data: Labelled) -> Summary | list[Summary]:
    _check(data)
    texts = data.coords[SUMMARY].values
    return [_parsed(text) for text in texts] if texts.ndim else _parsed(texts.item())


def quality(data: Labelled) -> xr.Dataset:
    _check(data)
    frame = data.coords[LAYERS["error90"]].drop_vars([*COORDINATES, "band"], errors="ignore")
    bands = band_names(data)
    ratios = xr.apply_ufunc(
        lambda texts: np.reshape([error_ratios(_parsed(text), bands) for text in texts.flat], (*texts.shape, -1)),
        data.coords[SUMMARY].variable,
        output_core_dims=[["band"]],
        dask="parallelized",
        dask_gufunc_kwargs={"output_sizes": {"band": len(bands)}, "meta": np.empty(0, np.float32)},
    )
    layers = {name: data.coords[coordinate].variable.copy(deep=False) for name, coordinate in LAYERS.items()}
    layers["error90"].attrs = {}
    layers["band_error90"] = ratios * layers["error90"]
    return xr.Dataset(layers, frame.coords).assign_coords(band=bands)
