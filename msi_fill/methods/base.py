"""What the engine asks of a method: learn once a scene, then fill any patch."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from msi_fill.patch import Patch

Roles = tuple[str | None, ...]


@dataclass(frozen=True)
class Context:
    seed: int = 0
    device: str = "auto"
    quiet: bool = True

    def rng(self, *labels: object) -> np.random.Generator:
        """A generator that depends on the seed and the labels (stage, window) alone."""
        return np.random.default_rng([self.seed, zlib.crc32(repr(labels).encode())])


@dataclass(frozen=True)
class Sample:
    """What a method may learn from. A small scene is one patch."""

    patches: Sequence[Patch]
    overview: Patch  # the whole scene, averaged over squares of `cell` pixels
    cell: int
    # Which bands are known (a flag for each) in the commonest pixels that lack only some.
    patterns: Sequence[tuple[bool, ...]] = ()
    # Child masks: for each fold and patch, the (y, x) clear pixels to withhold. Empty if the method can't rehearse.
    folds: Sequence[Sequence[np.ndarray]] = ()


@dataclass(frozen=True)
class Estimate:
    values: np.ndarray  # float32 (band, y, x); only the unknown entries are used
    cues: np.ndarray | None = None  # (y, x, cue): signs of how wrong each pixel may be


class Model(ABC):
    """What was learned. Immutable and picklable."""

    @abstractmethod
    def fill(self, patch: Patch) -> Estimate:
        """Estimate every unknown entry of the patch, which may have no known pixel at all."""


@dataclass(frozen=True)
class Rehearsal:
    """A sample patch with a child mask hidden, filled by a model that never saw the hidden pixels."""

    patch: Patch
    hidden: np.ndarray
    estimate: Estimate


@dataclass(frozen=True)
class Learned:
    model: Model
    rehearsals: Sequence[Rehearsal] = ()
    tags: dict[str, str] = field(default_factory=dict)  # facts for the output's tags, such as model revisions


class Method(ABC):
    window = 1024  # side of the squares that are filled at a time
    halo = 64  # context around each
    quick = True  # quick methods rehearse and fill windows side by side; the others take the machine, one at a time
    reach: int | None = 32  # how far from clear ground it fills pixels that no date sees; None for any distance

    def check(self, roles: Roles, guide_roles: Sequence[Roles]) -> None:  # noqa: B027
        """Refuse, before any pixel is read, what this method can't do."""

    def seconds(self, shape: tuple[int, int], bands: int, context: Context) -> tuple[float, float] | None:
        """For a slow method, the expected time to learn, and to fill one patch of this shape."""
        return None

    @abstractmethod
    def learn(self, sample: Sample, context: Context) -> Learned: ...
