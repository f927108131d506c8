"""Imported outputs of one model on one data set, as a numbered log of create-only commits.

They cannot be made again, so nothing here overwrites them: a replacement is one more commit.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import polars as pl

from oodlake.data_manifests.locations import Location
from oodlake.errors import ArrayError, DamagedError, StoreError
from oodlake.store import files
from oodlake.store.batches import Batch
from oodlake.store.outputs import Outputs, Placement
from oodlake.store.shards import Shard, read_rows, write_shard

Commit = dict[str, Any]


@dataclass
class _SeenKeys:
    """The keys in a log's commits from `start` to before `end`."""

    keys: set[str]
    start: int = 0
    end: int = 0


class ImportLog:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._seen = _SeenKeys(set())  # spares each of many appends a read of all before it

    def commit_file(self, number: int) -> Location:
        return self.folder / f"commits/{number:08}.json"

    def last(self) -> Commit | None:
        """The newest commit."""
        number = self._last_number()
        return files.read_record(self.commit_file(number)) if number >= 0 else None

    def _last_number(self) -> int:
        """`latest.json` trails the log, so that a lost last commit shows."""
        try:
            number = files.read_record(self.folder / "latest.json")["number"]
        except DamagedError:
            names = (self.folder / "commits").children()
            number = max((int(n[:8]) for n in names if n[:8].isdigit()), default=-1)
        while self.commit_file(number + 1).stat():
            number += 1
        return int(number)

    def shards(self, start: int, end: int) -> list[Shard]:
        commits = self.folder.each(files.read_record, map(self.commit_file, range(start, end)))
        return [Shard.from_record(self.folder, s) for commit in commits for s in commit["shards"]]

    def current_shards(self, last: Commit) -> list[Shard]:
        return self.shards(last["start"], last["number"] + 1)

    def outputs(self, last: Commit) -> Outputs:
        shards = self.current_shards(last)
        rows = read_rows(shards, ["key", "label", "digest"])
        if not last["layout"]["keys"]:  # writers that append side by side cannot know their place
            rows = rows.with_columns(key=pl.int_range(pl.len()).cast(pl.String))
        placement = Placement.of_all(shards)
        return Outputs(rows, placement, placement.digest, from_images=False)

    def add(self, dataset: str, batches: Iterable[Batch], head: str, mode: str, title: str) -> None:
        """Commits all of the batches or none. `mode` is "create", "append" or "replace"."""
        # A replacement reads no commit, since it is also the cure for a damaged one.
        last = {"number": self._last_number()} if mode == "replace" else self.last()
        kept = _kept(last, mode, title)
        layout = kept and kept["layout"]
        keys: list[pl.Series] = []
        shards: list[Shard] = []
        try:
            n_rows = 0
            for batch in batches:
                layout = _agreed(layout, batch.layout, title)
                rows = batch.rows(first_number=n_rows + (kept["n_rows"] if kept else 0))
                shards.append(write_shard(self.folder, batch.arrays, rows, head))
                keys += [] if batch.keys is None else [batch.keys]
                n_rows += len(rows)
            if layout is None or not shards:
                raise ArrayError(f"{title} has no rows.")
        except BaseException:
            _discard(shards)
            raise
        while True:
            try:
                kept = _kept(last, mode, title)
                _agreed(kept and kept["layout"], layout, title)
                self._refuse_repeated(keys, kept, title)
            except (ArrayError, StoreError):
                _discard(shards)
                raise
            number = last["number"] + 1 if last else 0
            commit = {
                "dataset": dataset,
                "number": number,
                "start": kept["start"] if kept else number,
                "n_rows": n_rows + (kept["n_rows"] if kept else 0),
                "layout": layout,
                "shards": [shard.to_record() for shard in shards],
            }
            if self.commit_file(number).create(files.encode_record(commit)):
                break
            last = files.read_record(self.commit_file(number))  # another writer was first
        (self.folder / "latest.json").write(files.encode_record({"number": number}))

    def _refuse_repeated(self, new: list[pl.Series], kept: Commit | None, title: str) -> None:
        if not new:
            return
        keys = pl.concat(new)
        repeated = next(iter(keys.filter(keys.is_duplicated())), None)
        if repeated is None and kept:
            earlier = self._keys_up_to(kept)
            repeated = next((key for key in keys if key in earlier), None)
        if repeated is not None:
            raise ArrayError(f"{title}: the key {repeated!r} occurs twice. Keys must be unique.")

    def _keys_up_to(self, last: Commit) -> set[str]:
        if self._seen.start != last["start"]:
            self._seen = _SeenKeys(set(), last["start"], last["start"])
        if shards := self.shards(self._seen.end, last["number"] + 1):
            self._seen.keys.update(read_rows(shards, ["key"])["key"])
            self._seen.end = last["number"] + 1
        return self._seen.keys


def _kept(last: Commit | None, mode: str, title: str) -> Commit | None:
    """The commit that new rows follow, if any."""
    if last and mode == "create":
        raise StoreError(
            f"{title} is in the store already. Say append to add rows to it, or replace to drop "
            "the rows that it has."
        )
    return last if mode == "append" else None


def _agreed(earlier: dict[str, Any] | None, new: dict[str, Any], title: str) -> dict[str, Any]:
    if earlier and earlier != new:
        raise ArrayError(
            f"{title}: the new rows have {_described(new)}, but the earlier ones have "
            f"{_described(earlier)}."
        )
    return new


def _described(layout: dict[str, Any]) -> str:
    arrays = [f"{name} of width {width}" for name, width in layout["widths"].items()]
    labels = f"{layout['labels'] or 'no'} labels"
    return ", ".join([*arrays, labels, "keys" if layout["keys"] else "no keys"])


def _discard(shards: list[Shard]) -> None:
    for shard in shards:
        shard.folder.delete()
