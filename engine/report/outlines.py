"""Histograms and curves, cut down to the few points that a figure can show."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from oodlake.measuring.layout import Layout, Parts
from oodlake.metrics.kernels import parallel_map
from oodlake.metrics.samples import Sorted
from oodlake.metrics.thresholds import threshold_at_tpr
from oodlake.report.contests import Contest, group_name, has_both_sides
from oodlake.tables.lookup import MISCLASSIFIED, SHIFTED, Lookup

#: Shares are kept as whole numbers of this many parts, which makes the page small.
PARTS = 1000
_STEPS = np.linspace(0, 1, 33)
_TAIL = 0.005  # of each group may lie beyond a histogram's range, and goes into its end bins
_NAMES = {"model": pl.String, "detector": pl.String, "dataset": pl.String, "order": pl.Int64}
_SHARES = pl.List(pl.Int64)
_CURVE = {**_NAMES, "between": pl.String, "x": _SHARES, "y": _SHARES}
_BINS = dict.fromkeys(("threshold", "start", "step"), pl.Float64)
_SCHEMAS: dict[str, Any] = {
    "histograms": {**_NAMES, "group": pl.String, **_BINS, "y": _SHARES},
    "roc": _CURVE,
    "risk-coverage": _CURVE,
    "separations": {**_NAMES, "x": pl.Float64, "y": pl.Float64},
}


class _Plan(NamedTuple):
    """What is drawn for a contest, which is the same for every detector."""

    contest: Contest
    groups: dict[str, Parts]
    between: str | None  # None where a side is empty, so that there is no curve


def outline(layout: Layout, contests: Sequence[Contest], lookup: Lookup) -> dict[str, pl.DataFrame]:
    """One model's "histograms", "roc" and "risk-coverage" rows, and the findings' "separations"."""
    plans = [_plan(contest, layout, lookup) for contest in contests]
    rows: dict[str, list[tuple[object, ...]]] = {name: [] for name in _SCHEMAS}
    for found in parallel_map(partial(_rows, layout, plans, lookup.tpr), layout.detectors):
        for name, row in found:
            rows[name].append(row)
    return {name: pl.DataFrame(rows[name], _SCHEMAS[name], orient="row") for name in rows}


def _plan(contest: Contest, layout: Layout, lookup: Lookup) -> _Plan:
    sides = contest.sides
    [reference] = sides.reference
    pools: list[Parts] = [
        (reference._replace(sign=sign),) for sign in ("+-" if reference.sign else [""])
    ]
    pools += [sides.accept, sides.reject]
    groups = {group_name(pool, lookup): pool for pool in pools if layout.size(pool)}
    between = f"{group_name(sides.accept, lookup)} vs {group_name(sides.reject, lookup)}"
    return _Plan(contest, groups, between if has_both_sides(contest, layout) else None)


def _rows(
    layout: Layout, plans: Sequence[_Plan], tpr: float, detector: str
) -> list[tuple[str, tuple[object, ...]]]:
    sample = layout.observed(detector).sample

    def ascending(pool: Parts) -> np.ndarray:
        found = sample(pool)
        assert isinstance(found, Sorted)
        return found.scores

    threshold = cache(lambda pool: threshold_at_tpr(ascending(pool), tpr))
    rows: list[tuple[str, tuple[object, ...]]] = []
    for order, ((task, dataset, sides), groups, between) in enumerate(plans):
        names = layout.model, detector, dataset, order
        scores = {group: ascending(pool) for group, pool in groups.items()}
        rows += [
            ("histograms", (*names, *row))
            for row in _histograms(scores, threshold(sides.reference))
        ]
        if between is None:
            continue
        n, m = layout.size(sides.accept), layout.size(sides.reject)
        kept, let_in = _accepted(ascending(sides.accept), ascending(sides.reject))
        roc = _whole(np.append(0, let_in / m)), _whole(np.append(0, kept / n))
        rows.append(("roc", (*names, between, *roc)))
        if task in (MISCLASSIFIED, SHIFTED):
            coverage = (kept + let_in) / (n + m)
            risk = _whole(coverage), _whole(let_in / (kept + let_in))
            rows.append(("risk-coverage", (*names, between, *risk)))
        if task is SHIFTED and {"ID+", "ID−"} <= groups.keys():
            easy = sample(groups["ID+"]).areas(sample(sides.reject))[0]
            hard = sample(sides.accept).areas(sample(groups["ID−"]))[0]
            rows.append(("separations", (*names, easy, hard)))
    return rows


def _whole(shares: np.ndarray) -> list[int]:
    return list(np.rint(shares * PARTS).astype(np.int64).tolist())


def _accepted(accept: np.ndarray, reject: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many of each side pass some falling thresholds: evenly spaced ranks of both sides."""
    sides = accept, reject
    marks = np.concatenate([side[(_STEPS * (side.size - 1)).astype(np.int64)] for side in sides])
    marks, times = np.unique(marks, return_counts=True)
    # A score that came up twice is a large tie: the curve needs both ends of its straight stretch.
    marks = np.union1d(marks, np.nextafter(marks[:-1][times[:-1] > 1], np.inf))[::-1]
    return accept.size - accept.searchsorted(marks), reject.size - reject.searchsorted(marks)


def _histograms(
    groups: dict[str, np.ndarray], threshold: float | None
) -> Iterator[tuple[object, ...]]:
    ends = [float(s[i]) for s in groups.values() for i in _inner_ends(s.size)]
    threshold = threshold if _is_drawable(threshold) else None
    finite = [end for end in (*ends, threshold) if end is not None and _is_drawable(end)] or [0.0]
    low, high = min(finite), max(finite)
    if low == high:
        low, high = low - max(1, abs(low)) / 2, high + max(1, abs(low)) / 2
    bins = int(np.clip(np.sqrt(np.median([s.size for s in groups.values()])) * 2, 12, 40))
    step = (high - low) / bins
    edges = low + step * np.arange(1, bins)
    for group, scores in groups.items():
        counts = np.diff(scores.searchsorted(edges), prepend=0, append=scores.size)
        yield group, threshold, low, step, _whole(counts / scores.size)


def _inner_ends(size: int) -> tuple[int, int]:
    return int(_TAIL * size), -1 - int(_TAIL * size)


def _is_drawable(score: float | None) -> bool:
    return score is not None and abs(score) < 1e300
