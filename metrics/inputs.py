"""Checks of what users pass to the metrics."""

from fractions import Fraction
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from oodlake.errors import ArrayError


def as_vector(values: ArrayLike, name: str) -> np.ndarray:
    """One real number a row, in the caller's own type. NaN is not looked for."""
    if hasattr(values, "mask") and np.ma.is_masked(values):
        raise ArrayError(f"{name} has masked entries. Pass its .compressed() values.")
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArrayError(f"{name} is not an array of scores: {error}") from None
    if array.ndim != 1:
        raise ArrayError(f"{name} has the shape {array.shape}. Pass one score a row, shape (n,).")
    if array.dtype.kind not in "fiub" or array.dtype.itemsize > 8:
        raise ArrayError(f"{name} holds {array.dtype} values. Pass integers or floats.")
    return array


def as_scores(values: ArrayLike, name: str) -> np.ndarray:
    """A vector without NaN, in a type that the kernels take."""
    array = as_vector(values, name)
    array = array.astype(kernel_type(array), copy=False)
    if array.size:
        refuse_nan(array.max(), name)
    return array


def refuse_nan(highest: np.generic, name: str) -> None:
    """Both `max` and a sort put NaN highest, so one value tells."""
    if np.isnan(highest):
        raise ArrayError(f"{name} holds NaN. Remove those rows, or mend what scored them.")


def kernel_type(*arrays: np.ndarray) -> np.dtype:
    """A type that Numba compiles for and that keeps distinct scores distinct."""
    common = np.result_type(*arrays)
    return np.dtype(np.float32) if common.itemsize < 4 else common.newbyteorder("=")


def as_share(value: float, name: str, *, one: bool = True) -> Fraction:
    """A share as the decimal that the user wrote: 0.55 of 100 is 55, not a hair more."""
    try:
        share = Fraction(str(value))
    except (ValueError, ZeroDivisionError):
        share = Fraction(0)
    if not (0 < share < 1 or (one and share == 1)):
        top = "at most 1" if one else "below 1"
        raise ArrayError(f"{name} is {value!r}. Give a fraction above 0 and {top}, such as 0.95.")
    return share


def as_count(value: int, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ArrayError(f"{name} is {value!r}. Give a whole number of at least {least}.")
    return int(value)
