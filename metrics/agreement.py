"""How alike two score vectors rank the same rows, in n log n."""

import math

import numpy as np
from numpy.typing import ArrayLike

from oodlake.errors import ArrayError
from oodlake.metrics.inputs import as_scores
from oodlake.metrics.kernels import kernel, parallel_map


class Ranked:
    """A score vector's ranks. `dense` numbers its distinct scores, and `ties` counts each."""

    def __init__(self, scores: np.ndarray) -> None:
        order = np.argsort(scores)
        self.dense, self.ties = _dense_ranks(scores[order], order)

    def spearman(self, other: "Ranked") -> float | None:
        if min(self.ties.size, other.ties.size) < 2:
            return None
        x, y = self._centred(), other._centred()
        return _correlation(float(x @ y), float(x @ x) * float(y @ y))

    def kendall(self, other: "Ranked") -> float | None:
        if min(self.ties.size, other.ties.size) < 2:
            return None
        both = np.sort(self.dense.astype(np.int64) << 32 | other.dense)
        discordant, tied_in_both = _discordant_and_tied(both, other.ties.size)
        pairs = both.size * (both.size - 1) // 2
        untied = [pairs - int((r.ties * (r.ties - 1) // 2).sum()) for r in (self, other)]
        compared = sum(untied) - pairs + tied_in_both
        return _correlation(compared - 2 * discordant, untied[0] * untied[1])

    def _centred(self) -> np.ndarray:
        midranks = np.cumsum(self.ties) - self.ties / 2
        return (midranks - self.dense.size / 2)[self.dense]


def spearman(first: ArrayLike, second: ArrayLike) -> float | None:
    """The correlation of the ranks, with ties at their mean rank; None if a vector is constant.

    >>> spearman([1, 2, 3], [10, 30, 20])
    0.5
    """
    x, y = _ranked(first, second)
    return x.spearman(y)


def kendall(first: ArrayLike, second: ArrayLike) -> float | None:
    """Kendall's tau-b, which allows for ties; None if a vector is constant.

    >>> kendall([1, 2, 3], [10, 30, 20]) == 1 / 3
    True
    """
    x, y = _ranked(first, second)
    return x.kendall(y)


def _ranked(first: ArrayLike, second: ArrayLike) -> list[Ranked]:
    x, y = as_scores(first, "first"), as_scores(second, "second")
    if x.size != y.size:
        raise ArrayError(
            f"first has {x.size:,} scores and second has {y.size:,}. Pass scores of the same rows."
        )
    return parallel_map(Ranked, [x, y])


def _correlation(covariance: float, product_of_variances: float) -> float:
    return max(-1.0, min(1.0, covariance / math.sqrt(product_of_variances)))


@kernel()
def _dense_ranks(ascending: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    dense, ties = np.empty(order.size, np.uint32), np.zeros(order.size, np.int64)
    rank = -1
    for i in range(order.size):
        rank += i == 0 or ascending[i] != ascending[i - 1]
        dense[order[i]] = rank
        ties[rank] += 1
    return dense, ties[: rank + 1]


@kernel()
def _discordant_and_tied(both: np.ndarray, distinct: int) -> tuple[int, int]:
    """`both` ascends, with the first rank in the high half and the second in the low half.

    A pair is discordant where the second rank falls. A tree counts the ranks seen so far: each
    node has 16 children, and holds for each how many ranks lie in the higher ones.
    """
    levels = 1
    while 16**levels < distinct:
        levels += 1
    starts = np.zeros(levels + 1, np.int64)
    for level in range(levels):
        starts[level + 1] = starts[level] + (distinct >> 4 * (level + 1)) + 1
    higher = np.zeros((starts[-1], 16), np.uint32)
    steps = np.zeros((16, 16), np.uint32)
    for child in range(16):
        steps[child, :child] = 1
    discordant = tied = run = 0
    for i in range(both.size):
        run = run + 1 if i and both[i] == both[i - 1] else 0
        tied += run
        rank = both[i] & 0xFFFFFFFF
        for level in range(levels):
            node, own = np.uint64(starts[level] + (rank >> 4)), np.uint64(rank & 15)
            discordant += higher[node, own]
            for k in range(16):
                higher[node, k] += steps[own, k]
            rank >>= 4
    return discordant, tied
