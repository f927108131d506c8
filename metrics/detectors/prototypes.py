"""Scores that compare the features h with one vector a class: its mean, or its row w_k of W."""

from dataclasses import dataclass

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.base import Detector
from oodlake.metrics.detectors.fitting import FitSet, State, Steps
from oodlake.metrics.detectors.moments import FEATURES, Means, class_means
from oodlake.metrics.detectors.numeric.products import pack, product, product_type
from oodlake.metrics.detectors.numeric.softmax import Softmax, top_logits
from oodlake.metrics.detectors.numeric.vectors import address, against, for_kernel, ratio, unit
from oodlake.metrics.detectors.parameters import NonNegative, Positive
from oodlake.metrics.detectors.rows import Rows
from oodlake.metrics.kernels import kernel

_TABLE_ROWS = 1024


def _directions(vectors: np.ndarray) -> np.ndarray:
    dtype = product_type(vectors.shape[1])
    return pack(unit(vectors, dtype), dtype)


def _cosines(rows: Rows, directions: np.ndarray, count: int) -> np.ndarray:
    return rows.whole_memo(
        ("cosines", address(directions)), lambda: product(rows.unit_features, directions)[:, :count]
    )


@dataclass(frozen=True)
class Cosine(Detector):
    """max_k cos(h, μ_k)."""

    name = "cosine"
    paper = "Techapanurak et al. 2020"
    needs = ("features",)
    fit_needs = ("features", "labels")

    def steps(self, data: FitSet) -> Steps[State]:
        (classes,) = yield [class_means()]
        directions = data.memo("class directions", lambda: _directions(classes.present))
        return {"directions": directions, "classes": np.flatnonzero(classes.counts)}

    def compute(self, rows: Rows) -> np.ndarray:
        return top_logits(self._cosines(rows))

    def _cosines(self, rows: Rows) -> np.ndarray:
        return _cosines(rows, self.state["directions"], len(self.state["classes"]))


@dataclass(frozen=True)
class RelativeCosine(Cosine):
    """Log-odds of max softmax(cos(h, μ_k) / temperature)."""

    name = "rcos"
    paper = "Bitterwolf et al. 2023"
    temperature: Positive = 1.0

    def steps(self, data: FitSet) -> Steps[State]:
        state = yield from super().steps(data)
        if len(state["classes"]) < 2:
            raise DetectorError("rcos needs fit rows of at least two classes.")
        return state

    def compute(self, rows: Rows) -> np.ndarray:
        return Softmax(self._cosines(rows), self.temperature).log_odds


@dataclass(frozen=True)
class ConceptMatching(Detector):
    """rcos with w_k for μ_k. In a CLIP model those are the classes' text embeddings."""

    name = "mcm"
    paper = "Ming et al. 2022"
    needs = ("features", "weight")
    grid = {"temperature": (0.01, 1.0, 10.0)}
    temperature: Positive = 1.0

    def compute(self, rows: Rows) -> np.ndarray:
        weight = rows.head.class_weight
        directions = rows.head.memo("directions", lambda: _directions(weight))
        return Softmax(rows.cut(_cosines(rows, directions, len(weight))), self.temperature).log_odds


def _label_and_verdict(rows: Rows) -> np.ndarray:
    return 2 * rows.labels + (rows.prediction == rows.labels)


@dataclass(frozen=True)
class Hopfield(Detector):
    """hᵀm_ŷ, where m_k is the mean of the correctly classified fit rows of class k."""

    name = "she"
    paper = "Zhang et al. 2023"
    needs = ("logits", "features")
    fit_needs = ("logits", "features", "labels")

    def steps(self, data: FitSet) -> Steps[State]:
        (groups,) = yield [(Means, FEATURES, _label_and_verdict, "logits", "labels")]
        patterns = np.tile(groups.overall, (data.n_classes, 1))  # for a class without rows
        for verdict in (0, 1):  # a class's wrong rows serve only if it has no right ones
            labels = np.flatnonzero(groups.counts[verdict::2])
            patterns[labels] = groups.means[2 * labels + verdict]
        return {"patterns": patterns}

    def compute(self, rows: Rows) -> np.ndarray:
        patterns = self.state["patterns"]
        return against(rows.features, np.zeros(patterns.shape[1]), patterns, rows.prediction)[0]


def _against_predicted_weight(rows: Rows, mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """w_ŷᵀ(h - μ) and ‖h - μ‖."""
    weight = rows.head.memo("contiguous", lambda: for_kernel(rows.head.class_weight))
    dots, squares = rows.memo(
        ("against weight", address(mean)),
        lambda: against(rows.features, mean, weight, rows.prediction),
    )
    return dots, np.sqrt(squares)


@dataclass(frozen=True)
class NeuralCollapseInspired(Detector):
    """w_ŷᵀ(h - μ) / ‖h - μ‖ + alpha·‖h‖₁."""

    name = "nci"
    paper = "Liu, Qin 2025"
    needs = ("logits", "features", "weight")
    fit_needs = ("features",)
    grid = {"alpha": (0.0, 1e-4, 1e-3, 1e-2, 1e-1)}
    alpha: NonNegative = 0.0

    def steps(self, data: FitSet) -> Steps[State]:
        (rows,) = yield [(Means, FEATURES)]
        return {"mean": rows.overall}

    def compute(self, rows: Rows) -> np.ndarray:
        proximity = ratio(*_against_predicted_weight(rows, self.state["mean"]))
        return proximity + self.alpha * rows.feature_norms[0] if self.alpha else proximity


@dataclass(frozen=True)
class BoundaryDistance(Detector):
    """The mean over k ≠ ŷ of (z_ŷ - z_k) / ‖w_ŷ - w_k‖, divided by ‖h - μ‖."""

    name = "fdbd"
    paper = "Liu, Qin 2024"
    needs = ("logits", "features", "weight")
    fit_needs = ("features",)

    def steps(self, data: FitSet) -> Steps[State]:
        (rows,) = yield [(Means, FEATURES)]
        weight = data.head.class_weight.astype(np.float64)
        squares = np.einsum("kd,kd->k", weight, weight)
        table = data.scratch((len(weight), len(weight)), np.float32)
        for start in range(0, len(weight), _TABLE_ROWS):
            part = slice(start, start + _TABLE_ROWS)
            sizes = squares[part, None] + squares
            gaps = sizes - 2 * (weight[part] @ weight.T)
            gaps[gaps <= 1e-13 * sizes] = np.inf  # equal rows have no boundary between them
            table[part] = 1 / np.sqrt(gaps)
        return {"mean": rows.overall, "inverse_gaps": table}

    def compute(self, rows: Rows) -> np.ndarray:
        table, choice = self.state["inverse_gaps"], rows.prediction
        if rows.classes is not None:
            table, choice = table[np.ix_(choice, rows.classes)], np.arange(len(choice))
        total = _weighted_leads(rows.logits, top_logits(rows.logits), for_kernel(table), choice)
        distance = _against_predicted_weight(rows, self.state["mean"])[1]
        return total / (max(rows.logits.shape[1] - 1, 1) * np.maximum(distance, 1e-8))


@kernel("reassoc", "contract")
def _weighted_leads(
    logits: np.ndarray, tops: np.ndarray, table: np.ndarray, choice: np.ndarray
) -> np.ndarray:
    out = np.empty(len(logits))
    for i in range(len(logits)):
        total = 0.0
        for k in range(logits.shape[1]):
            total += (tops[i] - logits[i, k]) * table[choice[i], k]
        out[i] = total
    return out
