"""Tar archives, compressed or not: a folder tree, ImageNet's tar of tars, or a WebDataset shard."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import BinaryIO

import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import (
    MAX_IMAGE_BYTES,
    Image,
    Source,
    as_labels,
    reading,
    stamp_of,
    tar_headers,
    too_large,
    trees,
)
from oodlake.data_manifests.formats.archives import Limits, as_tree, safe_name
from oodlake.data_manifests.locations import Location
from oodlake.errors import DatasetError, UnreadableImageError

# `cls` is the text of a WebDataset's label file, and null for an image.
_COLUMNS = {"key": pl.String, "offset": pl.Int64, "size": pl.Int64, "cls": pl.String}
_MAX_LABEL_BYTES = 1024
_SAMPLE = pl.col("key").str.extract(r"^((?:.*/)?[^./]*)").alias("sample")


def open_tar(file: Location, dataset: Dataset) -> Source:
    """The images in the archive's order. `.cls` members label them, or else their folders do."""
    stamp = stamp_of(file)
    parts = [pl.DataFrame(schema=_COLUMNS)]
    with reading(file, "a tar archive"), tar_headers.open_expanded(file) as stream:
        found = _images_and_labels(stream, Limits(file))
        while block := list(islice(found, 10_000)):
            columns = dict(zip(_COLUMNS, zip(*block, strict=True), strict=True))
            parts.append(pl.DataFrame(columns, schema=_COLUMNS))
        tar_headers.check_end(stream)
    members = pl.concat(parts).filter(~pl.col("key").str.contains(trees.HIDDEN))
    images = members.filter(pl.col("cls").is_null()).drop("cls").with_columns(_SAMPLE)
    labels = members.drop_nulls("cls").select(_SAMPLE, "cls")
    if dataset.image_column:
        images = images.filter(pl.col("key") == pl.col("sample") + f".{dataset.image_column}")
    table = as_tree(images, file, dataset)
    if not labels.is_empty():
        table = _label_samples(table, labels, file)
    elif wnid := re.fullmatch(r"(n\d{8})\.tar", file.name):  # ImageNet, unpacked once
        table = table.with_columns(label=pl.lit(wnid[1]))
    # The offset keeps apart members of one name that `within` or `image_column` chose in turn.
    table = table.drop("sample").with_columns(
        stamp=pl.lit(f"{stamp}:") + pl.col("offset").cast(str)
    )
    return Source(table, partial(_read, file), is_unordered=True)


def checked_members(
    stream: BinaryIO, limits: Limits, start: int = 0
) -> Iterator[tuple[str, int, int]]:
    """The safe name, offset and size of each file, with `stream` standing at its content."""
    for name, kind, offset, size in tar_headers.read_headers(stream, start):
        limits.admit(1, offset + size)
        if kind != tar_headers.FOLDER_KIND and kind not in tar_headers.EXTENDED_KINDS:
            yield safe_name(name, limits.archive, kind in tar_headers.FILE_KINDS), offset, size


def _images_and_labels(
    stream: BinaryIO, limits: Limits, start: int = 0, folder: str = ""
) -> Iterator[tuple[str, int, int, str | None]]:
    for name, offset, size in checked_members(stream, limits, start):
        suffix = trees.suffix_of(name)
        if suffix in trees.IMAGE_SUFFIXES:
            yield folder + name, offset, size, None
        elif suffix == "cls":
            text = stream.read(min(size, _MAX_LABEL_BYTES)).decode(errors="replace")
            yield folder + name, offset, size, text
        elif suffix == "tar" and not folder and not re.search(trees.HIDDEN, name):
            yield from _images_and_labels(stream, limits, offset, f"{name[:-4]}/")
        elif suffix not in trees.TEXT_SUFFIXES and trees.starts_like_image(
            stream.read(min(size, trees.SIGNATURE_BYTES))
        ):
            yield folder + name, offset, size, None


def _label_samples(images: pl.DataFrame, labels: pl.DataFrame, file: Location) -> pl.DataFrame:
    for table, what in ((images, "images"), (labels, "labels")):
        if (twice := table.filter(pl.col("sample").is_duplicated())).height:
            raise DatasetError(
                f"in {file}, the sample {twice['sample'][0]!r} has several {what}. Keep one; "
                'a key such as `image_column = "jpg"` chooses among images.'
            )
    text = images.join(labels, on="sample", how="left", maintain_order="left")["cls"]
    text = text.str.strip_chars()
    numbers = text.cast(pl.Int64, strict=False)
    are_numbers = numbers.null_count() == text.null_count()
    return images.with_columns(as_labels(numbers if are_numbers else text))


def _read(file: Location, rows: pl.DataFrame) -> Iterator[Image]:
    with reading(file, "a tar archive"), tar_headers.open_expanded(file) as stream:
        for offset, size in rows.select("offset", "size").iter_rows():
            if size > MAX_IMAGE_BYTES:
                yield too_large(size)
                continue
            stream.seek(offset)
            content = stream.read(size)
            yield content if len(content) == size else UnreadableImageError(f"{file} is cut short")
