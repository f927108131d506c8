"""Row-wise sums and copies, accumulated in float64."""

import numpy as np
from numpy.typing import DTypeLike

from oodlake.metrics.kernels import kernel


def for_kernel(array: np.ndarray) -> np.ndarray:
    """A contiguous, read-only view. Numba compiles anew for each layout, so kernels see one."""
    view = np.ascontiguousarray(array, np.float32 if array.dtype == np.float16 else None).view()
    view.flags.writeable = False
    return view


def address(array: np.ndarray) -> tuple[int, tuple[int, ...]]:
    """Equal for views of one array, so that detectors with the same state can share work."""
    return array.__array_interface__["data"][0], array.shape


def ratio(numerator: np.ndarray, denominator: np.ndarray, undefined: float = 0.0) -> np.ndarray:
    """The quotient, with `undefined` where the denominator is 0."""
    out = np.full(np.broadcast_shapes(numerator.shape, denominator.shape), undefined)
    return np.divide(numerator, denominator, out=out, where=denominator != 0)


def all_finite(array: np.ndarray) -> bool:
    return _all_finite(for_kernel(array).reshape(-1))


def norms(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's L1 norm and squared L2 norm."""
    l1, squared = np.empty(len(rows)), np.empty(len(rows))
    _norms(for_kernel(rows), l1, squared)
    return l1, squared


def squared_norms(rows: np.ndarray) -> np.ndarray:
    return norms(rows)[1]


def unit(rows: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """The rows scaled to length 1. A row of zeros stays as it is."""
    out = np.empty(rows.shape, dtype)
    _unit(for_kernel(rows), out)
    return out


def subtract(rows: np.ndarray, centre: np.ndarray, out: np.ndarray) -> np.ndarray:
    """`rows - centre`, rounded to the type of `out` only after the subtraction."""
    _subtract(for_kernel(rows), for_kernel(centre), out)
    return out


def against(
    rows: np.ndarray, centre: np.ndarray, table: np.ndarray, choice: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For x = row - centre: its dot product with `table[choice]`, and its squared norm."""
    dots, squared = np.empty(len(rows)), np.empty(len(rows))
    _against(*map(for_kernel, (rows, centre, table, choice)), dots, squared)
    return dots, squared


def squared_distances(rows: np.ndarray, table: np.ndarray, choice: np.ndarray) -> np.ndarray:
    """From each row to the rows of `table` that its row of `choice` names."""
    out = np.empty(choice.shape)
    _squared_distances(*map(for_kernel, (rows, table, choice)), out)
    return out


@kernel("reassoc", "contract")
def _norms(rows: np.ndarray, l1: np.ndarray, squared: np.ndarray) -> None:
    for i in range(rows.shape[0]):
        sizes = squares = 0.0
        for j in range(rows.shape[1]):
            value = np.float64(rows[i, j])
            sizes += abs(value)
            squares += value * value
        l1[i], squared[i] = sizes, squares


@kernel("reassoc", "contract")
def _unit(rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(rows.shape[0]):
        squares = 0.0
        for j in range(rows.shape[1]):
            squares += np.float64(rows[i, j]) * np.float64(rows[i, j])
        factor = 1 / np.sqrt(squares) if squares > 0 else 0.0
        for j in range(rows.shape[1]):
            out[i, j] = rows[i, j] * factor


@kernel()
def _subtract(rows: np.ndarray, centre: np.ndarray, out: np.ndarray) -> None:
    for i in range(rows.shape[0]):
        for j in range(rows.shape[1]):
            out[i, j] = rows[i, j] - centre[j]


@kernel("reassoc", "contract")
def _against(
    rows: np.ndarray,
    centre: np.ndarray,
    table: np.ndarray,
    choice: np.ndarray,
    dots: np.ndarray,
    squared: np.ndarray,
) -> None:
    for i in range(rows.shape[0]):
        chosen = table[choice[i]]
        dot = squares = 0.0
        for j in range(rows.shape[1]):
            value = rows[i, j] - centre[j]
            dot += value * chosen[j]
            squares += value * value
        dots[i], squared[i] = dot, squares


@kernel("reassoc", "contract")
def _squared_distances(
    rows: np.ndarray, table: np.ndarray, choice: np.ndarray, out: np.ndarray
) -> None:
    for i in range(choice.shape[0]):
        for place in range(choice.shape[1]):
            chosen = table[choice[i, place]]
            squares = 0.0
            for j in range(table.shape[1]):
                gap = np.float64(rows[i, j]) - chosen[j]
                squares += gap * gap
            out[i, place] = squares


@kernel("reassoc")
def _all_finite(values: np.ndarray) -> bool:
    total = np.float32(0)
    for i in range(len(values)):
        total += values[i] * np.float32(0)  # NaN for NaN and infinity alone
    return total == 0
