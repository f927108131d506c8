"""The images of a data set, whatever their format."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
import xxhash

from oodlake.data_manifests.catalogue import LISTS, Manifest, manifest
from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import Image, Source, with_names
from oodlake.data_manifests.formats.noise import NOISES, open_noise
from oodlake.data_manifests.formats.registry import check_keys, open_many, open_one
from oodlake.data_manifests.locations import Location, locate
from oodlake.data_manifests.paths import exists, expand, places_within
from oodlake.data_manifests.text_files import read_list
from oodlake.errors import DatasetError, some_of

_ROWS_AT_ONCE = 100_000


class ImageSet:
    """A listing of images, and a way to read them.

    `listing` has a row an image: a unique `key`; a `label`, which is a name (String), a class
    index (Int64) or null; and a `stamp` that changes whenever the image may have.
    """

    def __init__(self, table: pl.DataFrame, source: Source) -> None:
        self.listing = table.select("key", "label", "stamp")
        # Picking rows from many chunks would cost time in proportion to them at every read.
        self._table = table.drop("label", "stamp").rechunk()
        self._read = source.read

    def __len__(self) -> int:
        return self.listing.height

    def read(self, rows: Sequence[int] | np.ndarray) -> Iterator[Image]:
        """An image, or its error, for each of some ascending row numbers. Thread-safe."""
        if isinstance(rows, range):
            rows = np.arange(rows.start, rows.stop, rows.step)
        numbers = np.asarray(rows, np.int64)
        if (numbers[1:] < numbers[:-1]).any():
            raise ValueError("the rows must ascend")
        if len(numbers):
            is_run = (np.diff(numbers) == 1).all() and numbers[0] >= 0 and numbers[-1] < len(self)
            chosen = slice(numbers[0], numbers[-1] + 1) if is_run else numbers
            yield from self._read(self._table[chosen])


def open_images(dataset: Dataset) -> ImageSet:
    """Lists a set's images, and checks their count and layout."""
    try:
        source = _open(dataset)
        table = _checked(source.table, dataset)
        if dataset.first is not None and source.is_unordered:
            table = table.filter(pl.col("key").rank("ordinal") <= dataset.first)
        elif dataset.first is not None:
            table = table.head(dataset.first)
        if dataset.sample is not None:
            table = table[sample_rows(table["key"], dataset)]
        return ImageSet(source.add_stamps(table), source)
    except DatasetError as error:
        raise DatasetError(f"Data set {dataset.name!r}: {error}") from error
    except UnicodeEncodeError as error:
        raise DatasetError(
            f"Data set {dataset.name!r}: this locale cannot spell {error.object!a}. "
            "Set PYTHONUTF8=1."
        ) from error


def is_present(dataset: Dataset) -> bool:
    """Whether the set's path exists on this machine, or it needs none."""
    if dataset.path is None:
        return dataset.format in NOISES
    return exists(locate(dataset.path)) or any(map(exists, expand(dataset.path)))


def _open(dataset: Dataset) -> Source:
    if dataset.format is not None:
        check_keys(dataset, dataset.format)
    if dataset.format in NOISES:
        if dataset.path is not None:
            raise DatasetError("its images are generated. Leave out `path`.")
        return open_noise(dataset)
    if dataset.path is None:
        raise DatasetError("it has no `path`. Say where its images are.")
    if not is_present(dataset):
        hint = f" `oodlake datasets {dataset.manifest}` says where to get it."
        raise DatasetError(
            f"{dataset.path} does not exist. Check `path`.{hint if dataset.manifest else ''}"
        )
    found = _find(dataset.path, dataset)
    if isinstance(found, Location):
        return open_one(found, dataset)
    entries = found[0].each(lambda file: file.stat(), found)
    if odd := [file for file, entry in zip(found, entries, strict=True) if entry is None]:
        raise DatasetError(
            f"its pattern names {some_of(odd, 3)}, which is missing or is no file. Fetch it, or "
            "narrow the pattern."
        )
    return open_many(found, dataset)


def _find(path: str, dataset: Dataset) -> Location | list[Location]:
    """A file or folder, or the files of a pattern. In an archive, its format goes on looking."""
    given = locate(path)
    if not exists(given):
        return expand(path)
    if given.stat() is not None or not dataset.within:
        return given
    for place in places_within(dataset):
        if exists(given / place):
            return given / place
        if any(map(exists, files := expand(f"{given}/{place}"))):
            return files
    if dataset.manifest is None:
        raise DatasetError(f"{given} holds no {dataset.within!r}. Check `within`.")
    if dataset.format in ("cifar", "svhn", "npy", "imglist", "lmdb"):  # none is a folder of images
        raise _wrong_layout(f"{given} does not hold its files", manifest(dataset.manifest))
    return given


def _checked(table: pl.DataFrame, dataset: Dataset) -> pl.DataFrame:
    known = manifest(dataset.manifest) if dataset.manifest else None
    if table.is_empty():
        problem = f"{dataset.path} holds no images"
        raise _wrong_layout(problem, known) if known else DatasetError(f"{problem}. Check `path`.")
    if known is not None and known.folders is not None:
        table = _checked_folders(table, dataset, known)
    if known is not None and known.label_names is not None:
        names = read_list(LISTS / known.label_names)
        table = table.with_columns(with_names(table["label"], names, dataset))
    if dataset.count not in (None, table.height):
        raise DatasetError(
            f"{dataset.path} holds {table.height:,} images, not {dataset.count:,}. Complete it, or "
            f"set `count = {table.height}` if this subset is what you mean."
        )
    return table


def _checked_folders(table: pl.DataFrame, dataset: Dataset, known: Manifest) -> pl.DataFrame:
    if table["label"].dtype != pl.String or dataset.labels is False:
        return table  # repacked with class indices, or its labels do not matter
    label = pl.col("label")
    if isinstance(known.folders, str):
        names = read_list(LISTS / known.folders)
        expected, is_stray = len(names), ~label.is_in(names).fill_null(False)
    else:
        expected, is_stray = known.folders or 0, label.is_null()
    strays = table.filter(is_stray)["key"]
    if len(strays) == table.height or (len(strays) and not known.among_others):
        raise _wrong_layout(f"{strays[0]!r} in {dataset.path} is in none of its classes", known)
    table = table.filter(~is_stray)
    found = table["label"].n_unique()
    is_whole = dataset.count == known.keys.get("count")
    if found > expected or (found < expected and is_whole):
        subset = f" For a subset that you mean, set `count = {table.height}`."
        problem = f"{dataset.path} has {found:,} class folders, not {expected:,}"
        raise _wrong_layout(problem, known, subset if found < expected else "")
    return table


def _wrong_layout(problem: str, known: Manifest, more: str = "") -> DatasetError:
    return DatasetError(f"{problem}. Point `path` at {known.title}: {known.layout}.{more}")


def sample_rows(keys: pl.Series, dataset: Dataset) -> np.ndarray:
    """The sorted rows of the set's `sample`; all of them if it has none.

    They are those whose keys hash lowest, so that a new image displaces at most one other.
    """
    if dataset.sample is None or dataset.sample >= len(keys):
        return np.arange(len(keys), dtype=np.int64)
    seed = dataset.seed % 2**64
    hashes = np.concatenate(
        [
            np.array([xxhash.xxh3_64_intdigest(key, seed) for key in block.to_list()], np.uint64)
            for (block,) in keys.cast(pl.Binary).to_frame().iter_slices(_ROWS_AT_ONCE)
        ]
    )
    return np.sort(np.argpartition(hashes, dataset.sample)[: dataset.sample])
