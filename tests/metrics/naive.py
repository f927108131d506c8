"""Slow, obvious twins of the metrics, written from their definitions."""

import math
from decimal import Decimal

import numpy as np
from sklearn.metrics import average_precision_score


def auroc(accept, reject):
    a, r = np.asarray(accept)[:, None], np.asarray(reject)[None, :]
    return float(((a > r) + (a == r) / 2).mean()) if a.size and r.size else None


def average_precision(positive, negative):
    if not (len(positive) and len(negative)):
        return None
    ranks = np.unique(np.r_[positive, negative], return_inverse=True)[1]  # sklearn refuses inf
    return average_precision_score(np.arange(ranks.size) < len(positive), ranks)


def threshold(reference, tpr):
    rank = math.ceil(Decimal(str(tpr)) * len(reference))
    return sorted(reference, reverse=True)[rank - 1] if len(reference) else None


def expected_errors(right, wrong):
    """For each rank from the top, the chance that a wrong row holds it."""
    scores, is_wrong = np.r_[right, wrong], np.r_[np.zeros(len(right)), np.ones(len(wrong))]
    return np.array([is_wrong[scores == score].mean() for score in np.sort(scores)[::-1]])


def ratio(count, total):
    return count / total if total and count is not None else None


def every_metric(accept, reject, reference=None, tpr=0.95):
    a, r = np.asarray(accept, float), np.asarray(reject, float)
    size = a.size + r.size
    cut, own_cut = threshold(a if reference is None else reference, tpr), threshold(-r, tpr)
    errors = np.cumsum(expected_errors(a, r))
    found = {
        "auroc": auroc(a, r),
        "aupr_in": average_precision(a, r),
        "aupr_out": average_precision(-r, -a),
        "accuracy": ratio(a.size, size),
        "aurc": ratio((errors / np.arange(1, size + 1)).sum(), size),
        "augrc": ratio(np.trapezoid(np.r_[0, errors]), size**2),
        "fpr_ood_positive": None if own_cut is None else ratio((-a >= own_cut).sum(), a.size),
    }
    if cut is None:
        return found | dict.fromkeys(("fpr", "tpr", "coverage", "precision", "f1"))
    tp, fp, fn = (a >= cut).sum(), (r >= cut).sum(), (a < cut).sum()
    return found | {
        "fpr": ratio(fp, r.size),
        "tpr": ratio(tp, a.size),
        "coverage": ratio(tp + fp, size),
        "precision": ratio(tp, tp + fp),
        "f1": ratio(2 * tp, 2 * tp + fp + fn),
    }
