"""The `detectors` of a study: their aliases, their fit sets, and the parameters to be tuned."""

import itertools
import math
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, get_args, get_origin

import numpy as np

from oodlake.data_manifests.user_code import code_digest, load_object
from oodlake.errors import DetectorError, StudyError, some_of, suggest
from oodlake.metrics.detectors import Detector, Head, configure, detector_class
from oodlake.metrics.detectors.parameters import parameters_of
from oodlake.protocols import PROTOCOLS
from oodlake.run_info import HIGHER_IS_BETTER
from oodlake.store.files import fingerprint
from oodlake.study import Study

DEFAULT_DETECTORS = ("msp", "max_logit", "energy", "gradnorm", "vim")
MAX_CANDIDATES = 1000


@dataclass(frozen=True)
class Candidate:
    """A detector with one value for each parameter, in a form that another machine can build."""

    #: A built-in name, `python:MODULE:CLASS`, or a class that a Python caller gave.
    kind: str | type[Detector]
    parameters: dict[str, Any]
    base: Path
    #: Stands for the detector's code. A class given as an object has no code that can be trusted
    #: to be all of it, so its results are never reused.
    code: str = field(default_factory=lambda: uuid.uuid4().hex)

    def build(self) -> Detector:
        return configure(_class_of(self.kind, self.base), **self.parameters)

    def described(self) -> dict[str, Any]:
        """What a guard needs to build it again, and to notice that its code has changed."""
        detector = self.build()
        return {
            "name": detector.name,
            "version": detector.version,
            "parameters": detector.parameters(),
            "is_built_in": not self.code,
            "code": self.code if isinstance(self.kind, str) else "",
            "base": str(self.base),
        }

    @cached_property
    def key(self) -> str:
        detector = self.build()
        return fingerprint(detector.name, detector.version, detector.parameters(), self.code)


@dataclass(frozen=True)
class Choice:
    """One entry of `detectors`. With several candidates, the tune sets choose among them."""

    alias: str
    candidates: list[Candidate]
    #: The name of the set that it is fitted on.
    fit: str | None
    #: Whether the study asked for it; a default that serves no model is no error.
    is_asked_for: bool

    def lacks(
        self, study: Study, head: Head, names: Collection[str], fit_names: Collection[str] | None
    ) -> str | None:
        """Why it cannot serve a model that has these arrays, or None."""
        roles = {str(dataset.role) for dataset in study.sets(tune=True)}
        return self.candidates[0].build().lacks(head, names, fit_names, roles)


def choices_of(study: Study, arrays: Iterable[str]) -> list[Choice]:
    """Checks every entry. `arrays` are the names of stored arrays, among them imported scores."""
    ready_made = {name.removeprefix("score.") for name in arrays if name.startswith("score.")}
    entries = study.settings.detectors
    defaults = (*DEFAULT_DETECTORS, *map(_alias_of_score, sorted(ready_made)))
    choices = [
        _choice(_as_table(entry, ready_made), study, is_asked_for=entries is not None)
        for entry in entries or [{"name": name} for name in defaults]
    ]
    aliases = [choice.alias for choice in choices]
    if twice := [alias for alias in aliases if aliases.count(alias) > 1]:
        raise StudyError(f"{study.title} lists {twice[0]!r} twice. Give one of them an `alias`.")
    tune_cell(study)
    return choices


def tune_cell(study: Study) -> tuple[str | None, str | None, str]:
    """The protocol, data set and metric of `tune_metric`. It may give the metric alone."""
    *where, metric = (study.settings.tune_metric or "auroc").split("/")
    if metric not in HIGHER_IS_BETTER:
        problem = f"{metric!r} is no metric. {suggest(metric, HIGHER_IS_BETTER)}"
    elif len(where) not in (0, 2):
        problem = 'write METRIC or PROTOCOL/DATASET/METRIC, as "conventional/mean/fpr".'
    elif where and where[0] not in PROTOCOLS:
        problem = f"{where[0]!r} is no protocol. {suggest(where[0], PROTOCOLS)}"
    else:
        return (where[0], where[1], metric) if where else (None, None, metric)
    raise StudyError(f"{study.title}: in tune_metric, {problem}")


def check_servable(
    study: Study, choices: Sequence[Choice], models: Mapping[str, tuple[Head, set[str]]]
) -> None:
    """Refuses, before any network runs, a detector that serves none of these heads and arrays."""
    for choice in choices:
        reasons = {
            name: choice.lacks(study, head, names, {*names, "labels"} if choice.fit else None)
            for name, (head, names) in models.items()
        }
        if choice.is_asked_for and all(reasons.values()):
            raise serves_none(choice, reasons)


def serves_none(choice: Choice, reasons: Mapping[str, str | None]) -> DetectorError:
    each = [f"for {model!r} it {str(reason).rstrip('.')}" for model, reason in reasons.items()]
    return DetectorError(f"The detector {choice.alias!r} serves no model: {some_of(each, 3)}.")


def _as_table(entry: Any, ready_made: Collection[str]) -> dict[str, Any]:
    if isinstance(entry, Detector):
        return {"name": type(entry), **entry.parameters()}
    table = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    name = table.get("name")
    if not isinstance(name, str | type):
        raise StudyError(f"A detector is a name, or a table with a `name`, not {entry!r}.")
    scores = {_alias_of_score(score): score for score in ready_made}
    if name in scores:
        return {"alias": name, **table, "name": "stored", "score": scores[name]}
    if isinstance(entry, str) and name in ready_made:
        raise StudyError(
            f"{name!r} is both a built-in detector and an imported score. Write "
            f'"{_alias_of_score(entry)}" for the score, or {{ name = "{name}" }} for the detector.'
        )
    return table


def _alias_of_score(name: str) -> str:
    return f"imported_{name}" if _is_built_in(name) else name


def _is_built_in(name: Any) -> bool:
    try:
        return bool(detector_class(name))
    except DetectorError:
        return False


def _class_of(kind: Any, base: Path) -> Any:
    if not isinstance(kind, str):
        return kind
    if kind.startswith("python:"):
        return load_object(kind.removeprefix("python:"), base)
    return detector_class(kind)


def _choice(table: dict[str, Any], study: Study, is_asked_for: bool) -> Choice:
    kind, alias, fit = table.pop("name"), table.pop("alias", None), table.pop("fit", None)
    cls = _class_of(kind, study.base)
    if not isinstance(kind, str) and cls.__module__.startswith("oodlake."):
        kind = cls.name
    code = {}
    if isinstance(kind, str):
        code["code"] = code_digest(cls, study.base) if kind.startswith("python:") else ""
    options = {key: _options(cls, key, value) for key, value in table.items()}
    if (count := math.prod(map(len, options.values()))) > MAX_CANDIDATES:
        raise StudyError(f"{kind} has {count:,} settings to try. The limit is {MAX_CANDIDATES:,}.")
    candidates = [
        Candidate(kind, dict(zip(options, values, strict=True)), study.base, **code)
        for values in itertools.product(*options.values())
    ]
    detector, *_ = [candidate.build() for candidate in candidates]
    if alias is None:
        alias = table["score"] if kind == "stored" else detector.name
    if not isinstance(alias, str) or not alias.strip():
        raise StudyError(f"The alias of {detector.name} must be text, not {alias!r}.")
    if count > 1 and not study.sets("id", tune=True):
        raise StudyError(
            f"{alias} has several settings to choose from, which needs tune sets: at least one "
            'with role = "id" and tune = true. Reported sets are never tuned on.'
        )
    return Choice(alias, candidates, _fit_set(study, alias, fit, detector), is_asked_for)


def _options(cls: Any, key: str, value: Any) -> list[Any]:
    """The values of one parameter to try."""
    if isinstance(value, str) and value == "auto":
        grid = {name.lower(): values for name, values in getattr(cls, "grid", {}).items()}
        if key.lower() not in grid:
            raise StudyError(f'{key} = "auto" has no grid to draw on. List the values to try.')
        return list(grid[key.lower()])
    parameter = parameters_of(cls).get(key)
    annotation = parameter and parameter.annotation
    takes_list = any(get_origin(kind) is tuple for kind in (annotation, *get_args(annotation)))
    value = value.tolist() if hasattr(value, "tolist") else value
    if takes_list or not isinstance(value, list | tuple | range):
        return [value]
    if not value:
        raise StudyError(f"The list of values for {key} is empty.")
    return [item.item() if isinstance(item, np.generic) else item for item in value]


def _fit_set(study: Study, alias: str, named: Any, detector: Detector) -> str | None:
    if named is not None:
        allowed = [d.name for d in study.datasets.values() if d.role == "fit" or d.tune]
        if named not in allowed:
            raise StudyError(
                f"{alias} cannot be fitted on {named!r}, which is no fit or tune set. "
                + suggest(str(named), allowed)
            )
        return str(named) if detector.reads_fit_set else None
    if not detector.reads_fit_set:
        return None
    names = [dataset.name for dataset in study.sets("fit")]
    if len(names) > 1:  # the sets that detectors name are theirs, and the one left is the default
        tables = [entry for entry in study.settings.detectors or () if isinstance(entry, Mapping)]
        left = [name for name in names if all(table.get("fit") != name for table in tables)]
        if len(left) != 1:
            raise StudyError(f"There are several fit sets. Give {alias} a `fit`: {some_of(names)}.")
        names = left
    return names[0] if names else None
