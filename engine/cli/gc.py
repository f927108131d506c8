"""`oodlake gc STORE`."""

import argparse
import os
from pathlib import Path

from oodlake.cli import options
from oodlake.data_manifests.locations import locate
from oodlake.store.layout import Layout
from oodlake.store.upkeep import GRACE_HOURS, find_garbage, forget


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_store(parser)
    parser.add_argument(
        "--grace",
        type=float,
        default=GRACE_HOURS,
        metavar="HOURS",
        help="spare unfinished files this young, which a job may be writing (default %(default)g)",
    )
    parser.add_argument("--cache", action="store_true", help="also delete all fits and scores")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--dry-run", action="store_true", help="only say how much would go")
    choice.add_argument(
        "--forget", type=Path, metavar="STUDY", help="no longer keep what this study file uses"
    )


def run(arguments: argparse.Namespace) -> int:
    layout = Layout(locate(arguments.store))
    if arguments.forget:
        forget(layout, os.path.normpath(arguments.forget.absolute()))
    garbage = find_garbage(layout, arguments.grace, arguments.cache)
    for location in () if arguments.dry_run else garbage.locations:
        location.delete()
    print(f"{'Would free' if arguments.dry_run else 'Freed'} {options.in_units(garbage.n_bytes)}.")
    return 0
