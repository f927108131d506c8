"""Checking a store, and deleting what nothing uses."""

import time
from collections import defaultdict
from dataclasses import dataclass

from oodlake.data_manifests.locations import UNFINISHED, Entry, Location
from oodlake.errors import DamagedError, StoreError, suggest
from oodlake.store import files
from oodlake.store.layout import LOST, OWN_NAME, Layout
from oodlake.store.shards import Shard
from oodlake.store.survey import Survey

#: A file that no record names may belong to a job that is still running.
GRACE_HOURS = 24.0


def verify(layout: Layout) -> Survey:
    """Reads every byte that a result could rest on. What is wrong is in the survey's `damage`."""
    survey = Survey(layout)

    def check(item: tuple[Shard, list[Location] | None]) -> None:
        with survey.noting(item[1]):
            item[0].check_content()

    remade = [(shard, [commit, shard.folder]) for commit, shard in survey.extracted.items()]
    layout.root.each(check, [*remade, *((shard, None) for shard in survey.imported)])
    studies = layout.studies(skip_damaged=True)
    for name, is_imported in survey.blobs.items():
        users = [layout.study_file(study) for study in studies if name in study.blobs]
        with survey.noting(None if is_imported else [layout.blob(name), *users]):
            files.view_blob(layout.blob(name))
    folders = [*(pool.unreadable for pool in layout.pools()), *layout.own(layout.cache.folder)]
    for file in (file for folder in folders for file in layout.own(folder)):
        with survey.noting([file]):
            (files.read_record if file.name.endswith(".json") else files.view_checksummed)(file)
    return survey


@dataclass(frozen=True)
class Garbage:
    """Files and folders to delete, in an order that never leaves a commit without its shard."""

    locations: list[Location]
    n_bytes: int


def find_garbage(layout: Layout, grace_hours: float = GRACE_HOURS, cache: bool = False) -> Garbage:
    """What no study or import uses. With `cache`, every fit and score too."""
    cutoff = time.time() - 3600 * grace_hours
    units = _units(layout)  # before the survey: what is written after this is not touched
    survey = Survey(layout)
    _refuse_damage(survey)
    if lost := layout.study_files(LOST):
        raise StoreError(
            "A repair dropped a study's record, so its outputs look unused. Nothing was deleted. "
            f"Run that study again, or `--forget` it, or delete {lost[0]}."
        )
    used = {shard.folder for stored in survey.sets for shard in stored.placement.shards}
    used |= {layout.blob(name) for name in survey.blobs}
    if not cache:
        used |= {layout.cache.folder / stored.placement.digest for stored in survey.sets}
    unused = {c: s.folder for c, s in survey.extracted.items() if s.folder not in used}
    finished = {*unused.values(), *(shard.folder for shard in survey.replaced)}

    def is_garbage(unit: Location, entries: list[Entry]) -> bool:
        is_old = all(entry.modified < cutoff for entry in entries)
        return unit not in used and (
            unit in finished or unit.parent == layout.cache.folder or is_old
        )

    dead = {unit: entries for unit, entries in units.items() if is_garbage(unit, entries)}
    commits = [commit for commit, folder in unused.items() if folder in dead]
    return Garbage([*commits, *dead], sum(e.size for entries in dead.values() for e in entries))


def forget(layout: Layout, path: str) -> None:
    """Deletes the records of a study file, so that what it alone uses becomes garbage."""
    if not (records := layout.study_files("", path)):
        known = (study.path for study in layout.studies())
        raise StoreError(f"The store has no study {path}. {suggest(path, known)}")
    _refuse_damage(Survey(layout))
    for record in records:
        record.delete()


def _refuse_damage(survey: Survey) -> None:
    if survey.damage:
        raise DamagedError(
            f"{survey.damage[0].message} Nothing was deleted. Run `oodlake verify` first."
        )


def _units(layout: Layout) -> dict[Location, list[Entry]]:
    """The files of each thing that is kept or deleted whole."""
    units = defaultdict(list)
    for top, depth in (("outputs", 3), ("imports", 4), ("blobs", 1), ("cache", 1), ("studies", 0)):
        for entry in (layout.root / top).walk():
            parts = entry.path.split("/")
            is_own = len(parts) >= depth > 0 and OWN_NAME.fullmatch(parts[depth - 1])
            if is_own and (depth == 1 or parts[depth - 2] == "shards"):
                units[layout.root / "/".join([top, *parts[:depth]])].append(entry)
            elif parts[-1].startswith(UNFINISHED):
                units[layout.root / f"{top}/{entry.path}"].append(entry)
    return units
