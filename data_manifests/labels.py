"""From a set's labels to a model's classes: through their names, never through a sort order."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.text_files import read_list, read_table
from oodlake.errors import DatasetError, some_of, suggest

Indices = NDArray[np.int64]
#: A class as a user writes it: an int is an index, and text is a name or else an index.
Written = int | str

# pandas writes 3 as 3.0 and NumPy as 3.000e+00, whereas 3.000 may mean three thousand.
_NUMBER = re.compile(r"\d{1,15}(\.0)?|\d(\.\d+)?[eE]\+\d\d")


@dataclass(frozen=True, eq=False)
class Targets:
    """The right classes of each row. A label map can give a row several."""

    #: For each row, the number of its label among the set's distinct labels.
    codes: Indices
    #: For each distinct label, its right classes. Short rows repeat their first.
    right: Indices

    @property
    def first(self) -> Indices:
        """One right class for each row."""
        return self.right[:, 0][self.codes]

    def is_right(self, prediction: ArrayLike) -> NDArray[np.bool_]:
        """Whether each row's prediction is one of its right classes."""
        prediction = np.asarray(prediction)
        if self.right.shape[1] == 1:
            return self.first == prediction
        span = max(self.right.max(), prediction.max()) + 1
        pairs = self.right + span * np.arange(len(self.right))[:, None]
        return np.isin(prediction + span * self.codes, pairs)

    def any_in(self, classes: ArrayLike) -> NDArray[np.bool_]:
        """Whether each row has a right class among `classes`."""
        return np.take(np.isin(self.right, classes).any(axis=1), self.codes)


def resolve_labels(
    labels: pl.Series, dataset: Dataset, class_names: Sequence[str] | None, n_classes: int
) -> Targets | None:
    """The classes that `labels` stand for; None for an unlabelled or a semantic set.

    Text labels are class names. They are indices only if all are numbers and no class name is.
    """
    unlabelled = labels.null_count()
    if dataset.role == "semantic" or dataset.labels is False or unlabelled == len(labels):
        return None
    where = f"Data set {dataset.name!r}"
    if unlabelled:
        raise DatasetError(
            f"{where}: {unlabelled:,} of its {len(labels):,} images have no label. Label them (in "
            "a folder, move each loose image into its class's folder), or set `labels = false`."
        )
    distinct, codes = _factorise(labels)
    right = _right_classes(distinct, dataset, _Classes(class_names, n_classes))
    if (subset := resolve_classes(dataset, class_names, n_classes)) is not None:
        allowed = set(subset.tolist())
        if outside := [label for label, own in right.items() if allowed.isdisjoint(own)]:
            raise DatasetError(
                f"{where} has labels outside its `classes`: {some_of(map(repr, outside))}. "
                "Add them to `classes`, or take their images out."
            )
        right = {label: sorted(own, key=lambda c: c not in allowed) for label, own in right.items()}
    width = max(map(len, right.values()))
    padded = [own + own[:1] * (width - len(own)) for own in right.values()]
    return Targets(codes, np.array(padded, np.int64))


def _factorise(labels: pl.Series) -> tuple[list[Written], Indices]:
    """The distinct labels, and each row's place among them."""
    if labels.dtype == pl.String:  # so that each text is hashed once
        labels = labels.cast(pl.Categorical(pl.Categories.random()))
    distinct = labels.unique().sort()
    places = pl.Series(np.arange(len(distinct), dtype=np.int64))
    codes = labels.to_physical().replace_strict(distinct.to_physical(), places)
    return distinct.to_list(), codes.to_numpy()


def resolve_classes(
    dataset: Dataset, class_names: Sequence[str] | None, n_classes: int
) -> Indices | None:
    """The sorted columns of the set's `classes`; None if it covers them all."""
    if dataset.classes is None:
        return None
    written = read_list(dataset.classes) if isinstance(dataset.classes, str) else dataset.classes
    where = f"Data set {dataset.name!r}, in `classes`"
    if not written:
        raise DatasetError(f"{where}: the list is empty. Name some classes, or leave it out.")
    classes = _Classes(class_names, n_classes)
    remedy = "Write one class name or index on each line."
    return np.unique([classes.index(entry, where, remedy) for entry in written])


class _Names:
    """Finds a name as written, or else whatever its case, spacing and Unicode form."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._places: dict[str, list[int]] = defaultdict(list)
        for place, name in enumerate(self.names):
            self._places[self._loose(name)].append(place)

    @staticmethod
    def _loose(name: str) -> str:
        words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()
        return " ".join(words).rstrip(".")

    def near(self, name: str) -> list[int]:
        return self._places.get(self._loose(name), [])

    def find(self, name: str) -> list[int]:
        near = self.near(name)
        return [place for place in near if self.names[place] == name] or near


class _Classes(_Names):
    """A model's classes."""

    def __init__(self, names: Sequence[str] | None, count: int) -> None:
        super().__init__(() if names is None else names)
        self.count = count
        # Beside classes named "3" and "7", the text "1" is no index but a class that is missing.
        self._has_numerals = any(_NUMBER.fullmatch(name) for name in self.names)

    def index(self, written: Written, where: str, remedy: str) -> int:
        if isinstance(written, str):
            found = self.find(written)
            if len(found) == 1:
                return found[0]
            if found:
                raise DatasetError(
                    f"{where}: {written!r} is the name of the classes {some_of(found)}. Say which "
                    "is meant by its index; a `label_map` can give a label both."
                )
            if self._has_numerals or not _NUMBER.fullmatch(written) or float(written) % 1:
                raise DatasetError(f"{where}: {self.no_such(written)} {remedy}")
            written = int(float(written))
        if not 0 <= written < self.count:
            raise DatasetError(
                f"{where}: {written} fits no class, since the model's indices run from 0 to "
                f"{self.count - 1}. {remedy}"
            )
        return written

    def no_such(self, name: str) -> str:
        if not self.names:
            return f"{name!r} is no class index, and the model has no `class_names`. Give it some."
        return f"{name!r} fits no class of the model. {suggest(name, self.names)}"


def _right_classes(
    labels: list[Written], dataset: Dataset, classes: _Classes
) -> dict[Written, list[int]]:
    where = f"Data set {dataset.name!r}"
    remedy = (
        "A `label_map` can say which classes a label stands for, and `labels = false` ignores "
        "the labels. For files that also number them, `label_indices = true` takes the numbers."
    )
    mapping = _read_label_map(dataset)
    mapped, meanings = _Names(mapping), list(mapping.values())
    right: dict[Written, list[int]] = {}
    as_index: list[Written] = []
    spelled = set(map(str, labels))
    for label in labels:
        # Another spelling in the map is a slip, unless the set has a label spelled that way too.
        near = mapped.near(str(label))
        found = [p for p in near if mapped.names[p] == str(label) or mapped.names[p] not in spelled]
        if len(found) > 1:
            raise DatasetError(
                f"{where}: the label {label!r} fits several of its `label_map`: "
                f"{some_of(repr(mapped.names[place]) for place in found)}. Spell them alike."
            )
        if found:
            place = f"{where}, in `label_map` for {label!r}"
            advice = "Write one class name or index in each row."
            right[label] = [classes.index(entry, place, advice) for entry in meanings[found[0]]]
            continue
        right[label] = [classes.index(label, f"{where}, among its labels", remedy)]
        if isinstance(label, int) or not classes.find(label):
            as_index.append(label)
    # A number among names is a stray folder, and one that a map leaves out was forgotten.
    if as_index and mapping:
        raise DatasetError(
            f"{where}: its `label_map` lacks the labels {some_of(as_index)}. Add a row for each."
        )
    if 0 < len(as_index) < len(labels):
        raise DatasetError(
            f"{where}: the labels mix class names with numbers ({some_of(as_index)}), which fit "
            f"no class name. {remedy}"
        )
    return right


def labelling_of(dataset: Dataset) -> dict[str, Any]:
    """The keys that say what the set's labels mean, with no file left to read."""
    if dataset.labels is False:
        return {"labels": False}
    is_mapped = dataset.label_map and dataset.role != "semantic"
    return {"label_map": dict(_read_label_map(dataset))} if is_mapped else {}


def _read_label_map(dataset: Dataset) -> dict[str, list[Written]]:
    mapping: dict[str, list[Written]] = defaultdict(list)
    if isinstance(dataset.label_map, str):
        for label, target, line in read_table(dataset.label_map, ["label", "class"]).iter_rows():
            if label is None or target is None:
                raise DatasetError(
                    f"{dataset.label_map}, line {line}: a cell is empty. Give each row a label "
                    "and a class."
                )
            mapping[unicodedata.normalize("NFC", label)].append(target)
        if not mapping:
            raise DatasetError(f"{dataset.label_map} has no rows. Add a `label,class` row.")
        return mapping
    for label, targets in (dataset.label_map or {}).items():
        if targets == ():
            raise DatasetError(f"Data set {dataset.name!r}: give {label!r} a class in `label_map`.")
        mapping[str(label)] += targets if isinstance(targets, tuple | list) else [targets]
    return mapping
