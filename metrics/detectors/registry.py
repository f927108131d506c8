"""Finds detectors by name: every class in this folder that sets `name` is one."""

import pkgutil
from collections.abc import Iterator
from dataclasses import MISSING, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from oodlake.errors import DetectorError, suggest
from oodlake.metrics.detectors.base import Detector
from oodlake.metrics.detectors.parameters import parameters_of

# Searched first, so that a study of the usual detectors imports no others.
_USUAL = ("logit_scores", "feature_norms", "subspace")


def _classes() -> Iterator[type[Detector]]:
    def modules() -> Iterator[str]:
        yield from _USUAL
        found = pkgutil.iter_modules([str(Path(__file__).parent)])
        yield from (module.name for module in found if module.name not in _USUAL)

    for name in modules():
        module = import_module(f"{__package__}.{name}")
        for value in vars(module).values():
            is_detector = isinstance(value, type) and issubclass(value, Detector)
            if is_detector and "name" in vars(value) and value.__module__ == module.__name__:
                yield value


def list_detectors() -> list[str]:
    """The names that `create_detector` and a study accept."""
    return sorted(cls.name for cls in _classes())


def detector_class(name: str) -> type[Detector]:
    for cls in _classes():
        if cls.name == name:
            return cls
    raise DetectorError(
        f"Unknown detector {name!r}. {suggest(str(name), list_detectors())} "
        "`oodlake detectors` lists them all."
    )


def create_detector(name: str, /, **parameters: Any) -> Detector:
    """The named detector, not yet fitted."""
    return configure(detector_class(name), **parameters)


def configure(cls: type[Detector], /, **parameters: Any) -> Detector:
    """An instance of a detector class, with its parameters checked."""
    if not (isinstance(cls, type) and issubclass(cls, Detector)):
        raise DetectorError(f"{cls!r} is not a subclass of oodlake.Detector.")
    if cls.compute is Detector.compute:
        raise DetectorError(f"The detector {cls.__name__} must define `compute(self, rows)`.")
    if not hasattr(cls, "name"):
        cls.name = cls.__name__
    if "__dataclass_fields__" not in vars(cls):  # the decorator was left out
        dataclass(frozen=True)(cls)
    known = parameters_of(cls)
    spelled = {name.lower(): name for name in known}  # papers write K, M and T in capitals
    values = {}
    for key, value in parameters.items():
        if (name := key if key in known else spelled.get(key.lower())) is None:
            remedy = suggest(key, known) if known else "It takes none."
            raise DetectorError(f"{cls.name} has no parameter {key!r}. {remedy}")
        values[known[name].attribute] = value
    for name, parameter in known.items():
        if parameter.default is MISSING and parameter.attribute not in values:
            raise DetectorError(f"{cls.name} needs the parameter {name!r}.")
    return cls(**values)
