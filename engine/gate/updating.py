"""Writes a baseline, or brings one up to date."""

import polars as pl

from oodlake.data_manifests.locations import locate
from oodlake.errors import ResultsError
from oodlake.gate.baseline import COLUMNS, read_baseline
from oodlake.gate.rows import (
    DEFAULT_TOLERANCE,
    KEY,
    TRADE_OFFS,
    as_fraction,
    current_rows,
    join_rows,
    too_small,
)
from oodlake.results import Results, load_results
from oodlake.results.results import Where
from oodlake.tables import render


def update_baseline(
    results: Results | Where, baseline: Where, *, tolerance: float | None = None
) -> list[str]:
    """Writes the results as the baseline, and returns sentences on what it did.

    A baseline that exists keeps its choice of rows and, unless `tolerance` is given, their
    tolerances. It gains rows for a new model, detector or data set, in the metrics that it uses.
    """
    run, file = load_results(results), locate(baseline)
    chosen = None if tolerance is None else as_fraction(tolerance, "The tolerance")
    rows = current_rows(run).drop_nulls("value")
    # A file that is not a baseline is refused here, and so is never overwritten.
    old = read_baseline(baseline, run) if (entry := file.stat()) and entry.size else None
    if old is None or old.is_empty():
        kept, dropped = pl.lit(None, pl.Float64), 0
        rows = rows.filter(~pl.col("metric").is_in(TRADE_OFFS))
    else:
        kept = pl.col("tolerance")
        rows = join_rows(rows, old.select(*KEY, "tolerance", listed=True))
        dropped = old.height - int(rows["listed"].sum())
        rows = rows.filter(pl.col("listed") | _is_new_to(old))
    if rows.is_empty():
        raise ResultsError(
            f"The results have no defined metric to write to {baseline}. If that file is of "
            "another study, delete it to start anew."
        )
    rows = rows.with_columns(
        pl.col("value").round(10),
        tolerance=pl.coalesce(pl.lit(chosen, pl.Float64), kept, DEFAULT_TOLERANCE),
    )
    file.write(f"{render(rows.select(COLUMNS), 'csv')}\n".encode())
    gone = [f"Dropped {dropped:,} rows that the results lack."] * bool(dropped)
    return [f"Wrote {rows.height:,} rows to {baseline}.", *gone, *too_small(rows)]


def _is_new_to(old: pl.DataFrame) -> pl.Expr:
    def among(*columns: str) -> pl.Expr:
        return pl.struct(columns).is_in(old.select(pl.struct(columns)).to_series().implode())

    new_tpr = pl.col("at_tpr").is_not_null() & ~among("at_tpr")
    new = ~among("model", "detector") | ~among("dataset") | new_tpr
    return new & among("protocol", "metric")
