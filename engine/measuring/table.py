"""The long table of metrics."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from oodlake.errors import ArrayError, StudyError, some_of
from oodlake.measuring.layout import Layout
from oodlake.measuring.replicates import Job, number_images, replicate
from oodlake.metrics.formulas import Estimate
from oodlake.metrics.intervals import percentile_interval
from oodlake.metrics.kernels import parallel_map
from oodlake.protocols import Cell
from oodlake.results import METRICS, Results, ScoredSet
from oodlake.results.scored import InMemory
from oodlake.run_info import RunInfo, is_reserved


def measure(sets: Sequence[ScoredSet], info: RunInfo) -> Results:
    """Every protocol that each model's sets allow. The others are named in the results' notes."""
    models: dict[str, dict[tuple[str, str | None], ScoredSet]] = {}
    for scored in sets:
        if scored.scores:
            _check(scored)
            models.setdefault(scored.model, {})[scored.dataset, scored.classes] = scored
    if not models:
        raise StudyError("There is nothing to measure. Name at least one detector.")
    tables: list[pl.DataFrame] = []
    notes: dict[str, list[str]] = {}
    for model, own in models.items():
        layout = Layout(list(own.values()), info)
        tables += _tables(layout, info)
        for note in layout.notes:
            notes.setdefault(note, []).append(model)
    said = [
        note if len(whose) == len(models) else f"{some_of(whose)}: {note}"
        for note, whose in notes.items()
    ]
    kept = [scored for own in models.values() for scored in own.values()]
    metrics = pl.concat(tables, rechunk=True).fill_nan(None)
    return Results(metrics, replace(info, notes=(*info.notes, *said)), InMemory(kept))


def _check(scored: ScoredSet) -> None:
    if is_reserved(scored.dataset):
        raise StudyError(
            f"A data set cannot be called {scored.dataset!r}: the results use 'all', 'mean' and "
            "'mean:SUITE' for rows over several sets. Rename it."
        )
    for detector, scores in scored.scores.items():
        where = f"{detector!r} for the model {scored.model!r} on the set {scored.dataset!r}"
        if scores.shape != (scored.rows.height,):
            raise ArrayError(
                f"The scores of {where} have the shape {scores.shape}, but the set has "
                f"{scored.rows.height:,} rows. A detector must give one score a row."
            )
        if scores.size and np.isnan(scores.max()):
            key = scored.rows["key"][int(np.isnan(scores).argmax())]
            raise ArrayError(
                f"The scores of {where} hold NaN, first for {key!r}. Check the model's outputs "
                "and the detector's parameters."
            )


def _tables(layout: Layout, info: RunInfo) -> Iterator[pl.DataFrame]:
    questions = layout.questions(info.tpr)
    sizes = {cell: _sizes(layout, cell) for cell in layout.cells}
    counts = [sizes[question.cell] for question in questions]
    shared = pl.DataFrame(
        [
            (cell.protocol, cell.dataset, metric, tpr, *count[:2])
            for (cell, metric, tpr), count in zip(questions, counts, strict=True)
        ],
        {
            n: METRICS[n]
            for n in ("protocol", "dataset", "metric", "at_tpr", "n_accept", "n_reject")
        },
        orient="row",
    )
    observed = parallel_map(lambda name: [*map(layout.observed(name), questions)], layout.detectors)
    numbering = number_images(layout.whole.values())
    jobs = [Job(layout, detector, questions, numbering) for detector in layout.detectors]
    replicates = replicate(jobs, info.bootstrap, info.seed)
    for detector, estimates in zip(layout.detectors, observed, strict=True):
        numbers = np.full((len(questions), 4), np.nan)
        for row, found in zip(numbers, estimates, strict=True):
            row[:2] = found.value, found.threshold
        if info.bootstrap and questions:
            for row, found, drawn, count in zip(
                numbers, estimates, next(replicates), counts, strict=True
            ):
                row[2:] = _interval(found, drawn, count[2])
        measured = pl.DataFrame(numbers, ["value", "threshold", "low", "high"], orient="row")
        names = {"model": pl.lit(layout.model), "detector": pl.lit(detector)}
        yield shared.hstack(measured).with_columns(**names).select(METRICS.names())


def _sizes(layout: Layout, cell: Cell) -> tuple[int | None, int, int]:
    """n_accept, n_reject and the smallest side with rows. A mean counts each of its rows once."""
    accept = {sides.accept: layout.size(sides.accept) for sides in cell.members}
    reject = {sides.reject: layout.size(sides.reject) for sides in cell.members}
    smallest = min((size for size in (*accept.values(), *reject.values()) if size), default=1)
    return sum(accept.values()) if len(accept) == 1 else None, sum(reject.values()), smallest


def _interval(found: Estimate, replicates: np.ndarray, rows: int) -> tuple[float, float]:
    if math.isnan(found.value):
        return math.nan, math.nan
    return percentile_interval(float(found.value), replicates, found.trials, rows)[1:]
