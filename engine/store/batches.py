"""Checks the arrays that users bring, and cuts or joins them into pieces of a shard's size."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
import xxhash

from oodlake.errors import ArrayError, suggest
from oodlake.store.files import raw_bytes
from oodlake.store.shards import rows_per_shard

FIELDS = ("logits", "features", "labels", "keys", "scores", "layers")


@dataclass(frozen=True)
class Batch:
    arrays: dict[str, np.ndarray]
    labels: pl.Series | None
    keys: pl.Series | None

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, rows: slice) -> Self:
        columns = (None if c is None else c[rows] for c in (self.labels, self.keys))
        return type(self)({name: a[rows] for name, a in self.arrays.items()}, *columns)

    @property
    def layout(self) -> dict[str, Any]:
        """What every batch of a set has in common."""
        labels = None if self.labels is None else self.labels.dtype
        return {
            "widths": {name: array.shape[1] for name, array in self.arrays.items()},
            "labels": labels and ("named" if labels == pl.String else "numbered"),
            "keys": self.keys is not None,
        }

    def rows(self, first_number: int) -> pl.DataFrame:
        numbers = pl.int_range(first_number, first_number + len(self), eager=True)
        digests = output_digests(self.arrays[name] for name in sorted(self.arrays))
        return pl.DataFrame(
            {
                "key": numbers.cast(pl.String) if self.keys is None else self.keys,
                "digest": pl.Series(digests, dtype=pl.Binary),
            }
        ).with_columns(label=pl.lit(None, pl.Int64) if self.labels is None else self.labels)


def output_digests(arrays: Iterable[np.ndarray]) -> list[bytes]:
    """With no image at hand, equal outputs are the evidence that two rows are one image."""
    with np.errstate(over="ignore"):
        values = np.hstack(list(arrays), dtype=np.float32, casting="same_kind")
    raw, step = raw_bytes(values), 4 * values.shape[1]
    return [xxhash.xxh3_128_digest(raw[at : at + step]) for at in range(0, len(raw), step)]


def checked_batch(given: Mapping[str, Any], title: str) -> Batch:
    """Checks shapes and types. No array is read or copied, so it may be a huge memory map."""
    for field in given:
        if field not in FIELDS:
            raise ArrayError(f"{title}: unknown array {field!r}. {suggest(field, FIELDS)}")
    named = {name: given[name] for name in ("logits", "features") if given.get(name) is not None}
    for field, prefix in (("scores", "score"), ("layers", "layer")):
        group = {} if given.get(field) is None else given[field]
        if not isinstance(group, Mapping):
            raise ArrayError(f"{title}: {field} must be a dict of arrays by name.")
        named |= {f"{prefix}.{name}": values for name, values in sorted(group.items())}
    if not named:
        raise ArrayError(f"{title}: give logits, features or scores.")
    arrays = {name: _matrix(values, name, title) for name, values in named.items()}
    labels = _labels(given.get("labels"), title)
    keys = None if given.get("keys") is None else _vector(given["keys"], f"{title}: keys")
    if keys is not None and keys.has_nulls():
        raise ArrayError(f"{title}: a key is empty.")
    columns = {**arrays, "labels": labels, "keys": keys}
    lengths = {name: len(values) for name, values in columns.items() if values is not None}
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise ArrayError(f"{title}: the numbers of rows differ: {counts}.")
    return Batch(arrays, labels, None if keys is None else keys.cast(pl.String))


def shard_sized(batches: Iterable[Batch], title: str) -> Iterator[Batch]:
    """The same rows as finite floats, in pieces of at most one shard."""
    held: list[Batch] = []
    n_held = n_done = 0
    for batch in batches:
        if held and batch.layout != held[0].layout:  # not joined: the log names the difference
            yield _joined(held)
            held, n_held = [], 0
        limit = rows_per_shard(sum(a.shape[1] * a.itemsize for a in batch.arrays.values()))
        start = 0
        while start < len(batch):
            piece = batch[start : start + max(1, limit - n_held)]
            n_held += len(piece)
            # Rows that wait are copied, since a caller may fill the same buffer again.
            held.append(_finite_floats(piece, title, n_done, copy=n_held < limit))
            start, n_done = start + len(piece), n_done + len(piece)
            if n_held >= limit:
                yield _joined(held)
                held, n_held = [], 0
    if held:
        yield _joined(held)


def as_numbers(values: Any, what: str) -> np.ndarray:
    """An array of real numbers, from anything that NumPy can read, torch's tensors included."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if "bfloat16" in str(values.dtype) else values
    try:
        array = np.asarray(values)
    except ValueError:
        raise ArrayError(f"{what} has rows of different lengths.") from None
    if array.dtype.kind not in "fiub":
        raise ArrayError(f"{what} must hold real numbers, not {array.dtype}.")
    return array


def first_non_finite_row(values: np.ndarray) -> int | None:
    finite = np.isfinite(values)
    return None if finite.all() else int(finite.reshape(len(values), -1).all(axis=1).argmin())


def _matrix(values: Any, name: str, title: str) -> np.ndarray:
    array = as_numbers(values, f"{title}: {name}")
    is_score = name.startswith("score.")
    if array.ndim == 1 and (is_score or name == "logits"):
        array = array[:, None]
    if array.ndim != 2 or array.shape[1] == 0 or (is_score and array.shape[1] != 1):
        wanted = "(rows,)" if is_score else "(rows, width)"
        raise ArrayError(f"{title}: {name} must have the shape {wanted}, not {array.shape}.")
    return array


def _vector(values: Any, what: str) -> pl.Series:
    if not isinstance(values, pl.Series):
        try:
            values = _series(as_numbers(values, what) if hasattr(values, "detach") else values)
        except ValueError as error:
            raise ArrayError(
                f"{what} must have the shape (rows,), of numbers or text: {error}"
            ) from None
    return values if values.dtype.is_numeric() else values.cast(pl.String)


def _series(values: Any) -> pl.Series:
    array = np.asarray(values)
    if array.ndim != 1 and array.shape[1:] != (1,):
        raise ValueError(f"its shape is {array.shape}.")
    if array.dtype.kind == "O":
        items = [v if v is None or isinstance(v, int | str) else str(v) for v in array.flat]
        return pl.Series(items, strict=False)
    return pl.Series(array.reshape(-1).astype(array.dtype.newbyteorder("=")))


def _labels(values: Any, title: str) -> pl.Series | None:
    if values is None:
        return None
    labels = _vector(values, f"{title}: labels")
    if labels.dtype == pl.String:
        return labels
    numbers = labels.cast(pl.Int64, strict=False)
    if (odd := numbers.ne_missing(labels)).any():
        raise ArrayError(f"{title}: the label {labels.filter(odd)[0]} is no class index or name.")
    return numbers.set(numbers < 0, None)  # a negative label is the field's mark for "no class"


def _finite_floats(batch: Batch, title: str, first_row: int, copy: bool) -> Batch:
    arrays = {}
    for name, values in batch.arrays.items():
        size = values.itemsize if values.dtype.kind == "f" and values.itemsize < 8 else 8
        arrays[name] = np.array(values, f"<f{size}", order="C", copy=copy or None)
        if (row := first_non_finite_row(arrays[name])) is not None:
            raise ArrayError(f"{title}: row {first_row + row:,} of {name} is NaN or infinite.")
    return Batch(arrays, batch.labels, batch.keys)


def _joined(pieces: list[Batch]) -> Batch:
    if len(pieces) == 1:
        return pieces[0]
    arrays = {name: np.concatenate([p.arrays[name] for p in pieces]) for name in pieces[0].arrays}
    labels = [p.labels for p in pieces if p.labels is not None]
    keys = [p.keys for p in pieces if p.keys is not None]
    return Batch(arrays, *(pl.concat(column) if column else None for column in (labels, keys)))
