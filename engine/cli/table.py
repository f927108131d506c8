"""`oodlake table`: results in a paper's layout."""

from argparse import ArgumentParser, Namespace
from pathlib import PurePath

from oodlake.data_manifests.locations import locate
from oodlake.tables import FORMATS, LAYOUTS, Format, layout

_ENDINGS: dict[str, Format] = {".md": "markdown", ".csv": "csv", ".tex": "latex"}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("results", help="the folder that a run wrote")
    parser.add_argument("--layout", choices=LAYOUTS, required=True)
    parser.add_argument(
        "--format", choices=FORMATS, help="default: by the ending of --output, or else text"
    )
    parser.add_argument("--tpr", type=float, help="one of the study's TPRs; default: its first")
    parser.add_argument("--output", metavar="FILE", help="write here, and print nothing")


def run(arguments: Namespace) -> int:
    format = arguments.format or _ENDINGS.get(PurePath(arguments.output or "").suffix.lower())
    text = layout(arguments.results, arguments.layout, format or "text", arguments.tpr)
    if arguments.output:
        locate(arguments.output).write(f"{text}\n".encode())
    else:
        print(text)
    return 0
