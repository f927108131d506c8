"""Arrays in, numbers out. A higher score means "accept", and an undefined value is None.

Names load on first use, so that importing this package does not import Numba.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "auroc": "ranking",
    "aupr_in": "ranking",
    "aupr_out": "ranking",
    "aurc": "ranking",
    "augrc": "ranking",
    "oscr": "ranking",
    "threshold_at_tpr": "thresholds",
    "fpr_at_tpr": "thresholds",
    "fpr_ood_positive": "thresholds",
    "guaranteed_threshold": "thresholds",
    "roc_curve": "curves",
    "precision_recall_curve": "curves",
    "risk_coverage_curve": "curves",
    "bootstrap": "intervals",
    "Interval": "intervals",
    "placements": "significance",
    "delong": "significance",
    "delong_test": "significance",
    "holm": "significance",
    "spearman": "agreement",
    "kendall": "agreement",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
