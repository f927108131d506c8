"""Small networks and pictures, and a forward pass that returns whole arrays."""

import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from oodlake.extract import Batch, Item, forward, load_network
from oodlake.extract.network import adopt, blaming
from oodlake.extract.sources.base import Defaults
from oodlake.models import Model

NAMES = ("cat", "dog", "bird")
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)
PREPROCESS = {"resize": 18, "crop": 16, "mean": MEAN, "std": STD}


def small_net(num_classes=3, channels=3, seed=0):
    """In training mode, with batch norm and dropout."""
    torch.manual_seed(seed)
    net = nn.Sequential(
        nn.Conv2d(channels, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.5),
        nn.Linear(8, num_classes),
    )
    return with_statistics(net)


def with_statistics(net):
    """Fresh batch norms do nothing, which would hide a mistake in folding them."""
    for norm in net.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor in (norm.running_var, norm.weight.data):
                tensor.uniform_(0.7, 1.3)
            for tensor in (norm.running_mean, norm.bias.data):
                tensor.uniform_(-0.2, 0.2)
    return net


def load(base=Path(), **keys):
    return load_network(Model.parse({"name": "net", **keys}, "test", base), base)


def network_of(module, names=NAMES, head="plain", **keys):
    model = Model.parse({"name": "net", "preprocess": PREPROCESS, **keys}, "test")
    with blaming("net"):
        return adopt(module.eval(), Defaults(class_names=names, head=head), model, Path())


def pictures(count, size=(24, 20), seed=0):
    """Smooth uint8 arrays of shape (height, width, 3), each with a tint of its own."""
    random = np.random.default_rng(seed)
    coarse = random.random((count, 5, 5, 3)) * random.random((count, 1, 1, 3)) * 255
    return [np.array(Image.fromarray(c).resize(size[::-1])) for c in coarse.astype(np.uint8)]


def encoded(picture, format="PNG", **options):
    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def by_torchvision(images):
    """The inputs that PREPROCESS describes."""
    from torchvision import transforms as t

    transform = t.Compose([t.Resize(18), t.CenterCrop(16), t.ToTensor(), t.Normalize(MEAN, STD)])
    return torch.stack([transform(Image.fromarray(image)) for image in images])


def gathered(results, network=0):
    batches = [r for r in results if isinstance(r, Batch) and r.network == network]
    order = np.concatenate([batch.rows for batch in batches]).argsort()
    return {n: np.concatenate([b.arrays[n] for b in batches])[order] for n in batches[0].arrays}


def outputs(network, images, device="cpu", **options):
    items = [Item(row, image, (0,)) for row, image in enumerate(images)]
    return gathered(list(forward([network], items, device=device, **options)))


def assert_close(found, expected, tolerance=1e-4):
    """Relative to the largest expected value."""
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    scale = np.abs(expected).max()
    assert scale > 0
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)
