"""Banks: a vector for every fit row, kept on `scratch`, and the scans of rows against them."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from oodlake.metrics.detectors.base import Detector
from oodlake.metrics.detectors.fitting import Batch, FitSet, Statistic
from oodlake.metrics.detectors.numeric.products import (
    PANEL,
    pack_into,
    packed_shape,
    product,
    product_type,
)
from oodlake.metrics.detectors.numeric.vectors import address, for_kernel
from oodlake.metrics.detectors.rows import Rows
from oodlake.metrics.kernels import kernel, parallel_map

_SLAB_VALUES = 1 << 17  # of the products at a time, which then stay in cache
_RUN = 64  # values tested together for whether any of them matters


class Bank(Statistic):
    """The `count` vectors that a function gives for the fit rows, packed."""

    def __init__(
        self, data: FitSet, vectors: Callable[[Rows], np.ndarray], count: int, *reads: str
    ) -> None:
        self.data, self.vectors, self.count, self.reads = data, vectors, count, reads
        self.packed = np.empty(0)
        self.filled = 0

    def add(self, batch: Batch) -> None:
        parts = batch.map(self.vectors)
        if not self.packed.size:
            width = parts[0].shape[1]
            self.packed = self.data.scratch(packed_shape(self.count, width), product_type(width))
            self.packed[-1] = 0
        starts = np.cumsum([self.filled, *map(len, parts)])
        parallel_map(lambda job: pack_into(self.packed, *job), zip(starts, parts, strict=False))
        self.filled = int(starts[-1])

    def result(self) -> np.ndarray:
        return self.packed


def slabs(rows: np.ndarray, bank: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """The products of the rows with the bank, a few of its panels at a time."""
    step = max(_SLAB_VALUES // (len(rows) * PANEL), 1)
    for first in range(0, len(bank), step):
        panels = slice(first, first + step)
        yield panels, product(rows, bank[panels])


class Reader(Protocol):
    def see(self, panels: slice, products: np.ndarray) -> None: ...


class Largest:
    """Each row's k largest values of `gain[row] · product · scale[entry] + offset[entry]`."""

    def __init__(self, k: int, gain: np.ndarray, scale: np.ndarray, offset: np.ndarray) -> None:
        self._terms = tuple(map(for_kernel, (gain, scale, offset)))
        self.values = np.full((len(gain), k), -np.inf)  # a heap: the least comes first
        self.entries = np.zeros((len(gain), k), np.int64)

    def see(self, panels: slice, products: np.ndarray) -> None:
        _keep_largest(products, panels.start * PANEL, *self._terms, self.values, self.entries)


class BankDetector(Detector):
    """Compares ĥ with `state["bank"]`. Those scored together scan a bank that they share once."""

    def reader(self, rows: Rows) -> Reader:
        raise NotImplementedError

    def scanned(self, rows: Rows) -> Any:
        """This detector's reader, after it has seen the whole bank."""
        bank = self.state["bank"]
        readers: dict[int, Reader] = rows.whole_memo("bank readers", dict)
        if id(self) not in readers:
            sharing = {
                id(detector): detector.reader(rows.restricted(None))
                for detector in (self, *rows.scored_by)
                if isinstance(detector, BankDetector)
                and address(detector.state["bank"]) == address(bank)
            }
            scan(rows, bank, list(sharing.values()))
            readers |= sharing
        return readers[id(self)]


def scan(rows: Rows, bank: np.ndarray, readers: list[Reader]) -> None:
    for panels, products in slabs(rows.unit_features, bank):
        for reader in readers:
            reader.see(panels, products)


@kernel()
def _keep_largest(
    products: np.ndarray,
    first: int,
    gain: np.ndarray,
    scale: np.ndarray,
    offset: np.ndarray,
    values: np.ndarray,
    entries: np.ndarray,
) -> None:
    count, k = min(products.shape[1], len(scale) - first), values.shape[1]
    run = np.empty(_RUN)
    for i in range(len(products)):
        for start in range(0, count, _RUN):
            length, least, above = min(_RUN, count - start), values[i, 0], 0
            for j in range(length):
                entry = np.uint64(first + start + j)
                run[j] = gain[i] * products[i, np.uint64(start + j)] * scale[entry] + offset[entry]
                above += run[j] > least
            j = -1
            while above:
                j += 1
                if run[j] <= least:
                    continue
                above -= 1
                if run[j] > values[i, 0]:  # it replaces the heap's root, and sinks to its place
                    place, child = 0, 1
                    while child < k:
                        child += child + 1 < k and values[i, child + 1] < values[i, child]
                        if values[i, child] >= run[j]:
                            break
                        values[i, place], entries[i, place] = values[i, child], entries[i, child]
                        place, child = child, 2 * child + 1
                    values[i, place], entries[i, place] = run[j], first + start + j
