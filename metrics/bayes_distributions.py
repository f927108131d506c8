"""Distributions whose densities are known exactly, for the Bayes oracle."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oodlake.errors import ArrayError


class Sample(NamedTuple):
    """Points and their classes."""

    points: np.ndarray
    labels: np.ndarray


class GaussianMixture:
    """Gaussians with `means` of shape (components, width).

    `covariances` is one variance, a variance for each component, or a matrix for each component.
    `weights` are equal by default. `labels` gives each component's class; by default each
    component is a class of its own.
    """

    def __init__(
        self,
        means: ArrayLike,
        covariances: ArrayLike = 1.0,
        weights: ArrayLike | None = None,
        labels: ArrayLike | None = None,
    ) -> None:
        self.means = _finite(means, "means")
        if self.means.ndim != 2 or not self.means.size:
            raise ArrayError(f"means must be (components, width), not {self.means.shape}.")
        count, width = self.means.shape
        self.weights = _shares(np.ones(count) if weights is None else weights, "weights")
        self.labels = np.arange(count) if labels is None else np.asarray(labels)
        if self.weights.shape != (count,) or self.labels.shape != (count,):
            raise ArrayError(f"weights and labels need one entry for each of the {count} means.")
        if self.labels.dtype.kind not in "iu" or self.labels.min() < 0:
            raise ArrayError("labels must be class indices, from 0.")
        self.n_classes = int(self.labels.max()) + 1
        self._roots = _cholesky_roots(_finite(covariances, "covariances"), count, width)

    def log_joint(self, points: ArrayLike) -> np.ndarray:
        """log p(x, y), of shape (points, classes)."""
        x, width = _finite(points, "points"), self.means.shape[1]
        if x.ndim != 2 or x.shape[1] != width:
            raise ArrayError(f"points must be (rows, {width}), not {x.shape}.")
        joint = np.full((self.n_classes, len(x)), -np.inf)
        components = zip(self.means, self._roots, _log(self.weights), self.labels, strict=True)
        for mean, root, log_weight, label in components:
            whitened = (x - mean) @ np.linalg.inv(root).T
            log_volume = np.log(root.diagonal()).sum() + width * np.log(2 * np.pi) / 2
            term = log_weight - log_volume - np.einsum("ij,ij->i", whitened, whitened) / 2
            np.logaddexp(joint[label], term, out=joint[label])
        return joint.T

    def sample(self, n: int, seed: int) -> Sample:
        """`n` independent points, of shape (n, width)."""
        random = np.random.default_rng(seed)
        components = random.choice(len(self.means), size=n, p=self.weights)
        points = random.standard_normal((n, self.means.shape[1]))
        for index, (mean, root) in enumerate(zip(self.means, self._roots, strict=True)):
            chosen = components == index
            points[chosen] = points[chosen] @ root.T + mean
        return Sample(points, self.labels[components])


class FiniteTable:
    """Probabilities or counts, of shape (points, classes) or (points,). A point is a row number."""

    def __init__(self, table: ArrayLike) -> None:
        shares = _shares(table, "table")
        if shares.ndim not in (1, 2):
            raise ArrayError(f"table must be (points, classes) or (points,), not {shares.shape}.")
        self.table = shares.reshape(len(shares), -1)
        self.n_classes = self.table.shape[1]

    def log_joint(self, points: ArrayLike) -> np.ndarray:
        """log p(x, y), of shape (points, classes)."""
        rows, size = np.asarray(points), len(self.table)
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or ((rows < 0) | (rows >= size)).any():
            raise ArrayError(f"points must be a vector of row numbers from 0 to {size - 1}.")
        return _log(self.table[rows])

    def sample(self, n: int, seed: int) -> Sample:
        """`n` independent row numbers."""
        cells = np.random.default_rng(seed).choice(self.table.size, size=n, p=self.table.ravel())
        return Sample(*np.divmod(cells, self.n_classes))


def _finite(values: ArrayLike, name: str) -> np.ndarray:
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError):
        raise ArrayError(f"{name} must be a rectangular array of numbers.") from None
    if not np.isfinite(array).all():
        raise ArrayError(f"{name} must be finite, with no NaN.")
    return array


def _shares(values: ArrayLike, name: str) -> np.ndarray:
    array = _finite(values, name)
    if (array < 0).any() or not array.any():
        raise ArrayError(f"{name} must have no negative entry, and at least one above 0.")
    return array / array.sum()


def _log(shares: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(shares)


def _cholesky_roots(covariances: np.ndarray, count: int, width: int) -> np.ndarray:
    if covariances.shape in ((), (count,)):
        covariances = np.broadcast_to(covariances, count)[:, None, None] * np.eye(width)
    if covariances.shape != (count, width, width):
        raise ArrayError(
            f"covariances must be a number, ({count},) or {(count, width, width)}, "
            f"not {covariances.shape}."
        )
    asymmetry = np.abs(covariances - covariances.mT).max(axis=(1, 2))
    if (asymmetry > 1e-6 * np.abs(covariances).max(axis=(1, 2))).any():
        raise ArrayError("covariances must be symmetric.")
    try:
        return np.linalg.cholesky(covariances)
    except np.linalg.LinAlgError:
        raise ArrayError("covariances must be positive definite.") from None
