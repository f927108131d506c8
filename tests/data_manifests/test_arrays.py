"""Arrays, CIFAR's batches and noise."""

import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from oodlake.data_manifests.images import is_present
from oodlake.errors import DatasetError
from tests.data_manifests.builders import (
    cifar_bytes,
    describe,
    labels_of,
    opened,
    pixels,
    read_all,
    saved,
    write_tree,
)

STACK = pixels(4, 6, 5, 3)


class Trap:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("save", [np.save, np.savez])
@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (STACK.transpose(0, 3, 1, 2).copy(), STACK),
        (np.asfortranarray(STACK), STACK),
        (STACK[..., 0], STACK[..., 0]),
        (STACK[..., :1], STACK[..., 0]),
        (STACK[:, None, :, :, 0], STACK[..., 0]),
    ],
)
def test_every_order_of_axes(tmp_path, save, stored, expected):
    name = "x.npy" if save is np.save else "x.npz"
    images = read_all(opened(write_tree(tmp_path, {name: saved(save, stored)}) / name))
    assert np.array_equal(images, expected)


def test_labels_in_and_beside_arrays(tmp_path):
    np.save(tmp_path / "x.npy", STACK)
    np.save(tmp_path / "y.npy", np.array([[3], [2], [1], [-1]], ">i2"))
    (tmp_path / "y.txt").write_text("a\nb\nc\nd\n")
    np.savez(
        tmp_path / "x.npz", x_train=STACK[:2], y_train=[b"a", b"b"], x_test=STACK, y_test=range(4)
    )
    assert labels_of(opened(tmp_path / "x.npy", labels=tmp_path / "y.npy")) == [3, 2, 1, None]
    assert labels_of(opened(tmp_path / "x.npy", labels=tmp_path / "y.txt")) == list("abcd")
    train, test = (opened(tmp_path / "x.npz", image_column=name) for name in ("x_train", "x_test"))
    assert (labels_of(train), labels_of(test)) == (["a", "b"], [0, 1, 2, 3])
    assert train.listing["stamp"][0] != test.listing["stamp"][0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": STACK / 255}, "float64.*as uint8"),
        ({"x": STACK[0]}, r"shape \(6, 5, 3\)"),
        ({"x": STACK.reshape(4, -1)}, r"shape \(4, 90\)"),
        ({"x": STACK, "labels": [1, 2]}, "2 labels for 4 images"),
        ({"x": STACK, "labels": np.eye(4)}, "one class index or name"),
        ({"a": STACK, "b": STACK}, "a, b. Set `image_column`"),
        ({"x": STACK, "y": range(4), "coarse_labels": range(4)}, "Set `label_column`"),
        ({"x": STACK, "digits": range(4)}, "`label_column`"),
    ],
)
def test_arrays_that_are_unclear_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(DatasetError, match=message):
        opened(tmp_path / "x.npz")


def test_pickles_are_refused_and_never_run(tmp_path):
    trap = np.array([Trap(tmp_path / "sprung")] * 4)
    files = {
        "x.npy": saved(np.save, trap),
        "x.npz": saved(np.savez, images=STACK, labels=trap),
        "test_batch": pickle.dumps(trap[0], protocol=2),
    }
    for name in files:
        with pytest.raises(DatasetError, match=r"never (loaded|run)"):
            opened(write_tree(tmp_path, files) / name)
    assert not (tmp_path / "sprung").exists()


def test_reading_a_large_array_takes_little_memory(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (1000, 128, 128, 3))
    images = opened(tmp_path / "x.npy")
    tracemalloc.start()
    total = sum(image.nbytes for image in images.read(range(1000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < total / 8


def test_cifar100_takes_the_fine_label_and_its_name(tmp_path):
    stack = pixels(2, 32, 32, 3)
    file = write_tree(tmp_path, {"test.bin": cifar_bytes(stack, [0, 0], [2, 1])}) / "test.bin"
    assert np.array_equal(read_all(opened(file)), stack)
    assert labels_of(opened(file)) == [2, 1]
    write_tree(tmp_path, {"fine_label_names.txt": "apple\naquarium_fish\nbaby\n\n"})
    assert labels_of(opened(file)) == ["baby", "aquarium_fish"]


def test_cifars_python_2_pickles_are_read(tmp_path):
    stack = pixels(2, 32, 32, 3)
    as_published = (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        b"\x87R(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN"
        b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T\x00\x18\x00\x00"
        + stack.transpose(0, 3, 1, 2).tobytes()
        + b"tbU\x06labels](K\x03K\x08eu."
    )
    file = write_tree(tmp_path, {"test_batch": as_published}) / "test_batch"
    assert np.array_equal(read_all(opened(file)), stack)
    assert labels_of(opened(file)) == [3, 8]


@pytest.mark.parametrize("name", ["uniform-noise", "smooth-noise"])
def test_noise_is_a_function_of_seed_and_row(name):
    assert is_present(describe(manifest=name))
    default, short = opened(manifest=name), opened(manifest=name, count=9)
    assert len(default) == 30_080
    assert np.array_equal(list(default.read([3, 8])), np.array(read_all(short))[[3, 8]])
    others = [opened(manifest=name, count=9, **keys) for keys in ({"seed": 1}, {"size": (8, 12)})]
    assert len({image.tobytes() for s in (short, *others) for image in read_all(s)}) == 27
    assert len({s.listing["stamp"][0] for s in (short, *others)}) == 3
    assert [read_all(s)[0].shape for s in others] == [(32, 32, 3), (8, 12, 3)]
    with pytest.raises(DatasetError, match="`size` is too large"):
        opened(manifest=name, size=100_000)


def test_noise_has_the_statistics_of_its_definition():
    def correlation(a, b):
        return np.corrcoef(a.ravel(), b.ravel())[0, 1]

    uniform = np.array(read_all(opened(manifest="uniform-noise", count=100)))
    assert np.abs(np.bincount(uniform.ravel(), minlength=256) / 1200 - 1).max() < 0.15
    assert abs(correlation(uniform[:, 1:], uniform[:, :-1])) < 0.01
    smooth = read_all(opened(manifest="smooth-noise", count=60, size=128))
    assert {(image.min(), image.max()) for image in smooth} == {(0, 255)}
    inner = [image[8:-8, 8:-8] for image in smooth]
    # Neighbours in white noise that was blurred by σ correlate by exp(−1 / 4σ²).
    sigmas = [(-4 * np.log(correlation(image[1:], image[:-1]))) ** -0.5 for image in inner]
    assert 0.95 < min(sigmas) < 1.15
    assert 2.3 < max(sigmas) < 2.65
    assert abs(np.mean([correlation(image[..., 0], image[..., 1]) for image in inner])) < 0.03
