"""The public face of a store: bringing in outputs that users already have."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from oodlake.data_manifests.locations import Location, locate
from oodlake.data_manifests.text_files import read_list
from oodlake.errors import ArrayError, StoreError, suggest
from oodlake.models import HeadKind
from oodlake.store import files
from oodlake.store.batches import Batch, as_numbers, checked_batch, shard_sized
from oodlake.store.imports import ImportLog
from oodlake.store.layout import Layout
from oodlake.store.records import ModelRecord


class Store:
    """A folder or `s3://` URL of network outputs. It is created by the first write."""

    def __init__(self, path: "str | os.PathLike[str] | Location") -> None:
        self.layout = Layout(locate(path))
        self._last_log: ImportLog | None = None

    def __repr__(self) -> str:
        return f"Store({self.layout.root.url!r})"

    def add_model(
        self,
        name: str,
        *,
        head: str = "plain",
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        class_names: "Sequence[str] | str | os.PathLike[str] | None" = None,
        digest: str | None = None,
        replace: bool = False,
    ) -> None:
        """Declares a model whose outputs will be imported.

        `weight`, of shape (outputs, width), and `bias` are its last linear layer. `digest`
        identifies its weights, for a guard to check. `replace` changes a model's description and
        keeps its outputs.
        """
        title = f"Model {_checked_name(name)!r}"
        matrix, offset = _head_arrays(weight, bias, title)
        if head not in (kinds := get_args(HeadKind)):
            raise StoreError(f"{title}: unknown head {head!r}. {suggest(str(head), kinds)}")
        if not isinstance(digest, str | None):
            raise StoreError(f"{title}: the digest must be text, not {digest!r}.")
        self.layout.mark()
        record = ModelRecord(
            name,
            head,
            self.layout.put_array(matrix),
            self.layout.put_array(offset),
            None if class_names is None else read_list(class_names),
            digest,
        )
        file, content = self.layout.import_folder(name) / "model.json", asdict(record)
        self._check_widths(record, {}, title)
        if not replace and file.stat() and files.read_record(file) != content:
            raise StoreError(
                f"{title} is in the store already, with another head, weights or class names. "
                "Use another name, or say replace to change its description."
            )
        for dataset, commit in self.layout.imported_sets(name).items():
            self._check_widths(record, commit["layout"]["widths"], f"{title}, set {dataset!r}")
        file.write(files.encode_record(content))

    def add_outputs(
        self,
        model: str,
        dataset: str,
        *,
        logits: ArrayLike | None = None,
        features: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        keys: ArrayLike | None = None,
        scores: Mapping[str, ArrayLike] | None = None,
        layers: Mapping[str, ArrayLike] | None = None,
        append: bool = False,
        replace: bool = False,
    ) -> None:
        """Stores a model's outputs on a data set, one row an image: all of them, or none.

        `labels` are class indices or names. `keys` name the images; by default they are the row
        numbers. `scores` are ready-made scores by name, higher meaning "accept". A set that exists
        needs `append` or `replace`.
        """
        batch = {"logits": logits, "features": features, "labels": labels, "keys": keys}
        batch_with_groups = {**batch, "scores": scores, "layers": layers}
        self.add_batches(model, dataset, [batch_with_groups], append=append, replace=replace)

    def add_batches(
        self,
        model: str,
        dataset: str,
        batches: Iterable[Mapping[str, Any]],
        *,
        append: bool = False,
        replace: bool = False,
    ) -> None:
        """`add_outputs` for a stream of dicts of its arrays, which need not fit in memory."""
        title = f"Model {model!r}, set {_checked_name(dataset)!r}"
        if append and replace:
            raise StoreError(f"{title}: say append or replace, not both.")
        record = self._imported(model)

        def checked(given: Mapping[str, Any]) -> Batch:
            return checked_batch(given, title)

        def fitting(batch: Batch) -> Batch:
            self._check_widths(record, batch.layout["widths"], title)
            return batch

        log = self.layout.import_log(model, dataset)
        if self._last_log is None or self._last_log.folder != log.folder:
            self._last_log = log
        pieces = map(fitting, shard_sized(map(checked, batches), title))
        mode = "append" if append else "replace" if replace else "create"
        self._last_log.add(dataset, pieces, record.head, mode, title)

    def remove_model(self, name: str) -> None:
        """Deletes an imported model with all its outputs, for good."""
        folder = self.layout.import_folder(name)
        if not folder.children():
            self._imported(name)  # says that it is unknown
        self._last_log = None
        folder.delete()

    def _imported(self, model: str) -> ModelRecord:
        folder = self.layout.import_folder(_checked_name(model))
        if not folder.children():
            known = self.layout.imported_models()
            hint = suggest(model, known) if known else ""
            raise StoreError(f"The store has no imported model {model!r}: call add_model. {hint}")
        return self.layout.imported_model(folder)

    def _check_widths(self, model: ModelRecord, widths: Mapping[str, int], title: str) -> None:
        weight = self.layout.array(model.weight)
        n_outputs = widths.get("logits")
        if weight is not None:
            for name, size in zip(("logits", "features"), weight.shape, strict=True):
                if widths.get(name, size) != size:
                    raise ArrayError(
                        f"{title}: {name} has {widths[name]} columns, but the weight's shape "
                        f"(outputs, width) is {weight.shape}."
                    )
            n_outputs = len(weight)
        if n_outputs is not None:
            check_columns(model, n_outputs, title)


def check_columns(model: ModelRecord, n_outputs: int, title: str) -> None:
    """Refuses a number of logits that does not fit the kind of head or the class names."""
    if model.head == "discriminator":
        if n_outputs != 1:
            raise ArrayError(f"{title}: a discriminator head has 1 logit, not {n_outputs}.")
        return
    n_classes = n_outputs - (model.head != "plain")
    if n_classes < 2:
        raise ArrayError(
            f"{title}: a {model.head} head with {n_outputs} logit(s) has fewer than two classes. "
            'For one in-or-out logit, use head = "discriminator".'
        )
    if model.class_names is not None and len(model.class_names) != n_classes:
        raise ArrayError(
            f"{title}: there are {len(model.class_names)} class names, but a {model.head} head "
            f"with {n_outputs} logits has {n_classes} classes."
        )


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise StoreError(f"A model or data set needs a name that is text, not {name!r}.")
    return name


def _head_arrays(
    weight: ArrayLike | None, bias: ArrayLike | None, title: str
) -> tuple[np.ndarray | None, np.ndarray | None]:
    if weight is None:
        if bias is not None:
            raise ArrayError(f"{title}: a bias needs its weight.")
        return None, None
    matrix = as_numbers(weight, f"{title}: weight")
    if matrix.ndim != 2 or not matrix.size:
        raise ArrayError(f"{title}: weight must be (outputs, width), not {matrix.shape}.")
    offset = np.zeros_like(matrix[:, 0]) if bias is None else as_numbers(bias, f"{title}: bias")
    if offset.shape != matrix.shape[:1]:
        raise ArrayError(
            f"{title}: bias must be ({len(matrix)},) as the weight, not {offset.shape}."
        )
    if not (np.isfinite(matrix).all() and np.isfinite(offset).all()):
        raise ArrayError(f"{title}: the weight or the bias holds NaN or infinity.")
    dtype = np.result_type(matrix.dtype, offset.dtype, np.float32).name
    return matrix.astype(dtype), offset.astype(dtype)
