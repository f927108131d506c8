"""Scores of the part of the features that lies outside the fit set's principal space."""

from dataclasses import dataclass

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.base import Detector
from oodlake.metrics.detectors.fitting import FitSet, PerRow, State, Steps
from oodlake.metrics.detectors.moments import FEATURES, Covariance
from oodlake.metrics.detectors.numeric.products import pack, product, product_type
from oodlake.metrics.detectors.numeric.softmax import top_logits
from oodlake.metrics.detectors.numeric.vectors import address, squared_norms
from oodlake.metrics.detectors.parameters import Count
from oodlake.metrics.detectors.rows import Head, Rows

# The residual's share of the second moment: below the first float32 cannot resolve it, and below
# the second it is the rounding of the features.
_FAINT, _ROUNDING = 1e-4, 1e-11


@dataclass(frozen=True, eq=False)
class ResidualSpace:
    origin: np.ndarray
    axes: np.ndarray  # packed

    @classmethod
    def of(cls, state: State) -> "ResidualSpace":
        return cls(state["origin"], state["axes"])

    @property
    def state(self) -> State:
        return {"origin": self.origin, "axes": self.axes}

    def norm(self, rows: Rows) -> np.ndarray:
        return rows.whole_memo(
            ("residual", address(self.origin), address(self.axes)),
            lambda: np.sqrt(squared_norms(product(rows.features, self.axes, self.origin))),
        )


def residual_space(data: FitSet, name: str, dim: int | None) -> Steps[ResidualSpace]:
    width = data.width("features")
    if dim is None:
        dim = 1000 if width >= 2048 else 512 if width >= 768 else width // 2
    refusal = DetectorError(
        f"{name}: dim = {dim} leaves no residual, since the fit set ({data.n_rows:,} rows of width "
        f"{width:,}) spans no more dimensions than that. Lower dim, or fit on more varied rows."
    )
    if dim >= min(width, data.n_rows):
        raise refusal
    origin = data.memo("origin", lambda: _origin(data.head))
    for exact in (False, True):
        (covariance,) = yield [(Covariance, FEATURES, exact)]
        values, axes = _spectrum(data, covariance, origin)
        residual = values[: width - dim].sum()
        is_faint = residual < _FAINT * values.sum()
        if covariance.is_exact or not is_faint:
            break
    if residual <= _ROUNDING * values.sum() + (1e-7 * np.linalg.norm(covariance.mean)) ** 2:
        raise refusal
    dtype = product_type(width, precise=is_faint)
    return data.memo(
        ("residual space", dim),
        lambda: ResidualSpace(origin, pack(_triangular(axes[:, : width - dim].T), dtype)),
    )


def _origin(head: Head) -> np.ndarray:
    """-W⁺b. Directions of W at the level of its float32 rounding count as null."""
    weight, bias = head.class_weight.astype(np.float64), head.class_bias.astype(np.float64)
    if not bias.any():
        return np.zeros(weight.shape[1])
    # With clearly independent rows, W⁺ = Wᵀ(WWᵀ)⁻¹, which is far cheaper than an SVD.
    if len(weight) < weight.shape[1]:
        gram = weight @ weight.T
        values = np.linalg.eigvalsh(gram)
        if values[0] > 1e-7 * values[-1]:
            return -np.linalg.solve(gram, bias) @ weight
    return -np.linalg.lstsq(weight, bias, rcond=float(np.finfo(np.float32).eps))[0]


def _spectrum(
    data: FitSet, covariance: Covariance, origin: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Ascending eigenvalues, and eigenvectors, of the second moment about the origin."""
    offset = covariance.mean - origin
    return data.memo(
        ("spectrum", covariance),
        lambda: np.linalg.eigh(covariance.matrix + np.outer(offset, offset)),
    )


def _triangular(axes: np.ndarray) -> np.ndarray:
    """Another orthonormal basis of the same space, whose nth row ends in n zeros to be skipped."""
    return np.fliplr(np.linalg.qr(np.fliplr(axes), mode="r"))


def top_logit(rows: Rows) -> np.ndarray:
    return top_logits(rows.logits)


@dataclass(frozen=True)
class Residual(Detector):
    """-‖r‖, where r is the part of h + W⁺b outside the top `dim` axes of its second moment."""

    name = "residual"
    paper = "Wang et al. 2022"
    needs = ("features", "weight")
    fit_needs = ("features",)
    grid = {"dim": (256, 1000)}
    dim: Count | None = None

    def steps(self, data: FitSet) -> Steps[State]:
        return (yield from residual_space(data, self.name, self.dim)).state

    def compute(self, rows: Rows) -> np.ndarray:
        return -ResidualSpace.of(self.state).norm(rows)


@dataclass(frozen=True)
class ViM(Detector):
    """lse z - α‖r‖, with r as in `residual`; α is the fit set's mean max z over its mean ‖r‖."""

    name = "vim"
    paper = "Wang et al. 2022"
    needs = ("logits", "features", "weight")
    fit_needs = ("logits", "features")
    grid = Residual.grid
    dim: Count | None = None

    def steps(self, data: FitSet) -> Steps[State]:
        space = yield from residual_space(data, self.name, self.dim)
        tops, norms = yield [(PerRow, top_logit, "logits"), (PerRow, space.norm, "features")]
        return {**space.state, "alpha": np.array([tops.mean() / norms.mean()])}

    def compute(self, rows: Rows) -> np.ndarray:
        norm = ResidualSpace.of(self.state).norm(rows)
        return rows.softmax().log_sum_exp - self.state["alpha"] * norm
