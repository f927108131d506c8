"""One pass over logits gives every sum that the softmax family of scores needs.

Exponentials are taken relative to the runner-up, not the top logit, so that the mass of the other
classes never underflows and the log-odds of the top class never saturate. Long rows of float32
logits are summed in float32, which moves a score by less than the logits' own rounding does.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.numeric.products import product_type
from oodlake.metrics.detectors.numeric.vectors import for_kernel
from oodlake.metrics.kernels import intrinsic, kernel

_FEW_CLASSES = 32
_LANES = 128
_FAR_BELOW = -1000.0
# ln 2 in two parts, of which the first times a small integer is exact, in float32 too.
_LN2_HIGH, _LN2_LOW = 0.693359375, -0.00021219444005469057


class Softmax:
    """Row statistics of p = softmax(z / temperature). Logits must be finite."""

    def __init__(self, logits: np.ndarray, temperature: float = 1.0) -> None:
        self.logits, self.temperature = for_kernel(logits), temperature
        self.n_classes = logits.shape[1]
        sums = _sums(self.logits, 1 / temperature)
        # `lead` is the top logit's over the runner-up, and `_fall` is exp(-lead). With
        # u = (z - runner-up) / temperature over the other classes,
        # `rest` is Σ exp(u), `_moment` Σ u·exp(u) and `_squares` Σ exp(2u).
        self.top, self.lead, self._fall, self.rest, self._moment, self._squares = sums[:6]
        self.unevenness, self.squared_unevenness = sums[6:]  # Σ|Kp - 1| and Σ(Kp - 1)²

    @property
    def _log_total(self) -> np.ndarray:
        """Minus the logarithm of the top probability."""
        return np.log1p(self.rest * self._fall)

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
        fall = self._fall
        return fall * (self.lead * self.rest - self._moment) / (1 + self.rest * fall)

    @property
    def negative_entropy(self) -> np.ndarray:
        return -self._log_total - self.shortfall

    @property
    def collision_log_odds(self) -> np.ndarray:
        """Of Σp², the chance that two draws from p agree."""
        self._require_two_classes()
        fall = self._fall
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


def _sums(logits: np.ndarray, scale: float) -> np.ndarray:
    sums = np.empty((8, len(logits)))
    if logits.shape[1] <= _FEW_CLASSES:
        _across_rows(logits, scale, sums)
        return sums
    weights = np.empty(logits.shape[1], product_type(logits.shape[1], precise=logits.itemsize == 8))
    _along_rows(logits, scale, weights, sums)
    # Near the uniform prediction, the scores differ by less than float32 resolves.
    if weights.itemsize == 4 and (flat := np.flatnonzero(sums[-1] < logits.shape[1])).size:
        again = np.empty((8, flat.size))
        _along_rows(for_kernel(logits[flat]), scale, np.empty(logits.shape[1]), again)
        sums[:, flat] = again
    return sums


_finite_kernel = partial(kernel, "nnan", "nsz", "reassoc", "contract")


@intrinsic
def _exp(typing: Any, power: Any) -> Any:
    """exp of a power up to 0, within 2 units of the last place. libm's would not be vectorised.

    It is 0 where the result's square would be subnormal in float32, or itself nearly so in float64:
    some processors take those very slowly.
    """
    mantissa, bias, terms, lowest = (
        (52, 1023, 13, -700) if power.bitwidth == 64 else (23, 127, 8, -43)
    )
    rounder = 1.5 * 2.0**mantissa + bias  # adding it leaves the biased exponent in the low bits

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (x,), kind = arguments, arguments[0].type
        fused = builder.module.declare_intrinsic(
            "llvm.fmuladd", [kind], ir.FunctionType(kind, [kind] * 3)
        )

        def add_product(a: Any, b: Any, c: Any) -> Any:
            # A flag of its own keeps off the caller's, which would undo the rounding.
            return builder.call(fused, [a, b, c], fastmath=("contract",))

        rounded = add_product(x, kind(math.log2(math.e)), kind(rounder))
        twos = builder.fsub(rounded, kind(rounder), flags=("contract",))
        small = add_product(twos, kind(-_LN2_LOW), add_product(twos, kind(-_LN2_HIGH), x))
        parts = [kind(1 / math.factorial(term)) for term in range(terms)]
        while len(parts) > 1:  # Estrin's scheme: unlike Horner's, its steps can overlap
            pairs = zip(parts[1::2], parts[::2], strict=False)
            parts = [add_product(b, small, a) for b, a in pairs] + parts[len(parts) // 2 * 2 :]
            small = builder.fmul(small, small, flags=("contract",))
        bits = builder.bitcast(rounded, ir.IntType(power.bitwidth))
        two_to_the = builder.bitcast(builder.shl(bits, bits.type(mantissa)), kind)
        result = builder.fmul(parts[0], two_to_the, flags=("contract",))
        return builder.select(builder.fcmp_ordered(">", x, kind(lowest)), result, kind(0))

    return power(power), emit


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


@_finite_kernel()
def _tops(logits: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(logits)):
        top = logits[i, 0]
        for k in range(logits.shape[1]):
            top = _larger(top, logits[i, k])
        out[i] = top


@_finite_kernel()
def _along_rows(logits: np.ndarray, scale: float, weights: np.ndarray, sums: np.ndarray) -> None:
    """A row at a time, in the type of `weights`. The top classes weigh 0, and are added by hand."""
    classes, real = logits.shape[1], weights.dtype.type
    lowest, half = logits.dtype.type(-np.inf), logits.dtype.type(0.5)
    far_below = real(_FAR_BELOW)
    for i in range(len(logits)):
        top = lowest
        for k in range(classes):
            top = _larger(top, logits[i, k])
        second, tops = lowest, real(0)
        for k in range(classes):  # arithmetic, since LLVM would not vectorise a choice here
            is_top = logits.dtype.type(logits[i, k] >= top)
            second = _larger(second, -_larger(-logits[i, k], (is_top - half) * -lowest))
            tops += is_top
        runner_up = real(top if tops > 1 else second)
        rest = moment = squares = real(0)
        for k in range(classes):
            power = _larger((logits[i, k] - runner_up) * real(scale), far_below)
            weights[k] = weight = _exp(power if logits[i, k] < top else far_below)
            rest += weight
            moment += weight * power
            squares += weight * weight
        lead = (np.float64(top) - runner_up) * scale
        fall = _exp(-lead)
        top_share = classes / (1 + (rest + (tops - 1.0)) * fall)
        share = real(fall * top_share if fall > 1e-18 else 0.0)
        uneven = squared = real(0)
        for k in range(classes):
            excess = weights[k] * share - real(1)
            uneven += abs(excess)
            squared += excess * excess
        sums[0, i], sums[1, i], sums[2, i] = top, lead, fall
        sums[3, i], sums[4, i], sums[5, i] = rest + (tops - 1.0), moment, squares + (tops - 1.0)
        sums[6, i] = max(uneven + tops * (top_share - 2), 0.0)
        sums[7, i] = max(squared + tops * ((top_share - 1) ** 2 - 1), 0.0)


@kernel("nnan", "nsz", "contract")
def _across_rows(logits: np.ndarray, scale: float, sums: np.ndarray) -> None:
    """The same for rows too short to fill a vector: each lane takes a row of its own."""
    n, classes = logits.shape
    tile, own = np.zeros((classes, _LANES)), np.empty((9, _LANES))
    top, second, fall, rest = own[0], own[1], own[2], own[3]
    moment, squares, uneven, squared, top_share = own[4], own[5], own[6], own[7], own[8]
    for first in range(0, n, _LANES):
        count = min(_LANES, n - first)
        for k in range(classes):
            for r in range(count):
                tile[k, r] = logits[np.uint64(first + r), k]
        for r in range(_LANES):
            top[r], second[r] = tile[0, r], tile[0, r] if classes == 1 else -np.inf
            rest[r] = moment[r] = squares[r] = uneven[r] = squared[r] = 0
        for k in range(1, classes):  # this sinks the top logit to row 0, and out of the sums
            for r in range(_LANES):
                lower = -_larger(-top[r], -tile[k, r])
                top[r], second[r] = _larger(top[r], tile[k, r]), _larger(second[r], lower)
                tile[k, r] = lower
        for k in range(1, classes):
            for r in range(_LANES):
                power = _larger((tile[k, r] - second[r]) * scale, _FAR_BELOW)
                tile[k, r] = weight = _exp(power)
                rest[r] += weight
                moment[r] += weight * power
                squares[r] += weight * weight
        for r in range(_LANES):
            second[r] = (top[r] - second[r]) * scale
            fall[r] = _exp(-second[r])
            top_share[r] = classes / (1 + rest[r] * fall[r])
            uneven[r], squared[r] = abs(top_share[r] - 1), (top_share[r] - 1) ** 2
        for k in range(1, classes):
            for r in range(_LANES):
                excess = tile[k, r] * (fall[r] * top_share[r]) - 1
                uneven[r] += abs(excess)
                squared[r] += excess * excess
        for kind in range(8):
            for r in range(count):
                sums[kind, np.uint64(first + r)] = own[kind, r]


@kernel()
def _probabilities(
    logits: np.ndarray, scale: float, tops: np.ndarray, log_totals: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(logits)):
        for k in range(logits.shape[1]):
            out[i, k] = (logits[i, k] - tops[i]) * scale - log_totals[i]
    flat = out.reshape(-1)
    for j in range(len(flat)):
        flat[j] = _exp(flat[j])
