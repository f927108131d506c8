"""The scores s1, s2 and s3, from q = p(in | x) of an outlier head and the classes' confidence c."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.base import Detector
from oodlake.metrics.detectors.numeric.softmax import Softmax
from oodlake.metrics.detectors.rows import Rows
from oodlake.metrics.kernels import kernel

#: s3's stored value where all class logits are equal, and its log-odds would be -∞.
S3_FLOOR = -1e6


@dataclass(frozen=True)
class S1(Detector):
    """Log-odds of q."""

    name = "s1"
    paper = "Bitterwolf et al. 2022"
    needs: ClassVar[tuple[str, ...]] = ("in_odds",)
    discriminator: str | None = None

    def inputs(self) -> tuple[str, ...]:
        return ("logits",) if self.discriminator else self.needs

    def companions(self) -> tuple[str, ...]:
        return (self.discriminator,) if self.discriminator else ()

    def compute(self, rows: Rows) -> np.ndarray:
        return self._in_odds(rows)

    def _in_odds(self, rows: Rows) -> np.ndarray:
        source = rows.companion(self.discriminator) if self.discriminator else rows
        if source.head.kind == "plain":
            raise DetectorError(
                f"{self.name}: the model {self.discriminator or rows.model!r} has a plain head, "
                "which gives no p(in | x). Name a background, shared or discriminator model."
            )
        extra = source["logits"][:, -1].astype(np.float64)
        return source.softmax().log_sum_exp - extra if source.head.kind == "background" else extra


@dataclass(frozen=True)
class S2(S1):
    """Log-odds of q·c, with c = max p."""

    name = "s2"
    needs = ("logits", "in_odds")

    def compute(self, rows: Rows) -> np.ndarray:
        return odds_of_both(self._in_odds(rows), rows.softmax().log_odds)


@dataclass(frozen=True)
class S3(S2):
    """Log-odds of (K·s3 - 1) / (K - 1), where s3 = q·c + (1 - q) / K."""

    name = "s3"

    def compute(self, rows: Rows) -> np.ndarray:
        return np.maximum(
            odds_of_both(self._in_odds(rows), _odds_above_chance(rows.softmax())), S3_FLOOR
        )


def _odds_above_chance(softmax: Softmax) -> np.ndarray:
    """Log-odds of (Kc - 1) / (K - 1)."""
    gaps = softmax.n_classes - 1 - softmax.rest * np.exp(-softmax.lead)  # Σ 1 - exp(z - max z)
    flat = gaps < softmax.n_classes / 16  # there the subtraction above cancels
    gaps[flat] = -np.expm1(softmax.logits[flat] - softmax.top[flat, None]).sum(axis=1)
    with np.errstate(divide="ignore"):
        return softmax.log_odds + np.log(gaps / softmax.n_classes)


@kernel()
def odds_of_both(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Log-odds of the product of two probabilities, from theirs: -lse(-u, -v, -u - v)."""
    out = np.empty(len(first))
    for i in range(len(first)):
        low, high = min(first[i], second[i]), max(first[i], second[i])
        if low == -math.inf:
            out[i] = low
        elif high >= 0:
            out[i] = low - math.log1p(math.exp(low - high) + math.exp(-high))
        else:
            out[i] = low + high - math.log1p(math.exp(low) + math.exp(high))
    return out
