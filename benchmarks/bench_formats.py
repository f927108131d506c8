"""Listing and reading each image format, beside the barest way to touch the same bytes."""

import csv
import io
import os
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from benchmarks.harness import Line, best_time
from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.images import open_images
from oodlake.data_manifests.labels import resolve_labels
from oodlake.data_manifests.text_files import read_table

#: Files, and bytes in each: thumbnails, and 12-megapixel photographs.
SHAPES = {"20k files of 2 kB": (20_000, 2_000), "40 files of 4 MB": (40, 4_000_000)}


def lines() -> Iterator[Line]:
    for shape, (count, size) in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            yield from _encoded(Path(scratch), shape, count, size)
    with tempfile.TemporaryDirectory() as scratch:
        yield from _arrays(Path(scratch))
        yield _table(Path(scratch))
    yield _labels()


def _near_limit(work: str, ours: Callable[[], Any], bare: Callable[[], Any], name: str) -> Line:
    assert ours() == bare(), work
    return Line(work, best_time(ours, 3, 1), best_time(bare, 3, 1), name, 3, is_limit=True)


def _tally(images: Iterable[Any]) -> tuple[int, int]:
    sizes = [image.nbytes if isinstance(image, np.ndarray) else len(image) for image in images]
    return len(sizes), sum(sizes)


def _list_and_read(path: Path) -> tuple[int, int]:
    images = open_images(Dataset(path=str(path)))
    return _tally(images.read(range(len(images))))


def _encoded(root: Path, shape: str, count: int, size: int) -> Iterator[Line]:
    random = np.random.default_rng(0)
    files = {f"class{n % 20:02}/{n:06}.jpg": random.bytes(size) for n in range(count)}
    _write_every_format(root, files)

    def bare_files() -> Iterator[bytes]:
        for folder in os.scandir(root / "images"):
            for entry in os.scandir(folder):
                entry.stat()
                with open(entry, "rb") as file:  # noqa: PTH123
                    yield file.read()

    def bare_tar(name: str) -> Iterator[bytes]:
        with tarfile.open(root / name) as archive:
            for member in archive:
                content = archive.extractfile(member).read()
                if member.name.endswith(".jpg"):
                    yield content

    def bare_zip() -> Iterator[bytes]:
        with zipfile.ZipFile(root / "x.zip") as archive:
            yield from map(archive.read, archive.infolist())

    def bare_parquet() -> Iterator[bytes]:
        for batch in pq.ParquetFile(root / "x.parquet").iter_batches():
            yield from batch["image"].field("bytes").to_pylist()

    for kind, name, bare, bare_name in [
        ("folder", "images", bare_files, "scandir, stat and read"),
        ("CSV of paths", "x.csv", bare_files, "scandir, stat and read"),
        ("image list", "x.txt", bare_files, "scandir, stat and read"),
        ("WebDataset", "x.tar", lambda: bare_tar("x.tar"), "one pass of tarfile"),
        ("gzipped tar", "x.tgz", lambda: bare_tar("x.tgz"), "one pass of tarfile"),
        ("zip", "x.zip", bare_zip, "one pass of zipfile"),
        ("Parquet", "x.parquet", bare_parquet, "one pass of pyarrow"),
    ]:
        yield _near_limit(
            f"list and read, {kind}, {shape}",
            lambda name=name: _list_and_read(root / name),
            lambda bare=bare: _tally(bare()),
            bare_name,
        )


def _write_every_format(root: Path, files: dict[str, bytes]) -> None:
    def add(archive: tarfile.TarFile, name: str, content: bytes) -> None:
        member = tarfile.TarInfo(name)
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))

    with (
        tarfile.open(root / "x.tar", "w") as shard,
        tarfile.open(root / "x.tgz", "w:gz", compresslevel=1) as packed,
        zipfile.ZipFile(root / "x.zip", "w") as zipped,
    ):
        for name, content in files.items():
            (root / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            (root / "images" / name).write_bytes(content)
            add(shard, name, content)
            add(shard, name.replace(".jpg", ".cls"), b"1")
            add(packed, name, content)
            zipped.writestr(name, content)
    (root / "x.txt").write_text("".join(f"images/{name} 1\n" for name in files))
    (root / "x.csv").write_text("path,label\n" + "".join(f"images/{name},1\n" for name in files))
    table = pl.DataFrame({"bytes": list(files.values()), "path": list(files)})
    table = table.select(image=pl.struct(pl.all()), label=1)
    table.write_parquet(root / "x.parquet", compression="snappy", row_group_size=100)


def _arrays(root: Path) -> Iterator[Line]:
    stack = np.random.default_rng(0).integers(0, 100, (50_000, 32, 32, 3), np.uint8)
    np.save(root / "x.npy", stack)
    np.savez(root / "x.npz", images=stack)
    planes = stack.transpose(0, 3, 1, 2).reshape(-1, 3072)
    np.hstack([planes[:, :1], planes]).tofile(root / "batch.bin")

    def bare_cifar() -> np.ndarray:
        records = np.fromfile(root / "batch.bin", np.uint8).reshape(-1, 3073)
        return np.ascontiguousarray(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))

    for name, load in [
        ("x.npy", lambda: np.load(root / "x.npy")),
        ("x.npz", lambda: np.load(root / "x.npz")["images"]),
        ("batch.bin", bare_cifar),
    ]:
        yield _near_limit(
            f"list and read, {Path(name).suffix}, 50k images of 32 pixels",
            lambda name=name: _list_and_read(root / name),
            lambda load=load: _tally(load()),
            "NumPy, loading it whole",
        )


def _table(root: Path) -> Line:
    file = root / "labels.csv"
    file.write_text("path,label\n" + "".join(f"images/{n}.jpg,{n % 1000}\n" for n in range(10**6)))

    def bare() -> int:
        with file.open(newline="") as text:
            return len([row[0] for row in csv.reader(text)]) - 1

    return _near_limit(
        "read a CSV table, 1M rows",
        lambda: read_table(file, ["path", "label"]).height,
        bare,
        "the csv module",
    )


def _labels() -> Line:
    names = [f"n{number:08}" for number in range(21_000)]
    labels = pl.Series(names).gather(np.random.default_rng(0).integers(0, 21_000, 10**7))
    return _near_limit(
        "map 10M labels to 21,000 classes",
        lambda: resolve_labels(labels, Dataset(), names, len(names)).first.sum(),
        lambda: labels.cast(pl.Enum(names)).to_physical().to_numpy().sum(),
        "a polars Enum cast",
    )
