"""How alike two detectors rank the same images, and how often their decisions differ."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from oodlake.comparison.pairing import pair_sets
from oodlake.metrics.agreement import Ranked
from oodlake.metrics.kernels import parallel_map
from oodlake.metrics.thresholds import threshold_at_tpr
from oodlake.results import ScoredSet

#: Two contenders' scores of the same images, in the same order.
Scores = tuple[np.ndarray, np.ndarray]

_SCHEMA = {
    "dataset": pl.String,
    "rows": pl.Int64,
    **dict.fromkeys(("spearman", "kendall", "at_tpr", "differing"), pl.Float64),
}


def paired_scores(first: Sequence[ScoredSet], second: Sequence[ScoredSet]) -> dict[str, Scores]:
    """The unrestricted scores of each set that both have. Each side holds one detector."""
    paired = {}
    for ours, theirs, positions in pair_sets(first, second):
        (x,), (y,) = ours.scores.values(), theirs.scores.values()
        paired[ours.dataset] = x[positions], y
    return paired


def agreement(
    scores: dict[str, Scores], id_set: str, tprs: Sequence[float], *, by_set: bool = True
) -> pl.DataFrame:
    """A row for each set, then for "all". Each side decides at its own ID threshold."""
    firsts, seconds = zip(*scores.values(), strict=True)
    pooled = {"all": (np.concatenate(firsts), np.concatenate(seconds))}
    cuts = {tpr: [threshold_at_tpr(side, tpr) for side in scores[id_set]] for tpr in tprs}

    def rows(item: tuple[str, Scores]) -> list[tuple]:
        name, (x, y) = item
        ours, theirs = parallel_map(Ranked, (x, y))
        alike = ours.spearman(theirs), ours.kendall(theirs)
        return [
            (name, x.size, *alike, tpr, float(np.mean((x >= our_cut) != (y >= their_cut))))
            for tpr, (our_cut, their_cut) in cuts.items()
        ]

    found = parallel_map(rows, (scores | pooled if by_set else pooled).items())
    return pl.DataFrame([row for some in found for row in some], _SCHEMA, orient="row")
