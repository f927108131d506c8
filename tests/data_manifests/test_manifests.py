"""Each manifest, on a miniature of the layout that its publisher ships."""

import pickle

import numpy as np
import pytest
import scipy.io

from oodlake.data_manifests.catalogue import LISTS, manifests
from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.labels import resolve_labels
from oodlake.data_manifests.text_files import read_list
from oodlake.errors import DatasetError, StudyError
from tests.data_manifests.builders import (
    cifar_bytes,
    describe,
    labels_of,
    opened,
    pictures,
    pixels,
    read_all,
    saved,
    tar_bytes,
    write_lmdb,
    write_tree,
    zip_bytes,
)

TENCH, GOLDFISH, SHARK, STINGRAY = "n01440764", "n01443537", "n01484850", "n01498041"
EASY, HARD = "n00005787", "n00470682"
TINY = pixels(2, 32, 32, 3)
FLAT_VAL = pictures("ILSVRC2012_val_00000001.JPEG", "ILSVRC2012_val_00000002.JPEG")
SYNSETS = np.array([(1, SHARK), (2, TENCH)], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
DEVKIT = {
    "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt": b"2\n1\n",
    "ILSVRC2012_devkit_t12/data/meta.mat": saved(scipy.io.savemat, {"synsets": SYNSETS[:, None]}),
}
KAGGLE = (
    f"ImageId,PredictionString\nILSVRC2012_val_00000002,{SHARK} 1 2 3 4 {SHARK} 5 6 7 8 \n"
    f"ILSVRC2012_val_00000001,{TENCH} 1 2 3 4 \n"
)
CLASS_TARS = {f"{wnid}.tar": tar_bytes(pictures(f"{wnid}_1.JPEG")) for wnid in (TENCH, SHARK)}
CIFAR10 = {
    **{f"cifar-10-batches-bin/data_batch_{n}.bin": cifar_bytes(TINY[:1], [n]) for n in range(1, 6)},
    "cifar-10-batches-bin/test_batch.bin": cifar_bytes(TINY, [3, 0]),
    "cifar-10-batches-bin/batches.meta.txt": b"airplane\nautomobile\nbird\ncat\ndeer\ndog\n\n",
    "cifar-10-batches-bin/readme.html": b"<html>",
}
ROWS = TINY.transpose(0, 3, 1, 2).reshape(-1, 3072)
CIFAR10_PYTHON = {
    f"cifar-10-batches-py/{name}": pickle.dumps(content, 2)
    for name, content in {
        **{f"data_batch_{n}": {b"data": ROWS[:1], b"labels": [n % 2]} for n in range(1, 6)},
        "batches.meta": {b"label_names": [b"airplane", b"automobile"]},
    }.items()
}
CIFAR100_PYTHON = {
    "cifar-100-python/test": pickle.dumps({"data": ROWS, "fine_labels": [1, 0]}, 4),
    "cifar-100-python/meta": pickle.dumps({"fine_label_names": ["apple", "aquarium_fish"]}, 4),
}
CIFAR100 = {
    "cifar-100-binary/train.bin": cifar_bytes(TINY[:1], [0], [2]),
    "cifar-100-binary/test.bin": cifar_bytes(TINY, [0, 0], [1, 0]),
    "cifar-100-binary/fine_label_names.txt": b"apple\naquarium_fish\nbaby\n",
    "cifar-100-binary/coarse_label_names.txt": b"aquatic_mammals\n",
}
CELEBA = pictures(*(f"img_align_celeba/00000{n}.jpg" for n in (1, 2, 3)))
PARTITION = {"list_eval_partition.txt": b"000001.jpg 0\r\n000002.jpg 1\r\n000003.jpg 2\r\n"}
SVHN = saved(scipy.io.savemat, {"X": np.moveaxis(TINY, 0, -1), "y": [[10], [1]]})
SSB = pictures(*(f"imagenet21k_val/{wnid}/1.JPEG" for wnid in (EASY, HARD, TENCH)))


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


#: A manifest, what its archive unpacks to, the set's own folder in that, and the labels.
MINIATURES = [
    ("imagenet-train", pictures(f"train/{TENCH}/1.JPEG", f"val/{SHARK}/2.JPEG"), "train", [TENCH]),
    ("imagenet-train", {"ILSVRC2012_img_train.tar": tar_bytes(CLASS_TARS)}, "", [TENCH, SHARK]),
    ("imagenet-train", under("train", CLASS_TARS), "train", [TENCH, SHARK]),
    ("imagenet-val", pictures(f"train/{TENCH}/1.JPEG", f"val/{SHARK}/2.JPEG"), "val", [SHARK]),
    ("imagenet-val", under("val", FLAT_VAL) | DEVKIT, "val", [TENCH, SHARK]),
    (
        "imagenet-val",
        {"ILSVRC2012_img_val.tar": tar_bytes(FLAT_VAL)}
        | {"ILSVRC2012_devkit_t12.tar.gz": tar_bytes(DEVKIT, "gz")},
        "ILSVRC2012_img_val.tar",
        [TENCH, SHARK],
    ),
    (
        "imagenet-val",
        under("ILSVRC/Data/CLS-LOC/val", FLAT_VAL) | {"LOC_val_solution.csv": KAGGLE},
        "ILSVRC/Data/CLS-LOC/val",
        [TENCH, SHARK],
    ),
    (
        "imagenet-v2",
        under("imagenetv2-matched-frequency-format-val", pictures("10/a.jpeg", "2/b.jpeg")),
        "imagenetv2-matched-frequency-format-val",
        ["10", "2"],
    ),
    (
        "imagenet-r",
        under("imagenet-r", pictures(f"{SHARK}/art_0.jpg") | {"README.txt": b"ImageNet-R"}),
        "imagenet-r",
        [SHARK],
    ),
    (
        "imagenet-a",
        pictures(f"imagenet-a/{STINGRAY}/0.1_a ray _ 0.9.jpg"),
        "imagenet-a",
        [STINGRAY],
    ),
    ("imagenet-o", pictures(f"imagenet-o/{GOLDFISH}/x.JPEG"), "imagenet-o", [GOLDFISH]),
    ("imagenet-sketch", pictures(f"sketch/{TENCH}/sketch_0.JPEG"), "sketch", [TENCH]),
    ("imagenet-c", pictures(f"{TENCH}/ILSVRC2012_val_00000293.JPEG"), "", [TENCH]),
    ("svhn-test", {"test_32x32.mat": SVHN, "train_32x32.mat": b""}, "test_32x32.mat", [0, 1]),
    (
        "dtd",
        pictures("dtd/images/waffled/waffled_0001.jpg")
        | {"dtd/images/waffled/.directory": b"[Dolphin]", "dtd/labels/test1.txt": b"x"},
        "dtd/images",
        ["waffled"],
    ),
    *(
        (f"mos-{name.lower()}", pictures(f"{name}/images/a.jpg"), name, [None])
        for name in ("Places", "iNaturalist", "SUN")
    ),
    ("ssb-easy", SSB, "imagenet21k_val", [EASY]),
    ("ssb-hard", SSB, "imagenet21k_val", [HARD]),
    ("ssb-hard", pictures(f"ssb_hard/{HARD}/1.JPEG"), "ssb_hard", [HARD]),
    (
        "ninco",
        pictures(
            "NINCO/NINCO_OOD_classes/amphiuma/1.jpg", "NINCO/NINCO_OOD_unit_tests/black/1.png"
        ),
        "NINCO",
        ["amphiuma"],
    ),
    (
        "cifar10-train",
        CIFAR10,
        "cifar-10-batches-bin",
        ["automobile", "bird", "cat", "deer", "dog"],
    ),
    ("cifar10-test", CIFAR10, "cifar-10-batches-bin", ["cat", "airplane"]),
    (
        "cifar10-train",
        CIFAR10_PYTHON,
        "cifar-10-batches-py",
        ["automobile", "airplane"] * 2 + ["automobile"],
    ),
    ("cifar100-test", CIFAR100_PYTHON, "cifar-100-python", ["aquarium_fish", "apple"]),
    ("cifar100-train", CIFAR100, "cifar-100-binary", ["baby"]),
    ("cifar100-test", CIFAR100, "cifar-100-binary", ["aquarium_fish", "apple"]),
    ("lsun-crop", pictures("LSUN/test/0.png"), "LSUN", [None]),
    *(
        (name, pictures("validation/0a.jpg", "train/0b.jpg"), "validation", [None])
        for name in ("openimages-val", "openimages-val-32")
    ),
    ("openimages-train-32", pictures("validation/0a.jpg", "train/0b.jpg"), "train", [None]),
    ("celeba-test", CELEBA | PARTITION, "img_align_celeba", [None]),
    ("celeba-test-32", {"img_align_celeba.zip": zip_bytes(CELEBA)} | PARTITION, "", [None]),
    ("random-images-300k", {"300K_random_images.npy": saved(np.save, TINY)}, "", [None, None]),
]
OPENOOD = [name for name in manifests() if name.startswith("openood-")]
LSUN = ["lsun-classroom", "lsun-classroom-32"]


def test_every_manifest_is_tested_and_is_a_valid_description():
    noise = ["uniform-noise", "smooth-noise"]  # in test_arrays.py
    assert {case[0] for case in MINIATURES} | {*OPENOOD, *LSUN, *noise} == set(manifests())
    for name in manifests():
        dataset = describe(manifest=name)
        assert dataset.role is not None
        assert not dataset.exif
        assert Dataset.parse(dataset.model_dump(mode="json"), "test") == dataset


@pytest.mark.parametrize(("name", "files", "own", "labels"), MINIATURES, ids=lambda v: str(v)[:20])
def test_a_miniature_is_found_from_its_folder_or_those_above(tmp_path, name, files, own, labels):
    home = write_tree(tmp_path / manifests()[name].home, files)
    paths = [home, home / own, *([tmp_path] if "within" in manifests()[name].keys else [])]
    sets = [opened(path, manifest=name, count=len(labels)) for path in paths]
    assert labels_of(sets[0]) == labels
    assert all(images.listing.equals(sets[0].listing) for images in sets)
    assert not any(isinstance(image, Exception) for image in read_all(sets[0]))
    if name != "openimages-train-32":  # no count is known
        with pytest.raises(DatasetError, match=f"set `count = {len(labels)}`"):
            opened(home, manifest=name, sample=1)


@pytest.mark.parametrize("name", ["imagenet-v2", "imagenet-r", "dtd", "mos-sun", "ninco"])
def test_an_archive_needs_no_unpacking(tmp_path, name):
    _, files, _, labels = next(case for case in MINIATURES if case[0] == name)
    archive = write_tree(tmp_path, {"x.tar.gz": tar_bytes(files, "gz")}) / "x.tar.gz"
    assert labels_of(opened(archive, manifest=name, count=len(labels))) == labels


@pytest.mark.parametrize("name", LSUN)
def test_lsun_at_its_real_count(tmp_path, name):
    write_lmdb(tmp_path / "classroom_val_lmdb", {f"{n:040x}": b"webp" for n in range(300)})
    for path in (tmp_path, tmp_path / "classroom_val_lmdb"):
        assert read_all(opened(path, manifest=name)) == [b"webp"] * 300


def test_imagenet_o_at_its_real_count_has_no_labels(tmp_path):
    wnids = read_list(LISTS / "imagenet_o.txt")
    files = {f"imagenet-o/{wnid}/{n}.JPEG": b"" for wnid in wnids for n in range(10)}
    path = write_tree(tmp_path, {"imagenet-o.tar": tar_bytes(files)}) / "imagenet-o.tar"
    labels = opened(path, manifest="imagenet-o").listing["label"]
    assert len(labels) == 2000
    assert resolve_labels(labels, describe(path, manifest="imagenet-o"), wnids, 200) is None


@pytest.mark.parametrize("name", OPENOOD)
def test_openood_lists_find_their_images(tmp_path, name):
    suite, short = name.split("-", 2)[1:]
    if short in ("train", "val", "test"):
        stem = f"{short}_{suite}"
    elif short in ("v2", "c", "r"):
        stem = f"test_{suite}_{short}"
    else:
        stem = (short if short.startswith("val-") else f"test-{short}").replace("-", "_")
    folder = "images_classic" if "cifar" in suite or short == "textures" else "images_largescale"
    is_outlier = describe(manifest=name).role == "semantic"
    files = pictures(f"{folder}/s/listed.png", f"{folder}/s/unlisted.png")
    files[f"benchmark_imglist/{suite}/{stem}.txt"] = f"s/listed.png {-1 if is_outlier else 1}\n"
    images = opened(write_tree(tmp_path, files), manifest=name, count=1)
    assert labels_of(images) == [None if is_outlier else SHARK if suite == "imagenet200" else 1]
    assert read_all(images) == [files[f"{folder}/s/listed.png"]]


HALF_LIST = {"benchmark_imglist/cifar10/test_tin.txt": "a.png -1\nb.png -1\n"}


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("imagenet-r", pictures(f"{TENCH}/a.jpg"), "none of its classes.*imagenet-r/<wnid>/"),
        ("imagenet-r", pictures(f"{SHARK}/a.jpg", "loose.jpg"), "'loose.jpg'.*none of its classes"),
        ("imagenet-val", FLAT_VAL, "need ILSVRC2012_devkit_t12"),
        ("ssb-easy", pictures(f"{HARD}/a.jpg"), "none of its classes"),
        ("dtd", {"README": "x"}, "no images.*dtd/images/<texture>"),
        ("ninco", pictures(*(f"{n}/a.jpg" for n in range(65))), "65 class folders, not 64"),
        ("celeba-test", CELEBA, "list_eval_partition.txt"),
        ("svhn-test", {"train_32x32.mat": SVHN}, "test_32x32.mat"),
        ("lsun-classroom", {"README": "x"}, "classroom_val_lmdb/data.mdb"),
        ("cifar10-test", {"cifar-10-batches-py/test_batch": pickle.dumps({})}, "batch of CIFAR"),
        ("cifar10-train", dict(list(CIFAR10.items())[1:]), r"data_batch_1\.bin.*missing"),
        ("openood-cifar10-tin", HALF_LIST | pictures("images_classic/a.png"), "lacks 1 .*'b.png'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_layout_is_reported_even_for_a_subset(tmp_path, name, files, message):
    with pytest.raises(DatasetError, match=message):
        opened(write_tree(tmp_path, files), manifest=name, count=False)


def test_a_manifest_fills_in_keys_and_the_users_win():
    dataset = describe("x", manifest="imagenet-r")
    assert (dataset.role, dataset.count, len(dataset.classes)) == ("covariate", 30_000, 200)
    own = describe("x", manifest="imagenet-r", role="id", classes=False, exif=True, count=5)
    assert (own.role, own.classes, own.exif) == ("id", None, True)
    assert own.selection() != dataset.selection()
    assert describe(manifest="celeba-test-32").preprocess.resize == (32, 32)
    assert describe(manifest="imagenet-c").preprocess.crop is False
    with pytest.raises(StudyError, match="Did you mean 'imagenet-sketch'"):
        describe("x", manifest="imagenet_sketch")
    with pytest.raises(DatasetError, match="has no `path`"):
        opened(manifest="dtd")


def test_the_class_lists_are_the_published_ones(reference_data):
    for name in ("imagenet_r", "imagenet_a", "imagenet_o", "ssb_easy", "ssb_hard"):
        published = (reference_data / "class_lists" / f"{name}_wnids.txt").read_text().split()
        assert read_list(LISTS / f"{name}.txt") == published
