"""What the engine hands back: filled windows, and a summary of each date."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import numpy as np

from msi_fill.core.grid import Window
from msi_fill.core.patch import Image, Reason, Source

FORMAT = 2  # of the tags, the quality layers and the JSON lines
QUALITY_LAYERS = ("source", "error90", "reason", "days", "conflict")
# In xarray objects and cubes the layers are coordinates, and so is each date's summary, as JSON text.
COORDINATES = {name: f"fill_{name}" for name in QUALITY_LAYERS}
SUMMARY_COORDINATE = "fill_summary"
LAYER_TYPES = {name: np.dtype("float32" if name in ("error90", "days") else "uint8") for name in QUALITY_LAYERS}
GAP_REASONS = ("nodata", "cloud", "shadow", "mask")
# "filled" is split by the gap's reason. The three after the reasons are also among the filled pixels.
COUNTS = ("pixels", "filled", *GAP_REASONS, "corrected", "interpolated", "conflict", "empty", "outside")
_DATED = re.compile(r"[^\s(]*?((?:19|20)\d\d)-?([01]\d)-?([0-3]\d)[^\s,;:)]*")  # a name with a day in it


def layer_attributes(name: str, bands: Sequence[str], roles: Sequence[str | None] = ()) -> dict[str, Any]:
    """A quality layer's CF attributes. `bands` are the spectral bands that were filled, with their `roles`."""

    def flags(members: Sequence[Source | Reason]) -> dict[str, Any]:
        return {"flag_values": list(map(int, members)), "flag_meanings": " ".join(m.name.lower() for m in members)}

    listed = {"bands": json.dumps([*bands]), "roles": json.dumps([*roles])}
    attributes: dict[str, dict[str, Any]] = {
        "source": {"long_name": "where the pixel came from", **flags(list(Source))},
        "error90": {"long_name": "bound on the RMS error over the bands, 9 times in 10", **listed},
        "reason": {"long_name": "why it was a gap", **flags([reason for reason in Reason if reason <= Reason.OUTSIDE])},
        "days": {"long_name": "signed days to the nearest clear view"},  # with units, xarray would decode it
        "conflict": {"long_name": "1 where the views before and after disagree"},
    }
    return attributes[name]


def spare_nodata(dtype: np.dtype) -> float:
    """The nodata of a cube that declares none. Never 0, which real pixels hold."""
    if dtype.kind == "f":
        return np.nan
    return np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max


@dataclass(frozen=True)
class Filled:
    """One window of the output."""

    window: Window  # on the output's grid
    values: np.ndarray  # (band, y, x), encoded as the scene is
    valid: np.ndarray  # (band, y, x), false where an entry is left empty
    quality: np.ndarray  # float32 (layer, y, x), as in QUALITY_LAYERS
    counts: Counter[str]  # pixels by outcome; add up the windows' for `Summary.finished`
    before: np.ndarray  # (band, y, x), the scene as it was
    layers: dict[str, np.ndarray] = field(default_factory=dict)  # the method's by-products, float32 (n, y, x)
    history: Image | None = None  # the best history on this window, for a report

    def layer(self, name: str) -> np.ndarray:
        return self.quality[QUALITY_LAYERS.index(name)]


def count_pixels(source: np.ndarray, reason: np.ndarray, conflict: np.ndarray) -> Counter[str]:
    """A window's pixels by outcome, from its quality layers."""
    empty, outside = source == Source.EMPTY.value, reason == Reason.OUTSIDE.value
    filled = (source != Source.OBSERVED.value) & ~empty
    pixels = {name: filled & (reason == Reason[name.upper()].value) for name in GAP_REASONS} | {
        "filled": filled,
        "corrected": source == Source.CORRECTED.value,
        "interpolated": source == Source.OTHER_DATES_ALONE.value,
        "conflict": filled & (conflict > 0),
        "empty": empty & ~outside,
        "outside": outside,
    }
    return Counter({name: int(np.count_nonzero(where)) for name, where in pixels.items()} | {"pixels": source.size})


def count_difficulty(difficulty: np.ndarray) -> Counter[str]:
    """A window's part in scaling the self-check, in whole numbers, so that the order of adding can't matter."""
    rated = difficulty[np.isfinite(difficulty)]
    return Counter(rated=len(rated), squared_millionths=round(1e6 * np.square(rated, dtype=float).sum()))


def round_bound(error90: np.ndarray) -> np.ndarray:
    """Float32 bounds, rounded to 1 part in 64. A bound is no surer than that, and it then packs into a third."""
    bits = np.asarray(error90, np.float32).view(np.uint32)
    return ((bits + np.uint32(1 << 17)) & np.uint32(0xFFFC0000)).view(np.float32)


@dataclass(frozen=True)
class SelfCheck:
    """Scores on clear pixels that were hidden from learning. RMSE is in the scene's units."""

    rmse: float
    ssim: float
    paste_rmse: float | None
    paste_ssim: float | None
    band_rmse: dict[str, float]
    band_error_ratio: dict[str, float]  # times `error90`: the bound that this band's error keeps 9 times in 10
    # How errors go together; see `quality.indices.error_correlations`. Format 1 has neither.
    band_error_factors: dict[str, list[float]] = field(default_factory=dict)
    error_correlogram: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class OutputBand:
    """How one of the output's bands was read: reflectance = stored * scale + offset, whether declared or inferred."""

    name: str
    role: str | None = None
    spectral: bool = True
    scale: float = 1.0
    offset: float = 0.0
    is_reflectance: bool = False  # if not, the scale and offset only bring its values into the range of one


@dataclass(frozen=True)
class Summary:
    """What was done to one date."""

    scene: str
    method: str
    settings: dict[str, object]  # every setting of every stage, as STAGE.KEY
    seed: int
    histories: list[str]  # those used, best first
    dropped: dict[str, str]  # the others, and why
    radiometry: dict[str, str]  # for each file, how its numbers were read
    shifts: dict[str, tuple[int, int]]  # rows and columns by which each history was moved
    self_check: SelfCheck | None
    warnings: list[str]
    tags: dict[str, str]  # the method's own facts
    refusal: str | None = None  # why the date could not be filled
    time: str | None = None  # ISO 8601
    notes: list[str] = field(default_factory=list)  # what was inferred of the inputs, such as the mask's coding
    counts: Counter[str] = field(default_factory=Counter)  # as in COUNTS
    bands: list[OutputBand] = field(default_factory=list)  # all that are written, in order

    def finished(self, counts: Counter[str]) -> "Summary":
        """With the windows' counts. The real gaps are harder or easier than the child masks, so the RMSE is scaled."""
        counts, check, notes, warnings = counts.copy(), self.self_check, list(self.notes), list(self.warnings)
        rated, squared = counts.pop("rated", 0), counts.pop("squared_millionths", 0) / 1e6
        if check and rated:
            factor = (squared / rated) ** 0.5
            band_rmse = {band: factor * value for band, value in check.band_rmse.items()}
            check = replace(check, rmse=factor * check.rmse, band_rmse=band_rmse)
        if counts["conflict"]:
            warnings.append(
                "the views before and after disagree on some pixels (see the conflict layer): the ground changed on "
                "an unknown day, so the likelier side was taken, and error90 covers both"
            )
        if counts["filled"] and (layers := [band.name for band in self.bands if band.role and not band.spectral]):
            notes.append(
                f"{', '.join(layers)} still says cloud on filled pixels, and masking by it would discard the fill; "
                "mask by the quality's source instead: usable = source != 3"
            )
        return replace(self, counts=counts, self_check=check, notes=notes, warnings=warnings)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON. Shares are of all the output's pixels."""
        counts = {name: int(self.counts[name]) for name in COUNTS}
        shares = {name: count / max(counts["pixels"], 1) for name, count in counts.items() if name != "pixels"}
        return asdict(replace(self, counts=Counter())) | {"counts": counts, "shares": shares}

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> "Summary":
        """The reverse of `to_dict`, in either format."""
        summary = Summary(**{each.name: values[each.name] for each in fields(Summary) if each.name in values})
        return replace(
            summary,
            counts=Counter(summary.counts),
            shifts={name: tuple(shift) for name, shift in values["shifts"].items()},
            self_check=values["self_check"] and SelfCheck(**values["self_check"]),
            bands=[OutputBand(**band) for band in values.get("bands", [])],
        )

    def share(self, name: str) -> str:
        """One of the counts as a percentage of the pixels."""
        return f"{100 * self.counts[name] / max(self.counts['pixels'], 1):.3g}%"

    def lines(self) -> list[str]:
        """The summary for people."""
        lines = [f"{self.scene}: {self.refusal or self._outcome()}"]
        lines += [f"  values of {name}: {note}" for name, note in self.radiometry.items()]
        lines += [f"  {note}" for note in self.notes]
        lines += [f"  history used: {name}{self.movement(name)}" for name in self.histories]
        lines += [f"  history not used: {name} ({why})" for name, why in self.dropped.items()]
        if check := self.self_check:
            paste = ""
            if check.paste_rmse is not None:
                paste = f"; a colour-matched paste gives RMSE {check.paste_rmse:.4g}, SSIM {check.paste_ssim:.3f}"
            lines.append(f"  self-check on hidden clear pixels: RMSE {check.rmse:.4g}, SSIM {check.ssim:.3f}{paste}")
        return lines + [f"  warning: {warning}" for warning in self.warnings]

    def movement(self, history: str) -> str:
        rows, columns = self.shifts.get(history, (0, 0))
        return f" (moved {rows} rows, {columns} columns)" if rows or columns else ""

    def _outcome(self) -> str:
        counts, share = self.counts, self.share
        if not counts["pixels"]:
            return f"method {self.method}"
        why = ", ".join(f"{reason} {share(reason)}" for reason in GAP_REASONS if counts[reason])
        parts = [f"filled {share('filled')} of the pixels by {self.method} ({why})" if why else "no pixel was filled"]
        if counts["corrected"]:
            parts.append(f"on {share('corrected')} the ground showed, and was corrected rather than replaced")
        if counts["interpolated"]:
            parts.append(f"{share('interpolated')} comes from other dates alone")
        if counts["conflict"]:
            parts.append(f"{counts['conflict']} pixels ({share('conflict')}) are in conflict")
        if counts["empty"]:
            parts.append(f"{counts['empty']} gap pixels ({share('empty')}) left empty")
        if counts["outside"]:
            parts.append(f"{share('outside')} lies outside the footprint")
        return "; ".join(parts)


def date_labels(summaries: Sequence[Summary]) -> list[str]:
    """The days, if they tell the dates apart; otherwise the scenes' names."""
    days = [(summary.time or "")[:10] for summary in summaries]
    return days if all(days) and len(set(days)) == len(days) else [summary.scene for summary in summaries]


def table(summaries: Sequence[Summary]) -> list[str]:
    """A series' summary for people: a row for each date, and then each remark once, with the dates that it concerns."""
    labels = date_labels(summaries)
    label_of = {summary.scene: label for summary, label in zip(summaries, labels, strict=True)}
    optional = ("corrected", "interpolated", "conflict", "empty")
    shares = ["filled", *(name for name in optional if any(summary.counts[name] for summary in summaries))]
    rows = [["date", *shares, "RMSE", "paste", "histories"]]
    remarks: dict[str, list[tuple[str, str]]] = {}  # those that differ only in the file that they name are one
    for label, summary in zip(labels, summaries, strict=True):
        check, used = (
            summary.self_check,
            [label_of.get(name) or _DATED.sub(r"\1-\2-\3", name) for name in summary.histories],
        )
        scores = [check and check.rmse, check and check.paste_rmse]
        rows.append(
            [
                label,
                *(summary.share(name) if summary.counts[name] else "-" for name in shares),
                *("-" if score is None else f"{score:.4g}" for score in scores),
                f"refused: {summary.refusal}" if summary.refusal else _some(used),
            ]
        )
        own = [f"values: {note}" for note in summary.radiometry.values()][:1]
        for remark in (*own, *summary.notes, *(f"warning: {warning}" for warning in summary.warnings)):
            remarks.setdefault(_DATED.sub("", remark), []).append((remark, label))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:-1]), row[-1]]).rstrip() for row in rows
    ]
    for alike in remarks.values():
        texts, dates = (list(dict.fromkeys(column)) for column in zip(*alike, strict=True))
        others = f", and likewise for {len(texts) - 1} more" * (len(texts) > 1)
        lines.append(f"{texts[0]}{others} [{'all dates' if len(dates) == len(labels) else _some(dates)}]")
    return lines


def _some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
