"""The GPU path's logic, on any machine; and the path itself, with `pytest -m gpu`."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

import oodlake
from oodlake.errors import ModelError
from oodlake.extract import Item, add_module, architectures, forward
from oodlake.extract.cuda import Tenant
from oodlake.extract.program import Tuning
from oodlake.extract.tf32 import TF32
from tests.extract.helpers import (
    assert_close,
    by_torchvision,
    encoded,
    gathered,
    network_of,
    outputs,
    pictures,
    small_net,
    with_statistics,
)

CPU = torch.device("cpu")
PIXELS = torch.tensor(np.array(pictures(20, (16, 16))))


def short_of_memory(fits, monkeypatch):
    program = network_of(small_net()).program
    run = program.run

    def run_or_fail(replica, inputs):
        if not fits(len(inputs)):
            raise torch.OutOfMemoryError
        return run(replica, inputs)

    monkeypatch.setattr(program, "run", run_or_fail)
    return program


def test_a_batch_is_halved_until_it_fits(monkeypatch):
    tried = []
    program = short_of_memory(lambda rows: tried.append(rows) or rows <= 6, monkeypatch)
    tenant = Tenant(CPU, 1 << 30)
    found = tenant.run(program, PIXELS)
    assert_close(
        found["logits"], Tenant(CPU, 1 << 30).run(network_of(small_net()).program, PIXELS)["logits"]
    )
    tenant.run(program, PIXELS)
    assert tried == [20, 10] + [5] * 8


def test_other_networks_make_room_before_one_is_refused(monkeypatch):
    tenant = Tenant(CPU, 1 << 30)
    tenant.run(network_of(small_net()).program, PIXELS)
    alone = short_of_memory(lambda _: len(tenant.replicas) == 1, monkeypatch)
    assert len(tenant.run(alone, PIXELS)["logits"]) == 20
    assert list(tenant.replicas) == [alone]
    assert not alone.row_limits
    with pytest.raises(ModelError, match="does not fit"):
        tenant.run(short_of_memory(lambda _: False, monkeypatch), PIXELS)


def test_weights_never_take_more_than_half_of_a_device():
    programs = [network_of(small_net(seed=seed)).program for seed in range(5)]
    tenant = Tenant(CPU, 4 * programs[0].weight_bytes)
    for program in programs * 2:
        tenant.run(program, PIXELS)
        assert len(tenant.replicas) <= 2


class Scaling(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.register_buffer("kept", torch.full((3,), 2.0))
        self.loose, self.scale, self.net = torch.full((3, 1, 1), 2.0), scale, small_net()

    def forward(self, x):
        return self.net(self.scale(self, x))


@pytest.mark.parametrize(
    "scale",
    [
        lambda net, x: x * net.kept.view(3, 1, 1),
        lambda net, x: x * net.loose,
        lambda net, x: x.to(net.kept.device),
    ],
)
def test_a_replica_leaves_nothing_on_the_cpu(scale, monkeypatch):
    """The meta device refuses CPU tensors, as a GPU does."""
    meta, program = torch.device("meta"), network_of(Scaling(scale)).program
    monkeypatch.setattr(program, "_tunings", lambda _: [Tuning(fused=True)])
    replica = program.replica(meta)
    assert replica.tuning.fused
    assert program.run(replica, PIXELS.to(meta))["logits"].device == meta
    assert program.tapped.module.loose.device == CPU


def tf32_settings():
    backends = torch.backends
    if not hasattr(backends.cudnn, "conv"):
        return backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32
    return tuple(b.fp32_precision == "tf32" for b in (backends.cuda.matmul, backends.cudnn.conv))


def test_tf32_is_as_asked_for_each_thread_and_is_put_back():
    before, seen = tf32_settings(), []

    def work(allowed):
        for _ in range(50):
            with TF32.set_to(allowed):
                threading.Event().wait(1e-4)
                seen.append(tf32_settings() == (allowed, allowed))

    threads = [threading.Thread(target=work, args=[allowed]) for allowed in (True, False, False)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [True] * 150
    assert tf32_settings() == before


@pytest.mark.skipif(not hasattr(torch.backends, "flags"), reason="torch has no such switch")
def test_tf32_is_off_even_if_the_user_turned_it_on_everywhere():
    with torch.backends.flags(fp32_precision="tf32"), TF32.set_to(False):
        assert tf32_settings() == (False, False)


def test_a_program_runs_at_its_precision_and_is_tuned_outside_of_it(monkeypatch):
    """Tuning a module that lives on a GPU needs true float32, and would wait for itself."""
    monkeypatch.setattr(TF32, "on", lambda _, precision: TF32.set_to(precision == "tf32"))
    net, seen = small_net(), []
    net.register_forward_hook(lambda *_: seen.append(tf32_settings()))
    Tenant(CPU, 1 << 30).run(network_of(net, precision="tf32").program, PIXELS)
    assert set(seen[:-1]) == {(False, False)}
    assert seen[-1] == (True, True)


def wide_network(**keys):
    torch.manual_seed(0)
    return network_of(with_statistics(architectures.wide_resnet(3, depth=10, width=4)), **keys)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
class TestOnGpu:
    @pytest.fixture(scope="class")
    def files(self):
        return [encoded(image, "JPEG") for image in pictures(3000, (60, 45))]

    @pytest.fixture(scope="class")
    def expected(self, files):
        return outputs(wide_network(layers=["block2"], odin={}), files)

    @pytest.mark.parametrize(
        ("keys", "tolerance"),
        [
            ({}, 2e-5),  # TF32 would miss this
            ({"batch_size": 7, "layers": ["block2"]}, 2e-5),
            ({"compile": True}, 2e-5),
            ({"odin": {}}, 1e-3),
            ({"precision": "tf32"}, 1e-2),
            ({"precision": "float16"}, 1e-2),
            ({"precision": "bfloat16"}, 5e-2),
            ({"decode": "gpu"}, 5e-2),
        ],
    )
    def test_outputs_are_those_of_the_cpu(self, files, expected, keys, tolerance):
        for name, found in outputs(wide_network(**keys), files, "cuda", workers=2).items():
            assert_close(found, expected[name], tolerance)

    def test_float32_stays_true_beside_a_tf32_network(self, files, expected):
        networks = [wide_network(batch_size=64), wide_network(batch_size=64, precision="tf32")]
        items = [Item(row, file, (0, 1)) for row, file in enumerate(files)]
        assert_close(gathered(list(forward(networks, items)))["logits"], expected["logits"], 2e-5)

    @pytest.mark.parametrize("precision", ["float32", "tf32"])
    def test_a_live_module_runs_where_it_is(self, store, precision):
        x, net = by_torchvision(pictures(50)), small_net().eval()
        expected = net(x).amax(1)
        add_module(store, "net", net.cuda(), {"val": x}, precision=precision)
        scores = oodlake.evaluate(store, id="val", detectors=["max_logit"]).scores
        assert_close(scores.sort("row").collect()["score"], expected, 1e-2)

    def test_a_real_lack_of_memory_halves_the_batch(self):
        class Greedy(nn.Module):
            def forward(self, x):
                if x.is_cuda:
                    memory = torch.cuda.get_device_properties(x.device).total_memory
                    torch.empty(len(x) * (memory // 48), dtype=torch.uint8, device=x.device)
                return x

        network, images = network_of(nn.Sequential(Greedy(), small_net())), pictures(200)
        assert_close(outputs(network, images, "cuda")["logits"], outputs(network, images)["logits"])
        assert 0 < network.program.row_limits[16, 16, 3] <= 32
