"""A whole study: extract what is missing, evaluate, and write the results."""

import os

from oodlake.cluster import connected
from oodlake.evaluation import evaluate_study
from oodlake.results import Results
from oodlake.study import read_study


def run(
    study: str | os.PathLike[str],
    *,
    store: str | os.PathLike[str] | None = None,
    results: str | os.PathLike[str] | None = None,
    device: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Results:
    """Runs a study file. `store` and `results` override its own; `scheduler` is a Dask address."""
    from oodlake.extract.job import Hardware, extract

    described = read_study(study, store, results)
    with connected(scheduler) as cluster:
        done = extract(described, hardware=Hardware(device, workers), cluster=cluster)
        listings = done.listings
        del done  # frees the networks
        return evaluate_study(described, cluster, listings)
