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

from oodlake.metrics.decisions import Decision
from oodlake.metrics.inputs import as_scores, as_vector, kernel_type, refuse_nan
from oodlake.metrics.kernels import cores, kernel, parallel_map
from oodlake.metrics.samples import Sorted

#: Below these, handing a merge or a sort to threads costs more than it saves.
_ROWS_FOR_THREADS, _BYTES_FOR_THREADS = 200_000, 600_000
_STRETCHES = 8


def auroc(accept: ArrayLike, reject: ArrayLike) -> float | None:
    """P(accept score > reject score) plus half the ties, exactly; None if a side is empty.

    >>> auroc([3, 2, 2, 1], [2, 2, 0]) == 2 / 3
    True
    """
    a, r = as_vector(accept, "accept"), as_vector(reject, "reject")
    rows, pairs = a.size + r.size, a.size * r.size
    # Wins add up over pieces, so a side that dwarfs the other is sorted on several cores.
    a_pieces, r_pieces = (
        _split(side, min(side.size // (2 * other.size + 1) + 1, _threads(rows)))
        for side, other in ((a, r), (r, a))
    )
    named = [("accept", piece) for piece in a_pieces] + [("reject", piece) for piece in r_pieces]
    pieces = _sort(named, kernel_type(a, r))
    if not pairs:
        return None
    merges = [
        (stretch, theirs)
        for ours in pieces[: len(a_pieces)]
        for stretch in _split(ours, _threads(rows))
        for theirs in pieces[len(a_pieces) :]
    ]
    lead = sum(_map(lambda both: _wins(*both) - _wins(*both[::-1]), merges, _threads(rows) > 1))
    return (pairs + lead) / (2 * pairs)


def aupr_in(accept: ArrayLike, reject: ArrayLike) -> float | None:
    """Average precision with `accept` as the positive class; None if a side is empty.

    It is Σ (R_t − R_{t−1})·P_t over falling thresholds, not a trapezoid.

    >>> round(aupr_in([4, 3, 1], [2]), 4)
    0.9167
    """
    return _value(_decision(accept, reject), "aupr_in")


def aupr_out(accept: ArrayLike, reject: ArrayLike) -> float | None:
    """Average precision with `reject` as the positive class, over rising thresholds.

    >>> aupr_out([4, 3, 1], [2])
    0.5
    """
    return _value(_decision(accept, reject), "aupr_out")


def aurc(accept: ArrayLike, reject: ArrayLike) -> float | None:
    """The mean over j of the error rate among the j highest scores; None if there are no rows.

    `accept` are the right predictions and `reject` the wrong ones. Ties count their mean errors.

    >>> aurc([2], [1])
    0.25
    """
    return _value(_decision(accept, reject), "aurc")


def augrc(accept: ArrayLike, reject: ArrayLike) -> float | None:
    """The area under P(wrong and accepted) against coverage: (1 − AUROC)·e(1 − e) + e²/2.

    `accept` are the right predictions, `reject` the wrong ones and e is their share.

    >>> augrc([2], [1])
    0.125
    """
    return _value(_decision(accept, reject), "augrc")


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


def _decision(accept: ArrayLike, reject: ArrayLike) -> Decision:
    """The two sides, with the threshold from `accept`."""
    a, r = map(Sorted, sorted_sides(accept=accept, reject=reject))
    return Decision(a, r, a)


def _value(sides: Decision, metric: str) -> float | None:
    value = float(sides.estimate(metric).value)
    return None if math.isnan(value) else value


def _sort(named: list[tuple[str, np.ndarray]], dtype: np.dtype) -> list[np.ndarray]:
    def sort(side: tuple[str, np.ndarray]) -> np.ndarray:
        scores = side[1].astype(dtype)
        scores.sort()
        if scores.size:
            refuse_nan(scores[-1], side[0])
        return scores

    size = dtype.itemsize * sum(scores.size for _, scores in named)
    return _map(sort, named, threaded=size >= _BYTES_FOR_THREADS)


def _threads(rows: int) -> int:
    return cores() if rows >= _ROWS_FOR_THREADS else 1


def _map(function: Callable[[Any], Any], items: Iterable[Any], threaded: bool) -> list[Any]:
    return parallel_map(function, items) if threaded else list(map(function, items))


def _split(array: np.ndarray, pieces: int) -> list[np.ndarray]:
    step = max(1, -(-array.size // pieces))
    return [array[start : start + step] for start in range(0, array.size, step)]


@kernel()
def _wins(ours: np.ndarray, theirs: np.ndarray) -> int:
    """The pairs in which our score is the higher. Both sides ascend.

    After `step` steps of a merge that took j of their scores, it is at our score step − j. Each
    step waits for the one before, so several stretches of the merge advance in turn, branch-free.
    """
    first = np.searchsorted(ours, theirs[0], "right")  # ours before it win nothing
    last = np.searchsorted(ours, theirs[-1], "right")  # and ours from here on win all
    wins = (ours.size - last) * theirs.size
    if first == last:
        return wins
    ours = ours[first:last]
    start, end = np.searchsorted(theirs, ours[0]), np.searchsorted(theirs, ours[-1])
    wins += start * ours.size
    theirs, m = theirs[start:], end - start
    steps = (ours.size + m) // _STRETCHES

    taken = np.empty(_STRETCHES, np.uint64)  # unsigned, to spare the checks for negative indices
    for stretch in range(_STRETCHES):
        step = stretch * steps
        low, high = max(0, step - ours.size), min(step, m)
        while low < high:
            j = (low + high) // 2
            low, high = (j + 1, high) if theirs[j] < ours[step - j - 1] else (low, j)
        taken[stretch] = low
    total = np.uint64(0)
    for step in range(steps):
        for stretch in range(_STRETCHES):
            at = taken[stretch]
            total += at
            taken[stretch] += np.uint64(theirs[at] < ours[np.uint64(stretch * steps + step) - at])
    at = taken[-1]
    for step in range(_STRETCHES * steps, ours.size + m):
        total += at
        at += np.uint64(theirs[at] < ours[np.uint64(step) - at])
    # A step that takes our score adds its wins to the total. The others add 0, 1, …, m − 1.
    return wins + np.int64(total) - m * (m - 1) // 2
