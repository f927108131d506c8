"""Runs batches on the CPU or on GPUs, several at once."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np
import torch
from torch import Tensor

from oodlake.errors import ModelError
from oodlake.extract.program import Arrays, Program, Replica


class Runner(ABC):
    """Serves `lanes` threads. It holds the replicas for one pass over a data set."""

    lanes: int
    #: The input values in a batch, and the most rows, unless the study or memory says less.
    batch_values: int
    batch_rows: int

    def batch_size(self, program: Program, shape: tuple[int, ...]) -> int:
        """Depends on no timing, so that a run repeats to the last bit."""
        fitting = max(1, self.batch_values // int(np.prod(shape)))
        rows = min(1 << (fitting.bit_length() - 1), self.batch_rows)
        return min(rows, program.model.batch_size or rows)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Host memory for a batch."""
        return torch.empty(shape, dtype=dtype)

    @abstractmethod
    @contextmanager
    def lane(self) -> Iterator[torch.device]:
        """Readies this thread for one batch, and gives the device that will run it."""

    @abstractmethod
    def run(self, program: Program, inputs: Tensor, device: torch.device) -> Arrays:
        """The outputs, on the host. Call it within `lane`."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Undoes any change to torch's settings."""


class CpuRunner(Runner):
    """One single-threaded replica a core, on batches that stay in its cache."""

    batch_values = 4 * 224 * 224 * 3
    batch_rows = 256

    def __init__(self) -> None:
        self.lanes = torch.get_num_threads()
        self._idle: dict[Program, SimpleQueue[Replica]] = defaultdict(SimpleQueue)
        self._made: dict[Program, int] = defaultdict(int)
        self._lock = threading.Lock()

    @contextmanager
    def lane(self) -> Iterator[torch.device]:
        if torch.get_num_threads() != 1:  # with OpenMP, each thread has its own count
            torch.set_num_threads(1)
        yield torch.device("cpu")

    def run(self, program: Program, inputs: Tensor, device: torch.device) -> Arrays:
        with self._lock:
            idle = self._idle[program]
            if idle.empty() and self._made[program] < self.lanes:
                replica = program.replica(device)
                self._made[program] += self.lanes if program.is_original(replica) else 1
            else:
                replica = None
        replica = replica or idle.get()
        try:
            if program.is_original(replica):
                torch.set_num_threads(self.lanes)
            return program.run(replica, inputs)
        finally:
            idle.put(replica)

    def close(self) -> None:
        torch.set_num_threads(self.lanes)  # new threads start from the last count that was set


def open_runner(device: str | None, programs: Sequence[Program]) -> Runner:
    """`device` is "cpu", "cuda" for every visible GPU, or "cuda:N". None takes GPUs if any."""
    kind, _, index = (device or ("cuda" if torch.cuda.is_available() else "cpu")).partition(":")
    if kind == "cpu":
        return CpuRunner()
    if kind != "cuda" or not (index.isdigit() or not index):
        raise ModelError(f"The device must be cpu, cuda or cuda:N, not {device!r}.")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= count:
        raise ModelError(f"There is no device {device}: torch sees {count} GPUs. Use cpu.")
    from oodlake.extract.cuda import CudaRunner

    return CudaRunner([int(index)] if index else range(count), programs)
