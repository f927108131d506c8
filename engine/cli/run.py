"""`oodlake run STUDY`."""

import argparse

from oodlake import running
from oodlake.cli import options
from oodlake.cli.evaluate import show


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_study(parser)
    options.add_hardware(parser)
    options.add_scheduler(parser)


def run(arguments: argparse.Namespace) -> int:
    names = ("store", "results", "device", "workers", "scheduler")
    show(running.run(arguments.study, **{name: getattr(arguments, name) for name in names}))
    return 0
