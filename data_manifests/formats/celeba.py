"""CelebA's test split, which lies in one folder with the other two."""

import re
from dataclasses import replace

import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import Source
from oodlake.data_manifests.formats.registry import open_by_name
from oodlake.data_manifests.locations import Location
from oodlake.data_manifests.paths import find_above
from oodlake.data_manifests.text_files import read_list
from oodlake.errors import DatasetError

_PARTITIONS = ("list_eval_partition.txt", "Eval/list_eval_partition.txt", "list_eval_partition.csv")
_TEST_LINE = re.compile(r"(\d+)\.\w+[\s,]+2")


def open_celeba_test(where: Location, dataset: Dataset) -> Source:
    """The images that the partition file nearby marks with a 2."""
    if (partition := find_above(where, _PARTITIONS)) is None:
        raise DatasetError(
            f"{_PARTITIONS[0]} says which images are for testing. Put it by {where}."
        )
    numbers = [line[1] for line in map(_TEST_LINE.fullmatch, read_list(partition)) if line]
    source = open_by_name(where, dataset)
    is_test = pl.col("key").str.extract(r"(\d+)\.\w+$").is_in(numbers)
    return replace(source, table=source.table.filter(is_test))
