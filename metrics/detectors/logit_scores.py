"""Scores of the class logits z alone, with p = softmax(z). Probabilities are kept as log-odds."""

from dataclasses import dataclass, field

import numpy as np

from oodlake.metrics.detectors.base import Detector
from oodlake.metrics.detectors.numeric.softmax import Softmax, top_logits
from oodlake.metrics.detectors.parameters import Count, Positive
from oodlake.metrics.detectors.rows import Rows


@dataclass(frozen=True)
class MaxSoftmax(Detector):
    """Log-odds of max softmax(z / temperature)."""

    name = "msp"
    paper = "Hendrycks, Gimpel 2017"
    temperature: Positive = 1.0

    def compute(self, rows: Rows) -> np.ndarray:
        return rows.softmax(self.temperature).log_odds


@dataclass(frozen=True)
class MaxLogit(Detector):
    """max z."""

    name = "max_logit"
    paper = "Hendrycks et al. 2022"

    def compute(self, rows: Rows) -> np.ndarray:
        return top_logits(rows.logits)


@dataclass(frozen=True)
class Energy(Detector):
    """temperature · lse(z / temperature)."""

    name = "energy"
    paper = "Liu et al. 2020"
    grid = {"temperature": (0.5, 1.0, 2.0)}
    temperature: Positive = 1.0

    def compute(self, rows: Rows) -> np.ndarray:
        return self.temperature * rows.softmax(self.temperature).log_sum_exp


@dataclass(frozen=True)
class Entropy(Detector):
    """Σ p log p."""

    name = "entropy"
    paper = "Chan et al. 2021"

    def compute(self, rows: Rows) -> np.ndarray:
        return rows.softmax().negative_entropy


@dataclass(frozen=True)
class Margin(Detector):
    """The top logit minus the runner-up."""

    name = "margin"

    def compute(self, rows: Rows) -> np.ndarray:
        return rows.softmax().lead


@dataclass(frozen=True)
class Doctor(Detector):
    """Log-odds of Σ p²."""

    name = "doctor"
    paper = "Granese et al. 2021"

    def compute(self, rows: Rows) -> np.ndarray:
        return rows.softmax().collision_log_odds


@dataclass(frozen=True)
class GeneralisedEntropy(Detector):
    """-Σ (p(1 - p))^gamma over the m largest p."""

    name = "gen"
    paper = "Liu et al. 2023"
    grid = {"gamma": (0.01, 0.1, 0.5, 1.0, 2.0, 5.0, 10.0), "m": (10, 50, 100, 200, 500, 1000)}
    gamma: Positive = 0.1
    m: Count = 100

    def compute(self, rows: Rows) -> np.ndarray:
        softmax = rows.softmax()
        ascending = rows.memo("sorted logits", lambda: np.sort(rows.logits, axis=1))
        log_p = ascending[:, -self.m : -1] - softmax.log_sum_exp[:, None]
        others = np.exp(self.gamma * (log_p + np.log1p(-np.exp(log_p)))).sum(axis=1)
        odds = np.abs(softmax.log_odds)  # 1 - p of the top class would round to 0
        return -others - np.exp(-self.gamma * (odds + 2 * np.log1p(np.exp(-odds))))


@dataclass(frozen=True)
class Odin(Detector):
    """msp of the perturbed input's logits, at the temperature that extraction used."""

    name = "odin"
    paper = "Liang et al. 2018"
    needs = ("odin",)

    def compute(self, rows: Rows) -> np.ndarray:
        return Softmax(rows.class_columns("odin"), rows.head.odin_temperature or 1000.0).log_odds


@dataclass(frozen=True)
class Stored(Detector):
    """A score that was computed elsewhere and imported."""

    name = "stored"
    needs = ("score.NAME",)
    column: str = field(metadata={"parameter": "score"})  # `score` itself names a method

    def inputs(self) -> tuple[str, ...]:
        return (f"score.{self.column}",)

    def compute(self, rows: Rows) -> np.ndarray:
        return rows[f"score.{self.column}"][:, 0]
