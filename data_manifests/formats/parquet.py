"""Parquet files: Hugging Face's, which hold encoded images, and tables of paths."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import BinaryIO

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import (
    LABEL_LIKE,
    MAX_IMAGE_BYTES,
    Image,
    Source,
    as_labels,
    numbered,
    reading,
    refuse_unnamed_labels,
    stamp_of,
    too_large,
    with_names,
)
from oodlake.data_manifests.formats.files import file_at, read_file, stamp_files
from oodlake.data_manifests.formats.tables import from_paths
from oodlake.data_manifests.locations import Location, locate
from oodlake.data_manifests.text_files import column_key
from oodlake.errors import DatasetError, UnreadableImageError, suggest

_IMAGE_COLUMNS = ("image", "img", "path")
_LABEL_COLUMNS = ("label", "labels", "fine_label")
_BATCH_BYTES = 4 << 20


def open_parquet(file: Location, dataset: Dataset) -> Source:
    """One row an image. Only the labels are read to list them."""
    stamp = stamp_of(file)
    with reading(file, "Parquet", pa.ArrowException), file.open() as raw:
        parquet = _open(raw)
        schema = parquet.schema_arrow
        image = _find_column(schema, dataset.image_column, _IMAGE_COLUMNS, file)
        if image is None:
            raise DatasetError(
                f"{file} has no column `image` or `path`. Set `image_column` to one of: "
                f"{', '.join(schema.names)}."
            )
        count = parquet.metadata.num_rows
        labels = pl.repeat(None, count, dtype=pl.String, eager=True)
        if label := _find_column(schema, dataset.label_column, _LABEL_COLUMNS, file):
            names = _class_names(schema, label)
            labels = with_names(as_labels(_whole_column(parquet, label)), names, dataset)
        else:
            refuse_unnamed_labels(filter(LABEL_LIKE.search, schema.names), file, dataset)
        kind = pl.Series(pa.array([], schema.field(image).type)).dtype
        if kind in (pl.String, pl.Categorical):
            paths = _whole_column(parquet, image).cast(pl.String)
            if paths.has_nulls():
                raise DatasetError(f"{file} has rows without a path. Fill them in or drop them.")
            return from_paths(paths, labels, file, dataset)
        fields = kind.to_schema() if isinstance(kind, pl.Struct) else {}
        if kind != pl.Binary and "bytes" not in fields:
            raise DatasetError(
                f"the column {image!r} of {file} holds {kind}. Give paths or encoded images."
            )
        column = f"{image}.bytes" if fields else image
        table = numbered(count, f"{stamp}:{image}", labels).with_columns(
            path=pl.lit(None, pl.String), size=pl.lit(0, pl.Int64)
        )
        root = locate(dataset.root) if dataset.root else file.parent
        if "path" in fields and (absent := _rows_without_bytes(parquet, column)).size:
            table = _point_at_files(table, absent, _whole_column(parquet, f"{image}.path"), root)
    return Source(table, partial(_read, file, column, root))


def _open(raw: BinaryIO) -> pq.ParquetFile:
    # With a buffer, pages are streamed; without, a row group of any size is read whole.
    return pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)


def _find_column(
    schema: pa.Schema, chosen: str | None, usual: Sequence[str], file: Location
) -> str | None:
    by_key = {column_key(name): name for name in schema.names}
    if chosen is None:
        return next((by_key[key] for key in map(column_key, usual) if key in by_key), None)
    if column_key(chosen) not in by_key:
        raise DatasetError(f"{file} has no column {chosen!r}. {suggest(chosen, schema.names)}")
    return chosen if chosen in schema.names else by_key[column_key(chosen)]


def _class_names(schema: pa.Schema, column: str) -> list[str] | None:
    try:
        return json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
    except (KeyError, TypeError):
        return None


def _whole_column(parquet: pq.ParquetFile, column: str) -> pl.Series:
    return pl.Series(parquet.read([column], use_threads=False).flatten().column(0))


def _batches(parquet: pq.ParquetFile, group: int, column: str) -> Iterator[pa.Array]:
    about = parquet.metadata.row_group(group)
    # Repeated images take no room in a dictionary, so the size alone is no bound.
    rows = min(max(1, _BATCH_BYTES * about.num_rows // max(1, about.total_byte_size)), 1024)
    for batch in parquet.iter_batches(rows, [group], [column], use_threads=False):
        values = batch.column(0)
        yield values.flatten()[0] if pa.types.is_struct(values.type) else values


def _rows_without_bytes(parquet: pq.ParquetFile, column: str) -> np.ndarray:
    place = [leaf.path for leaf in parquet.schema].index(column)
    absent, start = [np.empty(0, np.int64)], 0
    for group in range(parquet.num_row_groups):
        about = parquet.metadata.row_group(group)
        statistics = about.column(place).statistics
        if about.num_rows and (statistics is None or statistics.null_count != 0):
            nulls = pa.concat_arrays(
                [batch.is_null() for batch in _batches(parquet, group, column)]
            )
            absent.append(start + np.flatnonzero(nulls.to_numpy(zero_copy_only=False)))
        start += about.num_rows
    return np.concatenate(absent)


def _point_at_files(
    table: pl.DataFrame, rows: np.ndarray, paths: pl.Series, root: Location
) -> pl.DataFrame:
    files = pl.DataFrame({"position": rows, "key": paths.cast(pl.String)[rows]}).drop_nulls()
    files = stamp_files(root, files).rename({"key": "path"})
    return table.update(files, on="position").sort("position")


def _read(file: Location, column: str, root: Location, rows: pl.DataFrame) -> Iterator[Image]:
    with reading(file, "Parquet", pa.ArrowException), file.open() as raw:
        cells = _cells(_open(raw), column, rows["position"].to_numpy())
        for content, (path, size) in zip(
            cells, rows.select("path", "size").iter_rows(), strict=True
        ):
            if content is not None:
                yield content if len(content) <= MAX_IMAGE_BYTES else too_large(len(content))
            elif path is not None:
                yield read_file(file_at(root, path), size)
            else:
                yield UnreadableImageError(f"its row of {file} holds no image")


def _cells(parquet: pq.ParquetFile, column: str, positions: np.ndarray) -> Iterator[bytes | None]:
    def between(start: int, stop: int) -> np.ndarray:
        return positions[slice(*np.searchsorted(positions, (start, stop)))]

    stop = 0
    for group in range(parquet.num_row_groups):
        start, stop = stop, stop + parquet.metadata.row_group(group).num_rows
        if not (wanted := between(start, stop)).size:
            continue
        for batch in _batches(parquet, group, column):
            yield from batch.take(between(start, start + len(batch)) - start).to_pylist()
            start += len(batch)
            if start > wanted[-1]:
                break
