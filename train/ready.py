"""The published CIFAR schedules, as recipe files to start from."""

from importlib.resources import files
from string import Template
from typing import get_args

from oodlake.errors import StudyError, suggest
from oodlake.train.recipe import ObjectiveName

# Each data set's in-distribution energy margin of Liu et al.
_SETS = {"cifar10": -23, "cifar100": -27}
_TEMPLATES = {"energy": "energy", "ntom": "mining", "atom": "mining"}
READY = tuple(f"{data}-{objective}" for data in _SETS for objective in get_args(ObjectiveName))


def ready_recipe(name: str) -> str:
    """The text of the recipe `DATA-OBJECTIVE`, such as cifar10-oe."""
    if name not in READY:
        raise StudyError(f"There is no ready recipe {name!r}. {suggest(name, READY)}")
    data, objective = name.split("-")
    parts = [_TEMPLATES.get(objective, "wide_resnet"), "data"]
    parts += [] if objective == "plain" else ["outliers"]
    folder = files("oodlake.train") / "recipes"
    text = "\n".join((folder / f"{part}.toml").read_text(encoding="utf-8") for part in parts)
    weight = 0.5 if objective == "oe" else 1.0
    return Template(text).safe_substitute(
        name=name, data=data, objective=objective, weight=weight, margin=_SETS[data]
    )
