"""Folders, patterns, samples, and what every format has to do."""

import gzip
import os
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
import scipy.io

from oodlake.data_manifests.formats import MAX_IMAGE_BYTES
from oodlake.data_manifests.formats.files import read_ahead
from oodlake.data_manifests.formats.registry import FORMATS
from oodlake.data_manifests.images import is_present, sample_rows
from oodlake.data_manifests.locations import DiskLocation
from oodlake.errors import DatasetError, StorageError, UnreadableImageError
from tests.data_manifests.builders import (
    cifar_bytes,
    contents,
    describe,
    labels_of,
    opened,
    picture,
    pictures,
    pixels,
    read_all,
    saved,
    tar_bytes,
    write_lmdb,
    write_tree,
    zip_bytes,
)

LABELS = [n // 5 for n in range(20)]
NAMES = [f"{label}/{n:02}.png" for n, label in enumerate(LABELS)]
KINDS = sorted(set(FORMATS) - {"imagenet-val", "celeba-test"})  # those two: test_manifests.py


def write_example(kind, root, seed=0):
    """Twenty labelled images in one format. Gives their path and what reading should yield."""
    encoded = [picture(n + 100 * seed) for n in range(20)]
    stack, tree = pixels(20, 32, 32, 3, seed=seed), dict(zip(NAMES, encoded, strict=True))
    lines = [f"{name} {label}\n" for name, label in zip(NAMES, LABELS, strict=True)]
    if kind == "lmdb":
        write_lmdb(root / f"db{seed}", tree)
        (root / f"db{seed}/data.mdb").replace(root / "data.mdb")
        return root, encoded
    frame = pl.DataFrame({"image": encoded, "label": LABELS})
    matlab = {"X": np.moveaxis(stack, 0, -1), "y": np.array([[n or 10] for n in LABELS])}
    idx = struct.pack(">4I", 0x803, 20, 32, 32) + stack[..., 0].tobytes()
    beside = {
        "t-labels-idx1-ubyte.gz": gzip.compress(struct.pack(">2I", 0x801, 20) + bytes(LABELS))
    }
    name, content, others, expected = {
        "folder": ("README", "", tree, encoded),
        "tar": ("x.tar", tar_bytes(tree), {}, encoded),
        "zip": ("x.zip", zip_bytes(tree), {}, encoded),
        "parquet": ("x.parquet", saved(frame.write_parquet, row_group_size=6), {}, encoded),
        "csv": ("x.csv", "path,label\n" + "".join(lines).replace(" ", ","), tree, encoded),
        "imglist": ("x.txt", "".join(lines), tree, encoded),
        "npy": ("x.npy", saved(np.save, stack), {}, stack),
        "npz": ("x.npz", saved(np.savez_compressed, stack, LABELS), {}, stack),
        "cifar": ("x.bin", cifar_bytes(stack, LABELS), {}, stack),
        "svhn": ("x.mat", saved(scipy.io.savemat, matlab), {}, stack),
        "idx": ("t-images-idx3-ubyte.gz", gzip.compress(idx), beside, stack[..., 0]),
    }[kind]
    write_tree(root, {name: content, **others})
    return root if kind == "folder" else root / name, expected


def as_bytes(images):
    return [(np.shape(image), bytes(image)) for image in images]


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_gives_its_images_and_labels_to_any_thread(tmp_path, kind):
    path, expected = write_example(kind, tmp_path)
    images = opened(path)
    assert images.listing.equals(opened(path, format=kind).listing)
    assert images.listing.columns == ["key", "label", "stamp"]
    assert images.listing["key"].n_unique() == 20
    assert images.listing["label"].dtype in (pl.String, pl.Int64)
    labels = images.listing["label"].cast(pl.Int64).to_list()
    assert labels == ([None] * 20 if kind in ("npy", "lmdb") else LABELS)
    choices = [range(20), [], [19], [0, 2, 3, 11, 12, 18], [4, 4, 5]]
    with ThreadPoolExecutor(4) as pool:
        read = pool.map(lambda rows: as_bytes(images.read(rows)), choices)
    assert list(read) == [as_bytes(expected[row] for row in rows) for rows in choices]
    whole, sample = contents(images), contents(opened(path, sample=7))
    assert len(sample) == 7
    assert as_bytes(sample.values()) == as_bytes(whole[key] for key in sample)


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_notices_new_content(tmp_path, kind):
    before = opened(write_example(kind, tmp_path)[0]).listing
    time.sleep(0.01)  # a file system's clock ticks coarsely
    path, expected = write_example(kind, tmp_path, seed=1)
    assert (opened(path).listing["stamp"] != before["stamp"]).all()
    assert as_bytes(read_all(opened(path))) == as_bytes(expected)


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"folder"}))
def test_a_damaged_file_of_any_format_gives_our_error_and_no_other(tmp_path, kind):
    path, _ = write_example(kind, tmp_path)
    file = path / "data.mdb" if kind == "lmdb" else path
    whole = file.read_bytes()
    cut = [] if kind in ("csv", "imglist") else [whole[: len(whole) // 2 - 1], whole[:30]]
    for content in [b"", b"<html>Not found</html>" * 50, pixels(5000).tobytes(), *cut]:
        file.unlink()
        file.write_bytes(content)
        with pytest.raises(DatasetError, match=r"Data set 'set'|cannot be read"):
            read_all(opened(path))


def test_a_folder_yields_images_by_name_or_content_and_nothing_else(tmp_path):
    images = pictures("a/deep/er/1.JPEG", "a/2.PnG", "b/no_suffix", "b/odd.dat", "b/x.jpg.1")
    images["b/empty.jpg"] = b""
    others = pictures("a/.hidden.png", ".cache/x.png", "__MACOSX/a/._2.png", "a/@eaDir/x.png")
    others |= {"README": "BMW photos", "a/README.txt": "x", "a/Thumbs.db": b"\xd0\xcf", "b/0": ""}
    os.mkfifo(write_tree(tmp_path, images | others) / "a/pipe")
    found = opened(tmp_path)
    assert list(contents(found).items()) == sorted(images.items())
    assert labels_of(found) == list("aabbbb")


def test_l7_an_empty_or_missing_set_is_refused_by_name(tmp_path):
    with pytest.raises(DatasetError, match=r"'set'.*holds no images"):
        opened(write_tree(tmp_path, {"a/README.md": "x", "notes.txt": "x"}))
    with pytest.raises(DatasetError, match=r"'set'.*absent does not exist"):
        opened(tmp_path / "absent")
    assert is_present(describe(tmp_path))
    assert not is_present(describe(tmp_path / "absent"))
    assert not is_present(describe(tmp_path / "x-{0..3}.tar"))


def test_files_that_are_gone_or_too_large_are_errors_in_their_place(tmp_path):
    write_tree(tmp_path, pictures("1.png", "2.png", "3.png"))
    os.truncate(tmp_path / "1.png", MAX_IMAGE_BYTES + 1)
    (tmp_path / "4.png").symlink_to("nowhere")
    images = opened(tmp_path)
    (tmp_path / "2.png").unlink()
    large, gone, fine, dangling = read_all(images)
    assert all(isinstance(error, UnreadableImageError) for error in (large, gone, dangling))
    assert "256 MiB" in str(large)
    assert fine == picture(2)


@pytest.mark.parametrize("kind", ["folder", "csv", "tar", "zip", "parquet", "npy"])
def test_a_failing_store_is_not_taken_for_an_unreadable_image(tmp_path, monkeypatch, kind):
    def open_unless_away(self):
        if is_away:
            raise StorageError("the server is away")
        return self.path.open("rb")

    is_away = False
    monkeypatch.setattr(DiskLocation, "open", open_unless_away)
    images = opened(write_example(kind, tmp_path)[0])
    is_away = True
    with pytest.raises(StorageError):
        read_all(images)


def test_slow_reads_overlap_keep_their_order_and_stay_bounded():
    started, together = [], threading.Barrier(2, timeout=10)

    def read(number):
        started.append(number)
        time.sleep(0.002)
        if number in (10, 11):
            together.wait()
        return number

    results = read_ahead(read, range(10_000))
    assert [next(results) for _ in range(30)] == list(range(30))
    results.close()
    assert len(started) < 60


@pytest.mark.parametrize(
    "pattern", ["s-{08..10}.zip", "s-*.zip", "s-{08,09,10}.zip", "s-??.z[i]p", "../*/s-*.zip", ""]
)
def test_patterns_and_folders_of_shards(tmp_path, pattern):
    shards = {f"s-{n:02}.zip": zip_bytes({"x.png": picture(n)}) for n in (8, 9, 10)}
    folder = write_tree(tmp_path / "data", {**shards, "README.txt": "x"})
    expected = {f"s-{n:02}.zip/x.png": picture(n) for n in (8, 9, 10)}
    assert contents(opened(f"{folder}/{pattern}")) == expected
    assert list(opened(f"{folder}/{pattern}").read([0, 2])) == [picture(8), picture(10)]


def test_a_name_that_exists_is_no_pattern(tmp_path):
    assert len(opened(write_tree(tmp_path / "photos [2024]", pictures("x.png")))) == 1


@pytest.mark.parametrize(
    ("path", "keys", "message"),
    [
        ("train-{0..2}.zip", {}, r"train-1\.zip.*missing"),
        ("train-{0..99999999999}.zip", {}, "more than 1,000,000"),
        ("", {}, r"holds no images, but test-0\.zip, train-0\.zip"),
        ("x.rar", {}, "implies no format"),
        ("test-0.zip", {"format": "zipp"}, "Did you mean 'zip'"),
        ("test-0.zip", {"size": 8}, "`size` means nothing"),
        ("test-0.zip", {"count": 2}, "holds 1 images, not 2"),
        ("test-0.zip", {"within": "val"}, "no images within 'val'"),
        ("", {"within": "val"}, "holds no 'val'"),
    ],
)
def test_paths_and_keys_that_make_no_sense_are_refused(tmp_path, path, keys, message):
    shard = zip_bytes(pictures("x.png"))
    write_tree(tmp_path, {"train-0.zip": shard, "test-0.zip": shard, "x.rar": "x"})
    with pytest.raises(DatasetError, match=message):
        opened(tmp_path / path, **keys)


def test_a_sample_is_seeded_even_and_barely_moved_by_new_images():
    def sample(count, seed=0):
        keys = pl.Series([f"{n}.png" for n in range(count)])
        return set(sample_rows(keys, describe(sample=500, seed=seed)).tolist())

    assert len(sample(5000)) == 500
    assert sample(5000) - sample(5050) != set()
    assert len(sample(5000) - sample(5050)) == len(sample(5050) - set(range(5000)))
    assert len(sample(5000) & sample(5000, seed=-1)) < 100
    assert 200 < sum(row < 2500 for row in sample(5000)) < 300
    assert sample(300) == set(range(300))


def test_first_goes_by_name_in_an_archive_and_by_row_in_an_array(tmp_path):
    write_tree(tmp_path, {"x.tar": tar_bytes(pictures("c.png", "b.png", "a.png"))})
    assert set(contents(opened(tmp_path / "x.tar", first=2))) == {"a.png", "b.png"}
    assert list(contents(opened(write_example("npy", tmp_path)[0], first=3))) == ["0", "1", "2"]


def test_the_real_photographs_are_all_found(reference_data):
    counts = {"fit": 1000, "id": 1000, "lowres": 400, "renditions": 270, "forest": 150}
    assert {name: len(opened(reference_data / "photos" / name)) for name in counts} == counts
