"""Thresholds, and the error rates at them. A row is accepted when score >= threshold."""

import math
from bisect import bisect_right
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from oodlake.errors import ArrayError
from oodlake.metrics.inputs import as_scores, as_share


def rows_to_keep(share: Fraction, n: int) -> int:
    """ceil(share · n), exactly."""
    return -(-share.numerator * n // share.denominator)


def threshold_at_tpr(reference: ArrayLike, tpr: float = 0.95) -> float | None:
    """The ceil(tpr · n)-th highest of n scores, never interpolated; None if there are none.

    >>> threshold_at_tpr(range(1, 101), 0.55)
    46.0
    """
    scores, share = as_scores(reference, "reference"), as_share(tpr, "tpr")
    return float(_threshold(scores, share)) if scores.size else None


def fpr_at_tpr(accept: ArrayLike, reject: ArrayLike, tpr: float = 0.95) -> float | None:
    """The share of `reject` that passes the threshold which keeps a share `tpr` of `accept`.

    None if a side is empty.

    >>> fpr_at_tpr(range(1, 21), [0, 1.5, 2, 5.5])
    0.5
    """
    a, r, share = as_scores(accept, "accept"), as_scores(reject, "reject"), as_share(tpr, "tpr")
    if not (a.size and r.size):
        return None
    return int(np.count_nonzero(r >= _threshold(a, share))) / r.size


def fpr_ood_positive(accept: ArrayLike, reject: ArrayLike, tpr: float = 0.95) -> float | None:
    """The share of `accept` lost at the threshold which stops a share `tpr` of `reject`.

    This is the FPR95 of pytorch-ood and OpenOOD. None if a side is empty.

    >>> fpr_ood_positive(range(1, 21), [0, 1.5, 2, 5.5])
    0.25
    """
    a, r, share = as_scores(accept, "accept"), as_scores(reject, "reject"), as_share(tpr, "tpr")
    if not (a.size and r.size):
        return None
    return int(np.count_nonzero(a <= _lowest(r, rows_to_keep(share, r.size)))) / a.size


def guaranteed_threshold(
    reference: ArrayLike, tpr: float = 0.95, confidence: float | None = None
) -> float:
    """A threshold whose TPR on new rows is at least `tpr`: the k-th lowest reference score.

    With `confidence` None this holds on average (conformal: k = floor((1 − tpr)(n + 1))).
    Otherwise it holds with that probability (a tolerance bound: the largest k with
    P(Binomial(n, 1 − tpr) < k) <= 1 − confidence). The reference rows must be drawn like the new
    ones, and be unused in fitting and tuning. Where they are too few for any k, only accepting
    everything keeps the promise, and the threshold is −inf.

    >>> guaranteed_threshold(range(1, 1001)), guaranteed_threshold(range(1, 1001), confidence=0.95)
    (50.0, 39.0)
    """
    scores, alpha = as_scores(reference, "reference"), 1 - as_share(tpr, "tpr")
    if not scores.size:
        raise ArrayError("reference is empty. A threshold needs in-distribution scores.")
    if confidence is None:
        k = math.floor(alpha * (scores.size + 1))
    else:
        k = _tolerance_rank(scores.size, alpha, 1 - as_share(confidence, "confidence", one=False))
    return float(_lowest(scores, k)) if k else -math.inf


def _tolerance_rank(n: int, alpha: Fraction, delta: Fraction) -> int:
    from scipy.special import bdtr

    return bisect_right(range(n), float(delta), key=lambda below: bdtr(below, n, float(alpha)))


def _threshold(scores: np.ndarray, share: Fraction) -> np.generic:
    return _lowest(scores, scores.size - rows_to_keep(share, scores.size) + 1)


def _lowest(scores: np.ndarray, k: int) -> np.generic:
    return np.partition(scores, k - 1)[k - 1]
