"""Outlier mining and the attack of NTOM and ATOM (Chen et al., 2021).

`predict` gives the logits of a background head, in evaluation mode.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from oodlake.train.recipe import Attack, Mining


def mine(
    predict: Callable[[np.ndarray], Tensor],
    n_outliers: int,
    mining: Mining,
    batch_size: int,
    random: np.random.Generator,
) -> np.ndarray:
    """The rows to train on for an epoch. `predict` gives the logits of some rows."""
    pool = np.sort(random.choice(n_outliers, min(mining.pool, n_outliers), replace=False))
    with torch.no_grad():
        odds = torch.cat(
            [
                _background_log_odds(predict(pool[start : start + batch_size]))
                for start in range(0, len(pool), batch_size)
            ]
        )
    hardest_first = pool[np.argsort(odds.cpu().numpy(), kind="stable")]
    start = int(mining.quantile * len(pool))
    return hardest_first[start : start + max(1, round(mining.keep * len(pool)))]


def perturb(predict: Callable[[Tensor], Tensor], images: Tensor, attack: Attack) -> Tensor:
    """Moves outliers, whose pixels run from 0 to 1, away from the background class."""
    low, high = (images - attack.epsilon).clamp(min=0), (images + attack.epsilon).clamp(max=1)
    noise = torch.empty_like(images).uniform_(-attack.epsilon, attack.epsilon)
    moved = (images + noise).clamp(low, high)
    for _ in range(attack.steps):
        moved.requires_grad_()
        (slope,) = torch.autograd.grad(_background_log_odds(predict(moved)).sum(), moved)
        moved = (moved.detach() - attack.step_size * slope.sign()).clamp(low, high)
    return moved


def _background_log_odds(logits: Tensor) -> Tensor:
    """Falls as the cross-entropy to the background class rises, but never saturates."""
    return logits[:, -1] - logits[:, :-1].logsumexp(1)
