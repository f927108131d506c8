"""Extraction on a GPU, and how far each inexact choice moves the metrics. It downloads nothing.

To measure those shifts for a real model and real images, on any device:

    python -m benchmarks.bench_gpu timm:resnet18.tv_in1k ID_FOLDER OOD_FOLDER [--sample N]
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.__main__ import row
from benchmarks.bench_extraction import (
    LARGE,
    resnet50_study,
    time_extract,
    time_plain_loop,
    write_photos,
)
from benchmarks.harness import Line
from oodlake import Dataset, create_detector
from oodlake.data_manifests.images import open_images
from oodlake.extract import Item, forward, load_network
from oodlake.extract.tapping import HALF_TYPES
from oodlake.extract.tf32 import TF32
from oodlake.metrics import auroc, fpr_at_tpr
from oodlake.metrics.kernels import cores
from oodlake.models import Model

DETECTORS = ("msp", "max_logit", "energy", "gradnorm")


def speed(folder: Path, device: str, count: int) -> Iterator[Line]:
    """One GPU on each side. The plain loop gets its best number of workers."""
    for precision in ("float32", "tf32", "bfloat16"):
        study = resnet50_study(folder, count, precision)
        with TF32.on(torch.device(device), precision):
            theirs, expected = min(
                (
                    time_plain_loop(folder, device, workers, 256, HALF_TYPES.get(precision))
                    for workers in {cores(), max(1, cores() // 2)}
                ),
                key=lambda run: run[0],
            )
        ours, found = time_extract(study, "cuda:0" if device == "cuda" else device)
        tolerance = 1e-3 if precision == "float32" else 0.2
        np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())
        work = f"GPU extraction, ResNet-50, {precision}, {count:,} JPEGs to store"
        yield Line(work, ours, theirs, "timm + DataLoader", 2)


def shifts(table: dict[str, Any], known: Sequence[Any], novel: Sequence[Any]) -> Iterator[Line]:
    """The largest shift over four detectors, beside the least standard error of that metric."""
    items = [Item(at, image, (0,)) for at, image in enumerate([*known, *novel])]

    def scores(**choice: str) -> np.ndarray:
        network = load_network(Model.parse(table | choice, "The model"), Path())
        batches: Any = list(forward([network], items))
        order = np.concatenate([batch.rows for batch in batches]).argsort()
        arrays = {n: np.concatenate([b.arrays[n] for b in batches])[order] for n in network.widths}
        return np.array([create_detector(name).score(**arrays) for name in DETECTORS])

    accept, reject = np.split(np.arange(len(items)), [len(known)])

    def metrics(of: np.ndarray, accept: np.ndarray, reject: np.ndarray) -> np.ndarray:
        return 100 * np.array([[m(s[accept], s[reject]) for m in (auroc, fpr_at_tpr)] for s in of])

    exact, draw = scores(), np.random.default_rng(0).choice
    resampled = [metrics(exact, *(draw(r, len(r)) for r in (accept, reject))) for _ in range(200)]
    errors = np.std(resampled, axis=0).min(axis=0).clip(1e-9)
    precisions = ["float16", "bfloat16", *["tf32"] * torch.cuda.is_available()]
    for key, value in [*(("precision", p) for p in precisions), ("decode", "gpu")]:
        moved = metrics(scores(**{key: value}), accept, reject) - metrics(exact, accept, reject)
        for name, shift, error in zip(("AUROC", "FPR"), abs(moved).max(0), errors, strict=True):
            work = f"shift of {name} with {key} = {value}"
            yield Line(work, max(shift, 1e-9), error, "standard error", 1, True, "points")


def measure(device: str, count: int) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield from speed(folder, device, count)
        sets = (write_photos(folder / str(seed), count // 10, seed=seed) for seed in (1, 2))
        model = {"source": "timm:resnet50", "checkpoint": folder / "net.pt", "preprocess": LARGE}
        model["class_names"] = list(map(str, range(1000)))
        yield from shifts(model, *([file.read_bytes() for file in files] for files in sets))


def lines() -> Iterator[Line]:
    if torch.cuda.is_available():
        yield from measure("cuda", 20_000)
    else:
        print("There is no CUDA device, so nothing was measured.", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("source")
    parser.add_argument("folders", nargs=2)
    parser.add_argument("--sample", type=int)
    given = parser.parse_args()
    opened = (open_images(Dataset(path=path, sample=given.sample)) for path in given.folders)
    for line in shifts({"source": given.source}, *(list(s.read(range(len(s)))) for s in opened)):
        print(row(line), flush=True)
