"""A tiny study on made-up images, and made-up outputs, for tests that need either."""

from pathlib import Path

import numpy as np
from PIL import Image
from polars.testing import assert_frame_equal

CLASSES = ("cat", "dog", "bird")
NET = """
import torch
from torch import nn


def make():
    torch.manual_seed(0)
    layers = nn.AvgPool2d(4), nn.Flatten(), nn.Linear(48, 16), nn.Tanh(), nn.Linear(16, 3)
    net = nn.Sequential(*layers)
    with torch.no_grad():  # the class is the strongest colour
        net[2].weight[:3] = torch.eye(3).repeat_interleave(16, dim=1) / 8
        net[4].weight[:, :3] += 4 * torch.eye(3)
    return net
"""
STUDY = """
detectors = ["msp", "max_logit", "energy", "gradnorm", "vim"]

[models.net]
source = "python:net:make"
class_names = ["cat", "dog", "bird"]
preprocess = {resize = 16, crop = 16, interpolation = "bilinear", mean = 0.5, std = 0.25}

[datasets.train]
role = "fit"
path = "images/train"

[datasets.val]
role = "id"
path = "images/val"

[datasets.sketches]
role = "covariate"
path = "images/sketches"

[datasets.textures]
role = "semantic"
path = "images/textures"
"""


def write_images(folder, count, seed, strength=25, labelled=True):
    random = np.random.default_rng(seed)
    for number in range(count):
        pixels = random.normal(120, 30, (16, 16, 3)) + random.normal(0, 12, 3)
        pixels[..., number % 3] += strength * labelled
        file = folder / (CLASSES[number % 3] if labelled else "") / f"{seed}_{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file)


def write_study(folder: Path, count=30) -> Path:
    """Writes four sets of `count` images, net.py and study.toml."""
    write_images(folder / "images/train", count, 0)
    write_images(folder / "images/val", count, 1)
    write_images(folder / "images/sketches", count, 2, strength=10)
    write_images(folder / "images/textures", count, 3, labelled=False)
    (folder / "net.py").write_text(NET)
    (folder / "study.toml").write_text(STUDY)
    return folder / "study.toml"


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def assert_same_metrics(first, second):
    """Batches of other sizes round differently, which moves a threshold in its last digits."""
    assert_frame_equal(first.metrics, second.metrics, abs_tol=1e-4)


class Classifier:
    """A linear classifier over Gaussian classes, as arrays."""

    def __init__(self, n_classes=4, width=12, seed=0):
        self.random = np.random.default_rng(seed)
        self.weight = self.random.normal(size=(n_classes, width)).astype(np.float32)
        self.bias = self.random.normal(size=n_classes).astype(np.float32) / 4

    def outputs(self, count, signal=0.6):
        labels = np.arange(count) % len(self.weight)
        noise = self.random.normal(size=(count, self.weight.shape[1]))
        features = (np.abs(1 + signal * self.weight[labels] + noise)).astype(np.float32)
        return {
            "logits": features @ self.weight.T + self.bias,
            "features": features,
            "labels": labels,
        }

    def fill(self, store, model="net", count=200):
        """Imports train, val, shifted and novel, and their tune twins. Returns the arrays."""
        store.add_model(model, weight=self.weight, bias=self.bias)
        signals = {"val": 0.9, "shifted": 0.4, "novel": 0.0}
        signals |= {"train": 0.9, **{f"tune_{name}": s for name, s in signals.items()}}
        sets = {name: self.outputs(count, signal) for name, signal in signals.items()}
        for name, arrays in sets.items():
            store.add_outputs(model, name, **arrays)
        return sets


SETS = {"id": "val", "covariate": ["shifted"], "semantic": ["novel"], "fit": "train"}
TUNE = {"id": "tune_val", "covariate": ["tune_shifted"], "semantic": ["tune_novel"]}


def scores_of(results, detector, dataset, classes=None, model=None):
    sets = results.scored_sets(model or results.info.models[0].name, [detector])
    return next(s for s in sets if (s.dataset, s.classes) == (dataset, classes)).scores[detector]
