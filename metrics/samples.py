"""Scores sorted once, and the few questions that every metric asks of them."""

from typing import Protocol, Self

import numpy as np

from oodlake.metrics.formulas import Numbers
from oodlake.metrics.kernels import kernel


class Sample(Protocol):
    """The rows on one side of a decision: as observed (`Sorted`), or in many resamples."""

    size: Numbers

    def lowest(self, k: Numbers) -> Numbers:
        """The k-th lowest score, from 1; NaN where there are no rows."""

    def below(self, threshold: Numbers, *, or_equal: bool = False) -> Numbers:
        """How many scores are below the threshold; NaN for a threshold of NaN."""

    def areas(self, reject: Self) -> tuple[Numbers, Numbers, Numbers]:
        """AUROC, and the average precisions with this side and with `reject` as positive."""

    def risk_area(self, reject: Self) -> Numbers:
        """AURC, with this side as the right predictions."""


class Sorted:
    """The `Sample` of scores that ascend."""

    def __init__(self, ascending: np.ndarray) -> None:
        self.scores = ascending
        self.size = np.int64(ascending.size)

    def lowest(self, k: Numbers) -> Numbers:
        return self.scores[k - 1] if self.size else np.nan

    def below(self, threshold: Numbers, *, or_equal: bool = False) -> Numbers:
        if threshold != threshold:
            return np.float64(np.nan)
        return self.scores.searchsorted(threshold, "right" if or_equal else "left")

    def areas(self, reject: Self) -> tuple[Numbers, Numbers, Numbers]:
        if not (self.size and reject.size):
            return np.nan, np.nan, np.nan
        return _areas(self.scores, reject.scores)

    def risk_area(self, reject: Self) -> Numbers:
        return _risk_area(self.scores, reject.scores)


@kernel()
def _areas(accept: np.ndarray, reject: np.ndarray) -> tuple[float, float, float]:
    n, m = accept.size, reject.size
    i = j = twice_wins = 0  # i and j count the rows below the group of equal scores in hand
    precision_in = precision_out = 0.0
    while i < n or j < m:
        a, r = _next_group(accept, reject, i, j)
        if a:
            twice_wins += a * (2 * j + r)
            precision_in += a * (n - i) / (n - i + m - j)
        i, j = i + a, j + r
        if r:
            precision_out += r * j / (i + j)
    return twice_wins / (2 * n * m), precision_in / n, precision_out / m


@kernel()
def _risk_area(right: np.ndarray, wrong: np.ndarray) -> float:
    n, m = right.size, wrong.size
    i = j = 0
    risks = 0.0
    while i < n or j < m:
        a, r = _next_group(right, wrong, i, j)
        i, j = i + a, j + r
        error_rate = r / (a + r)  # tied rows come in any order, so each is wrong by this much
        for taken in range(1, a + r + 1):
            risks += (m - j + taken * error_rate) / (n - i + m - j + taken)
    return risks / np.float64(n + m)


@kernel(inline=True)
def _next_group(first: np.ndarray, second: np.ndarray, i: int, j: int) -> tuple[int, int]:
    """How many rows of each side share the lowest score from positions i and j on."""
    n, m = first.size, second.size
    score = first[i] if j == m or (i < n and first[i] <= second[j]) else second[j]
    a = r = 0
    while i + a < n and first[i + a] == score:
        a += 1
    while j + r < m and second[j + r] == score:
        r += 1
    return a, r
