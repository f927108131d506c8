import copy

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, transforms

import oodlake
from oodlake.errors import DatasetError, ModelError, StoreError
from oodlake.extract import add_module
from tests.extract.helpers import NAMES, by_torchvision, pictures, small_net
from tests.extract.test_heads import ReachesBack, Uncopyable

X = by_torchvision(pictures(70))
Y = torch.arange(70) % 3


def scores(store, dataset="val"):
    results = oodlake.evaluate(store, id=dataset, detectors=["max_logit", "gradnorm"])
    return {
        name: rows.sort("row") for (name,), rows in results.scores.collect().group_by("detector")
    }


@pytest.mark.parametrize(
    "given",
    [
        TensorDataset(X, Y),
        DataLoader(TensorDataset(X, Y), batch_size=16, shuffle=True, drop_last=True),
        [{"image": x, "label": int(y)} for x, y in zip(X, Y, strict=True)],
    ],
    ids=["dataset", "shuffling_loader", "dicts"],
)
def test_every_row_is_stored_once_and_in_order(given, tmp_path):
    store = oodlake.Store(tmp_path)
    add_module(store, "net", small_net(), {"val": given})
    found, net = scores(store), small_net().eval()
    with torch.no_grad():
        logits, features = net(X), net[:-1](X)
    gradnorm = features.abs().sum(1) * (3 * logits.softmax(1) - 1).abs().sum(1)
    np.testing.assert_allclose(found["max_logit"]["score"], logits.amax(1), atol=1e-5)
    np.testing.assert_allclose(found["gradnorm"]["score"], gradnorm, atol=1e-4)
    assert found["max_logit"]["label"].to_list() == Y.tolist()


def snapshot(module):
    return {
        "parts": [
            (
                name,
                part.training,
                set(vars(part)),
                *map(len, (part._forward_hooks, part._forward_pre_hooks)),
            )
            for name, part in module.named_modules()
        ],
        "tensors": [
            (name, t.dtype, t.stride(), t.requires_grad, t.grad, t.data_ptr(), t.tolist())
            for name, t in module.state_dict(keep_vars=True).items()
        ],
        "torch": (torch.get_num_threads(), torch.get_rng_state().tolist()),
    }


@pytest.mark.parametrize("make", [small_net, lambda: small_net().half(), Uncopyable, ReachesBack])
@pytest.mark.parametrize("fails", [False, True])
def test_the_module_is_left_as_it_was_found(make, fails, tmp_path):
    module = make()
    module.kept = None
    next(module.children()).eval()
    module.register_forward_hook(lambda *_: None)
    before = snapshot(module)
    sets = {"val": TensorDataset(X, Y), "odd": TensorDataset(X[:, : 2 if fails else 3])}
    if fails:
        with pytest.raises(ModelError, match="Model 'net'"):
            add_module(tmp_path, "net", module, sets)
    else:
        add_module(tmp_path, "net", module, sets)
    assert snapshot(module) == before


def test_l2_an_image_folder_is_labelled_by_name_and_not_by_sort_order(tmp_path):
    for name, image in zip(("bird", "dog"), pictures(2), strict=True):
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.fromarray(image).save(tmp_path / "images" / name / "a.png")
    folder = datasets.ImageFolder(tmp_path / "images", transforms.ToTensor())
    store = oodlake.Store(tmp_path / "store")
    add_module(store, "net", small_net(), {"val": folder}, class_names=NAMES)
    assert scores(store)["max_logit"]["label"].to_list() == [2, 1]


def test_outputs_of_two_checkpoints_are_never_mixed(tmp_path):
    store, sets = oodlake.Store(tmp_path), {"val": TensorDataset(X, Y), "other": X}
    first = small_net()
    add_module(store, "net", first, sets)
    add_module(store, "net", torch.nn.DataParallel(copy.deepcopy(first)), {"more": X})
    with pytest.raises(StoreError, match="already"):
        add_module(store, "net", small_net(seed=1), {"new": X})
    with pytest.raises(StoreError, match="other weights on more"):
        add_module(store, "net", small_net(seed=1), sets, replace=True)
    add_module(store, "net", small_net(seed=1), sets | {"more": X}, replace=True)
    expected = small_net(seed=1).eval()(X).amax(1).detach()
    np.testing.assert_allclose(scores(store)["max_logit"]["score"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "is empty"),
        (["a.png"], "must give tensors"),
        ([(Image.new("L", (2, 2)), 0)], "ToTensor"),
    ],
)
def test_a_set_without_tensors_is_refused(given, message, tmp_path):
    with pytest.raises(DatasetError, match=message):
        add_module(tmp_path, "net", small_net(), {"val": given})
