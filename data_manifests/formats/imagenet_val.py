"""ImageNet's validation images: in wnid folders, or flat with their labels in another file."""

import io
import tarfile
from dataclasses import replace

import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import Source, reading
from oodlake.data_manifests.formats.registry import open_by_name
from oodlake.data_manifests.locations import Location, locate
from oodlake.data_manifests.paths import find_above
from oodlake.data_manifests.text_files import read_table
from oodlake.errors import DatasetError

_TRUTH, _META = "data/ILSVRC2012_validation_ground_truth.txt", "data/meta.mat"
_DEVKIT, _KAGGLE = "ILSVRC2012_devkit_t12", "LOC_val_solution.csv"


def open_imagenet_val(where: Location, dataset: Dataset) -> Source:
    """Flat images take their wnids from `labels`, or from a devkit or Kaggle's table nearby."""
    source = open_by_name(where, dataset)
    table = source.table
    if dataset.labels is False or table.is_empty():
        return source
    if not dataset.labels and table["label"].null_count() < table.height:
        return source
    if dataset.labels:
        found: Location | None = locate(dataset.labels)
    elif truth := find_above(where, [f"{_DEVKIT}/{_TRUTH}"]):
        found = truth.parent.parent
    else:
        found = find_above(where, [f"{_DEVKIT}.tar.gz", _KAGGLE])
    if found is None:
        raise DatasetError(
            f"the images in {where} lie in no class folders, so they need {_DEVKIT}.tar.gz or "
            f"{_KAGGLE}. Put one beside them, or give its path as `labels`."
        )
    wnids = _from_kaggle(found) if found.name.lower().endswith(".csv") else _from_devkit(found)
    name = pl.col("key").str.extract(r"(ILSVRC2012_val_\d{8})")
    label = name.replace_strict(wnids, default=None, return_dtype=pl.String)
    return replace(source, table=table.with_columns(label=label))


def _from_kaggle(file: Location) -> dict[str, str]:
    rows = read_table(file, ["ImageId", "PredictionString"]).drop_nulls().iter_rows()
    return {image: boxes.split()[0] for image, boxes, _ in rows}


def _from_devkit(devkit: Location) -> dict[str, str]:
    """The devkit numbers the classes from 1, in an order of its own that `meta.mat` explains."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    with reading(devkit, "ImageNet's devkit", KeyError, MatReadError, tarfile.TarError):
        truth, meta = (_devkit_file(devkit, name) for name in (_TRUTH, _META))
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        return {f"ILSVRC2012_val_{n:08}": wnids[int(i)] for n, i in enumerate(truth.split(), 1)}


def _devkit_file(devkit: Location, name: str) -> bytes:
    if devkit.stat() is None:
        return (devkit / name).read()
    with devkit.open() as raw, tarfile.open(fileobj=raw) as archive:
        member = archive.extractfile(f"{_DEVKIT}/{name}")
        return member.read() if member else b""
