"""`oodlake extract STUDY [--shard I/N]`."""

import argparse
import re

from oodlake.cli import options
from oodlake.cluster import connected
from oodlake.errors import StudyError
from oodlake.study import read_study


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_study(parser)
    parser.add_argument(
        "--shard", default="0/1", metavar="I/N", help="do share I of N, with I from 0"
    )
    options.add_hardware(parser)
    options.add_scheduler(parser)


def run(arguments: argparse.Namespace) -> int:
    from oodlake.extract.job import Hardware, extract

    share = re.fullmatch(r"(\d+)/(\d+)", arguments.shard)
    if share is None or int(share[1]) >= int(share[2]):
        raise StudyError(f"--shard takes I/N with I from 0 to N - 1, not {arguments.shard!r}.")
    study = read_study(arguments.study, arguments.store, arguments.results)
    hardware = Hardware(arguments.device, arguments.workers)
    with connected(arguments.scheduler) as cluster:
        done = extract(study, (int(share[1]), int(share[2])), hardware, cluster)
    print(f"Sent {done.n_passes:,} images through a network. The outputs are in {study.store}")
    return 0
