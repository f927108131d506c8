"""GROOD: nearest neighbours among gradients with respect to an outlier prototype."""

from dataclasses import dataclass

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.banks import Bank, slabs
from oodlake.metrics.detectors.base import Detector
from oodlake.metrics.detectors.fitting import FitSet, PerRow, State, Steps
from oodlake.metrics.detectors.moments import class_means
from oodlake.metrics.detectors.neighbours import Nearest
from oodlake.metrics.detectors.numeric.products import pack, product, product_type
from oodlake.metrics.detectors.numeric.softmax import Softmax
from oodlake.metrics.detectors.numeric.vectors import squared_norms, subtract, unit
from oodlake.metrics.detectors.rows import Rows


def _is_right(rows: Rows) -> np.ndarray:
    return rows.prediction == rows.labels


def _directions(features: np.ndarray, state: State) -> np.ndarray:
    offsets = subtract(features, state["outlier_mean"], np.empty(features.shape))
    return unit(offsets, product_type(features.shape[1]))


def _lengths(features: np.ndarray, state: State) -> np.ndarray:
    """The outlier prototype's softmax weight. It is the first, and the origin of the others."""
    offsets = subtract(features, state["outlier_mean"], np.empty(features.shape))
    squares, prototype_squares = squared_norms(offsets), state["prototype_squares"]
    dots = product(offsets, state["prototypes"])[:, : len(prototype_squares)]
    closeness = -np.sqrt(np.maximum(squares[:, None] + prototype_squares - 2 * dots, 0))
    return np.exp(closeness[:, 0] - Softmax(closeness).log_sum_exp) * np.sign(squares)


def _outlier_mean(data: FitSet) -> np.ndarray:
    total, count = np.zeros(data.width("features")), 0
    for outliers in data.held_out.get("semantic", ()):
        if not outliers.n_rows:
            continue
        if "features" not in outliers.names or outliers.width("features") != len(total):
            raise DetectorError(f"grood needs the outliers' features, {len(total)} wide.")
        for rows in outliers.blocks():
            total += rows.features.sum(axis=0, dtype=np.float64)
            count += len(rows)
    if not count:
        raise DetectorError("grood needs outliers: a semantic tune set with at least one row.")
    return total / count


@dataclass(frozen=True)
class Grood(Detector):
    """-min ‖g - g_i‖² over the correctly classified fit rows. g is the unit vector from the
    outliers' mean to h, times that mean's softmax weight among the negated distances to it and
    to every μ_k."""

    name = "grood"
    paper = "ElAraby et al. 2023"
    needs = ("features",)
    fit_needs = ("logits", "features", "labels", "outliers")

    def steps(self, data: FitSet) -> Steps[State]:
        outlier_mean = _outlier_mean(data)
        classes, right = yield [class_means(), (PerRow, _is_right, "logits", "labels")]
        if not right.any():
            raise DetectorError("grood: no fit row is classified correctly. Check the labels.")
        prototypes = np.vstack([outlier_mean, classes.present]) - outlier_mean
        state = {
            "outlier_mean": outlier_mean,
            "prototypes": pack(prototypes, np.float64),  # the distances become exponents
            "prototype_squares": squared_norms(prototypes),
        }

        def directions(rows: Rows) -> np.ndarray:
            return _directions(rows.features[_is_right(rows)], state)

        def lengths(rows: Rows) -> np.ndarray:
            return _lengths(rows.features[_is_right(rows)], state)

        reads = ("logits", "features", "labels")
        bank = yield [(Bank, directions, int(right.sum()), *reads), (PerRow, lengths, *reads)]
        return state | Nearest.state_of(*bank)

    def compute(self, rows: Rows) -> np.ndarray:
        def measure() -> np.ndarray:
            directions = _directions(rows.features, self.state)
            nearest = Nearest(1, _lengths(rows.features, self.state), self.state)
            for panels, products in slabs(directions, self.state["bank"]):
                nearest.see(panels, products)
            return -nearest.squared_distance(directions)

        return rows.whole_memo(("grood", id(self)), measure)
