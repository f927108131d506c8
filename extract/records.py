"""What goes into a forward pass, and what comes out."""

from typing import NamedTuple

import numpy as np


class Item(NamedTuple):
    """An encoded file or uint8 pixels, with the indices of the networks that still need it."""

    row: int
    image: bytes | np.ndarray
    networks: tuple[int, ...]


class Batch(NamedTuple):
    """One network's float32 outputs for some rows, by the arrays' names."""

    network: int
    rows: np.ndarray
    arrays: dict[str, np.ndarray]


class Unreadable(NamedTuple):
    """A row whose image could not be decoded."""

    row: int
    reason: str
