"""Walks a tar's headers.

`tarfile` takes minutes over the millions of members of ImageNet, keeps them all in memory, and
takes a damaged header for the end of the archive.
"""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

from oodlake.data_manifests.locations import Location

BLOCK = 512
_END = bytes(BLOCK)
_MAX_EXTENDED_HEADER = 1 << 20
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}

FILE_KINDS = b"0\x007"
FOLDER_KIND = ord("5")
_LONG_NAME, _PAX = b"Lx"
#: Kinds of header that describe the next member or the archive.
EXTENDED_KINDS = b"LxKg"


@contextmanager
def open_expanded(file: Location) -> Iterator[BinaryIO]:
    """A file's bytes, decompressed if its content says so, whatever it is called."""
    with file.open() as raw:
        start = raw.read(7)
        raw.seek(0)
        opener = next((o for magic, o in _DECOMPRESSORS.items() if start.startswith(magic)), None)
        if opener is None:
            yield raw
        else:
            with opener(raw) as stream:
                yield cast(BinaryIO, stream)


def read_headers(stream: BinaryIO, position: int = 0) -> Iterator[tuple[str, int, int, int]]:
    """The name, kind, data offset and size of each header from `position` on. Only seeks forward.

    Raises ValueError or EOFError at damage.
    """
    extended: dict[bytes, bytes] = {}
    while True:
        stream.seek(position)
        header = stream.read(BLOCK)
        if header == _END:
            return
        if len(header) < BLOCK:
            raise EOFError("it ends early")
        _check_sum(header, position)
        kind, size, name = header[156], _number(header[124:136]), header[:100].partition(b"\0")[0]
        position += BLOCK
        if kind in EXTENDED_KINDS:
            if size > _MAX_EXTENDED_HEADER:
                raise ValueError(f"a header at byte {position} is too long")
            if kind == _PAX:
                extended.update(_pax_records(stream.read(size)))
            elif kind == _LONG_NAME:
                extended[b"path"] = stream.read(size).partition(b"\0")[0]
        else:
            if header[345] and header[257:263] == b"ustar\0":
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            if extended:
                name, size = extended.get(b"path", name), int(extended.get(b"size", size))
                extended = {}
            if kind not in FILE_KINDS:
                size = 0
        if size < 0:
            raise ValueError(f"a header at byte {position} has a negative size")
        yield name.decode(errors="backslashreplace"), kind, position, size
        position += -(-size // BLOCK) * BLOCK


def check_end(stream: BinaryIO) -> None:
    """Only padding may follow the last header. Reading it also reaches gzip's checksum."""
    if stream.read(1 << 20).strip(b"\0"):
        raise ValueError("more follows its end, so images would be left out")


def _check_sum(header: bytes, position: int) -> None:
    # The low half of Adler-32 is one plus the sum of the bytes, and is far quicker than sum().
    total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(header[148:156]) + 8 * ord(" ")
    written = header[148:156].strip(b" \0")
    if not written.isdigit() or (int(written, 8) - total) % 65521:
        raise ValueError(f"there is no tar header at byte {position}")


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for sizes past 8 GiB
        return int.from_bytes(field[1:])
    return int(field.strip(b" \0") or b"0", 8)


def _pax_records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 0
    while start < len(data):
        space = data.index(b" ", start)
        end = start + int(data[start:space])
        if end <= space:
            raise ValueError("an extended header is malformed")
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        yield key, value
        start = end
