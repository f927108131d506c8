"""A study: which models, data sets and detectors. A file and Python's arguments both make one."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, field_validator

from oodlake.data_manifests.description import Dataset, Role
from oodlake.data_manifests.schema import Description, PathOrUrl, read_toml
from oodlake.errors import StudyError
from oodlake.models import Model
from oodlake.run_info import is_reserved

MAX_BOOTSTRAP = 100_000


class Settings(Description):
    """What to compute."""

    detectors: tuple[Any, ...] | None = None
    tpr: tuple[float, ...] = (0.95,)
    bootstrap: NonNegativeInt = 0
    seed: NonNegativeInt = 0
    tune_metric: str | None = None

    @field_validator("detectors", "tpr", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, list | tuple) and not value:
            raise ValueError("the list is empty.")
        return value if value is None or isinstance(value, list | tuple | set) else [value]

    @field_validator("tpr")
    @classmethod
    def _fractions(cls, rates: tuple[float, ...]) -> tuple[float, ...]:
        if odd := [rate for rate in rates if not 0 < rate <= 1]:
            raise ValueError(f"a TPR is a fraction above 0 and at most 1, as 0.95, not {odd[0]:g}.")
        return tuple(dict.fromkeys(rates))

    @field_validator("bootstrap")
    @classmethod
    def _within_limit(cls, count: int) -> int:
        if count == 1 or count > MAX_BOOTSTRAP:
            raise ValueError(f"give a number of resamples up to {MAX_BOOTSTRAP:,}, such as 1000.")
        return count


class _StudyFile(Settings):
    store: PathOrUrl | None = None
    results: PathOrUrl | None = None
    skip_unreadable: bool = False
    models: dict[str, Model]
    datasets: dict[str, Dataset]


@dataclass(frozen=True)
class Study:
    store: str
    models: dict[str, Model]
    datasets: dict[str, Dataset]
    settings: Settings
    #: The study file and its results folder; None for a study made in Python.
    path: Path | None = None
    results: str | None = None
    #: The file's tables, whose paths are still relative: they name a thing on every machine.
    tables: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.models:
            raise StudyError(f"{self.title} has no model. Add a [models.NAME] table.")
        for name, dataset in self.datasets.items():
            if dataset.role is None:
                raise StudyError(
                    f"{self.title}: [datasets.{name}] needs a role: fit, id, covariate or semantic."
                )
            if dataset.role == "fit" and dataset.tune:
                raise StudyError(f"{self.title}: the fit set {name!r} cannot be a tune set.")
            if is_reserved(dataset.name):
                raise StudyError(f"{self.title}: results use the name {name!r}. Rename that set.")
        for tune, kind in ((False, "reported"), (True, "tune")):
            count = len(self.sets("id", tune=tune))
            if count > 1 or (count == 0 and not tune):
                raise StudyError(
                    f'{self.title} has {count} {kind} sets with role = "id". It needs exactly one.'
                )

    @property
    def title(self) -> str:
        return str(self.path or "The evaluation")

    @property
    def base(self) -> Path:
        """Where relative paths and the user's own modules are looked for."""
        return self.path.parent if self.path else Path.cwd()

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables in the paths of its models and data sets."""
        paths = [
            table.get(key)
            for section, key in (("models", "checkpoint"), ("datasets", "path"))
            for table in self.tables.get(section, {}).values()
        ]
        names = re.findall(r"\$\{?(\w+)", " ".join(filter(None, paths)))
        return {name: os.environ[name] for name in names if name in os.environ}

    def sets(self, *roles: Role, tune: bool = False) -> list[Dataset]:
        """The sets with these roles (by default all but `fit`), the ID set first."""
        wanted = roles or ("id", "covariate", "semantic")
        chosen = [d for d in self.datasets.values() if d.role in wanted and d.tune == tune]
        return sorted(chosen, key=lambda dataset: dataset.role != "id")

    def written(self, section: str, name: str, key: str) -> str | None:
        """A path as the file gives it."""
        return self.tables.get(section, {}).get(name, {}).get(key)  # type: ignore[no-any-return]


def read_study(
    path: str | os.PathLike[str],
    store: str | os.PathLike[str] | None = None,
    results: str | os.PathLike[str] | None = None,
) -> Study:
    """Reads a study file. `store` and `results` override its own."""
    file = Path(os.path.normpath(Path(path).expanduser().absolute()))
    tables = read_toml(file)
    overridden = {key for key, value in (("store", store), ("results", results)) if value}
    kept = {key: value for key, value in tables.items() if key not in overridden}
    parsed = _StudyFile.parse(kept, os.fspath(path), file.parent)
    datasets = {}
    for name, dataset in parsed.datasets.items():
        own = "skip_unreadable" in dataset.model_fields_set
        skip = dataset.skip_unreadable if own else parsed.skip_unreadable
        datasets[name] = dataset.model_copy(update={"name": name, "skip_unreadable": skip})
    return Study(
        os.fspath(store or parsed.store or file.parent / "store"),
        {name: model.model_copy(update={"name": name}) for name, model in parsed.models.items()},
        datasets,
        parsed,
        file,
        os.fspath(results or parsed.results or file.parent / "results" / file.stem),
        tables,
    )
