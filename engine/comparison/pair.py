"""The full comparison of two contenders."""

from collections.abc import Sequence
from functools import cached_property

import polars as pl

from oodlake.comparison.agreement import agreement, paired_scores
from oodlake.comparison.differences import Contender, known_metric, paired_differences
from oodlake.errors import ResultsError
from oodlake.measuring.layout import Layout
from oodlake.results import Results, load_results
from oodlake.results.results import Where

DEFAULT_METRICS = ("auroc", "fpr")


class Comparison:
    """What `compare` returns. Each table is worked out when it is first read."""

    def __init__(
        self,
        runs: tuple[Results, Results],
        contenders: tuple[Contender, Contender],
        metrics: Sequence[str],
        resamples: int,
    ) -> None:
        self._runs, self._contenders = runs, contenders
        self._metrics, self._resamples = [*map(known_metric, metrics)], resamples
        self._sets = [
            run.scored_sets(model, [detector])
            for run, (model, detector) in zip(runs, contenders, strict=True)
        ]
        self._id_set, their_id_set = (run.info.id_set for run in runs)
        if self._id_set != their_id_set:
            raise ResultsError(
                f"The runs have different ID sets, {self._id_set!r} and {their_id_set!r}. "
                "Evaluate both on the same images, under the same names."
            )
        self._scores = paired_scores(*self._sets)

    @cached_property
    def agreement(self) -> pl.DataFrame:
        """dataset, rows, spearman, kendall, at_tpr, differing (the share of decisions)."""
        return agreement(self._scores, self._id_set, self._runs[0].info.tpr)

    @cached_property
    def pooled_agreement(self) -> pl.DataFrame:
        """Only the rows "all" of `agreement`."""
        return agreement(self._scores, self._id_set, self._runs[0].info.tpr, by_set=False)

    @cached_property
    def differences(self) -> pl.DataFrame:
        """`paired_differences` for each row of the metrics that both have, on the same sets."""
        results, other = self._runs
        ours, theirs = Layout(self._sets[0], results.info), Layout(self._sets[1], other.info)
        shared = {(cell.protocol, cell.dataset, *cell.datasets()) for cell in theirs.cells}
        tests = [
            (*self._contenders, cell.protocol, cell.dataset, metric, tpr)
            for cell, metric, tpr in ours.questions(results.info.tpr)
            if metric in self._metrics and (cell.protocol, cell.dataset, *cell.datasets()) in shared
        ]
        return paired_differences(results, tests, other=other, resamples=self._resamples)


def compare(
    results: Results | Where,
    first: Contender,
    second: Contender | None = None,
    *,
    other: Results | Where | None = None,
    metrics: str | Sequence[str] = DEFAULT_METRICS,
    resamples: int = 1000,
) -> Comparison:
    """Compares two (model, detector) pairs. Rows that are not the same images are refused.

    With `other`, the second comes from that run, and is by default the first's namesake.
    """
    if second is None and other is None:
        raise ResultsError("Give a second (model, detector), or another run as `other`.")
    pair = first, first if second is None else second
    for contender in pair:
        if not isinstance(contender, tuple | list) or len(contender) != 2:
            raise ResultsError(f"{contender!r} is not a pair. Write (model, detector).")
    run, metrics = load_results(results), [metrics] if isinstance(metrics, str) else metrics
    return Comparison(
        (run, run if other is None else load_results(other)), pair, metrics, resamples
    )
