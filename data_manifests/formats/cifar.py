"""The binary version of CIFAR-10 and CIFAR-100."""

import numpy as np
import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import Source, numbered, stamp_of, with_names
from oodlake.data_manifests.formats.records import Records
from oodlake.data_manifests.locations import Location
from oodlake.data_manifests.text_files import read_list
from oodlake.errors import DatasetError

_SHAPE = (3, 32, 32)
_PIXELS = 3072
# By the bytes before each image: CIFAR-10's label, or CIFAR-100's coarse and then fine one.
_NAME_FILES = {1: "batches.meta.txt", 2: "fine_label_names.txt"}
_PICKLE_START = b"\x80"  # no label is that high


def open_cifar(file: Location, dataset: Dataset) -> Source:
    """One batch. Its labels are names where CIFAR's file of names lies beside it."""
    stamp = stamp_of(file)
    content = np.frombuffer(file.view(), np.uint8)
    prefixes = [prefix for prefix in _NAME_FILES if content.size % (prefix + _PIXELS) == 0]
    is_pickle = content[:1].tobytes() == _PICKLE_START
    if is_pickle or not prefixes:
        problem = (
            "is CIFAR's Python version, a pickle, which can run code and is never loaded"
            if is_pickle
            else "is no whole batch of CIFAR's binary version"
        )
        raise DatasetError(
            f"{file} {problem}. Get the binary version, unpacked: "
            "oodlake datasets cifar10-test cifar100-test --download FOLDER"
        )
    # Of 3,073 × 3,074 bytes both fit; CIFAR-10's file names have "batch" in them.
    prefix = prefixes[0] if "batch" in file.name else prefixes[-1]
    indices = pl.Series(content[prefix - 1 :: prefix + _PIXELS].astype(np.int64))
    name_file = file.parent / _NAME_FILES[prefix]
    labels = with_names(indices, read_list(name_file) if name_file.stat() else None, dataset)
    records = Records(file, file.open, 0, _SHAPE, prefix)
    return Source(numbered(len(labels), stamp, labels), records.read)
