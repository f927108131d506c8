"""Fitted detectors and scores. All of it can be made again, so a damaged entry counts as absent."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from oodlake.data_manifests.locations import DiskLocation, Location
from oodlake.errors import DamagedError, StorageError
from oodlake.store import files

State = dict[str, np.ndarray]
_LARGEST_IN_MEMORY = 32 << 20


@dataclass(frozen=True)
class Cache:
    """Entries are named `HOME/KEY`. HOME is the stored set that they were made from, for `gc`."""

    folder: Location

    def scores(self, name: str) -> np.ndarray | None:
        with contextlib.suppress(DamagedError):
            return self._array(f"{name}.npy").copy()  # a map each would use up the descriptors
        return None

    def keep_scores(self, name: str, scores: np.ndarray) -> None:
        with contextlib.suppress(StorageError):  # a read-only or full store is still evaluated
            files.write_checksummed(self.folder / f"{name}.npy", *files.npy_parts(scores))

    def state(self, name: str, loaded: State) -> State | None:
        """A fit. Arrays that are in `loaded` are shared, so that detectors can share their work."""
        with contextlib.suppress(DamagedError):
            paths = files.read_record(self.folder / f"{name}.json")
            for path in set(paths.values()) - set(loaded):
                loaded[path] = self._array(path)
            return {field: loaded[path] for field, path in paths.items()}
        return None

    def keep_state(self, name: str, state: Mapping[str, Any], written: dict[int, str]) -> bool:
        """Says whether the fit could be stored. `written` has the arrays stored so far, by `id`."""
        home, paths = name.partition("/")[0], {}
        try:
            for field, value in state.items():
                if id(value) not in written:
                    array = np.asarray(value)
                    path = f"{home}/{files.fingerprint(array)}.npy"
                    files.write_checksummed(self.folder / path, *files.npy_parts(array))
                    written[id(value)] = path
                paths[field] = written[id(value)]
            (self.folder / f"{name}.json").write(files.encode_record(paths))
        except StorageError:
            return False
        return True

    def scratch(self, shape: Any, dtype: Any = np.float64) -> np.ndarray:
        """Room for a bank. A large one lies in a nameless file, beside the store if it can."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if size <= _LARGEST_IN_MEMORY:
            return np.empty(shape, dtype)
        store = self.folder.parent
        beside = isinstance(store, DiskLocation) and os.access(store.url, os.W_OK)
        folder = store.url if beside else tempfile.gettempdir()
        with tempfile.TemporaryFile(dir=folder) as file:
            try:
                if hasattr(os, "posix_fallocate"):  # or a full disk would be a SIGBUS
                    os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                raise StorageError(
                    f"A detector's bank needs {size / 1e9:.1f} GB in {folder}: {error.strerror}."
                ) from None
            return np.asarray(np.memmap(file, dtype, "w+", shape=shape))

    def _array(self, path: str) -> np.ndarray:
        return files.npy_view(files.view_checksummed(self.folder / path)[0])
