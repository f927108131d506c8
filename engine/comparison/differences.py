"""Paired tests of the difference in a metric."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl

from oodlake.comparison.pairing import pair_rows
from oodlake.errors import ResultsError, suggest
from oodlake.measuring.layout import Layout, Question
from oodlake.measuring.replicates import Job, number_images, replicate
from oodlake.metrics.formulas import FORMULAS
from oodlake.metrics.inputs import as_count
from oodlake.metrics.kernels import parallel_map
from oodlake.metrics.significance import holm, normal_test
from oodlake.results import Results
from oodlake.run_info import HIGHER_IS_BETTER

#: A model and one of its detectors.
Contender = tuple[str, str]
#: The chance, over all tests of one call, of naming a winner where there is none.
ALPHA = 0.05

_NAMES = ("first_model", "first_detector", "second_model", "second_detector")
_SCHEMA = {
    **dict.fromkeys((*_NAMES, "protocol", "dataset", "metric"), pl.String),
    **dict.fromkeys(("at_tpr", "first", "second", "difference", "low", "high", "p"), pl.Float64),
}


class Test(NamedTuple):
    """Two contenders on one row of the metrics. `tpr` None is the run's first."""

    first: Contender
    second: Contender
    protocol: str
    dataset: str
    metric: str
    tpr: float | None = None


def paired_differences(
    results: Results,
    tests: Sequence[tuple],
    *,
    other: Results | None = None,
    resamples: int = 1000,
    family: int = 0,
) -> pl.DataFrame:
    """A row for each `Test`, in order. The second contenders come from `other`, if it is given.

    Both contenders see the same resamples of the images. The spread of their difference gives its
    standard error, and so `low`, `high` (95%) and the two-sided `p`. `p_holm` corrects for all the
    tests, or for `family` tests where these were picked from that many by their results. `better`
    is "first", "second", or null where the difference may be noise.
    """
    resamples = as_count(resamples, "resamples", 2)
    asked = [_with_tpr(Test(*test), results.info.tpr[0]) for test in tests]
    by_models = defaultdict(list)
    for test in dict.fromkeys(asked):
        by_models[test.first[0], test.second[0]].append(test)
    found: dict[Test, tuple[float, ...]] = {}
    for some in by_models.values():
        found.update(zip(some, _run(results, other or results, some, resamples), strict=True))
    rows = [(*test.first, *test.second, *test[2:], *found[test]) for test in asked]
    table = pl.DataFrame(rows, _SCHEMA, orient="row").fill_nan(None)

    p = table["p"].drop_nulls().to_numpy()
    adjusted = np.full(table.height, np.nan)
    untested = np.ones(max(0, family - p.size))
    adjusted[table["p"].is_not_null().to_numpy()] = holm(np.r_[p, untested])[: p.size]
    higher = pl.col("metric").replace_strict(HIGHER_IS_BETTER, return_dtype=pl.Boolean)
    leader = pl.when(higher == (pl.col("difference") > 0)).then(pl.lit("first"))
    return table.with_columns(p_holm=pl.Series(adjusted).fill_nan(None)).with_columns(
        better=pl.when(pl.col("p_holm") < ALPHA).then(leader.otherwise(pl.lit("second")))
    )


def known_metric(name: str) -> str:
    if name not in FORMULAS:
        raise ResultsError(f"There is no metric {name!r}. {suggest(name, FORMULAS)}")
    return name


def _with_tpr(test: Test, default: float) -> Test:
    tpr = default if test.tpr is None else test.tpr
    return test._replace(
        first=(test.first[0], test.first[1]),
        second=(test.second[0], test.second[1]),
        tpr=tpr if FORMULAS[known_metric(test.metric)].at_threshold else None,
    )


def _run(
    results: Results, other: Results, tests: list[Test], resamples: int
) -> Iterator[tuple[float, ...]]:
    """The tests between the detectors of two models, which may be one and the same."""
    first, second = _layouts(results, other, tests)
    pairs = [(_question(first, test), _question(second, test)) for test in tests]
    questions: dict[tuple[Layout, str], dict[Question, None]] = defaultdict(dict)
    for test, (ours, theirs) in zip(tests, pairs, strict=True):
        if ours.cell.datasets() != theirs.cell.datasets():
            raise ResultsError(
                f"The row {test.dataset!r} of {test.protocol} covers "
                f"{', '.join(ours.cell.datasets())} on one side and "
                f"{', '.join(theirs.cell.datasets())} on the other. Evaluate both on the same sets."
            )
        questions[first, test.first[1]][ours] = questions[second, test.second[1]][theirs] = None

    names = dict.fromkeys(name for ours, _ in pairs for name in ours.cell.datasets())
    numbers = number_images(first.whole[name] for name in names)
    paired = {n: numbers[n][pair_rows(first.whole[n], second.whole[n])] for n in names}
    jobs = [
        Job(layout, detector, list(own), numbers if layout is first else paired)
        for (layout, detector), own in questions.items()
    ]
    observed = parallel_map(lambda j: [*map(j.layout.observed(j.detector), j.questions)], jobs)
    drawn = replicate(jobs, resamples, results.info.seed)
    answers = {
        (job.layout, job.detector, question): (float(estimate.value), values)
        for job, estimates, replicates in zip(jobs, observed, drawn, strict=True)
        for question, estimate, values in zip(job.questions, estimates, replicates, strict=True)
    }
    for test, (ours, theirs) in zip(tests, pairs, strict=True):
        (a, our_values) = answers[first, test.first[1], ours]
        (b, their_values) = answers[second, test.second[1], theirs]
        gaps = our_values - their_values
        gaps = gaps[~np.isnan(gaps)]
        if np.isnan(a - b) or gaps.size < 2:
            yield a, b, a - b, np.nan, np.nan, np.nan
        else:
            yield a, b, *normal_test(a - b, float(gaps.std(ddof=1)))


def _layouts(results: Results, other: Results, tests: list[Test]) -> tuple[Layout, Layout]:
    detectors = defaultdict(set)
    for test in tests:
        detectors[results, test.first[0]].add(test.first[1])
        detectors[other, test.second[0]].add(test.second[1])

    @cache
    def load(run: Results, model: str) -> Layout:
        return Layout(run.scored_sets(model, sorted(detectors[run, model])), run.info)

    return load(results, tests[0].first[0]), load(other, tests[0].second[0])


def _question(layout: Layout, test: Test) -> Question:
    cell = layout.cell(test.protocol, test.dataset)
    if test.metric not in cell.metrics:
        raise ResultsError(
            f"The row {test.dataset!r} of {test.protocol} has no metric {test.metric!r}. "
            + suggest(test.metric, cell.metrics)
        )
    return Question(cell, test.metric, test.tpr)
