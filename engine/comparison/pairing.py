"""Which row of one scored set is which row of another."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from oodlake.errors import ResultsError
from oodlake.results import ScoredSet


def pair_sets(
    first: Sequence[ScoredSet], second: Sequence[ScoredSet]
) -> list[tuple[ScoredSet, ScoredSet, np.ndarray]]:
    """The unrestricted sets that both sides have, each with its `pair_rows`."""
    theirs = {scored.dataset: scored for scored in second if scored.classes is None}
    shared = [(s, theirs[s.dataset]) for s in first if s.classes is None and s.dataset in theirs]
    return [(ours, twin, pair_rows(ours, twin)) for ours, twin in shared]


def pair_rows(first: ScoredSet, second: ScoredSet) -> np.ndarray:
    """For each row of `second`, the position in `first` of the same image.

    Images are known by their digest. Imported outputs have none, so their keys and labels stand in.
    """
    if first.rows is second.rows:
        return np.arange(first.rows.height)
    if first.rows.height != second.rows.height:
        raise _refusal(first, second, f"{first.rows.height:,} rows against {second.rows.height:,}")
    digested = [not s.rows["digest"].has_nulls() for s in (first, second)]
    labelled = [not s.rows["category"].has_nulls() for s in (first, second)]
    if all(digested):
        proof, order = ["digest"], ["digest", "key"]
    else:
        proof = order = ["key", "category"] if all(labelled) and not any(digested) else ["key"]
    if all(first.rows[column].equals(second.rows[column]) for column in proof):
        return np.arange(first.rows.height)
    ours, theirs = (
        s.rows.select(order).with_row_index("at").sort(order, maintain_order=True)
        for s in (first, second)
    )
    for column in proof:
        if (unlike := ours[column] != theirs[column]).any():
            what = {"digest": "contents", "key": "keys", "category": "labels"}[column]
            raise _refusal(first, second, f"their {what} differ, {_example(ours, theirs, unlike)}")
    positions = np.empty(first.rows.height, np.int64)
    positions[theirs["at"].to_numpy()] = ours["at"].to_numpy()
    return positions


def _example(ours: pl.DataFrame, theirs: pl.DataFrame, unlike: pl.Series) -> str:
    alone = ours.join(theirs, on=unlike.name, how="anti", maintain_order="left")
    return f"as for {(alone if alone.height else ours.filter(unlike))['key'][0]!r}"


def _refusal(first: ScoredSet, second: ScoredSet, cause: str) -> ResultsError:
    whose = (
        "the two runs" if first.model == second.model else f"{first.model!r} and {second.model!r}"
    )
    return ResultsError(
        f"The set {first.dataset!r} is not the same images in {whose}: {cause}. Score the same "
        "images with both, and give imported outputs the same `keys`."
    )
