import os
import subprocess
import sys
import threading
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn

from oodlake.data_manifests.description import Geometry
from oodlake.errors import DatasetError, ModelError
from oodlake.extract import Batch, Item, Unreadable, decoders, forward, pipeline
from tests.extract.helpers import (
    PREPROCESS,
    assert_close,
    by_torchvision,
    encoded,
    gathered,
    network_of,
    outputs,
    pictures,
    small_net,
)

IMAGES = pictures(150)
FILES = [encoded(image) for image in IMAGES]


@pytest.fixture(scope="module")
def network():
    return network_of(small_net())


@pytest.mark.parametrize("workers", [0, 2])
def test_outputs_are_those_of_a_plain_loop(network, workers):
    net = small_net().eval()
    found = outputs(network, FILES, workers=workers)
    assert_close(found["logits"], net(by_torchvision(IMAGES)))
    assert_close(found["features"], net[:-1](by_torchvision(IMAGES)))


def test_n2_an_image_gets_the_same_bits_in_any_company(network):
    among_many = outputs(network, FILES)["logits"]
    np.testing.assert_array_equal(outputs(network, FILES[77:78])["logits"], among_many[77:78])
    np.testing.assert_array_equal(outputs(network, IMAGES[::-1])["logits"], among_many[::-1])


def test_n5_a_net_in_training_mode_agrees_between_batch_sizes_and_runs():
    from tests.extract.helpers import NAMES, load

    keys = {"source": "python:tests.extract.helpers:small_net", "class_names": NAMES}
    one, four, again = (
        outputs(load(**keys, preprocess=PREPROCESS, batch_size=size), FILES[:9])["logits"]
        for size in (1, 4, 4)
    )
    assert_close(one, four)
    np.testing.assert_array_equal(four, again)


def test_an_image_is_decoded_once_for_the_networks_that_need_it(network, monkeypatch):
    calls, decode = [], decoders.decode
    monkeypatch.setattr(decoders, "decode", lambda *given: calls.append(1) or decode(*given))
    others = [
        network_of(small_net(seed=1)),
        network_of(small_net(), preprocess=PREPROCESS | {"crop": 8}),
    ]
    networks, needs = [network, *others], [(0, 1, 2), (1,), (0, 2)] * 10
    results = list(forward(networks, map(Item, count(), FILES, needs), device="cpu"))
    assert len(calls) == 30
    for index, each in enumerate(networks):
        own = [file for file, need in zip(FILES, needs, strict=False) if index in need]
        assert_close(gathered(results, index)["logits"], outputs(each, own)["logits"])


@pytest.mark.parametrize(("decode", "workers"), [("cpu", 0), ("cpu", 1), ("gpu", 0), ("gpu", 1)])
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_i2_unreadable_images_are_reported_and_the_rest_keep_their_rows(decode, workers):
    network = network_of(small_net(), decode=decode)
    whole = [encoded(image, "JPEG") for image in pictures(5, (200, 200))]
    files = [whole[0], whole[1][: len(whole[1]) // 2], whole[2], b"", whole[4]]
    items = [Item(10 + row, file, (0,)) for row, file in enumerate(files)]
    results = list(forward([network], items, workers=workers, device="cpu"))
    reasons = dict(result for result in results if isinstance(result, Unreadable))
    assert set(reasons) == {11, 13}
    assert "truncated" in reasons[11]
    assert [r.rows.tolist() for r in results if isinstance(r, Batch)] == [[10, 12, 14]]
    assert_close(gathered(results)["logits"], outputs(network, whole[::2])["logits"])


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_decoding_with_torch_is_close_to_pillow_and_leaves_it_the_odd_files(network):
    from tests.extract.test_decoding import with_orientation

    images = pictures(3, (90, 61))
    files = [encoded(images[0], "JPEG"), encoded(images[1]), with_orientation(images[2], 6)]
    by_pillow = outputs(network, files)["features"]
    by_torch = outputs(network_of(small_net(), decode="gpu"), files)["features"]
    assert_close(by_torch[0], by_pillow[0], 0.01)
    assert not np.array_equal(by_torch[0], by_pillow[0])
    np.testing.assert_array_equal(by_torch[1:], by_pillow[1:])


def test_a_set_may_override_the_geometry_and_leave_every_image_its_size(network):
    images = [pictures(1, (10 + row % 25, 12), seed=row)[0] for row in range(60)]
    found = outputs(network, images, geometry=Geometry(resize=False, crop=False))
    mean, std = (torch.tensor(PREPROCESS[key]) for key in ("mean", "std"))
    inputs = [((torch.tensor(i) / 255 - mean) / std).permute(2, 0, 1)[None] for i in images]
    assert_close(found["logits"], torch.cat(list(map(small_net().eval(), inputs))))


@pytest.mark.parametrize("flat", [False, True])
def test_a_one_channel_model_gets_grey_pictures(flat):
    net = nn.Sequential(nn.Flatten(), nn.Linear(256, 3)) if flat else small_net(channels=1).eval()
    greys = [image[..., 0] for image in pictures(4, (16, 16))]
    expected = net((torch.tensor(np.array(greys))[:, None] / 255 - 0.1) / 0.3)
    network = network_of(net, preprocess={"resize": [16, 16], "mean": 0.1, "std": [0.3]})
    assert_close(outputs(network, greys)["logits"], expected)
    assert_close(outputs(network, list(map(encoded, greys)))["logits"], expected)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_is_keyed_and_its_logits_are_not_rounded(network, precision):
    half = network_of(small_net(), precision=precision)
    found, exact = outputs(half, FILES[:20]), outputs(network, FILES[:20])
    assert half.identity != network.identity
    assert not np.array_equal(found["logits"], exact["logits"])
    assert_close(found["logits"], exact["logits"], 0.05)
    assert_close(found["features"] @ half.weight.T + half.bias, found["logits"], 1e-6)


def test_compiling_keeps_the_taps_in_one_graph(network, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f: compile(f, backend="eager", fullgraph=True))
    compiled = network_of(small_net(), compile=True, batch_size=4)
    assert compiled.identity == network.identity
    assert_close(
        outputs(compiled, FILES[:20])["features"], outputs(network, FILES[:20])["features"]
    )


@pytest.fixture
def helpers(monkeypatch):
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1]
    )
    return started


def endless():
    return (Item(row, FILES[0], (0,)) for row in count())


def test_closing_stops_every_worker_and_restores_torch(network, helpers):
    threads, before = torch.get_num_threads(), set(threading.enumerate())
    results = forward([network], endless(), workers=2, device="cpu")
    next(results)
    results.close()
    assert helpers
    assert all(process.poll() is not None for process in helpers)
    assert set(threading.enumerate()) <= before
    assert list(pipeline.overlapped(lambda _: torch.get_num_threads(), [0], 1)) == [threads]


def test_a_decoding_process_that_dies_is_an_error_and_no_hang(network, helpers):
    results = forward([network], endless(), workers=1, device="cpu")
    next(results)
    helpers[0].kill()
    with pytest.raises(DatasetError, match="decoding process ended"):
        list(results)


def test_s6_workers_start_without_a_fork_between_parallel_kernels(network, monkeypatch):
    from oodlake.metrics import auroc

    monkeypatch.delattr(os, "fork")
    scores = np.random.default_rng(0).normal(size=(2, 300_000))
    before = auroc(*scores)
    assert len(outputs(network, FILES, workers=2)["logits"]) == len(FILES)
    assert auroc(*scores) == before


def test_decoding_processes_import_no_torch():
    code = "import sys, oodlake.extract.decoders; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_failure_on_real_images_names_the_model():
    network = network_of(nn.Sequential(nn.Flatten(), nn.Linear(768, 3)))
    with pytest.raises(ModelError, match="Model 'net': RuntimeError"):
        outputs(network, FILES, geometry=Geometry(crop=8))


@pytest.mark.parametrize("device", ["tpu", "cuda:99", "cuda:x"])
def test_an_absent_device_is_refused(network, device):
    with pytest.raises(ModelError, match="device"):
        outputs(network, FILES, device=device)
