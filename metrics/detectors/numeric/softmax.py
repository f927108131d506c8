"""One pass over logits gives every sum that the softmax family of scores needs.

All of it is float64. Exponentials are taken relative to the runner-up, not the top logit, so that
the mass of the other classes never underflows and the log-odds of the top class never saturate.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import DTypeLike

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.numeric.vectors import for_kernel
from oodlake.metrics.kernels import intrinsic, kernel

_TILE = 2048  # entries exponentiated at a time: short rows then fill the vector lanes together
_LOWEST_POWER = -700.0
_LOG2_E, _LN2_HIGH, _LN2_LOW = 1.4426950408889634, 0.6931471803691238, 1.9082149292705877e-10
_ROUNDER = 1.5 * 2.0**52 + 1023  # adding it leaves a float's biased exponent in the low bits
_TAYLOR = tuple(1 / math.factorial(n) for n in range(12, -1, -1))


class Softmax:
    """Row statistics of p = softmax(z / temperature). Logits must be finite."""

    def __init__(self, logits: np.ndarray, temperature: float = 1.0) -> None:
        self.logits, self.temperature = for_kernel(logits), temperature
        self.n_classes = logits.shape[1]
        sums = np.empty((7, len(logits)))
        _summarise(self.logits, 1 / temperature, sums)
        # `lead` is the top logit's over the runner-up. With u = (z - runner-up) / temperature over
        # the other classes, `rest` is Σ exp(u), `_moment` Σ u·exp(u) and `_squares` Σ exp(2u).
        self.top, self.lead, self.rest, self._moment, self._squares = sums[:5]
        self.unevenness, self.squared_unevenness = sums[5:]  # Σ|Kp - 1| and Σ(Kp - 1)²

    @property
    def _log_total(self) -> np.ndarray:
        """Minus the logarithm of the top probability."""
        return np.log1p(self.rest * np.exp(-self.lead))

    @property
    def log_sum_exp(self) -> np.ndarray:
        """Of z / temperature."""
        return self.top / self.temperature + self._log_total

    @property
    def log_odds(self) -> np.ndarray:
        """Of the top probability."""
        self._require_two_classes()
        return self.lead - np.log(self.rest)

    @property
    def shortfall(self) -> np.ndarray:
        """How far the mean of z / temperature under p lies below the top."""
        fall = np.exp(-self.lead)
        return fall * (self.lead * self.rest - self._moment) / (1 + self.rest * fall)

    @property
    def negative_entropy(self) -> np.ndarray:
        return -self._log_total - self.shortfall

    @property
    def collision_log_odds(self) -> np.ndarray:
        """Of Σp², the chance that two draws from p agree."""
        self._require_two_classes()
        fall = np.exp(-self.lead)
        disagreement = 2 * self.rest + fall * (self.rest**2 - self._squares)
        return self.lead + np.log((1 + fall * fall * self._squares) / disagreement)

    def probabilities(self, dtype: DTypeLike) -> np.ndarray:
        out = np.empty(self.logits.shape, dtype)
        _probabilities(self.logits, 1 / self.temperature, self.top, self._log_total, out)
        return out

    def log_probabilities(self) -> np.ndarray:
        powers = self.logits - self.top[:, None]
        if self.temperature != 1:
            powers /= self.temperature
        powers -= self._log_total[:, None]
        return powers

    def _require_two_classes(self) -> None:
        if self.n_classes < 2:
            raise DetectorError(
                "A softmax over one class is always 1. Give at least two class logits, or declare "
                'a single in-distribution logit with head = "discriminator".'
            )


def top_logits(logits: np.ndarray) -> np.ndarray:
    out = np.empty(len(logits))
    _tops(for_kernel(logits), out)
    return out


_finite_kernel = partial(kernel, "nnan", "nsz", "reassoc", "contract")


@intrinsic
def _two_to_the(typing: Any, rounded: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], context.get_value_type(types.int64))
        return builder.bitcast(builder.shl(bits, bits.type(52)), arguments[0].type)

    return types.float64(types.float64), emit


@intrinsic
def _larger(typing: Any, first: Any, second: Any) -> Any:
    """max of two numbers of one type. LLVM vectorises a loop over this, but not over `max`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = arguments[0].type
        maximum = builder.module.declare_intrinsic(
            "llvm.maxnum", [kind], ir.FunctionType(kind, [kind, kind])
        )
        return builder.call(maximum, arguments, fastmath=("nnan", "nsz"))

    return first(first, first), emit


@kernel("contract")
def _exponentiate(powers: np.ndarray, out: np.ndarray, count: int) -> None:
    """exp of powers up to 0, within 2 units of the last place. libm's would not be vectorised."""
    for i in range(count):
        rounded = powers[i] * _LOG2_E + _ROUNDER
        twos = rounded - _ROUNDER
        small = powers[i] - twos * _LN2_HIGH - twos * _LN2_LOW
        series = 0.0
        for term in range(len(_TAYLOR)):
            series = series * small + _TAYLOR[term]
        out[i] = series * _two_to_the(rounded) if powers[i] > _LOWEST_POWER else 0.0


@_finite_kernel()
def _tops(logits: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(logits)):
        top = logits[i, 0]
        for k in range(logits.shape[1]):
            top = _larger(top, logits[i, k])
        out[i] = top


@_finite_kernel()
def _summarise(logits: np.ndarray, scale: float, sums: np.ndarray) -> None:
    n, classes = logits.shape
    together = max(1, _TILE // classes)
    lowest = logits.dtype.type(-np.inf)
    # A row's last entry is for -lead. The top class gets a weight of 0 and is added by hand.
    powers, weights = np.empty((together, classes + 1)), np.empty((together, classes + 1))
    for first in range(0, n, together):
        count = min(together, n - first)
        for at in range(count):
            i = first + at
            top = lowest
            for k in range(classes):
                top = _larger(top, logits[i, k])
            second, tops = lowest, np.int32(0)
            for k in range(classes):
                second = _larger(second, logits[i, k] if logits[i, k] < top else lowest)
                tops = np.int32(tops + (logits[i, k] == top))
            runner_up = np.float64(top if tops > 1 or classes == 1 else second)
            for k in range(classes):
                below_top = logits[i, k] < top
                powers[at, k] = (logits[i, k] - runner_up) * scale if below_top else _LOWEST_POWER
            powers[at, classes] = (runner_up - top) * scale
            sums[0, i], sums[1, i], sums[2, i] = top, (top - runner_up) * scale, tops
        _exponentiate(powers.ravel(), weights.ravel(), count * (classes + 1))
        for at in range(count):
            i = first + at
            at_top, fall = sums[2, i], weights[at, classes]
            rest, moment, squares = at_top - 1, 0.0, at_top - 1
            for k in range(classes):
                rest += weights[at, k]
                moment += weights[at, k] * powers[at, k]
                squares += weights[at, k] * weights[at, k]
            top_share = classes / (1 + rest * fall)
            uneven, squared = at_top * (top_share - 2), at_top * ((top_share - 1) ** 2 - 1)
            for k in range(classes):
                excess = weights[at, k] * (fall * top_share) - 1
                uneven += abs(excess)
                squared += excess * excess
            sums[2, i], sums[3, i], sums[4, i] = rest, moment, squares
            sums[5, i], sums[6, i] = max(uneven, 0.0), max(squared, 0.0)


@kernel()
def _probabilities(
    logits: np.ndarray, scale: float, tops: np.ndarray, log_totals: np.ndarray, out: np.ndarray
) -> None:
    n, classes = logits.shape
    together = max(1, _TILE // classes)
    powers, weights = np.empty((together, classes)), np.empty(together * classes)
    # Products of tinier ones are subnormal numbers, which some processors take very slowly.
    least = 1e-19 if out.itemsize == 4 else 0.0
    for first in range(0, n, together):
        count = min(together, n - first)
        for at in range(count):
            top, log_total = tops[first + at], log_totals[first + at]
            for k in range(classes):
                powers[at, k] = (logits[first + at, k] - top) * scale - log_total
        _exponentiate(powers.ravel(), weights, count * classes)
        flat = out[first:].ravel()
        for j in range(count * classes):
            flat[j] = weights[j] if weights[j] > least else 0.0
