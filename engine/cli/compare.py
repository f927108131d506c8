"""`oodlake compare`: agreement and paired differences of detectors, models or runs."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

import polars as pl

from oodlake.comparison import compare
from oodlake.comparison.differences import Contender
from oodlake.comparison.overview import behind_the_leader, between_runs, headline
from oodlake.comparison.pair import DEFAULT_METRICS
from oodlake.errors import ResultsError, some_of, suggest
from oodlake.results import Results, load_results
from oodlake.tables import FORMATS, render

Titled = tuple[str, pl.DataFrame]
_TEST = ("difference", "low", "high", "p_holm", "better")
_ALIKE = ("spearman", "kendall", "differing")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("results", help="the folder that a run wrote")
    parser.add_argument(
        "first",
        nargs="?",
        help="MODEL:DETECTOR, or either name where it is enough; default: each against the best",
    )
    parser.add_argument("second", nargs="?", help="the same; default with --against: the first")
    parser.add_argument("--against", metavar="RESULTS", help="take the second from this other run")
    parser.add_argument(
        "--metric",
        action="append",
        help=f"test this metric of a named pair; repeatable; default: {', '.join(DEFAULT_METRICS)}",
    )
    parser.add_argument("--resamples", type=int, default=1000, help="default: 1000")
    parser.add_argument("--format", choices=FORMATS, default="text")


def run(arguments: Namespace) -> int:
    results = load_results(arguments.results)
    other = load_results(arguments.against) if arguments.against else None
    if arguments.first:
        tables = _pair(results, other, arguments)
    elif arguments.metric:
        raise ResultsError("--metric needs a pair to compare. Name it as MODEL:DETECTOR twice.")
    elif other:
        table = between_runs(results, other, arguments.resamples)
        tables = [_overview("This run (first) against the other (second)", table)]
    else:
        tables = list(_standings(results, arguments.resamples))
    if arguments.format == "csv":  # one table, with every column
        print(render(pl.concat([table for _, table in tables], how="diagonal"), "csv"))
    else:
        print("\n\n".join(render(_shown(t), arguments.format, title) for title, t in tables))
    return 0


def _pair(results: Results, other: Results | None, arguments: Namespace) -> list[Titled]:
    if not (arguments.second or other):
        raise ResultsError(
            f"Name what to compare {arguments.first!r} with: a second MODEL:DETECTOR, or another "
            "run as --against RESULTS."
        )
    first = _contender(results, arguments.first)
    second = _contender(other or results, arguments.second or arguments.first)
    metrics = arguments.metric or DEFAULT_METRICS
    both = compare(
        results, first, second, other=other, metrics=metrics, resamples=arguments.resamples
    )
    names = f"{':'.join(first)} (first) and {':'.join(second)}"
    names += " of the other run (second)" if other else " (second)"
    return [
        (f"Agreement of {names}. differing: the share of decisions.", both.agreement),
        ("First minus second, with 95% intervals. better: beyond noise.", both.differences),
    ]


def _standings(results: Results, resamples: int) -> Iterator[Titled]:
    detectors = results.detectors()
    if sum(map(len, detectors.values())) < 2:
        raise ResultsError(
            "These results hold one model with one detector. Add another, or compare with "
            "another run: --against RESULTS."
        )
    rankings = {
        f"The detectors of {model}": headline(results, pl.col("model") == model)
        for model, own in detectors.items()
        if len(own) > 1
    }
    if len(detectors) > 1:
        best = headline(results, pl.lit(True)).unique("model", keep="first", maintain_order=True)
        rankings["Each model's best detector"] = best
    for title, ranking in rankings.items():
        leader = ":".join(ranking.select("model", "detector").row(0))
        table = behind_the_leader(results, ranking, resamples)
        yield _overview(f"{title} (first) against the best, {leader} (second)", table)


def _overview(title: str, table: pl.DataFrame) -> Titled:
    protocol, dataset, metric = table.select("protocol", "dataset", "metric").row(0)
    return f"{title}: {metric} of {protocol} on {dataset}", table


def _shown(table: pl.DataFrame) -> pl.DataFrame:
    """Without the columns that the title already gives."""
    if "difference" not in table.columns:
        return table
    if "spearman" not in table.columns:
        return table.select("protocol", "dataset", "metric", "at_tpr", "first", "second", *_TEST)
    name = pl.format("{}:{}", "first_model", "first_detector").alias("contender")
    return table.select(name, "first", "second", *_TEST, *_ALIKE)


def _contender(results: Results, written: str) -> Contender:
    # Looked up whole, since a name may hold a colon itself.
    known = {f"{m}:{d}": (m, d) for m, own in results.detectors().items() for d in own}
    fitting = [written] if written in known else [n for n, pair in known.items() if written in pair]
    if len(fitting) == 1:
        return known[fitting[0]]
    if fitting:
        raise ResultsError(f"{written!r} could be {some_of(fitting)}. Write MODEL:DETECTOR.")
    raise ResultsError(f"The results have no {written!r}. {suggest(written, known)}")
