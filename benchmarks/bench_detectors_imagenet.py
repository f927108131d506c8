"""Every detector that pytorch-ood has, at the shapes of a ResNet-50 on ImageNet."""

from collections.abc import Iterator

from benchmarks.detector_timing import Shape, against_peers
from benchmarks.harness import Line
from oodlake import list_detectors

IMAGENET = Shape(
    "ImageNet",
    classes=1000,
    width=2048,
    n_fit=20_000,
    n_test=5000,
    slow={
        "gradnorm": (32, 2),
        "grad_uncertainty": (32, 2),
        "dice": (64, 2),
        "mahalanobis": (64, 64),
        "relative_mahalanobis": (64, 64),
        "knn": (1024, 1024),
        "nnguide": (1024, 1024),
        "openmax": (1000, 1000),
    },
)


def lines() -> Iterator[Line]:
    # gmm's covariances would take 31 GiB here, in either tool.
    return against_peers(IMAGENET, set(list_detectors()) - {"gmm"})
