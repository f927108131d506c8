"""`oodlake prepare STUDY`."""

import argparse

import polars as pl

from oodlake.cli import options
from oodlake.study import read_study
from oodlake.tables import render


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_study(parser)


def run(arguments: argparse.Namespace) -> int:
    from oodlake.extract.planning import plan

    study = read_study(arguments.study, arguments.store, arguments.results)
    todo = plan(study)
    missing = {work.dataset.name: len(work) for work in todo.work}
    rows = [(name, len(listing), missing.get(name, 0)) for name, listing in todo.listings.items()]
    print(render(pl.DataFrame(rows, ["data set", "images", "to extract"], orient="row"), "text"))
    print(
        f"{len(todo.networks)} model(s) are fetched. {todo.n_passes:,} forward passes are left, "
        f"which need about {options.in_units(todo.n_bytes)} of disk space in {study.store}"
    )
    return 0
