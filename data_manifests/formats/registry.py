"""The table of formats, and the choice among them."""

import re
from collections.abc import Callable, Iterator
from importlib import import_module
from os.path import commonprefix
from typing import NamedTuple

import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import Image, Source
from oodlake.data_manifests.formats.noise import NOISES
from oodlake.data_manifests.locations import Location
from oodlake.errors import DatasetError, some_of, suggest


class Format(NamedTuple):
    """A way to store images."""

    #: `module:function` in this package, imported on first use.
    opener: str
    #: A pattern for the file names that imply this format.
    names: str | None = None
    #: Those of `FORMAT_KEYS` that it reads.
    keys: tuple[str, ...] = ()
    #: Whether a folder of such files, numbered alike, is one set.
    has_shards: bool = False


_COLUMNS = ("image_column", "label_column")
FORMAT_KEYS = (*_COLUMNS, "labels", "root", "size")
FORMATS = {
    "folder": Format("folder:open_folder"),
    "tar": Format("tars:open_tar", r"\.(tar(\.(gz|bz2|xz))?|tgz)$", ("image_column",), True),
    "zip": Format("zips:open_zip", r"\.zip$", (), True),
    "parquet": Format("parquet:open_parquet", r"\.(parquet|pq)$", (*_COLUMNS, "root"), True),
    "csv": Format("tables:open_csv", r"\.[ct]sv$", (*_COLUMNS, "root")),
    "imglist": Format("tables:open_imglist", r"\.txt$", ("root",)),
    "npy": Format("arrays:open_npy", r"\.npy$", ("labels",)),
    "npz": Format("arrays:open_npz", r"\.npz$", (*_COLUMNS, "labels")),
    "cifar": Format("cifar:open_cifar", r"\.bin$|^(data_batch_\d|test_batch|train|test)$"),
    "svhn": Format("svhn:open_svhn", r"\.mat$"),
    "lmdb": Format("lsun:open_lmdb", r"\.mdb$"),
    "idx": Format("idx:open_idx", r"idx3.ubyte(\.gz)?$", ("labels",)),
    "imagenet-val": Format("imagenet_val:open_imagenet_val", None, ("labels",)),
    "celeba-test": Format("celeba:open_celeba_test"),
}


def check_keys(dataset: Dataset, kind: str) -> None:
    """Refuses an unknown format, and a key that the format would ignore."""
    if kind not in FORMATS and kind not in NOISES:
        raise DatasetError(f"there is no format {kind!r}. {suggest(kind, [*FORMATS, *NOISES])}")
    read = FORMATS[kind].keys if kind in FORMATS else ("size",)
    for key in FORMAT_KEYS:
        if getattr(dataset, key) and key not in read:
            raise DatasetError(f"`{key}` means nothing to the format {kind!r}. Leave it out.")


def open_one(where: Location, dataset: Dataset) -> Source:
    """One file or folder, in the set's `format` or else in the one that its name implies."""
    if dataset.format is None:
        return open_by_name(where, dataset)
    return _opener(dataset.format)(where, dataset)


def open_by_name(where: Location, dataset: Dataset) -> Source:
    """One file or folder, in the format that its name implies."""
    if where.stat():
        kind = _implied_by(where.name)
    else:
        kind = "lmdb" if (where / "data.mdb").stat() else "folder"
    if kind is None:
        raise DatasetError(
            f"the name of {where} implies no format. Give a folder of images, or set `format` to "
            f"one of: {', '.join(FORMATS)}."
        )
    source = _opener(kind)(where, dataset)
    if kind == "folder" and source.table.is_empty() and (shards := _shards_in(where)):
        return open_many(shards, dataset)
    check_keys(dataset, dataset.format or kind)
    return source


def open_many(files: list[Location], dataset: Dataset) -> Source:
    """Several files as one set. Each key starts with the name of its file."""
    sources = files[0].each(lambda file: open_one(file, dataset), files)
    shared = commonprefix([file.url for file in files]).rfind("/") + 1  # noqa: RUF071 (URLs too)
    tables = [
        source.table.with_columns(
            key=pl.lit(f"{file.url[shared:]}/") + pl.col("key"), own_key="key", file=pl.lit(number)
        )
        for number, (file, source) in enumerate(zip(files, sources, strict=True))
    ]
    # A file without labels must not turn the others' class indices into text.
    untyped = pl.lit(None).alias("label")
    tables = [t.with_columns(untyped) if t["label"].is_null().all() else t for t in tables]
    table = pl.concat(tables, how="diagonal_relaxed")

    def by_file(rows: pl.DataFrame) -> Iterator[tuple[Source, pl.DataFrame, pl.Series]]:
        start = 0
        for length, number in rows["file"].rle().struct.unnest().iter_rows():
            part = rows.slice(start, length)
            yield sources[number], part.with_columns(key="own_key"), part["key"]
            start += length

    def read(rows: pl.DataFrame) -> Iterator[Image]:
        for source, part, _ in by_file(rows):
            yield from source.read(part)

    def add_stamps(rows: pl.DataFrame) -> pl.DataFrame:
        parts = [source.add_stamps(part).with_columns(keys) for source, part, keys in by_file(rows)]
        return pl.concat(parts, how="diagonal_relaxed")

    if table["label"].dtype == pl.Null:
        table = table.cast({"label": pl.String})
    return Source(table, read, add_stamps)


def _opener(kind: str) -> Callable[[Location, Dataset], Source]:
    module, function = FORMATS[kind].opener.split(":")
    return getattr(import_module(f"{__package__}.{module}"), function)


def _implied_by(name: str) -> str | None:
    fitting = (kind for kind, f in FORMATS.items() if f.names and re.search(f.names, name.lower()))
    return next(fitting, None)


def _shards_in(folder: Location) -> list[Location]:
    """The files of a folder without images, if they are numbered alike and so are one set."""
    names = [name for name in folder.children() if not name.startswith(".")]
    kinds = {name: kind for name in names if (kind := _implied_by(name)) and (folder / name).stat()}
    shards = [name for name, kind in kinds.items() if FORMATS[kind].has_shards]
    if len({re.sub(r"\d+", "0", name) for name in shards}) == 1:
        return [folder / name for name in shards]
    if others := shards or [name for name, kind in kinds.items() if kind != "imglist"]:
        raise DatasetError(
            f"{folder} holds no images, but {some_of(others)}. Let `path` name one of these "
            "files, or a pattern such as test-*.parquet."
        )
    return []
