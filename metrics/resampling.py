"""Bootstrap resamples, as counts over scores that were sorted once.

A block of resamples is a matrix of counts with a row for each image and a column (a lane) for each
resample. A sweep reads one short row of it for each score, and works on all lanes with vector
instructions.
"""

from collections.abc import Callable, Mapping
from hashlib import blake2b
from typing import NamedTuple, Self

import numpy as np

from oodlake.metrics import sweeps
from oodlake.metrics.kernels import cores, kernel, parallel_map

#: Counts are summed ahead at every so many rows, so that a threshold is found without a sweep.
_STRIDE = 128
_BLOCK_BYTES = 1 << 25


def resample(
    statistics: Callable[[np.ndarray], np.ndarray],
    strata: Mapping[str, int],
    resamples: int,
    seed: int,
) -> np.ndarray:
    """Applies `statistics`, from counts (images, lanes) to values (k, lanes), to every resample.

    `strata` gives each stratum's name and size, in the order of the images. Each is drawn with
    replacement at its own size. Its draws depend only on the seed, its name and its size, which
    pairs them across calls, whatever the other strata or the number of cores.
    """
    images = sum(strata.values())
    fitting = min(_BLOCK_BYTES // max(images, 1), -(-resamples // cores()) + 31, sweeps.MAX_LANES)
    lanes = max(32, fitting // 32 * 32)

    def block(first: int) -> np.ndarray:
        counts = np.empty((images, min(lanes, resamples - first)), np.uint8)
        start = 0
        for name, size in strata.items():
            digest = blake2b(f"{seed}:{name}".encode(), digest_size=8).digest()
            _draw(counts[start : start + size], np.uint64(int.from_bytes(digest)), first)
            start += size
        return statistics(counts)

    return np.concatenate(parallel_map(block, range(0, resamples, lanes)), axis=-1)


class Ranking(NamedTuple):
    """Ascending float64 scores, and the image that each belongs to."""

    scores: np.ndarray
    images: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, images: np.ndarray) -> Self:
        order = np.argsort(scores)
        return cls(scores[order].astype(np.float64, copy=False), images[order].astype(np.uint32))


class Resampled:
    """The `Sample` of a ranking in each resample of a block."""

    def __init__(self, ranking: Ranking, counts: np.ndarray) -> None:
        self._ranking, self._counts = ranking, counts
        self._sums = _running_sums(ranking.images, counts)
        self.size = self._sums[-1].astype(np.int64)

    def lowest(self, k: np.ndarray) -> np.ndarray:
        return _lowest(*self._ranking, self._counts, self._sums, k)

    def below(self, threshold: np.ndarray, *, or_equal: bool = False) -> np.ndarray:
        ends = self._ranking.scores.searchsorted(threshold, "right" if or_equal else "left")
        counted = _count_before(self._ranking.images, self._counts, self._sums, ends)
        return np.where(np.isnan(threshold), np.nan, counted)

    def areas(self, reject: Self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        n, m = self.size.astype(np.float64), reject.size.astype(np.float64)
        merged = sweeps.merge(*self._ranking, *reject._ranking)
        wins, precision_in, precision_out = sweeps.areas(*merged, self._counts, n, m)
        both = np.where(n * m > 0, 1, np.nan)
        return wins / (n * m), both * precision_in / n, both * precision_out / m

    def risk_area(self, reject: Self) -> np.ndarray:
        size = self.size + reject.size
        harmonic = np.concatenate([[0], np.cumsum(1 / np.arange(1, size.max() + 1))])
        merged = sweeps.merge(*self._ranking, *reject._ranking)
        return sweeps.risks(*merged, self._counts, size, reject.size, harmonic) / size


@kernel(inline=True)
def _mix(state: np.uint64) -> np.uint64:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@kernel()
def _draw(counts: np.ndarray, seed: np.uint64, first: int) -> None:
    """Multinomial counts. One of 256 has a chance below 1/256!, so a byte holds them."""
    n, lanes = counts.shape
    step = np.uint64(0x9E3779B97F4A7C15)
    drawn = np.empty((8, n), np.uint8)  # a lane's counts lie together while it draws, in the cache
    picks = np.empty(1024, np.uint32)
    scale = n / 2.0**53
    for lane in range(0, lanes, 8):
        drawn[:] = 0
        width = min(8, lanes - lane)
        for k in range(width):
            stream, own = _mix(seed + np.uint64(first + lane + k) * step), drawn[k]
            for start in range(0, n, picks.size):
                todo = min(picks.size, n - start)
                for i in range(todo):
                    bits = _mix(stream + np.uint64(start + i) * step) >> np.uint64(11)
                    picks[i] = np.uint32(np.int64(bits) * scale)
                for i in range(todo):
                    own[picks[i]] += np.uint8(1)
        for row in range(n):
            for k in range(width):
                counts[row, np.uint64(lane + k)] = drawn[k, row]


@kernel()
def _running_sums(images: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Row b holds the counts of the first b·_STRIDE scores, and the last row those of all."""
    sums = np.zeros((images.size // _STRIDE + 2, counts.shape[1]), np.uint32)
    for b in range(1, sums.shape[0]):
        sums[b] = sums[b - 1]
        for image in images[(b - 1) * _STRIDE : b * _STRIDE]:
            for lane in range(counts.shape[1]):
                sums[b, lane] += counts[image, lane]
    return sums


@kernel()
def _count_before(
    images: np.ndarray, counts: np.ndarray, sums: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    found = np.empty(ends.size)
    for lane, end in enumerate(ends):
        total = np.int64(sums[end // _STRIDE, lane])
        for position in range(end - end % _STRIDE, end):
            total += counts[images[position], lane]
        found[lane] = total
    return found


@kernel()
def _lowest(
    scores: np.ndarray, images: np.ndarray, counts: np.ndarray, sums: np.ndarray, k: np.ndarray
) -> np.ndarray:
    found = np.full(k.size, np.nan)
    for lane in range(k.size):
        if sums[-1, lane]:
            b, beyond = 0, sums.shape[0] - 1
            while beyond - b > 1:
                middle = (b + beyond) // 2
                b, beyond = (middle, beyond) if sums[middle, lane] < k[lane] else (b, middle)
            position, total = b * _STRIDE - 1, np.int64(sums[b, lane])
            while total < k[lane]:
                position += 1
                total += counts[images[position], lane]
            found[lane] = scores[position]
    return found
