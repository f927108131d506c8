"""LSUN's LMDB databases of encoded images."""

import os
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import (
    MAX_IMAGE_BYTES,
    Image,
    Source,
    reading,
    stamp_of,
    too_large,
)
from oodlake.data_manifests.locations import DiskLocation, Location
from oodlake.errors import DatasetError, UnreadableImageError, needs_extra

with needs_extra("datasets", "An LMDB database"):
    import lmdb

# LMDB forbids opening a database twice in a process, so each stays open, with its stamp.
_databases: dict[str, tuple[tuple[str, int], Any]] = {}
_lock = threading.Lock()


def open_lmdb(where: Location, dataset: Dataset) -> Source:
    """Every value of a database, given as its folder or its `data.mdb`. There are no labels."""
    file = where if where.stat() else where / "data.mdb"
    if not isinstance(file, DiskLocation):
        raise DatasetError(f"LMDB works only on a disk. Copy {where} to one, and give that path.")
    with reading(file, "LMDB", lmdb.Error), _database(file).begin() as transaction:
        ids = list(transaction.cursor().iternext(values=False))
    keys = [key.decode(errors="backslashreplace") for key in ids]
    table = pl.DataFrame({"key": keys, "id": ids}, schema={"key": pl.String, "id": pl.Binary})
    table = table.with_columns(label=pl.lit(None, pl.String), stamp=pl.lit(stamp_of(file)))
    return Source(table, partial(_read, file))


def _database(file: DiskLocation) -> Any:
    path, version = os.path.realpath(file.url), (stamp_of(file), os.getpid())
    with _lock:
        if path in _databases and _databases[path][0] != version:
            _databases.pop(path)[1].close()
        if path not in _databases:
            database = lmdb.open(path, subdir=False, readonly=True, lock=False)
            pages = database.info()["last_pgno"] + 1
            # The file is mapped, so a read past its end would kill the process.
            if file.path.stat().st_size < pages * database.stat()["psize"]:
                database.close()
                raise EOFError("it ends early")
            _databases[path] = version, database
        return _databases[path][1]


def _read(file: DiskLocation, rows: pl.DataFrame) -> Iterator[Image]:
    with reading(file, "LMDB", lmdb.Error), _database(file).begin(buffers=True) as transaction:
        for key in rows["id"]:
            if (content := transaction.get(key)) is None:
                yield UnreadableImageError(f"it is no longer in {file}")
            else:
                yield bytes(content) if len(content) <= MAX_IMAGE_BYTES else too_large(len(content))
