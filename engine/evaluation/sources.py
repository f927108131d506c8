"""Finds a study's outputs in the store, whole, or says what is missing."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from oodlake import provenance
from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.images import is_present, open_images, sample_rows
from oodlake.data_manifests.labels import Targets, resolve_labels
from oodlake.data_manifests.text_files import read_list
from oodlake.errors import (
    DatasetError,
    StorageError,
    StoreError,
    StudyError,
    UnreadableImageError,
    some_of,
    suggest,
)
from oodlake.metrics.detectors import Head
from oodlake.models import Model, refuse_reordering
from oodlake.store.layout import Layout
from oodlake.store.outputs import Outputs
from oodlake.store.pools import Pool
from oodlake.store.records import ModelRecord, StudyRecord
from oodlake.store.shards import Shard
from oodlake.store.store import check_columns
from oodlake.study import Study


class AbsentSetError(StoreError):
    """A model has no outputs at all on a set."""


@dataclass(frozen=True)
class StoredModel:
    name: str
    record: ModelRecord
    head: Head

    def n_classes(self, outputs: Outputs) -> int:
        """0 where there are no class logits."""
        n_outputs = outputs.placement.widths.get("logits")
        return self.head.n_classes(n_outputs) if n_outputs else 0

    def targets(self, dataset: Dataset, outputs: Outputs) -> Targets | None:
        """The right classes of the rows, if the set has labels and the model has classes."""
        names, labels = self.record.class_names, outputs.rows["label"]
        n_classes = self.n_classes(outputs)
        dataset = dataset if dataset.label_map else dataset.model_copy(update=outputs.labelling)
        if not n_classes and dataset.role == "fit" and labels.dtype == pl.Int64:
            n_classes = int(labels.max() or 0) + 1  # type: ignore[arg-type]  # features alone
        return resolve_labels(labels, dataset, names, n_classes) if n_classes else None


@dataclass
class Sources:
    """Each model, listing and pool is looked up once. `notes` gathers what the user should know."""

    layout: Layout
    study: Study
    #: Listings that extraction has just made, by data set. Their models were just built, too.
    listings: dict[str, pl.DataFrame] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.layout.require()
        self._just_extracted = bool(self.listings)
        self._studies = self.layout.studies(skip_damaged=self._just_extracted)
        self._pools: dict[str, Pool] = {}
        self._models: dict[str, StoredModel] = {}
        self._outputs: dict[tuple[Any, ...], Outputs] = {}

    def model(self, name: str) -> StoredModel:
        if name not in self._models:
            model = self.study.models.get(name) or Model(name=name)
            record = self._by_name(model) if model.is_imported else self._by_description(model)
            if model.class_names is not None:
                names = read_list(model.class_names)
                described = (record.build or {}).get("description")
                if described and "class_names" not in described:
                    refuse_reordering(names, record.class_names)
                record = replace(record, class_names=names)
            self._models[name] = StoredModel(name, record, load_head(self.layout, record))
            self.notes += (record.build or {}).get("notes", ())
        return self._models[name]

    def _by_description(self, model: Model) -> ModelRecord:
        record, unchecked = provenance.find_model(self._studies, self.study, model)
        if unchecked and not self._just_extracted:
            self.notes.append(
                f"{model.name}: could not check the store against {some_of(unchecked)}."
            )
        return record

    def _by_name(self, model: Model) -> ModelRecord:
        folder = self.layout.import_folder(model.name)
        found = [self.layout.imported_model(folder)] if folder.children() else []
        if not (found and self.study.path):  # in a study file, no source means an import
            found += [s.models[model.name] for s in self._studies if model.name in s.models]
        if not found:
            known = suggest(model.name, stored_model_names(self.layout))
            raise StoreError(f"The store has no model {model.name!r}. {known}")
        if len({(record.key, *(record.class_names or ())) for record in found}) > 1:
            raise StoreError(
                f"Several studies or imports in the store have a model {model.name!r}, and they "
                "differ. Evaluate a study file, which says which is meant."
            )
        if model.head not in (None, found[0].head):
            raise StudyError(
                f"Model {model.name!r} was stored with a {found[0].head} head, not {model.head}."
            )
        provenance.refuse_outdated(found[0])
        return found[0]

    def record_borrowing(self) -> None:
        """Records a study that was never extracted itself, so that `gc` keeps what it uses."""
        models = {name: m.record for name, m in self._models.items() if m.record.build}
        study = self.study
        if study.path and models and not any(provenance.is_own(s, study) for s in self._studies):
            with suppress(StorageError, DatasetError):  # a read-only store; a label map elsewhere
                sets = {
                    name: provenance.set_record(self.layout, study, study.datasets[name], listing)
                    for name, listing in self.listings.items()
                }
                self.layout.put_study(StudyRecord(str(study.path), study.variables, models, sets))

    def outputs(self, model: StoredModel, dataset: Dataset) -> Outputs:
        key = model.name, dataset.name, dataset.first, dataset.sample, dataset.seed
        if key not in self._outputs:
            find = self._extracted if model.record.build else self._imported
            outputs = find(model, dataset)
            shards = outputs.placement.shards
            self.layout.root.each(Shard.check_sizes, shards)  # even where every score is cached
            if n_outputs := outputs.placement.widths.get("logits"):
                check_columns(model.record, n_outputs, f"Model {model.name!r}")
            self._outputs[key] = outputs
        return self._outputs[key]

    def _imported(self, model: StoredModel, dataset: Dataset) -> Outputs:
        log = self.layout.import_log(model.name, dataset.name)
        if (last := log.last()) is None:
            raise _absent(model, dataset, list(self.layout.imported_sets(model.name)))
        outputs = log.outputs(last)
        rows = _chosen_rows(outputs.rows["key"], dataset)
        return outputs if len(rows) == len(outputs.rows) else outputs.take(rows)

    def _extracted(self, model: StoredModel, dataset: Dataset) -> Outputs:
        view, skip, labelling = provenance.view_of(dataset), dataset.skip_unreadable, {}
        if dataset.has_images:
            listing = self._listing(dataset)
        else:
            keys = {s.path: {m.key for m in s.models.values()} for s in self._studies}
            using = [s for s in self._studies if model.record.key in keys[s.path]]
            try:
                entry = provenance.find_set(self.layout, using, self.study, dataset)
            except KeyError:
                raise _absent(model, dataset, [n for s in using for n in s.datasets]) from None
            listing, view = self.layout.listing(entry.listing), entry.view
            listing = listing[_chosen_rows(listing["key"], dataset)]
            skip, labelling = skip or entry.skip_unreadable, entry.labelling
            if entry.is_restricted and dataset.classes is None and dataset.role != "fit":
                self.notes.append(
                    f"{dataset.name}: its study gives it `classes`. Here it has none, so the whole "
                    "classifier judges it."
                )
        pool = self.layout.pool(model.record, view)
        pool = self._pools.setdefault(pool.folder.url, pool)
        found, placement = pool.find(listing["digest"])
        if not found.all():
            self._explain_gap(model, dataset, pool, listing.filter(~found), len(listing), skip)
        rows = listing.filter(found).select("key", "label", "digest")
        return Outputs(rows, placement, placement.digest, True, view["geometry"], labelling)

    def _listing(self, dataset: Dataset) -> pl.DataFrame:
        if dataset.name not in self.listings:
            if is_present(dataset):
                images = open_images(dataset)
                listing = provenance.current_listing(self.layout, self._studies, dataset, images)
            else:
                entry = provenance.find_set(self.layout, self._studies, self.study, dataset)
                listing = self.layout.listing(entry.listing)
                self.notes.append(
                    f"{dataset.name}: could not check the store against {dataset.path}, which is "
                    "not here."
                )
            self.listings[dataset.name] = listing
        return self.listings[dataset.name]

    def _explain_gap(
        self,
        model: StoredModel,
        dataset: Dataset,
        pool: Pool,
        gap: pl.DataFrame,
        size: int,
        skip: bool,
    ) -> None:
        reasons = pool.why_unreadable(gap["digest"])
        unreadable = gap["digest"].is_in(pl.Series(list(reasons), dtype=pl.Binary).implode())
        if len(missing := gap.filter(~unreadable)["key"]):
            more = f" and {len(missing) - 3:,} more" if len(missing) > 3 else ""
            raise StoreError(
                f"The outputs of model {model.name!r} are missing for {len(missing):,} of the "
                f"{size:,} images of {dataset.name!r}, which are new, changed or not yet "
                f"extracted: {some_of(missing[:3])}{more}. {provenance.EXTRACT_AGAIN}"
            )
        failures = [(key, reasons[digest]) for key, digest in gap["key", "digest"].iter_rows()]
        if not skip:
            raise unreadable_error({dataset.name: failures})
        if len(gap) == size:
            raise DatasetError(f"None of the {size:,} images of {dataset.name!r} can be read.")
        self.notes.append(
            f"{dataset.name}: skipped {len(gap):,} unreadable of {size:,} images: "
            f"{some_of(gap['key'])}."
        )

    def aligned(self, model: StoredModel, other: StoredModel, dataset: Dataset) -> Outputs:
        """The other model's outputs on a set, which must be of the same images, row by row."""
        ours, theirs = self.outputs(model, dataset), self.outputs(other, dataset)
        a, b = ours.rows, theirs.rows
        compared = ["digest" if ours.from_images and theirs.from_images else "key"]
        if a["label"].dtype == b["label"].dtype:
            compared.append("label")
        problem = f"{len(a):,} rows against {len(b):,}" if len(a) != len(b) else None
        for column in compared if problem is None else ():
            if (differs := (a[column] != b[column]).fill_null(False)).any():
                problem = f"the {column}s differ at row {int(np.argmax(differs.to_numpy()))}"
        if problem:
            raise DatasetError(
                f"The rows of {model.name!r} and {other.name!r} on {dataset.name!r} are not the "
                f"same images ({problem}). Import both in one order, with the same keys."
            )
        return theirs


def _chosen_rows(keys: pl.Series, dataset: Dataset) -> np.ndarray:
    """`count`, `first` and `sample`, for stored rows in place of images."""
    if not dataset.has_images and dataset.count not in (None, len(keys)):
        raise DatasetError(f"{dataset.name!r} has {len(keys):,} rows, not {dataset.count:,}.")
    return sample_rows(keys[: dataset.first], dataset)


def load_head(layout: Layout, record: ModelRecord) -> Head:
    weight, bias = layout.array(record.weight), layout.array(record.bias)
    return Head(record.head, weight, bias, record.odin_temperature, record.class_names)


def stored_model_names(layout: Layout) -> list[str]:
    extracted = {name for study in layout.studies() for name in study.models}
    return sorted({*layout.imported_models(), *extracted})


def unreadable_error(failures: dict[str, list[tuple[str, str]]]) -> UnreadableImageError:
    """`failures` holds each set's keys and reasons."""
    lines = [f"  {name}: {key}: {why}" for name, found in failures.items() for key, why in found]
    shown = [*lines[:100], f"  and {len(lines) - 100:,} more"] if len(lines) > 100 else lines
    return UnreadableImageError(
        f"{len(lines):,} image(s) cannot be read; the others are stored. Mend or remove them, or "
        "set `skip_unreadable = true`.\n" + "\n".join(shown)
    )


def _absent(model: StoredModel, dataset: Dataset, known: list[str]) -> AbsentSetError:
    return AbsentSetError(
        f"The store has no outputs of model {model.name!r} on {dataset.name!r}. "
        + suggest(dataset.name, known)
    )
