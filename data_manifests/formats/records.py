"""Pixels that lie one image after another in a file."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO

import numpy as np
import polars as pl

from oodlake.data_manifests.formats import MAX_IMAGE_BYTES, Image, reading, too_large
from oodlake.data_manifests.locations import Location
from oodlake.errors import DatasetError

_BYTES_AT_ONCE = 1 << 20


def check_pixels(shape: tuple[int, ...], dtype: np.dtype, where: object) -> None:
    """Refuses an array that is not a stack of 8-bit images."""
    if dtype != np.uint8:
        raise DatasetError(
            f"{where} holds {dtype} values, whose range is unknown. Save them as uint8, 0 to 255."
        )
    # (H, W, 3) is a single image, not H grey ones that are three pixels wide.
    is_grey = len(shape) == 3 and shape[2] != 3
    if 0 in shape[1:] or not (is_grey or (len(shape) == 4 and {shape[1], shape[3]} & {1, 3})):
        raise DatasetError(
            f"{where} has the shape {shape}. It must be (N, H, W, 3), (N, 3, H, W) or (N, H, W)."
        )
    if (size := math.prod(shape[1:])) > MAX_IMAGE_BYTES:
        raise DatasetError(f"an image of {where} is too large: {too_large(size)}. Shrink them.")


def channels_last(images: np.ndarray) -> np.ndarray:
    """A stack that passed `check_pixels`, as contiguous (N, H, W, 3) or (N, H, W)."""
    if images.ndim == 4 and images.shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim == 4 and images.shape[3] == 1:
        images = images[..., 0]
    return np.ascontiguousarray(images)


def read_loaded(images: np.ndarray, rows: pl.DataFrame) -> Iterator[Image]:
    """The images of some rows of a stack that is in memory."""
    for position in rows["position"]:
        yield channels_last(images[position : position + 1])[0]


@dataclass(frozen=True)
class Records:
    """Images of one `shape` from byte `start` on, each after `prefix` bytes of something else."""

    file: Location
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    start: int
    shape: tuple[int, ...]
    prefix: int = 0

    def read(self, rows: pl.DataFrame) -> Iterator[Image]:
        """Reads runs of neighbours at once, and never seeks back, as a compressed file needs."""
        stride = self.prefix + math.prod(self.shape)
        positions = rows["position"].to_numpy()
        span, done = max(1, _BYTES_AT_ONCE // stride), 0
        with reading(self.file, "an array"), self.open() as stream:
            while done < len(positions):
                first = int(positions[done])
                near = positions[done : np.searchsorted(positions, first + span)] - first
                size = (int(near[-1]) + 1) * stride
                stream.seek(self.start + first * stride)
                if len(content := stream.read(size)) < size:
                    raise EOFError("it ends early")
                block = np.frombuffer(content, np.uint8).reshape(-1, stride)[near, self.prefix :]
                yield from channels_last(block.reshape(-1, *self.shape))
                done += len(near)
