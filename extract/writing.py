"""Gathers a network's batches into shards, which a thread writes behind the forward pass."""

import time
from concurrent.futures import Executor, Future
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from oodlake.errors import ModelError
from oodlake.store.batches import first_non_finite_row
from oodlake.store.pools import Pool
from oodlake.store.shards import rows_per_shard

if TYPE_CHECKING:
    from oodlake.extract import Batch, Network

#: On a slow device a shard is closed after this long, which bounds what a kill can lose.
SHARD_SECONDS = 15.0


class ShardWriter:
    def __init__(
        self, network: "Network", pool: Pool, rows: pl.DataFrame, dataset: str, thread: Executor
    ) -> None:
        """`rows` has the `key` and `digest` of the images that batches refer to by position."""
        self._network, self._pool, self._rows, self._thread = network, pool, rows, thread
        self._dataset = dataset
        self._limit = rows_per_shard(4 * sum(network.widths.values()))
        self._held: list[Batch] = []
        self._n_held, self._since = 0, time.monotonic()
        self._writing: Future[None] | None = None

    def add(self, batch: "Batch") -> None:
        for name, values in batch.arrays.items():
            if (row := first_non_finite_row(values)) is not None:
                raise ModelError(
                    f"Model {self._network.name!r} gave NaN or infinite {name} for "
                    f"{self._rows['key'][int(batch.rows[row])]} of {self._dataset!r}. Check its "
                    "weights, preprocessing and precision."
                )
        self._held.append(batch)
        self._n_held += len(batch.rows)
        if self._n_held >= self._limit or time.monotonic() - self._since >= SHARD_SECONDS:
            self._start_writing()

    def close(self) -> None:
        """Commits what is in hand."""
        self._start_writing()
        self._wait()

    def _start_writing(self) -> None:
        self._wait()  # at most one shard is in flight, so a slow disk cannot fill the memory
        held, self._held, self._n_held, self._since = self._held, [], 0, time.monotonic()
        if held:
            self._writing = self._thread.submit(self._write, held)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, batches: list["Batch"]) -> None:
        rows = np.concatenate([batch.rows for batch in batches])
        order = np.argsort(rows)  # in the set's order, a shard is later read with no copy
        arrays = {
            name: np.concatenate([batch.arrays[name] for batch in batches])[order]
            for name in batches[0].arrays
        }
        self._pool.add(arrays, self._rows[rows[order]].select("key", "digest"), self._network.head)
