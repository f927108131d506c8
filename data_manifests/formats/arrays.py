"""NumPy's .npy and .npz files. Nothing is unpickled."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import IO, Self

import numpy as np
import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import (
    LABEL_LIKE,
    Source,
    as_labels,
    entry_of,
    numbered,
    reading,
    refuse_unnamed_labels,
    stamp_of,
)
from oodlake.data_manifests.formats.records import Records, check_pixels, read_loaded
from oodlake.data_manifests.formats.zips import checked_members
from oodlake.data_manifests.locations import Location, locate
from oodlake.data_manifests.text_files import read_list
from oodlake.errors import DatasetError, some_of, suggest

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class _Array:
    """An array of which only the header has been read."""

    file: Location
    open: Opener
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype
    start: int

    @classmethod
    def peek(cls, file: Location, opener: Opener, size: int) -> Self:
        npy = np.lib.format
        with reading(file, "a NumPy array"), opener() as stream:
            is_old = npy.read_magic(stream) == (1, 0)
            header = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(stream)
            array = cls(file, opener, *header, stream.tell())
            needed = array.start + math.prod(array.shape) * array.dtype.itemsize
            if size < needed and not array.dtype.hasobject:
                raise EOFError("it ends early")
        return array

    def refuse_pickle(self) -> None:
        if self.dtype.hasobject:
            raise DatasetError(
                f"{self.file} holds pickled objects, which can run code and are never loaded. "
                "Save images as one uint8 array, and labels as integers or strings."
            )

    def load(self) -> np.ndarray:
        self.refuse_pickle()
        with reading(self.file, "a NumPy array"), self.open() as stream:
            stream.seek(self.start)
            content = stream.read(math.prod(self.shape) * self.dtype.itemsize)
            values = np.frombuffer(content, self.dtype)
            return values.reshape(self.shape, order="F" if self.is_fortran else "C")

    def as_images(self, stamp: str, labels: pl.Series | None) -> Source:
        self.refuse_pickle()
        check_pixels(self.shape, self.dtype, self.file)
        table = numbered(self.shape[0], stamp, labels)
        if self.is_fortran:  # each image is spread over the whole file
            loaded = cache(self.load)
            return Source(table, lambda rows: read_loaded(loaded(), rows))
        return Source(table, Records(self.file, self.open, self.start, self.shape[1:]).read)

    def as_labels(self) -> pl.Series:
        values = self.load()
        if (
            values.shape[1:] not in ((), (1,))
            or not values.ndim
            or values.dtype.kind not in "biufUS"
        ):
            raise DatasetError(
                f"the labels in {self.file} are {values.dtype} of shape {values.shape}. Give one "
                "class index or name for each image."
            )
        plain = {"S": str, "f": np.float64}.get(values.dtype.kind, values.dtype.newbyteorder("="))
        return as_labels(pl.Series(values.reshape(-1).astype(plain)))


def open_npy(file: Location, dataset: Dataset) -> Source:
    """A stack of images. `labels` names a file with one label for each."""
    stamp = stamp_of(file)
    return _peek_npy(file).as_images(stamp, _labels_beside(dataset))


def open_npz(file: Location, dataset: Dataset) -> Source:
    """A stack of images and its labels, found by their shapes and names unless they are named."""
    stamp = stamp_of(file)
    with reading(file, "an .npz file"), file.open() as raw, zipfile.ZipFile(raw) as archive:
        arrays = {
            name[:-4]: _Array.peek(file, partial(_open_member, file, name), member.file_size)
            for name, member in checked_members(archive, file)
            if name.endswith(".npy")
        }

    def choose(key: str, chosen: str | None, fitting: list[str]) -> str | None:
        if chosen is not None and chosen not in arrays:
            raise DatasetError(f"{file} has no array {chosen!r}. {suggest(chosen, arrays)}")
        if chosen is None and len(fitting) > 1:
            raise DatasetError(f"{file} has several that fit: {some_of(fitting)}. Set `{key}`.")
        return chosen or next(iter(fitting), None)

    stacks = [name for name, array in arrays.items() if len(array.shape) > 2]
    name = choose("image_column", dataset.image_column, stacks or list(arrays)[:1])
    if name is None:
        raise DatasetError(f"{file} holds no arrays. Save the images in it as one uint8 array.")
    others = [key for key, a in arrays.items() if key != name and len(a.shape) in (1, 2)]
    named = [key for key in others if LABEL_LIKE.search(key)]
    fitting = [key for key in named if arrays[key].shape[:1] == arrays[name].shape[:1]]
    labels = _labels_beside(dataset)
    if dataset.labels is None:
        # A lone array of labels with the wrong length is a mistake, not a set without labels.
        label = choose("label_column", dataset.label_column, fitting or named[:1])
        labels = None if label is None else arrays[label].as_labels()
        if label is None:
            as_long = (key for key in others if arrays[key].shape == arrays[name].shape[:1])
            refuse_unnamed_labels(as_long, file, dataset)
    return arrays[name].as_images(f"{stamp}:{name}", labels)


def _peek_npy(file: Location) -> _Array:
    return _Array.peek(file, file.open, entry_of(file).size)


def _labels_beside(dataset: Dataset) -> pl.Series | None:
    if not dataset.labels:
        return None
    if dataset.labels.lower().endswith(".npy"):
        return _peek_npy(locate(dataset.labels)).as_labels()
    return as_labels(pl.Series(read_list(dataset.labels)))


@contextmanager
def _open_member(file: Location, name: str) -> Iterator[IO[bytes]]:
    with file.open() as raw, zipfile.ZipFile(raw) as archive, archive.open(name) as member:
        yield member
