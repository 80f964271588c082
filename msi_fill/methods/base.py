"""What the engine asks of a method: learn once a scene, then fill any patch."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from msi_fill.core.patch import ErrorFeatures, Holdout, Patch, Sample

Roles = tuple[str | None, ...]


@dataclass(frozen=True)
class Context:
    seed: int = 0
    device: str = "auto"
    quiet: bool = True
    threads: int = 1  # for independent pieces of learning; never changes the result

    def rng(self, *labels: object) -> np.random.Generator:
        """A generator that depends on the seed and the labels (stage, window) alone."""
        return np.random.default_rng([self.seed, zlib.crc32(repr(labels).encode())])


@dataclass(frozen=True)
class Estimate:
    values: np.ndarray  # float32 (band, y, x); only the unknown entries are used
    error_features: Sequence[ErrorFeatures] = ()
    layers: dict[str, np.ndarray] = field(default_factory=dict)  # by-products to save, float32 (n, y, x)
    # (y, x) each, where the method knows them:
    estimated: np.ndarray | None = None  # the other pixels are left empty
    conflict: np.ndarray | None = None  # the views before and after disagree
    least_error: np.ndarray | None = None  # in reflectance; error90 is raised to it


class Model(ABC):
    """What was learned. Immutable and picklable."""

    @abstractmethod
    def fill(self, patch: Patch) -> Estimate:
        """Estimate every unknown entry of the patch, which may have no known pixel at all."""


@dataclass(frozen=True)
class Learned:
    model: Model
    holdouts: Sequence[Holdout] = ()
    tags: dict[str, str] = field(default_factory=dict)  # facts for the output's tags, such as model revisions
    used: Sequence[int] | None = None  # the places of the guides that contribute; None for all


class Method(ABC):
    window = 1024  # side of the squares that are filled at a time
    halo = 64  # context around each
    quick = True  # quick methods fill windows side by side; the others take the machine, one at a time
    interpolates = False  # it can estimate a date that shows no ground, from dated guides
    folds = 0  # child masks to hold out
    reach: int | None = 32  # how far from clear ground it fills pixels that no date sees; None for any distance

    @property
    def uses_history(self) -> bool:
        return True

    def check(self, roles: Roles, guide_roles: Sequence[Roles]) -> None:  # noqa: B027
        """Refuse, before any pixel is read, what this method can't do."""

    def seconds(self, shape: tuple[int, int], bands: int, context: Context) -> tuple[float, float] | None:
        """For a slow method, the expected time to learn, and to fill one patch of this shape."""
        return None

    def windows_at_once(self, context: Context) -> int:
        """For a slow method, how many windows one process can fill side by side."""
        return 1

    @abstractmethod
    def learn(self, sample: Sample, context: Context) -> Learned: ...


class SlowMethod(Method):
    """As the papers' methods work: on one small window at a time, however far it lies from clear ground."""

    window = 256
    halo = 32
    quick = False
    reach = None
