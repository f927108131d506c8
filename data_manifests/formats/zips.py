"""Zip archives of a folder tree."""

import stat
import struct
import zipfile
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import (
    DAMAGE,
    MAX_IMAGE_BYTES,
    Image,
    Source,
    reading,
    stamp_of,
    too_large,
    trees,
)
from oodlake.data_manifests.formats.archives import Limits, as_tree, safe_name
from oodlake.data_manifests.locations import Location
from oodlake.errors import DatasetError, StorageError, UnreadableImageError

# With these a member is read without the archive's directory, which takes seconds to parse.
_FIELDS = ("header_offset", "compress_type", "compress_size", "file_size", "CRC")
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


def open_zip(file: Location, dataset: Dataset) -> Source:
    """The images in the archive's order, labelled by their folders."""
    stamp = stamp_of(file)
    with reading(file, "a zip archive"), file.open() as raw, zipfile.ZipFile(raw) as archive:
        images = [
            (name, member)
            for name, member in checked_members(archive, file)
            if _is_image(name, member, archive)
        ]
    members = pl.DataFrame(
        {field: [getattr(member, field) for _, member in images] for field in _FIELDS},
        schema=dict.fromkeys(_FIELDS, pl.Int64),
    ).with_columns(key=pl.Series([name for name, _ in images], dtype=pl.String))
    table = as_tree(members.sort("header_offset"), file, dataset)
    table = table.with_columns(stamp=pl.lit(f"{stamp}:") + pl.col("header_offset").cast(str))
    return Source(table, partial(_read, file), is_unordered=True)


def checked_members(
    archive: zipfile.ZipFile, file: Location
) -> Iterator[tuple[str, zipfile.ZipInfo]]:
    """Each file with its safe name, once the archive is known to be within the limits."""
    members = archive.infolist()
    Limits(file).admit(len(members), sum(member.file_size for member in members))
    for member in members:
        name = member.filename
        if name.endswith(("/", "\\")):
            continue
        if member.flag_bits & _ENCRYPTED:
            raise DatasetError(f"{file} needs a password. Unpack it and give the folder.")
        if not name.isascii() and not member.flag_bits & _UTF8_NAME:
            name = _as_written(name)
        yield safe_name(name, file, not stat.S_ISLNK(member.external_attr >> 16)), member


def _as_written(name: str) -> str:
    """macOS and Info-ZIP write UTF-8 names without the flag that says so."""
    try:
        return name.encode("cp437").decode()
    except UnicodeError:
        return name


def _is_image(name: str, member: zipfile.ZipInfo, archive: zipfile.ZipFile) -> bool:
    suffix = trees.suffix_of(name)
    if suffix in trees.IMAGE_SUFFIXES or suffix in trees.TEXT_SUFFIXES:
        return suffix in trees.IMAGE_SUFFIXES
    with archive.open(member) as content:
        return trees.starts_like_image(content.read(trees.SIGNATURE_BYTES))


def _read(file: Location, rows: pl.DataFrame) -> Iterator[Image]:
    with file.open() as raw:
        for name, *values in rows.select("key", *_FIELDS).iter_rows():
            member = zipfile.ZipInfo(name)
            for field, value in zip(_FIELDS, values, strict=True):
                setattr(member, field, value)
            yield _read_member(raw, member)


def _read_member(raw: BinaryIO, member: zipfile.ZipInfo) -> Image:
    if member.file_size > MAX_IMAGE_BYTES:
        return too_large(member.file_size)
    try:
        raw.seek(member.header_offset)
        raw.seek(sum(_LOCAL_HEADER.unpack(raw.read(_LOCAL_HEADER.size))), 1)
        # Asking for one byte more reaches the checksum, and still bounds a header that lies.
        return zipfile.ZipExtFile(raw, "r", member).read(member.file_size + 1)
    except StorageError:
        raise
    except DAMAGE as error:
        return UnreadableImageError(f"its archive is damaged ({error})")
