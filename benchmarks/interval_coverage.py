"""How often the 95% intervals hold the true value: `python -m benchmarks.interval_coverage`.

Each run measures a made-up study as `evaluate` does. The truth is that of a very large study.
"""

import numpy as np
import polars as pl

from benchmarks.synthetic_results import made_up_rows
from oodlake.measuring import measure
from oodlake.results import Results, ScoredSet
from oodlake.run_info import ModelInfo, RunInfo, SetInfo
from oodlake.tables import render

RUNS = 1000
#: Each set's accuracy, and the mean score of its right and of its other rows. The deviation is 1.
SETS = {"id": (0.8, 2.0, 0.5), "covariate": (0.5, 1.5, 0.5), "semantic": (0.0, 0.0, 0.0)}
ROW = ["dataset", "metric"]


def study(images: int, seed: int, bootstrap: int) -> Results:
    random = np.random.default_rng(seed)
    sets = []
    for role, (accuracy, high, low) in SETS.items():
        right = random.random(images) < accuracy
        scores = {"score": random.normal(np.where(right, high, low))}
        sets.append(ScoredSet("net", role, None, made_up_rows(role, right), scores))
    datasets = tuple(SetInfo(role, role) for role in SETS)
    return measure(sets, RunInfo((ModelInfo("net"),), datasets, (), (0.95,), bootstrap, seed))


def intervals(results: Results) -> pl.DataFrame:
    delong = results.delong("net", "score").with_columns(metric=pl.lit("auroc (DeLong)"))
    both = pl.concat([results.metrics, delong.rename({"auroc": "value"})], how="diagonal")
    # The threshold fixes the TPR of the rows that it comes from.
    is_fixed = (pl.col("metric") == "tpr") & (pl.col("dataset") != "covariate")
    return both.filter(~is_fixed, pl.col("dataset").is_in(list(SETS)), protocol="ms-ood")


def main() -> None:
    truth = intervals(study(4_000_000, RUNS, 0)).select(*ROW, truth="value")
    for images in (200, 2000):
        runs = pl.concat(intervals(study(images, seed, 1000)) for seed in range(RUNS))
        table = (
            runs.join(truth, on=ROW, maintain_order="left")
            .group_by(ROW, maintain_order=True)
            .agg(covered=pl.col("truth").is_between("low", "high").mean())
            .pivot("dataset", index="metric")
        )
        print(render(table, "markdown", f"{images:,} images a set"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
