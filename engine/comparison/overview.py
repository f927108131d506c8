"""Comparisons of all contenders at once, on one headline row of the metrics."""

import polars as pl

from oodlake.comparison.differences import Contender, paired_differences
from oodlake.comparison.pair import compare
from oodlake.errors import ResultsError
from oodlake.results import Results

#: The rows that say the most at once, best first. Failing these, any row serves.
_HEADLINES = [("ms-ood", "all"), ("conventional", "mean")]


def headline(results: Results, metrics_of: pl.Expr) -> pl.DataFrame:
    """One AUROC for each contender that `metrics_of` picks, all from one row, highest first."""
    own = results.metrics.filter(metrics_of, metric="auroc")
    contenders = own.select("model", "detector").n_unique()
    rows = own.drop_nulls("value").partition_by("protocol", "dataset", as_dict=True)
    for key in [*_HEADLINES, *rows]:
        if key in rows and rows[key].height == contenders:
            return rows[key].sort("value", descending=True, maintain_order=True)
    raise ResultsError(
        "These results have no AUROC that every contender shares. Name two of them, as in "
        "`oodlake compare RESULTS MODEL:DETECTOR MODEL:DETECTOR`."
    )


def behind_the_leader(results: Results, ranking: pl.DataFrame, resamples: int) -> pl.DataFrame:
    """Each contender of a `headline` after the first, against the first."""
    leader, *rest = ranking.select("model", "detector").rows()
    # The leader was picked by its result, so the correction counts every pair that it could be in.
    family = ranking.height * len(rest) // 2
    pairs = [(contender, leader) for contender in rest]
    return _table(results, results, pairs, ranking, resamples, family)


def between_runs(results: Results, other: Results, resamples: int) -> pl.DataFrame:
    """Each contender against its namesake in another run."""
    theirs = other.detectors()
    shared = [
        (m, d) for m, own in results.detectors().items() for d in own if d in theirs.get(m, ())
    ]
    if not shared:
        raise ResultsError(
            "The runs share no model and detector. Name one of each, as in "
            "`oodlake compare RESULTS MODEL:DETECTOR MODEL:DETECTOR --against OTHER`."
        )
    ranking = headline(results, pl.col("model").is_in([model for model, _ in shared]))
    return _table(results, other, [(pair, pair) for pair in shared], ranking, resamples, 0)


def _table(
    results: Results,
    other: Results,
    pairs: list[tuple[Contender, Contender]],
    ranking: pl.DataFrame,
    resamples: int,
    family: int,
) -> pl.DataFrame:
    row = ranking.select("protocol", "dataset", "metric").row(0)
    alike = [compare(results, *pair, other=other).pooled_agreement.head(1) for pair in pairs]
    tests = [(*pair, *row) for pair in pairs]
    table = paired_differences(results, tests, other=other, resamples=resamples, family=family)
    return table.hstack(pl.concat(alike).select("spearman", "kendall", "differing"))
