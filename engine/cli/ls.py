"""`oodlake ls STORE`."""

import argparse

import polars as pl

from oodlake.cli import options
from oodlake.data_manifests.locations import locate
from oodlake.store.layout import Layout
from oodlake.store.survey import StoredSet, Survey, stored_bytes
from oodlake.tables import render

_COLUMNS = ["model", "data set", "rows", "missing", "shards", "size", "arrays"]


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_store(parser)


def run(arguments: argparse.Namespace) -> int:
    survey = Survey(Layout(locate(arguments.store)))
    for study in dict.fromkeys(stored.study for stored in survey.sets):
        rows = [_row(stored) for stored in survey.sets if stored.study == study]
        print(render(pl.DataFrame(rows, _COLUMNS, orient="row"), "text", study or "Imported"))
    if not survey.sets:
        print("The store holds no outputs.")
    if survey.damage:
        print(f"{survey.damage[0].message} Run `oodlake verify`.")
    return 0


def _row(stored: StoredSet) -> tuple[object, ...]:
    placement = stored.placement
    widths = placement.widths if placement.shards else {}
    return (
        stored.model,
        stored.dataset,
        len(placement),
        stored.n_images - len(placement),
        len(placement.shards),
        options.in_units(stored_bytes(placement)),
        ", ".join(f"{name} ({width})" for name, width in widths.items()),
    )
