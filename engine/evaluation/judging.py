"""One model's part of a study: its sets, its fitted detectors and their scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from oodlake.cluster import Cluster
from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.labels import Targets, resolve_classes
from oodlake.errors import DatasetError, DetectorError
from oodlake.evaluation.choices import Candidate
from oodlake.evaluation.fitting import Examples, Fit, FitTask
from oodlake.evaluation.overlap import are_among
from oodlake.evaluation.scoring import PREDICTION, Request, score
from oodlake.evaluation.sources import Sources, StoredModel
from oodlake.metrics.detectors import Detector, Rows, score_all
from oodlake.results import GROUP, ScoredSet
from oodlake.store.outputs import Block, Outputs


@dataclass(frozen=True)
class LabelledSet:
    dataset: Dataset
    outputs: Outputs
    targets: Targets | None
    #: The rows of the stored set that are used; None for all of them.
    kept: np.ndarray | None = None


@dataclass
class ModelRun:
    sources: Sources
    model: StoredModel
    cluster: Cluster | None
    #: The rows of each reported set that are also in a fit set that was used.
    fit_overlap: dict[str, set[int]] = field(default_factory=dict)

    @cached_property
    def reported(self) -> list[LabelledSet]:
        return [self._whole(dataset) for dataset in self.sources.study.sets()]

    @cached_property
    def tune(self) -> list[LabelledSet]:
        """The tune sets, less every image that is reported on."""
        sets, cache = [], self.sources.layout.cache
        for dataset in self.sources.study.sets(tune=True):
            outputs = self.sources.outputs(self.model, dataset)
            seen = [are_among(cache, [outputs], s.outputs)[0] for s in self.reported]
            kept = np.flatnonzero(~np.logical_or.reduce(seen))
            if not len(kept):
                raise DatasetError(
                    f"Every image of the tune set {dataset.name!r} is also in a reported set, so "
                    "there is nothing to tune on. Give it images of its own."
                )
            if n_left_out := len(outputs.rows) - len(kept):
                self.sources.notes.append(
                    f"{n_left_out:,} image(s) of the tune set {dataset.name!r} are also in a "
                    "reported set, and were left out of the tuning."
                )
            outputs = outputs.take(kept)
            sets.append(LabelledSet(dataset, outputs, self.model.targets(dataset, outputs), kept))
        return sets

    def _whole(self, dataset: Dataset) -> LabelledSet:
        outputs = self.sources.outputs(self.model, dataset)
        return LabelledSet(dataset, outputs, self.model.targets(dataset, outputs))

    @cached_property
    def names(self) -> set[str]:
        """The arrays that every reported and tune set has."""
        return set.intersection(
            *(set(s.outputs.placement.widths) for s in self.reported + self.tune)
        )

    @property
    def n_classes(self) -> int:
        return self.model.n_classes(self.reported[0].outputs) if "logits" in self.names else 0

    def clash_with_companions(self, detector: Detector) -> str | None:
        """Why a detector cannot combine this model with the others that it names, or None."""
        if not detector.companions() or detector.fit_inputs():
            return None
        id_set = self.reported[0]
        others = {
            name: Rows(Block(outputs.placement.take(np.arange(1))), other.head, model=name)
            for name, (other, outputs) in self._others(id_set, set(detector.companions())).items()
        }
        first = Block(id_set.outputs.placement.take(np.arange(1)))
        try:
            score_all(
                [detector], Rows(first, self.model.head, others=others, model=self.model.name)
            )
        except DetectorError as error:
            return f"cannot be combined: {str(error).removeprefix(f'{detector.name}: ')[:-1]}"
        return None

    def fit_set(self, name: str) -> LabelledSet:
        for tune in self.tune:
            if tune.dataset.name == name:
                return tune
        return self._whole(next(d for d in self.sources.study.sets("fit") if d.name == name))

    def fit(
        self, candidates: Sequence[Candidate], fit_set: str | None
    ) -> list[Fit | DetectorError]:
        """Fits detectors on one set, together."""
        source = self.fit_set(fit_set) if fit_set else None
        examples = None
        if source:
            self._count_overlap(source)
            labels = {"labels": source.targets.first} if source.targets else {}
            examples = Examples(source.outputs.placement, labels)
        reads_held_out = any(candidate.build().reads_held_out for candidate in candidates)
        task = FitTask(
            self.sources.layout.cache,
            self.model.head,
            self.model.record.head_key,
            (source or self.reported[0]).outputs.home,
            candidates,
            examples,
            self._held_out if reads_held_out else {},
        )
        return next(self.cluster.map(FitTask.run, [task])) if self.cluster else task.run()

    def _count_overlap(self, source: LabelledSet) -> None:
        outputs = [reported.outputs for reported in self.reported]
        masks = are_among(self.sources.layout.cache, outputs, source.outputs)
        for reported, mask in zip(self.reported, masks, strict=True):
            if shared := np.flatnonzero(mask).tolist():
                self.fit_overlap.setdefault(reported.dataset.name, set()).update(shared)
                what = "image(s)" if source.outputs.from_images else "row(s) with equal outputs"
                self.sources.notes.append(
                    f"Overlap: {len(shared):,} {what} of {reported.dataset.name!r} are also in "
                    f"the fit set {source.dataset.name!r}, which flatters fitted detectors."
                )

    @cached_property
    def _held_out(self) -> dict[str, list[Examples]]:
        held_out: dict[str, list[Examples]] = {}
        requests = [Request(s.outputs, [None], {}) for s in self.tune]
        self._score([], requests)
        for tune, request in zip(self.tune, requests, strict=True):
            known = {}
            if tune.dataset.role == "semantic":
                known["correct"] = np.zeros(len(tune.outputs.rows), bool)
            elif tune.targets and self.n_classes:
                known["correct"] = tune.targets.is_right(request.columns[0][-1])
            hidden = sorted(tune.outputs.placement.widths.keys() - self.names)
            examples = Examples(tune.outputs.placement, known, hidden)
            held_out.setdefault(str(tune.dataset.role), []).append(examples)
        return held_out

    def _score(self, fits: Sequence[Fit], requests: Sequence[Request]) -> None:
        wanted = [*fits, PREDICTION] if self.n_classes else list(fits)
        score(self.sources.layout.cache, self.model, wanted, requests, self.cluster)

    def scored(self, sets: Sequence[LabelledSet], fits: Mapping[str, Fit]) -> list[ScoredSet]:
        """The sets (ID first) with each alias's scores, whole and under each class subset."""
        subsets = {s.dataset.name: self._subset(s, sets[0]) for s in sets if s.dataset.classes}
        views = [[None, *subsets]] + [
            [None, s.dataset.name] if s.dataset.classes else [None] for s in sets[1:]
        ]
        companions = {n for fit in fits.values() for n in fit.candidate.build().companions()}
        requests = [
            Request(
                s.outputs, [subsets.get(name or "") for name in names], self._others(s, companions)
            )
            for s, names in zip(sets, views, strict=True)
        ]
        self._score(list(fits.values()), requests)
        scored = []
        for labelled, names, request in zip(sets, views, requests, strict=True):
            for name, subset, columns in zip(names, request.subsets, request.columns, strict=True):
                rows = _rows(labelled, columns[-1] if self.n_classes else None)
                scores = dict(zip(fits, columns, strict=False))
                if subset is not None and labelled is sets[0] and labelled.targets:
                    inside = labelled.targets.any_in(subset)
                    rows, scores = rows.filter(inside), {a: v[inside] for a, v in scores.items()}
                scored.append(ScoredSet(self.model.name, labelled.dataset.name, name, rows, scores))
        return scored

    def _subset(self, restricted: LabelledSet, id_set: LabelledSet) -> np.ndarray | None:
        dataset = restricted.dataset
        if not self.n_classes:
            self.sources.notes.append(
                f"{self.model.name} has no class logits, so the `classes` of {dataset.name!r} do "
                "not restrict it."
            )
            return None
        subset = resolve_classes(dataset, self.model.record.class_names, self.n_classes)
        if subset is None or len(subset) < 2:
            raise DatasetError(f"Data set {dataset.name!r}: `classes` needs at least two classes.")
        if id_set.targets is None:
            raise DatasetError(
                f"{dataset.name!r} has `classes`, so the ID set {id_set.dataset.name!r} has to be "
                "cut to them, and it has no labels. Label it, or leave `classes` out."
            )
        return subset

    def _others(self, own: LabelledSet, names: set[str]) -> dict[str, tuple[StoredModel, Outputs]]:
        others = {}
        for other in map(self.sources.model, sorted(names)):
            outputs = self.sources.aligned(self.model, other, own.dataset)
            others[other.name] = other, outputs if own.kept is None else outputs.take(own.kept)
        return others


def _rows(labelled: LabelledSet, prediction: np.ndarray | None) -> pl.DataFrame:
    role, targets = str(labelled.dataset.role), labelled.targets
    nothing = pl.lit(None, pl.Int64)
    label, group = nothing, pl.lit(role, GROUP)
    if targets and prediction is not None:
        is_right = targets.is_right(prediction)
        label = pl.lit(pl.Series(np.where(is_right, prediction, targets.first)))
        group = pl.lit(
            pl.Series([f"{role}-", f"{role}+"], dtype=GROUP).gather(is_right.view(np.uint8))
        )
    return labelled.outputs.rows.select(
        row=pl.int_range(pl.len()),
        key="key",
        label=label,
        prediction=nothing if prediction is None else pl.lit(pl.Series(prediction)),
        group=group,
        category=pl.col("label").cast(pl.String),
        digest="digest" if labelled.outputs.from_images else pl.lit(None, pl.Binary),
    )
