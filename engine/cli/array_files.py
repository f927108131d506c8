"""Reads outputs that were computed elsewhere from files, a piece at a time, and unpickles none."""

import math
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import IO, Any

import numpy as np
import polars as pl

from oodlake.data_manifests.text_files import read_list
from oodlake.errors import ArrayError, OodlakeError, needs_extra, some_of, suggest
from oodlake.store.batches import as_numbers

PIECE_BYTES = 64 << 20


@dataclass(frozen=True)
class Column:
    """An array in a file. `pieces(n)` yields its rows, n at a time."""

    shape: tuple[int, ...]
    pieces: Callable[[int], Iterator[np.ndarray]]

    def whole(self) -> np.ndarray:
        pieces = [as_numbers(piece, "The array") for piece in self.pieces(max(1, self.shape[0]))]
        return np.concatenate(pieces or [np.empty(self.shape)])


def open_column(reference: str, default: str) -> Column:
    """The array `FILE:NAME`. With no NAME, it is the file's only array, or else `default`."""
    file, _, name = (reference, "", "") if Path(reference).exists() else reference.rpartition(":")
    columns = open_columns(Path(file or reference))
    name = name or (next(iter(columns)) if len(columns) == 1 else default)
    if name not in columns:
        raise ArrayError(f"{file} has no array {name!r}. Write FILE:NAME. {suggest(name, columns)}")
    with _readable(Path(file)):
        column = columns[name]()
    if not column.shape:
        raise ArrayError(f"{reference} is a single number, not an array.")
    return Column(column.shape, partial(_checked_pieces, Path(file), column))


def open_columns(file: Path) -> Mapping[str, Callable[[], Column]]:
    """The arrays of a file by name, not yet opened."""
    if not file.is_file():
        raise ArrayError(f"The file {file} does not exist. Check its path.")
    if (reader := _READERS.get(file.suffix.lower())) is None:
        raise ArrayError(f"Cannot import {file}. The known kinds are {some_of(_READERS, 10)}.")
    with _readable(file):
        return reader(file)


def batches(columns: Mapping[str, Column]) -> Iterator[dict[str, Any]]:
    """The columns side by side, for `Store.add_batches`. `scores/X` is entry X of `scores`."""
    if len({column.shape[0] for column in columns.values()}) > 1:
        counts = ", ".join(f"{name} has {column.shape[0]:,}" for name, column in columns.items())
        raise ArrayError(f"The numbers of rows differ: {counts}.")
    n_rows = max(
        1, PIECE_BYTES // max(1, 4 * sum(math.prod(c.shape[1:]) for c in columns.values()))
    )
    for pieces in zip(*(column.pieces(n_rows) for column in columns.values()), strict=True):
        batch: dict[str, Any] = {}
        for name, piece in zip(columns, pieces, strict=True):
            group, _, entry = name.partition("/")
            batch[group] = {**batch.get(group, {}), entry: piece} if entry else piece
        yield batch


def _checked_pieces(file: Path, column: Column, n_rows: int) -> Iterator[np.ndarray]:
    with _readable(file):
        yield from column.pieces(n_rows)


@contextmanager
def _readable(file: Path) -> Iterator[None]:
    try:
        yield
    except OodlakeError:
        raise
    except Exception as error:  # each library has errors of its own for a broken file
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise ArrayError(f"Cannot read {file}: {reason}. Save its arrays again.") from None


def _sliced(array: Any) -> Column:
    def pieces(n_rows: int) -> Iterator[np.ndarray]:
        return (array[start : start + n_rows] for start in range(0, len(array), n_rows))

    return Column(tuple(array.shape), pieces)


def _npy(file: Path) -> dict[str, Callable[[], Column]]:
    return {"": lambda: _sliced(np.lib.format.open_memmap(file, "r"))}


def _npz(file: Path) -> dict[str, Callable[[], Column]]:
    def column(member: str) -> Column:
        with zipfile.ZipFile(file) as archive, archive.open(member) as stream:
            shape, by_columns, dtype = _npy_header(stream)
            if by_columns or dtype.hasobject:  # the first cannot stream, and the second is refused
                stream.seek(0)
                return _sliced(np.lib.format.read_array(stream, allow_pickle=False))

        def pieces(n_rows: int) -> Iterator[np.ndarray]:
            with zipfile.ZipFile(file) as archive, archive.open(member) as stream:
                _npy_header(stream)
                for start in range(0, shape[0], n_rows):
                    size = (min(n_rows, shape[0] - start), *shape[1:])
                    content = stream.read(math.prod(size) * dtype.itemsize)
                    yield np.frombuffer(content, dtype).reshape(size)

        return Column(shape, pieces)

    with zipfile.ZipFile(file) as archive:
        return {name.removesuffix(".npy"): partial(column, name) for name in archive.namelist()}


def _npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)  # type: ignore[no-any-return]
    return np.lib.format.read_array_header_2_0(stream)  # type: ignore[no-any-return]


def _safetensors(file: Path) -> dict[str, Callable[[], Column]]:
    from safetensors import safe_open

    def column(name: str) -> Column:
        tensor = safe_open(file, "numpy").get_slice(name)
        if tensor.get_dtype() == "BF16":  # NumPy has no such type
            with needs_extra("extract", "Importing bfloat16"):
                tensor = safe_open(file, "torch").get_slice(name)
        n = (shape := tuple(tensor.get_shape()))[0]
        return Column(shape, lambda step: (tensor[i : min(i + step, n)] for i in range(0, n, step)))

    return {name: partial(column, name) for name in safe_open(file, "numpy").keys()}  # noqa: SIM118


def _torch(file: Path) -> dict[str, Callable[[], Column]]:
    with needs_extra("extract", "Importing a .pt file"):
        from oodlake.extract.torch_files import load_saved
    saved = load_saved(file)
    held = saved if isinstance(saved, Mapping) else {"": saved}
    return {
        str(name): partial(_sliced, v if hasattr(v, "shape") else np.asarray(v))
        for name, v in held.items()
    }


def _parquet(file: Path) -> dict[str, Callable[[], Column]]:
    import pyarrow.parquet as pq

    def column(names: list[str], is_wide: bool) -> Column:
        def pieces(n_rows: int) -> Iterator[np.ndarray]:
            reader = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for piece in reader.iter_batches(n_rows, columns=names):
                frame = pl.DataFrame(piece)
                yield frame.select(names).to_numpy() if is_wide else _stacked(frame.to_series())

        first = next(pieces(1), np.empty(0))
        return Column((metadata.num_rows, *first.shape[1:]), pieces)

    metadata = pq.read_metadata(file)
    names = metadata.schema.to_arrow_schema().names
    columns: dict[str, Callable[[], Column]] = {n: partial(column, [n], False) for n in names}
    for first in names:  # logit_0, logit_1, ... are one array, `logit`
        if numbered := re.fullmatch(r"(.*?)([_.]?)0", first):
            run = (f"{numbered[1]}{numbered[2]}{index}" for index in count())
            wide = list(takewhile(set(names).__contains__, run))
            columns.setdefault(numbered[1], partial(column, wide, True))
    return columns


def _stacked(cells: pl.Series) -> np.ndarray:
    if cells.dtype == pl.List:
        cells = cells.list.to_array(len(cells[0]))
    return cells.to_numpy()


def _lines(file: Path) -> dict[str, Callable[[], Column]]:
    return {"": lambda: _sliced(np.array(read_list(file), object))}


_READERS: dict[str, Callable[[Path], Mapping[str, Callable[[], Column]]]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".safetensors": _safetensors,
    ".pt": _torch,
    ".pth": _torch,
    ".parquet": _parquet,
    ".txt": _lines,
}
