"""Metrics of a whole ranking.

`accept` holds the scores of rows that should be accepted and `reject` the others, each of shape
(n,) and of any real type. Equal scores form one threshold. Infinities rank like any score, and
NaN is refused.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from oodlake.metrics.formulas import Decision, estimate
from oodlake.metrics.inputs import as_scores, as_vector, kernel_type, refuse_nan
from oodlake.metrics.kernels import cores, kernel, parallel_map
from oodlake.metrics.samples import Sorted

#: Below this many rows, handing work to threads costs more than it saves.
_ROWS_FOR_THREADS = 60_000


def auroc(accept: ArrayLike, reject: ArrayLike) -> float | None:
    """P(accept score > reject score) plus half the ties, exactly; None if a side is empty.

    >>> auroc([3, 2, 2, 1], [2, 2, 0]) == 2 / 3
    True
    """
    a, r = as_vector(accept, "accept"), as_vector(reject, "reject")
    rows, pairs = a.size + r.size, a.size * r.size
    # Wins add up over pieces, so a side that dwarfs the other is sorted on several cores.
    pieces = [
        (name, piece)
        for name, side, other in (("accept", a, r), ("reject", r, a))
        for piece in _split(side, min(side.size // (2 * other.size + 1) + 1, _threads(rows)))
    ]
    done = list(zip(pieces, _sort(pieces, kernel_type(a, r)), strict=True))
    if not pairs:
        return None
    merges = [
        (stretch, theirs)
        for (name, _), ours in done
        if name == "accept"
        for stretch in _split(ours, _threads(rows))
        for (other_name, _), theirs in done
        if other_name == "reject"
    ]
    return sum(_map(lambda merge: _twice_wins(*merge), merges, rows)) / (2 * pairs)


def aupr_in(accept: ArrayLike, reject: ArrayLike) -> float | None:
    """Average precision with `accept` as the positive class; None if a side is empty.

    It is Σ (R_t − R_{t−1})·P_t over falling thresholds, not a trapezoid.

    >>> round(aupr_in([4, 3, 1], [2]), 4)
    0.9167
    """
    return _value(decision(accept, reject), "aupr_in")


def aupr_out(accept: ArrayLike, reject: ArrayLike) -> float | None:
    """Average precision with `reject` as the positive class, over rising thresholds.

    >>> aupr_out([4, 3, 1], [2])
    0.5
    """
    return _value(decision(accept, reject), "aupr_out")


def aurc(accept: ArrayLike, reject: ArrayLike) -> float | None:
    """The mean over j of the error rate among the j highest scores; None if there are no rows.

    `accept` are the right predictions and `reject` the wrong ones. Ties count their expected errors.

    >>> aurc([2], [1])
    0.25
    """
    return _value(decision(accept, reject), "aurc")


def augrc(accept: ArrayLike, reject: ArrayLike) -> float | None:
    """The area under P(wrong and accepted) against coverage: (1 − AUROC)·e(1 − e) + e²/2.

    `accept` are the right predictions, `reject` the wrong ones and e is their share.

    >>> augrc([2], [1])
    0.125
    """
    return _value(decision(accept, reject), "augrc")


def oscr(right: ArrayLike, wrong: ArrayLike, outliers: ArrayLike) -> float | None:
    """The area under P(right and accepted) against the outliers' FPR: accuracy × AUROC.

    `right` and `wrong` are the scores of the in-distribution rows, by their prediction.

    >>> oscr([3, 1], [5, 5], [2])
    0.25
    """
    a, r = map(Sorted, sorted_sides(right=right, outliers=outliers))
    return _value(Decision(a, r, a, a.size + as_scores(wrong, "wrong").size), "oscr")


def sorted_sides(**sides: ArrayLike) -> list[np.ndarray]:
    """Checked, ascending copies in one type. Errors name a side by its keyword."""
    arrays = {name: as_vector(side, name) for name, side in sides.items()}
    return _sort(list(arrays.items()), kernel_type(*arrays.values()))


def decision(accept: ArrayLike, reject: ArrayLike) -> Decision:
    """The two sides, with the threshold from `accept`."""
    a, r = map(Sorted, sorted_sides(accept=accept, reject=reject))
    return Decision(a, r, a)


def _value(sides: Decision, metric: str) -> float | None:
    value = float(estimate(sides, metric).value)
    return None if math.isnan(value) else value


def _sort(named: list[tuple[str, np.ndarray]], dtype: np.dtype) -> list[np.ndarray]:
    def sort(side: tuple[str, np.ndarray]) -> np.ndarray:
        scores = side[1].astype(dtype)
        scores.sort()
        if scores.size:
            refuse_nan(scores[-1], side[0])
        return scores

    return _map(sort, named, sum(scores.size for _, scores in named))


def _threads(rows: int) -> int:
    return cores() if rows >= _ROWS_FOR_THREADS else 1


def _map(function: Callable[[Any], Any], items: Iterable[Any], rows: int) -> list[Any]:
    return parallel_map(function, items) if _threads(rows) > 1 else list(map(function, items))


def _split(array: np.ndarray, pieces: int) -> list[np.ndarray]:
    step = max(1, -(-array.size // pieces))
    return [array[start : start + step] for start in range(0, array.size, step)]


@kernel()
def _twice_wins(ours: np.ndarray, theirs: np.ndarray) -> int:
    """Over our scores: how many of theirs are lower, plus how many are not higher. Both ascend.

    The two merges have no branches to mispredict, and run interleaved since neither waits for
    the other. Unsigned positions spare Numba's check for negative indices.
    """
    n, m, one = np.uint64(ours.size), np.uint64(theirs.size), np.uint64(1)
    i = k = total = np.uint64(0)
    j = h = np.uint64(np.searchsorted(theirs, ours[0]))
    while i < n and j < m and k < n and h < m:
        lower, not_higher = np.uint64(theirs[j] < ours[i]), np.uint64(theirs[h] <= ours[k])
        total += j * (one - lower) + h * (one - not_higher)
        i, j = i + one - lower, j + lower
        k, h = k + one - not_higher, h + not_higher
    for score in ours[i:]:
        while j < m and theirs[j] < score:
            j += one
        total += j
    for score in ours[k:]:
        while h < m and theirs[h] <= score:
            h += one
        total += h
    return total  # type: ignore[return-value]
