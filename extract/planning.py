"""Works out which images of a study still have to go through which network."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from oodlake import provenance
from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.images import ImageSet, open_images
from oodlake.data_manifests.labels import resolve_classes, resolve_labels
from oodlake.data_manifests.locations import locate
from oodlake.errors import StudyError, needs_extra
from oodlake.evaluation.choices import check_servable, choices_of
from oodlake.metrics.detectors import Head
from oodlake.store.layout import Layout
from oodlake.store.pools import Pool
from oodlake.store.records import ModelRecord, StudyRecord
from oodlake.study import Study

if TYPE_CHECKING:
    from oodlake.extract import Network


@dataclass(frozen=True)
class Work:
    """Images of one set: `rows` has `row`, `key` and `digest`; `wanted` is (rows, networks)."""

    dataset: Dataset
    rows: pl.DataFrame
    wanted: np.ndarray
    pools: list[Pool]

    def __len__(self) -> int:
        return len(self.rows)

    def pieces(self, size: int) -> list["Work"]:
        cuts = (slice(start, start + size) for start in range(0, len(self), size))
        return [Work(self.dataset, self.rows[c], self.wanted[c], self.pools) for c in cuts]


@dataclass(frozen=True)
class Plan:
    networks: list["Network"]
    images: dict[str, ImageSet]
    listings: dict[str, pl.DataFrame]
    work: list[Work]

    @property
    def n_passes(self) -> int:
        """How many times an image goes through a network."""
        return sum(int(work.wanted.sum()) for work in self.work)

    @property
    def n_bytes(self) -> int:
        """About how much the store will grow."""
        row_bytes = np.array([4 * sum(n.widths.values()) + 48 for n in self.networks])
        return sum(int(work.wanted.sum(axis=0) @ row_bytes) for work in self.work)


def load_networks(study: Study) -> list["Network"]:
    with needs_extra("extract", "Running a network"):
        import torch  # noqa: F401 (to name the missing extra here, and not in the middle of a load)

        from oodlake.extract import load_network
    return [load_network(m, study.base) for m in study.models.values() if not m.is_imported]


def plan(study: Study, share: tuple[int, int] = (0, 1)) -> Plan:
    """Checks the study, records it in the store, and plans share I of N of what is missing."""
    if all(model.is_imported for model in study.models.values()):
        return Plan([], {}, {}, [])
    layout = Layout(locate(study.store))
    choices = choices_of(study, _imported_arrays(layout, study))
    for name, dataset in study.datasets.items():
        if not dataset.has_images:
            raise StudyError(f"{study.title}: [datasets.{name}] needs a path to its images.")
    images = {name: open_images(dataset) for name, dataset in study.datasets.items()}
    # Hashed first, so that a file that is replaced meanwhile cannot vouch for the old weights.
    digests = {n: provenance.checkpoint_digest(m.checkpoint) for n, m in study.models.items()}
    networks = load_networks(study)
    builds = [
        provenance.build_record(
            study, study.models[n.name], digests[n.name], n.identity, n.files, n.notes
        )
        for n in networks
    ]
    heads = [_head(study, network) for network in networks]
    for network, head in zip(networks, heads, strict=True):
        n_classes = head.n_classes(network.widths["logits"])
        for name, dataset in study.datasets.items() if n_classes else ():
            resolve_classes(dataset, network.class_names, n_classes)
            resolve_labels(images[name].listing["label"], dataset, network.class_names, n_classes)
    if len(networks) == len(study.models):
        offers = {n.name: (head, set(n.widths)) for n, head in zip(networks, heads, strict=True)}
        check_servable(study, choices, offers)

    # Nothing was written so far, so a study that is refused leaves the store as it was.
    earlier = layout.studies(skip_damaged=True)
    listings = {
        name: provenance.current_listing(layout, earlier, dataset, images[name])
        for name, dataset in study.datasets.items()
    }
    layout.mark()
    models = {
        n.name: _record(layout, n, h, b) for n, h, b in zip(networks, heads, builds, strict=True)
    }
    sets = {
        n: provenance.set_record(layout, study, d, listings[n]) for n, d in study.datasets.items()
    }
    record = StudyRecord(str(study.path), study.variables, models, sets)
    if record.digest not in {old.digest for old in earlier}:
        layout.put_study(record)
    return Plan(networks, images, listings, _missing(layout, study, record, listings, share))


def _head(study: Study, network: "Network") -> Head:
    odin = study.models[network.name].odin
    return Head(network.head, network.weight, network.bias, odin.temperature if odin else None)


def _imported_arrays(layout: Layout, study: Study) -> set[str]:
    return {
        name
        for model in study.models.values()
        for commit in (layout.imported_sets(model.name).values() if model.is_imported else ())
        for name in commit["layout"]["widths"]
    }


def _record(layout: Layout, network: "Network", head: Head, build: dict[str, Any]) -> ModelRecord:
    return ModelRecord(
        network.name,
        network.head,
        layout.put_array(network.weight),
        layout.put_array(network.bias),
        None if network.class_names is None else list(network.class_names),
        network.weights_digest,
        head.odin_temperature,
        build,
    )


def _missing(
    layout: Layout,
    study: Study,
    record: StudyRecord,
    listings: dict[str, pl.DataFrame],
    share: tuple[int, int],
) -> list[Work]:
    known: dict[str, Pool] = {}
    planned: dict[str, pl.Series] = {}  # an image in two sets, or two equal models, is run once
    work = []
    for name, listing in listings.items():
        rows = listing.select("key", "digest").with_row_index("row")
        rows = rows.filter(pl.col("digest").is_first_distinct())
        # A share is a run of the listing, whatever is stored, so that no job depends on another.
        start, end = (len(rows) * index // share[1] for index in (share[0], share[0] + 1))
        rows = rows[start:end]
        pools = [layout.pool(m, record.datasets[name].view) for m in record.models.values()]
        columns = []
        for pool in pools:
            url, digests = pool.folder.url, rows["digest"]
            found, _ = known.setdefault(url, Pool(pool.folder)).find(digests)
            before = planned.get(url, digests.clear())
            columns.append(~found & ~digests.is_in(before.implode()).to_numpy())
            planned[url] = pl.concat([before, digests.filter(columns[-1])])
        wanted = np.column_stack(columns)
        if (needed := np.logical_or.reduce(columns)).any():
            work.append(Work(study.datasets[name], rows.filter(needed), wanted[needed], pools))
    return work
