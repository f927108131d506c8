"""The energy E(x) = lse(Wx + b) after the features or the weights are clipped, pruned or scaled."""

from dataclasses import dataclass

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.base import Detector
from oodlake.metrics.detectors.fitting import FitSet, State, Steps
from oodlake.metrics.detectors.moments import FEATURES, Means
from oodlake.metrics.detectors.numeric.products import pack, product, product_type
from oodlake.metrics.detectors.numeric.softmax import Softmax
from oodlake.metrics.detectors.numeric.vectors import for_kernel, ratio
from oodlake.metrics.detectors.parameters import Fraction
from oodlake.metrics.detectors.quantiles import feature_quantiles
from oodlake.metrics.detectors.rows import Rows
from oodlake.metrics.kernels import kernel

_CLIP_GRID = (0.85, 0.9, 0.95, 0.99)
_LARGEST_POWER = 300.0  # of e^ρ. Only signed features can reach it.


def _energy(rows: Rows, products: np.ndarray, factor: np.ndarray | None = None) -> np.ndarray:
    """lse(factor · Wx + b), from the product Wx."""
    bias = rows.head.class_bias
    logits = products[:, : len(bias)]
    if factor is not None:
        logits = logits * factor[:, None]
    return Softmax(rows.cut(logits + bias)).log_sum_exp


def _times_weight(rows: Rows, features: np.ndarray) -> np.ndarray:
    return product(features, rows.head.packed_weight)


@dataclass(frozen=True)
class ReAct(Detector):
    """E(min(h, c)), where c is that percentile of all the fit set's values."""

    name = "react"
    paper = "Sun et al. 2021"
    needs = ("features", "weight")
    fit_needs = ("features",)
    grid = {"percentile": _CLIP_GRID}
    percentile: Fraction = 0.9

    def steps(self, data: FitSet) -> Steps[State]:
        (cap,) = yield from feature_quantiles(data, [self.percentile], by_column=False)
        return {"cap": cap}

    def compute(self, rows: Rows) -> np.ndarray:
        cap = self.state["cap"].astype(rows.head.packed_weight.dtype)
        return _energy(rows, _times_weight(rows, np.minimum(rows.features, cap)))


@dataclass(frozen=True)
class VariationalRectified(Detector):
    """E(h), with each feature clipped to its own two percentiles on the fit set."""

    name = "vra"
    paper = "Xu et al. 2023"
    needs = ("features", "weight")
    fit_needs = ("features",)
    grid = {"lower_percentile": (0.01, 0.05, 0.1, 0.15), "upper_percentile": _CLIP_GRID}
    lower_percentile: Fraction = 0.01
    upper_percentile: Fraction = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lower_percentile >= self.upper_percentile:
            raise DetectorError("vra: lower_percentile must be below upper_percentile.")

    def steps(self, data: FitSet) -> Steps[State]:
        shares = [self.lower_percentile, self.upper_percentile]
        return {"bounds": (yield from feature_quantiles(data, shares, by_column=True))}

    def compute(self, rows: Rows) -> np.ndarray:
        low, high = self.state["bounds"].astype(rows.head.packed_weight.dtype)
        clipped = np.maximum(rows.features, low)
        return _energy(rows, _times_weight(rows, np.minimum(clipped, high, out=clipped)))


@dataclass(frozen=True)
class Dice(Detector):
    """E(h), keeping only the weights whose W_kj·μ_j lies above that percentile of them all."""

    name = "dice"
    paper = "Sun, Li 2022"
    needs = ("features", "weight")
    fit_needs = ("features",)
    grid = {"percentile": (0.1, 0.3, 0.5, 0.7, 0.9)}
    percentile: Fraction = 0.9

    def steps(self, data: FitSet) -> Steps[State]:
        (rows,) = yield [(Means, FEATURES)]
        weight = data.head.class_weight
        contributions = weight * rows.overall
        # Whatever exceeds the interpolated quantile exceeds the value at the rank below it.
        rank = int(self.percentile * (contributions.size - 1))
        kept = contributions > np.partition(contributions.ravel(), rank)[rank]
        return {"weight": pack(weight * kept, product_type(weight.shape[1]))}

    def compute(self, rows: Rows) -> np.ndarray:
        return _energy(rows, product(rows.features, self.state["weight"]))


@dataclass(frozen=True)
class _TopFeatures(Detector):
    needs = ("features", "weight")
    grid = {"percentile": (0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95)}
    percentile: Fraction = 0.65

    def _count(self, rows: Rows) -> int:
        """k, the number of features above the percentile."""
        width = rows.features.shape[1]
        return max(width - round(self.percentile * width), 1)

    def _ascending(self, rows: Rows) -> np.ndarray:  # one sort serves every percentile
        return rows.whole_memo("sorted", lambda: for_kernel(np.sort(rows.features, axis=1)))

    def _sums(self, rows: Rows, floor: float = -np.inf) -> tuple[np.ndarray, np.ndarray]:
        """Σh and the sum of the top k, with each feature raised to the floor."""
        return _all_and_last(self._ascending(rows), self._count(rows), floor)

    def _sharpening(self, rows: Rows) -> np.ndarray:
        return np.exp(np.minimum(ratio(*self._sums(rows)), _LARGEST_POWER))

    def _pruned_product(self, rows: Rows, binary: bool) -> np.ndarray:
        def multiply() -> np.ndarray:
            pruned = np.empty_like(rows.features)
            _prune(rows.features, self._ascending(rows), self._count(rows), binary, pruned)
            return _times_weight(rows, pruned)

        return rows.whole_memo(("pruned", self._count(rows), binary), multiply)


@dataclass(frozen=True)
class AshP(_TopFeatures):
    """E(h), with all but the k features above that percentile of h set to 0."""

    name = "ash_p"
    paper = "Djurisic et al. 2023"

    def compute(self, rows: Rows) -> np.ndarray:
        return _energy(rows, self._pruned_product(rows, binary=False))


@dataclass(frozen=True)
class AshB(AshP):
    """ash_p with the kept features set to Σh / k."""

    name = "ash_b"

    def compute(self, rows: Rows) -> np.ndarray:
        level = self._sums(rows)[0] / self._count(rows)
        return _energy(rows, self._pruned_product(rows, binary=True), level)


@dataclass(frozen=True)
class AshS(AshP):
    """ash_p with the kept features times e^ρ, where ρ is Σh over their sum."""

    name = "ash_s"

    def compute(self, rows: Rows) -> np.ndarray:
        return _energy(rows, self._pruned_product(rows, binary=False), self._sharpening(rows))


@dataclass(frozen=True)
class Scale(_TopFeatures):
    """E(e^ρ·h), with ρ as in ash_s and no pruning."""

    name = "scale"
    paper = "Xu et al. 2024"

    def compute(self, rows: Rows) -> np.ndarray:
        products = rows.whole_memo("Wh", lambda: _times_weight(rows, rows.features))
        return _energy(rows, products, self._sharpening(rows))


@dataclass(frozen=True)
class LogitScaling(_TopFeatures):
    """lse(ρ²z), with ρ as in ash_s, of max(h, 0)."""

    name = "lts"
    paper = "Djurisic et al. 2025"
    needs = ("logits", "features")
    percentile: Fraction = 0.95

    def compute(self, rows: Rows) -> np.ndarray:
        factor = ratio(*self._sums(rows, floor=0.0), undefined=1.0) ** 2
        return Softmax(rows.logits * factor[:, None]).log_sum_exp


@kernel("reassoc", "nnan", "nsz")
def _all_and_last(values: np.ndarray, count: int, floor: float) -> tuple[np.ndarray, np.ndarray]:
    totals, lasts = np.empty(len(values)), np.empty(len(values))
    for i in range(len(values)):
        total = last = 0.0
        for j in range(values.shape[1]):
            value = values[i, j] if values[i, j] > floor else floor
            total += value
            last += value if j >= values.shape[1] - count else 0.0
        totals[i], lasts[i] = total, last
    return totals, lasts


@kernel()
def _prune(
    features: np.ndarray, ascending: np.ndarray, count: int, binary: bool, out: np.ndarray
) -> None:
    """Keeps each row's `count` largest, or ones in their place. Of equal ones, the first."""
    width, one, zero = features.shape[1], out.dtype.type(1), out.dtype.type(0)
    for i in range(len(features)):
        least, surplus = ascending[i, width - count], -count
        for j in range(width):
            is_kept = features[i, j] >= least
            out[i, j] = (one if binary else features[i, j]) if is_kept else zero
            surplus += is_kept
        j = width
        while surplus > 0 and (binary or least != 0):
            j -= 1
            if features[i, j] == least:
                out[i, j] = zero
                surplus -= 1
