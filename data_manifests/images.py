"""The images of a data set, whatever their format."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
import xxhash

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import Image, Source
from oodlake.data_manifests.formats.folder import open_folder
from oodlake.data_manifests.locations import locate
from oodlake.errors import DatasetError

_ROWS_AT_ONCE = 100_000


class ImageSet:
    """A listing of images, and a way to read them.

    `listing` has a row an image: a unique `key`; a `label`, which is a name (String), a class
    index (Int64) or null; and a `stamp` that changes whenever the image may have.
    """

    def __init__(self, table: pl.DataFrame, source: Source) -> None:
        self.listing = table.select("key", "label", "stamp")
        self._table = table
        self._read = source.read

    def __len__(self) -> int:
        return self.listing.height

    def read(self, rows: Sequence[int] | np.ndarray) -> Iterator[Image]:
        """An image, or its error, for each of some ascending row numbers. Thread-safe."""
        if len(rows):
            yield from self._read(self._table[np.asarray(rows, np.int64)])


def open_images(dataset: Dataset) -> ImageSet:
    """Lists a set's images, and checks their count and layout."""
    assert dataset.path
    if not is_present(dataset):
        raise DatasetError(f"Data set {dataset.name!r}: {dataset.path} does not exist.")
    source = open_folder(locate(dataset.path), dataset)
    if source.table.is_empty():
        raise DatasetError(f"Data set {dataset.name!r}: {dataset.path} holds no images.")
    return ImageSet(_sample(source.table, dataset), source)


def is_present(dataset: Dataset) -> bool:
    """Whether the set's images are on this machine, or need no files."""
    return dataset.path is not None and locate(dataset.path).path.exists()


def _sample(table: pl.DataFrame, dataset: Dataset) -> pl.DataFrame:
    """The rows whose keys hash lowest, so that a new image displaces at most one other."""
    if dataset.sample is None or dataset.sample >= table.height:
        return table
    seed = dataset.seed % 2**64
    hashes = np.concatenate(
        [
            np.array([xxhash.xxh3_64_intdigest(key, seed) for key in keys.to_list()], np.uint64)
            for (keys,) in table.select(pl.col("key").cast(pl.Binary)).iter_slices(_ROWS_AT_ONCE)
        ]
    )
    return table[np.sort(np.argpartition(hashes, dataset.sample)[: dataset.sample])]
