"""Scores of the mean softmax p̄ of several stored models: the one evaluated and its `members`."""

from dataclasses import dataclass

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.base import Detector
from oodlake.metrics.detectors.numeric.softmax import Softmax
from oodlake.metrics.detectors.rows import Rows


@dataclass(frozen=True)
class _Ensemble(Detector):
    paper = "Lakshminarayanan et al. 2017"
    members: tuple[str, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.members or len(set(self.members)) < len(self.members):
            raise DetectorError(f"{self.name}: members must name other models, each of them once.")

    def companions(self) -> tuple[str, ...]:
        return self.members

    def _softmaxes(self, rows: Rows) -> list[Softmax]:
        others = {name: rows.companion(name) for name in self.members if name != rows.model}
        if not others:
            raise DetectorError(f"{self.name}: members must name a model besides {rows.model!r}.")
        for name, other in others.items():
            if other.n_classes != rows.n_classes:
                raise DetectorError(
                    f"{self.name}: the member {name!r} has {other.n_classes} classes, not "
                    f"{rows.n_classes}. Members must have the same classes."
                )
            names = rows.head.class_names, other.head.class_names
            if all(names) and names[0] != names[1]:
                raise DetectorError(
                    f"{self.name}: the member {name!r} has other class names, or another order."
                )
        return [member.softmax() for member in (rows, *others.values())]

    def _mean(self, rows: Rows) -> Softmax:
        def average() -> Softmax:  # of logarithms, since the small probabilities decide the odds
            logs = np.array([softmax.log_probabilities() for softmax in self._softmaxes(rows)])
            top = logs.max(axis=0)
            logs -= top
            return Softmax(top + np.log(np.exp(logs, out=logs).sum(axis=0)))

        return rows.memo(("ensemble", self.members), average)


@dataclass(frozen=True)
class EnsembleMaxSoftmax(_Ensemble):
    """Log-odds of max p̄, the mean softmax of the model and its `members`."""

    name = "ensemble_msp"

    def compute(self, rows: Rows) -> np.ndarray:
        return self._mean(rows).log_odds


@dataclass(frozen=True)
class EnsembleEntropy(_Ensemble):
    """Σ p̄ log p̄."""

    name = "ensemble_entropy"

    def compute(self, rows: Rows) -> np.ndarray:
        return self._mean(rows).negative_entropy


@dataclass(frozen=True)
class EnsembleMutualInformation(_Ensemble):
    """The members' mean entropy minus the entropy of p̄."""

    name = "ensemble_mutual_information"

    def compute(self, rows: Rows) -> np.ndarray:
        each = [softmax.negative_entropy for softmax in self._softmaxes(rows)]
        return self._mean(rows).negative_entropy - sum(each) / len(each)
