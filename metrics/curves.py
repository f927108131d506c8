"""Curves, with a point for each distinct score. Thresholds fall, and score >= threshold accepts.

Each is a named tuple of arrays, which are empty where the curve is undefined.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oodlake.metrics.ranking import sorted_sides


class Roc(NamedTuple):
    threshold: np.ndarray
    fpr: np.ndarray
    tpr: np.ndarray


class PrecisionRecall(NamedTuple):
    threshold: np.ndarray
    recall: np.ndarray
    precision: np.ndarray


class RiskCoverage(NamedTuple):
    threshold: np.ndarray
    coverage: np.ndarray
    risk: np.ndarray


def roc_curve(accept: ArrayLike, reject: ArrayLike) -> Roc:
    """It starts at (0, 0), with the threshold inf, and its trapezoids add up to the AUROC."""
    threshold, tp, fp = _accepted(accept, reject)
    if not (tp.any() and fp.any()):
        return Roc(*np.empty((3, 0)))
    return Roc(np.r_[np.inf, threshold], np.r_[0, fp / fp[-1]], np.r_[0, tp / tp[-1]])


def precision_recall_curve(accept: ArrayLike, reject: ArrayLike) -> PrecisionRecall:
    """`accept` is the positive class."""
    threshold, tp, fp = _accepted(accept, reject)
    if not tp.any():
        return PrecisionRecall(*np.empty((3, 0)))
    return PrecisionRecall(threshold, tp / tp[-1], tp / (tp + fp))


def risk_coverage_curve(accept: ArrayLike, reject: ArrayLike) -> RiskCoverage:
    """The share of all rows that is accepted, and the share of those that should not have been."""
    threshold, tp, fp = _accepted(accept, reject)
    accepted = tp + fp
    return RiskCoverage(threshold, accepted / accepted[-1:], fp / accepted)


def _accepted(accept: ArrayLike, reject: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The falling thresholds, and how many rows of each side each accepts."""
    a, r = sorted_sides(accept=accept, reject=reject)
    pooled = np.sort(np.concatenate([a, r]))
    first = np.ones(pooled.size, bool)
    first[1:] = pooled[1:] != pooled[:-1]
    below = np.flatnonzero(first)
    threshold = pooled[below]
    tp = a.size - a.searchsorted(threshold)
    return threshold[::-1].astype(np.float64), tp[::-1], (pooled.size - below - tp)[::-1]
