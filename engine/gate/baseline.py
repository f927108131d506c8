"""Reads a baseline."""

import polars as pl

from oodlake.data_manifests.text_files import read_table
from oodlake.errors import DatasetError, ResultsError
from oodlake.gate.cells import read_counts, read_fractions, read_names, refuse_first
from oodlake.gate.rows import KEY, NAMES, SIZES
from oodlake.results import Results
from oodlake.results.results import Where

COLUMNS = [*NAMES, "value", "at_tpr", "tolerance", *SIZES]


def read_baseline(path: Where, results: Results) -> pl.DataFrame:
    """COLUMNS, with names spelled as in the results and `at_tpr` filled in. It may have no rows."""
    try:
        cells = read_table(path, COLUMNS[:6], COLUMNS[6:])
    except DatasetError as error:
        raise ResultsError(f"Cannot read the baseline. {error}") from None
    where = str(path)
    refuse_first(cells, cells["value"].is_null(), "value", where, "Fill it in, or delete the row.")
    table = cells.with_columns(
        *(
            read_names(cells, name, results.metrics[name].unique().to_list(), where)
            for name in NAMES
        ),
        *(read_fractions(cells, name, where) for name in ("value", "at_tpr", "tolerance")),
        *(read_counts(cells, name, where) for name in SIZES),
    )
    table = _with_tprs(table, results, where).unique(COLUMNS, keep="first", maintain_order=True)
    twice = table.filter(table.select(KEY).is_duplicated())
    if twice.height:
        lines = twice.group_by(KEY, maintain_order=True).agg("line")["line"][0]
        raise ResultsError(
            f"{path}: lines {lines[0]} and {lines[1]} give different figures for "
            f"{':'.join(twice.select(NAMES).row(0))}. Delete one, or give each its at_tpr."
        )
    return table.select(COLUMNS)


def _with_tprs(table: pl.DataFrame, results: Results, path: str) -> pl.DataFrame:
    """A row without `at_tpr` means the run's only TPR, or else 0.95."""
    tprs = results.info.tpr
    with_threshold = results.metrics.drop_nulls("at_tpr")["metric"].unique().to_list()
    needs_tpr = table["metric"].is_in(with_threshold)
    if len(set(tprs)) > 1 and 0.95 not in tprs:
        remedy = f"The results hold the TPRs {', '.join(map(str, tprs))}: say which is meant."
        refuse_first(table, needs_tpr & table["at_tpr"].is_null(), "at_tpr", path, remedy)
    written = pl.col("at_tpr").fill_null(0.95 if 0.95 in tprs else tprs[0])
    # A spreadsheet keeps fewer digits than a TPR such as 2/3 has.
    same = (pl.when((written - tpr).abs() < 1e-9).then(pl.lit(tpr, pl.Float64)) for tpr in tprs)
    return table.with_columns(at_tpr=pl.when(needs_tpr).then(pl.coalesce(*same, written)))
