"""The ways in which images are stored. A format is a function from a location to a `Source`.

A new one is a module here and an entry in `registry.FORMATS`.
"""

import lzma
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.locations import Entry, Location
from oodlake.errors import DatasetError, OodlakeError, UnreadableImageError, some_of

#: An encoded file, uint8 pixels of shape (H, W, 3) or (H, W), or why there is neither.
Image = bytes | np.ndarray | UnreadableImageError

#: The most bytes that one image may take, as a file or as stored pixels.
MAX_IMAGE_BYTES = 256 << 20

#: The names of columns and arrays that may well hold labels.
LABEL_LIKE = re.compile(
    r"label|target|class|categor|wnid|^cls$|^y(_|$)|_y$|^arr_\d+$", re.IGNORECASE
)

#: What the standard library's and NumPy's readers raise on a damaged file.
DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    NotImplementedError,
    struct.error,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
)


@dataclass(frozen=True)
class Source:
    """What a format finds at a location."""

    #: A row an image, in reading order: `key`, `label`, `stamp` and whatever `read` needs.
    table: pl.DataFrame
    #: The images of some rows of `table`, which come in its order.
    read: Callable[[pl.DataFrame], Iterator[Image]]
    #: Adds `stamp` to the rows that were chosen, where that takes a look at each file.
    add_stamps: Callable[[pl.DataFrame], pl.DataFrame] = lambda rows: rows
    #: Whether the order is an accident of packing, so that `first` goes by key.
    is_unordered: bool = False


def too_large(size: int) -> UnreadableImageError:
    """The error for an image past `MAX_IMAGE_BYTES`."""
    return UnreadableImageError(
        f"it takes {size:,} bytes, and the limit for one image is {MAX_IMAGE_BYTES >> 20} MiB"
    )


@contextmanager
def reading(file: Location, kind: str, *errors: type[Exception]) -> Iterator[None]:
    """Turns a library's complaint about `file` into one of ours."""
    complaints: tuple[type[Exception], ...] = (*DAMAGE, *errors)
    try:
        yield
    except (OodlakeError, PermissionError):
        raise
    except complaints as error:
        raise DatasetError(
            f"{file} cannot be read as {kind} ({error}). If it is damaged or cut short, fetch it "
            "again; if it is something else, set `format`."
        ) from error


def entry_of(file: Location) -> Entry:
    """The size and stamp of a file that must exist."""
    if (entry := file.stat()) is None:
        raise DatasetError(f"the file {file} does not exist. Check the path.")
    return entry


def stamp_of(file: Location) -> str:
    """The stamp of a file that holds many images."""
    return entry_of(file).stamp


def numbered(count: int, stamp: str, labels: pl.Series | None = None) -> pl.DataFrame:
    """The table of images that are known by their `position` alone."""
    if labels is not None and len(labels) != count:
        raise DatasetError(f"there are {len(labels):,} labels for {count:,} images. Give one each.")
    return pl.select(position=pl.int_range(count)).with_columns(
        key=pl.col("position").cast(pl.String),
        label=pl.lit(None, pl.String) if labels is None else labels,
        stamp=pl.lit(stamp),
    )


def as_labels(values: pl.Series) -> pl.Series:
    """Numbers as class indices and all else as names. Negative, NaN and empty mean no label."""
    label = pl.first()
    if values.dtype.is_nested():
        raise DatasetError(f"the labels have the type {values.dtype}. Give one name or index each.")
    if values.dtype.is_float():
        values = values.fill_nan(None)
        if not ((values == values.round()) & values.is_finite()).all():
            raise DatasetError("the labels are not whole numbers. Give class indices or names.")
    if values.dtype.is_numeric() or values.dtype == pl.Boolean:
        label = label.cast(pl.Int64, strict=False)
        known = label >= 0
    else:
        label = label.cast(pl.String).str.strip_chars()
        known = ~label.str.contains(r"^(-\d+(\.0+)?)?$")
    return values.to_frame().select(pl.when(known).then(label).alias("label")).to_series()


def with_names(indices: pl.Series, names: Sequence[str] | None, dataset: Dataset) -> pl.Series:
    """A file's own names for its class numbers, which need not be in the model's order."""
    if not names or dataset.label_indices or indices.dtype != pl.Int64:
        return indices
    if (indices >= len(names)).any():
        raise DatasetError(
            f"a label is {indices.max()!r}, yet only {len(names)} classes have names. Mend the "
            "names, or set `label_indices = true`."
        )
    return pl.Series("label", names, pl.String).gather(indices)


def refuse_unnamed_labels(others: Iterable[str], file: Location, dataset: Dataset) -> None:
    """Where no usual name holds labels, another column may, and dropping them would go unseen."""
    others = list(others)
    if others and dataset.role != "semantic" and dataset.labels is not False:
        raise DatasetError(
            f"{file} has nothing called `label`. Set `label_column` to one of {some_of(others)}, "
            "or set `labels = false`."
        )


def refuse_repeats(keys: pl.Series, where: object) -> None:
    """An image that is listed twice would be counted twice."""
    if keys.n_unique() < len(keys):
        twice = keys.filter(keys.is_duplicated())[0]
        raise DatasetError(f"{where} holds {twice!r} more than once. Keep one of them.")
