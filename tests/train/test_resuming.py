"""A run is seeded, goes on exactly after a kill, and never takes another run's files."""

import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from oodlake.errors import TrainingError
from oodlake.extract import load_network
from oodlake.models import Model
from oodlake.train import train
from oodlake.train.run_files import RunFiles
from tests.train.helpers import NET, same_weights, tiny_recipe, weights, write_toml
from tests.train.test_training import SMALL_WIDE_RESNET


def interrupt(recipe, after_saves):
    """Runs until Ctrl-C comes, just after a save."""
    save, saves = RunFiles.save, []

    def save_then_stop(*arguments):
        saves.append(save(*arguments))
        if len(saves) == after_saves:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFiles, "save", save_then_stop)
        train(recipe, save_every=0)


def test_a_killed_run_ends_with_the_same_bits(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    recipe = tiny_recipe(tmp_path, objective="atom", epochs=15, save_every=0)
    file, folder = write_toml(tmp_path / "r.toml", recipe), Path(f"{recipe['output']}.resume")
    with subprocess.Popen([sys.executable, "-m", "oodlake", "train", file, "--quiet"]) as job:
        while job.poll() is None and not (folder / "state.safetensors").exists():
            time.sleep(0.005)
        time.sleep(0.05)
        job.kill()
    assert job.returncode == -signal.SIGKILL and not Path(recipe["output"]).exists()

    run = cli("train", write_toml(file, {**recipe, "save_every": 600}))
    assert run.status == 0 and "Resuming at step" in run.err
    straight = train(recipe, output=tmp_path / "straight.safetensors", save_every=600)
    assert Path(straight).read_bytes() == Path(recipe["output"]).read_bytes()
    assert not folder.exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"objective": "ntom", "model": SMALL_WIDE_RESNET, "milestones": [1], "epochs": 2},
        {"optimizer": "adamw", "warmup_epochs": 1.5, "augment": {"autoaugment": "cifar10"}},
        {"objective": "shared", "precision": "float16"},
        {"objective": "plain", "precision": "bfloat16"},
    ],
)
@pytest.mark.parametrize("step", [6, 8])
def test_a_run_resumes_between_epochs_and_within_one(tmp_path, capsys, changes, step):
    recipe = tiny_recipe(tmp_path, **changes)
    interrupt(recipe, step)
    resumed = train(recipe)
    assert f"Resuming at step {step} " in capsys.readouterr().err
    assert same_weights(resumed, train(recipe, output=tmp_path / "straight.safetensors"))


def test_only_the_seed_decides_and_the_callers_generator_is_left_alone(tmp_path):
    recipe = tiny_recipe(tmp_path, epochs=1, augment={"pad": 1, "autoaugment": "svhn"})
    before = torch.get_rng_state()
    first = train(recipe)
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(99)
    assert same_weights(first, train(recipe, output=tmp_path / "same.safetensors", workers=1))
    assert not same_weights(first, train(recipe, output=tmp_path / "other.safetensors", seed=1))


def change_a_pixel(folder):
    noise = np.load(folder / "outliers.npy")
    noise[-1, 0, 0, 0] ^= 1
    np.save(folder / "outliers.npy", noise)


def change_the_labels(folder):
    arrays = dict(np.load(folder / "data.npz"))
    np.savez(folder / "data.npz", images=arrays["images"], labels=arrays["labels"][::-1])


def change_the_code(folder):
    (folder / "net.py").write_text(NET.replace("ReLU", "GELU"))


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda folder: {"learning_rate": 0.01}, "learning_rate"),
        (change_a_pixel, r"\[outliers\]"),
        (change_the_labels, "labels"),
        (change_the_code, "model code"),
    ],
)
def test_another_runs_files_are_neither_resumed_nor_overwritten(tmp_path, finished, change, named):
    recipe = tiny_recipe(tmp_path, epochs=1)
    train(recipe) if finished else interrupt(recipe, 2)
    files = {file: file.read_bytes() for file in tmp_path.rglob("*.safetensors") if file.is_file()}
    recipe |= change(tmp_path) or {}
    with pytest.raises(TrainingError, match=f"differs in: .*{named}"):
        train(recipe)
    assert files and all(file.read_bytes() == content for file, content in files.items())
    fresh = train(recipe, output=tmp_path / "fresh.safetensors")
    assert same_weights(train(recipe, overwrite=True), fresh)


def test_a_finished_run_is_recognised_after_a_move(tmp_path, cli):
    (tmp_path / "here").mkdir()
    relative = {"data": {"path": "data.npz"}, "outliers": {"path": "outliers.npy"}, "output": None}
    recipe = tiny_recipe(tmp_path / "here", epochs=1, model=SMALL_WIDE_RESNET, **relative)
    assert cli("train", write_toml(tmp_path / "here/r.toml", recipe)).status == 0
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    run = cli("train", tmp_path / "there/r.toml")
    assert run.status == 0 and "already trained" in run.err and "epoch" not in run.err


def test_a_foreign_file_and_a_damaged_state_are_left_alone(tmp_path):
    recipe = tiny_recipe(tmp_path)
    interrupt(recipe, 2)
    state = Path(f"{recipe['output']}.resume/state.safetensors")
    state.write_bytes(state.read_bytes()[:-9])
    with pytest.raises(TrainingError, match=r"state\.safetensors is damaged"):
        train(recipe)
    Path(recipe["output"]).write_text("precious")
    with pytest.raises(TrainingError, match=r"model\.safetensors is damaged, or is not"):
        train(recipe)
    assert Path(recipe["output"]).read_text() == "precious"


def test_a_nan_loss_stops_the_run_and_leaves_the_last_good_checkpoint(tmp_path, cli):
    recipe = tiny_recipe(tmp_path, epochs=5)
    (tmp_path / "net.py").write_text(
        NET.replace("*stem,", "*stem, Fuse(),")
        + "class Fuse(nn.Module):\n"
        + "    steps = 0\n"
        + "    def forward(self, x):\n"
        + "        self.steps += self.training\n"
        + "        return x * float('nan') if self.steps > 14 else x\n"
    )
    run = cli("train", write_toml(tmp_path / "r.toml", recipe), "--quiet")
    last = f"{recipe['output']}.resume/last.safetensors"
    assert run.status == 2 and "NaN" in run.err and f"from step 12, is {last}" in run.err
    assert not Path(recipe["output"]).exists()
    assert all(tensor.isfinite().all() for tensor in weights(last).values())
    model = Model(name="m", checkpoint=last, source=recipe["model"]["source"])
    assert load_network(model, tmp_path).class_names == ("0", "1", "2")


def test_weights_that_the_last_step_ruined_are_not_written(tmp_path):
    recipe = tiny_recipe(tmp_path, epochs=1, batch_size=48, learning_rate=1e35)
    with pytest.raises(TrainingError, match="No checkpoint was written"):
        train(recipe)
    assert not list(tmp_path.glob("model.safetensors*"))
