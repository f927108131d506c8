"""One reading of a whole store: its sets, its shards, and what is damaged. `ls`, `verify` and `gc`
all start from it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from oodlake.data_manifests.locations import Location
from oodlake.errors import DamagedError
from oodlake.store import files
from oodlake.store.layout import Layout
from oodlake.store.outputs import Placement
from oodlake.store.pools import Pool
from oodlake.store.records import ModelRecord, StudyRecord
from oodlake.store.shards import Shard


@dataclass(frozen=True)
class StoredSet:
    """A model's outputs on a set. `study` is None for an import."""

    model: str
    dataset: str
    study: str | None
    n_images: int
    placement: Placement


@dataclass(frozen=True)
class Damage:
    """`remade` is what to delete so that the next run makes it again; None if nothing can."""

    message: str
    remade: list[Location] | None


@dataclass
class Survey:
    layout: Layout
    sets: list[StoredSet] = field(default_factory=list)
    #: Each committed shard of a pool, with its commit record.
    extracted: dict[Location, Shard] = field(default_factory=dict)
    imported: list[Shard] = field(default_factory=list)
    #: Imported shards that the user has replaced.
    replaced: list[Shard] = field(default_factory=list)
    #: The blobs in use, and whether an import needs each.
    blobs: dict[str, bool] = field(default_factory=dict)
    damage: list[Damage] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.layout.require()
        # Commits are read before studies. A live job records its study first, so every commit
        # seen here belongs to a study that is seen too.
        for pool in self.layout.pools():
            pool.folder.each(lambda commit: self._read_commit(pool, commit), pool.commit_files())  # noqa: B023
        self._pools: dict[Location, Pool] = {}
        for file in self.layout.study_files():
            with self.noting([file]):
                self._read_study(StudyRecord.from_json(files.read_record(file)))
        for folder in self.layout.import_folders():
            self._read_imports(folder)

    @contextmanager
    def noting(self, remade: list[Location] | None) -> Iterator[None]:
        """Turns damage into an entry of `damage`."""
        try:
            yield
        except DamagedError as error:
            if str(error) not in {known.message for known in self.damage}:
                self.damage.append(Damage(str(error), remade))

    def _read_commit(self, pool: Pool, commit: Location) -> None:
        with self.noting([commit]):
            shard = pool.shard(commit)
            with self.noting([commit, shard.folder]):
                shard.rows_bytes()
                self.extracted[commit] = shard

    def _use_blobs(self, model: ModelRecord) -> None:
        for name in filter(None, (model.weight, model.bias)):
            self.blobs[name] = self.blobs.get(name, False) or model.build is None

    def _read_study(self, study: StudyRecord) -> None:
        for model in study.models.values():
            self._use_blobs(model)
        for name, entry in study.datasets.items():
            self.blobs.setdefault(entry.listing, False)
            with self.noting([self.layout.blob(entry.listing), self.layout.study_file(study)]):
                digests = self.layout.listing(entry.listing)["digest"]
                for model in study.models.values():
                    _, placement = self._sound(self.layout.pool(model, entry.view)).find(digests)
                    self.sets.append(
                        StoredSet(model.name, name, study.path, len(digests), placement)
                    )

    def _sound(self, pool: Pool) -> Pool:
        """The pool with only the shards that were found readable."""
        if pool.folder not in self._pools:
            commits = sorted(self.extracted, key=str)
            own = [self.extracted[c] for c in commits if c.parent.parent == pool.folder]
            self._pools[pool.folder] = Pool(pool.folder, own)
        return self._pools[pool.folder]

    def _read_imports(self, folder: Location) -> None:
        name = folder.name
        with self.noting(None):
            model = self.layout.imported_model(folder)
            self._use_blobs(model)
            name = model.name
        for log in self.layout.import_logs(folder):
            with self.noting(None):
                if last := log.last():
                    shards = log.current_shards(last)
                    self.imported += shards
                    placement = Placement.of_all(shards)
                    self.sets.append(
                        StoredSet(name, last["dataset"], None, len(placement), placement)
                    )
                    with suppress(DamagedError):  # nothing rests on what was replaced
                        self.replaced += log.shards(0, last["start"])


def stored_bytes(placement: Placement) -> int:
    counts = np.bincount(placement.shard_of, minlength=len(placement.shards))
    return sum(s.size * int(n) // s.n_rows for s, n in zip(placement.shards, counts, strict=True))
