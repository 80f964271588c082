"""What became of one scene file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from msi_fill.core.naming import redact
from msi_fill.core.result import Summary
from msi_fill.output.provenance import FORMAT, to_json

Status = Literal["filled", "skipped", "too_cloudy", "failed"]


@dataclass(frozen=True)
class Outcome:
    scene: str
    status: Status
    output: Path | None = None
    quality: Path | None = None
    report: Path | None = None
    layers: dict[str, Path] = field(default_factory=dict)
    summary: Summary | None = None  # only when filled
    error: str | None = None
    seconds: float = 0.0

    def to_json(self) -> str:
        facts = self.summary.to_dict() if self.summary else {}
        own = {name: value for name, value in vars(self).items() if name != "summary"}
        return to_json({"format": FORMAT} | facts | own)

    def lines(self) -> list[str]:
        if self.error:
            lines = [self.error]
        elif self.summary is None:
            lines = [f"{self.scene}: skipped, as {self.output} is up to date"]
        else:
            written = filter(None, [self.output, self.quality, *self.layers.values(), self.report])
            lines = [*self.summary.lines(), f"  wrote {', '.join(map(str, written))} in {self.seconds:.1f} s"]
        return [redact(line) for line in lines]
