"""The ways in which images are stored. A format is a function from a path to a `Source`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from oodlake.errors import UnreadableImageError

#: An encoded file, uint8 pixels of shape (H, W, 3) or (H, W), or why there is neither.
Image = bytes | np.ndarray | UnreadableImageError

#: The most bytes that one image may take, as a file or as stored pixels.
MAX_IMAGE_BYTES = 256 << 20


@dataclass(frozen=True)
class Source:
    """What a format finds at a path."""

    #: A row an image, in reading order: `key`, `label`, `stamp` and whatever `read` needs.
    table: pl.DataFrame
    #: The images of some rows of `table`, which come in its order.
    read: Callable[[pl.DataFrame], Iterator[Image]]
    #: Adds `stamp` to the rows that were chosen, where that takes a look at each file.
    add_stamps: Callable[[pl.DataFrame], pl.DataFrame] | None = None


def too_large(size: int) -> UnreadableImageError:
    """The error for an image past `MAX_IMAGE_BYTES`."""
    return UnreadableImageError(
        f"it takes {size:,} bytes, and the limit for one image is {MAX_IMAGE_BYTES >> 20} MiB"
    )
