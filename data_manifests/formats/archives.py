"""What zip and tar archives share: their limits, their safe names and their tree of images."""

from pathlib import PurePosixPath

import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import refuse_repeats, trees
from oodlake.data_manifests.locations import Location
from oodlake.data_manifests.paths import places_within
from oodlake.errors import DatasetError

#: All of ImageNet-21K is 14 million files.
MAX_MEMBERS = 20_000_000
#: An archive may expand to this multiple of its size, or to the allowance if that is more.
MAX_EXPANSION = 200
EXPANSION_ALLOWANCE = 1 << 30


class Limits:
    """Refuses an archive from its headers, before the bytes that they promise are unpacked."""

    def __init__(self, archive: Location) -> None:
        entry = archive.stat()
        self.archive, self.members = archive, 0
        self.most_bytes = max(EXPANSION_ALLOWANCE, MAX_EXPANSION * (entry.size if entry else 0))

    def admit(self, members: int, expanded: int) -> None:
        """Counts some more members, after which the archive has expanded to so many bytes."""
        self.members += members
        if self.members > MAX_MEMBERS:
            raise DatasetError(
                f"{self.archive} has more than {MAX_MEMBERS:,} members, which is the limit. "
                "Split it into several archives."
            )
        if expanded > self.most_bytes:
            raise DatasetError(
                f"{self.archive} expands to more than {self.most_bytes:,} bytes; the limit is "
                f"{MAX_EXPANSION} times its size. If you trust it, unpack it and give the folder."
            )


def safe_name(name: str, archive: Location, is_plain: bool = True) -> str:
    """A member's relative path. Links, and names that lead out of the archive, are refused."""
    if "./" in name or "\\" in name or "//" in name:
        name = str(PurePosixPath(name.replace("\\", "/")))
    if not is_plain:
        problem = "is a link or a special file"
    elif name.startswith("/") or name[1:3] == ":/" or (".." in name and ".." in name.split("/")):
        problem = "leads out of the archive"
    else:
        return name
    raise DatasetError(
        f"in {archive}, {name!r} {problem}. Pack it anew, with plain files and relative paths."
    )


def as_tree(members: pl.DataFrame, archive: Location, dataset: Dataset) -> pl.DataFrame:
    """The image members as if they were unpacked: each `key` starts below any wrapping folder."""
    key = pl.col("key")
    members = members.filter(~key.str.contains(trees.HIDDEN))
    refuse_repeats(members["key"], archive)
    for place in places_within(dataset):
        inside = members.filter(key.str.starts_with(f"{place}/"))
        if not inside.is_empty():
            members = inside.with_columns(key.str.strip_prefix(f"{place}/"))
            break
    else:
        if dataset.within and not dataset.manifest:
            raise DatasetError(
                f"{archive} has no images within {dataset.within!r}. Check that key."
            )
        while top := _wrapping_folder(members, archive):
            members = members.with_columns(key.str.strip_prefix(f"{top}/"))
    return members.with_columns(trees.folder_label(key))


def _wrapping_folder(members: pl.DataFrame, archive: Location) -> str | None:
    """A lone top folder is a class only if it holds all the images itself, under another name."""
    tops = members.select(trees.folder_label(pl.col("key")).unique()).to_series()
    if len(tops) != 1 or tops[0] is None:
        return None
    has_folders = (members["key"].str.count_matches("/", literal=True) > 1).any()
    return tops[0] if has_folders or archive.name.startswith(f"{tops[0]}.") else None
