"""Single figures of a study, by name, for the tables and the report."""

from dataclasses import dataclass
from statistics import fmean

import polars as pl

from oodlake.errors import ResultsError, some_of
from oodlake.results import Results

Pair = tuple[str, str]  # a model and one of its detectors


@dataclass(frozen=True)
class Task:
    """A kind of image to catch: a protocol's rows for the sets of one role.

    `metric` is the figure that Averly and Chao give for it at the threshold.
    """

    name: str
    protocol: str
    role: str
    metric: str


MISCLASSIFIED = Task("misclassified", "ms-ood", "id", "fpr")
SHIFTED = Task("shifted", "ms-ood", "covariate", "f1")
NOVEL = Task("novel", "ms-ood", "semantic", "fpr")
# These two need no labels: they tell whole sets from the whole ID set.
SHIFTED_FROM_ID = Task("shifted", "g-odin", "covariate", "fpr")
NOVEL_FROM_ID = Task("novel", "conventional", "semantic", "fpr")


def percent(share: float) -> str:
    """0.95 as "95" and 0.999 as "99.9"."""
    return f"{100 * share:.10g}"


class Lookup:
    """The metrics at one TPR: by default the study's first."""

    def __init__(self, results: Results, tpr: float | None = None) -> None:
        self.info = results.info
        self.tpr = self.info.tpr[0] if tpr is None else tpr
        if self.tpr not in self.info.tpr:
            raise ResultsError(
                f"These results hold no TPR of {tpr}. Use {some_of(self.info.tpr, 20)}, "
                "or add it to the study's `tpr` and evaluate again."
            )
        self.detectors = results.detectors()
        self.pairs = [(model, name) for model, names in self.detectors.items() for name in names]
        self.id_set = self.info.id_set
        rows = results.metrics.filter(
            pl.col("at_tpr").fill_null(self.tpr) == self.tpr, pl.col("value").is_not_null()
        )
        names = rows.select("model", "detector", "protocol", "dataset", "metric")
        keys = zip(*(column.to_list() for column in names), strict=True)
        self._values: dict[tuple[str, ...], float] = dict(
            zip(keys, rows["value"].to_list(), strict=True)
        )

    def value(self, pair: Pair, protocol: str, dataset: str, metric: str) -> float | None:
        return self._values.get((*pair, protocol, dataset, metric))

    def accuracy(self, pair: Pair, dataset: str | None = None) -> float | None:
        return self.value(pair, "ms-ood", dataset or self.id_set, "accuracy")

    def sets(self, role: str) -> list[str]:
        return [s.name for s in self.info.datasets if s.role == role]

    def task_sets(self, task: Task) -> list[str]:
        """The sets that a task's mean covers: those `in_mean`, or all where there is none."""
        in_mean = [s.name for s in self.info.datasets if s.role == task.role and s.in_mean]
        return in_mean or self.sets(task.role)

    def mean(self, pair: Pair, task: Task, metric: str | None = None) -> float | None:
        """The unweighted mean over the task's sets on which the metric is defined."""
        values = [
            self.value(pair, task.protocol, name, metric or task.metric)
            for name in self.task_sets(task)
        ]
        defined = [value for value in values if value is not None]
        return fmean(defined) if defined else None
