"""Decodes a data set once, into a temporary file that every epoch then reads in any order.

The file is mapped, so it may be larger than memory. It has no name, so a kill leaves nothing.
"""

import hashlib
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.digests import image_digest
from oodlake.data_manifests.images import open_images
from oodlake.errors import DatasetError, StorageError, UnreadableImageError, some_of
from oodlake.extract.decoders import Piece, decode_chunk
from oodlake.extract.framing import Framing
from oodlake.extract.records import Item, Unreadable

_CHUNK = 32


class Spool:
    """A data set that is listed at once and read on demand."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.images = open_images(dataset)
        self.unreadable: dict[int, str] = {}
        self._digest: str | None = None

    def digest(self) -> str:
        """Of the images' content, in order: a copy elsewhere is the same data."""
        if self._digest is None:
            deque(self._items(), maxlen=0)
        return str(self._digest)

    def decode(self, framing: Framing, shape: tuple[int, int, int], folder: Path) -> np.ndarray:
        """The pixels of all but the unreadable rows, of shape (rows, *shape)."""
        name, size = self.dataset.name, len(self.images) * int(np.prod(shape))
        if framing.size != shape[:2]:
            raise DatasetError(
                f"Data set {name!r}: its `preprocess` must give the model's {shape[0]}×{shape[1]} "
                "pixels."
            )
        folder.mkdir(parents=True, exist_ok=True)
        if size > (free := shutil.disk_usage(folder).free):
            raise StorageError(
                f"Data set {name!r} takes {size / 1e9:,.1f} GB once decoded, and {folder} has "
                f"{free / 1e9:,.1f} GB free. Set `scratch` to a folder with more room."
            )
        with tempfile.TemporaryFile(dir=folder) as file:
            for piece in self._pieces(framing):
                if isinstance(piece, Unreadable):
                    self.unreadable[piece.row] = piece.reason
                else:
                    file.write(piece.inputs.data)
            file.flush()
            self._refuse_unreadable()
            rows = len(self.images) - len(self.unreadable)
            return np.asarray(np.memmap(file, np.uint8, "r", shape=(rows, *shape)))

    def _items(self) -> Iterator[Item]:
        digest = hashlib.sha256()
        for row, image in enumerate(self.images.read(range(len(self.images)))):
            if isinstance(image, UnreadableImageError):
                self.unreadable[row] = str(image)
                digest.update(b"unreadable")
            else:
                digest.update(image_digest(image))
                yield Item(row, image, (0,))
        self._digest = digest.hexdigest()

    def _pieces(self, framing: Framing) -> Iterator[Piece | Unreadable]:
        """In order. Pillow releases the GIL, so threads decode side by side."""
        items, threads = self._items(), torch.get_num_threads()
        pending: deque[Future[list[Piece | Unreadable]]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            while chunk := list(islice(items, _CHUNK)):
                pending.append(pool.submit(decode_chunk, chunk, [framing], self.dataset.exif))
                if len(pending) > threads:
                    yield from pending.popleft().result()
            for future in pending:
                yield from future.result()

    def _refuse_unreadable(self) -> None:
        some_left = len(self.unreadable) < len(self.images)
        if not self.unreadable or (self.dataset.skip_unreadable and some_left):
            return
        keys = self.images.listing["key"]
        listed = (f"{keys[row]} ({why})" for row, why in sorted(self.unreadable.items()))
        raise UnreadableImageError(
            f"Data set {self.dataset.name!r}: {len(self.unreadable):,} of its images cannot be "
            f"read: {some_of(listed)}. Mend them, or set `skip_unreadable = true` in its table."
        )
