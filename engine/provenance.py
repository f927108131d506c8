"""Ties a study's models and images to what the store holds, and notices when they have changed."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.digests import digested_listing
from oodlake.data_manifests.images import ImageSet
from oodlake.data_manifests.labels import labelling_of
from oodlake.data_manifests.locations import locate
from oodlake.data_manifests.text_files import read_list
from oodlake.errors import DamagedError, StoreError, some_of
from oodlake.models import Model
from oodlake.store.files import file_digest, fingerprint
from oodlake.store.layout import Layout
from oodlake.store.records import ModelRecord, SetRecord, StudyRecord
from oodlake.study import Study

EXTRACT_AGAIN = "Run `oodlake extract` or `oodlake run` on the study."


def build_record(
    study: Study,
    model: Model,
    weights_file_digest: str | None,
    identity: dict[str, Any],
    files: Iterable[Path],
    notes: Sequence[str],
) -> dict[str, Any]:
    """What is needed to tell, with no torch, whether a study still describes this network."""
    own_files = {str(file) for file in files} - {model.checkpoint}
    return {
        "identity": identity,
        "recipe": _recipe(model),
        "description": model.model_dump(mode="json", exclude_defaults=True),
        "base": str(study.base),
        "store": locate(study.store).url,
        "checkpoint": weights_file_digest,
        "written_checkpoint": study.written("models", model.name, "checkpoint"),
        "files": {_portable(path, study): file_digest(locate(path)) for path in sorted(own_files)},
        "notes": list(notes),
    }


def checkpoint_digest(checkpoint: str | None) -> str | None:
    return checkpoint and file_digest(locate(checkpoint))


def refuse_outdated(record: ModelRecord) -> None:
    """For a model given by name alone: its code and checkpoint, where they are still in place."""
    if not (build := record.build):
        return
    checkpoint = build["description"].get("checkpoint")
    changed = _changed_file(record, Path(build["base"]))
    if changed or checkpoint_digest(checkpoint) not in (None, build["checkpoint"]):
        raise StoreError(
            f"The stored outputs of model {record.name!r} are older than {changed or checkpoint}. "
            + EXTRACT_AGAIN
        )


def _changed_file(record: ModelRecord, base: Path) -> str | None:
    """A file of the model's code that is here, and is not the one that made its outputs."""
    for path, digest in (record.build or {})["files"].items():
        if file_digest(locate(base / path)) not in (None, digest):
            return path  # type: ignore[no-any-return]
    return None


def is_own(record: StudyRecord, study: Study) -> bool:
    return (record.path, record.variables) == (str(study.path), study.variables)


def _portable(path: str, study: Study) -> str:
    return os.path.relpath(path, study.base) if Path(path).is_relative_to(study.base) else path


def _recipe(model: Model) -> str:
    prompts = [model.class_names, model.templates]  # a zero-shot head is made of them
    is_zero_shot = (model.source or "").startswith("open_clip:")
    lists = [words and read_list(words) for words in prompts] if is_zero_shot else None
    return fingerprint(model.recipe(), lists)


def _candidates(studies: Sequence[StudyRecord], study: Study) -> list[list[StudyRecord]]:
    """The study's own record is asked first. Others serve a study that was moved or copied."""
    own = [record for record in studies if is_own(record, study)]
    return [own, [record for record in studies if record not in own]]


def find_model(
    studies: Sequence[StudyRecord], study: Study, model: Model
) -> tuple[ModelRecord, list[str]]:
    """The stored network that `model` describes, and what of it could not be checked."""
    recipe = _recipe(model)
    checkpoint = checkpoint_digest(model.checkpoint)
    written = study.written("models", model.name, "checkpoint")

    def change(record: ModelRecord) -> str | None:
        build = record.build or {}
        lost_names = model.class_names is None and "class_names" in build["description"]
        if build["recipe"] != recipe or lost_names:
            return "its description"
        if checkpoint:
            is_same = checkpoint == build["checkpoint"]
        else:  # it is elsewhere, and a variable may have moved its folder
            paths = model.checkpoint, build["description"].get("checkpoint")
            is_same = written == build["written_checkpoint"]
            is_same &= len({Path(path or "").name for path in paths}) == 1
        return (
            _changed_file(record, study.base) if is_same else f"its checkpoint {model.checkpoint}"
        )

    def is_a_neighbours(record: ModelRecord, other: StudyRecord) -> bool:
        """Equal factories in two projects that share a store may well load unequal weights."""
        build = record.build or {}
        return (
            (model.source or "").startswith("python:")
            and not model.checkpoint
            and build["base"] != str(study.base)
            and build["store"] == locate(study.store).url
            and Path(other.path).exists()
            and any((study.base / path).exists() for path in build["files"])
        )

    own, others = _candidates(studies, study)
    mine = [record.models[model.name] for record in own if model.name in record.models]
    matches = [record for record in mine if not change(record)] or [
        record
        for other in own + others
        for record in other.models.values()
        if not change(record) and not is_a_neighbours(record, other)
    ]
    if not matches:
        if mine:
            raise StoreError(
                f"The stored outputs of model {model.name!r} no longer match the study: "
                f"{change(mine[0])} changed. {EXTRACT_AGAIN}"
            )
        raise StoreError(f"The store has no outputs of model {model.name!r}. {EXTRACT_AGAIN}")
    if len({record.key for record in matches}) > 1:
        raise StoreError(
            f"Several stored networks fit the description of model {model.name!r}. {EXTRACT_AGAIN}"
        )
    files = (matches[0].build or {})["files"]
    unchecked = [path for path in files if not (study.base / path).exists()]
    if not checkpoint:
        unchecked.insert(0, model.checkpoint or f"the weights of {model.source}")
    return matches[0], unchecked


def view_of(dataset: Dataset) -> dict[str, Any]:
    """The data set's own say in what a network sees."""
    geometry = dataset.preprocess and dataset.preprocess.model_dump(mode="json", exclude_none=True)
    return {"exif": dataset.exif, "geometry": geometry or None}


def current_listing(
    layout: Layout, studies: Sequence[StudyRecord], dataset: Dataset, images: ImageSet
) -> pl.DataFrame:
    """The set's images as they are now. Only those that no study has seen unchanged are hashed."""
    seen = {
        entry.listing
        for record in studies
        for entry in record.datasets.values()
        if entry.path == dataset.path and entry.selection == dataset.selection()
    }
    try:
        earlier = [layout.listing(name).select("key", "stamp", "digest") for name in sorted(seen)]
    except DamagedError:
        earlier = []
    if len(earlier) > 1:
        earlier = [pl.concat(earlier).unique(["key", "stamp"])]
    return digested_listing(images, earlier[0] if earlier else None)


def set_record(layout: Layout, study: Study, dataset: Dataset, listing: pl.DataFrame) -> SetRecord:
    return SetRecord(
        layout.put_listing(listing),
        dataset.path,
        study.written("datasets", dataset.name, "path"),
        dataset.selection(),
        view_of(dataset),
        dataset.skip_unreadable,
        labelling_of(dataset),
        dataset.classes is not None,
    )


def find_set(
    layout: Layout, studies: Sequence[StudyRecord], study: Study, dataset: Dataset
) -> SetRecord:
    """The stored listing of a set whose images are elsewhere, or that is given by name alone."""
    written = study.written("datasets", dataset.name, "path")

    def fits(name: str, entry: SetRecord) -> bool:
        if not dataset.has_images:
            return name == dataset.name
        same_path = entry.path == dataset.path or (written and entry.written_path == written)
        return bool(same_path) and entry.selection == dataset.selection()

    for records in _candidates(studies, study):
        found = [(r.path, e) for r in records for name, e in r.datasets.items() if fits(name, e)]
        if not found:
            continue
        first = found[0][1]
        for _, entry in found[1:]:
            if not _same_images(layout, first, entry) or (
                not dataset.has_images
                and (entry.view, entry.labelling) != (first.view, first.labelling)
            ):
                raise StoreError(
                    f"The studies {some_of(path for path, _ in found)} mean different images by "
                    f"{dataset.name!r}. Evaluate one of those studies, or `oodlake gc --forget` "
                    "one that is gone."
                )
        return first
    if dataset.has_images:
        raise StoreError(
            f"Data set {dataset.name!r}: {dataset.path} does not exist, and the store has no "
            "record of it. Mend its path."
        )
    raise KeyError(dataset.name)


def _same_images(layout: Layout, first: SetRecord, second: SetRecord) -> bool:
    if first.listing == second.listing:
        return True
    a, b = (layout.listing(entry.listing).drop("stamp") for entry in (first, second))
    return a.equals(b)
