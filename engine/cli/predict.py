"""`oodlake predict GUARD IMAGES`."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from oodlake.cli import options
from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats.trees import IMAGE_SUFFIXES, suffix_of
from oodlake.data_manifests.images import open_images
from oodlake.data_manifests.locations import locate
from oodlake.data_manifests.user_code import load_object
from oodlake.errors import StudyError, UnreadableImageError, needs_extra, some_of, suggest
from oodlake.extract.records import Batch, Item, Unreadable
from oodlake.guard import Guard, load_guard
from oodlake.study import read_study
from oodlake.tables.escaping import visible
from oodlake.tables.formats import render

if TYPE_CHECKING:
    from oodlake.extract import Network

# A detector with a large state is far quicker on many rows at once than on each small batch.
_ROWS_A_VERDICT = 1024


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("guard", metavar="GUARD", help="a file from `oodlake export`")
    parser.add_argument("images", metavar="IMAGES", help="a folder, an archive or one image")
    parser.add_argument("--study", type=Path, help="build the model as this study describes it")
    parser.add_argument("--model", help="its name in the study (default: the guard's)")
    parser.add_argument("--checkpoint", help="where the model's weights are now")
    parser.add_argument("--code", metavar="python:MODULE:CLASS", help="for your own detector")
    parser.add_argument("--output", "-o", metavar="CSV", help="default: standard output")
    options.add_hardware(parser)


def run(arguments: argparse.Namespace) -> int:
    base = arguments.study.parent if arguments.study else Path.cwd()
    code: Any = arguments.code and load_object(arguments.code.removeprefix("python:"), base)
    guard = load_guard(arguments.guard, code)
    keys, images = _images(arguments.images)
    with needs_extra("extract", "Running a network"):
        from oodlake.extract import forward
    network = _network(guard, arguments)
    unreadable: dict[int, str] = {}
    items = _items(images, unreadable)
    hardware = {"device": arguments.device, "workers": arguments.workers}
    results: Any = forward([network], items, geometry=guard.geometry, **hardware)
    with closing(results):
        table = _table(guard, keys, _blocks(results, unreadable))
    text = render(table, "csv")
    if arguments.output:
        locate(arguments.output).write(f"{text}\n".encode())
    else:
        print(text)
    counts = [(table["verdict"] == verdict).sum() for verdict in ("accepted", "rejected")]
    print(f"{counts[0]:,} accepted, {counts[1]:,} rejected.", file=sys.stderr)
    if unreadable:
        reasons = (f"{visible(keys[row])} ({why})" for row, why in sorted(unreadable.items()))
        raise UnreadableImageError(
            f"{len(unreadable):,} image(s) got no verdict: {some_of(reasons)}. Replace them."
        )
    return 0


def _images(path: str) -> tuple[list[str], Iterable[Any]]:
    if suffix_of(path) in IMAGE_SUFFIXES and (file := locate(path)).stat():
        return [file.name], [file.read()]
    images = open_images(Dataset.parse({"name": path, "path": path, "labels": False}, "IMAGES"))
    return images.listing["key"].to_list(), images.read(range(len(images)))


def _network(guard: Guard, arguments: argparse.Namespace) -> "Network":
    from oodlake.extract import load_network
    from oodlake.extract.guarded import check_guard, recorded_network

    if arguments.study:
        study = read_study(arguments.study)
        name = arguments.model or guard.record["name"]
        if name not in study.models:
            raise StudyError(f"{study.title} has no model {name!r}. {suggest(name, study.models)}")
        moved = {"checkpoint": locate(arguments.checkpoint).url} if arguments.checkpoint else {}
        network = load_network(study.models[name].model_copy(update=moved), study.base)
    elif arguments.model:
        raise StudyError("--model names a model of a study. Give --study too.")
    else:
        network = recorded_network(guard, arguments.checkpoint)
    check_guard(guard, network)
    if guard.weights_digest is None and guard.head.weight is None:
        raise StudyError(
            "This guard records neither its model's digest nor its last layer, so no model can be "
            "checked against it. Export it from a study that runs the model."
        )
    return network


def _items(images: Iterable[Any], unreadable: dict[int, str]) -> Iterator[Item]:
    for row, image in enumerate(images):
        if isinstance(image, UnreadableImageError):
            unreadable[row] = str(image)
        else:
            yield Item(row, image, (0,))


def _blocks(
    results: Iterable[Batch | Unreadable], unreadable: dict[int, str]
) -> Iterator[list[Batch]]:
    block, count = [], 0
    for result in results:
        if isinstance(result, Unreadable):
            unreadable[result.row] = result.reason
            continue
        block.append(result)
        if (count := count + len(result.rows)) >= _ROWS_A_VERDICT:
            yield block
            block, count = [], 0
    if block:
        yield block


def _table(guard: Guard, keys: list[str], blocks: Iterable[list[Batch]]) -> pl.DataFrame:
    prediction, score = np.full(len(keys), -1), np.full(len(keys), np.nan)
    verdict = np.full(len(keys), "unreadable")
    for block in blocks:
        rows = np.concatenate([batch.rows for batch in block])
        arrays = {n: np.concatenate([batch.arrays[n] for batch in block]) for n in block[0].arrays}
        found = guard.judge(**arrays)
        prediction[rows] = -1 if found.prediction is None else found.prediction
        score[rows], verdict[rows] = found.score, np.where(found.accepted, "accepted", "rejected")
    columns = {"image": keys, "prediction": prediction, "score": score, "verdict": verdict}
    index, names = pl.col("prediction").replace(-1, None), dict(enumerate(guard.class_names or ()))
    return pl.DataFrame(columns, nan_to_null=True).select(
        "image",
        index,
        index.replace_strict(names, default=None, return_dtype=pl.String).alias("class"),
        "score",
        "verdict",
    )
