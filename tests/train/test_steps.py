"""Batches, the schedule, mining and the attack, each against a plain twin."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from oodlake.train import oe_loss, train
from oodlake.train.batches import Batches, TrainingData
from oodlake.train.hard_outliers import mine, perturb
from oodlake.train.ready import READY
from oodlake.train.recipe import Attack, Mining, Recipe, read_recipe
from tests.train.helpers import NET, tiny_recipe, weights


def parsed(folder, **changes):
    return Recipe.parse(tiny_recipe(folder, **changes), "recipe")


def numbered(start, stop):
    return np.arange(start, stop, dtype=np.uint8).reshape(-1, 1, 1, 1).repeat(3, 3)


def test_an_epoch_repeats_no_inlier_and_a_pass_repeats_no_outlier(tmp_path):
    data = TrainingData(numbered(0, 26), np.arange(26), numbered(100, 110))
    batches = Batches(parsed(tmp_path, augment={}), data)
    steps = [batches[step] for step in range(15)]
    for pixels, labels in steps:
        assert len(pixels) == 24 and torch.equal(pixels[:8, 0, 0, 0].long(), labels)
    epochs = torch.cat([labels for _, labels in steps]).view(5, 24).tolist()
    assert all(len(set(epoch)) == 24 for epoch in epochs) and epochs[0] != epochs[1]
    passes = torch.cat([pixels[8:, 0, 0, 0] for pixels, _ in steps]).view(-1, 10)
    assert (passes.sort().values == torch.arange(100, 110)).all()

    batches = Batches(parsed(tmp_path, augment={}), data)
    batches.mined = np.array([7, 2])
    assert set(batches[3][0][8:, 0, 0, 0].tolist()) == {102, 107}


def test_augmentation_gives_every_flip_and_shift_and_nothing_else(tmp_path):
    image = np.random.default_rng(0).integers(1, 256, (4, 5, 3), np.uint8)
    expected = {
        np.pad(view, ((1, 1), (1, 1), (0, 0)))[top : top + 4, left : left + 5].tobytes()
        for view in (image, image[:, ::-1])
        for top in range(3)
        for left in range(3)
    }
    data = TrainingData(np.stack([image] * 300), np.zeros(300, np.int64), None)
    pixels, _ = Batches(parsed(tmp_path, batch_size=300), data)[0]
    assert {one.tobytes() for one in pixels.numpy()} == expected


@pytest.mark.parametrize("milestones", [None, [2, 3]])
def test_the_loop_equals_a_bare_one_with_torchs_schedulers(tmp_path, milestones):
    """With whole sets as batches and no dropout, the order of the rows does not matter."""
    recipe = tiny_recipe(tmp_path, batch_size=48, outlier_batch_size=70, augment={})
    code = NET.replace("0.2", "0").replace("    stem =", "    torch.manual_seed(0)\n    stem =")
    (tmp_path / "net.py").write_text(code := f"import torch{code}")
    found = weights(train(recipe, epochs=5, milestones=milestones, outlier_weight=0.5))

    exec(code, scope := {})
    net, data = scope["net"](3), np.load(tmp_path / "data.npz")
    pixels = torch.tensor(np.concatenate([data["images"], np.load(tmp_path / "outliers.npy")]))
    optimizer = torch.optim.SGD(net.parameters(), 0.05, 0.9, weight_decay=5e-4, nesterov=True)
    schedule = (
        torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones)
        if milestones
        else torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5, 1e-6)
    )
    for _ in range(5):
        z = net((pixels.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25)
        optimizer.zero_grad()
        oe_loss(z[:48], torch.tensor(data["labels"]), z[48:], 0.5).backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(found, net.state_dict())


def test_mining_keeps_a_window_of_the_hardest_outliers_even_where_probabilities_tie():
    odds = torch.tensor(np.random.default_rng(0).permutation(80) + 50.0)
    logits = torch.stack([torch.zeros(80), torch.zeros(80), odds], 1).float()
    assert (logits.softmax(1)[:, -1] == 1).all()
    rows = mine(lambda rows: logits[rows], 80, Mining(), 7, np.random.default_rng(0))
    assert odds[rows].tolist() == list(range(60, 80))
    few = mine(lambda rows: logits[rows], 80, Mining(pool=16), 7, np.random.default_rng(0))
    assert len(set(few)) == 4


def test_the_attack_climbs_the_background_loss_to_a_corner_of_its_box():
    torch.manual_seed(0)
    weight, images = torch.randn(12, 2), torch.rand(50, 3, 2, 2)
    moved = perturb(lambda x: x.flatten(1) @ weight, images, Attack(steps=8))
    images.requires_grad_()
    cross_entropy(images.flatten(1) @ weight, torch.ones(50, dtype=torch.long)).backward()
    torch.testing.assert_close(moved, (images + 8 / 255 * images.grad.sign()).clamp(0, 1))


@pytest.mark.parametrize("name", READY)
def test_ready_recipes_hold_the_published_schedules(tmp_path, cli, monkeypatch, name):
    monkeypatch.setenv("OODLAKE_DATA", str(tmp_path))
    assert cli("train", tmp_path / "r.toml", "--init", name).status == 0
    recipe = read_recipe(tmp_path / "r.toml")
    data, objective = name.split("-")
    assert (recipe.objective, recipe.data.manifest) == (objective, f"{data}-train")
    mined = (100, 0.1, 64, 128, 1e-4, (50, 75, 90))
    published = {"energy": (10, 0.001, 128, 256, 5e-4, None), "ntom": mined, "atom": mined}
    keys = "epochs learning_rate batch_size outlier_batch_size weight_decay milestones"
    found = tuple(getattr(recipe, key) for key in keys.split())
    assert found == published.get(objective, (100, 0.1, 128, 256, 5e-4, None))


def test_init_refuses_an_unknown_name_and_an_existing_file(tmp_path, cli):
    assert "cifar10-oe" in cli("train", tmp_path / "r.toml", "--init", "cifar10-eo").err
    (tmp_path / "r.toml").write_text("mine")
    assert cli("train", tmp_path / "r.toml", "--init", "cifar10-oe").status == 2
    assert (tmp_path / "r.toml").read_text() == "mine"
