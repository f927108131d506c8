"""Judges results against a baseline, fixed limits and an earlier run."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from oodlake.errors import ResultsError
from oodlake.gate.baseline import read_baseline
from oodlake.gate.rows import (
    DEFAULT_TOLERANCE,
    KEY,
    NAMES,
    SIZES,
    as_fraction,
    current_rows,
    join_rows,
    too_small,
)
from oodlake.gate.verdict import Verdict
from oodlake.results import Results, load_results
from oodlake.results.results import Where
from oodlake.run_info import HIGHER_IS_BETTER

#: Few, since each one more makes Holm's correction stricter for all.
PAIRED_METRICS = ["auroc", "fpr", "accuracy", "f1"]
#: Rounding, in floats and in a baseline's ten decimals, must not decide a row at its limit.
_SLACK = 1e-9


def check(
    results: Results | Where,
    baseline: Where | None = None,
    *,
    tolerance: float | None = None,
    floors: Mapping[str, float] | None = None,
    ceilings: Mapping[str, float] | None = None,
    against: Results | Where | None = None,
) -> Verdict:
    """Runs every test that is asked for. The verdict is true if all rows pass.

    `tolerance` is absolute, and overrides the baseline's own. The keys of `floors` and `ceilings`
    are the end of MODEL:DETECTOR:PROTOCOL:DATASET:METRIC. Against an earlier run, a row fails when
    it is worse by more than the tolerance and a paired test finds that to be more than noise.
    """
    if baseline is None and against is None and not floors and not ceilings:
        raise ResultsError(
            "There is nothing to check against. Give --baseline CSV, --floor, --ceiling or "
            "--against RESULTS."
        )
    run = load_results(results)
    now = current_rows(run)
    chosen = None if tolerance is None else as_fraction(tolerance, "The tolerance")
    tables, notes = [], []
    if baseline is not None:
        expected = read_baseline(baseline, run)
        if expected.is_empty():
            raise ResultsError(f"The baseline {baseline} has no rows. Write it with --update.")
        tables.append(_judge(expected, now, chosen).with_columns(test=pl.lit("baseline")))
        notes = too_small(tables[0])
    for test, limits in (("floor", floors), ("ceiling", ceilings)):
        tables += [_limit(now, test, *limit) for limit in (limits or {}).items()]
    if against is not None:
        tables.append(_paired(run, now, load_results(against), chosen))
    columns = [*KEY, "test", "expected", "value", "tolerance", "outcome", "detail"]
    rows = pl.concat([table.select(columns) for table in tables], how="vertical_relaxed")
    return Verdict(rows, tuple(notes))


def assert_no_regression(
    results: Results | Where, baseline: Where | None = None, **options: Any
) -> None:
    """`check` for a test suite: raises AssertionError with the failing rows."""
    __tracebackhide__ = True  # pytest then points at the caller
    if not (verdict := check(results, baseline, **options)):
        raise AssertionError(verdict.render())


def _judge(expected: pl.DataFrame, now: pl.DataFrame, tolerance: float | None) -> pl.DataFrame:
    rows = join_rows(expected.rename({"value": "expected"}), now, "_now").with_columns(
        tolerance=pl.coalesce(pl.lit(tolerance, pl.Float64), "tolerance", DEFAULT_TOLERANCE)
    )
    signs = {metric: 1 if higher else -1 for metric, higher in HIGHER_IS_BETTER.items()}
    sign = pl.col("metric").replace_strict(signs, default=None, return_dtype=pl.Int8)
    gain, allowed = sign * (pl.col("value") - pl.col("expected")), pl.col("tolerance") + _SLACK
    shrinkage = pl.coalesce(
        pl.when(pl.col(f"{size}_now") < pl.col(size)).then(
            pl.format(f"{what}{{}} images, was {{}}", f"{size}_now", size)
        )
        for size, what in zip(SIZES, ("", "ID set: "), strict=True)
    )
    return rows.with_columns(
        detail=shrinkage,
        outcome=_first_of(
            missing=pl.col("size_now").is_null(),
            undefined=pl.col("value").is_null(),
            shrank=shrinkage.is_not_null(),
            regressed=gain < -allowed,
            improved=gain > allowed,
        ),
    )


def _limit(now: pl.DataFrame, test: str, selector: str, limit: float) -> pl.DataFrame:
    limit = as_fraction(limit, f"The {test} for {selector!r}")
    name = pl.concat_str(pl.lit(""), *NAMES, separator=":")
    rows = now.filter(name.str.ends_with(f":{selector}"))
    if rows.is_empty():
        raise ResultsError(
            f"The {test} for {selector!r} fits no row of the results. Write the end of "
            "MODEL:DETECTOR:PROTOCOL:DATASET:METRIC, such as ms-ood:all:auroc."
        )
    value = pl.col("value")
    beyond = (
        {"too low": value < limit - _SLACK}
        if test == "floor"
        else {"too high": value > limit + _SLACK}
    )
    return rows.with_columns(
        test=pl.lit(test),
        expected=pl.lit(limit),
        tolerance=pl.lit(0.0),
        outcome=_first_of(undefined=value.is_null(), **beyond),
        detail=pl.lit(None, pl.String),
    )


def _paired(
    run: Results, now: pl.DataFrame, earlier: Results, tolerance: float | None
) -> pl.DataFrame:
    # These load Numba, which no other test needs.
    from oodlake.comparison import paired_differences
    from oodlake.comparison.pairing import pair_sets

    for model in sorted(run.detectors().keys() & earlier.detectors().keys()):
        pair_sets(run.scored_sets(model, []), earlier.scored_sets(model, []))  # or refuse
    expected = current_rows(earlier).drop_nulls("value").drop("step")
    expected = expected.filter(pl.col("metric").is_in(PAIRED_METRICS))
    if expected.is_empty():
        raise ResultsError("The earlier run has no defined metric. Give it labels or outliers.")
    rows = _judge(expected.with_columns(tolerance=pl.lit(None, pl.Float64)), now, tolerance)
    # Only a row past its tolerance can fail, so only those are resampled. The correction still
    # counts every row.
    suspects = rows.filter(outcome="regressed").select(KEY)
    tests = [((m, d), (m, d), *rest) for m, d, *rest in suspects.rows()]
    found = paired_differences(run, tests, other=earlier, family=rows.height)
    rows = join_rows(rows, suspects.hstack(found.select("p_holm", "better")))
    p = pl.col("p_holm")
    is_noise = p.is_not_null() & pl.col("better").is_null()
    return rows.with_columns(
        test=pl.lit("paired"),
        outcome=pl.when(is_noise).then(pl.lit("within noise")).otherwise("outcome"),
        detail=pl.coalesce("detail", pl.format("p = {}", p.round_sig_figs(2))),
    )


def _first_of(**outcomes: pl.Expr) -> pl.Expr:
    """The first outcome whose condition holds, or "ok"."""
    cases = (pl.when(condition).then(pl.lit(name)) for name, condition in outcomes.items())
    return pl.coalesce(*cases, pl.lit("ok"))
