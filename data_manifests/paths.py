"""From the `path` that a user writes to the files that it means."""

import math
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import product

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.locations import DiskLocation, Location, locate
from oodlake.errors import DatasetError

MAX_PATTERN_FILES = 1_000_000
_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?\[]")


def exists(where: Location) -> bool:
    """Whether there is a file or a folder. An object store has no empty folders."""
    if isinstance(where, DiskLocation):
        return where.path.exists()
    return where.stat() is not None or next(iter(where.walk()), None) is not None


def expand(pattern: str) -> list[Location]:
    """What `{000..009}`, `{a,b}`, `*`, `?` and `[ab]` stand for; nothing if `pattern` has none.

    Braces name their files whether or not they exist, so that a missing shard is noticed.
    """
    if not _BRACES.search(pattern) and not _WILDCARD.search(pattern):
        return []
    pieces = _BRACES.split(pattern)
    choices = [_choices(piece) if odd % 2 else [piece] for odd, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > MAX_PATTERN_FILES:
        raise _too_many(pattern)
    found = [file for parts in product(*choices) for file in _glob("".join(parts))]
    return list(dict.fromkeys(found))


def _choices(braced: str) -> list[str]:
    if "," in braced:
        return braced.split(",")
    first, last = braced.split("..")
    if int(last) - int(first) >= MAX_PATTERN_FILES:
        raise _too_many(f"{{{braced}}}")
    return [str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)]


def _too_many(pattern: str) -> DatasetError:
    return DatasetError(f"{pattern} names more than {MAX_PATTERN_FILES:,} files. Narrow it.")


def _glob(pattern: str) -> list[Location]:
    if (wildcard := _WILDCARD.search(pattern)) is None:
        return [locate(pattern)]
    cut = pattern.rfind("/", 0, wildcard.start())
    found = [locate(pattern[:cut] or "/")]
    for part in pattern[cut + 1 :].split("/"):
        found = [
            folder / name
            for folder in found
            for name in folder.children()
            if name == part or (fnmatchcase(name, part) and not name.startswith("."))
        ]
    return found


def places_within(dataset: Dataset) -> Iterator[str]:
    """Where below `path` the set may be, best first.

    With a manifest, `path` may point at any folder on the way to one of its places.
    """
    within = (dataset.within,) if isinstance(dataset.within, str) else dataset.within or ()
    places = [place.strip("/").split("/") for place in within]
    tails = [parts[i:] for parts in places for i in range(len(parts) if dataset.manifest else 1)]
    return iter(dict.fromkeys("/".join(parts) for parts in sorted(tails, key=len, reverse=True)))


def find_above(where: Location, names: Sequence[str]) -> Location | None:
    """The nearest file with one of `names`, in `where` or in one of the four folders above it."""
    for _ in range(5):
        if found := next((where / name for name in names if (where / name).stat()), None):
            return found
        if where.url.count("/") <= (2 if "://" in where.url else 0) or where == where.parent:
            break
        where = where.parent
    return None
