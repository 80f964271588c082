"""`linear`: ridge regression on the histories, and edge-aware spreading of its residual."""

from dataclasses import dataclass

from msi_fill.lessons import Sample
from msi_fill.methods.base import Context, Learned, Method
from msi_fill.methods.learned import model


@dataclass(frozen=True)
class Linear(Method):
    folds = 2

    def learn(self, sample: Sample, context: Context) -> Learned:
        return model.learn(sample, None, context)
