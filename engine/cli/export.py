"""`oodlake export RESULTS --detector D`."""

import argparse

from oodlake.exporting import REFERENCES, export_guard


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", metavar="RESULTS", help="a results folder")
    parser.add_argument("--detector", help="its name in the results")
    parser.add_argument("--model", help="needed if the results have several")
    parser.add_argument("--output", "-o", default="guard.safetensors", help="default: %(default)s")
    parser.add_argument("--tpr", type=float, help="the share to accept (default: the study's)")
    parser.add_argument(
        "--reference",
        type=str.lower,
        choices=REFERENCES,
        default="id",
        help="a share of all ID images (the default), or of the rightly classified ones",
    )
    parser.add_argument(
        "--confidence", type=float, help="guarantee the TPR on new images with this probability"
    )
    parser.add_argument("--store", help="where the store is now, if it has moved")
    parser.add_argument("--code", metavar="python:MODULE:CLASS", help="for your own detector")


def run(arguments: argparse.Namespace) -> int:
    names = ("detector", "model", "tpr", "reference", "confidence", "store", "code")
    given = {name: getattr(arguments, name) for name in names}
    record = export_guard(arguments.results, arguments.output, **given).record
    reference = record["reference"].upper()
    if record["confidence"] is None:
        promise = f"It accepts {100 * record['tpr']:g}% of the study's {reference} images"
    else:
        promise = (
            f"With probability {100 * record['confidence']:g}%, it accepts at least "
            f"{100 * record['tpr']:g}% of new {reference} images"
        )
    print(
        f"Wrote {arguments.output}: {record['alias']} for {record['name']}, with the threshold "
        f"{record['threshold']:.6g} from {record['n_reference']:,} images.\n"
        f"{promise}, and rejects {record['id_rejected']:.1%} of all the study's ID images."
    )
    return 0
