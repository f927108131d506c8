"""SVHN's MATLAB files."""

from functools import cache

import numpy as np
import polars as pl
from scipy.io import loadmat, whosmat
from scipy.io.matlab import MatReadError

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import Source, as_labels, numbered, reading, stamp_of
from oodlake.data_manifests.formats.archives import Limits
from oodlake.data_manifests.formats.records import check_pixels, read_loaded
from oodlake.data_manifests.locations import Location
from oodlake.errors import DatasetError

_MATLAB_ERRORS = (MatReadError, TypeError, IndexError)


def open_svhn(file: Location, dataset: Dataset) -> Source:
    """`X` has the image last, and `y` writes the digit 0 as 10. The pixels are loaded whole."""

    def load(name: str) -> np.ndarray:
        with reading(file, "a MATLAB file", *_MATLAB_ERRORS), file.open() as raw:
            return loadmat(raw, variable_names=[name])[name]

    stamp = stamp_of(file)
    with reading(file, "a MATLAB file", *_MATLAB_ERRORS), file.open() as raw:
        found = {name: (shape, kind) for name, shape, kind in whosmat(raw)}
    shape, kind = found.get("X", ((), ""))
    if len(shape) != 4 or kind != "uint8" or "y" not in found:
        raise DatasetError(
            f"{file} is not laid out as SVHN is. It needs `X`, uint8 (H, W, 3, N), and `y`."
        )
    check_pixels((shape[3], *shape[:3]), np.dtype(np.uint8), file)
    Limits(file).admit(1, int(np.prod(shape)) + int(np.prod(found["y"][0])))
    labels = as_labels(pl.Series(load("y").reshape(-1))).replace(10, 0)
    images = cache(lambda: np.moveaxis(load("X"), -1, 0))
    return Source(numbered(shape[3], stamp, labels), lambda rows: read_loaded(images(), rows))
