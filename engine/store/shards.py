"""One shard: a Zarr v3 array of one chunk for each kind of output, and a Parquet file of rows.

A shard is written into a folder of its own and never changed. It exists only once a commit record
names it, since Zarr readers take a missing chunk for zeros.
"""

import io
import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote

import numpy as np
import polars as pl

from oodlake.data_manifests.locations import Location
from oodlake.errors import DamagedError
from oodlake.store import files

SHARD_BYTES = 64 << 20
ROWS_FILE = "rows.parquet"


@dataclass(frozen=True)
class Shard:
    """What a commit record says of a shard, and checked reads of it."""

    folder: Location
    n_rows: int
    rows_checksum: int
    #: array name -> {"width", "dtype", "checksum"}
    arrays: dict[str, dict[str, Any]]

    @classmethod
    def from_record(cls, parent: Location, record: Mapping[str, Any]) -> Self:
        folder = parent / f"shards/{record['id']}"
        return cls(folder, record["n_rows"], record["rows_checksum"], record["arrays"])

    def to_record(self) -> dict[str, Any]:
        fields = {"n_rows": self.n_rows, "rows_checksum": self.rows_checksum}
        return {"id": self.folder.name, **fields, "arrays": self.arrays}

    def n_bytes(self, name: str) -> int:
        array = self.arrays[name]
        return int(self.n_rows * array["width"] * np.dtype(array["dtype"]).itemsize)

    @property
    def size(self) -> int:
        return sum(map(self.n_bytes, self.arrays))

    def read(self, name: str) -> np.ndarray:
        """One array, checked and read-only; on a disk it is a memory map."""
        array, chunk = self.arrays[name], _array_folder(self.folder, name) / "c/0/0"
        with self._named_on_damage():
            content, checksum = files.view_checksummed(chunk)
            if checksum != array["checksum"] or len(content) != self.n_bytes(name):
                raise DamagedError(f"{chunk} is not the chunk that was committed.")
        return np.frombuffer(content, array["dtype"]).reshape(self.n_rows, array["width"])

    def rows_bytes(self) -> bytes:
        with self._named_on_damage():
            content = files.view_stored(self.folder / ROWS_FILE)
            if files.checksum(content) != self.rows_checksum:
                raise DamagedError(f"{ROWS_FILE} fails its checksum.")
        return bytes(content)

    def check_sizes(self) -> None:
        """The quick check: every chunk is there and whole."""
        with self._named_on_damage():
            for name in self.arrays:
                entry = (_array_folder(self.folder, name) / "c/0/0").stat()
                if entry is None or entry.size != self.n_bytes(name) + 4:
                    state = "has the wrong size" if entry else "is missing"
                    raise DamagedError(f"its {name} chunk {state}.")

    def check_content(self) -> None:
        """The full check: every byte of every file."""
        self.check_sizes()
        self.rows_bytes()
        for name, array in self.arrays.items():
            self.read(name)
            metadata = _array_folder(self.folder, name) / "zarr.json"
            with self._named_on_damage():
                if files.view_stored(metadata) != _zarr_metadata(self.n_rows, array):
                    raise DamagedError(f"{metadata} was changed.")

    @contextmanager
    def _named_on_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            raise DamagedError(f"The shard {self.folder} is damaged: {error}") from None


def write_shard(
    parent: Location, arrays: Mapping[str, np.ndarray], rows: pl.DataFrame, head: str
) -> Shard:
    """Writes a new, uncommitted shard. `rows` gains the prediction and the gradient norm."""
    folder = parent / f"shards/{uuid.uuid4().hex}"
    parquet = io.BytesIO()
    rows.with_columns(_classifier_columns(arrays, head)).write_parquet(parquet)
    layout: dict[str, dict[str, Any]] = {}
    try:
        for name, values in arrays.items():
            array = _array_folder(folder, name)
            checksum = files.write_checksummed(array / "c/0/0", files.raw_bytes(values))
            layout[name] = {
                "width": values.shape[1],
                "dtype": values.dtype.name,
                "checksum": checksum,
            }
            (array / "zarr.json").write(_zarr_metadata(len(rows), layout[name]))
        (folder / ROWS_FILE).write(parquet.getvalue())
    except OSError:
        folder.delete()  # on a full disk, give the space back
        raise
    return Shard(folder, len(rows), files.checksum(parquet.getvalue()), layout)


def read_rows(shards: Sequence[Shard], columns: Sequence[str]) -> pl.DataFrame:
    """The shards' rows, one shard after another."""
    contents = shards[0].folder.each(Shard.rows_bytes, shards)
    return pl.read_parquet(contents, columns=list(columns))  # type: ignore[arg-type]


def rows_per_shard(bytes_per_row: int) -> int:
    return max(1, SHARD_BYTES // (bytes_per_row + 64))  # a row's key and digest count too


def _classifier_columns(arrays: Mapping[str, np.ndarray], kind: str) -> list[pl.Series]:
    from oodlake.metrics.detectors import Head, Rows, create_detector, score_all

    n_rows = len(next(iter(arrays.values())))
    prediction = gradnorm = None
    if "logits" in arrays and kind != "discriminator":
        block = Rows(arrays, Head(kind))
        prediction = block.prediction
        if "features" in arrays:
            [[gradnorm]] = score_all([create_detector("gradnorm")], block)
    columns = [("prediction", prediction, pl.Int64), ("gradnorm", gradnorm, pl.Float64)]
    return [
        pl.Series(name, [None] * n_rows if values is None else values, dtype)
        for name, values, dtype in columns
    ]


def _array_folder(shard: Location, name: str) -> Location:
    return shard / quote(name, safe="").replace("%", "=")


def _zarr_metadata(n_rows: int, array: Mapping[str, Any]) -> bytes:
    shape = [n_rows, array["width"]]
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": array["dtype"],
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": "NaN",  # so that another reader cannot take a lost chunk for outputs
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }
    return json.dumps(metadata).encode()
