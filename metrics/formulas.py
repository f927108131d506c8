"""Every metric of the results. A new one is one entry of `FORMULAS`.

The gate and the tables read this module too, so it imports neither NumPy nor Numba.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from oodlake.metrics.decisions import Decision

#: One number, or one for each resample. NaN, as from 0/0, stands for "undefined" until it becomes
#: None or null.
Numbers = Any


class Estimate(NamedTuple):
    """A metric's value. `trials` is the number of rows that it is a share of, if it is one."""

    value: Numbers
    trials: Numbers = None
    threshold: Numbers = math.nan


class Formula(NamedTuple):
    """`compute` reads a `Decision`, or its `Cut` at a TPR if the metric is `at_threshold`.

    `over` says what the metric averages over: the rows of one side, pairs of rows, or the right
    and wrong predictions of one "set". Only labelled sets get the last kind.
    """

    title: str
    compute: Callable[[Any], Estimate]
    over: Literal["accept", "reject", "pairs", "set"]
    higher_is_better: bool = True
    at_threshold: bool = False


def _share(count: Numbers, trials: Numbers, threshold: Numbers = math.nan) -> Estimate:
    return Estimate(count / trials, trials, threshold)


def _augrc(d: "Decision") -> Estimate:
    misranked = d.accept.size * d.reject.size - d.wins
    return Estimate((misranked + d.reject.size**2 / 2) / d.size**2)


FORMULAS = {
    "auroc": Formula("AUROC", lambda d: Estimate(d.areas[0]), "pairs"),
    "fpr": Formula(
        "FPR",
        lambda c: _share(c.fp, c.n_reject, c.threshold),
        "reject",
        higher_is_better=False,
        at_threshold=True,
    ),
    "fpr_ood_positive": Formula(
        "FPR (OOD positive)",
        lambda c: _share(c.ood_fp, c.n_accept, c.ood_threshold),
        "accept",
        higher_is_better=False,
        at_threshold=True,
    ),
    "tpr": Formula(
        "TPR", lambda c: _share(c.tp, c.n_accept, c.threshold), "accept", at_threshold=True
    ),
    "aupr_in": Formula("AUPR-in", lambda d: Estimate(d.areas[1]), "pairs"),
    "aupr_out": Formula("AUPR-out", lambda d: Estimate(d.areas[2]), "pairs"),
    "accuracy": Formula("Acc.", lambda d: _share(d.accept.size, d.size), "set"),
    # A trade-off more than a merit: a better detector lowers it by rejecting more mistakes.
    "coverage": Formula(
        "Coverage",
        lambda c: _share(c.tp + c.fp, c.n_accept + c.n_reject, c.threshold),
        "set",
        at_threshold=True,
    ),
    "precision": Formula(
        "Precision", lambda c: _share(c.tp, c.tp + c.fp, c.threshold), "set", at_threshold=True
    ),
    "f1": Formula(
        "F1",
        lambda c: Estimate(2 * c.tp / (c.tp + c.fp + c.n_accept), None, c.threshold),
        "set",
        at_threshold=True,
    ),
    "aurc": Formula(
        "AURC", lambda d: Estimate(d.accept.risk_area(d.reject)), "set", higher_is_better=False
    ),
    "augrc": Formula("AUGRC", _augrc, "set", higher_is_better=False),
    "oscr": Formula("OSCR", lambda d: Estimate(d.wins / (d.candidates * d.reject.size)), "pairs"),
}
#: The metrics that two sides of scores settle. `oscr` also counts the wrong ID predictions.
OF_TWO_SIDES = tuple(name for name in FORMULAS if name != "oscr")


def metrics_over(*kinds: str) -> tuple[str, ...]:
    """Those `OF_TWO_SIDES` whose `over` is one of these."""
    return tuple(name for name in OF_TWO_SIDES if FORMULAS[name].over in kinds)
