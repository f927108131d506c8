"""`oodlake check`: the gate."""

from argparse import ArgumentParser, Namespace

from oodlake.data_manifests.locations import locate
from oodlake.errors import ResultsError
from oodlake.gate import check, update_baseline
from oodlake.gate.rows import DEFAULT_TOLERANCE
from oodlake.tables import visible


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("results", help="the folder that a run wrote")
    parser.add_argument("--baseline", metavar="CSV", help="the values to keep to")
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="X",
        help=f"absolute; default: the baseline's own for each row, or else {DEFAULT_TOLERANCE}",
    )
    parser.add_argument("--update", action="store_true", help="write the baseline from the results")
    for name, side in (("--floor", "below"), ("--ceiling", "above")):
        parser.add_argument(
            name,
            action="append",
            default=[],
            metavar="ROWS=X",
            help=f"fail {side} X; ROWS is the end of MODEL:DETECTOR:PROTOCOL:DATASET:METRIC",
        )
    parser.add_argument(
        "--against", metavar="RESULTS", help="fail where a paired test prefers this earlier run"
    )
    parser.add_argument("--format", choices=("text", "markdown"), default="text")
    parser.add_argument("--junit", metavar="FILE", help="also write JUnit XML here")


def run(arguments: Namespace) -> int:
    if arguments.update:
        return _update(arguments)
    verdict = check(
        arguments.results,
        arguments.baseline,
        tolerance=arguments.tolerance,
        floors=_limits(arguments.floor, "--floor"),
        ceilings=_limits(arguments.ceiling, "--ceiling"),
        against=arguments.against,
    )
    if arguments.junit:
        locate(arguments.junit).write(verdict.junit().encode())
    print(verdict.render(arguments.format))
    return 0 if verdict else 1


def _update(arguments: Namespace) -> int:
    if not arguments.baseline:
        raise ResultsError("--update needs the file to write. Add --baseline CSV.")
    if arguments.floor or arguments.ceiling or arguments.against or arguments.junit:
        raise ResultsError(
            "--update checks nothing. Use --floor, --ceiling, --against and --junit without it."
        )
    said = update_baseline(arguments.results, arguments.baseline, tolerance=arguments.tolerance)
    print("\n".join(map(visible, said)))
    return 0


def _limits(written: list[str], option: str) -> dict[str, float]:
    limits: dict[str, float] = {}
    for text in written:
        rows, _, number = text.rpartition("=")
        try:
            limit = float(number)
        except ValueError:
            rows = ""
        if not rows or rows in limits:
            raise ResultsError(
                f"Cannot use {option} {text}. Give each once, as in {option} ms-ood:all:auroc=0.9."
            )
        limits[rows] = limit
    return limits
