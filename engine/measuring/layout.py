"""One model's scored sets, arranged as the protocols' rows need them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl

from oodlake.errors import ResultsError, suggest
from oodlake.metrics.decisions import Decision
from oodlake.metrics.formulas import FORMULAS, Estimate
from oodlake.metrics.samples import Sample, Sorted
from oodlake.protocols import Cell, Part, Sides, plan_cells
from oodlake.results import GROUP, ScoredSet
from oodlake.run_info import RunInfo

Parts = tuple[Part, ...]


class Question(NamedTuple):
    """One row of the metrics table, for any detector."""

    cell: Cell
    metric: str
    tpr: float | None

    def pools(self) -> set[Parts]:
        """The pools of rows that the answer reads."""
        found = {parts for sides in self.cell.members for parts in sides}
        if self.metric == "oscr":
            found.update(_right_or_wrong(sides.accept) for sides in self.cell.members)
        return found


class Layout:
    """`cells` are the protocols' rows for this model, and `notes` say what was left out."""

    def __init__(self, sets: Sequence[ScoredSet], info: RunInfo) -> None:
        self.model = sets[0].model
        self.detectors = list(sets[0].scores)
        self.sets = {(scored.dataset, scored.classes): scored for scored in sets}
        self.whole = {scored.dataset: scored for scored in sets if scored.classes is None}
        self._positions: dict[Part, np.ndarray | slice] = {}
        for (dataset, classes), scored in self.sets.items():
            groups = scored.rows["group"].cast(GROUP).to_physical().to_numpy()
            self._positions[Part(dataset, classes, "")] = slice(None)
            for sign in "+-":
                signed = GROUP.categories.str.ends_with(sign).to_numpy()
                self._positions[Part(dataset, classes, sign)] = np.flatnonzero(signed[groups])
        labelled = [
            name
            for name in self.whole
            if any(self.size((Part(name, None, sign),)) for sign in "+-")
        ]
        present = [dataset for dataset in info.datasets if dataset.name in self.whole]
        self.cells, self.notes = plan_cells(present, labelled)

    def cell(self, protocol: str, dataset: str) -> Cell:
        own = {cell.dataset: cell for cell in self.cells if cell.protocol == protocol}
        if dataset in own:
            return own[dataset]
        protocols = dict.fromkeys(cell.protocol for cell in self.cells)
        raise ResultsError(
            f"The model {self.model!r} has no row for {dataset!r} under the protocol "
            f"{protocol!r}. {suggest(dataset, own) if own else suggest(protocol, protocols)}"
        )

    def questions(self, tprs: Sequence[float]) -> list[Question]:
        return [
            Question(cell, metric, tpr)
            for cell in self.cells
            for metric in cell.metrics
            for tpr in (dict.fromkeys(tprs) if FORMULAS[metric].at_threshold else [None])
        ]

    def size(self, parts: Parts) -> int:
        return sum(
            self.sets[part[:2]].rows.height if isinstance(at, slice) else at.size
            for part in parts
            for at in [self._positions[part]]
        )

    def rows(self, part: Part) -> pl.DataFrame:
        return self.sets[part[:2]].rows[self._positions[part]]

    def gather(self, parts: Parts, column: Callable[[ScoredSet], np.ndarray]) -> np.ndarray:
        """A new array of one value for each row of these parts."""
        return np.concatenate([column(self.sets[p[:2]])[self._positions[p]] for p in parts])

    def scores(self, parts: Parts, detector: str) -> np.ndarray:
        found = self.gather(parts, lambda scored: scored.scores[detector])
        return found.astype(np.float64, copy=False)

    def observed(self, detector: str) -> "Answers":
        """Answers from the rows as they are."""

        def sample(parts: Parts) -> Sorted:
            scores = self.scores(parts, detector)
            scores.sort()
            return Sorted(scores)

        return Answers(sample)


class Answers:
    """Answers questions about one score vector. Rows that protocols share are worked out once."""

    def __init__(self, sample: Callable[[Parts], Sample]) -> None:
        self.sample = sample = cache(sample)
        # Not a method: a cycle through `self` would keep the sorted scores until a collection.
        self._decision = cache(lambda sides: Decision(*map(sample, sides)))
        self._known: dict[tuple[Sides, str, float | None], Estimate] = {}

    def __call__(self, question: Question) -> Estimate:
        cell, metric, tpr = question
        each = [self._estimate(sides, metric, tpr) for sides in cell.members]
        if len(each) == 1:
            return each[0]
        values = np.array([member.value for member in each])
        with np.errstate(invalid="ignore"):  # an undefined member counts for nothing, not for 0
            mean = np.nansum(values, axis=0) / np.count_nonzero(values == values, axis=0)
        shared = all(np.array_equal(member.threshold, each[0].threshold) for member in each)
        return Estimate(mean, None, each[0].threshold if shared else np.nan)

    def _estimate(self, sides: Sides, metric: str, tpr: float | None) -> Estimate:
        key = (sides, metric, tpr)
        if key not in self._known:
            decision = self._decision(sides)
            if metric == "oscr":
                decision.candidates = self.sample(_right_or_wrong(sides.accept)).size
            self._known[key] = decision.estimate(metric, tpr)
        return self._known[key]


def _right_or_wrong(parts: Parts) -> Parts:
    return tuple(part._replace(sign="") for part in parts)
