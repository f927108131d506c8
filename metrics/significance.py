"""DeLong's variance of an AUROC (DeLong, DeLong and Clarke-Pearson, 1988), and p-values."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oodlake.errors import ArrayError
from oodlake.metrics.inputs import as_scores, as_share, kernel_type
from oodlake.metrics.intervals import Interval, normal_quantile, wilson
from oodlake.metrics.kernels import kernel, parallel_map


class Difference(NamedTuple):
    """First minus second, with its interval and its two-sided p-value."""

    difference: float
    low: float
    high: float
    p: float


def placements(accept: ArrayLike, reject: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """For each `accept` row the share of `reject` below it, and for each `reject` row the share
    of `accept` above it, in the rows' own order. Ties count half, and both means are the AUROC.
    """
    a, r = as_scores(accept, "accept"), as_scores(reject, "reject")
    dtype = kernel_type(a, r)
    a, r = a.astype(dtype, copy=False), r.astype(dtype, copy=False)
    a_order, r_order = parallel_map(np.argsort, [a, r])
    a, r = a[a_order], r[r_order]
    v, u = parallel_map(lambda side: _shares_below(*side), [(a, a_order, r), (r, r_order, a)])
    return v, 1 - u


def delong(accept: ArrayLike, reject: ArrayLike, confidence: float = 0.95) -> Interval | None:
    """The AUROC with DeLong's interval; None if a side has fewer than two rows.

    The interval is the AUROC ± z standard errors, cut to [0, 1]. Sides that do not overlap have
    no variance, and get Wilson's interval for a share of the smaller side.

    >>> delong([4, 3, 1], [2, 0]).value == 5 / 6
    True
    """
    level = float(as_share(confidence, "confidence", one=False))
    v, u = placements(accept, reject)
    if min(v.size, u.size) < 2:
        return None
    value, reach = float(v.mean()), normal_quantile(level) * _standard_error(v, u)
    low, high = value - reach, value + reach
    if value in (0, 1):
        low, high = wilson(value, min(v.size, u.size), level)
    return Interval(value, min(max(low, 0.0), value), max(min(high, 1.0), value))


def delong_test(
    first: tuple[ArrayLike, ArrayLike],
    second: tuple[ArrayLike, ArrayLike],
    confidence: float = 0.95,
) -> Difference | None:
    """The difference of two AUROCs on the same rows, each given as (accept, reject).

    None if a side has fewer than two rows.
    """
    level = float(as_share(confidence, "confidence", one=False))
    (v1, u1), (v2, u2) = placements(*first), placements(*second)
    if (v1.size, u1.size) != (v2.size, u2.size):
        raise ArrayError(
            f"A paired test needs scores of the same rows, but first has {v1.size:,} and "
            f"{u1.size:,}, and second has {v2.size:,} and {u2.size:,}."
        )
    if min(v1.size, u1.size) < 2:
        return None
    return normal_test(float((v1 - v2).mean()), _standard_error(v1 - v2, u1 - u2), level)


def normal_test(difference: float, error: float, confidence: float = 0.95) -> Difference:
    """The test of a difference that is normal with this standard error."""
    reach = normal_quantile(confidence) * error
    if abs(difference) < 1e-12:  # equal but for rounding, which has no variance to judge it by
        p = 1.0
    else:
        p = math.erfc(abs(difference) / error / math.sqrt(2)) if error else 0.0
    return Difference(difference, difference - reach, difference + reach, p)


def holm(p_values: ArrayLike) -> np.ndarray:
    """Holm's adjusted p-values. Rejecting those below α errs at all with a chance of at most α.

    >>> holm([0.04, 0.01, 0.03]).round(2).tolist()
    [0.06, 0.03, 0.06]
    """
    p = as_scores(p_values, "p_values").astype(np.float64)
    if ((p < 0) | (p > 1)).any():
        raise ArrayError("p_values must lie between 0 and 1.")
    order = np.argsort(p)
    p[order] = np.maximum.accumulate(p[order] * np.arange(p.size, 0, -1))
    return np.minimum(p, 1)


def _standard_error(v: np.ndarray, u: np.ndarray) -> float:
    return math.sqrt(v.var(ddof=1) / v.size + u.var(ddof=1) / u.size)


@kernel()
def _shares_below(ours: np.ndarray, order: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    shares = np.empty(ours.size)
    lower = not_higher = 0
    for i, score in enumerate(ours):
        while lower < theirs.size and theirs[lower] < score:
            lower += 1
        while not_higher < theirs.size and theirs[not_higher] <= score:
            not_higher += 1
        shares[order[i]] = (lower + not_higher) / (2 * theirs.size)
    return shares
