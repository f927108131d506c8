"""Each metric of the results, written once for observed rows and for resamples alike."""

from collections.abc import Callable
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from oodlake.metrics.inputs import as_share
from oodlake.metrics.samples import Numbers, Sample
from oodlake.metrics.thresholds import rows_to_keep


class Decision:
    """Rows that should be accepted against rows that should be rejected.

    `reference` sets the threshold, and `candidates` counts the rows of which `accept` are the
    correctly classified ones. Undefined values are NaN, from 0/0: use under `np.errstate`.
    """

    def __init__(
        self, accept: Sample, reject: Sample, reference: Sample, candidates: Numbers = None
    ) -> None:
        self.accept, self.reject, self.reference = accept, reject, reference
        self.candidates = accept.size if candidates is None else candidates
        self.size = accept.size + reject.size
        self._cuts: dict[float, Cut] = {}

    @cached_property
    def areas(self) -> tuple[Numbers, Numbers, Numbers]:
        return self.accept.areas(self.reject)

    def at(self, tpr: float) -> "Cut":
        if tpr not in self._cuts:
            self._cuts[tpr] = Cut(self, _exact(tpr))
        return self._cuts[tpr]


class Cut:
    """A decision at one TPR."""

    def __init__(self, decision: Decision, share: Fraction) -> None:
        accept, reject, reference = decision.accept, decision.reject, decision.reference
        self.n_accept, self.n_reject = accept.size, reject.size
        self.threshold = reference.lowest(reference.size - _kept(share, reference.size) + 1)
        self.tp = accept.size - accept.below(self.threshold)
        self.fp = reject.size - reject.below(self.threshold)
        #: With outliers as the positive class: rows at or below this score are rejected.
        self.ood_threshold = reject.lowest(_kept(share, reject.size))
        self.ood_fp = accept.below(self.ood_threshold, or_equal=True)


class Estimate(NamedTuple):
    """A metric's value. `trials` is the number of rows that it is a share of, if it is one."""

    value: Numbers
    trials: Numbers = None
    threshold: Numbers = np.nan


def _share(count: Numbers, trials: Numbers, threshold: Numbers = np.nan) -> Estimate:
    return Estimate(count / trials, trials, threshold)


def _augrc(d: Decision) -> Estimate:
    errors = d.reject.size / d.size
    misranked = np.nan_to_num(1 - d.areas[0])  # with one side empty, no pair is
    return Estimate(misranked * errors * (1 - errors) + errors**2 / 2)


def _oscr(d: Decision) -> Estimate:
    none_right = (d.accept.size == 0) & (d.reject.size > 0)
    return Estimate(np.where(none_right, 0, d.areas[0]) * d.accept.size / d.candidates)


WITHOUT_THRESHOLD: dict[str, Callable[[Decision], Estimate]] = {
    "auroc": lambda d: Estimate(d.areas[0]),
    "aupr_in": lambda d: Estimate(d.areas[1]),
    "aupr_out": lambda d: Estimate(d.areas[2]),
    "accuracy": lambda d: _share(d.accept.size, d.size),
    "aurc": lambda d: Estimate(d.accept.risk_area(d.reject)),
    "augrc": _augrc,
    "oscr": _oscr,
}
AT_A_THRESHOLD: dict[str, Callable[[Cut], Estimate]] = {
    "fpr": lambda c: _share(c.fp, c.n_reject, c.threshold),
    "fpr_ood_positive": lambda c: _share(c.ood_fp, c.n_accept, c.ood_threshold),
    "tpr": lambda c: _share(c.tp, c.n_accept, c.threshold),
    "coverage": lambda c: _share(c.tp + c.fp, c.n_accept + c.n_reject, c.threshold),
    "precision": lambda c: _share(c.tp, c.tp + c.fp, c.threshold),
    "f1": lambda c: Estimate(2 * c.tp / (c.tp + c.fp + c.n_accept), None, c.threshold),
}


def estimate(decision: Decision, metric: str, tpr: Any = None) -> Estimate:
    """`tpr` is read only by a metric that has a threshold."""
    with np.errstate(invalid="ignore", divide="ignore"):
        if metric in AT_A_THRESHOLD:
            return AT_A_THRESHOLD[metric](decision.at(tpr))
        return WITHOUT_THRESHOLD[metric](decision)


@lru_cache(typed=True)
def _exact(tpr: float) -> Fraction:
    return as_share(tpr, "tpr")


def _kept(share: Fraction, sizes: Numbers) -> Numbers:
    # Python's integers, since a TPR of many digits times a size can overflow 64 bits.
    if isinstance(sizes, np.ndarray):
        return rows_to_keep(share, sizes.astype(object)).astype(np.int64)  # type: ignore
    return rows_to_keep(share, int(sizes))
