"""`linear` and `internal`, which learn from the scene's own clear pixels."""

from dataclasses import dataclass, field
from functools import partial

from msi_fill.core.patch import Sample
from msi_fill.errors import UsageError
from msi_fill.methods.base import Context, Learned, Method
from msi_fill.methods.regression import model, network


@dataclass(frozen=True)
class Linear(Method):
    folds = 2
    halo = 48  # the residual has faded by then: seams are a few DN
    interpolates = True

    def learn(self, sample: Sample, context: Context) -> Learned:
        return model.learn(sample, None, context)


@dataclass(frozen=True)
class Internal(Linear):
    steps: int = field(default=700, metadata={"help": "Steps of each network on 30,000 clear pixels."})
    width: int = field(default=96, metadata={"help": "Units in a network's first layer."})
    rate: float = field(default=0.008, metadata={"help": "Peak learning rate."})

    folds = 4

    def __post_init__(self) -> None:
        if min(self.steps, self.width) < 1 or not self.rate > 0:
            raise UsageError("internal.steps, internal.width and internal.rate must be above 0")

    def learn(self, sample: Sample, context: Context) -> Learned:
        return model.learn(sample, partial(network.train, width=self.width, steps=self.steps, rate=self.rate), context)
