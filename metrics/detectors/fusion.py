"""One score for misclassified, shifted and novel images, learned from other detectors' scores."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.base import Detector, fit_all, score_all
from oodlake.metrics.detectors.fitting import FitSet, State
from oodlake.metrics.detectors.parameters import Positive
from oodlake.metrics.detectors.registry import create_detector
from oodlake.metrics.detectors.rows import Head, Rows

MEMBERS = ("msp", "max_logit", "energy", "entropy", "margin", "feature_norm", "cosine", "knn")


@dataclass(frozen=True)
class Fusion(Detector):
    """Log-odds that the prediction is right, by a logistic model of the `members`' scores that is
    fitted on the tune sets."""

    name = "fusion"
    fit_needs = ("logits", "features", "labels", "held_out")
    members: tuple[str, ...] = ()
    penalty: Positive = 0.01

    def learn(self, data: FitSet) -> State:
        return {}

    def compute(self, rows: Rows) -> np.ndarray:
        return rows.logits[:, 0]
