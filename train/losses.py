"""The training losses, for `oodlake train` and for loops of your own.

Each takes raw logits. The in-distribution part and the outlier part of a batch are averaged apart,
so `weight` is the λ = p(o)/p(i) of Bitterwolf et al. (2022) whatever their sizes. Send both parts
through the network together, or batch norm tells them apart by their statistics.
"""

from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from oodlake.errors import ArrayError


def plain_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy of K columns."""
    return cross_entropy(logits, labels)


def oe_loss(logits: Tensor, labels: Tensor, outlier_logits: Tensor, weight: float = 1.0) -> Tensor:
    """Outlier exposure (Hendrycks et al., 2019): outliers are pulled to the uniform prediction."""
    _check(logits, outlier_logits)
    to_uniform = outlier_logits.logsumexp(1) - outlier_logits.mean(1)
    return cross_entropy(logits, labels) + weight * to_uniform.mean()


def background_loss(
    logits: Tensor, labels: Tensor, outlier_logits: Tensor, weight: float = 1.0
) -> Tensor:
    """K + 1 columns, of which the last is the outliers' class. NTOM and ATOM use it too."""
    _check(logits, outlier_logits)
    to_background = -outlier_logits.log_softmax(1)[:, -1]
    return cross_entropy(logits, labels) + weight * to_background.mean()


def discriminator_loss(logits: Tensor, outlier_logits: Tensor, weight: float = 1.0) -> Tensor:
    """One column, the log-odds that an image is in-distribution."""
    _check(logits, outlier_logits)
    if logits.shape[1] != 1:
        raise ArrayError(f"A discriminator has one column of logits, not {logits.shape[1]}.")
    return softplus(-logits).mean() + weight * softplus(outlier_logits).mean()


def shared_loss(
    logits: Tensor, labels: Tensor, outlier_logits: Tensor, weight: float = 1.0
) -> Tensor:
    """K class columns, which see no outliers, and a discriminator in the last column."""
    _check(logits, outlier_logits)
    in_or_out = discriminator_loss(logits[:, -1:], outlier_logits[:, -1:], weight)
    return cross_entropy(logits[:, :-1], labels) + in_or_out


def energy_loss(
    logits: Tensor,
    labels: Tensor,
    outlier_logits: Tensor,
    weight: float = 0.1,
    margins: tuple[float, float] = (-25.0, -7.0),
) -> Tensor:
    """Energy-bounded learning (Liu et al., 2020), with the energy −logsumexp(z).

    Squared hinges keep it under `margins[0]` in-distribution and over `margins[1]` on outliers.
    `weight` scales both.
    """
    _check(logits, outlier_logits)
    too_high = (-logits.logsumexp(1) - margins[0]).relu()
    too_low = (margins[1] + outlier_logits.logsumexp(1)).relu()
    hinges = too_high.square().mean() + too_low.square().mean()
    return cross_entropy(logits, labels) + weight * hinges


def _check(logits: Tensor, outlier_logits: Tensor) -> None:
    shapes = f"{tuple(logits.shape)} and {tuple(outlier_logits.shape)}"
    if logits.ndim != 2 or logits.shape[1:] != outlier_logits.shape[1:]:
        raise ArrayError(f"Both logits must be (rows, columns) with equal columns, not {shapes}.")
    if not len(logits) or not len(outlier_logits):  # the mean of nothing is NaN
        raise ArrayError(f"A batch needs in-distribution rows and outlier rows, not {shapes}.")
