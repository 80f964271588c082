"""What the engine hands back: filled windows, and a summary of the scene."""

from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from msi_fill.core.grid import Window

QUALITY_LAYERS = ("source", "error90", "reason", "days", "conflict")
GAP_REASONS = ("nodata", "cloud", "shadow", "mask")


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


def count_difficulty(difficulty: np.ndarray) -> Counter[str]:
    """A window's part in scaling the self-check, in whole numbers, so that the order of adding can't matter."""
    rated = difficulty[np.isfinite(difficulty)]
    return Counter(rated=len(rated), squared_millionths=round(1e6 * np.square(rated, dtype=float).sum()))


@dataclass(frozen=True)
class SelfCheck:
    """Scores on clear pixels that were hidden from learning. RMSE is in the scene's units."""

    rmse: float
    ssim: float
    paste_rmse: float | None
    paste_ssim: float | None
    band_rmse: dict[str, float]
    band_error_ratio: dict[str, float]  # times `error90`: the bound that this band's error keeps 9 times in 10


@dataclass(frozen=True)
class Summary:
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
    refusal: str | None = None  # why a date of a cube could not be filled
    time: str | None = None  # ISO 8601
    notes: list[str] = field(default_factory=list)  # what was inferred of the inputs, such as the mask's coding
    # "pixels", "filled", "empty", and the filled ones by reason: "nodata", "cloud", "shadow", "mask"; also "outside"
    counts: Counter[str] = field(default_factory=Counter)

    def finished(self, counts: Counter[str]) -> "Summary":
        """With the windows' counts. The real gaps are harder or easier than the child masks, so the RMSE is scaled."""
        counts, check = counts.copy(), self.self_check
        rated, squared = counts.pop("rated", 0), counts.pop("squared_millionths", 0) / 1e6
        if check and rated:
            factor = (squared / rated) ** 0.5
            band_rmse = {band: factor * value for band, value in check.band_rmse.items()}
            check = replace(check, rmse=factor * check.rmse, band_rmse=band_rmse)
        return replace(self, counts=counts, self_check=check)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON. Shares are of all the output's pixels."""
        counts = {name: int(self.counts[name]) for name in ("pixels", "filled", *GAP_REASONS, "empty", "outside")}
        shares = {name: count / max(counts["pixels"], 1) for name, count in counts.items() if name != "pixels"}
        return asdict(replace(self, counts=Counter())) | {"counts": counts, "shares": shares}

    def lines(self) -> list[str]:
        """The summary for people."""
        lines = [f"{self.scene}: {self.refusal or self._outcome()}"]
        lines += [f"  values of {name}: {note}" for name, note in self.radiometry.items()]
        lines += [f"  {note}" for note in self.notes]
        for name in self.histories:
            rows, columns = self.shifts.get(name, (0, 0))
            moved = f" (moved {rows} rows, {columns} columns)" if rows or columns else ""
            lines.append(f"  history used: {name}{moved}")
        lines += [f"  history not used: {name} ({why})" for name, why in self.dropped.items()]
        if check := self.self_check:
            paste = ""
            if check.paste_rmse is not None:
                paste = f"; pasting the history gives RMSE {check.paste_rmse:.4g}, SSIM {check.paste_ssim:.3f}"
            lines.append(f"  self-check on hidden clear pixels: RMSE {check.rmse:.4g}, SSIM {check.ssim:.3f}{paste}")
        return lines + [f"  warning: {warning}" for warning in self.warnings]

    def _outcome(self) -> str:
        counts = self.counts

        def share(name: str) -> str:
            return f"{100 * counts[name] / counts['pixels']:.3g}%"

        if not counts["pixels"]:
            return f"method {self.method}"
        why = ", ".join(f"{reason} {share(reason)}" for reason in GAP_REASONS if counts[reason])
        parts = [f"filled {share('filled')} of the pixels by {self.method} ({why})" if why else "no pixel was filled"]
        if counts["empty"]:
            parts.append(f"{counts['empty']} gap pixels ({share('empty')}) left empty")
        if counts["outside"]:
            parts.append(f"{share('outside')} lies outside the footprint")
        return "; ".join(parts)
