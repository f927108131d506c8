"""Images that are files of their own, on a disk or in an object store."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import polars as pl

from oodlake.data_manifests.formats import MAX_IMAGE_BYTES, Image, too_large
from oodlake.data_manifests.locations import DiskLocation, Entry, Location, locate
from oodlake.errors import UnreadableImageError

T = TypeVar("T")
R = TypeVar("R")

_READS_IN_FLIGHT = 16
_SLOW_SECONDS = 1e-3
_WORTH_A_LISTING = 1000


def read_ahead(read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map(read, items)`, on threads once reads prove slow. A warm disk is faster without them."""
    rest, slow_in_a_row = iter(items), 0
    for item in rest:
        start = time.perf_counter()
        result = read(item)
        slow_in_a_row = slow_in_a_row + 1 if time.perf_counter() - start > _SLOW_SECONDS else 0
        yield result
        if slow_in_a_row == 4:
            break
    with ThreadPoolExecutor(_READS_IN_FLIGHT) as pool:
        pending = deque(pool.submit(read, item) for item in islice(rest, _READS_IN_FLIGHT))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(read, item) for item in islice(rest, 1))
            yield result


def file_at(root: Location, path: str) -> Location:
    """The file that `path` names: below `root`, unless it is absolute or a URL."""
    return locate(path) if path.startswith("/") or "://" in path else root / path


def read_file(file: Location, size: int) -> Image:
    """One image. A store that fails is no fault of the image's, so that error is raised."""
    if size > MAX_IMAGE_BYTES:
        return too_large(size)
    try:
        return file.read()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return UnreadableImageError(f"the file {file} does not exist")
    except PermissionError:
        return UnreadableImageError(f"there is no permission to read {file}")


def read_files(root: Location, rows: pl.DataFrame) -> Iterator[Image]:
    """The files that the columns `key` and `size` describe."""
    return read_ahead(
        lambda row: read_file(file_at(root, row[0]), row[1]), rows.select("key", "size").iter_rows()
    )


def stamp_files(root: Location, rows: pl.DataFrame) -> pl.DataFrame:
    """Adds each file's `size` and `stamp`. A missing file has the size -1."""
    schema = {"size": pl.Int64, "stamp": pl.String}
    parts = [pl.DataFrame(schema=schema)]
    for block in rows.select("key").iter_slices(100_000):
        sizes, stamps = [], []
        for entry in _entries(root, block["key"].to_list()):
            sizes.append(entry.size if entry else -1)
            stamps.append(entry.stamp if entry else "missing")
        parts.append(pl.DataFrame({"size": sizes, "stamp": stamps}, schema=schema))
    return rows.with_columns(*pl.concat(parts))


def _entries(root: Location, paths: list[str]) -> Iterator[Entry | None]:
    if isinstance(root, DiskLocation) or len(paths) < _WORTH_A_LISTING:
        return read_ahead(lambda path: file_at(root, path).stat(), paths)
    # An object store answers for a thousand files in one listing, and for one in a look-up.
    files = [file_at(root, path) for path in paths]
    crowded = [folder for folder, n in Counter(f.parent for f in files).items() if n >= 10]
    listings = read_ahead(lambda folder: {folder / e.path: e for e in folder.walk()}, crowded)
    known = {file: entry for listing in listings for file, entry in listing.items()}
    return read_ahead(lambda file: known.get(file) or file.stat(), files)
