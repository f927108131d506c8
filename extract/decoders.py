"""Decodes chunks of images, in this process or in helper processes that import no torch.

The helpers are fresh interpreters. A fork would inherit OpenMP's and CUDA's broken state, and
`multiprocessing` would run the user's script again and cannot start from a Dask worker.
"""

import pickle
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from oodlake.data_manifests.decoding import decode, is_plain_jpeg
from oodlake.errors import DatasetError, UnreadableImageError
from oodlake.extract.framing import Framing
from oodlake.extract.records import Item, Unreadable


@dataclass(frozen=True)
class LeftEncoded:
    """A framing for a device that decodes plain JPEGs itself. Pillow reads the other images."""

    framing: Framing
    exif: bool

    def __call__(self, picture: Image.Image) -> np.ndarray:
        return self.framing(picture)


#: Turns a picture into one input of a network. Networks with equal readers share the result.
Reader = Callable[[Image.Image], np.ndarray]


class Piece(NamedTuple):
    """Some rows' inputs for one network, all of one shape; of dtype object if left encoded."""

    network: int
    rows: np.ndarray
    inputs: np.ndarray


def decode_chunk(
    items: Sequence[Item], readers: Sequence[Reader], exif: bool
) -> list[Piece | Unreadable]:
    """Decodes each image once. `readers` holds one reader a network."""
    if pieces := _stacked_as_they_are(items, readers):
        return pieces
    first_equal = [readers.index(reader) for reader in readers]
    wanted = {
        networks: {first_equal[network] for network in networks}
        for networks in {item.networks for item in items}
    }
    found: list[Piece | Unreadable] = []
    groups = defaultdict(list)
    for item in items:
        picture = None
        inputs: dict[int, Any] = {}
        try:
            for index in wanted[item.networks]:
                if isinstance(readers[index], LeftEncoded) and is_plain_jpeg(item.image, exif):
                    inputs[index] = item.image
                else:
                    picture = decode(item.image, exif) if picture is None else picture
                    inputs[index] = readers[index](picture)
        except UnreadableImageError as error:
            found.append(Unreadable(item.row, str(error)))
            continue
        for index, value in inputs.items():
            shape = None if isinstance(readers[index], LeftEncoded) else value.shape
            groups[index, shape, item.networks].append((item.row, value))
    for (index, shape, networks), members in groups.items():
        rows, values = zip(*members, strict=True)
        stacked = np.array(values) if shape else np.fromiter(values, object, len(values))
        found += [Piece(n, np.array(rows), stacked) for n in networks if first_equal[n] == index]
    return found


def _stacked_as_they_are(items: Sequence[Item], readers: Sequence[Reader]) -> list[Any]:
    """The pieces of a chunk of arrays that need no framing, as CIFAR's; otherwise none."""
    _, first, networks = items[0]
    if not isinstance(first, np.ndarray):
        return []
    framings = [reader for n in networks if isinstance(reader := readers[n], Framing)]
    if len(framings) < len(networks) or not all(framing.keeps(first) for framing in framings):
        return []
    rows, images, needs = zip(*items, strict=True)
    kinds = {(getattr(image, "shape", None), getattr(image, "dtype", None)) for image in images}
    if len(kinds) > 1 or len(set(needs)) > 1:
        return []
    stacked = np.array(images).reshape(len(images), *first.shape[:2], -1)
    return [Piece(network, np.array(rows), stacked) for network in networks]


class DecoderProcess:
    """Runs `decode_chunk` in a helper process, for one thread. The helper ends with its socket."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)
        start = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
        with theirs:
            # In a session of its own, it does not get the terminal's Ctrl-C.
            self._process = subprocess.Popen(
                [sys.executable, "-c", start, *map(str, sys.path)],
                stdin=theirs.fileno(),
                start_new_session=True,
            )

    def decode_chunk(
        self, items: Sequence[Item], readers: Sequence[Reader], exif: bool
    ) -> list[Piece | Unreadable]:
        try:
            _send(self._socket, (items, readers, exif))
            return _receive(self._socket)
        except (EOFError, OSError):
            raise DatasetError(
                f"A decoding process ended with status {self._process.wait()} among rows "
                f"{items[0].row} to {items[-1].row}. If memory ran out, use fewer workers."
            ) from None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()


def serve() -> None:
    """The helper's loop."""
    parent = socket.socket(fileno=0)
    parent.setblocking(True)
    with suppress(EOFError, ConnectionError):
        while True:
            _send(parent, decode_chunk(*_receive(parent)))


def _send(peer: socket.socket, message: object) -> None:
    # Arrays travel beside the pickle, so that no copy of them is made while holding the GIL.
    arrays: list[pickle.PickleBuffer] = []
    parts = [memoryview(pickle.dumps(message, 5, buffer_callback=arrays.append))]
    parts += [array.raw() for array in arrays]
    peer.sendall(np.array([len(parts), *map(len, parts)], np.int64).data)
    for part in parts:
        peer.sendall(part)


def _receive(peer: socket.socket) -> Any:
    count = _read(peer, 8).view(np.int64)[0]
    first, *arrays = [_read(peer, size).data for size in _read(peer, 8 * count).view(np.int64)]
    return pickle.loads(first, buffers=arrays)  # written by `_send`, over a private socket


def _read(peer: socket.socket, size: int) -> np.ndarray:
    content = np.empty(size, np.uint8)
    rest = content.data
    while len(rest):
        if not (received := peer.recv_into(rest, len(rest), socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[received:]
    return content
