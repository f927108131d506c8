"""The table that a run prints."""

from dataclasses import replace
from functools import partial

from oodlake.results import Results
from oodlake.tables.formats import wrap, write
from oodlake.tables.lookup import (
    MISCLASSIFIED,
    NOVEL,
    NOVEL_FROM_ID,
    SHIFTED,
    SHIFTED_FROM_ID,
    Lookup,
    Task,
)
from oodlake.tables.rows import Rows, metric_name
from oodlake.tables.table import Column, Table

_HEADINGS = {
    MISCLASSIFIED: ("misclassified", "right against wrong ID predictions"),
    SHIFTED: ("shifted", "right against wrong predictions on covariate sets"),
    SHIFTED_FROM_ID: ("shifted vs ID", "all ID images against covariate sets"),
    NOVEL: ("novel", "right ID predictions against semantic sets"),
    NOVEL_FROM_ID: ("novel vs ID", "all ID images against semantic sets"),
}
_MOST_ROWS_BY_SET = 40  # past this, a second table would push the first off the screen


def summary(results: Results) -> str:
    """Each detector's mean figures for the terminal, then each set's, then the run's notes."""
    lookups = [Lookup(results, tpr) for tpr in results.info.tpr]
    rows = Rows(lookups[0])
    tasks = [task for task in _HEADINGS if _is_measured(task, rows.lookup)]
    if SHIFTED in tasks and SHIFTED_FROM_ID in tasks and _all_labelled(rows.lookup):
        tasks.remove(SHIFTED_FROM_ID)
    means = rows.table(
        "In percent, as means over sets. Higher is better, except for FPR: "
        "the share accepted of what should be rejected.",
        [rows.accuracy(), *(column for task in tasks for column in _means(task, lookups))],
        *(f"  {_HEADINGS[task][0]}: {_HEADINGS[task][1]} ({task.protocol})" for task in tasks),
    )
    tables = [means]
    if any(len(rows.lookup.sets(task.role)) > 1 for task in tasks):
        if len(rows.members) <= _MOST_ROWS_BY_SET:
            tables.append(_by_set(rows, tasks))
        else:
            hint = "`oodlake table` and `oodlake report` show each set."
            tables = [replace(means, notes=[*means.notes, hint])]
    tables = [_without_lone_model(table) for table in tables if table.figures]
    body = write(tables, "text") if tables else "No metric could be computed."
    notes = [line for note in results.info.notes for line in wrap(f"Note: {note}", "      ")]
    return "\n".join([body, *[""] * bool(notes), *notes])


def _is_measured(task: Task, lookup: Lookup) -> bool:
    metrics = ("auroc", task.metric)
    return any(lookup.mean(pair, task, m) is not None for pair in lookup.pairs for m in metrics)


def _all_labelled(lookup: Lookup) -> bool:
    sets = lookup.sets("covariate")
    return all(lookup.accuracy(pair, name) is not None for pair in lookup.pairs for name in sets)


def _means(task: Task, lookups: list[Lookup]) -> list[Column]:
    return [
        Rows(lookup).column(
            _HEADINGS[task][0],
            metric_name(metric, lookup),
            metric,
            partial(lookup.mean, task=task, metric=metric),
        )
        for lookup, metric in [(lookups[0], "auroc"), *((each, task.metric) for each in lookups)]
    ]


def _by_set(rows: Rows, tasks: list[Task]) -> Table:
    return rows.table(
        "AUROC on each set.",
        [
            rows.cell(_HEADINGS[task][0], name, task.protocol, name, "auroc")
            for task in tasks
            if task is not MISCLASSIFIED and not (task is NOVEL and NOVEL_FROM_ID in tasks)
            for name in rows.lookup.sets(task.role)
        ],
    )


def _without_lone_model(table: Table) -> Table:
    """Moves the name of a study's only model from every row to the title."""
    models, *others = table.keys
    if len(set(models.values)) > 1:
        return table
    return replace(table, keys=others, title=f"{models.values[0]}. {table.title}")
