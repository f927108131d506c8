"""`oodlake verify STORE [--repair]`."""

import argparse

from oodlake.cli import options
from oodlake.data_manifests.locations import locate
from oodlake.store.layout import Layout
from oodlake.store.upkeep import verify


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_store(parser)
    parser.add_argument(
        "--repair", action="store_true", help="drop what is damaged, if a run can make it again"
    )


def run(arguments: argparse.Namespace) -> int:
    survey = verify(Layout(locate(arguments.store)))
    n_left = 0
    for damage in survey.damage:
        if damage.remade is None:
            outcome = "It was imported, so it is kept: restore it, or import it again with replace."
        elif arguments.repair:
            for location in damage.remade:
                survey.layout.drop(location)
            outcome = "Dropped: the next run makes it again."
        else:
            outcome = "--repair drops it, so that the next run makes it again."
        n_left += damage.remade is None or not arguments.repair
        print(damage.message, outcome)
    n_shards = len(survey.extracted) + len(survey.imported)
    print(f"Checked {n_shards:,} shard(s): {len(survey.damage) or 'no'} problem(s) found.")
    return 1 if n_left else 0
