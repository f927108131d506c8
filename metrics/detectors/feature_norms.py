"""Norms of the features h, and of the last layer's gradient, which has a closed form in h and p."""

from dataclasses import dataclass

import numpy as np

from oodlake.metrics.detectors.base import Detector
from oodlake.metrics.detectors.parameters import Positive
from oodlake.metrics.detectors.rows import Rows


def l1_norm(rows: Rows) -> np.ndarray:
    return rows.feature_norms[0]


@dataclass(frozen=True)
class FeatureNorm(Detector):
    """‖h‖₁."""

    name = "feature_norm"
    paper = "Xia, Bouganis 2022"
    needs = ("features",)

    def compute(self, rows: Rows) -> np.ndarray:
        return l1_norm(rows)


@dataclass(frozen=True)
class GradNorm(Detector):
    """‖h‖₁ · Σ abs(Kp - 1), with p = softmax(z / temperature)."""

    name = "gradnorm"
    paper = "Huang et al. 2021"
    needs = ("logits", "features")
    temperature: Positive = 1.0

    def compute(self, rows: Rows) -> np.ndarray:
        return l1_norm(rows) * rows.softmax(self.temperature).unevenness


@dataclass(frozen=True)
class GradUncertainty(Detector):
    """(‖h‖² + 1) · ‖Kp - 1‖²."""

    name = "grad_uncertainty"
    paper = "Lee, AlRegib 2020"
    needs = ("logits", "features")

    def compute(self, rows: Rows) -> np.ndarray:
        return (rows.feature_norms[1] + 1) * rows.softmax().squared_unevenness
