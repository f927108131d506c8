"""The fit set as a stream, and the passes over it that detectors share.

A fit is a generator. It yields a list of needs, each `(Statistic subclass, *arguments)`, and gets
their values back. All fits advance in step, so one pass serves whatever they need at that step,
and equal needs are met once.
"""

from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.rows import Head, Memo, Rows
from oodlake.metrics.kernels import parallel_map, serial_blas

T = TypeVar("T")
State = dict[str, np.ndarray]
Need = tuple[Any, ...]
Steps = Generator[Sequence[Need], Sequence[Any], T]

MEMORY_LIMIT = 2**31  # bytes of one detector's statistics; banks go to `scratch` instead
SMALL_WIDTH = 384  # up to this, our own threads share out the matrix products
_BATCH_VALUES = 1 << 24


class FitSet:
    """Blocks of rows that can be read again, and what has been computed from them.

    `names` are the arrays in each block. `scratch(shape, dtype)` allocates banks, which may exceed
    memory. `held_out` has the tune sets by role. `widths` spare a read.
    """

    def __init__(
        self,
        blocks: Callable[[], Iterable[Rows]],
        n_rows: int,
        head: Head,
        *,
        names: Collection[str],
        scratch: Callable[[Any, Any], np.ndarray] = np.empty,
        held_out: Mapping[str, Sequence["FitSet"]] | None = None,
        widths: Mapping[str, int] | None = None,
    ) -> None:
        self.blocks, self.n_rows, self.head, self.names = blocks, n_rows, head, names
        self.scratch, self.held_out = scratch, held_out or {}
        self.memo, self._widths = Memo(), dict(widths or {})
        self._known: dict[Need, Any] = {}

    def width(self, name: str) -> int:
        """The columns of the named array."""
        if name not in self._widths:
            self._widths[name] = next(iter(self.blocks())).widest([name])
        return self._widths[name]

    @property
    def n_classes(self) -> int:
        weight = self.head.weight
        return self.head.n_classes(self.width("logits") if weight is None else len(weight))

    def labels(self) -> np.ndarray:
        """Every row's label. No other array is read for it."""
        return self.memo("labels", lambda: np.concatenate([r.labels.copy() for r in self.blocks()]))

    def run(self, fits: Sequence[Steps[State]]) -> list[State | DetectorError]:
        """Each fit's state, or the reason why it cannot be had."""
        is_small = (
            self.n_rows and "features" in self.names and self.width("features") <= SMALL_WIDTH
        )
        with serial_blas() if is_small else nullcontext():
            return self._run(fits)

    def _run(self, fits: Sequence[Steps[State]]) -> list[State | DetectorError]:
        outcomes: dict[int, State | DetectorError] = {}
        waiting: dict[int, Sequence[Need] | None] = dict.fromkeys(range(len(fits)))
        while waiting:
            for number in list(waiting):
                try:
                    waiting[number] = self._advance(fits[number], waiting[number])
                except StopIteration as finished:
                    outcomes[number] = finished.value
                except DetectorError as error:
                    outcomes[number] = error
            waiting = {n: needs for n, needs in waiting.items() if n not in outcomes}
            self._gather([need for needs in waiting.values() for need in needs or ()])
        return [outcomes[number] for number in range(len(fits))]

    def _advance(self, fit: Steps[State], needs: Sequence[Need] | None) -> Sequence[Need]:
        """Runs a fit until it needs something that is not known yet."""
        needs = next(fit) if needs is None else needs
        while all(need in self._known for need in needs):
            values = [self._known[need] for need in needs]
            for value in values:
                if isinstance(value, DetectorError):
                    raise value
            needs = fit.send(values)
        return needs

    def _gather(self, needs: Sequence[Need]) -> None:
        gathering: dict[Need, Statistic] = {}

        def attempt(need: Need, step: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return step(*arguments)
            except DetectorError as error:  # it fails the fits that need it, and no others
                self._known[need] = error
                gathering.pop(need, None)
                return None

        for need in dict.fromkeys(needs):
            if need not in self._known and (statistic := attempt(need, need[0], self, *need[1:])):
                gathering[need] = statistic
        if not gathering:
            return
        names = {name for statistic in gathering.values() for name in statistic.reads}
        for block in self.blocks():
            size = max(1, _BATCH_VALUES // block.widest(names))
            for start in range(0, len(block), size):
                batch = Batch(block.part(start, start + size), names)
                for need, statistic in list(gathering.items()):
                    attempt(need, statistic.add, batch)
        while gathering:
            need, statistic = gathering.popitem()
            self._known[need] = statistic.result()


class Batch:
    """Some fit rows, and the same rows as chunks for the threads."""

    def __init__(self, rows: Rows, names: Collection[str]) -> None:
        self.rows = rows
        self.chunks = [rows.part(*span) for span in rows.spans(names)]

    def map(self, function: Callable[[Rows], T]) -> list[T]:
        return parallel_map(function, self.chunks)


class Statistic:
    """Something that one pass accumulates. The constructor takes the fit set and the arguments."""

    reads: Sequence[str]

    def add(self, batch: Batch) -> None:
        raise NotImplementedError

    def result(self) -> Any:
        return self


class PerRow(Statistic):
    """A function's value, or few values, for every fit row."""

    def __init__(self, data: FitSet, function: Callable[[Rows], np.ndarray], *reads: str) -> None:
        self.function, self.reads = function, reads
        self.parts: list[np.ndarray] = []

    def add(self, batch: Batch) -> None:
        # A copy, since a view would keep the block's file open.
        self.parts.append(np.concatenate(batch.map(self.function)))

    def result(self) -> np.ndarray:
        return np.concatenate(self.parts)


def require_memory(n_bytes: int, what: str, remedy: str) -> None:
    if n_bytes > MEMORY_LIMIT:
        raise DetectorError(
            f"{what} would take {n_bytes / 2**30:,.1f} GiB, past the limit of "
            f"{MEMORY_LIMIT / 2**30:g} GiB. {remedy}"
        )
