"""`s3://` locations, through obstore, which reads its settings from the AWS_* variables."""

import io
import mmap
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, Self

from obstore.exceptions import BaseError, NotFoundError
from obstore.store import S3Store

from oodlake.data_manifests.locations import Bytes, Entry, Location, R, T
from oodlake.errors import StorageError

#: How long a request is retried, which is how long a server may be away.
RETRY_SECONDS = 120
_LARGEST_IN_MEMORY = 256 << 20


class S3Location(Location):
    """An object, or the objects below a prefix."""

    @classmethod
    def checked(cls, url: str) -> Self:
        # The URL is not quoted back, and is refused before it can reach a record or a log.
        if not re.fullmatch(r"s3://[\w.-]+(/.*)?", url) or re.search(r"[?&][\w-]+=", url):
            raise StorageError(
                "An S3 URL must be s3://BUCKET/PATH, with no credentials or options in it. "
                "Give those as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
            )
        return cls(url.rstrip("/"))

    @property
    def _key(self) -> str:
        return self.url.removeprefix("s3://").partition("/")[2]

    @contextmanager
    def _bucket(self) -> Iterator[S3Store]:
        settings = tuple(sorted(kv for kv in os.environ.items() if kv[0].startswith("AWS_")))
        try:
            yield _connect(self.url.split("/")[2], settings, os.getpid())
        except (FileNotFoundError, NotFoundError):
            raise FileNotFoundError(f"{self} does not exist.") from None
        except (BaseError, OSError) as error:
            reason = str(error).partition("\n\nDebug source")[0]
            reason = re.sub(r"//[^/\s]*@", "//", reason)  # a password in the endpoint
            for name, value in settings:  # servers echo the key in their refusals
                if value and re.search("KEY|TOKEN", name):
                    reason = reason.replace(value, f"${name}")
            raise StorageError(f"Cannot use {self}: {' '.join(reason.split())}") from None

    def each(self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        with ThreadPoolExecutor(32) as threads:
            return list(threads.map(request, items))

    def stat(self) -> Entry | None:
        if not self._key:
            return None
        try:
            with self._bucket() as bucket:
                return _entry(self.name, bucket.head(self._key))
        except FileNotFoundError:
            return None

    def children(self) -> list[str]:
        with self._bucket() as bucket:
            found = bucket.list_with_delimiter(self._key or None)
        paths = [*found["common_prefixes"], *(item["path"] for item in found["objects"])]
        return sorted({path.rpartition("/")[2] for path in paths if path != self._key})

    def walk(self) -> Iterator[Entry]:
        prefix = f"{self._key}/" if self._key else ""
        with self._bucket() as bucket:
            for page in bucket.list(prefix or None, chunk_size=1000):
                for item in page:
                    if item["path"].startswith(prefix):
                        yield _entry(item["path"].removeprefix(prefix), item)

    def open(self) -> BinaryIO:
        with self._bucket() as bucket:
            size = bucket.head(self._key)["size"]
        return io.BufferedReader(_Ranges(self, size), buffer_size=4 << 20)

    def read(self) -> bytes:
        return bytes(self.view())

    def view(self) -> memoryview:
        with self._bucket() as bucket:
            response = bucket.get(self._key)
            if response.meta["size"] <= _LARGEST_IN_MEMORY:
                return memoryview(response.bytes())
            with tempfile.TemporaryFile() as spill:
                spill.writelines(response.stream())
                spill.flush()
                return memoryview(mmap.mmap(spill.fileno(), 0, access=mmap.ACCESS_READ))

    def write(self, *parts: Bytes) -> None:
        if sum(map(len, parts)) > _LARGEST_IN_MEMORY:
            super().write(*parts)
            return
        # One request, since a server that restarts forgets a multipart upload.
        with self._bucket() as bucket:
            bucket.put(self._key, b"".join(parts), use_multipart=False)

    def write_with(self, writer: Callable[[Path], object]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            writer(path := Path(folder, "upload"))
            with self._bucket() as bucket:
                bucket.put(self._key, path, use_multipart=path.stat().st_size > _LARGEST_IN_MEMORY)

    def _create(self, content: bytes) -> None:
        with self._bucket() as bucket:
            bucket.put(self._key, content, mode="create")

    def delete(self) -> None:
        keys = [self._key, *(f"{self._key}/{entry.path}" for entry in self.walk())]
        with self._bucket() as bucket:
            bucket.delete(keys)


class _Ranges(io.RawIOBase):
    """An object as a seekable file. obstore's own reader is no `io` object, which tarfile needs."""

    def __init__(self, location: S3Location, size: int) -> None:
        self._location, self._size, self._position = location, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        if length <= 0:
            return 0
        with self._location._bucket() as bucket:
            piece = bucket.get_range(self._location._key, start=self._position, length=length)
        buffer[: len(piece)] = memoryview(piece)
        self._position += len(piece)
        return len(piece)

    def readall(self) -> bytes:
        rest = bytearray(max(self._size - self._position, 0))
        return bytes(rest[: self.readinto(rest)])


@cache
def _connect(bucket: str, settings: tuple[tuple[str, str], ...], process: int) -> S3Store:
    """One client for each bucket, set of variables and process."""
    plain_http = any("ENDPOINT" in name and url.startswith("http:") for name, url in settings)
    return S3Store(
        bucket,
        client_options={"allow_http": plain_http, "timeout": timedelta(minutes=10)},
        retry_config={
            "backoff": {"max_backoff": timedelta(seconds=4)},
            "max_retries": 1000,
            "retry_timeout": timedelta(seconds=RETRY_SECONDS),
        },
    )


def _entry(path: str, meta: Any) -> Entry:
    modified = meta["last_modified"].timestamp()
    return Entry(path, meta["size"], modified, f"{meta['size']}:{meta['e_tag'] or modified}")
