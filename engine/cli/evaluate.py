"""`oodlake evaluate STUDY`."""

import argparse

from oodlake.cli import options
from oodlake.cluster import connected
from oodlake.evaluation import evaluate_study
from oodlake.results import Results
from oodlake.study import read_study
from oodlake.tables import summary


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_study(parser)
    options.add_scheduler(parser)


def run(arguments: argparse.Namespace) -> int:
    study = read_study(arguments.study, arguments.store, arguments.results)
    with connected(arguments.scheduler) as cluster:
        show(evaluate_study(study, cluster))
    return 0


def show(results: Results) -> None:
    print(f"{summary(results).rstrip()}\n\nResults are in {results.location}")
