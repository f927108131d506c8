"""Does the ordering of Bitterwolf et al. hold on the demo's data? Trains it with several seeds."""

import argparse
from pathlib import Path

import polars as pl
from demo import DATA_SETS, MODEL, OBJECTIVES, enter, oodlake

from oodlake import run
from oodlake.data_manifests.locations import locate

METHODS = (
    "plain msp",
    "oe msp",
    "background s1",
    "background s2",
    "background s3",
    "shared msp",
    "shared s1",
    "shared s2",
    "shared s3",
)
SETS = ("mean", "digits-6-9", "textures", "smooth-noise", "photos")
#: In the paper, each first has the higher mean AUROC on CIFAR-10, and on CIFAR-100 too but for the
#: last pair.
PAIRS = (
    ("oe msp", "plain msp"),
    ("background s3", "plain msp"),
    ("shared s3", "plain msp"),
    ("shared msp", "plain msp"),
    ("shared s1", "shared msp"),
    ("shared s3", "shared s1"),
    ("shared s3", "oe msp"),
    ("background s1", "oe msp"),
    ("background s3", "oe msp"),
)


def measure(seeds: int) -> pl.DataFrame:
    """AUROC in percent: a row for each seed and semantic set, and a column for each method."""
    study = ['detectors = ["msp", "s1", "s2", "s3"]\n', DATA_SETS]
    for seed in range(seeds):
        for objective in OBJECTIVES:
            name = f"{objective}-{seed}"
            oodlake(f"train {objective}.toml --seed {seed} --output models/{name}.safetensors")
            study.append(MODEL.format(name=name) + f'family = "{objective}"\n')
    locate("seeds.toml").write("\n".join(study).encode())
    model = pl.col("model").str.split("-").list
    return (
        run("seeds.toml")
        .metrics.filter(protocol="conventional", metric="auroc")
        .select(
            "dataset",
            seed=model.last(),
            method=pl.format("{} {}", model.first(), "detector"),
            auroc=100 * pl.col("value"),
        )
        .pivot("method", index=["seed", "dataset"], values="auroc")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("demo"))
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    enter(arguments.folder)
    table = measure(arguments.seeds)
    by_set = [table.filter(dataset=name) for name in SETS]

    def spread(values: pl.Series) -> str:
        return f"{values.mean():.2f} ± {values.std() or 0:.2f}"

    print(f"\n| model and score | {' | '.join(SETS)} |\n|{'-|' * (len(SETS) + 1)}")
    for method in METHODS:
        print(f"| {method} | {' | '.join(spread(rows[method]) for rows in by_set)} |")
    print("\n| first | second | lead in mean AUROC | seeds in which the first leads |\n|-|-|-|-|")
    for first, second in PAIRS:
        lead = by_set[0][first] - by_set[0][second]
        print(f"| {first} | {second} | {spread(lead)} | {(lead > 0).sum()} of {len(lead)} |")


if __name__ == "__main__":
    main()
