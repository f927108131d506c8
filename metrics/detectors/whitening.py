"""The pseudo-inverse of a covariance, as axes along which squared lengths add up to xᵀΣ⁺x."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from oodlake.metrics.detectors.fitting import FitSet, Steps
from oodlake.metrics.detectors.moments import Covariance, Means, Source, class_means
from oodlake.metrics.detectors.numeric.products import pack, product_type

# float32 errors grow with the mean variance inflation factor. Past this one, float64 takes over.
_INFLATION_LIMIT = 1e3
_ROUNDING = 64 * float(np.finfo(np.float64).eps)

About = Literal["class means", "mean", "zero"]


@dataclass(frozen=True)
class Whitening:
    centre: np.ndarray  # the fit set's mean
    axes: np.ndarray  # packed
    rank: int


def whitening(data: FitSet, source: Source, about: About) -> Steps[Whitening]:
    """Of the fit set's scatter over N, taken about its class means, its mean or zero."""
    by_class = [class_means(source)] if about == "class means" else []
    covariance, *classes = yield [(Covariance, source, False), *by_class]
    if (found := _remembered(data, covariance, about, classes)) is None:
        (covariance,) = yield [(Covariance, source, True)]
        found = _remembered(data, covariance, about, classes)
    assert found is not None
    return found


def _remembered(
    data: FitSet, covariance: Covariance, about: About, classes: list[Means]
) -> Whitening | None:
    return data.memo(("whitening", covariance, about), lambda: _whiten(covariance, about, classes))


def _whiten(covariance: Covariance, about: About, classes: list[Means]) -> Whitening | None:
    """None if the covariance is not exact and too near singular for that."""
    scatter, mean = covariance.matrix, covariance.mean
    variances = np.maximum(scatter.diagonal(), 0)
    if about == "zero":
        scatter, variances = scatter + np.outer(mean, mean), variances + mean**2
    for means in classes:
        between = (means.means - means.overall) * np.sqrt(means.counts / means.counts.sum())[
            :, None
        ]
        scatter = scatter - between.T @ between
    null = _ROUNDING * np.sqrt(variances * (variances + mean**2)).sum()

    live = np.flatnonzero(variances > null / len(mean))  # ReLU features are often dead
    if len(live) < len(mean):
        scatter = scatter[np.ix_(live, live)]
    axes = inverse_factor(scatter) if len(live) else None
    precisions = np.full(len(live), np.inf) if axes is None else np.einsum("ij,ij->j", axes, axes)
    is_hard = axes is None or (precisions * variances[live]).mean() > _INFLATION_LIMIT
    if is_hard and not covariance.is_exact:
        return None
    if axes is None or precisions.sum() * null >= 1:  # else no eigenvalue is as low as `null`
        values, vectors = np.linalg.eigh(scatter)
        axes = (vectors[:, values > null] / np.sqrt(values[values > null])).T
    if len(live) < len(mean):
        axes, on_live = np.zeros((len(axes), len(mean))), axes
        axes[:, live] = on_live
    return Whitening(mean, pack(axes, product_type(len(mean), precise=is_hard)), len(axes))


def inverse_factor(matrix: np.ndarray) -> np.ndarray | None:
    """L⁻¹ for matrix = LLᵀ, which is lower triangular. None unless it is positive definite."""
    from scipy.linalg import lapack

    factor, failed = lapack.dpotrf(matrix.T, lower=True, clean=True)
    return None if failed else lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
