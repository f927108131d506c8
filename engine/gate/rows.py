"""The rows of the results as the gate sees them: with the sizes of the sets behind them."""

from numbers import Real

import polars as pl

from oodlake.errors import ResultsError, some_of
from oodlake.metrics.formulas import metrics_over
from oodlake.protocols import mean_members
from oodlake.results import Results

NAMES = ["model", "detector", "protocol", "dataset", "metric"]
KEY = [*NAMES, "at_tpr"]
#: The images in a row's own set or sets, and in the ID set. n_accept and n_reject would not do,
#: since they also move with the accuracy.
SIZES = ["size", "id_size"]
DEFAULT_TOLERANCE = 0.005
#: A better detector can lower these, so they are judged only where a user asks for it.
TRADE_OFFS = ["coverage", "tpr"]


def current_rows(results: Results) -> pl.DataFrame:
    """KEY, value, SIZES, and `step`: about how far one image can move the value."""
    sizes: dict[str, dict[str, int]] = {}
    for block in results.blocks:
        if block.classes is None:
            sizes.setdefault(block.model, {})[block.dataset] = block.rows
    means = mean_members(results.info.datasets)
    listed = [
        (model, dataset, sum(own.get(name, 0) for name in names), own[results.info.id_set])
        for model, own in sizes.items()
        for dataset, names in {**{name: [name] for name in own}, **means, "all": own}.items()
    ]
    table = pl.DataFrame(listed, ["model", "dataset", *SIZES], orient="row")

    metric, accept, reject = pl.col("metric"), pl.col("n_accept"), pl.col("n_reject")
    rows = (
        pl.when(metric.is_in(metrics_over("reject")))
        .then(reject)
        .when(metric.is_in(metrics_over("accept")))
        .then(accept)
        .when(metric.is_in(metrics_over("set")))
        .then(accept + reject)
        .otherwise(pl.min_horizontal(accept, reject))
    )
    return results.metrics.join(
        table, on=["model", "dataset"], how="left", maintain_order="left"
    ).select(*KEY, "value", *SIZES, step=pl.when(rows > 0).then(1 / rows))


def join_rows(left: pl.DataFrame, right: pl.DataFrame, suffix: str = "_right") -> pl.DataFrame:
    """Each row of `left` with its namesake in `right`, or with nulls."""
    return left.join(
        right, on=KEY, how="left", nulls_equal=True, maintain_order="left", suffix=suffix
    )


def too_small(rows: pl.DataFrame) -> list[str]:
    """A note for each set where a single image can use up a row's tolerance."""
    coarse = (
        rows.filter(pl.col("step") > pl.col("tolerance"))
        .group_by("dataset", maintain_order=True)
        .agg(pl.col("metric").unique(maintain_order=True), pl.col("step").max())
    )
    return [
        f"The set {dataset!r} is too small for its tolerance: one image can move "
        f"{some_of(metrics, 3)} by up to {step:.2g}. Add images, or widen the tolerance."
        for dataset, metrics, step in coarse.rows()
    ]


def as_fraction(value: float, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value <= 1:
        raise ResultsError(f"{name} is {value!r}. Give a fraction from 0 to 1, not a percentage.")
    return float(value)
