"""The store's kinds of checked file: JSON records, checksummed bytes, and content-named blobs."""

import io
import json
import math
from typing import Any

import numpy as np
import xxhash
from fastcrc import crc32

from oodlake.data_manifests.locations import Bytes, Location
from oodlake.errors import DamagedError


def fingerprint(*values: Any) -> str:
    """32 hex digits that stand for JSON values and arrays."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=_stand_in).encode())


def _stand_in(value: np.ndarray) -> list[Any]:
    return [value.dtype.str, value.shape, xxhash.xxh3_128_hexdigest(raw_bytes(value))]


def raw_bytes(array: np.ndarray) -> memoryview:
    """An array's values in row order, with no copy where it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def checksum(*parts: Bytes) -> int:
    """CRC32C, as in Zarr's codec of that name."""
    value = 0
    for part in parts:
        value = crc32.iscsi(part, value)
    return value


def file_digest(file: Location) -> str | None:
    """A digest of a file or a folder of files; None where there is none."""
    if file.stat() is not None:
        return xxhash.xxh3_128_hexdigest(file.view())
    paths = sorted(entry.path for entry in file.walk())
    return fingerprint([(path, file_digest(file / path)) for path in paths]) if paths else None


def view_stored(file: Location) -> memoryview:
    """The bytes of a file that has to exist."""
    try:
        return file.view()
    except FileNotFoundError:
        raise DamagedError(f"{file} is missing.") from None


def encode_record(record: dict[str, Any]) -> bytes:
    return json.dumps({"checksum": fingerprint(record), "record": record}).encode()


def read_record(file: Location) -> dict[str, Any]:
    try:
        stored = json.loads(bytes(view_stored(file)))
        if stored["checksum"] == fingerprint(stored["record"]):
            return dict(stored["record"])
    except (ValueError, KeyError, TypeError):
        pass
    raise DamagedError(f"{file} fails its checksum.")


def write_checksummed(file: Location, *parts: Bytes) -> int:
    """Writes the parts and then their checksum, which it returns."""
    value = checksum(*parts)
    file.write(*parts, value.to_bytes(4, "little"))
    return value


def view_checksummed(file: Location) -> tuple[memoryview, int]:
    """What `write_checksummed` wrote, and its checksum."""
    content = view_stored(file)
    value = checksum(content[:-4])
    if len(content) <= 4 or content[-4:] != value.to_bytes(4, "little"):
        raise DamagedError(f"{file} fails its checksum.")
    return content[:-4], value


def put_blob(folder: Location, content: bytes, suffix: str) -> str:
    """Stores bytes under their digest, and returns that name."""
    name = xxhash.xxh3_128_hexdigest(content) + suffix
    try:
        view_blob(folder / name)
    except DamagedError:
        (folder / name).write(content)
    return name


def view_blob(file: Location) -> memoryview:
    content = view_stored(file)
    if xxhash.xxh3_128_hexdigest(content) != file.name.partition(".")[0]:
        raise DamagedError(f"{file} fails its checksum.")
    return content


def npy_parts(array: np.ndarray) -> tuple[bytes, memoryview]:
    """The header and the body of a .npy file."""
    header = io.BytesIO()
    layout = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(header, layout)
    return header.getvalue(), raw_bytes(array)


def npy_view(content: memoryview) -> np.ndarray:
    """The array in the bytes of a .npy file, not copied."""
    header = io.BytesIO(content[:4096])
    np.lib.format.read_magic(header)
    shape, _, dtype = np.lib.format.read_array_header_1_0(header)
    return np.frombuffer(content, dtype, math.prod(shape), header.tell()).reshape(shape)
