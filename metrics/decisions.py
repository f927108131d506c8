"""The counts and areas that the formulas read, for observed rows and for resamples alike."""

from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from oodlake.metrics.formulas import FORMULAS, Estimate, Numbers
from oodlake.metrics.inputs import as_share
from oodlake.metrics.samples import Sample
from oodlake.metrics.thresholds import rows_to_keep


class Decision:
    """Rows that should be accepted against rows that should be rejected.

    `reference` sets the threshold, and `candidates` counts the rows of which `accept` are the
    correctly classified ones.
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

    @property
    def wins(self) -> Numbers:
        """The pairs that the accept side wins, with half the ties; 0 where a side is empty."""
        return np.nan_to_num(self.areas[0]) * self.accept.size * self.reject.size

    def estimate(self, metric: str, tpr: Any = None) -> Estimate:
        """`tpr` is read only by a metric that has a threshold."""
        formula = FORMULAS[metric]
        if formula.at_threshold and tpr not in self._cuts:
            self._cuts[tpr] = Cut(self, _exact(tpr))
        with np.errstate(invalid="ignore", divide="ignore"):
            return formula.compute(self._cuts[tpr] if formula.at_threshold else self)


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


@lru_cache(typed=True)
def _exact(tpr: float) -> Fraction:
    return as_share(tpr, "tpr")


def _kept(share: Fraction, sizes: Numbers) -> Numbers:
    # Python's integers, since a TPR of many digits times a size can overflow 64 bits.
    if isinstance(sizes, np.ndarray):
        return rows_to_keep(share, sizes.astype(object)).astype(np.int64)  # type: ignore
    return rows_to_keep(share, int(sizes))
