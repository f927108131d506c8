"""Exact quantiles of more features than fit in memory.

Each pass counts the next digits of the values' float32 bits, among those that agree with the wanted
ranks' values so far.
"""

from collections.abc import Sequence

import numpy as np

from oodlake.metrics.detectors.fitting import Batch, FitSet, Statistic, Steps
from oodlake.metrics.detectors.numeric.vectors import for_kernel
from oodlake.metrics.kernels import kernel, parallel_map

_SIGN = np.uint32(1 << 31)


def feature_quantiles(data: FitSet, shares: Sequence[float], by_column: bool) -> Steps[np.ndarray]:
    """As `np.quantile`, of each column or of all values: (shares, columns) or (shares, 1)."""
    width = data.width("features")
    groups = width if by_column else 1
    places = np.array(shares) * (data.n_rows * width // groups - 1)
    ranks = np.concatenate([np.floor(places), np.ceil(places)]).astype(np.int64)
    ranks = np.repeat(ranks[:, None], groups, axis=1)
    found = np.zeros(ranks.shape, np.uint32)  # the leading bits of the value at each rank
    unknown = 32
    for bits in (11, 11, 10) if by_column else (16, 16):  # a table for each column must be small
        unknown -= bits
        keys = [row.tobytes() for row in found]
        tables = yield [(DigitCounts, key, bits, unknown) for key in keys]
        for known, rank, table in zip(found, ranks, tables, strict=True):
            digit, below = _find_ranks(table.counts, rank)
            rank -= below
            known[:] = (known << bits) | digit
    values = np.where(found & _SIGN, found ^ _SIGN, ~found).view(np.float32).astype(np.float64)
    low, high = np.split(values, 2)
    return low + (high - low) * (places - np.floor(places))[:, None]


class DigitCounts(Statistic):
    """Counts by digit and group of the values that begin with their group's prefix."""

    reads = ("features",)

    def __init__(self, data: FitSet, prefixes: bytes, bits: int, shift: int) -> None:
        by_group = np.frombuffer(prefixes, np.uint32)
        self.prefixes = np.resize(by_group, data.width("features"))
        self.bits, self.shift = bits, shift
        self.counts = np.zeros((1 << bits, len(by_group)), np.int64)

    def add(self, batch: Batch) -> None:
        values = for_kernel(batch.rows.features.astype(np.float32, copy=False).view(np.uint32))
        width, by_column = values.shape[1], self.counts.shape[1] > 1

        def count(half: int) -> np.ndarray:  # of the columns, or else of the rows
            if by_column:
                rows, columns = values, (half * width // 2, (half + 1) * width // 2)
            else:
                rows, columns = np.array_split(values, 2)[half], (0, width)
            counts = self.counts if by_column or half == 0 else np.zeros_like(self.counts)
            _count(rows, *columns, self.prefixes, self.bits, self.shift, counts)
            return counts

        second = parallel_map(count, (0, 1))[1]
        if not by_column:
            self.counts += second


@kernel()
def _count(
    values: np.ndarray,
    first: int,
    last: int,
    prefixes: np.ndarray,
    bits: int,
    shift: int,
    counts: np.ndarray,
) -> None:
    step = np.uint64(counts.shape[1] > 1)
    digits = np.empty(last - first, np.uint32)
    size, down = np.uint32(1 << bits), np.uint32(shift)
    starts = (prefixes[first:last] << bits).astype(np.uint32)
    for i in range(len(values)):
        row, matches = values[i, first:last], 0
        for j in range(len(row)):
            key = np.uint32(row[j] ^ (np.uint32(np.int32(row[j]) >> 31) | _SIGN))  # in value order
            digits[j] = np.uint32(key >> down) - starts[j]
            matches += digits[j] < size
        if matches:
            for j in range(len(row)):
                if digits[j] < size:
                    counts[digits[j], np.uint64(first + j) * step] += 1


@kernel()
def _find_ranks(counts: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each group, the digit of the value at its rank, and how many have a lower digit."""
    digits, below = np.zeros(len(ranks), np.uint32), np.zeros(len(ranks), np.int64)
    for digit in range(len(counts)):
        for group in range(len(ranks)):
            if digits[group] == digit and below[group] + counts[digit, group] <= ranks[group]:
                below[group] += counts[digit, group]
                digits[group] += 1
    return digits, below
