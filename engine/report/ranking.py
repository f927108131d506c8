"""Which detector leads on each kind of image, and whether its lead is more than noise."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import stdtr, stdtrit

from oodlake.measuring.layout import Layout, Parts
from oodlake.metrics.intervals import wilson
from oodlake.metrics.kernels import parallel_map
from oodlake.metrics.significance import placements
from oodlake.report.contests import Contest, has_both_sides
from oodlake.run_info import HIGHER_IS_BETTER
from oodlake.tables.lookup import Lookup, Task

LEVEL = 0.05
#: With fewer images than this on a side, the test's normal approximation is not to be trusted.
FEWEST_IMAGES = 10
RANKING = pl.Schema(
    {
        **dict.fromkeys(("model", "images", "protocol", "detector"), pl.String()),
        **dict.fromkeys(("auroc", "auroc_low", "auroc_high"), pl.Float64()),
        **dict.fromkeys(("behind", "behind_low", "behind_high", "p_value"), pl.Float64()),
        "metric": pl.String(),
        "at_threshold": pl.Float64(),
    }
)


class _Placed(NamedTuple):
    """A mean AUROC, and each image's part in it, for each pool of images."""

    auroc: float
    parts: dict[Parts, np.ndarray]


def rank_detectors(layout: Layout, contests: Sequence[Contest], lookup: Lookup) -> pl.DataFrame:
    """A model's detectors by mean AUROC, for each kind of image, each tested against the leader.

    The test is DeLong's, on the same images. The leader was picked from k detectors, so the best
    one had k − 1 rivals that could pass it by luck: p-values and intervals are corrected for that.
    """
    rows: list[tuple[object, ...]] = []
    for role in ("id", "covariate", "semantic"):
        usable = [c for c in contests if c.task.role == role and has_both_sides(c, layout)]
        counted = [c for c in usable if c.dataset in lookup.task_sets(c.task)]
        if counted:
            task = counted[0].task  # ms-ood, if any of the sets has labels
            rows += _ranked(layout, task, [c for c in counted if c.task is task], lookup)
    return pl.DataFrame(rows, RANKING, orient="row")


def _ranked(
    layout: Layout, task: Task, contests: Sequence[Contest], lookup: Lookup
) -> Iterator[tuple[object, ...]]:
    placed = parallel_map(partial(_place, layout, contests), layout.detectors)
    ranked = sorted(zip(layout.detectors, placed, strict=True), key=lambda item: -item[1].auroc)
    leader, rivals = ranked[0][1], len(ranked) - 1
    fewest = min(
        sum(map(layout.size, {contest.sides.accept for contest in contests})),
        sum(map(layout.size, {contest.sides.reject for contest in contests})),
    )
    for detector, own in ranked:
        behind = leader.auroc - own.auroc
        test: tuple[float | None, ...] = (None, None, None)
        if own is not leader and fewest >= FEWEST_IMAGES:
            gaps = {pool: shares - own.parts[pool] for pool, shares in leader.parts.items()}
            error = _standard_error(gaps, contests)
            reach = error * stdtrit(fewest - 1, 1 - LEVEL / 2 / rivals)
            t = behind / error if error else math.inf if behind else 0
            test = behind - reach, behind + reach, min(1, 2 * stdtr(fewest - 1, -t) * rivals)
        figure = lookup.mean((layout.model, detector), task)
        names = layout.model, task.name, task.protocol, detector
        yield (
            *names,
            own.auroc,
            *_interval(own, contests, fewest),
            behind,
            *test,
            task.metric,
            figure,
        )


def _place(layout: Layout, contests: Sequence[Contest], detector: str) -> _Placed:
    parts: dict[Parts, np.ndarray] = {}
    aurocs = []
    for contest in contests:
        pools = contest.sides.accept, contest.sides.reject
        found = placements(*(layout.scores(pool, detector) for pool in pools))
        aurocs.append(found[0].mean())
        for pool, shares in zip(pools, found, strict=True):
            parts[pool] = parts.get(pool, 0) + shares / len(contests)
    # Rounding lets detectors that rank alike tie, whatever the order of the sums.
    return _Placed(round(float(np.mean(aurocs)), 14), parts)


def _interval(own: _Placed, contests: Sequence[Contest], fewest: int) -> tuple[float | None, ...]:
    if fewest < FEWEST_IMAGES:
        return None, None
    if own.auroc in (0, 1):  # sides that do not overlap have no variance
        return wilson(own.auroc, fewest, 1 - LEVEL)
    reach = _standard_error(own.parts, contests) * stdtrit(fewest - 1, 1 - LEVEL / 2)
    return max(0, own.auroc - reach), min(1, own.auroc + reach)


def _standard_error(parts: dict[Parts, np.ndarray], contests: Sequence[Contest]) -> float:
    """Of a mean AUROC, or of the difference of two.

    Shifted sets are often the same pictures under several corruptions, and a class subset's ID
    rows are among the ID set's. So errors, not variances, are added between such sets, which is
    right however they depend on each other.
    """
    variances: dict[object, float] = {}
    for pool, shares in parts.items():
        # One image has no variance to measure, so it gets the most that it could have.
        spread = shares.var(ddof=1) if shares.size > 1 else len(contests) ** -2
        [part] = pool
        family = part.dataset if contests[0].task.role == "covariate" else part.classes
        variances[family] = variances.get(family, 0) + spread / shares.size
    return sum(map(math.sqrt, variances.values()))


def recommend(ranking: pl.DataFrame) -> pl.DataFrame:
    """The leader for each model and kind of image, with the rivals that it cannot be told from."""
    rivals, p_values = pl.col("detector").slice(1), pl.col("p_value").slice(1)
    merit = pl.col("at_threshold") * pl.col("metric").replace_strict(
        {metric: 1 if higher else -1 for metric, higher in HIGHER_IS_BETTER.items()}
    )
    leaders = ranking.group_by("model", "images", maintain_order=True).agg(
        pl.col("protocol", "detector", "auroc", "metric", "at_threshold").first(),
        best_at_threshold=pl.col("detector").filter(merit == merit.max()).first(),
        runner_up=rivals.first(),
        lead=pl.col("behind").slice(1).first(),
        p_value=p_values.max(),
        as_good=rivals.filter(p_values.fill_null(1) >= LEVEL),
    )
    verdict = (
        pl.when(pl.col("runner_up").is_null())
        .then(pl.lit("no rival"))
        .when(pl.col("p_value").is_null())
        .then(pl.lit("too few images"))
        .when(pl.col("p_value") < LEVEL)
        .then(pl.lit("more than noise"))
        .otherwise(pl.lit("within noise"))
    )
    return leaders.insert_column(4, verdict.alias("verdict"))
