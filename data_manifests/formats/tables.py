"""Files that name images and their labels: CSV tables, and OpenOOD's image lists."""

import ast
import unicodedata
from collections.abc import Iterable
from functools import partial

import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import (
    LABEL_LIKE,
    Source,
    as_labels,
    refuse_repeats,
    refuse_unnamed_labels,
    trees,
)
from oodlake.data_manifests.formats.files import file_at, read_files, stamp_files
from oodlake.data_manifests.locations import Location, locate
from oodlake.data_manifests.text_files import column_key, open_text, read_header, read_table
from oodlake.errors import DatasetError, some_of

_OPENOOD_ROOTS = ("images_classic", "images_largescale")
_LIST_LINE = (
    # The path runs to the first space, unless a later one follows an image's suffix.
    rf'^"?(?<key>.*?\.(?i:{"|".join(trees.IMAGE_SUFFIXES)})|[^\s"]+)"?'
    r"(?:[\s,;]+(?<label>.*?))?[\s,;]*$"
)


def open_csv(file: Location, dataset: Dataset) -> Source:
    """A table with the column `path`, and `label` if it has labels."""
    path, label = dataset.image_column or "path", dataset.label_column or "label"
    required, optional = ([path, label], []) if dataset.label_column else ([path], [label])
    header = read_header(file, required)
    if column_key(label) not in map(column_key, header):
        refuse_unnamed_labels(filter(LABEL_LIKE.search, header), file, dataset)
    table = read_table(file, required, optional)
    if (empty := table.filter(pl.col(path).is_null())).height:
        raise DatasetError(f"{file}, line {empty['line'][0]}: there is no path. Fill it in.")
    return from_paths(table[path], as_labels(table[label]), file, dataset)


def open_imglist(file: Location, dataset: Dataset) -> Source:
    """Lines of `relative/path label`, where a negative label or none means no class."""
    parts = [pl.DataFrame(schema={"key": pl.String, "label": pl.String})]
    line = pl.first().str.strip_chars()
    with open_text(file) as text:
        while lines := text.readlines(1 << 22):
            filled = pl.DataFrame([lines]).filter(
                line.str.contains(r"[^\s,;]"), ~line.str.starts_with("# ")
            )
            parts.append(_split_lines(filled.select(line).to_series(), file))
    table = pl.concat(parts)
    if table.head(1)["key"].str.to_lowercase().to_list() == ["path"]:  # a header, in no real list
        table = table[1:]
    labels = table["label"]
    if (records := labels.filter(labels.str.starts_with("{")).unique()).len():
        labels = labels.replace(records, [_label_of_record(record, file) for record in records])
    labels = as_labels(labels)
    numbers = labels.cast(pl.Int64, strict=False)
    labels = numbers if numbers.null_count() == labels.null_count() else labels
    openood = [file.parent.parent.parent / name for name in _OPENOOD_ROOTS]
    return from_paths(table["key"], labels, file, dataset, openood)


def _split_lines(lines: pl.Series, file: Location) -> pl.DataFrame:
    if lines.str.contains(r'^[^\s"]+ -?\d+$').all():  # the usual form, which splits far faster
        return lines.str.splitn(" ", 2).struct.rename_fields(["key", "label"]).struct.unnest()
    table = lines.str.extract_groups(_LIST_LINE).struct.unnest()
    if (odd := lines.filter(table["key"].is_null())).len():
        raise DatasetError(f"{file} has the line {odd[0]!r}. Write each as: path label")
    return table


def _label_of_record(record: str, file: Location) -> str:
    try:
        return str(ast.literal_eval(record).get("label", ""))
    except (ValueError, SyntaxError, AttributeError, TypeError, RecursionError, MemoryError):
        raise DatasetError(f"{file} has the label {record!r}. Write a class index.") from None


def from_paths(
    paths: pl.Series,
    labels: pl.Series,
    file: Location,
    dataset: Dataset,
    other_roots: Iterable[Location] = (),
) -> Source:
    """Images at `paths`, which start at `root`, or else beside `file` or at one of the others."""
    keys = paths.str.replace_all("\\", "/", literal=True).str.strip_prefix("./")
    refuse_repeats(keys, file)
    roots = [locate(dataset.root)] if dataset.root else [file.parent, *other_roots]
    probes = keys.gather_every(len(keys) // 20 + 1).to_list()
    root = next((r for r in roots if any(_on_disk(r, key) for key in probes)), None)
    if root is None and probes:
        raise DatasetError(
            f"{file} lists {probes[0]!r}, but that and others are not in {some_of(roots)}. Fetch "
            "the images, or set `root` to the folder at which the paths start."
        )
    root = root or roots[0]

    def add_stamps(rows: pl.DataFrame) -> pl.DataFrame:
        rows = _as_spelled_on_disk(stamp_files(root, rows), root)
        missing = rows.filter(pl.col("size") < 0)["key"]
        if dataset.manifest and len(missing) and not dataset.skip_unreadable:
            raise DatasetError(
                f"{root} lacks {len(missing):,} of the images of {file.name}, such as "
                f"{missing[0]!r}. Fetch them, or set `skip_unreadable = true` to do without."
            )
        return rows

    table = pl.DataFrame({"key": keys, "label": labels})
    return Source(table, partial(read_files, root), add_stamps)


def _on_disk(root: Location, key: str) -> str | None:
    """The file's own spelling: macOS writes é as two characters, and other systems as one."""
    spellings = dict.fromkeys([key, *(unicodedata.normalize(form, key) for form in ("NFC", "NFD"))])
    return next((spelling for spelling in spellings if file_at(root, spelling).stat()), None)


def _as_spelled_on_disk(rows: pl.DataFrame, root: Location) -> pl.DataFrame:
    odd = rows.filter(pl.col("size") < 0, pl.col("key").str.contains(r"[^\x00-\x7f]"))["key"]
    found = {key: spelling for key in odd if (spelling := _on_disk(root, key))}
    if not found:
        return rows
    rows = rows.with_columns(pl.col("key").replace(found))
    refuse_repeats(rows["key"], "its table")
    return stamp_files(root, rows)
