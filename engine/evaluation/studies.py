"""Evaluates a study from its store."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import polars as pl

from oodlake.cluster import Cluster
from oodlake.data_manifests.locations import locate
from oodlake.errors import ArrayError, DetectorError
from oodlake.evaluation.choices import Choice, choices_of, serves_none
from oodlake.evaluation.fitting import Fit
from oodlake.evaluation.judging import ModelRun
from oodlake.evaluation.sources import AbsentSetError, Sources
from oodlake.evaluation.tuning import set_info, tune
from oodlake.measuring import measure
from oodlake.results import Results
from oodlake.run_info import DetectorInfo, ModelInfo, RunInfo
from oodlake.store.layout import Layout
from oodlake.study import Study


@dataclass
class _Lineup:
    """The detectors that serve one model, by alias, and why the others do not."""

    run: ModelRun
    fits: dict[str, Fit] = field(default_factory=dict)
    tuning: dict[str, dict[str, Any]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


def evaluate_study(
    study: Study, cluster: Cluster | None = None, listings: dict[str, pl.DataFrame] | None = None
) -> Results:
    """Computes a study's results, and saves them if it names a folder.

    `listings` are those that an extraction has just made, which need no second look.
    """
    sources = Sources(Layout(locate(study.store)), study, dict(listings or {}))
    runs = [ModelRun(sources, sources.model(name), cluster) for name in study.models]
    for run in runs:  # all that is missing or misshapen shows before the first fit
        _check_widths(run)
    choices = choices_of(study, {name for run in runs for name in run.names})
    lineups = [_screened(run, choices) for run in runs]
    _refuse_idle(choices, lineups)
    for lineup in lineups:
        _fit_and_tune(lineup, [c for c in choices if c.alias not in lineup.skipped])
    _refuse_idle(choices, lineups)
    sources.notes += _skip_notes(lineups)
    lineups = [lineup for lineup in lineups if lineup.fits]
    scored = [s for lineup in lineups for s in lineup.run.scored(lineup.run.reported, lineup.fits)]
    results = measure(scored, _run_info(sources, lineups))
    sources.record_borrowing()
    if study.results:
        results.save(study.results)
    return results


def _check_widths(run: ModelRun) -> None:
    sets = {s.dataset.name: s.outputs for s in run.reported + run.tune}
    for dataset in run.sources.study.sets("fit"):
        try:
            sets[dataset.name] = run.sources.outputs(run.model, dataset)
        except AbsentSetError:
            if len(run.sources.study.models) == 1:  # else its fitted detectors are skipped
                raise
    first: dict[str, tuple[str, int]] = {}
    for dataset_name, outputs in sets.items():
        for name, width in outputs.placement.widths.items():
            if (seen := first.setdefault(name, (dataset_name, width)))[1] != width:
                raise ArrayError(
                    f"Model {run.model.name!r} has {name} of width {seen[1]} on {seen[0]!r}, but "
                    f"of width {width} on {dataset_name!r}. Import one of them again."
                )


def _screened(run: ModelRun, choices: Sequence[Choice]) -> _Lineup:
    lineup = _Lineup(run)
    fit_names: dict[str | None, set[str] | None] = {None: None}
    for choice in choices:
        try:
            if choice.fit and choice.fit not in fit_names:
                fit_set = run.fit_set(choice.fit)
                labels = ["labels"] if fit_set.targets else []
                fit_names[choice.fit] = {*fit_set.outputs.placement.widths, *labels}
            reason = choice.lacks(
                run.sources.study, run.model.head, run.names, fit_names[choice.fit]
            )
        except AbsentSetError:
            reason = f"needs the model's outputs on {choice.fit!r}"
        if reason := reason or run.clash_with_companions(choice.candidates[0].build()):
            lineup.skipped[choice.alias] = f"{reason}."
    return lineup


def _refuse_idle(choices: Sequence[Choice], lineups: Sequence[_Lineup]) -> None:
    idle = [c for c in choices if all(c.alias in lineup.skipped for lineup in lineups)]
    for choice in idle:
        if choice.is_asked_for or len(idle) == len(choices):
            raise serves_none(choice, {x.run.model.name: x.skipped[choice.alias] for x in lineups})


def _skip_notes(lineups: Sequence[_Lineup]) -> list[str]:
    """One note for the detectors and models that share a reason."""
    models: dict[tuple[str, str], list[str]] = {}
    for lineup in lineups:
        for why in dict.fromkeys(lineup.skipped.values()):
            aliases = ", ".join(alias for alias, own in lineup.skipped.items() if own == why)
            models.setdefault((aliases, why), []).append(lineup.run.model.name)
    return [
        f"Skipped {aliases} for {', '.join(names)}: {'each' if ', ' in aliases else 'it'} {why}"
        for (aliases, why), names in models.items()
    ]


def _fit_and_tune(lineup: _Lineup, choices: Sequence[Choice]) -> None:
    options: dict[str, list[Fit]] = {}
    for fit_set in dict.fromkeys(choice.fit for choice in choices):
        group = [choice for choice in choices if choice.fit == fit_set]
        outcomes = iter(lineup.run.fit([c for choice in group for c in choice.candidates], fit_set))
        for choice in group:
            own = [next(outcomes) for _ in choice.candidates]
            if fits := [outcome for outcome in own if not isinstance(outcome, DetectorError)]:
                options[choice.alias] = fits
            else:
                lineup.skipped[choice.alias] = f"cannot be fitted: {own[0]}"
    tuned_choices = [c for c in choices if len(c.candidates) > 1 and c.alias in options]
    tuned = tune(lineup.run, {choice.alias: options[choice.alias] for choice in tuned_choices})
    for alias, (fit, record) in tuned.items():
        options[alias], lineup.tuning[alias] = [fit], record
        setting = ", ".join(f"{key} = {value}" for key, value in fit.candidate.parameters.items())
        lineup.run.sources.notes.append(
            f"Tuned {alias} for {lineup.run.model.name} by {record['metric']}: {setting}."
        )
    lineup.fits = {c.alias: options[c.alias][0] for c in choices if c.alias in options}


def _run_info(sources: Sources, lineups: Sequence[_Lineup]) -> RunInfo:
    study = sources.study
    models, detectors, origins = [], [], {}
    for lineup in lineups:
        name, record = lineup.run.model.name, lineup.run.model.record
        names = None if record.class_names is None else tuple(record.class_names)
        models.append(ModelInfo(name, record.head, study.models[name].family, names))
        fits = {}
        for alias, fit in lineup.fits.items():
            detector, candidate = fit.candidate.build(), fit.candidate
            tuning = lineup.tuning.get(alias)
            detectors.append(
                DetectorInfo(name, alias, detector.name, detector.parameters(), tuning)
            )
            fits[alias] = {
                "detector": candidate.described(),
                "entry": fit.entry,
                "is_stateless": not detector.fit_inputs(),
                "companions": {n: sources.model(n).head.kind for n in detector.companions()},
            }
        id_set = lineup.run.reported[0]
        origins[name] = {
            "record": asdict(record),
            "geometry": id_set.outputs.geometry,
            "widths": id_set.outputs.placement.widths,
            "fits": fits,
            "fit_overlap": sorted(lineup.run.fit_overlap.get(id_set.dataset.name, ())),
        }
    return RunInfo(
        tuple(models),
        tuple(map(set_info, study.sets())),
        tuple(detectors),
        study.settings.tpr,
        study.settings.bootstrap,
        study.settings.seed,
        tuple(dict.fromkeys(sources.notes)),
        {"store": sources.layout.root.url, "models": origins},  # what `export` needs
    )
