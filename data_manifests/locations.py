"""Files on a disk or in an object store, behind one small interface."""

import contextlib
import mmap
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISDIR
from typing import BinaryIO, NamedTuple, Self, TypeVar

from oodlake.errors import StorageError, needs_extra

T = TypeVar("T")
R = TypeVar("R")
Bytes = bytes | memoryview
#: The start of the name of a file that is still being written.
UNFINISHED = ".unfinished-"


class Entry(NamedTuple):
    """A file below a location. `stamp` changes whenever its content may have."""

    path: str
    size: int
    modified: float
    stamp: str


@dataclass(frozen=True)
class Location(ABC):
    """A file or folder. Reading one that is absent raises FileNotFoundError."""

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, relative: str) -> Self:
        return type(self)(f"{self.url.rstrip('/')}/{relative}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return type(self)(self.url.rpartition("/")[0] or "/")

    def each(self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Makes many small requests of this storage, side by side where that pays."""
        return [request(item) for item in items]

    @abstractmethod
    def stat(self) -> Entry | None:
        """This file's entry; None for a folder, and where nothing exists."""

    @abstractmethod
    def children(self) -> list[str]:
        """The sorted names directly in this folder; none if it is absent."""

    @abstractmethod
    def walk(self) -> Iterator[Entry]:
        """Every file below this folder, in no set order, with paths relative to it."""

    @abstractmethod
    def open(self) -> BinaryIO:
        """A seekable reader."""

    @abstractmethod
    def read(self) -> bytes:
        """The whole file."""

    @abstractmethod
    def view(self) -> memoryview:
        """The whole file, read-only; on a disk it is mapped and not copied."""

    @abstractmethod
    def write_with(self, writer: Callable[[Path], object]) -> None:
        """Replaces this file, all at once, by what `writer` puts at the local path it is given."""

    def write(self, *parts: Bytes) -> None:
        """Replaces this file, all at once and durably."""
        self.write_with(lambda path: _write_parts(path, parts))

    def create(self, content: bytes) -> bool:
        """Writes this file only if it is absent, and says whether it now holds `content`."""
        try:
            self._create(content)
        except OSError:
            # On NFS and S3 a retried request may report a failure of what did succeed.
            if self.stat() is None:
                raise
            return self.read() == content
        return True

    @abstractmethod
    def _create(self, content: bytes) -> None: ...

    @abstractmethod
    def delete(self) -> None:
        """Removes this file, or this folder with all below it, if it exists."""


def locate(where: "str | os.PathLike[str] | Location") -> Location:
    """The location that a path or an `s3://` URL names."""
    if isinstance(where, Location):
        return where
    text = os.fspath(where)
    if text.startswith("s3://"):
        with needs_extra("s3", "An s3:// URL"):
            from oodlake.data_manifests.s3 import S3Location
        return S3Location.checked(text)
    if "://" in text:
        raise StorageError(f"{text.partition('://')[0]}:// is not supported. Use a path or s3://.")
    return DiskLocation(Path(text).expanduser().absolute().as_posix())


class DiskLocation(Location):
    """A path on a local or network file system."""

    @property
    def path(self) -> Path:
        return Path(self.url)

    def stat(self) -> Entry | None:
        try:
            status = os.stat(self.url)  # noqa: PTH116 (building a Path triples the cost)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return None if S_ISDIR(status.st_mode) else _entry(self.name, status)

    def children(self) -> list[str]:
        try:
            with os.scandir(self.url) as found:
                return sorted(e.name for e in found if not e.name.startswith(UNFINISHED))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def walk(self) -> Iterator[Entry]:
        return _walk(self.url, "", frozenset())

    def open(self) -> BinaryIO:
        return open(self.url, "rb")  # noqa: PTH123

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def view(self) -> memoryview:
        with self.open() as file:
            # Each map holds a descriptor, so small files, which can be many, are read.
            if os.fstat(file.fileno()).st_size < 1 << 20:
                return memoryview(file.read())
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def write_with(self, writer: Callable[[Path], object]) -> None:
        self._publish(writer, os.replace)

    def _create(self, content: bytes) -> None:
        self._publish(lambda path: path.write_bytes(content), os.link)

    def _publish(
        self, writer: Callable[[Path], object], reveal: Callable[[Path, Path], None]
    ) -> None:
        path = self.path
        neighbour = path.with_name(f"{UNFINISHED}{uuid.uuid4().hex}")
        try:
            _make_folder(path.parent)
            writer(neighbour)
            _sync(neighbour)
            reveal(neighbour, path)
            _sync(path.parent)
        except OSError as error:
            raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error
        finally:
            with contextlib.suppress(OSError):
                neighbour.unlink()

    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self.path.is_dir():
                shutil.rmtree(self.path)
            else:
                self.path.unlink()


def _entry(path: str, status: os.stat_result) -> Entry:
    # As in git's index, the change time catches an edit that put the modification time back.
    stamp = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"
    return Entry(path, status.st_size, status.st_mtime, stamp)


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[Entry]:
    real = os.path.realpath(folder)
    if real in ancestors:  # a link that leads back up
        return
    try:
        found = list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    for item in found:
        if item.is_dir():
            yield from _walk(item.path, f"{prefix}{item.name}/", ancestors | {real})
            continue
        # A dangling link is listed, so that reading it fails by name. A deleted file is not.
        with contextlib.suppress(FileNotFoundError):
            yield _entry(prefix + item.name, item.stat(follow_symlinks=item.is_file()))


def _write_parts(path: Path, parts: tuple[Bytes, ...]) -> None:
    with path.open("wb") as file:
        file.writelines(parts)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
