"""Chooses among a detector's settings on the tune sets, which hold no reported image."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.errors import StudyError, some_of
from oodlake.evaluation.choices import tune_cell
from oodlake.evaluation.fitting import Fit
from oodlake.evaluation.judging import ModelRun
from oodlake.measuring import measure
from oodlake.run_info import HIGHER_IS_BETTER, ModelInfo, RunInfo, SetInfo

#: Where a bare metric is read: the first of these that the tune sets allow.
_DEFAULT_ROWS = (("ms-ood", "all"), ("conventional", "mean"))


def set_info(dataset: Dataset) -> SetInfo:
    images = dataset.model_dump(mode="json") if dataset.has_images else None
    restricted = dataset.classes is not None
    return SetInfo(
        dataset.name, str(dataset.role), dataset.in_mean, dataset.suite, restricted, images
    )


def tune(
    run: ModelRun, options: Mapping[str, Sequence[Fit]]
) -> dict[str, tuple[Fit, dict[str, Any]]]:
    """For each alias, the best of its fits and the record of the choice. A tie takes the first."""
    if not options:
        return {}
    study = run.sources.study
    trials = {fit.key: fit for fits in options.values() for fit in fits}
    sets = tuple(set_info(s.dataset) for s in run.tune)
    info = RunInfo((ModelInfo(run.model.name),), sets, (), study.settings.tpr[:1])
    metrics = measure(run.scored(run.tune, trials), info).metrics.drop_nulls("value")
    protocol, dataset, metric = tune_cell(study)
    for row in [(protocol, dataset)] if protocol else _DEFAULT_ROWS:
        found = metrics.filter(protocol=row[0], dataset=row[1], metric=metric)
        if not found.is_empty():
            break
    else:
        cells = metrics.filter(metric=metric).select(
            pl.format("{}/{}/{}", "protocol", "dataset", "metric")
        )
        offered = some_of(cells.to_series().unique(maintain_order=True), 8)
        raise StudyError(
            f"The tune sets of {run.model.name!r} give no {study.settings.tune_metric or metric}. "
            + (f"Set tune_metric to one of {offered}." if offered else "Add a semantic tune set.")
        )
    values = dict(found.select("detector", "value").iter_rows())
    best = max if HIGHER_IS_BETTER[metric] else min
    return {
        alias: (
            best(fits, key=lambda fit: values[fit.key]),
            {
                "metric": f"{row[0]}/{row[1]}/{metric}",
                "sets": {s.dataset.name: len(s.outputs.rows) for s in run.tune},
                "trials": [
                    {"parameters": f.candidate.parameters, "value": values[f.key]} for f in fits
                ],
            },
        )
        for alias, fits in options.items()
    }
