"""The classes to learn, and each training image's class."""

import numpy as np
import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.labels import resolve_labels
from oodlake.data_manifests.text_files import read_list, read_table
from oodlake.errors import DatasetError, some_of
from oodlake.models import Model

#: Above ImageNet-21K's classes and the largest sets of faces.
MAX_CLASSES = 2_000_000


def learn_classes(
    model: Model, dataset: Dataset, labels: pl.Series
) -> tuple[tuple[str, ...], np.ndarray]:
    """The class names, from the recipe or else from the labels, and a class index for each row."""
    where = f"Data set {dataset.name!r}"
    if labels.null_count() == len(labels) or dataset.labels is False:
        raise DatasetError(
            f"{where} has no labels, which this objective needs. Put each image in its class's "
            "folder, or name the labels with the key `labels`."
        )
    given = model.class_names is not None
    names = read_list(model.class_names) if model.class_names else _own_names(dataset, labels)
    if len(names) < 2:
        raise DatasetError(f"{where} has the one class {names[0]!r}. A classifier needs two.")
    targets = resolve_labels(labels, dataset, names, len(names))
    assert targets is not None
    if unseen := [names[i] for i in np.setdiff1d(np.arange(len(names)), targets.first)]:
        remedy = (
            "Make `class_names` fit the data."
            if given
            else "Number the classes from 0 without gaps, or name them in a `label_map`."
        )
        raise DatasetError(
            f"{where} has images of {len(names) - len(unseen):,} of the {len(names):,} classes, "
            f"and none of {some_of(map(repr, unseen))}. {remedy}"
        )
    return tuple(names), targets.first


def _own_names(dataset: Dataset, labels: pl.Series) -> list[str]:
    """Class indices name themselves. Names are sorted, with numbers in their own order."""
    written = _mapped_classes(dataset) or labels.drop_nulls().unique().to_list()
    if all(isinstance(label, int) for label in written):
        if (highest := max(map(int, written))) >= MAX_CLASSES:
            raise DatasetError(
                f"Data set {dataset.name!r} has the class index {highest:,}, over the limit of "
                f"{MAX_CLASSES:,} classes. Name the classes in a `label_map`."
            )
        return [str(index) for index in range(highest + 1)]
    names = {str(label) for label in written}
    return sorted(names, key=lambda name: (len(name) if name.isdecimal() else np.inf, name))


def _mapped_classes(dataset: Dataset) -> list[int | str]:
    if isinstance(dataset.label_map, str):
        return read_table(dataset.label_map, ["label", "class"])["class"].drop_nulls().to_list()
    targets = (dataset.label_map or {}).values()
    return [one for some in targets for one in (some if isinstance(some, tuple) else [some])]
