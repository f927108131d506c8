"""CIFAR-10 and CIFAR-100, in their binary and their Python version."""

import pickle
from typing import Any

import numpy as np
import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import (
    Source,
    as_labels,
    numbered,
    reading,
    stamp_of,
    with_names,
)
from oodlake.data_manifests.formats.records import Records, read_loaded
from oodlake.data_manifests.locations import Location
from oodlake.data_manifests.text_files import read_list
from oodlake.errors import DatasetError

_SHAPE = (3, 32, 32)
_PIXELS = 3072
# By the bytes before each image: CIFAR-10's label, or CIFAR-100's coarse and then fine one.
_NAME_FILES = {1: "batches.meta.txt", 2: "fine_label_names.txt"}
_PICKLE_START = b"\x80"  # no label is that high
_PICKLE_ERRORS = (pickle.UnpicklingError, LookupError, TypeError, AttributeError, OverflowError)


def open_cifar(file: Location, dataset: Dataset) -> Source:
    """One batch. Its labels are names where CIFAR's file of names lies beside it."""
    stamp = stamp_of(file)
    content = np.frombuffer(file.view(), np.uint8)
    if content[:1].tobytes() == _PICKLE_START:
        return _open_pickled(file, stamp, dataset)
    prefixes = [prefix for prefix in _NAME_FILES if content.size % (prefix + _PIXELS) == 0]
    if not prefixes:
        raise DatasetError(
            f"{file} is no whole batch of CIFAR. Unpack it, or fetch it again: "
            "oodlake datasets cifar10-test cifar100-test --download FOLDER"
        )
    # Of 3,073 × 3,074 bytes both fit; CIFAR-10's file names have "batch" in them.
    prefix = prefixes[0] if "batch" in file.name else prefixes[-1]
    indices = pl.Series(content[prefix - 1 :: prefix + _PIXELS].astype(np.int64))
    name_file = file.parent / _NAME_FILES[prefix]
    labels = with_names(indices, read_list(name_file) if name_file.stat() else None, dataset)
    records = Records(file, file.open, 0, _SHAPE, prefix)
    return Source(numbered(len(labels), stamp, labels), records.read)


def _open_pickled(file: Location, stamp: str, dataset: Dataset) -> Source:
    with reading(file, "a batch of CIFAR", *_PICKLE_ERRORS):
        batch = _unpickled(file)
        images = batch["data"].pixels().reshape(-1, *_SHAPE)
        fine = "fine_" if "fine_labels" in batch else ""
        indices = as_labels(pl.Series(batch[f"{fine}labels"], dtype=pl.Int64))
        meta = file.parent / ("meta" if fine else "batches.meta")
        names = list(map(_text, _unpickled(meta)[f"{fine}label_names"])) if meta.stat() else None
    table = numbered(len(images), stamp, with_names(indices, names, dataset))
    return Source(table, lambda rows: read_loaded(images, rows))


def _unpickled(file: Location) -> dict[str, Any]:
    with file.open() as stream:
        loaded = _InertUnpickler(stream, encoding="bytes").load()
    return {_text(key): value for key, value in loaded.items()}


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name


class _InertUnpickler(pickle.Unpickler):
    """Imports nothing, so no file can run code. NumPy's arrays and types get a stand-in."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in protocol 2
            return lambda text, _: text.encode("latin1")
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _StandIn
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is never run")


class _StandIn:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def pixels(self) -> np.ndarray:
        _, shape, dtype, is_fortran, content = self.state
        if _text(dtype.arguments[0]) != "u1" or shape[1:] != (_PIXELS,):
            raise ValueError(f"its `data` is not uint8 of shape (N, {_PIXELS})")
        return np.frombuffer(content, np.uint8).reshape(shape, order="F" if is_fortran else "C")
