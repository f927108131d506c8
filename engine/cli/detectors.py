"""`oodlake detectors [NAME ...]`."""

import argparse
import json
from dataclasses import MISSING

import polars as pl

from oodlake.metrics.detectors import Detector, detector_class, list_detectors
from oodlake.metrics.detectors.parameters import parameters_of
from oodlake.tables import FORMATS, render

_NEEDS = {
    "in_odds": "outlier head",
    "layer.*": "layers",
    "score.NAME": "imported score",
    "outliers": "semantic tune set",
    "held_out": "tune sets",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--format", choices=FORMATS, default="text")


def run(arguments: argparse.Namespace) -> int:
    rows = [_described(detector_class(name)) for name in arguments.names or list_detectors()]
    if arguments.format == "text":  # a table would be far wider than a terminal
        print("\n\n".join(map(_paragraph, rows)))
    else:
        print(render(pl.DataFrame(rows), arguments.format))
    return 0


def _described(cls: type[Detector]) -> dict[str, str]:
    return {
        "name": cls.name,
        "score": " ".join((cls.__doc__ or "").replace("`", "").split()),
        "needs": ", ".join(_NEEDS.get(need, need) for need in cls.needs),
        "fits on": ", ".join(_NEEDS.get(need, need) for need in cls.fit_needs),
        "parameters": "; ".join(_parameter(cls, name) for name in parameters_of(cls)),
        "paper": cls.paper,
    }


def _parameter(cls: type[Detector], name: str) -> str:
    default = parameters_of(cls)[name].default
    text = name if default in (MISSING, None, ()) else f"{name} = {json.dumps(default)}"
    grid = ", ".join(f"{value:g}" for value in cls.grid.get(name, ()))
    return f"{text} (auto: {grid})" if grid else text


def _paragraph(row: dict[str, str]) -> str:
    facts = [f"  {key:10}  {value}" for key, value in row.items() if value and key != "name"]
    return "\n".join([row["name"], *facts])
