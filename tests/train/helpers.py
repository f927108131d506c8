"""Tiny data sets and recipes."""

import json
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

WIDE_RESNET = "python:oodlake.extract.architectures:wide_resnet"
PREPROCESS = {"crop": 8, "mean": 0.5, "std": 0.25}
NET = """
from torch import nn

def net(num_classes):
    stem = [nn.Conv2d(3, 6, 3, 2), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)]
    return nn.Sequential(*stem, nn.Linear(54, num_classes))
"""


def coloured(labels, seed=0):
    """Noisy 8×8 images in which the channel `label` is bright."""
    images = np.random.default_rng(seed).integers(0, 100, (len(labels), 8, 8, 3), np.uint8)
    images[np.arange(len(labels)), :, :, labels] += 150
    return images


def tiny_recipe(folder, **changes):
    """Writes red, green and blue inliers, noise as outliers, and a factory; gives their recipe."""
    labels = np.arange(48) % 3
    np.savez(folder / "data.npz", images=coloured(labels), labels=labels)
    noise = np.random.default_rng(1).integers(0, 256, (70, 8, 8, 3), np.uint8)
    np.save(folder / "outliers.npy", noise)
    (folder / "net.py").write_text(NET)
    return {
        "objective": "oe",
        "output": str(folder / "model.safetensors"),
        "epochs": 3,
        "learning_rate": 0.05,
        "batch_size": 8,
        "augment": {"flip": True, "pad": 1},
        "model": {"source": f"python:{folder}/net.py:net", "preprocess": PREPROCESS},
        "data": {"path": str(folder / "data.npz")},
        "outliers": {"path": str(folder / "outliers.npy")},
        **changes,
    }


def write_toml(path, table):
    def pairs(table):
        return [f"{key} = {value(v)}" for key, v in table.items() if v is not None]

    def value(v):
        if isinstance(v, dict):
            return "{" + ", ".join(pairs(v)) + "}"
        return json.dumps(v)

    path.write_text("\n".join(pairs(table)))
    return path


def weights(path):
    return safetensors.torch.load(Path(path).read_bytes())


def same_weights(first, second):
    a, b = weights(first), weights(second)
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)
