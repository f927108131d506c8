"""OpenMax: moves logit mass to an unknown class by how far the logits lie from a class's mean."""

from dataclasses import dataclass

import numpy as np

from oodlake.metrics.detectors.base import Detector
from oodlake.metrics.detectors.fitting import FitSet, PerRow, State, Steps, require_memory
from oodlake.metrics.detectors.moments import Source, class_means
from oodlake.metrics.detectors.numeric.softmax import Softmax
from oodlake.metrics.detectors.numeric.vectors import squared_distances
from oodlake.metrics.detectors.parameters import Count
from oodlake.metrics.detectors.rows import Rows
from oodlake.metrics.kernels import kernel

_TAIL_START = 10_000.0  # libMR and pytorch-ood shift each tail to begin here
_NARROWEST_TAIL = 1e-9  # relative; equal distances get a step, since no Weibull fits them


@dataclass(frozen=True)
class OpenMax(Detector):
    """Log-odds against the unknown class in softmax([Σ z_k·v_k, z·(1 - v)]). For the top alpha
    classes, v_k is (alpha + 1 - rank) / alpha times a Weibull cdf of the distance from z to the
    class's mean logits, fitted to the `tail` largest; for the others it is 0."""

    name = "openmax"
    paper = "Bendale, Boult 2016"
    fit_needs = ("logits", "labels")
    grid = {"tail": (10, 20, 30, 40, 50), "alpha": (1, 3, 5, 10, 15, 20)}
    tail: Count = 25
    alpha: Count = 10

    def steps(self, data: FitSet) -> Steps[State]:
        count = data.n_classes
        what = f"openmax: mean logits for {count:,} classes"
        require_memory(16 * count**2, what, "Use another detector.")
        (classes,) = yield [class_means(Source("logits"))]

        def distance(rows: Rows) -> np.ndarray:
            return np.sqrt(
                squared_distances(rows.logits, classes.means, rows.labels[:, None])[:, 0]
            )

        (distances,) = yield [
            (PerRow, data.memo("openmax distance", lambda: distance), *self.fit_needs)
        ]
        present = np.flatnonzero(classes.counts)
        by_class = np.split(
            distances[np.argsort(data.labels())], np.cumsum(classes.counts[present])
        )
        tails = np.full((len(present), min(self.tail, classes.counts.max())), np.nan)
        for tail, own in zip(tails, by_class, strict=False):
            tail[: len(own)] = np.sort(own)[-len(tail) :]
        # A class without fit rows has a cdf of 1 everywhere.
        weibulls = np.tile([[0.0], [1.0], [-np.inf]], count)
        weibulls[:, present] = _fit_weibulls(tails)
        means = data.memo("openmax means", lambda: _resized(classes.means, count))
        return {"means": means, "weibulls": weibulls}

    def compute(self, rows: Rows) -> np.ndarray:
        logits = rows.logits
        alpha = min(self.alpha, logits.shape[1])
        columns = _top_columns(logits, alpha)
        classes = columns if rows.classes is None else np.asarray(rows.classes, np.int64)[columns]
        # The tails were fitted to distances over all the classes, so a subset keeps those.
        whole = rows.restricted(None).logits
        distances = np.sqrt(squared_distances(whole, self.state["means"], classes))
        start, shape, log_scale = (values[classes] for values in self.state["weibulls"])
        logs = np.log1p(np.maximum((distances - start) / _TAIL_START, -1 + 1e-15))
        cdf = -np.expm1(-np.exp(np.minimum(shape * (logs - log_scale), 40)))
        top = np.take_along_axis(logits, columns, axis=1)
        moved = top * cdf * np.arange(alpha, 0, -1) / alpha
        revised = logits.astype(np.float64)
        np.put_along_axis(revised, columns, top - moved, axis=1)
        return Softmax(revised).log_sum_exp - moved.sum(axis=1)


def _resized(means: np.ndarray, count: int) -> np.ndarray:
    return (
        means[:count] if len(means) >= count else np.pad(means, ((0, count - len(means)), (0, 0)))
    )


def _fit_weibulls(tails: np.ndarray) -> np.ndarray:
    """Maximum likelihood for ascending, NaN-padded rows: start, shape and log(scale / shift)."""
    logs = np.log1p((tails - tails[:, :1]) / _TAIL_START)
    top, counts = np.nanmax(logs, axis=1), np.isfinite(logs).sum(axis=1)
    span = np.maximum(top, _NARROWEST_TAIL / _TAIL_START)
    below = np.nan_to_num((logs - top[:, None]) / span[:, None])  # from -1 to 0
    gap = np.maximum(-below.sum(axis=1) / counts, 1e-3 / tails.shape[1])
    # The likelihood equation, 1/c = gap + the mean of `below` weighted by exp(c·below), has one
    # root. Its right side lies below `gap`, and above gap - n/c, which brackets it.
    low, high = 1 / gap, (counts + 1) / gap
    for _ in range(45):
        shape = np.sqrt(low * high)
        weights = np.exp(shape[:, None] * below) * np.isfinite(logs)
        too_high = 1 / shape < gap + (weights * below).sum(axis=1) / weights.sum(axis=1)
        low, high = np.where(too_high, low, shape), np.where(too_high, shape, high)
    log_scale = top + np.log(weights.sum(axis=1) / counts) * span / shape
    return np.array([tails[:, 0], shape / span, log_scale])


@kernel()
def _top_columns(logits: np.ndarray, count: int) -> np.ndarray:
    """The columns of each row's largest logits, in falling order. Of equal ones the first leads."""
    columns, values = np.empty((len(logits), count), np.int64), np.empty(count)
    for i in range(len(logits)):
        values[:] = -np.inf
        for k in range(logits.shape[1]):
            if logits[i, k] > values[-1]:
                place = min(k, count - 1)
                while place and values[place - 1] < logits[i, k]:
                    values[place], columns[i, place] = values[place - 1], columns[i, place - 1]
                    place -= 1
                values[place], columns[i, place] = logits[i, k], k
    return columns
