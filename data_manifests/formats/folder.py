"""A folder of images: `<class>/**/image`, or flat."""

from functools import partial
from itertools import islice

import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import Source, trees
from oodlake.data_manifests.formats.files import read_ahead, read_files
from oodlake.data_manifests.locations import Location
from oodlake.errors import DatasetError

_COLUMNS = {"key": pl.String, "size": pl.Int64, "stamp": pl.String}


def open_folder(root: Location, dataset: Dataset) -> Source:
    """Every image below `root`, sorted by path. A file with an odd name is judged by content."""
    key = pl.col("key")
    files = _list_files(root).filter(~key.str.contains(trees.HIDDEN))
    is_named = trees.has_suffix(key, trees.IMAGE_SUFFIXES)
    odd = files.filter(~is_named, ~trees.has_suffix(key, trees.TEXT_SUFFIXES), pl.col("size") > 0)
    verdicts = list(read_ahead(lambda name: _is_image(root / name), odd["key"]))
    images = pl.concat([files.filter(is_named), odd.filter(pl.Series(verdicts, dtype=pl.Boolean))])
    table = images.sort("key").with_columns(trees.folder_label(key))
    return Source(table, partial(read_files, root), is_unordered=True)


def _list_files(root: Location) -> pl.DataFrame:
    entries = root.walk()
    parts = [pl.DataFrame(schema=_COLUMNS)]
    while block := list(islice(entries, 10_000)):
        paths, sizes, _, stamps = zip(*block, strict=True)
        try:
            "".join(paths).encode()
        except UnicodeEncodeError:
            name = next(path for path in paths if not path.isprintable())
            raise DatasetError(f"the name {name!a} in {root} is not UTF-8. Rename it.") from None
        parts.append(pl.DataFrame({"key": paths, "size": sizes, "stamp": stamps}, schema=_COLUMNS))
    return pl.concat(parts)


def _is_image(file: Location) -> bool:
    try:
        with file.open() as stream:
            return trees.starts_like_image(stream.read(trees.SIGNATURE_BYTES))
    except FileNotFoundError:
        # It may have been a whole class, on a disk that is not mounted.
        raise DatasetError(f"{file} is a link to nothing. Mend it, or remove it.") from None
