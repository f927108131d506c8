"""`oodlake train RECIPE`"""

import argparse

from oodlake.data_manifests.locations import locate
from oodlake.errors import StudyError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", help="a TOML file")
    parser.add_argument(
        "--init",
        metavar="NAME",
        help="write a published schedule to the recipe file and stop: cifar10-OBJECTIVE or "
        "cifar100-OBJECTIVE, such as cifar10-oe",
    )
    parser.add_argument("--seed", type=int, help="in place of the recipe's")
    parser.add_argument("--output", help="the checkpoint to write, in place of the recipe's")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace what another run left at the output"
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--workers", type=int, help="processes that prepare batches")
    parser.add_argument("--quiet", action="store_true", help="print no progress")


def run(arguments: argparse.Namespace) -> int:
    from oodlake import train
    from oodlake.train.ready import ready_recipe
    from oodlake.train.recipe import read_recipe

    if arguments.init:
        if not locate(arguments.recipe).create(ready_recipe(arguments.init).encode()):
            raise StudyError(f"{arguments.recipe} exists already. Name another file.")
        print(f"Wrote {arguments.recipe}. Check its paths, then: oodlake train {arguments.recipe}")
        return 0
    # On the command line, a path starts at the working folder and not at the recipe.
    output = arguments.output and str(locate(arguments.output))
    overrides = {"seed": arguments.seed, "output": output}
    overrides = {key: value for key, value in overrides.items() if value is not None}
    read_recipe(arguments.recipe, **overrides)  # a slip is named before torch is imported
    train.train(
        arguments.recipe,
        overwrite=arguments.overwrite,
        device=arguments.device,
        workers=arguments.workers,
        quiet=arguments.quiet,
        **overrides,
    )
    return 0
