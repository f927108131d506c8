"""Every detector that pytorch-ood has, at the shapes of a Wide ResNet 40-2 on CIFAR-10."""

from collections.abc import Iterator

from benchmarks.detector_timing import Shape, against_peers
from benchmarks.harness import Line

CIFAR = Shape(
    "CIFAR-10",
    classes=10,
    width=128,
    n_fit=50_000,
    n_test=10_000,
    slow={
        "gradnorm": (2048, 512),
        "grad_uncertainty": (2048, 512),
        "knn": (2048, 2048),
        "nnguide": (1024, 128),
        "openmax": (300, 300),
    },
)


def lines() -> Iterator[Line]:
    return against_peers(CIFAR)
