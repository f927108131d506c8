"""`oodlake report`: one page that opens offline."""

from argparse import ArgumentParser, Namespace

from oodlake.report import write_report
from oodlake.report.figure import FILE_TYPES


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("results", help="the folder that a run wrote; report.html goes there")
    parser.add_argument("--tpr", type=float, help="one of the study's TPRs; default: its first")
    parser.add_argument(
        "--no-thumbnails", action="store_true", help="leave out all images and their file names"
    )
    parser.add_argument(
        "--figures",
        nargs="+",
        choices=FILE_TYPES,
        default=(),
        help="also save every figure under RESULTS/figures, as these file types",
    )


def run(arguments: Namespace) -> int:
    page = write_report(
        arguments.results,
        tpr=arguments.tpr,
        thumbnails=not arguments.no_thumbnails,
        figures=arguments.figures,
    )
    print(f"Wrote {page}" + (f" and {page.parent / 'figures'}" if arguments.figures else ""))
    return 0
