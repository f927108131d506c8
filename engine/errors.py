"""Every error that oodlake raises on purpose. Only the command line turns them into exit codes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class OodlakeError(Exception):
    """Bad input. The message names the cause and the remedy."""


class ArrayError(OodlakeError, ValueError):
    """An array or number has the wrong shape, type or values."""


class StudyError(OodlakeError, ValueError):
    """A study, a recipe or the arguments that stand for one cannot be used."""


class DatasetError(OodlakeError):
    """A data set, its labels, or a list or table file cannot be used."""


class UnreadableImageError(DatasetError):
    """An image cannot be read or decoded."""


class ModelError(OodlakeError):
    """A model cannot be built, loaded or run."""


class DetectorError(OodlakeError, ValueError):
    """A detector is unknown, or its parameters or inputs do not fit."""


class StoreError(OodlakeError):
    """The store lacks something, or refuses a change."""


class DamagedError(StoreError):
    """A stored file is missing, cut short or fails its checksum."""


class StorageError(OodlakeError, OSError):
    """A disk or an object store failed to read or write."""


class ResultsError(OodlakeError):
    """Results, a baseline or a guard cannot be read, or lack what is asked for."""


class TrainingError(OodlakeError):
    """Training cannot start or go on."""


class MissingExtraError(OodlakeError, ImportError):
    """An optional part of oodlake is not installed."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest known one, or else the first few of them."""
    names = list(known)
    if near := get_close_matches(name.lower(), [n.lower() for n in names], n=1):
        return f"Did you mean {next(n for n in names if n.lower() == near[0])!r}?"
    return f"Use one of: {some_of(names, 20)}." if names else "There are none."


def some_of(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    every = list(names)
    more = f" and {len(every) - limit:,} more" if len(every) > limit else ""
    return ", ".join(map(str, every[:limit])) + more


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wraps the import of an optional dependency, to say which extra installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs the package {error.name!r}. Install oodlake with its {extra!r} "
            f'extra; in a checkout: pip install ".[{extra}]"'
        ) from error
