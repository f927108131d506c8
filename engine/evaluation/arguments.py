"""`oodlake.evaluate`: a study given as Python's arguments."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from oodlake.data_manifests.description import Dataset, Role
from oodlake.errors import StudyError, suggest
from oodlake.evaluation.sources import stored_model_names
from oodlake.evaluation.studies import evaluate_study
from oodlake.metrics.detectors.arguments import TUNE_ROLES
from oodlake.models import Model
from oodlake.results import Results
from oodlake.store import Store
from oodlake.study import Settings, Study

#: A data set's name, or its description: the keys of a study's table, with `name`.
Set = str | Mapping[str, Any] | Dataset
Sets = Set | Sequence[Set] | None


def evaluate(
    store: Store | str | os.PathLike[str],
    *,
    id: Set,
    covariate: Sets = None,
    semantic: Sets = None,
    fit: Sets = None,
    detectors: Any = None,
    models: str | Sequence[str | Mapping[str, Any]] | None = None,
    tpr: float | Sequence[float] = 0.95,
    bootstrap: int = 0,
    seed: int = 0,
    tune: Mapping[str, Sets] | None = None,
    tune_metric: str | None = None,
) -> Results:
    """Scores and metrics of stored outputs, for every model in the store or for `models`.

    `detectors` are names, or dicts such as `{"name": "knn", "k": 50}`. `tune` gives the sets, by
    role, on which a parameter that is a list or "auto" is chosen.
    """
    layout = (store if isinstance(store, Store) else Store(store)).layout
    layout.require()
    if not isinstance(tune, Mapping | None):
        raise StudyError('tune is a dict of sets by role, as {"id": "held_out"}.')
    for role in tune or ():
        if role not in TUNE_ROLES:
            raise StudyError(f"tune has an unknown key {role!r}. {suggest(role, TUNE_ROLES)}")
    datasets: dict[str, Dataset] = {}
    for dataset in (
        *_described("id", id),
        *_described("covariate", covariate),
        *_described("semantic", semantic),
        *_described("fit", fit),
        *(d for role in TUNE_ROLES for d in _described(role, (tune or {}).get(role), tune=True)),
    ):
        if dataset.role == "fit" and dataset.name in datasets:
            datasets[f"{dataset.name} (fit)"] = dataset  # allowed, and reported as an overlap
        elif datasets.setdefault(dataset.name, dataset) is not dataset:
            raise StudyError(f"The set {dataset.name!r} is given twice. It can play only one part.")
    named = _listed(stored_model_names(layout) if models is None else models)
    described = [Model.parse(m if isinstance(m, Mapping) else {"name": m}, "models") for m in named]
    settings = {"detectors": detectors, "tpr": tpr, "bootstrap": bootstrap, "seed": seed}
    parsed = Settings.parse({**settings, "tune_metric": tune_metric}, "evaluate")
    return evaluate_study(Study(layout.root.url, {m.name: m for m in described}, datasets, parsed))


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    is_several = isinstance(value, Iterable) and not isinstance(value, str | Mapping | Dataset)
    return list(value) if is_several else [value]


def _described(role: Role, sets: Sets, tune: bool = False) -> Iterator[Dataset]:
    for given in _listed(sets):
        if isinstance(given, Dataset):
            dataset = given
        else:
            table = given if isinstance(given, Mapping) else {"name": given}
            dataset = Dataset.parse({key: _plain(value) for key, value in table.items()}, role)
        if not dataset.name:
            raise StudyError(f"The description of a {role} set lacks its `name`.")
        if dataset.role not in (None, role):
            raise StudyError(
                f"{dataset.name!r} has the role {dataset.role}, but is given as {role}."
            )
        yield dataset.model_copy(update={"role": role, "tune": tune or dataset.tune})


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
