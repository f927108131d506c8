"""Reads the tensors and plain values in a file from `torch.save`, and refuses any other object."""

import argparse
import io
import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from oodlake.errors import ModelError

# Inert values that training scripts save beside the weights.
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")),
]
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_OLD_TYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
_OLD_SKIPPED = ("argparse.Namespace", "numpy.dtype", "multiarray.scalar", "_codecs.encode")


class _ForeignObjectError(Exception):
    """Its argument is the name of a class or function that the file asks for."""


def load_saved(path: str | Path, content: bytes | None = None) -> object:
    """What was saved. Without `content`, the file is local, and is mapped where that can be."""
    file: Any = path if content is None else io.BytesIO(content)
    try:
        if zipfile.is_zipfile(file):
            return _load_zipped(path if content is None else io.BytesIO(content))
        return _load_old(io.BytesIO(Path(path).read_bytes() if content is None else content))
    except _ForeignObjectError as error:
        raise ModelError(
            f"{path} holds a pickled object ({error}), and loading that could run code. "
            "Save tensors alone, as in torch.save(model.state_dict(), path)."
        ) from None


def _load_zipped(file: str | Path | BinaryIO) -> object:
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            is_local = isinstance(file, str | Path)
            return torch.load(file, map_location="cpu", weights_only=True, mmap=is_local)
    except pickle.UnpicklingError as error:
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise _ForeignObjectError(found[1]) from None
        raise


def _load_old(file: io.BytesIO) -> object:
    """The format before torch 1.6, in which many papers' weights were published.

    torch now opens it only by unpickling freely. It is five pickles (a magic number, a version,
    system facts, the object, its storages' keys) and then each storage's length and bytes.
    """
    storages: dict[str, torch.Tensor] = {}
    room = len(file.getbuffer())

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            """Imports nothing: the few names that a state dict needs get stand-ins."""
            full_name = f"{module}.{name}"
            if module in ("torch", "torch.cuda") and name in _OLD_TYPES:
                return _OLD_TYPES[name]
            if full_name == "collections.OrderedDict":
                return OrderedDict
            if full_name in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
                return lambda flat, start, size, stride, *_: flat.as_strided(size, stride, start)
            if full_name == "torch._utils._rebuild_parameter":
                return lambda tensor, *_: tensor
            if full_name.endswith(_OLD_SKIPPED):
                return type("Skipped", (), {"__init__": _ignore, "__setstate__": _ignore})
            raise _ForeignObjectError(full_name)

        def persistent_load(self, pid: Any) -> torch.Tensor:
            nonlocal room
            if pid[0] != "storage":
                raise _ForeignObjectError("a whole module")
            _, dtype, key, _, count, view = pid
            if key not in storages:
                room -= count * dtype.itemsize
                if room < 0 or view is not None:
                    raise pickle.UnpicklingError("a storage is not in the file")
                storages[key] = torch.zeros(count, dtype=dtype)
            return storages[key]

    if Reader(file).load() != _OLD_MAGIC:
        raise pickle.UnpicklingError("not from torch.save")
    _, _, saved, keys = (Reader(file).load() for _ in range(4))
    if sorted(keys) != sorted(storages):
        raise pickle.UnpicklingError("a storage is missing")
    for storage in map(storages.__getitem__, keys):
        count = int.from_bytes(file.read(8), "little")
        if count != len(storage) or file.readinto(storage.numpy().data) != storage.nbytes:
            raise pickle.UnpicklingError("a storage is cut short")
    return saved


def _ignore(*_: object) -> None:
    pass
