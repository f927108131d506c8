"""Sweeps up a ranking, for all the resamples (lanes) of a block of counts at once.

The loops over lanes call no helper: one that takes arrays costs reference counts at each row.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from oodlake.metrics.kernels import intrinsic, kernel

#: What `merge` notes of a row: it should be rejected; it ties with the row before; or the next.
_REJECT, _TIES_BEFORE, _TIES_AFTER = 1, 2, 4
MAX_LANES = 256
#: Where each running figure starts in one array. At fixed distances the compiler sees that they do
#: not overlap, which it needs to know to use vector instructions.
_OFFSETS = tuple(range(0, 9 * MAX_LANES, MAX_LANES))
#: A ranking visits the counts in no order, so each row is asked for this many rows early.
_AHEAD = 16


@intrinsic
def _prefetch(context: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        byte, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [byte], kind)
        builder.call(prefetch, [builder.inttoptr(arguments[0], byte), word(0), word(3), word(1)])

    return types.void(address), build


@kernel(inline=True)
def _prefetch_row(start: int, image: int, lanes: int) -> None:
    first = np.int64(start) + np.int64(image) * lanes
    for line in range(first & -64, first + lanes, 64):
        _prefetch(line)  # type: ignore[call-arg]  # Numba supplies the context


@kernel()
def merge(
    accept: np.ndarray, accept_images: np.ndarray, reject: np.ndarray, reject_images: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The images of two ascending sides in one ascending order, and the flags of each."""
    n, m = accept.size, reject.size
    images, flags = np.empty(n + m, np.uint32), np.empty(n + m, np.uint8)
    i = j = 0
    previous = np.nan
    for row in range(n + m):
        if j == m or (i < n and accept[i] <= reject[j]):
            score, images[row], flags[row] = accept[i], accept_images[i], 0
            i += 1
        else:
            score, images[row], flags[row] = reject[j], reject_images[j], _REJECT
            j += 1
        if score == previous:
            flags[row] |= _TIES_BEFORE
            flags[row - 1] |= _TIES_AFTER
        previous = score
    return images, flags


@kernel("contract")
def areas(
    images: np.ndarray, flags: np.ndarray, counts: np.ndarray, n: np.ndarray, m: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs that the accept side wins, and the sums of precisions of each side."""
    start, lanes = counts.ctypes.data, n.size
    a, r, a_below, r_below, all_a, all_r, wins, sum_in, sum_out = _OFFSETS
    s = np.zeros(len(_OFFSETS) * MAX_LANES)
    for k in range(lanes):
        s[all_a + k], s[all_r + k] = n[k], m[k]
    for row in range(images.size):
        _prefetch_row(start, images[min(row + _AHEAD, images.size - 1)], lanes)
        image, flag = images[row], flags[row]
        if flag == 0:
            for k in range(lanes):
                count, left = np.float64(counts[image, k]), s[all_a + k] - s[a_below + k]
                s[sum_in + k] += count * left / max(left + s[all_r + k] - s[r_below + k], 1.0)
                s[wins + k] += count * s[r_below + k]
                s[a_below + k] += count
        elif flag == _REJECT:
            for k in range(lanes):
                count = np.float64(counts[image, k])
                passed = s[r_below + k] = s[r_below + k] + count
                s[sum_out + k] += count * passed / max(passed + s[a_below + k], 1.0)
        else:
            side = r if flag & _REJECT else a
            for k in range(lanes):
                s[side + k] += counts[image, k]
            if not flag & _TIES_AFTER:
                for k in range(lanes):
                    left = s[all_a + k] - s[a_below + k]
                    s[sum_in + k] += (
                        s[a + k] * left / max(left + s[all_r + k] - s[r_below + k], 1.0)
                    )
                    s[wins + k] += s[a + k] * (s[r_below + k] + s[r + k] / 2)
                    s[a_below + k] += s[a + k]
                    passed = s[r_below + k] = s[r_below + k] + s[r + k]
                    s[sum_out + k] += s[r + k] * passed / max(passed + s[a_below + k], 1.0)
                    s[a + k] = s[r + k] = 0
    return s[wins : wins + lanes], s[sum_in : sum_in + lanes], s[sum_out : sum_out + lanes]


@kernel("contract")
def risks(
    images: np.ndarray,
    flags: np.ndarray,
    counts: np.ndarray,
    size: np.ndarray,
    errors: np.ndarray,
    harmonic: np.ndarray,
) -> np.ndarray:
    """The sum over j of the error rate among the j highest rows.

    A wrong row at rank p adds 1/j for each j >= p, which is H[size] − H[p − 1] in harmonic numbers.
    Under c higher rows, a group of g ties puts it at each of its ranks equally often, and the mean
    of H[c], …, H[c + g − 1] is H[c + g] − 1 + c·(H[c + g] − H[c])/g.
    """
    start, lanes = counts.ctypes.data, size.size
    above, total = size.copy(), errors * harmonic[size]
    tied = np.zeros((2, lanes), np.int64)
    for row in range(images.size):
        _prefetch_row(start, images[min(row + _AHEAD, images.size - 1)], lanes)
        image, flag = images[row], flags[row]
        if flag == 0:
            for k in range(lanes):
                above[k] -= counts[image, k]
        else:
            side = np.uint64(flag & _REJECT)
            for k in range(lanes):
                tied[side, k] += counts[image, k]
            if not flag & _TIES_AFTER:
                for k in range(lanes):
                    g = tied[0, k] + tied[1, k]
                    c = above[k] - g
                    top, bottom = harmonic[np.uint64(c + g)], harmonic[np.uint64(c)]
                    total[k] -= tied[1, k] * (top - 1 + c * (top - bottom) / max(g, 1))
                    above[k] = c
                    tied[0, k] = tied[1, k] = 0
    return total
