"""`oodlake init`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from oodlake.data_manifests.ready_studies import DATA_ROOT, study_names, write_study


def configure(parser: ArgumentParser) -> None:
    names = ", ".join(study_names())
    parser.add_argument("study", nargs="?", default="starter", help=f"one of: {names}")
    parser.add_argument(
        "--to", type=Path, default=Path("study.toml"), metavar="FILE", help="default: study.toml"
    )
    parser.add_argument(
        "--data", metavar="FOLDER", help="the folder of the data sets; default: $OODLAKE_DATA"
    )


def run(arguments: Namespace) -> int:
    file = arguments.to.expanduser()
    file = file / "study.toml" if file.is_dir() else file
    for written in write_study(arguments.study, file, arguments.data):
        print(f"Wrote {written}")
    if DATA_ROOT in file.read_text(encoding="utf-8"):
        print("Set OODLAKE_DATA to the folder of the data sets.")
    print(f"Check its paths, then: oodlake run {file}")
    return 0
