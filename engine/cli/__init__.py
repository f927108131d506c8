"""The `oodlake` command. Each sub-command is a module here with `configure` and `run`."""

import argparse
import io
import keyword
import sys
from collections.abc import Sequence
from importlib import import_module

from oodlake.errors import OodlakeError

COMMANDS = {
    "init": "write a starter study, or a paper's",
    "run": "extract what is missing, evaluate, and write the results",
    "prepare": "fetch weights, list images and print the disk space needed",
    "extract": "run the networks over the images that the store lacks",
    "evaluate": "compute scores and metrics from the store, without torch",
    "import": "add outputs or scores that were computed elsewhere",
    "table": "print results in a paper's layout",
    "compare": "compare detectors, models or runs",
    "report": "write report.html",
    "check": "fail if results are worse than a baseline",
    "export": "write a fitted detector and its threshold as a guard",
    "predict": "accept or reject new images with a guard",
    "train": "train a classifier with one of the outlier objectives",
    "detectors": "list the detectors",
    "datasets": "list or download the known data sets",
    "ls": "list what a store holds",
    "verify": "check every file of a store",
    "gc": "delete what no study or import uses",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command. Returns 0 when done, 1 when a check failed and 2 on bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may lie outside the locale's alphabet
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="oodlake", description="Judge out-of-distribution detectors."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    try:
        for name, summary in COMMANDS.items():
            command = commands.add_parser(name, help=summary, description=summary)
            if words[:1] == [name]:  # only the chosen command pays for its imports
                module = import_module(f"oodlake.cli.{name}{'_' * keyword.iskeyword(name)}")
                module.configure(command)
                command.set_defaults(run_command=module.run)
        arguments = parser.parse_args(words)
        return int(arguments.run_command(arguments))
    except BrokenPipeError:  # as in `oodlake table ... | head`
        return 141
    except (OodlakeError, OSError) as error:
        print(f"oodlake: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("oodlake: interrupted. Run the same command to go on.", file=sys.stderr)
        return 130
