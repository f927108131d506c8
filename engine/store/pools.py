"""A pool holds what one network, under one preprocessing, made of any images, found by digest."""

import contextlib
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import polars as pl

from oodlake.data_manifests.locations import Location
from oodlake.store import files
from oodlake.store.outputs import Placement
from oodlake.store.shards import Shard, read_rows, write_shard


class Pool:
    """Writers share nothing: they may overlap, and a reader takes the first row of each digest."""

    def __init__(self, folder: Location, shards: list[Shard] | None = None) -> None:
        """`shards` are the ones to look in; by default, all that are committed."""
        self.folder, self.unreadable = folder, folder / "unreadable"
        self._shards = shards

    def commit_files(self) -> list[Location]:
        commits = self.folder / "commits"
        return [commits / name for name in commits.children() if name.endswith(".json")]

    def shard(self, commit: Location) -> Shard:
        return Shard.from_record(self.folder, files.read_record(commit))

    def add(self, arrays: Mapping[str, np.ndarray], rows: pl.DataFrame, head: str) -> None:
        """Writes and commits one shard. `rows` has `key` and `digest`."""
        shard = write_shard(self.folder, arrays, rows, head)
        name = files.fingerprint(sorted(digest.hex() for digest in rows["digest"]))
        commit = self.folder / f"commits/{name}.json"
        if not commit.create(files.encode_record(shard.to_record())):
            shard.folder.delete()  # another job committed the same images first

    def add_unreadable(self, digest: bytes, reason: str) -> None:
        self._unreadable_file(digest).write(files.encode_record({"reason": reason}))

    def why_unreadable(self, digests: pl.Series) -> dict[bytes, str]:
        """The reasons for those of the digests whose images could not be decoded."""
        known = []
        for name in self.unreadable.children():
            with contextlib.suppress(ValueError):
                known.append(bytes.fromhex(name.removesuffix(".json")))
        found = digests.filter(digests.is_in(pl.Series(known, dtype=pl.Binary).implode()))
        return {d: files.read_record(self._unreadable_file(d))["reason"] for d in set(found)}

    def _unreadable_file(self, digest: bytes) -> Location:
        return self.unreadable / f"{digest.hex()}.json"

    def find(self, digests: pl.Series) -> tuple[np.ndarray, Placement]:
        """Which of the digests the pool held when first asked, and where those rows lie."""
        everything, index = self._index
        found = digests.to_frame("digest").join(
            index, on="digest", how="left", maintain_order="left"
        )["row"]
        return found.is_not_null().to_numpy(), everything.take(found.drop_nulls().to_numpy())

    @cached_property
    def _index(self) -> tuple[Placement, pl.DataFrame]:
        shards = self._shards
        if shards is None:
            shards = self.folder.each(self.shard, self.commit_files())
        empty = pl.DataFrame(schema={"digest": pl.Binary})
        digests = (read_rows(shards, ["digest"]) if shards else empty).with_row_index("row")
        return Placement.of_all(shards), digests.unique("digest", keep="first")
