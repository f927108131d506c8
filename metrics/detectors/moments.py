"""Means and covariances of the fit set, accumulated in one pass."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from oodlake.metrics.detectors.fitting import SMALL_WIDTH, Batch, FitSet, Statistic, require_memory
from oodlake.metrics.detectors.numeric.products import product_type
from oodlake.metrics.detectors.numeric.vectors import for_kernel, subtract, unit
from oodlake.metrics.detectors.rows import Rows
from oodlake.metrics.kernels import cores, kernel, parallel_map

_SCATTER_ROWS = 8192  # multiplied at a time; their products are then added up in float64
_ROWS_A_COLUMN = 8  # with fewer, a covariance is too near singular for float32
_FEW_ROWS = 16384  # and with fewer than these, float32 saves little time


@dataclass(frozen=True)
class Source:
    """Rows to take statistics of: the named array, as it is or scaled to unit length."""

    name: str = "features"
    is_unit: bool = False

    def of(self, rows: Rows) -> np.ndarray:
        if self.name == "logits":
            return rows.logits
        if self.is_unit:
            return rows.whole_memo(self, lambda: unit(rows[self.name], np.float64))
        return rows[self.name]


FEATURES, UNIT_FEATURES = Source(), Source(is_unit=True)


def label(rows: Rows) -> np.ndarray:
    return rows.labels


def one_group(rows: Rows) -> np.ndarray:
    return np.zeros(len(rows), np.int64)


class Means(Statistic):
    """The count and the mean of each group of rows: by default all rows, or else by `group`."""

    def __init__(
        self,
        data: FitSet,
        source: Source,
        group: Callable[[Rows], np.ndarray] = one_group,
        *group_reads: str,
    ) -> None:
        self.source, self.group, self.reads = source, group, (source.name, *group_reads)
        self.counts = np.zeros(0, np.int64)
        self.means = np.zeros((0, 0))

    def add(self, batch: Batch) -> None:
        parts = batch.map(lambda rows: (self.source.of(rows), self.group(rows)))
        counts = np.bincount(np.concatenate([groups for _, groups in parts]))
        width = parts[0][0].shape[1]
        if len(counts) > len(self.counts):
            self._grow(len(counts), width)
        self.counts[: len(counts)] += counts
        parts = [(for_kernel(values), for_kernel(groups)) for values, groups in parts]
        if len(parts) * len(self.means) < len(batch.rows) / 8:  # few groups: sums for each chunk
            self.means += sum(parallel_map(lambda part: self._sums(*part), parts))
        else:  # many: each thread owns some of them
            parallel_map(lambda owner: self._add_owned(parts, owner), range(cores()))

    def _grow(self, groups: int, width: int) -> None:
        what = f"The means of {groups:,} classes in {width:,} dimensions"
        require_memory(8 * groups * width, what, "Use another detector.")
        more = max(groups - len(self.counts), len(self.counts) // 8)  # classes may come in order
        self.counts = np.pad(self.counts, (0, more))
        self.means = np.pad(self.means.reshape(len(self.means), width), ((0, more), (0, 0)))

    def _sums(self, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
        sums = np.zeros_like(self.means)
        _add_by_group(values, groups, sums, 0, 1)
        return sums

    def _add_owned(self, parts: list[tuple[np.ndarray, np.ndarray]], owner: int) -> None:
        for values, groups in parts:
            _add_by_group(values, groups, self.means, owner, cores())

    def result(self) -> "Means":
        self.means /= np.maximum(self.counts, 1)[:, None]
        return self

    @property
    def present(self) -> np.ndarray:
        """The means of the groups that have rows."""
        return self.means[self.counts > 0]

    @property
    def overall(self) -> np.ndarray:
        return np.einsum("k,kd->d", self.counts / self.counts.sum(), self.means)


def class_means(source: Source = FEATURES) -> tuple[object, ...]:
    """The need for the means by label."""
    return Means, source, label, "labels"


class Covariance(Statistic):
    """The mean, and the covariance over N.

    A large fit set is multiplied in float32, at twice the speed, and `is_exact` is then false. A
    detector that finds the result too near singular for that asks again with `exact`.
    """

    def __init__(self, data: FitSet, source: Source, exact: bool) -> None:
        self.source, self.reads, self.n_rows = source, (source.name,), data.n_rows
        width = data.width(source.name)
        what = f"The decomposed covariance of {width:,} features"
        require_memory(32 * width**2, what, "Use another detector.")
        dtype = product_type(width, exact or data.n_rows < max(_ROWS_A_COLUMN * width, _FEW_ROWS))
        self.is_exact = dtype is np.float64
        self.matrix, self.mean = np.zeros((width, width)), np.zeros(width)
        self._shift: np.ndarray | None = None  # near the mean, so that the sums do not cancel
        self._waiting = np.empty((min(_SCATTER_ROWS, data.n_rows), width), dtype)
        self._filled = 0

    def add(self, batch: Batch) -> None:
        parts = batch.map(self.source.of)
        if self._shift is None:
            self._shift = parts[0][:1024].mean(axis=0, dtype=np.float64)
        jobs = []
        for values in parts:
            while len(values):
                room = self._waiting[self._filled :][: len(values)]
                jobs.append((values[: len(room)], room))
                values, self._filled = values[len(room) :], self._filled + len(room)
                if self._filled == len(self._waiting):
                    self._centre(jobs)
                    self._multiply()
        self._centre(jobs)

    def _centre(self, jobs: list[tuple[np.ndarray, np.ndarray]]) -> None:
        def centre(job: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
            assert self._shift is not None
            sums = np.zeros((1, len(self._shift)))
            centred = for_kernel(subtract(job[0], self._shift, job[1]))
            _add_by_group(centred, for_kernel(np.zeros(len(centred), np.int64)), sums, 0, 1)
            return sums[0]

        self.mean += sum(parallel_map(centre, jobs))
        jobs.clear()

    def _multiply(self) -> None:
        rows = self._waiting[: self._filled]
        # In both products NumPy sees the symmetry, and calls syrk.
        if rows.shape[1] > SMALL_WIDTH:
            self.matrix += rows.T @ rows
        else:
            self.matrix += sum(parallel_map(lambda x: x.T @ x, np.array_split(rows, cores())))
        self._filled = 0

    def result(self) -> "Covariance":
        if self._filled:
            self._multiply()
        del self._waiting
        self.mean /= self.n_rows
        self.matrix /= self.n_rows
        self.matrix -= np.outer(self.mean, self.mean)
        assert self._shift is not None
        self.mean += self._shift
        return self


@kernel()
def _add_by_group(
    values: np.ndarray, groups: np.ndarray, sums: np.ndarray, owner: int, owners: int
) -> None:
    for i in range(len(values)):
        if groups[i] % owners == owner:
            total = sums[groups[i]]
            for j in range(values.shape[1]):
                total[j] += values[i, j]
