"""Saves every figure of a report, for a paper."""

import re
from collections.abc import Mapping, Sequence
from itertools import product

from oodlake.data_manifests.locations import Location
from oodlake.report.figure import Figure


def save_figures(
    figures: Mapping[str, Figure], folder: Location, file_types: Sequence[str]
) -> None:
    """Writes NAME[-MODEL[-SET]].TYPE for each model and set that a figure has."""
    taken: set[str] = set()
    for name, figure in figures.items():
        keys = [key for key in ("model", "dataset") if key in figure.options]
        for values in product(*(figure.options[key] for key in keys)):
            choice = dict(zip(keys, values, strict=True))
            if choice and figure.data.filter(**choice).is_empty():
                continue
            stem = "-".join([name, *(re.sub(r"[^A-Za-z0-9.+-]+", "_", v)[:80] for v in values)])
            while stem.casefold() in taken:  # two names may differ only in what was replaced
                stem = f"{stem}-{len(taken)}"
            taken.add(stem.casefold())
            for file_type in file_types:
                figure.select(**choice).save(folder / f"{stem}.{file_type}")
