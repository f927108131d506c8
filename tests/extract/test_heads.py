"""Features are the true input of the last linear layer, whatever the head looks like."""

import threading

import numpy as np
import pytest
import timm
import torch
from torch import nn

from oodlake.errors import ModelError
from tests.extract.helpers import (
    assert_close,
    by_torchvision,
    network_of,
    outputs,
    pictures,
    small_net,
    with_statistics,
)

IMAGES = pictures(5)


class Wrapped(nn.Module):
    """A small net whose output is made by `finish(self, features, logits)`."""

    def __init__(self, finish, num_classes=3):
        super().__init__()
        net = small_net(num_classes)
        self.body, self.fc, self.other = net[:-1], net[-1], nn.Linear(8, num_classes)
        self.finish = finish

    def forward(self, x):
        features = self.body(x)
        return self.finish(self, features, self.fc(features))


def assert_head_gives_logits(network, found):
    assert_close(found["features"] @ network.weight.T + network.bias, found["logits"])


@pytest.mark.parametrize(
    ("name", "width"),
    [
        pytest.param("mobilenetv3_small_100", 1024, id="n3_pre_logit_convolution"),
        pytest.param("deit_tiny_distilled_patch16_224", 384, id="n4_distilled"),
        pytest.param("dla46_c", 256, id="convolutional_head"),
        ("test_resnet", 96),
        ("test_convnext", 64),
        ("test_vit", 64),
    ],
)
def test_timm_heads(name, width):
    torch.manual_seed(0)
    args = {"img_size": 64, "depth": 2} if "deit" in name or "vit" in name else {}
    module = with_statistics(timm.create_model(name, num_classes=3, **args)).eval()
    for parameter in module.parameters():
        if not parameter.any():  # timm starts some layers at zero, which would hide them
            nn.init.normal_(parameter, std=0.1)
    table = {"resize": False, "crop": 64, "mean": 0.0, "std": 1.0}
    images = pictures(2, (64, 64))
    expected = module(torch.tensor(np.array(images)).permute(0, 3, 1, 2) / 255)
    network = network_of(module, preprocess=table)
    found = outputs(network, images)
    assert found["features"].shape == (2, width)
    assert_close(found["logits"], expected)
    assert_head_gives_logits(network, found)
    assert network.program.replica(torch.device("cpu")).tuning.fused


@pytest.mark.parametrize(
    "finish",
    [
        lambda net, h, z: (h, z),
        lambda net, h, z: [z, h],
        lambda net, h, z: (z.softmax(1), z),
        lambda net, h, z: {"aux": net.other(h), "logits": z},
        lambda net, h, z: {"out": z, "embedding": h},
        lambda net, h, z: z[:, :, None, None],
        lambda net, h, z: (net.other(h), z)[1],
        lambda net, h, z: (h.zero_(), z)[1],
        lambda net, h, z: z.softmax(1),
        lambda net, h, z: z.log_softmax(1),
        lambda net, h, z: z.sigmoid(),
    ],
)
def test_logits_are_found_in_whatever_a_module_returns(finish):
    plain = small_net().eval()
    found = outputs(network_of(Wrapped(finish)), IMAGES)
    assert_close(found["logits"], plain(by_torchvision(IMAGES)))
    assert_close(found["features"], plain[:-1](by_torchvision(IMAGES)))


def test_a_temperature_goes_into_the_weight():
    network = network_of(Wrapped(lambda net, h, z: z / 1.7))
    found = outputs(network, IMAGES)
    assert_close(found["logits"], small_net().eval()(by_torchvision(IMAGES)) / 1.7)
    assert_head_gives_logits(network, found)


def test_a_discriminator_may_squeeze_its_probability():
    module = Wrapped(lambda net, h, z: z.sigmoid().squeeze(), num_classes=1)
    network = network_of(module, None, "discriminator", batch_size=1)
    assert_close(outputs(network, IMAGES)["logits"], small_net(1).eval()(by_torchvision(IMAGES)))


def test_a_head_that_is_not_linear_keeps_its_logits_and_says_so():
    network = network_of(Wrapped(lambda net, h, z: z.square()))
    assert network.widths == {"logits": 3}
    assert network.weight is None
    assert "'net': no linear layer" in network.notes[0]
    assert_close(
        outputs(network, IMAGES)["logits"], small_net().eval()(by_torchvision(IMAGES)) ** 2
    )


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda net, h, z: (z, net.other(h)), "several tensors"),
        (lambda net, h, z: z.square().softmax(1), "Remove its last softmax"),
        (lambda net, h, z: z.argmax(1), "not one row of logits"),
        (lambda net, h, z: z / 0, "NaN or infinity"),
        (lambda net, h, z: z + torch.rand_like(z), "random or depends"),
        (lambda net, h, z: z - z.mean(0), "random or depends"),
        (lambda net, h, z: z[:, :2], "2 outputs, but a plain head with 3 class names has 3"),
        (lambda net, h, z: z @ h, r"fails on an input of shape \(3, 16, 16\)"),
    ],
)
def test_outputs_that_cannot_be_trusted_are_refused(finish, message):
    with pytest.raises(ModelError, match=f"Model 'net': .*{message}"):
        network_of(Wrapped(finish))


def test_layers_are_pooled_before_anything_changes_them():
    net = small_net().eval()
    net[2].inplace = True
    found = outputs(network_of(net, layers=["1", "2"]), IMAGES)
    maps = small_net().eval()[:2](by_torchvision(IMAGES))
    assert_close(found["layer.1"], maps.mean((2, 3)))
    assert_close(found["layer.2"], maps.relu().mean((2, 3)))


def test_layers_of_tokens_and_of_channels_last_maps_keep_their_channels():
    vit = timm.create_model("test_vit", num_classes=3, img_size=16, patch_size=4, depth=1)
    assert network_of(vit, layers=["blocks.0"]).widths["layer.blocks.0"] == 64
    swin = timm.models.SwinTransformer(16, num_classes=3, embed_dim=6, depths=[1], num_heads=[1])
    assert network_of(swin, layers=["layers.0"]).widths["layer.layers.0"] == 6


@pytest.mark.parametrize(("layer", "message"), [("bdy", "mean 'body'"), ("other", "never calls")])
def test_a_wrong_layer_is_refused(layer, message):
    with pytest.raises(ModelError, match=message):
        network_of(Wrapped(lambda net, h, z: z), layers=[layer])


class Uncopyable(Wrapped):
    def __init__(self):
        super().__init__(lambda net, h, z: z)
        self.lock = threading.Lock()


class ReachesBack(Wrapped):
    def __init__(self):
        super().__init__(None)
        self.finish = lambda *_: self.fc(self.kept)

    def forward(self, x):
        self.kept = self.body(x)
        return self.finish()


class Aliasing(Wrapped):
    """Tracing turns `+=` into `+`, which this module can tell apart."""

    def __init__(self):
        super().__init__(None)

    def forward(self, x):
        features = same = self.body(x)
        same += 1
        return self.fc(features)


@pytest.mark.parametrize("make", [Uncopyable, ReachesBack, Aliasing])
def test_an_optimisation_that_changes_outputs_is_dropped(make):
    images = pictures(40)
    network = network_of(make(), batch_size=2)
    assert_close(outputs(network, images)["logits"], make().eval()(by_torchvision(images)))
    assert not network.program.replica(torch.device("cpu")).tuning.fused


@pytest.mark.parametrize("head", ["plain", "shared"])
def test_odin_agrees_with_pytorch_ood(head):
    from pytorch_ood.detector import odin_preprocessing

    count = 3 + (head == "shared")
    net, x = small_net(count).eval(), by_torchvision(IMAGES)
    nudged = odin_preprocessing(
        lambda x: net(x)[:, :3], x, eps=0.02, temperature=10, norm_std=[0.2, 0.25, 0.3]
    )
    network = network_of(small_net(count), head=head, odin={"temperature": 10, "epsilon": 0.02})
    found = outputs(network, IMAGES)
    assert_close(found["logits"], net(x))
    assert_close(found["odin"] - found["logits"], net(nudged) - net(x), 1e-3)
