"""Extraction on the CPU, with random weights and made-up photographs, so with no download."""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, transforms

import oodlake
from benchmarks.harness import Line, best_time
from oodlake.cli import main
from oodlake.extract import GuardedModel, Item, Network, add_module, forward, load_network
from oodlake.metrics.kernels import cores
from oodlake.models import Model

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TRANSFORM = transforms.Compose(
    [
        transforms.Resize(256),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
)
NORMAL = {"mean": MEAN, "std": STD}
LARGE = {"resize": 256, "crop": 224, **NORMAL}


def write_photos(
    folder: Path, count: int, size: tuple[int, int] = (500, 375), seed: int = 0
) -> list[Path]:
    """Smooth shapes under grain. At ImageNet's usual size they also take its 100 kB a file."""
    folder.mkdir(parents=True, exist_ok=True)
    grain = np.random.default_rng(seed).integers(0, 40, (size[1], size[0], 3), np.uint8)

    def write(number: int) -> Path:
        coarse = np.random.default_rng([seed, number]).integers(0, 190, (6 + seed, 8, 3), np.uint8)
        pixels = np.asarray(Image.fromarray(coarse).resize(size)).clip(0, 215) + grain
        Image.fromarray(pixels).save(file := folder / f"{number:06}.jpg", quality=92)
        return file

    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(write, range(count)))


def resnet50_study(folder: Path, count: int, precision: str = "float32") -> Path:
    """A study of `count` photographs in `folder`/images, with its weights in net.pt."""
    if not (folder / "net.pt").exists():
        write_photos(folder / "images" / "0", count)
        torch.manual_seed(0)
        net = timm.create_model("resnet50", zero_init_last=False)
        with torch.no_grad():  # statistics that keep the activations in a usual range
            for part in net.modules():
                part.momentum = None
            net(torch.randn(4, 3, 224, 224))
        torch.save(net.state_dict(), folder / "net.pt")
    model = f'source = "timm:resnet50"\ncheckpoint = "net.pt"\nprecision = "{precision}"'
    return write_study(folder, model, 1000, "resize = 256, crop = 224", "images")


def write_study(folder: Path, model: str, n_classes: int, geometry: str, path: str) -> Path:
    names = str(list(map(str, range(n_classes))))
    (folder / "study.toml").write_text(
        f'detectors = ["max_logit"]\n[models.net]\n{model}\nclass_names = {names}\n'
        f"preprocess = {{{geometry}, mean = {MEAN}, std = {STD}}}\n"
        f'[datasets.val]\nrole = "id"\npath = "{path}"\n'
    )
    return folder / "study.toml"


def time_extract(study: Path, device: str) -> tuple[float, np.ndarray]:
    """The seconds of `oodlake extract` into a new store, and each image's top logit."""
    store = tempfile.mkdtemp(dir=study.parent) + "/store"
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        start = time.perf_counter()
        assert main(["extract", str(study), "--store", store, "--device", device]) == 0
        seconds = time.perf_counter() - start
        scores = oodlake.run(study, store=store).scores.sort("row").collect()["score"]
    return seconds, scores.to_numpy()


def time_plain_loop(
    folder: Path, device: str, workers: int, batch: int = 64, dtype: torch.dtype | None = None
) -> tuple[float, np.ndarray]:
    """The usual timm and DataLoader loop, from loading the weights to saving the arrays."""
    start = time.perf_counter()
    net = timm.create_model("resnet50")
    net.load_state_dict(torch.load(folder / "net.pt"))
    net.eval().to(device)
    images = datasets.ImageFolder(folder / "images", TRANSFORM)
    features, logits = [], []
    with torch.inference_mode(), torch.autocast(device, dtype, enabled=dtype is not None):
        for x, _ in DataLoader(images, batch, num_workers=workers, pin_memory=device != "cpu"):
            h = net.forward_head(net.forward_features(x.to(device, non_blocking=True)), True)
            features.append(h.float().cpu())
            logits.append(net.fc(h).float().cpu())
    np.savez(folder / "plain.npz", features=torch.cat(features), logits=torch.cat(logits))
    return time.perf_counter() - start, torch.cat(logits).amax(1).numpy()


def against_the_plain_loop(folder: Path) -> Iterator[Line]:
    ours, found = time_extract(resnet50_study(folder, 256), "cpu")
    theirs, expected = time_plain_loop(folder, "cpu", workers=min(cores(), 4))
    np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())
    yield Line(
        "CPU extraction, ResNet-50, 256 JPEGs to store", ours, theirs, "timm + DataLoader", 2
    )


def bare_forward(module: nn.Module, count: int, side: int) -> float:
    """The untouched module on tensors that are ready, in batches of a good size."""
    rows = min(count, 8 if side > 64 else 256)
    x = torch.randn(rows, 3, side, side)
    with torch.inference_mode():
        return best_time(lambda: module(x), budget=1) * count / rows


def time_forward(network: Network, images: list[bytes]) -> float:
    items = [Item(row, image, (0,)) for row, image in enumerate(images)]
    list(forward([network], items[:1], device="cpu"))
    return best_time(lambda: list(forward([network], items, device="cpu")), budget=1)


def limit(work: str, ours: float, other: float, name: str = "the bare forward pass") -> Line:
    return Line(work, ours, other, name, 3, is_limit=True)


def tiny_net(num_classes: int = 10) -> nn.Module:
    layers = [nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3, 2)]
    head = [nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, num_classes)]
    return nn.Sequential(*layers, *head).eval()


def each_source(folder: Path) -> Iterator[Line]:
    import open_clip
    import transformers

    config = transformers.ResNetConfig(
        layer_type="basic", hidden_sizes=[64, 128, 256, 512], depths=[2] * 4
    )
    transformers.ResNetForImageClassification(config).save_pretrained(folder / "resnet")
    torch.save(open_clip.create_model("ViT-S-32").state_dict(), folder / "clip.pt")
    fresh = {"args": {"pretrained": False}}
    sources = {
        "timm:vit_small_patch16_224": fresh,
        "torchvision:resnet18": fresh,
        "transformers:resnet": {},
        "open_clip:ViT-S-32": {"checkpoint": "clip.pt", "templates": ["a {}"]},
    }
    photos = [file.read_bytes() for file in write_photos(folder / "photos", 32)]
    for source, keys in sources.items():
        table = {"source": source, "class_names": ["a", "b"], "preprocess": LARGE, **keys}
        network = load_network(Model.parse(table, source, folder), folder)
        bare = bare_forward(network.program.tapped.module, len(photos), 224)
        yield limit(f"{source}, 32 JPEGs", time_forward(network, photos), bare)


def on_every_core(work: Callable[[Path], object], files: list[Path]) -> float:
    """The better of a loop and a thread pool, since small files are bound by the GIL."""
    with ThreadPoolExecutor(cores()) as pool:
        return min(best_time(lambda m=m: list(m(work, files)), 2) for m in (map, pool.map))


def odd_sizes(folder: Path) -> Iterator[Line]:
    from oodlake.extract.architectures import wide_resnet

    tiny, small = f'source = "python:{__name__}:tiny_net"', "resize = 32, crop = 32"
    pixels = np.random.default_rng(0).integers(0, 256, (50_000, 32, 32, 3), np.uint8)
    np.save(folder / "many.npy", pixels)
    np.save(folder / "few.npy", pixels[:2048])
    seconds, _ = time_extract(write_study(folder, tiny, 10, small, "many.npy"), "cpu")
    bare = bare_forward(tiny_net(), len(pixels), 32)
    yield limit("a tiny net, 50,000 32-pixel arrays to store", seconds, bare)

    wide = 'source = "python:oodlake.extract.architectures:wide_resnet"'
    seconds, _ = time_extract(write_study(folder, wide, 10, small, "few.npy"), "cpu")
    bare = bare_forward(wide_resnet(10).eval(), 2048, 32)
    yield limit("WRN-40-2, 2,048 32-pixel arrays to store", seconds, bare)

    for name, count, size in (("32-pixel", 10_000, (32, 32)), ("12-megapixel", 16, (4000, 3000))):
        files = write_photos(folder / name, count, size)
        seconds, _ = time_extract(write_study(folder, tiny, 10, small, name), "cpu")
        decoding = on_every_core(lambda file: np.asarray(Image.open(file)), files)
        yield limit(f"a tiny net, {count:,} {name} JPEGs to store", seconds, decoding, "decoding")


def live_modules(folder: Path) -> Iterator[Line]:
    net, x = timm.create_model("resnet18").eval(), torch.randn(128, 3, 224, 224)
    store = oodlake.Store(folder / "store")
    seconds = best_time(lambda: add_module(store, "net", net, {"val": TensorDataset(x)}), 1)
    yield limit("add_module, ResNet-18, 128 images", seconds, bare_forward(net, len(x), 224))
    results = oodlake.evaluate(store, id="val", detectors=["energy"])
    guarded = GuardedModel(net, oodlake.export_guard(results, folder / "guard"))
    seconds = best_time(lambda: guarded(x[:1]), 20, budget=3)
    yield limit("GuardedModel, ResNet-18, one image", seconds, bare_forward(net, 1, 224))


def lines() -> Iterator[Line]:
    for part in (odd_sizes, against_the_plain_loop, each_source, live_modules):
        with tempfile.TemporaryDirectory() as folder:
            yield from part(Path(folder))
