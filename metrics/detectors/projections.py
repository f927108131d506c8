"""Scores from where the features lie among the fit set's directions of variation."""

from dataclasses import dataclass

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.base import Detector
from oodlake.metrics.detectors.fitting import FitSet, State, Steps
from oodlake.metrics.detectors.moments import FEATURES, UNIT_FEATURES, Covariance
from oodlake.metrics.detectors.numeric.products import pack, product, product_type
from oodlake.metrics.detectors.numeric.softmax import Softmax, top_logits
from oodlake.metrics.detectors.numeric.vectors import ratio, squared_norms
from oodlake.metrics.detectors.parameters import Count
from oodlake.metrics.detectors.rows import Rows
from oodlake.metrics.detectors.whitening import whitening


@dataclass(frozen=True)
class NeuralCollapse(Detector):
    """The share of the standardised features' norm that lies in their top `dim` principal axes
    (default: 100, or half the width if that is less); times max z with `max_logit`."""

    name = "neco"
    paper = "Ben Ammar et al. 2024"
    needs = ("features",)
    fit_needs = ("features",)
    dim: Count | None = None
    max_logit: bool = False

    def inputs(self) -> tuple[str, ...]:
        return ("logits", *self.needs) if self.max_logit else self.needs

    def steps(self, data: FitSet) -> Steps[State]:
        width = data.width("features")
        dim = self.dim or min(100, width // 2)
        if not 0 < dim < min(width, data.n_rows):
            raise DetectorError(
                f"neco: dim = {dim} must be below the width ({width:,}) and the number of fit rows "
                f"({data.n_rows:,}). Lower dim."
            )
        (covariance,) = yield [(Covariance, FEATURES, False)]
        deviations = np.sqrt(np.maximum(covariance.matrix.diagonal(), 0))
        scales = 1 / np.where(deviations > 1e-12 * np.abs(covariance.mean), deviations, 1)
        values, axes = data.memo(
            "correlations", lambda: np.linalg.eigh(covariance.matrix * np.outer(scales, scales))
        )
        principal = axes[:, -dim:][:, values[-dim:] > 1e-6]  # the others would be arbitrary
        if not principal.size:
            raise DetectorError("neco: the fit rows are all the same.")
        packed = pack(principal.T, product_type(width))
        return {"mean": covariance.mean, "scales": scales, "axes": packed}

    def compute(self, rows: Rows) -> np.ndarray:
        standard = rows.features - self.state["mean"]
        standard *= self.state["scales"]
        inside = squared_norms(product(standard, self.state["axes"]))
        share = np.sqrt(ratio(inside, squared_norms(standard)))
        return share * top_logits(rows.logits) if self.max_logit else share


@dataclass(frozen=True)
class NormalisedMaximumLikelihood(Detector):
    """-log_K Σ q / (q + (1 - q)·q^t), with q = softmax(Wĥ + b), t = s / (1 + s) and
    s = ĥᵀ(Σ ĥ_iĥ_iᵀ)⁺ĥ."""

    name = "pnml"
    paper = "Bibas et al. 2021"
    needs = ("features", "weight")
    fit_needs = ("features",)

    def steps(self, data: FitSet) -> Steps[State]:
        space = yield from whitening(data, UNIT_FEATURES, "zero")
        if not space.rank:
            raise DetectorError("pnml: the fit set's features are all zero.")
        return {"axes": space.axes, "n_rows": np.array([data.n_rows])}

    def compute(self, rows: Rows) -> np.ndarray:
        axes, bias = self.state["axes"], rows.head.class_bias
        exact = axes.dtype != rows.unit_features.dtype
        whitened = product(UNIT_FEATURES.of(rows) if exact else rows.unit_features, axes)
        leverage = squared_norms(whitened) / self.state["n_rows"]
        logits = product(rows.unit_features, rows.head.packed_weight)[:, : len(bias)] + bias
        log_q = Softmax(rows.cut(logits)).log_probabilities()
        rest = 1 - np.exp(log_q)
        log_q /= 1 + leverage[:, None]
        terms = np.exp(log_q, out=log_q)  # q^(1 - t): this form of each term cannot overflow
        rest += terms
        terms /= rest
        return -np.log(terms.sum(axis=1)) / np.log(max(terms.shape[1], 2))
