"""Tasks on a Dask cluster. They share nothing but the store, so any of them may run twice."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from oodlake.errors import OodlakeError, needs_extra

T = TypeVar("T")
R = TypeVar("R")
RETRIES = 3


class Cluster:
    def __init__(self, client: Any) -> None:
        self._client = client
        #: Tells this run from others that the same workers have served.
        self.name = uuid.uuid4().hex

    def n_workers(self) -> int:
        return max(1, len(self._client.nthreads()))

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """The results in order. A task that fails, or whose worker dies, runs again."""
        from distributed import KilledWorker

        futures = [
            self._client.submit(function, item, key=f"oodlake-{uuid.uuid4()}", retries=RETRIES)
            for item in items
        ]
        futures.reverse()
        try:
            while futures:
                yield futures.pop().result()
        except KilledWorker:
            raise OodlakeError(
                "A task's workers died again and again, as they do when out of memory. What was "
                "finished is stored. Give the workers more memory, and run the command again."
            ) from None
        finally:
            self._client.cancel(futures)


@contextmanager
def connected(scheduler: str | None) -> Iterator[Cluster | None]:
    """The cluster of a Dask scheduler's address; None, for this machine alone, without one."""
    if scheduler is None:
        yield None
        return
    with needs_extra("dask", "A Dask scheduler"):
        from distributed import Client
    try:
        client = Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OodlakeError(f"Cannot reach a Dask scheduler at {scheduler}: {error}") from None
    with client:
        yield Cluster(client)
