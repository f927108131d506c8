"""Squared Mahalanobis distances to the class means μ_k, under one covariance for all classes."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.base import Detector
from oodlake.metrics.detectors.fitting import FitSet, State, Steps
from oodlake.metrics.detectors.moments import (
    FEATURES,
    UNIT_FEATURES,
    Covariance,
    Source,
    class_means,
)
from oodlake.metrics.detectors.numeric.products import pack, product
from oodlake.metrics.detectors.numeric.vectors import address, squared_distances, squared_norms
from oodlake.metrics.detectors.parameters import NonNegative
from oodlake.metrics.detectors.rows import Rows
from oodlake.metrics.detectors.whitening import whitening

_KEYS = ("centre", "axes", "means", "packed_means", "half_norms")


def _fit_classes(data: FitSet, name: str, source: Source) -> Steps[State]:
    space = yield from whitening(data, source, "class means")
    if not space.rank:
        raise DetectorError(
            f"{name}: the fit rows do not vary within their classes, so every distance would be 0. "
            "Fit on several images a class."
        )
    (classes,) = yield [class_means(source)]

    def state() -> State:
        means = product(classes.present, space.axes, space.centre)
        arrays = space.centre, space.axes, means, pack(means, means.dtype), squared_norms(means) / 2
        return dict(zip(_KEYS, arrays, strict=True))

    return data.memo(("class gaussians", source), state)


def _least_distance(rows: Rows, source: Source, state: State, prefix: str = "") -> np.ndarray:
    centre, axes, means, packed_means, half_norms = (state[prefix + key] for key in _KEYS)

    def measure() -> np.ndarray:
        whitened = product(source.of(rows), axes, centre)
        closeness = product(whitened, packed_means)[:, : len(means)] - half_norms
        # The product only picks the class: as a difference of large terms it would lose digits.
        return squared_distances(whitened, means, closeness.argmax(axis=1)[:, None])[:, 0]

    return rows.whole_memo(("mahalanobis", source, address(axes), address(means)), measure)


@dataclass(frozen=True)
class Mahalanobis(Detector):
    """-min_k (h - μ_k)ᵀ Σ⁺ (h - μ_k), where Σ is the within-class scatter over N."""

    name = "mahalanobis"
    paper = "Lee et al. 2018"
    needs = ("features",)
    fit_needs = ("features", "labels")
    source: ClassVar[Source] = FEATURES

    def steps(self, data: FitSet) -> Steps[State]:
        return _fit_classes(data, self.name, self.source)

    def compute(self, rows: Rows) -> np.ndarray:
        return -_least_distance(rows, self.source, self.state)


@dataclass(frozen=True)
class MahalanobisPlusPlus(Mahalanobis):
    """mahalanobis, fitted and scored on ĥ."""

    name = "mahalanobis_pp"
    paper = "Müller, Hein 2025"
    source = UNIT_FEATURES


@dataclass(frozen=True)
class RelativeMahalanobis(Mahalanobis):
    """mahalanobis plus the squared distance to the overall mean, under the overall covariance."""

    name = "relative_mahalanobis"
    paper = "Ren et al. 2021"

    def steps(self, data: FitSet) -> Steps[State]:
        classes = yield from super().steps(data)
        overall = yield from whitening(data, FEATURES, "mean")
        return {**classes, "overall_axes": overall.axes}

    def compute(self, rows: Rows) -> np.ndarray:
        whitened = product(rows.features, self.state["overall_axes"], self.state["centre"])
        return squared_norms(whitened) + super().compute(rows)


@dataclass(frozen=True)
class MultiMahalanobis(Detector):
    """The sum of mahalanobis over stored inner `layers` (default: all), times `weights`."""

    name = "multi_mahalanobis"
    paper = "Lee et al. 2018"
    needs = ("layer.*",)
    fit_needs = ("layer.*", "labels")
    layers: tuple[str, ...] = ()
    weights: tuple[NonNegative, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights and (len(self.weights) != len(self.layers) or not any(self.weights)):
            raise DetectorError(
                f"{self.name}: give one of `weights` for each of `layers`, and not all of them 0."
            )

    def inputs(self) -> tuple[str, ...]:
        fitted = (key.removesuffix("/axes") for key in self._state or () if key.endswith("/axes"))
        return tuple(f"layer.{name}" for name in self.layers) or tuple(sorted(fitted)) or self.needs

    def fit_inputs(self) -> tuple[str, ...]:
        return (*(f"layer.{name}" for name in self.layers or "*"), "labels")

    def steps(self, data: FitSet) -> Steps[State]:
        stored = sorted(name for name in data.names if name.startswith("layer."))
        sources = [Source(name) for name in (self.inputs() if self.layers else stored)]
        yield [n for source in sources for n in ((Covariance, source, False), class_means(source))]
        state: State = {}
        for source in sources:
            fitted = yield from _fit_classes(data, self.name, source)
            state |= {f"{source.name}/{key}": array for key, array in fitted.items()}
        return state

    def compute(self, rows: Rows) -> np.ndarray:
        names = self.inputs()
        total = np.zeros(len(rows))
        for name, weight in zip(names, self.weights or [1.0] * len(names), strict=True):
            total -= weight * _least_distance(rows, Source(name), self.state, f"{name}/")
        return total
