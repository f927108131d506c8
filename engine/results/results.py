"""The object that `evaluate`, `run` and `load_results` return."""

from collections.abc import Collection, Sequence
from functools import cached_property
from os import PathLike
from typing import Protocol

import polars as pl

from oodlake.data_manifests.locations import Location, locate
from oodlake.errors import ResultsError, suggest
from oodlake.results.scored import Block, ScoredSet
from oodlake.run_info import RunInfo

Where = str | PathLike[str] | Location


class Source(Protocol):
    """Where the per-image scores are: in memory, or in a results folder."""

    blocks: list[Block]

    def scores(self) -> pl.LazyFrame: ...

    def images(self) -> pl.LazyFrame: ...

    def sets(self, model: str, detectors: Collection[str]) -> list[ScoredSet]: ...


class Results:
    """`metrics` is the long table of metrics, and `info` says what the run was made of.

    `location` is the folder that they were loaded from or last saved to.
    """

    def __init__(
        self, metrics: pl.DataFrame, info: RunInfo, source: Source, location: Location | None = None
    ) -> None:
        self.metrics = metrics
        self.info = info
        self.location = location
        self.blocks = source.blocks
        self._source = source

    def __repr__(self) -> str:
        counts = (
            f"{len(self.info.models)} models, {self.metrics['detector'].n_unique()} detectors, "
            f"{len(self.info.datasets)} data sets"
        )
        return f"<Results: {counts}. See .metrics and .scores>"

    @cached_property
    def scores(self) -> pl.LazyFrame:
        """model, detector, dataset, classes, row, key, label, prediction, group, score."""
        return self._source.scores()

    @cached_property
    def images(self) -> pl.LazyFrame:
        """model, dataset, row, key, category (the set's own label as text), digest."""
        return self._source.images()

    def detectors(self) -> dict[str, list[str]]:
        """Each model's detectors."""
        return {block.model: list(block.detectors) for block in self.blocks}

    def scored_sets(self, model: str, detectors: Sequence[str] | None = None) -> list[ScoredSet]:
        """One model's rows and scores as arrays, for all its detectors or for those named."""
        known = self.detectors()
        if model not in known:
            raise ResultsError(f"The results have no model {model!r}. {suggest(model, known)}")
        for name in detectors or ():
            if name not in known[model]:
                raise ResultsError(
                    f"The results have no detector {name!r} for the model {model!r}. "
                    + suggest(name, known[model])
                )
        return self._source.sets(model, known[model] if detectors is None else detectors)

    def save(self, where: Where) -> None:
        """Writes the results folder, on a disk or at an s3:// URL."""
        from oodlake.results.folder import write_folder

        folder = locate(where)
        write_folder(self, folder)
        self.location = folder

    def curve(
        self, kind: str, model: str, detector: str, protocol: str, dataset: str
    ) -> pl.DataFrame:
        """The "roc", "precision_recall" or "risk_coverage" curve behind a row of `metrics`."""
        from oodlake.measuring.details import curve

        return curve(self, kind, model, detector, protocol, dataset)

    def by_class(
        self, model: str, detector: str, protocol: str, dataset: str, *, tpr: float | None = None
    ) -> pl.DataFrame:
        """A row of `metrics` for each class of a set, with those that get through most first."""
        from oodlake.measuring.details import by_class

        return by_class(self, model, detector, protocol, dataset, tpr)

    def delong(self, model: str, detector: str) -> pl.DataFrame:
        """Each AUROC of a detector with DeLong's 95% interval, which needs no resampling."""
        from oodlake.measuring.details import delong_intervals

        return delong_intervals(self, model, detector)
