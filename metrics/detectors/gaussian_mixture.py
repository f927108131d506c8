"""The log-density under one full-covariance Gaussian a class."""

from dataclasses import dataclass

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.base import Detector
from oodlake.metrics.detectors.fitting import Batch, FitSet, State, Statistic, Steps, require_memory
from oodlake.metrics.detectors.moments import Means, class_means
from oodlake.metrics.detectors.numeric.products import pack, packed_shape, product
from oodlake.metrics.detectors.numeric.softmax import Softmax
from oodlake.metrics.detectors.numeric.vectors import squared_norms, subtract
from oodlake.metrics.detectors.parameters import Positive
from oodlake.metrics.detectors.rows import Rows
from oodlake.metrics.detectors.whitening import inverse_factor
from oodlake.metrics.kernels import parallel_map, serial_blas


def _require_room(classes: int, width: int) -> None:
    what = f"gmm: {classes:,} covariances of {width:,} features"
    require_memory(8 * classes * width**2, what, "Use mahalanobis, whose classes share one.")


class ClassScatters(Statistic):
    """Each class's scatter about its mean."""

    reads = ("features", "labels")

    def __init__(self, data: FitSet, classes: Means) -> None:
        present, width = np.flatnonzero(classes.counts), classes.means.shape[1]
        _require_room(len(present), width)
        self.means = classes.means
        self.scatters = {int(label): np.zeros((width, width)) for label in present}

    def add(self, batch: Batch) -> None:
        order = np.argsort(batch.rows.labels, kind="stable")
        labels, starts = np.unique(batch.rows.labels[order], return_index=True)
        features = batch.rows.features

        def add_class(job: tuple[int, np.ndarray]) -> None:
            label, rows = job[0], features[job[1]]
            centred = subtract(rows, self.means[label], np.empty(rows.shape))
            self.scatters[label] += centred.T @ centred

        with serial_blas():
            parallel_map(add_class, zip(labels, np.split(order, starts[1:]), strict=True))


@dataclass(frozen=True)
class GaussianMixture(Detector):
    """log Σ_k π_k Normal(h; μ_k, Σ_k + epsilon·I), where π holds the class shares."""

    name = "gmm"
    needs = ("features",)
    fit_needs = ("features", "labels")
    epsilon: Positive = 1e-6

    def steps(self, data: FitSet) -> Steps[State]:
        width = data.width("features")
        _require_room(len(np.unique(data.labels())), width)
        (classes,) = yield [class_means()]
        (gathered,) = yield [(ClassScatters, classes)]
        axes = data.scratch((len(gathered.scatters), *packed_shape(width, width)), np.float64)
        log_weights = np.log(classes.counts[classes.counts > 0] / data.n_rows)
        for number, (label, scatter) in enumerate(gathered.scatters.items()):
            factor = inverse_factor(scatter / classes.counts[label] + self.epsilon * np.eye(width))
            if factor is None:
                raise DetectorError(
                    f"gmm: the covariance of class {label} is singular even with epsilon = "
                    f"{self.epsilon:g}. Raise epsilon."
                )
            axes[number] = pack(factor, np.float64)
            log_weights[number] += np.log(factor.diagonal()).sum() - width * np.log(2 * np.pi) / 2
        return {"means": classes.present, "axes": axes, "log_weights": log_weights}

    def compute(self, rows: Rows) -> np.ndarray:
        classes = zip(self.state["axes"], self.state["means"], strict=True)
        distances = [squared_norms(product(rows.features, axes, mean)) for axes, mean in classes]
        return Softmax(self.state["log_weights"] - np.stack(distances, axis=1) / 2).log_sum_exp
