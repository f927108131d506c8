"""Results made straight from scores, with no store or detector."""

import numpy as np
import polars as pl

from oodlake.measuring import measure
from oodlake.results import GROUP, ScoredSet
from oodlake.run_info import DetectorInfo, ModelInfo, RunInfo, SetInfo


def scored(dataset, groups, scores, *, model="net", classes=None, rows=None, **columns):
    """`groups` is one name, or one a row. `scores` is a vector for "msp", or a dict of them."""
    vectors = scores if isinstance(scores, dict) else {"msp": scores}
    vectors = {name: np.asarray(vector, np.float64) for name, vector in vectors.items()}
    n = len(next(iter(vectors.values())))
    numbers = pl.Series("row", np.arange(n) if rows is None else rows, pl.Int64)
    table = numbers.to_frame().with_columns(
        key=pl.format("{}/{}.png", pl.lit(dataset), "row"),
        label=pl.lit(None, pl.Int64),
        prediction=pl.lit(0, pl.Int64),
        group=pl.Series([groups] * n if isinstance(groups, str) else list(groups), dtype=GROUP),
        category=pl.lit(None, pl.String),
        digest=pl.lit(None, pl.Binary),
    )
    table = table.with_columns(pl.Series(name, values) for name, values in columns.items())
    return ScoredSet(model, dataset, classes, table, vectors)


def run_info(sets, *, options=None, tpr=(0.95,), **settings):
    """Roles come from the groups. `options` gives a set's other fields by its name."""
    restricted = {s.classes for s in sets}
    roles = {s.dataset: s.rows["group"][0].rstrip("+-") for s in sets if s.classes is None}
    datasets = tuple(
        SetInfo(name, role, restricted=name in restricted, **(options or {}).get(name, {}))
        for name, role in roles.items()
    )
    models = tuple(ModelInfo(name) for name in dict.fromkeys(s.model for s in sets))
    pairs = dict.fromkeys((s.model, name) for s in sets for name in s.scores)
    detectors = tuple(DetectorInfo(model, name, name, {}) for model, name in pairs)
    return RunInfo(models, datasets, detectors, tpr, **settings)


def measured(*sets, **settings):
    return measure(sets, run_info(sets, **settings))


def cell(results, protocol, dataset, metric, column="value", **more):
    found = results.metrics.filter(protocol=protocol, dataset=dataset, metric=metric, **more)
    return found[column].item()


def study(seed=0, n=300, *, model="net", shift=0.0, decimals=12):
    """An ID set, two covariate sets (one with a class subset) and two semantic sets.

    "good" separates better than "poor", and `shift` lifts the scores of what should be rejected.
    """
    random = np.random.default_rng(seed)

    def one(dataset, role, size, accuracy, **keywords):
        right = random.random(size) < accuracy
        groups = role if role == "semantic" else np.where(right, f"{role}+", f"{role}-")
        noise = random.normal(size=size) + shift * ~right
        scores = {"good": 2.0 * right + noise, "poor": right + noise + random.normal(size=size) / 2}
        rounded = {name: vector.round(decimals) for name, vector in scores.items()}
        return scored(dataset, groups, rounded, model=model, **keywords)

    return [
        one("val", "id", n, 0.8),
        one("blur", "covariate", n // 2, 0.6),
        one("art", "covariate", n // 3, 0.4),
        one("art", "covariate", n // 3, 0.6, classes="art"),
        one("val", "id", n // 2, 0.9, classes="art", rows=np.arange(n // 2) * 2),
        one("moss", "semantic", n // 2, 0, category=[f"kind{i % 3}" for i in range(n // 2)]),
        one("noise", "semantic", n // 4, 0),
    ]
