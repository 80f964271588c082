"""The options that every interface shares. The command's flags and the functions' documentation derive from them."""

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

from msi_fill.errors import UsageError

P = ParamSpec("P")
R = TypeVar("R")


def _option(help: str, metavar: str | None = None, default: Any = None, **for_click: Any) -> Any:
    is_shown = metavar not in ("URL", "PATH_OR_BOUNDS")  # a link may hold a token
    return field(default=default, repr=is_shown, metadata={"help": help, "metavar": metavar, **for_click})


def _flag(help: str) -> Any:
    return _option(help, default=False, is_flag=True)


@dataclass(frozen=True, kw_only=True)
class Options:
    method: str = _option(
        "internal (default), linear, dip, edge-guided, sd-inpaint, adafill, or your own as MODULE:CLASS.",
        "NAME",
        "internal",
    )
    lift: str | None = _option("Stage two of a two-stage method: dip (default), internal or linear.", "NAME")
    set: Mapping[str, Any] | None = _option("A method's settings, by STAGE.KEY.", "STAGE.KEY=VALUE", multiple=True)
    every: Any = _option("Write regular steps, not the acquisitions: a pandas frequency such as 10D.", "STEP")
    at: Any = _option("Write these dates, not the acquisitions.", "DATE,...")
    max_days: float | None = _option("How far in time a helping date may lie.", "N", type=float)
    clouds: str = _option("detect (default), or layer to trust each date's SCL or QA band.", "HOW", "detect")
    no_clouds: bool = _flag("Detect no clouds anywhere.")
    no_scene_clouds: bool = _flag("Detect clouds in the histories only.")
    mask_coding: str | None = _option("What the mask's numbers mean, such as scl or hls-fmask.", "NAME")
    mask_values: Any = _option("Fill where the mask has one of these values.", "2,3,...")
    mask_above: float | None = _option("Fill where the mask is above this.", "X", type=float)
    mask_below: float | None = _option("Fill where the mask is below this.", "X", type=float)
    aoi: Any = _option("Only this GeoJSON area, or these bounds: west,south,east,north.", "PATH_OR_BOUNDS")
    max_error: float | None = _option("Leave empty where error90 is larger.", "VALUE", type=float)
    bands: Sequence[str] | None = _option("The bands' names, in order.", "B02,B03,...")
    keep_bands: Sequence[str] | None = _option("The bands to write. Default: all.", "B02,B03,...")
    resolution: float | None = _option("The output's pixel size. Default: the finest band's.", "METRES", type=float)
    sensor: Any = _option("Whose band numbers the files use.", "[FILE=]NAME", multiple=True)
    scale: Any = _option("The reflectance of one stored unit, such as 0.0001.", "[FILE=]X", multiple=True)
    offset: Any = _option("The DN of zero reflectance, such as 1000 or 0.", "[FILE=]DN", multiple=True)
    catalog: str | None = _option("A STAC API or static catalogue in which to find the other dates.", "URL")
    collection: str | None = _option("The catalogue's collection to search.", "ID")
    dates: str | None = _option("The period to search the catalogue for.", "FROM/TO")
    seed: int = _option("Seeds all that is random. Default: 0.", "N", 0, type=int)
    device: str = _option("For the papers' methods: auto (default), cpu, cuda, cuda:1 or mps.", "NAME", "auto")
    window: int | None = _option("Side of the squares that are filled at a time.", "PIXELS", type=int)
    workers: int | None = _option("Windows at a time. Default: one a core, to 16.", "N", type=int)
    scheduler: str | None = _option("Run on this dask.distributed scheduler.", "ADDRESS")
    quiet: bool = _flag("Print errors only.")

    def __post_init__(self) -> None:
        for name, least in (("seed", 0), ("workers", 1), ("window", 16)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}")
        for name in ("max_error", "resolution"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and float(value) > 0):
                raise UsageError(f"{name.replace('_', '-')} must be a number above 0, not {value!r}")
        if self.max_days is not None and not (isinstance(self.max_days, Real) and float(self.max_days) >= 0):
            raise UsageError(f"max_days must be a number, 0 or more, not {self.max_days!r}")
        if self.clouds not in ("detect", "layer"):
            raise UsageError(f"--clouds takes detect or layer, not {self.clouds!r}")
        if self.every is not None and self.at is not None:
            raise UsageError("--every and --at both say which dates to write; give one")
        if not isinstance(self.set, Mapping | None):
            raise UsageError(f"set takes a mapping such as {{'dip.steps': 500}}, not {self.set!r}")

    @property
    def stages(self) -> tuple[str, str | None, Mapping[str, Any]]:
        """What names a method whole."""
        return self.method, self.lift, self.set or {}

    @property
    def resamples(self) -> bool:
        """Whether other dates than the acquisitions are written."""
        return self.every is not None or self.at is not None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        """From those of a public function's arguments that are options."""
        return cls(**{each.name: arguments[each.name] for each in fields(cls) if each.name in arguments})


def takes_options(function: Callable[P, R]) -> Callable[P, R]:
    """Add the options to a public function's `Args:`, and make a wrong keyword a UsageError."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> R:
        for name in keywords.keys() - known.keys():
            likely = difflib.get_close_matches(name, known, 1) or known
            raise UsageError(f"{function.__name__}() has no option {name}; try {', '.join(likely)}")
        return function(*args, **keywords)

    own = inspect.getdoc(function) or ""
    shared = [each for each in fields(Options) if each.name in known and f"    {each.name}: " not in own]
    checked.__doc__ = "\n".join([own, *(f"    {each.name}: {each.metadata['help']}" for each in shared)])
    return checked
