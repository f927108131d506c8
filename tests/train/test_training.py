"""`train` from a recipe to a checkpoint that a study loads."""

from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch
from PIL import Image

from oodlake.errors import OodlakeError
from oodlake.extract import Item, forward, load_network
from oodlake.extract.checkpoints import read_record
from oodlake.metrics.bayes import BayesOracle, FiniteTable
from oodlake.models import Model
from oodlake.train import train
from oodlake.train.recipe import ObjectiveName
from tests.train.helpers import (
    PREPROCESS,
    WIDE_RESNET,
    coloured,
    tiny_recipe,
    weights,
    write_toml,
)
from tests.train.test_losses import INLIERS, OUTLIERS, POINTS, predictions

SMALL_WIDE_RESNET = {
    "source": WIDE_RESNET,
    "args": {"depth": 10, "width": 1},
    "preprocess": PREPROCESS,
}


def logits_in_a_study(checkpoint, images, source=None):
    network = load_network(Model(name="m", checkpoint=checkpoint, source=source), Path())
    batches = list(forward([network], [Item(i, image, (0,)) for i, image in enumerate(images)]))
    order = np.argsort(np.concatenate([batch.rows for batch in batches]))
    return network, np.concatenate([batch.arrays["logits"] for batch in batches])[order]


def write_folders(root, names):
    for label, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for index, image in enumerate(coloured([label % 3] * 6, seed=label)):
            Image.fromarray(image).resize((11, 9)).save(root / name / f"{index}.png")
    return {"path": str(root)}


@pytest.mark.parametrize("objective", get_args(ObjectiveName))
def test_every_objective_learns_classes_and_outliers(tmp_path, objective):
    recipe = tiny_recipe(tmp_path, objective=objective, epochs=6, margins=[-5, -2])
    labels = np.arange(30) % 3
    noise = np.random.default_rng(7).integers(0, 256, (30, 8, 8, 3), np.uint8)
    images = [*coloured(labels, seed=5), *noise]
    network, z = logits_in_a_study(train(recipe), images, recipe["model"]["source"])

    heads = {"oe": "plain", "energy": "plain", "ntom": "background", "atom": "background"}
    assert network.head == heads.get(objective, objective)
    if objective != "discriminator":
        assert network.class_names == ("0", "1", "2")
        assert np.array_equal(z[:30, :3].argmax(1), labels)
    accept = {"plain": z.max(1), "background": z[:, :3].max(1) - z[:, -1]}.get(
        network.head, z[:, -1]
    )
    assert np.median(accept[:30]) > accept[30:].max()
    assert not Path(f"{recipe['output']}.resume").exists()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_mixed_precision_learns_on_a_gpu(tmp_path, precision):
    recipe = tiny_recipe(tmp_path, objective="atom", epochs=10, precision=precision)
    checkpoint = train(recipe, device="cuda", workers=2)
    _, z = logits_in_a_study(checkpoint, coloured([0, 1, 2]), recipe["model"]["source"])
    assert z.argmax(1).tolist() == [0, 1, 2]


@pytest.mark.parametrize(("objective", "weight"), [("oe", 0.5), ("background", 2), ("shared", 4)])
def test_the_whole_loop_reaches_the_bayes_optimum(tmp_path, objective, weight):
    """Each point of a finite table is an image with one lit pixel, and the model is linear."""
    images = np.eye(4, dtype=np.uint8).reshape(4, 2, 2) * 255
    points, labels = np.divmod(np.repeat(np.arange(INLIERS.size), INLIERS.ravel()), 3)
    source = f"python:{tmp_path}/table.py:table"
    recipe = tiny_recipe(
        tmp_path,
        objective=objective,
        outlier_weight=weight,
        model={"source": source, "preprocess": {"crop": 2, "mean": 0, "std": 1}},
        augment={},
        weight_decay=0,
        learning_rate=0.5,
        batch_size=100,
        outlier_batch_size=50,
        epochs=40,
    )
    np.savez(recipe["data"]["path"], images=images[points.repeat(8)], labels=labels.repeat(8))
    np.save(recipe["outliers"]["path"], images[np.repeat(POINTS, OUTLIERS)])
    (tmp_path / "table.py").write_text(
        "from torch import nn\n"
        "table = lambda num_classes: nn.Sequential(nn.Flatten(), nn.Linear(4, num_classes))"
    )
    _, z = logits_in_a_study(train(recipe), images, source)
    oracle = BayesOracle(FiniteTable(INLIERS), FiniteTable(OUTLIERS), weight)
    optimum = predictions(oracle.logits(POINTS, objective), objective)
    assert np.abs(predictions(z, objective) - optimum).max() < 0.01


def test_the_command_writes_a_checkpoint_that_says_everything(tmp_path, cli):
    data = write_folders(tmp_path / "images", ["red", "green", "blue"])
    model = {**SMALL_WIDE_RESNET, "preprocess": {**PREPROCESS, "resize": 8}}
    table = tiny_recipe(tmp_path, objective="shared", data=data, model=model, output=None, epochs=8)
    run = cli("train", write_toml(tmp_path / "colours.toml", table), "--seed", 3)
    assert run.status == 0 and "epoch 8/8" in run.err

    network, z = logits_in_a_study(str(tmp_path / "colours.safetensors"), coloured([0, 1, 2]))
    assert (network.head, network.class_names) == ("shared", ("blue", "green", "red"))
    assert z[:, :3].argmax(1).tolist() == [2, 1, 0]
    assert read_record(tmp_path / "colours.safetensors").training["seed"] == 3


@pytest.mark.parametrize(
    ("folders", "keys", "names"),
    [
        (["10", "9", "1"], {}, ("1", "9", "10")),
        (["a", "b", "c"], {"label_map": {"a": "x", "b": "w", "c": "x"}}, ("w", "x")),
    ],
)
def test_l1_class_names_come_from_the_labels(tmp_path, folders, keys, names):
    data = write_folders(tmp_path / "images", folders) | keys
    assert read_record(train(tiny_recipe(tmp_path, data=data, epochs=1))).class_names == names


def test_fine_tuning_resizes_the_head_and_keeps_each_class_row_by_name(tmp_path):
    data = write_folders(tmp_path / "images", ["red", "green", "blue"])
    first = train(tiny_recipe(tmp_path, objective="plain", data=data, model=SMALL_WIDE_RESNET))
    second = train(
        tiny_recipe(tmp_path, objective="background", data=data, learning_rate=1e-9),
        model={"checkpoint": first, "class_names": ["red", "blue", "green"]},
        output=tmp_path / "tuned.safetensors",
    )
    before, after = weights(first), weights(second)
    assert after["fc.weight"].shape == (4, 64)
    torch.testing.assert_close(after["fc.weight"][:3], before["fc.weight"][[2, 0, 1]])
    torch.testing.assert_close(after["conv1.weight"], before["conv1.weight"])
    assert logits_in_a_study(second, coloured([0]))[0].class_names == ("red", "blue", "green")


@pytest.mark.parametrize(("name", "args"), [("test_resnet", {}), ("test_vit", {"img_size": 32})])
def test_timm_models_train_from_scratch_and_from_a_state_dict(tmp_path, name, args):
    import timm

    preprocess = {**PREPROCESS, "resize": 32, "crop": 32}
    model = {"source": f"timm:{name}", "preprocess": preprocess}
    recipe = tiny_recipe(tmp_path, objective="shared", epochs=1, optimizer="adamw")
    scratch = train(recipe, model={**model, "args": {**args, "pretrained": False}})
    assert logits_in_a_study(scratch, coloured([0]))[1].shape == (1, 4)

    start = timm.create_model(name, num_classes=7, **args).state_dict()
    torch.save(start, tmp_path / "seven.pt")
    model |= {"checkpoint": tmp_path / "seven.pt", "args": {**args, "num_classes": 7}}
    tuned = train(recipe, model=model, learning_rate=1e-9, overwrite=True)
    assert logits_in_a_study(tuned, coloured([0]))[1].shape == (1, 4)
    first = next(iter(start))
    torch.testing.assert_close(weights(tuned)[first], start[first])


def test_published_weights_keep_their_class_rows_beside_a_new_column(tmp_path):
    import timm
    from timm.models._hub import save_for_hf

    published = timm.create_model("test_resnet", num_classes=4)
    names = {"label_names": ["red", "grey", "green", "blue"]}
    save_for_hf(published, tmp_path / "hub", names, safe_serialization=True)
    model = {"source": f"timm:local-dir:{tmp_path}/hub", "preprocess": {"resize": 32, "crop": 32}}
    data = write_folders(tmp_path / "images", ["red", "green", "blue"])
    recipe = tiny_recipe(tmp_path, objective="background", data=data, model=model, epochs=1)
    head = weights(train(recipe, learning_rate=1e-9))["fc.weight"]
    assert len(head) == 4
    torch.testing.assert_close(head[:3], published.fc.weight[[3, 2, 0]])


def test_unreadable_images_are_named_or_skipped_with_their_labels(tmp_path):
    data = write_folders(tmp_path / "images", ["a", "b", "c"])
    recipe = tiny_recipe(tmp_path, data=data)
    clean = weights(train(recipe, output=tmp_path / "clean.safetensors"))
    (tmp_path / "images/a/00.png").write_bytes(b"no image")
    with pytest.raises(OodlakeError, match=r"a/00\.png"):
        train(recipe)
    skipped = weights(train(recipe, data={**data, "skip_unreadable": True}))
    assert all(torch.equal(clean[name], skipped[name]) for name in clean)


def model_with(**keys):
    return {"model": {**SMALL_WIDE_RESNET, **keys}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"outliers": None}, "Add an [outliers] table"),
        ({"outliers": {"path": "absent"}}, "does not exist"),
        ({"data": {"path": "outliers.npy"}}, "has no labels"),
        ({"objective": "OOE"}, "'background'"),
        ({"epoch": 1}, "Did you mean 'epochs'?"),
        ({"output": "model.pt"}, ".safetensors"),
        ({"mining": {"keep": 0.9}}, "at most 1"),
        (model_with(class_names=["a", "b"]), "2 fits no class"),
        (model_with(class_names=["a", "b", "c", "d"]), "none of 'd'"),
        (model_with(args={"depth": 10, "num_classes": 5}), "needs 3 outputs"),
        (model_with(source="python:fixed:net", args={}), "`num_classes`"),
        (model_with(source="python:fixed:squashed", args={}), "raw logits"),
        (model_with(source="python:fixed:Forgetful", args={}), "gives other logits"),
        (model_with(head="shared"), "Remove the key `head`"),
        (model_with(batch_size=4), "only a study reads"),
        (model_with(preprocess=None), "`preprocess` must give"),
        (model_with(checkpoint="model.safetensors"), "Name another file"),
        (model_with(checkpoint="absent.safetensors"), "absent.safetensors"),
        ({"data": {"path": "data.npz", "preprocess": {"crop": 4}}}, "8×8"),
    ],
)
def test_bad_recipes_get_one_message(tmp_path, cli, changes, cause):
    (tmp_path / "fixed.py").write_text(
        "from torch import nn, rand\n"
        "class Forgetful(nn.Sequential):\n"
        "    def __init__(self):\n"
        "        super().__init__(nn.Flatten(), nn.Linear(192, 3))\n"
        "        self.register_buffer('shift', rand(8, 8), persistent=False)\n"
        "    def forward(self, x):\n"
        "        return super().forward(x + self.shift)\n"
        "net = lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 5))\n"
        "squashed = lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 3), nn.LogSoftmax(1))\n"
    )
    run = cli("train", write_toml(tmp_path / "r.toml", tiny_recipe(tmp_path, **changes)), "--quiet")
    assert run.status == 2 and cause in run.err and run.err.count("\n") == 1, run.err
    assert not list(tmp_path.glob("model.safetensors*"))


def test_a_set_that_the_disk_cannot_hold_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(OodlakeError, match="Set `scratch`"):
        train(tiny_recipe(tmp_path))
