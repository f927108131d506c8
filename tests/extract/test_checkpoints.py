import argparse
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from oodlake.errors import ModelError
from oodlake.extract import architectures
from oodlake.extract.checkpoints import read_record, save_checkpoint
from oodlake.extract.digests import weights_digest
from tests.extract.helpers import (
    NAMES,
    PREPROCESS,
    assert_close,
    by_torchvision,
    load,
    outputs,
    pictures,
    small_net,
    with_statistics,
)

SMALL = "python:tests.extract.helpers:small_net"
DESCRIBED = {"class_names": NAMES, "preprocess": PREPROCESS}


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setattr(timm.models._builder, "load_pretrained", None)


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": prefixed("module.", state), "best": np.float64(0.9)},
        lambda state: {"model": state, "args": argparse.Namespace(lr=0.1)},
        lambda state: {"model_state_dict": prefixed("_orig_mod.module.", state)},
        lambda state: {"state_dict": prefixed("model.", state), "epoch": 3},
        lambda state: {n: t for n, t in state.items() if "num_batches" not in n},
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_usual_wrappers_load(wrap, zipped, tmp_path):
    trained = small_net(seed=5)
    file = tmp_path / "net.pt"
    torch.save(wrap(trained.state_dict()), file, _use_new_zipfile_serialization=zipped)
    network = load(source=SMALL, checkpoint=file, **DESCRIBED)
    assert network.weights_digest == weights_digest(trained) != weights_digest(small_net())
    assert file in network.files


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_object_is_never_run(zipped, tmp_path):
    saved = {"model": Payload(tmp_path / "ran")}
    torch.save(saved, tmp_path / "net.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ModelError, match=r"pickled object.*state_dict"):
        load(source=SMALL, checkpoint=tmp_path / "net.pt", **DESCRIBED)
    assert not (tmp_path / "ran").exists()


def test_an_old_file_that_is_cut_short_is_refused(tmp_path):
    file = tmp_path / "net.pt"
    torch.save(small_net().state_dict(), file, _use_new_zipfile_serialization=False)
    file.write_bytes(file.read_bytes()[:-2])
    with pytest.raises(ModelError, match="damaged"):
        load(source=SMALL, checkpoint=file, **DESCRIBED)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda file: None, "is not a file"),
        (lambda file: file.write_bytes(b""), "damaged"),
        (lambda file: file.write_text("version https://git-lfs"), "damaged"),
        (lambda f: f.write_bytes(safetensors.torch.save(small_net().state_dict())[:-9]), "damaged"),
        (lambda file: torch.save([1, 2], file), "no state dict"),
        (lambda file: torch.save(small_net()[:2].state_dict(), file), "lacks 6.weight"),
        (lambda f: torch.save({**small_net().state_dict(), "x": torch.ones(1)}, f), "also holds x"),
        (lambda file: torch.save(small_net(5).state_dict(), file), r"\(5, 8\) there and \(3, 8\)"),
    ],
)
def test_a_bad_checkpoint_is_refused(save, message, tmp_path):
    save(tmp_path / "net.pt")
    with pytest.raises(ModelError, match=message):
        load(source=SMALL, checkpoint=tmp_path / "net.pt", **DESCRIBED)


@pytest.mark.parametrize(("head", "count"), [("plain", 3), ("background", 4), ("discriminator", 1)])
def test_a_timm_checkpoint_takes_its_width_from_the_names_and_guesses_nothing(
    head, count, tmp_path
):
    torch.save(timm.create_model("test_resnet", num_classes=count).state_dict(), tmp_path / "w.pt")
    keys = {"source": "timm:test_resnet", "checkpoint": tmp_path / "w.pt", "head": head}
    names = {} if head == "discriminator" else {"class_names": NAMES}
    assert load(**keys, **names, preprocess=PREPROCESS).widths["logits"] == count
    with pytest.raises(ModelError, match=r"record their preprocessing.*crop = 160"):
        load(**keys, **names)
    with pytest.raises(ModelError, match="must give `mean`, `std`"):
        load(**keys, **names, preprocess={"resize": 16})


def test_a_checkpoint_of_a_thousand_classes_is_not_taken_for_imagenet(tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "w.pt")
    with pytest.raises(ModelError, match="Give `class_names`"):
        load(source="timm:test_resnet", checkpoint=tmp_path / "w.pt", preprocess=PREPROCESS)


def test_our_own_checkpoint_loads_alone_from_any_folder(tmp_path):
    net = with_statistics(architectures.wide_resnet(4, depth=10, width=1)).eval()
    source, args = "python:oodlake.extract.architectures:wide_resnet", {"depth": 10, "width": 1}
    for name in ("a", "b"):
        save_checkpoint(
            tmp_path / name, net, source=source, args=args, head="shared", **DESCRIBED, training={}
        )
    network, images = load(checkpoint=tmp_path / "a"), pictures(3)
    assert (network.head, network.class_names) == ("shared", NAMES)
    assert read_record(tmp_path / "a").training == {}
    assert_close(outputs(network, images)["logits"], net(by_torchvision(images)))
    assert network.identity == load(checkpoint=tmp_path / "b", name="other").identity
    assert str(tmp_path) not in json.dumps(network.identity)
    with pytest.raises(ModelError, match="has a shared head"):
        load(checkpoint=tmp_path / "a", head="background")


@pytest.mark.parametrize(
    "recorded",
    [
        {"source": "python:trap:net"},
        {"source": "timm:hf-hub:someone/net"},
        {"source": "python:oodlake.extract.architectures:torch.load"},
        {"preprocess": "python:trap:read"},
    ],
)
def test_a_checkpoint_cannot_have_code_imported(recorded, tmp_path):
    (tmp_path / "trap.py").write_text("raise SystemError('imported')")
    keys = {"source": "timm:test_resnet", "args": {}, "head": "plain", **DESCRIBED} | recorded
    save_checkpoint(tmp_path / "w", timm.create_model("test_resnet", num_classes=3), **keys)
    with pytest.raises(ModelError, match="only if the study names it"):
        load(tmp_path, checkpoint="w")


def test_a_checkpoint_cannot_have_other_weights_loaded(tmp_path):
    net = timm.create_model("test_resnet", num_classes=3)
    args = {"pretrained": True, "checkpoint_path": str(tmp_path / "absent.pt")}
    save_checkpoint(
        tmp_path / "w", net, source="timm:test_resnet", args=args, head="plain", **DESCRIBED
    )
    assert load(checkpoint=tmp_path / "w").weights_digest == weights_digest(net)


@pytest.mark.parametrize(
    ("name", "parameters", "shapes"),
    [
        (
            "wide_resnet",
            2_243_546,
            {
                "conv1.weight": (16, 3, 3, 3),
                "block1.layer.0.convShortcut.weight": (32, 16, 1, 1),
                "block3.layer.5.bn2.running_var": (128,),
                "bn1.weight": (128,),
                "fc.weight": (10, 128),
            },
        ),
        (
            "densenet",
            769_162,
            {
                "block1.layer.15.conv2.weight": (12, 48, 3, 3),
                "trans1.conv1.weight": (108, 216, 1, 1),
                "trans2.bn1.bias": (300,),
                "fc.weight": (10, 342),
            },
        ),
        (
            "resnet18_32x32",
            11_173_962,
            {
                "conv1.weight": (64, 3, 3, 3),
                "layer2.0.shortcut.0.weight": (128, 64, 1, 1),
                "layer4.0.shortcut.1.running_mean": (512,),
                "fc.weight": (10, 512),
            },
        ),
    ],
)
def test_architectures_have_the_published_names_and_sizes(name, parameters, shapes):
    net = getattr(architectures, name)(num_classes=10)
    state = net.state_dict()
    assert sum(parameter.numel() for parameter in net.parameters()) == parameters
    assert {key: state[key].shape for key in shapes} == shapes
    assert not any("normalise" in key for key in state)


def test_the_wide_resnet_computes_what_pytorch_oods_does():
    from pytorch_ood.model import WideResNet

    theirs, ours = with_statistics(WideResNet(10)).eval(), architectures.wide_resnet(10).eval()
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 32, 32)
    assert_close(ours(x).detach().numpy(), theirs(x))


def test_the_densenet_normalises_its_own_input():
    net, x = architectures.densenet(3, depth=10).eval(), torch.rand(2, 3, 32, 32)
    bare = architectures.densenet(3, depth=10, mean=[0.0], std=[1.0]).eval()
    bare.load_state_dict(net.state_dict())
    mean, std = torch.tensor([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]])[..., None, None]
    assert_close(net(x).detach().numpy(), bare((255 * x - mean) / std))
