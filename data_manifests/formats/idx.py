"""The idx files of MNIST and Fashion-MNIST, gzipped or not."""

import struct
from functools import partial

import numpy as np
import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import Source, numbered, reading, stamp_of
from oodlake.data_manifests.formats.archives import Limits
from oodlake.data_manifests.formats.records import Records, check_pixels
from oodlake.data_manifests.formats.tar_headers import open_expanded
from oodlake.data_manifests.locations import Location, locate


def open_idx(file: Location, dataset: Dataset) -> Source:
    """Grey images. Their labels are in `labels`, or in the file of the usual name beside them."""
    stamp = stamp_of(file)
    count, height, width = shape = _shape(file, 3)
    check_pixels(shape, np.dtype(np.uint8), file)
    Limits(file).admit(1, count * height * width)
    beside = file.parent / file.name.replace("images", "labels").replace("idx3", "idx1")
    labels = None
    if dataset.labels or (beside != file and beside.stat()):
        label_file = locate(dataset.labels or beside)
        _shape(label_file, 1)
        with reading(label_file, "idx"), open_expanded(label_file) as stream:
            labels = pl.Series(np.frombuffer(stream.read(9 + count)[8:], np.uint8), dtype=pl.Int64)
    records = Records(file, partial(open_expanded, file), 16, (height, width))
    return Source(numbered(count, stamp, labels), records.read)


def _shape(file: Location, dimensions: int) -> tuple[int, ...]:
    with reading(file, "idx"), open_expanded(file) as stream:
        if stream.read(4) != bytes([0, 0, 8, dimensions]):
            raise ValueError(f"it is no {dimensions}-dimensional array of bytes")
        return struct.unpack(f">{dimensions}I", stream.read(4 * dimensions))
