"""Confidence intervals from the bootstrap."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oodlake.errors import ArrayError, suggest
from oodlake.metrics.decisions import Decision
from oodlake.metrics.formulas import FORMULAS, OF_TWO_SIDES
from oodlake.metrics.inputs import as_count, as_share
from oodlake.metrics.ranking import sorted_sides
from oodlake.metrics.resampling import Ranking, Resampled, resample
from oodlake.metrics.samples import Sorted

#: With fewer events than this, resamples of a share understate how far it may be from its limit.
_FEW_EVENTS = 10


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def bootstrap(
    accept: ArrayLike,
    reject: ArrayLike,
    metric: str = "auroc",
    *,
    tpr: float = 0.95,
    resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Interval | None:
    """A metric with its percentile interval; None where the metric is undefined.

    Each side is resampled at its own size, and the threshold is found anew from `accept` each time.
    For accuracy, coverage, precision, f1, aurc and augrc, the sides are the right and the wrong
    predictions of one set, and are resampled as one.

    >>> bootstrap(range(100, 200), range(100), "fpr").value
    0.0
    """
    if metric not in OF_TWO_SIDES:
        raise ArrayError(f"Cannot bootstrap {metric!r}. {suggest(str(metric), OF_TWO_SIDES)}")
    resamples, seed = as_count(resamples, "resamples", 2), as_count(seed, "seed", 0)
    level = float(as_share(confidence, "confidence", one=False))
    a, r = sorted_sides(accept=accept, reject=reject)
    observed = Decision(Sorted(a), Sorted(r), Sorted(a)).estimate(metric, tpr)
    if math.isnan(observed.value):
        return None
    if a.dtype.kind != "f":  # ranks keep apart the integers that a float would round together
        ranks = np.unique(np.concatenate([a, r]), return_inverse=True)[1]
        a, r = ranks[: a.size], ranks[a.size :]
    images = np.arange(a.size + r.size, dtype=np.uint32)
    sides = Ranking(a.astype(float), images[: a.size]), Ranking(r.astype(float), images[a.size :])

    def values(counts: np.ndarray) -> np.ndarray:
        ours, theirs = (Resampled(side, counts) for side in sides)
        return Decision(ours, theirs, ours).estimate(metric, tpr).value

    strata = {"accept": a.size, "reject": r.size}
    if FORMULAS[metric].over == "set":  # it hangs on the error rate, which must be free to change
        strata = {"set": images.size}
    replicates = resample(values, strata, resamples, seed)
    rows = min(size for size in (a.size, r.size) if size)
    return percentile_interval(float(observed.value), replicates, observed.trials, rows, level)


def percentile_interval(
    value: float, replicates: np.ndarray, trials: float | None, rows: int, confidence: float = 0.95
) -> Interval:
    """The central percentiles of the defined replicates, widened where those are known to fail.

    Resamples hold no event that the sample lacks, so an FPR of 0 would get [0, 0]. A share of
    `trials` with few events therefore also spans Wilson's interval, and so does any other value
    that every resample puts at 0 or 1, as a share of the `rows` of its smaller side.
    """
    ordered = np.sort(replicates[~np.isnan(replicates)])
    low = high = value
    if ordered.size:
        tail = (1 - confidence) / 2 * (ordered.size + 1) - 1
        ends = np.interp([tail, ordered.size - 1 - tail], np.arange(ordered.size), ordered)
        low, high = min(value, float(ends[0])), max(value, float(ends[1]))
    if trials is not None and min(value, 1 - value) * trials < _FEW_EVENTS:
        rows = int(trials)
    elif high - low > 1e-9 or 1e-9 < value < 1 - 1e-9:
        return Interval(value, max(low, 0.0), min(high, 1.0))
    floor, ceiling = wilson(value, rows, confidence)
    return Interval(value, max(min(low, floor), 0.0), min(max(high, ceiling), 1.0))


def wilson(share: float, trials: int, confidence: float) -> tuple[float, float]:
    """Wilson's score interval for a share."""
    spread = normal_quantile(confidence) ** 2 / trials
    half = math.sqrt(spread * max(share * (1 - share), 0) + spread**2 / 4)
    return (share + spread / 2 - half) / (1 + spread), (share + spread / 2 + half) / (1 + spread)


def normal_quantile(confidence: float) -> float:
    """How many standard errors a two-sided interval reaches each way."""
    return NormalDist().inv_cdf((1 + confidence) / 2)
