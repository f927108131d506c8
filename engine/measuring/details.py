"""What lies behind a row of the metrics: its curves, its classes and DeLong's interval."""

from collections.abc import Callable
from functools import cache
from typing import Any

import polars as pl

from oodlake.errors import ResultsError, suggest
from oodlake.measuring.layout import Layout, Parts, Question
from oodlake.metrics import curves
from oodlake.metrics.significance import delong, placements
from oodlake.protocols import Cell, mean_members
from oodlake.results import Results

CURVES: dict[str, Callable[..., Any]] = {
    "roc": curves.roc_curve,
    "precision_recall": curves.precision_recall_curve,
    "risk_coverage": curves.risk_coverage_curve,
}


def curve(
    results: Results, kind: str, model: str, detector: str, protocol: str, dataset: str
) -> pl.DataFrame:
    if kind not in CURVES:
        raise ResultsError(f"There is no curve {kind!r}. {suggest(kind, CURVES)}")
    layout, cell = _one_row(results, model, detector, protocol, dataset)
    accept, reject, _ = cell.members[0]
    points = CURVES[kind](layout.scores(accept, detector), layout.scores(reject, detector))
    return pl.DataFrame(points._asdict())


def by_class(
    results: Results, model: str, detector: str, protocol: str, dataset: str, tpr: float | None
) -> pl.DataFrame:
    """The set's own rows by `category`, at the threshold of the whole row.

    A class's AUROC sets its should-reject rows against all should-accept rows.
    """
    layout, cell = _one_row(results, model, detector, protocol, dataset)
    tpr = results.info.tpr[0] if tpr is None else tpr
    threshold = layout.observed(detector)(Question(cell, "fpr", tpr)).threshold
    accept, reject, _ = cell.members[0]

    def rows(parts: Parts) -> pl.DataFrame:
        found = (layout.rows(part).select("category", dataset=pl.lit(part[0])) for part in parts)
        return pl.concat(found).with_columns(score=layout.scores(parts, detector))

    ours, theirs = rows(accept), rows(reject)
    outranked = pl.Series(placements(ours["score"], theirs["score"])[1]).fill_nan(None)
    both = pl.concat(
        [ours.with_columns(wanted=True), theirs.with_columns(wanted=False, auroc=outranked)],
        how="diagonal",
    )
    cut = pl.lit(float(threshold)).fill_nan(None)
    accepted, wanted = pl.col("score") >= cut, pl.col("wanted")
    return (
        both.filter((pl.col("dataset") == dataset) | (dataset == "all"))
        .group_by("dataset", "category")
        .agg(
            fpr=accepted.filter(~wanted).mean(),
            tpr=accepted.filter(wanted).mean(),
            auroc=pl.col("auroc").mean(),
            n_accept=wanted.sum().cast(pl.Int64),
            n_reject=(~wanted).sum().cast(pl.Int64),
        )
        .with_columns(at_tpr=pl.lit(float(str(tpr))), threshold=cut)
        .sort(
            ["fpr", "n_reject", "dataset", "category"],
            descending=[True, True, False, False],
            nulls_last=True,
        )
    )


def delong_intervals(results: Results, model: str, detector: str) -> pl.DataFrame:
    layout = Layout(results.scored_sets(model, [detector]), results.info)
    means = mean_members(results.info.datasets)

    @cache
    def interval(accept: Parts, reject: Parts) -> tuple[float | None, ...]:
        found = delong(layout.scores(accept, detector), layout.scores(reject, detector))
        return found or (None, None, None)

    rows = [
        (cell.protocol, cell.dataset, *interval(*cell.members[0][:2]))
        for cell in layout.cells
        if cell.dataset not in means
    ]
    schema = dict.fromkeys(("auroc", "low", "high"), pl.Float64)
    return pl.DataFrame(rows, {"protocol": pl.String, "dataset": pl.String, **schema}, orient="row")


def _one_row(
    results: Results, model: str, detector: str, protocol: str, dataset: str
) -> tuple[Layout, Cell]:
    layout = Layout(results.scored_sets(model, [detector]), results.info)
    cell = layout.cell(protocol, dataset)
    if members := mean_members(results.info.datasets).get(dataset):
        raise ResultsError(
            f"{dataset!r} is a mean of metrics and has no rows of its own. "
            f"Name one of its sets: {', '.join(members)}."
        )
    return layout, cell
