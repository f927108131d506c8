"""Training against a bare PyTorch loop over the same images in memory, with the same steps.

Our time is all of `oodlake.train.train`: building, decoding, the steps, and a save each epoch.
"""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy, pad

from benchmarks.harness import Line, best_time
from oodlake.extract.architectures import wide_resnet
from oodlake.train import train

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
#: Depth, width, inliers in a batch, steps in an epoch, and epochs.
SHAPES = ((10, 1, 16, 50, 2), (40, 2, 128, 2, 2))


def bare_loop(images: np.ndarray, labels: np.ndarray, outliers: np.ndarray, shape: tuple) -> float:
    """Outlier exposure with a flip and a crop, and no DataLoader, which would only slow it."""
    depth, width, batch, steps, epochs = shape
    net = wide_resnet(10, depth, width).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps * epochs, 1e-6)
    x, y, out = (torch.from_numpy(array) for array in (images, labels, outliers))
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(batch):
            pixels = torch.cat([x[rows], out[torch.randint(len(out), (2 * batch,))]])
            flipped = torch.rand(len(pixels)) < 0.5
            pixels[flipped] = pixels[flipped].flip(2)
            corners = torch.randint(9, (len(pixels), 2)).tolist()
            padded = zip(pad(pixels, (0, 0, 4, 4, 4, 4)), corners, strict=True)
            pixels = torch.stack([one[i : i + 32, j : j + 32] for one, (i, j) in padded])
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                z = net((pixels.to(DEVICE).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25).float()
            loss = cross_entropy(z[:batch], y[rows].to(DEVICE)) - z[batch:].log_softmax(1).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    return loss.item()


def compare(folder: Path, shape: tuple) -> Line:
    depth, width, batch, steps, epochs = shape
    random = np.random.default_rng(0)
    images, outliers = np.split(
        random.integers(0, 256, (3 * batch * steps, 32, 32, 3), np.uint8), [batch * steps]
    )
    labels = np.arange(len(images)) % 10
    np.savez(folder / "data.npz", images=images, labels=labels)
    np.save(folder / "outliers.npy", outliers)
    recipe = {
        "objective": "oe",
        "epochs": epochs,
        "learning_rate": 0.1,
        "batch_size": batch,
        "augment": {"flip": True, "pad": 4},
        "model": {
            "source": "python:oodlake.extract.architectures:wide_resnet",
            "args": {"depth": depth, "width": width},
            "preprocess": {"crop": 32, "mean": 0.5, "std": 0.25},
        },
        "data": {"path": folder / "data.npz"},
        "outliers": {"path": folder / "outliers.npy"},
    }
    outputs = (folder / f"{depth}-{number}.safetensors" for number in itertools.count())
    runs = (
        lambda: train(recipe, output=next(outputs), quiet=True),
        lambda: bare_loop(images, labels, outliers, shape),
    )
    # In turns, so that both meet the same warm caches and the same drift of the machine.
    ours, bare = np.min([[best_time(run, repeats=1) for run in runs] for _ in range(2)], axis=0)
    work = f"a training step, WRN-{depth}-{width}, {batch} + {2 * batch} images, {DEVICE}"
    count = steps * epochs
    return Line(work, ours / count, bare / count, "a bare PyTorch loop", 1.1, is_limit=True)


def lines() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as folder:
        for shape in SHAPES:
            yield compare(Path(folder), shape)
