"""Softmax scores that are adjusted to the fit set."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.base import Detector
from oodlake.metrics.detectors.feature_norms import l1_norm
from oodlake.metrics.detectors.fitting import (
    Batch,
    FitSet,
    PerRow,
    State,
    Statistic,
    Steps,
    require_memory,
)
from oodlake.metrics.detectors.moments import Means, Source
from oodlake.metrics.detectors.numeric.products import pack, product, product_type, unpack
from oodlake.metrics.detectors.numeric.softmax import Softmax, top_logits
from oodlake.metrics.detectors.parameters import Count
from oodlake.metrics.detectors.rows import Rows
from oodlake.metrics.detectors.subspace import ResidualSpace, residual_space

_TEMPERATURES = (1e-3, 1e3)
_TRIED_A_PASS = 7


class LossSlopes(Statistic):
    """At each temperature, the sum of E_p[z] - z_y: the log loss's slope in 1 / temperature."""

    reads = ("logits", "labels")

    def __init__(self, data: FitSet, *temperatures: float) -> None:
        self.temperatures, self.slopes = temperatures, np.zeros(len(temperatures))

    def add(self, batch: Batch) -> None:
        self.slopes += sum(batch.map(self._slopes))

    def _slopes(self, rows: Rows) -> np.ndarray:
        behind = (top_logits(rows.logits) - rows.logits[np.arange(len(rows)), rows.labels]).sum()
        shortfalls = [t * Softmax(rows.logits, t).shortfall.sum() for t in self.temperatures]
        return behind - np.array(shortfalls)


@dataclass(frozen=True)
class TemperatureScaling(Detector):
    """msp at the temperature, from 0.001 to 1000, with the least log loss on the fit set."""

    name = "temperature_scaling"
    paper = "Guo et al. 2017"
    fit_needs = ("logits", "labels")

    def steps(self, data: FitSet) -> Steps[State]:
        # The slope falls as the temperature rises. Two passes bracket its zero, and a third
        # samples the bracket so closely that a polynomial stands in for it.
        low, high = np.log(_TEMPERATURES)
        for _ in range(3):
            logs = np.linspace(low, high, _TRIED_A_PASS)
            (found,) = yield [(LossSlopes, *np.exp(logs))]
            rising = int((found.slopes > 0).sum())
            if rising in (0, len(logs)):
                return {"temperature": np.exp([high if rising else low])}
            low, high = logs[rising - 1 : rising + 1]
        curve = np.polynomial.Chebyshev.fit(logs, found.slopes, len(logs) - 1)
        fine = np.linspace(high, low, 1000)
        return {"temperature": np.exp([np.interp(0, curve(fine), fine)])}

    def compute(self, rows: Rows) -> np.ndarray:
        return rows.softmax(float(self.state["temperature"][0])).log_odds


class _Probabilities(Source):
    def of(self, rows: Rows) -> np.ndarray:
        return rows.softmax().probabilities(np.float64)


def _prediction(rows: Rows) -> np.ndarray:
    return rows.prediction


@dataclass(frozen=True)
class KLMatching(Detector):
    """-min_k KL(p ∥ d_k), where d_k is the mean p of the fit rows that are predicted as k."""

    name = "kl_matching"
    paper = "Hendrycks et al. 2022"
    fit_needs = ("logits",)

    def steps(self, data: FitSet) -> Steps[State]:
        count = data.n_classes
        what = f"kl_matching: templates for {count:,} classes"
        require_memory(16 * count**2, what, "Use another detector.")
        (templates,) = yield [(Means, _Probabilities("logits"), _prediction)]
        logs = templates.present
        np.log(np.maximum(logs, np.finfo(np.float64).tiny, out=logs), out=logs)
        return {
            "logs": pack(logs, product_type(count)),
            "classes": np.flatnonzero(templates.counts),
        }

    def compute(self, rows: Rows) -> np.ndarray:
        logs, count = self.state["logs"], len(self.state["classes"])
        if (classes := rows.classes) is not None:
            logs, count = self.memo(np.asarray(classes).tobytes(), lambda: self._cut(classes))
        softmax = rows.softmax()
        matches = product(softmax.probabilities(logs.dtype), logs)[:, :count]
        return top_logits(matches) - softmax.negative_entropy

    def _cut(self, classes: np.ndarray) -> tuple[np.ndarray, int]:
        """The templates of these classes, as distributions over them."""
        kept = np.flatnonzero(np.isin(self.state["classes"], classes))
        if not len(kept):
            raise DetectorError("kl_matching: no fit row is predicted as a class of the subset.")
        logs = unpack(self.state["logs"], kept)[:, classes]
        return pack(Softmax(logs).log_probabilities(), logs.dtype), len(kept)


@dataclass(frozen=True)
class Sirc(Detector):
    """-log(1 - max p) - softplus((a - S) / σ). S is the `secondary` score, feature_norm or
    residual; σ is its standard deviation on the fit set, and a is its mean minus 3σ."""

    name = "sirc"
    paper = "Xia, Bouganis 2022"
    needs = ("logits", "features")
    fit_needs = ("features",)
    secondary: Literal["feature_norm", "residual"] = "feature_norm"
    dim: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim is not None and self.secondary != "residual":
            raise DetectorError('sirc: dim applies only with secondary = "residual".')

    def inputs(self) -> tuple[str, ...]:
        return (*self.needs, "weight") if self.secondary == "residual" else self.needs

    def steps(self, data: FitSet) -> Steps[State]:
        state, norm = {}, l1_norm
        if self.secondary == "residual":
            space = yield from residual_space(data, self.name, self.dim)
            state, norm = space.state, space.norm
        (norms,) = yield [(PerRow, norm, "features")]
        if norms.std() <= 1e-6 * norms.mean():
            raise DetectorError(f"sirc: {self.secondary} is the same for every fit row.")
        return {**state, "spread": np.array([norms.mean(), norms.std()])}

    def compute(self, rows: Rows) -> np.ndarray:
        mean, deviation = self.state["spread"]
        if self.secondary == "residual":
            standard = (mean - ResidualSpace.of(self.state).norm(rows)) / deviation
        else:
            standard = (l1_norm(rows) - mean) / deviation
        return np.logaddexp(0, rows.softmax().log_odds) - np.logaddexp(0, -3 - standard)
