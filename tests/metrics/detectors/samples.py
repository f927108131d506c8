"""Outputs of a model with a shared head, in the forms that detectors and their twins take."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors import (
    FitSet,
    Head,
    Rows,
    create_detector,
    fit_all,
    list_detectors,
    score_all,
)
from tests.metrics.detectors import twins

NAMES = [name for name in list_detectors() if name != "fusion"]
_PARAMETERS = {"stored": {"score": "given"}, "cfood": {"fraction": 1.0}} | {
    name: {"members": ["other"]} for name in NAMES if name.startswith("ensemble")
}


def make(name, **parameters):
    return create_detector(name, **_PARAMETERS.get(name, {}) | parameters)


@dataclass(frozen=True)
class Sample:
    """`fit`, `inliers` and `outliers` map names to arrays. `other` is a second model's logits."""

    head: Head
    fit: dict
    inliers: dict
    outliers: dict

    @property
    def test(self):
        return {k: np.concatenate([v, self.outliers[k]]) for k, v in self.inliers.items()}

    def with_fit_rows(self, rows):
        return replace(self, fit=take(self.fit, rows))

    def rows(self, arrays):
        other = Rows({"logits": arrays["other"]}, Head())
        return Rows(arrays, self.head, others={"other": other})

    def fit_set(self, block=10**9, **options):
        def stream(arrays, **options):
            n = len(arrays["logits"])
            blocks = [take(arrays, slice(start, start + block)) for start in range(0, n, block)]
            return FitSet(lambda: map(self.rows, blocks), n, self.head, names=arrays, **options)

        return stream(self.fit, held_out={"semantic": [stream(self.outliers)]}, **options)

    def fitted(self, detector, block=10**9):
        (state,) = fit_all([detector], self.fit_set(block))
        if isinstance(state, DetectorError):
            raise state
        return detector.with_state(state)

    def scores(self, fitted, arrays=None, classes=None):
        return score_all([fitted], self.rows(arrays or self.test), [classes])[0][0]

    def twin(self, detector, arrays=None, classes=None):
        fit, test = self._plain(self.fit, None), self._plain(arrays or self.test, classes)
        return getattr(twins, detector.name)(fit, test, **detector.parameters())

    def _plain(self, arrays, classes):
        wide = {name: array.astype(float) for name, array in arrays.items()}
        classes = np.arange(len(self.head.weight) - 1) if classes is None else classes
        return SimpleNamespace(
            classes=classes,
            z=wide["logits"][:, classes],
            whole_z=wide["logits"][:, :-1],
            extra=wide["logits"][:, -1],
            h=wide["features"],
            y=arrays["labels"],
            w=self.head.weight[classes].astype(float),
            b=self.head.bias[classes].astype(float),
            odin=wide["odin"][:, classes],
            other_z=wide["other"][:, classes],
            layers={name: wide[f"layer.{name}"] for name in ("early", "late")},
            scores={"given": wide["score.given"][:, 0]},
            outliers=self.outliers["features"].astype(float),
        )


def take(arrays, rows):
    return {name: array[rows] for name, array in arrays.items()}


def outputs(head, features, labels):
    features = features.astype(np.float32)
    logits = features @ head.weight.T + head.bias
    half = features.shape[1] // 2
    return {
        "logits": logits,
        "features": features,
        "labels": labels,
        "odin": 1.1 * logits,
        "other": 2 * features[:, :half] @ head.weight[:-1, :half].T,
        "layer.early": features[:, :half],
        "layer.late": np.sqrt(np.abs(features[:, half:])),
        "score.given": logits[:, :-1].max(axis=1, keepdims=True),
    }


def synthetic(width, n_fit, classes=7, seed=0):
    """Rectified clusters of unequal sizes. Outliers are weak, and spread over all the features."""
    random = np.random.default_rng(seed)
    centres = random.normal(size=(classes, width))
    spread = 0.8 ** np.linspace(0, 6, width)
    toward = np.maximum(centres, 0) - 0.9 * np.maximum(centres, 0).mean(axis=0)
    weight = np.vstack([toward * 18, np.full(width, 8.0)]) / width
    bias = np.append(random.normal(size=classes) / 4, -2.5)
    head = Head("shared", weight.astype(np.float32), bias.astype(np.float32))

    def draw(n):
        labels = random.choice(classes, n, p=np.arange(3, classes + 3) / sum(range(3, classes + 3)))
        features = np.maximum(centres[labels] + random.normal(size=(n, width)) * spread, 0)
        mislabelled = random.random(n) < 0.03
        return outputs(
            head, features, np.where(mislabelled, random.integers(classes, size=n), labels)
        )

    weak = np.abs(random.normal(size=(50, width))) * np.linspace(0.1, 0.7, width)
    return Sample(head, draw(n_fit), draw(60), outputs(head, weak, np.zeros(50, np.int64)))


def assert_close(ours, theirs, tolerance):
    """Relative to each score, or to the typical one where that is larger."""
    assert ours.dtype == np.float64
    np.testing.assert_allclose(ours, theirs, tolerance, tolerance * np.median(np.abs(theirs)))
