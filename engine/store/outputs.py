"""One model's outputs on one data set: where each row lies, and how rows are read in blocks."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from oodlake.store import shards as sharding
from oodlake.store.files import fingerprint
from oodlake.store.shards import Shard


@dataclass(frozen=True)
class Placement:
    """Row i lies at `offsets[i]` in `shards[shard_of[i]]`."""

    shards: Sequence[Shard]
    shard_of: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of_all(cls, shards: Sequence[Shard]) -> Self:
        """Every row of the shards, in order."""
        sizes = np.array([shard.n_rows for shard in shards], np.int32)
        shard_of = np.repeat(np.arange(len(shards), dtype=np.int32), sizes)
        offsets = np.arange(len(shard_of)) - (np.cumsum(sizes) - sizes)[shard_of]
        return cls(shards, shard_of, offsets.astype(np.int32))

    def __len__(self) -> int:
        return len(self.offsets)

    @cached_property
    def digest(self) -> str:
        """Stands for the rows' values, since a shard never changes."""
        return fingerprint([s.folder.name for s in self.shards], self.shard_of, self.offsets)

    @property
    def widths(self) -> dict[str, int]:
        return {name: array["width"] for name, array in self.shards[0].arrays.items()}

    def take(self, rows: np.ndarray) -> Self:
        shard_of = self.shard_of[rows]
        used = np.bincount(shard_of, minlength=len(self.shards)) > 0
        renumbered = (np.cumsum(used, dtype=np.int32) - 1)[shard_of]
        shards = [self.shards[i] for i in np.flatnonzero(used).tolist()]
        return type(self)(shards, renumbered, self.offsets[rows])

    def blocks(self) -> list[np.ndarray]:
        """Groups of rows such that each shard is read once; small shards share a block."""
        order = np.lexsort((self.offsets, self.shard_of))
        counts = np.bincount(self.shard_of)
        cuts, start, held = [], 0, 0
        for shard, count in zip(self.shards, counts, strict=True):
            size = shard.size * int(count) // shard.n_rows
            if held and held + size > sharding.SHARD_BYTES // 2:
                cuts.append(start)
                held = 0
            start, held = start + count, held + size
        return np.split(order, cuts)

    def read(self, name: str) -> np.ndarray:
        """These rows of one array; no copy is made of consecutive rows of one shard."""
        if len(self.shards) == 1:
            values, first = self.shards[0].read(name), self.offsets[0]
            is_run = np.array_equal(self.offsets, np.arange(first, first + len(self)))
            return values[first : first + len(self)] if is_run else values[self.offsets]
        dtype = np.result_type(*{shard.arrays[name]["dtype"] for shard in self.shards})
        gathered = np.empty((len(self), self.widths[name]), dtype)
        order = np.argsort(self.shard_of, kind="stable")
        by_shard = np.split(order, np.cumsum(np.bincount(self.shard_of))[:-1])

        def gather(index: int) -> None:
            rows = by_shard[index]
            gathered[rows] = self.shards[index].read(name)[self.offsets[rows]]

        self.shards[0].folder.each(gather, range(len(self.shards)))
        return gathered


class Block(Mapping[str, np.ndarray]):
    """The arrays of some rows. Each is read on first use, so a detector pays for what it needs."""

    def __init__(self, placement: Placement, given: Mapping[str, np.ndarray] | None = None) -> None:
        self._placement, self._given = placement, dict(given or {})
        self._lock = threading.Lock()
        self._names = [*placement.widths, *self._given]
        self.loaded: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self._given:
            return self._given[name]
        with self._lock:
            if name not in self.loaded:
                self.loaded[name] = self._placement.read(name)
            return self.loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def read_ahead(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yields the blocks, while a thread fetches those arrays of the next that the last one used."""
    upcoming = iter(blocks)
    current, used = next(upcoming, None), list[str]()
    with ThreadPoolExecutor(1) as reader:
        while current is not None:
            following = next(upcoming, None)
            if following is not None:
                for name in used:
                    reader.submit(following.get, name)  # a failure shows again at the real read
            yield current
            used = list(current.loaded)
            current = following


@dataclass(frozen=True)
class Outputs:
    """`rows` has each row's `key`, `label` and `digest`, in the data set's order."""

    rows: pl.DataFrame
    placement: Placement
    #: The digest of the whole stored set, under which its fits and scores are cached.
    home: str
    #: Whether `digest` is of an image's bytes. For imports it is of the row's outputs.
    from_images: bool
    #: The set's own resize and crop, if it has any.
    geometry: dict[str, Any] | None = None
    #: For a set that is given by name alone, how its study read its labels.
    labelling: dict[str, Any] = field(default_factory=dict)

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, rows=self.rows[rows], placement=self.placement.take(rows))
