"""What each training objective converges to, where the densities are known.

The formulas are those of Bitterwolf et al. (2022), section 2.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from oodlake.errors import ArrayError, suggest
from oodlake.metrics.bayes_distributions import FiniteTable, GaussianMixture, Sample

__all__ = ["HEADS", "BayesOracle", "FiniteTable", "GaussianMixture", "Sample"]

#: The objectives with a closed-form optimum, and the head of each.
HEADS = {
    "plain": "plain",
    "oe": "plain",
    "background": "background",
    "shared": "shared",
    "discriminator": "discriminator",
}
#: Stands for an infinite logit, which a store refuses. exp(−10,000) is exactly 0 in float64.
_CERTAIN = 1e4


@dataclass(frozen=True)
class BayesOracle:
    """The optimal predictions for `inliers` against the training `outliers`.

    `weight` is the λ of the losses, which stands for p(o)/p(i). The outliers' classes are ignored.
    """

    inliers: GaussianMixture | FiniteTable
    outliers: GaussianMixture | FiniteTable
    weight: float = 1.0

    def __post_init__(self) -> None:
        if type(self.inliers) is not type(self.outliers):
            raise ArrayError("inliers and outliers must be two mixtures or two tables.")
        if not 0 < self.weight < np.inf:
            raise ArrayError(f"weight must be above 0 and finite, not {self.weight}.")

    def class_probabilities(self, points: ArrayLike) -> np.ndarray:
        """p(y|x,i), of shape (points, classes). It is uniform where no inlier ever falls."""
        return np.exp(self._log_optimum(points, "plain"))

    def oe_prediction(self, points: ArrayLike) -> np.ndarray:
        """Theorem 1, the optimum of outlier exposure: p(i|x)·p(y|x,i) + (1 − p(i|x))/K."""
        return np.exp(self._log_optimum(points, "oe"))

    def s1(self, points: ArrayLike) -> np.ndarray:
        """p(i|x), the probability that a point is in-distribution."""
        return np.exp(-np.logaddexp(0, -self._log_optimum(points, "discriminator")[:, 0]))

    def s2(self, points: ArrayLike) -> np.ndarray:
        """p(i|x)·max p(y|x,i), the top class probability of a model with a background class."""
        return np.exp(self._log_optimum(points, "background")[:, :-1].max(axis=1))

    def s3(self, points: ArrayLike) -> np.ndarray:
        """s2 + (1 − s1)/K, the top class probability after outlier exposure."""
        return self.oe_prediction(points).max(axis=1)

    def logits(self, points: ArrayLike, objective: str = "shared") -> np.ndarray:
        """Finite logits that minimise an objective's expected loss, laid out as its head."""
        optimum = self._log_optimum(points, objective)
        return np.nan_to_num(optimum, posinf=_CERTAIN, neginf=-_CERTAIN)

    def _log_optimum(self, points: ArrayLike, objective: str) -> np.ndarray:
        # All in logarithms, since far from every mean the densities themselves are 0.
        if objective not in HEADS:
            raise ArrayError(
                f"The oracle has no objective {objective!r}. {suggest(objective, HEADS)}"
            )
        joint = self.inliers.log_joint(points)
        inlier = _log_sum(joint)
        log_classes = np.log(joint.shape[1])
        possible = np.broadcast_to(inlier > -np.inf, joint.shape)
        classes = np.subtract(joint, inlier, out=np.full(joint.shape, -log_classes), where=possible)
        if objective == "plain":
            return classes

        outlier = _log_sum(self.outliers.log_joint(points)) + np.log(self.weight)
        either = np.logaddexp(inlier, outlier)
        if (impossible := np.flatnonzero(either == -np.inf)).size:
            raise ArrayError(
                f"points[{impossible[0]}] has probability 0 as an inlier and as an outlier, so "
                "p(i|x) is undefined. Give the outliers some probability there."
            )
        if objective == "oe":
            return np.logaddexp(joint, outlier - log_classes) - either
        if objective == "background":
            return np.hstack([joint, outlier]) - either
        return np.hstack([classes, inlier - outlier]) if objective == "shared" else inlier - outlier


def _log_sum(log_terms: np.ndarray) -> np.ndarray:
    return np.logaddexp.reduce(log_terms, axis=1, keepdims=True)
