"""The Bayes oracle as a model in a store, and every other model's distance from it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import polars as pl
from numpy.typing import ArrayLike

from oodlake.errors import ResultsError, suggest
from oodlake.metrics.bayes import HEADS, BayesOracle, Sample

if TYPE_CHECKING:
    from oodlake.results import Results
    from oodlake.store import Store


def add_oracle(
    store: "Store",
    oracle: BayesOracle,
    sets: Mapping[str, Sample | ArrayLike],
    *,
    name: str = "bayes",
    objective: str = "shared",
    replace: bool = False,
) -> None:
    """Stores the optimal logits of an objective as the model `name`.

    `sets` maps each data set's name to a `Sample`, or to points alone if it has no labels.
    """
    outputs = {}
    for dataset, rows in sets.items():  # all first, so that bad points leave the store as it was
        points, labels = rows if isinstance(rows, Sample) else (rows, None)
        outputs[dataset] = oracle.logits(points, objective), labels
    if not outputs:
        raise ResultsError("add_oracle needs at least one set of points.")
    store.add_model(name, head=HEADS[objective], replace=replace)
    for dataset, (logits, labels) in outputs.items():
        store.add_outputs(name, dataset, logits=logits, labels=labels, replace=replace)


def regret(results: "Results", oracle: str = "bayes", detector: str = "s1") -> pl.DataFrame:
    """How far each model and detector falls short of the oracle's, in AUROC and FPR.

    The columns are model, detector, dataset, metric, at_tpr, value, optimum and regret. A regret
    above 0 is worse than the oracle. The protocol is `conventional`, in which all models accept
    and reject the same rows. s1 is optimal against the oracle's own outliers; on others it can
    lose, and a regret can be negative.
    """
    table = results.metrics.filter(
        pl.col("protocol") == "conventional", pl.col("metric").is_in(["auroc", "fpr"])
    ).select("model", "detector", "dataset", "metric", "at_tpr", "value")
    if table.is_empty():
        raise ResultsError("Regret needs results with an ID set and a semantic set.")
    optimum = table
    for column, wanted in (("model", oracle), ("detector", detector)):
        known = optimum[column].unique(maintain_order=True).to_list()
        if wanted not in known:
            raise ResultsError(
                f"The results lack the oracle's {column} {wanted!r}. {suggest(wanted, known)}"
            )
        optimum = optimum.filter(pl.col(column) == wanted).drop(column)
    _check_same_rows(results, oracle)

    gain = pl.col("value") - pl.col("optimum")
    loss = pl.col("optimum") - pl.col("value")
    return table.join(
        optimum.rename({"value": "optimum"}),
        on=["dataset", "metric", "at_tpr"],
        nulls_equal=True,
        maintain_order="left",
    ).with_columns(regret=pl.when(pl.col("metric") == "auroc").then(loss).otherwise(gain))


def _check_same_rows(results: "Results", oracle: str) -> None:
    """Compares each model's keys and labels with the oracle's: points have no other identity."""
    sets = (
        results.images.group_by("model", "dataset")
        .agg(rows=pl.len(), content=pl.struct("key", "category").hash().sum())
        .collect()
    )
    paired = sets.join(sets.filter(pl.col("model") == oracle), on="dataset", suffix="_oracle")
    other = paired.filter(pl.col("content") != pl.col("content_oracle")).sort("model", "dataset")
    for row in other.head(1).iter_rows(named=True):
        raise ResultsError(
            f"In the set {row['dataset']!r}, the {row['rows']:,} rows of {row['model']!r} are not "
            f"the {row['rows_oracle']:,} rows of {oracle!r}. Store both with the same points and "
            "labels, in the same order."
        )
