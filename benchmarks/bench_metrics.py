"""The metrics and statistics, against their peers or against the bare sort."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import rapidstats
import scipy.stats
import scors
import sklearn.metrics
import torch
from torchmetrics.functional.classification import binary_auroc

from benchmarks.harness import Line, best_time
from benchmarks.synthetic_results import synthetic_results
from oodlake import metrics
from oodlake.measuring import measure
from oodlake.measuring.layout import Layout

RANDOM = np.random.default_rng(0)


def sides(n: int, accepted: float = 0.5) -> tuple[np.ndarray, np.ndarray]:
    first = int(n * accepted)
    return RANDOM.normal(1, 1, first), RANDOM.normal(0, 1, n - first)


def pooled(accept: np.ndarray, reject: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Labels and scores, as the peers take them. Making them is not counted in their time."""
    return np.arange(accept.size + reject.size) < accept.size, np.concatenate([accept, reject])


def auroc_line(work: str, accept: np.ndarray, reject: np.ndarray, target: float) -> Line:
    labels, scores = pooled(accept, reject)
    if scores.dtype not in (np.float32, np.float64):  # not every peer takes the other types
        scores = scores.astype(np.float32)
    # torchmetrics squashes scores outside [0, 1] through a sigmoid.
    unit = torch.from_numpy((scores - scores.min()) / (scores.max() - scores.min()))
    peers: dict[str, Callable[[], float]] = {
        "rapidstats": partial(rapidstats.metrics.roc_auc, labels, scores),
        "scors": partial(scors.roc_auc, labels, scores),
        "torchmetrics": partial(binary_auroc, unit, torch.from_numpy(labels), validate_args=False),
        "scikit-learn": partial(sklearn.metrics.roc_auc_score, labels, scores),
    }
    ours = metrics.auroc(accept, reject)

    def checked(name: str) -> None:
        assert abs(float(peers[name]()) - ours) < 1e-5, name

    times = {name: best_time(partial(checked, name), 20, 1.0) for name in peers}
    fastest = min(times, key=times.__getitem__)
    own = best_time(partial(metrics.auroc, accept, reject), 20)
    return Line(f"AUROC, {work}", own, times[fastest], fastest, target)


def auroc_lines() -> Iterator[Line]:
    for n, name, target in ((10_000_000, "10M", 10), (100_000, "100k", 4)):
        for dtype in ("float32", "float64"):
            yield auroc_line(f"{name} {dtype}", *(side.astype(dtype) for side in sides(n)), target)
    a, r = sides(1_000_000)
    yield auroc_line("1M with heavy ties", a.round(), r.round(), 4)
    yield auroc_line("1M float16", a.astype(np.float16), r.astype(np.float16), 4)
    yield auroc_line("1M int64", (a * 1e5).astype(np.int64), (r * 1e5).astype(np.int64), 4)
    yield auroc_line("1M, 1% of them outliers", *sides(1_000_000, 0.99), 4)


def bootstrap_lines() -> Iterator[Line]:
    a, r = sides(100_000)
    ours = metrics.bootstrap(a, r)
    own = best_time(partial(metrics.bootstrap, a, r))

    def peer() -> None:  # its other sampling method, poisson, crashes at this size
        found = rapidstats.Bootstrap(1000, seed=0).roc_auc(*pooled(a, r))
        np.testing.assert_allclose([ours.low, ours.value, ours.high], found, atol=6e-4)

    yield Line("1,000 bootstrap AUROCs, 100k", own, best_time(peer), "rapidstats", 10)


def peer_lines() -> Iterator[Line]:
    a, r = sides(1_000_000)
    labels, scores = pooled(a, r)
    noisy = scores + RANDOM.normal(size=scores.size)

    def sklearn_roc() -> np.ndarray:
        return sklearn.metrics.roc_curve(labels, scores, drop_intermediate=False)[0]

    for work, ours, name, theirs in [
        (
            "aupr_in",
            lambda: metrics.aupr_in(a, r),
            "scors",
            lambda: scors.average_precision(labels, scores),
        ),
        ("ROC curve", lambda: metrics.roc_curve(a, r).fpr, "scikit-learn", sklearn_roc),
        (
            "Spearman",
            lambda: metrics.spearman(scores, noisy),
            "SciPy",
            lambda: scipy.stats.spearmanr(scores, noisy)[0],
        ),
        (
            "Kendall",
            lambda: metrics.kendall(scores, noisy),
            "SciPy",
            lambda: scipy.stats.kendalltau(scores, noisy)[0],
        ),
    ]:
        np.testing.assert_allclose(ours(), theirs(), atol=1e-9)
        yield Line(f"{work}, 1M", best_time(ours), best_time(theirs, 2), name, 2)

    sort, argsort = best_time(partial(np.sort, scores)), best_time(partial(np.argsort, scores))
    for function, limit, name in [
        (metrics.fpr_at_tpr, sort, "the sort"),
        (metrics.aurc, sort, "the sort"),
        (metrics.delong, argsort, "the argsort"),
    ]:
        own = best_time(partial(function, a, r))
        yield Line(f"{function.__name__}, 1M", own, limit, name, 3, is_limit=True)


def study_lines() -> Iterator[Line]:
    results = synthetic_results(models=1, detectors=5, images=311_000)
    sets, info = results.scored_sets(results.info.models[0].name), results.info
    layout = Layout(sets, info)
    sides_of_rows = {sides[:2] for cell in layout.cells for sides in cell.members}
    vectors = [layout.scores(a + r, d) for a, r in sides_of_rows for d in layout.detectors]
    sorts = best_time(lambda: [np.sort(vector) for vector in vectors])
    work = "311k rows in 13 sets, 5 detectors"
    own = best_time(partial(measure, sets, info))
    yield Line(f"every protocol, {work}", own, sorts, "a sort of each row's scores", 3, True)

    resampled = replace(info, bootstrap=1000)
    measure(sets, replace(info, bootstrap=2))
    own = best_time(partial(measure, sets, resampled), 1)
    yield Line(
        "the same with 1,000 resamples", own, 1000 * sorts, "1,000 times those sorts", 3, True
    )

    table = results.scores.collect()
    with tempfile.TemporaryDirectory() as folder:
        write = best_time(partial(table.write_parquet, Path(folder, "t"), compression="lz4"))
        own = best_time(lambda: measure(sets, info).save(folder))
    yield Line("measuring and saving them", own, write, "writing the long table", 3, True)


def lines() -> Iterator[Line]:
    for some in (auroc_lines, bootstrap_lines, peer_lines, study_lines):
        yield from some()
