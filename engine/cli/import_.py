"""`oodlake import STORE MODEL DATASET [FILE]`."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from oodlake.cli import options
from oodlake.cli.array_files import Column, batches, open_column, open_columns
from oodlake.data_manifests.text_files import read_list
from oodlake.errors import ArrayError, StoreError, some_of
from oodlake.models import HeadKind
from oodlake.store import Store
from oodlake.store.batches import as_numbers

_ARRAYS = ("logits", "features", "labels", "keys")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "An ARRAY is FILE or FILE:NAME, in .npy, .npz, .safetensors, .pt or .parquet."
    options.add_store(parser)
    parser.add_argument("model", metavar="MODEL", help="the model's name")
    parser.add_argument("dataset", metavar="DATASET", help="the data set's name")
    parser.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help=f"holds any of {', '.join(_ARRAYS)}"
    )
    for name in _ARRAYS:
        parser.add_argument(f"--{name}", metavar="ARRAY")
    for flag, meaning in (("--score", "accept"), ("--outlier-score", "reject")):
        text = f"a ready-made score for which higher means {meaning}"
        parser.add_argument(flag, action="append", default=[], metavar="NAME=ARRAY", help=text)
    model = parser.add_argument_group("the model, needed with its first set only")
    model.add_argument("--head", choices=get_args(HeadKind))
    model.add_argument("--weight", metavar="ARRAY", help="the last layer's, (outputs, width)")
    model.add_argument("--bias", metavar="ARRAY")
    model.add_argument("--class-names", metavar="FILE", help="one on each line")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--append", action="store_true", help="add rows to a stored set")
    mode.add_argument("--replace", action="store_true", help="drop the rows that the set has")


def run(arguments: argparse.Namespace) -> int:
    columns = _columns(arguments)
    described = {
        "head": arguments.head,
        "weight": arguments.weight and open_column(arguments.weight, "weight").whole(),
        "bias": arguments.bias and open_column(arguments.bias, "bias").whole(),
        "class_names": arguments.class_names and read_list(arguments.class_names),
    }
    given = {key: value for key, value in described.items() if value is not None}
    store = Store(arguments.store)
    is_new = not store.layout.import_folder(arguments.model).children()
    if is_new:
        store.add_model(arguments.model, **given)
    elif given:
        _describe_again(store, arguments, given)
    mode = {"append": arguments.append, "replace": arguments.replace}
    try:
        store.add_batches(arguments.model, arguments.dataset, batches(columns), **mode)
    except ArrayError:
        if is_new and not store.layout.imported_sets(arguments.model):
            store.remove_model(arguments.model)  # or the corrected command would clash with it
        raise
    n_rows = next(iter(columns.values())).shape[0]
    print(f"Imported {n_rows:,} rows of {', '.join(columns)} into {arguments.store}")
    return 0


def _describe_again(store: Store, arguments: argparse.Namespace, given: dict[str, Any]) -> None:
    """Adds to a model's description. It changes only along with all the model's outputs."""
    layout, name = store.layout, arguments.model
    record = layout.imported_model(layout.import_folder(name))
    weight, bias = layout.array(record.weight), layout.array(record.bias)
    known: dict[str, Any] = {"weight": weight, "bias": bias, "class_names": record.class_names}
    known |= {"head": record.head, "digest": record.weights_digest}
    replaces_all = arguments.replace and set(layout.imported_sets(name)) <= {arguments.dataset}
    for key, value in given.items():
        if not (replaces_all or known[key] is None or np.array_equal(known[key], value)):
            raise StoreError(
                f"Model {name!r} has outputs of another {key}. Import these under another name."
            )
    if replaces_all and "weight" in given:
        known["bias"] = None
    store.add_model(name, **known | given, replace=True)


def _columns(arguments: argparse.Namespace) -> dict[str, Column]:
    references = {}
    if arguments.file:
        held = open_columns(arguments.file)
        for name in _ARRAYS:
            if found := [n for n in held if n.lower() in (name, name.removesuffix("s"))]:
                references[name] = f"{arguments.file}:{found[0]}"
        if not references:
            raise ArrayError(
                f"{arguments.file} has no array named {' or '.join(_ARRAYS)}, only "
                f"{some_of(map(repr, held))}. Say which is which, as in --logits FILE:NAME."
            )
    references |= {name: getattr(arguments, name) for name in _ARRAYS if getattr(arguments, name)}
    columns = {name: open_column(reference, name) for name, reference in references.items()}
    for entry in [*arguments.score, *arguments.outlier_score]:
        name, _, reference = entry.partition("=")
        if not (name and reference):
            raise ArrayError(f"A ready-made score is NAME=ARRAY, not {entry!r}.")
        column = open_column(reference, name)
        columns[f"scores/{name}"] = column if entry in arguments.score else _negated(column)
    if not columns:
        raise ArrayError("There is nothing to import. Give a FILE, or --logits or --score.")
    return columns


def _negated(column: Column) -> Column:
    return replace(
        column, pieces=lambda n: (-1.0 * as_numbers(p, "A score") for p in column.pieces(n))
    )
