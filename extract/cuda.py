"""Runs batches on GPUs. `Tenant` makes no CUDA call, so that it can be tested anywhere."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

import torch
from torch import Tensor

from oodlake.errors import ModelError
from oodlake.extract.program import Arrays, Program, Replica
from oodlake.extract.runners import Runner
from oodlake.extract.tapping import move

# While one lane's batch runs, the next is being copied in and the last is being handed over.
_LANES_PER_GPU = 3


class Tenant:
    """The replicas on one device, and the way to share its memory among them."""

    def __init__(self, device: torch.device, memory: int) -> None:
        self.device = device
        self._weight_budget = memory // 2
        self.replicas: dict[Program, Replica] = {}

    def run(self, program: Program, inputs: Tensor) -> Arrays:
        """Out of memory, it halves the batch; at one row, it sends the other networks away."""
        shape = tuple(inputs.shape[1:])
        while True:
            rows = min(len(inputs), program.row_limits.get(shape, len(inputs)))
            try:
                return self._run_in_parts(program, inputs, rows)
            except torch.OutOfMemoryError:
                pass  # leaving this block frees the tensors that the traceback holds
            if rows > 1 and program in self.replicas:
                program.row_limits[shape] = rows // 2
            elif others := [other for other in self.replicas if other is not program]:
                for other in others:
                    self.evict(other)
                program.row_limits.pop(shape, None)
            else:
                raise ModelError(
                    f"it does not fit in the memory of {self.device}, even one image at a time. "
                    "Use a GPU with more free memory, or the CPU."
                )

    def evict(self, program: Program) -> None:
        if program.is_original(replica := self.replicas.pop(program)):
            move(replica.fast, program.home)

    def _run_in_parts(self, program: Program, inputs: Tensor, rows: int) -> Arrays:
        if program not in self.replicas:
            # Networks take turns, so the one that ran last is needed latest.
            while self.replicas and self._weight_budget < sum(
                held.weight_bytes for held in (*self.replicas, program)
            ):
                self.evict(next(reversed(self.replicas)))
            self.replicas[program] = program.replica(self.device)
        parts = [program.run(self.replicas[program], part) for part in inputs.split(rows)]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class _Gpu:
    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        self.tenant = Tenant(self.device, torch.cuda.mem_get_info(index)[0])
        self.launching = threading.Lock()

    def execute(self, program: Program, inputs: Tensor) -> Arrays:
        """The current stream is the lane's own, for copying. Networks run on the default one."""
        copying, computing = torch.cuda.current_stream(), torch.cuda.default_stream()
        inputs = inputs.to(self.device, non_blocking=True)
        inputs.record_stream(computing)
        with self.launching, torch.cuda.stream(computing):
            computing.wait_stream(copying)
            arrays = self.tenant.run(program, inputs)
            # A non-blocking copy to the host lands in pinned memory.
            on_host = {name: array.to("cpu", non_blocking=True) for name, array in arrays.items()}
            done = computing.record_event(torch.cuda.Event(blocking=True))
        done.synchronize()
        return on_host


class CudaRunner(Runner):
    """Each batch goes to the GPU that was free first."""

    batch_values = 256 * 224 * 224 * 3
    batch_rows = 2048

    def __init__(self, indices: Iterable[int], programs: Sequence[Program]) -> None:
        chosen = list(indices)
        if len(chosen) > 1 and not all(program.can_replicate for program in programs):
            chosen = chosen[:1]
        self._gpus = {index: _Gpu(index) for index in chosen}
        self._free: SimpleQueue[torch.cuda.Stream] = SimpleQueue()
        for index in chosen * _LANES_PER_GPU:
            self._free.put(torch.cuda.Stream(index))
        self.lanes = self._free.qsize()

    def batch_size(self, program: Program, shape: tuple[int, ...]) -> int:
        return program.model.batch_size or super().batch_size(program, shape)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    @contextmanager
    def lane(self) -> Iterator[torch.device]:
        stream = self._free.get()
        try:
            with torch.cuda.device(stream.device), torch.cuda.stream(stream):
                yield stream.device
        finally:
            self._free.put(stream)

    def run(self, program: Program, inputs: Tensor, device: torch.device) -> Arrays:
        return self._gpus[device.index].execute(program, inputs)

    def close(self) -> None:
        for gpu in self._gpus.values():
            for program in list(gpu.tenant.replicas):
                gpu.tenant.evict(program)
