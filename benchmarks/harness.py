"""What a benchmark yields, and how it times."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Line:
    """One comparison: our seconds (or bytes) beside a peer's or a limit's, for the same work.

    Against a peer, `target` is the least speed-up. Against a limit (`is_limit`), such as the bare
    read, sort, GEMM or forward pass, it is the most that we may take, as a multiple of it.
    """

    work: str
    ours: float
    other: float
    other_name: str
    target: float
    is_limit: bool = False
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return self.ours / self.other if self.is_limit else self.other / self.ours

    @property
    def slack(self) -> float:
        """At least 1 where the target is met."""
        return self.target / self.ratio if self.is_limit else self.ratio / self.target


def best_time(work: Callable[[], object], repeats: int = 5, budget: float = 2.0) -> float:
    """The fastest of some runs, which stop early once `budget` seconds are spent."""
    times: list[float] = []
    while len(times) < repeats and sum(times) < budget:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
