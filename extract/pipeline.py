"""The one forward loop: decoding, batching and the networks, each stage overlapping the next."""

import math
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from oodlake.data_manifests.description import Geometry
from oodlake.extract.decoders import DecoderProcess, LeftEncoded, Piece, Reader, decode_chunk
from oodlake.extract.device_decoding import decode_on_device
from oodlake.extract.network import Network, blaming
from oodlake.extract.preprocessing import UserReader
from oodlake.extract.records import Batch, Item, Unreadable
from oodlake.extract.runners import Runner, open_runner
from oodlake.metrics.inputs import as_count
from oodlake.metrics.kernels import cores

T = TypeVar("T")
R = TypeVar("R")

_CHUNK_ROWS, _CHUNK_BYTES = 256, 1 << 20
# Threads share the GIL for part of each image, which binds on more cores than this.
_MOST_DECODING_THREADS = 4
# A small set is done before a process could start.
_CHUNKS_BEFORE_PROCESSES = 16
_MOST_WAITING_SHAPES = 16


def forward(
    networks: Sequence[Network],
    items: Iterable[Item],
    *,
    geometry: Geometry | None = None,
    exif: bool = True,
    device: str | None = None,
    workers: int | None = None,
) -> Iterator[Batch | Unreadable]:
    """Runs each item through the networks that it names, and yields the results in any order.

    `workers` is the number of decoding processes; 0 decodes in threads, and None chooses.
    Closing the iterator stops every thread and process.
    """
    if workers is not None:
        as_count(workers, "workers", 0)
    readers = [network.reader(geometry, exif) for network in networks]
    with ExitStack() as stack:
        programs = [network.program for network in networks]
        runner = stack.enter_context(closing(open_runner(device, programs)))
        pieces = stack.enter_context(closing(_decoded(items, readers, exif, workers)))
        batches = _batched(pieces, networks, readers, runner)
        run = partial(_run, networks, readers, runner)
        for results in stack.enter_context(closing(overlapped(run, batches, runner.lanes))):
            yield from results


def overlapped(work: Callable[[T], R], jobs: Iterable[T], threads: int) -> Generator[R, None, None]:
    """`map` on threads, in order, never more than two jobs a thread ahead of its reader."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="oodlake-extract")
    running: deque[Future[R]] = deque()
    try:
        for job in jobs:
            running.append(pool.submit(work, job))
            while running and (len(running) > 2 * threads or running[0].done()):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _decoded(
    items: Iterable[Item], readers: Sequence[Reader], exif: bool, workers: int | None
) -> Generator[Piece | Unreadable, None, None]:
    threads = workers or cores()
    first_in_process: float = 0 if workers else _CHUNKS_BEFORE_PROCESSES
    # A user's function cannot be sent to another process.
    stays_here = os.name != "posix" or any(isinstance(reader, UserReader) for reader in readers)
    if stays_here or workers == 0 or (workers is None and threads <= _MOST_DECODING_THREADS):
        first_in_process = math.inf
    processes: dict[int, DecoderProcess] = {}

    def decode(numbered: tuple[int, list[Item]]) -> list[Piece | Unreadable]:
        number, chunk = numbered
        if number < first_in_process or isinstance(chunk[0].image, np.ndarray):
            return decode_chunk(chunk, readers, exif)
        if (thread := threading.get_ident()) not in processes:
            processes[thread] = DecoderProcess()
        return processes[thread].decode_chunk(chunk, readers, exif)

    try:
        with closing(overlapped(decode, enumerate(_chunks(items)), threads)) as chunks:
            for chunk in chunks:
                yield from chunk
    finally:
        for process in processes.values():
            process.close()


def _chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += item.image.size if isinstance(item.image, np.ndarray) else len(item.image)
        if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


#: Pieces of one network and shape, and the number of rows to pad them to.
_Job = tuple[list[Piece], int]


def _batched(
    pieces: Iterable[Piece | Unreadable],
    networks: Sequence[Network],
    readers: Sequence[Reader],
    runner: Runner,
) -> Iterator[_Job | Unreadable]:
    """Cuts and joins pieces into full batches, without copying their pixels."""
    waiting: dict[tuple[int, tuple[int, ...]], list[Piece]] = defaultdict(list)
    sizes: dict[tuple[int, tuple[int, ...]], int] = {}
    for piece in pieces:
        if isinstance(piece, Unreadable):
            yield piece
            continue
        index, rows, inputs = piece
        key = index, _input_shape(inputs, readers[index])
        if key not in sizes:
            sizes[key] = runner.batch_size(networks[index].program, key[1])
        while len(rows):
            room = sizes[key] - sum(len(held.rows) for held in waiting[key])
            waiting[key].append(Piece(index, rows[:room], inputs[:room]))
            if len(rows) >= room:
                yield waiting.pop(key), sizes[key]
            rows, inputs = rows[room:], inputs[room:]
        if len(waiting) > _MOST_WAITING_SHAPES * len(networks):
            yield waiting.pop(next(iter(waiting))), 0
    # Kernels round differently at another batch size, so a short batch is padded: then an image's
    # outputs do not depend on where a job began or ended. Many shapes would make that costly.
    for key, held in waiting.items():
        yield held, sizes[key] if len(sizes) <= len(networks) else 0


def _input_shape(inputs: np.ndarray, reader: Reader) -> tuple[int, ...]:
    if isinstance(reader, LeftEncoded):
        return (*(reader.framing.size or ()), 1 if reader.framing.grey else 3)
    return inputs.shape[1:]


def _run(
    networks: Sequence[Network], readers: Sequence[Reader], runner: Runner, job: _Job | Unreadable
) -> list[Batch | Unreadable]:
    if isinstance(job, Unreadable):
        return [job]
    pieces, size = job
    index, reader = pieces[0].network, readers[pieces[0].network]
    program = networks[index].program
    rows = np.concatenate([piece.rows for piece in pieces])
    parts = [piece.inputs for piece in pieces]
    shape = (max(size, len(rows)), *_input_shape(parts[0], reader))
    failures: dict[int, str] = {}
    with blaming(networks[index].name), runner.lane() as device:
        if isinstance(reader, LeftEncoded):
            inputs = torch.zeros(shape, dtype=torch.uint8, device=device)
            failures = decode_on_device(np.concatenate(parts).tolist(), reader, inputs)
        else:
            inputs = runner.empty(shape, torch.uint8 if program.takes_pixels else torch.float32)
            np.concatenate(parts, out=inputs.numpy()[: len(rows)])
            inputs[len(rows) :] = inputs[0]
        outputs = runner.run(program, inputs, device)
    kept = np.delete(np.arange(len(rows)), list(failures))
    results: list[Any] = [Unreadable(int(rows[at]), reason) for at, reason in failures.items()]
    if len(kept):
        arrays = {name: array.numpy()[kept] for name, array in outputs.items()}
        results.append(Batch(index, rows[kept], arrays))
    return results
