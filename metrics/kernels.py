"""How Numba kernels are compiled, and how they reach every core.

Kernels are serial and release the GIL; a thread pool runs them side by side. Numba's own
`parallel=True` aborts under Python threads or after a fork, depending on its threading layer.
"""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

from numba import extending, njit

T = TypeVar("T")
R = TypeVar("R")

_THREAD_PREFIX = "oodlake-kernel"


def kernel(*fastmath: str, inline: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Compiles a function with the named fastmath flags, cached on disk where that is possible.

    The cache misses an edit to a callee in another file, so keep a kernel with its callees.
    """
    options: dict[str, Any] = {
        "nogil": True,
        "fastmath": set(fastmath) or False,
        "error_model": "numpy",
        "inline": "always" if inline else "never",
    }

    def compile_lazily(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError:  # a read-only install with no writable home
            return njit(**options)(function)

    return compile_lazily


def intrinsic(function: Callable[..., Any]) -> Any:
    """Numba's `intrinsic`, whose own type wrongly has callers pass the typing context."""
    return extending.intrinsic(function)


def cores() -> int:
    """The cores that this process may use, which a batch scheduler can limit."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool a process: a forked child inherits none of its parent's threads."""
    return ThreadPoolExecutor(cores(), thread_name_prefix=_THREAD_PREFIX)


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def serial_blas() -> AbstractContextManager[Any]:
    """For small products. BLAS's threads spin long after one, on the cores that our own need."""
    return _blas().limit(limits=1, user_api="blas")


def parallel_map(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map` on every core. A nested call runs in place, since the cores are busy already."""
    work = list(items)
    if len(work) < 2 or threading.current_thread().name.startswith(_THREAD_PREFIX):
        return [function(item) for item in work]
    return list(_pool(os.getpid()).map(function, work))
