"""Scored rows in memory, and the tables that they make."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import polars as pl

if TYPE_CHECKING:
    import numpy as np

GROUP = pl.Enum(["id+", "id-", "covariate+", "covariate-", "semantic", "id", "covariate"])
METRICS = pl.Schema(
    [
        *((name, pl.String) for name in ("model", "detector", "protocol", "dataset", "metric")),
        *((name, pl.Float64) for name in ("value", "at_tpr", "threshold")),
        *((name, pl.Int64) for name in ("n_accept", "n_reject")),
        *((name, pl.Float64) for name in ("low", "high")),
    ]
)
#: The columns of `ScoredSet.rows` that each table takes.
IN_SCORES = pl.Schema(
    [
        ("row", pl.Int64),
        ("key", pl.String),
        ("label", pl.Int64),
        ("prediction", pl.Int64),
        ("group", GROUP),
    ]
)
IN_IMAGES = pl.Schema(
    {"row": pl.Int64, "key": pl.String, "category": pl.String, "digest": pl.Binary}
)


@dataclass(frozen=True, eq=False)
class ScoredSet:
    """One model's rows of one data set, with each detector's float64 scores.

    `classes` is None for the unrestricted classifier, or names the set that declares a class
    subset. `rows` has the columns of IN_SCORES and IN_IMAGES.
    """

    model: str
    dataset: str
    classes: str | None
    rows: pl.DataFrame
    scores: "Mapping[str, np.ndarray]"


class Block(NamedTuple):
    """A scored set's place in the long table: `rows` rows for each detector in turn."""

    model: str
    dataset: str
    classes: str | None
    rows: int
    detectors: Sequence[str]


class InMemory:
    """The scores of a run that was just measured. The long tables exist only as queries."""

    def __init__(self, sets: Sequence[ScoredSet]) -> None:
        self._sets = sets
        self.blocks = [
            Block(s.model, s.dataset, s.classes, s.rows.height, list(s.scores)) for s in sets
        ]

    def scores(self) -> pl.LazyFrame:
        pieces = []
        for scored in self._sets:
            rows = _typed(scored.rows, IN_SCORES).with_columns(pl.col("group").cast(pl.String))
            for detector, scores in scored.scores.items():
                piece = rows.with_columns(score=pl.Series(scores, dtype=pl.Float64))
                names = {"model": scored.model, "detector": detector, "dataset": scored.dataset}
                pieces.append(_named(piece, **names, classes=scored.classes))
        return pl.concat(pieces)

    def images(self) -> pl.LazyFrame:
        return pl.concat(
            _named(_typed(s.rows, IN_IMAGES), model=s.model, dataset=s.dataset)
            for s in self._sets
            if s.classes is None
        )

    def sets(self, model: str, detectors: Collection[str]) -> list[ScoredSet]:
        return [
            ScoredSet(model, s.dataset, s.classes, s.rows, {d: s.scores[d] for d in detectors})
            for s in self._sets
            if s.model == model
        ]


def _typed(rows: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    return rows.select(pl.col(name).cast(dtype) for name, dtype in schema.items())


def _named(rows: pl.DataFrame, **names: str | None) -> pl.LazyFrame:
    constants = (pl.lit(value, pl.String).alias(column) for column, value in names.items())
    return rows.lazy().select(*constants, pl.all())
