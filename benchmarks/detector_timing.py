"""Times one detector's fit and score through the public calls, beside its peer or its limit."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

import oodlake
from benchmarks.detector_peers import Peer, peers
from benchmarks.harness import Line, best_time

PEER = "pytorch-ood"
TARGETS = {"gradnorm": 1000, "mahalanobis": 500, "vim": 2.5, "knn": 2.5}  # at ImageNet's shapes
# pytorch-ood inverts and decomposes in float32, clamps probabilities, and stops its Weibull fits
# early. These are its distances from the float64 formulas, which the tests hold ours to.
_TOLERANCES = dict.fromkeys(("mahalanobis", "relative_mahalanobis", "openmax"), 1e-2)
_TOLERANCES |= {"vim": 2e-2, "gen": 5e-2}


@dataclass(frozen=True)
class Shape:
    """`slow` gives the rows that a slow peer scores, and its batch. Rates are then compared."""

    name: str
    classes: int
    width: int
    n_fit: int
    n_test: int
    slow: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    dtype: type = np.float32

    @cached_property
    def head(self) -> dict[str, np.ndarray]:
        weight = self._centres * np.float32(18 / self.width)
        return {"weight": weight, "bias": np.linspace(-0.1, 0.1, self.classes, dtype=np.float32)}

    @cached_property
    def _centres(self) -> np.ndarray:
        return np.random.default_rng(0).standard_normal((self.classes, self.width), np.float32)

    @cached_property
    def fit(self) -> dict[str, np.ndarray]:
        return self._draw(self.n_fit)

    @cached_property
    def test(self) -> dict[str, np.ndarray]:
        return self._draw(self.n_test)

    def _draw(self, n: int) -> dict[str, np.ndarray]:
        """Rectified clusters, with one label in twenty wrong."""
        random = np.random.default_rng(n)
        labels = np.arange(n) % self.classes
        features = random.standard_normal((n, self.width), np.float32)
        features += self._centres[labels]
        np.maximum(features, 0, out=features)
        logits = features @ self.head["weight"].T + self.head["bias"]
        labels = np.where(random.random(n) < 0.05, random.permutation(labels), labels)
        return {
            "logits": logits.astype(self.dtype, copy=False),
            "features": features.astype(self.dtype, copy=False),
            "labels": labels,
        }

    @cached_property
    def tune(self) -> dict[str, dict[str, np.ndarray]]:
        return {
            "id": {name: array[:300] for name, array in self.test.items()},
            "semantic": {name: self.fit[name][:100, ::-1] / 2 for name in ("logits", "features")},
        }

    def fitted(self, name: str) -> Any:
        return oodlake.create_detector(name).fit(**self.fit, **self.head, tune=self.tune)


def settled_time(work: Callable[[], object]) -> tuple[float, Any]:
    """The best time, and the result. It first lets the other side's threads stop spinning."""
    latest = {}
    time.sleep(0.1)
    seconds = best_time(lambda: latest.update(result=work()), repeats=7, budget=0.4)
    return seconds, latest["result"]


def assert_agree(name: str, ours: np.ndarray, theirs: np.ndarray) -> None:
    tolerance = _TOLERANCES.get(name, 1e-3)
    if name.startswith("ash"):  # where features tie at the cut, torch keeps any of them
        usual = np.argsort(np.abs(ours - theirs))[: len(ours) - len(ours) // 1000]
        ours, theirs = ours[usual], theirs[usual]
    np.testing.assert_allclose(ours, theirs, 0, tolerance * np.abs(theirs).max(), err_msg=name)


def against_peers(shape: Shape, names: Collection[str] | None = None) -> Iterator[Line]:
    """A line for the fit and one for the scores of each detector that pytorch-ood has."""
    dim = 1000 if shape.width >= 2048 else shape.width // 2
    for name, peer in peers(**shape.head, n_fit=shape.n_fit, dim=dim).items():
        if names is None or name in names:
            yield from _against_peer(shape, name, peer)


def _against_peer(shape: Shape, name: str, peer: Peer) -> Iterator[Line]:
    ours = shape.fitted(name)  # also compiles its kernels
    fit, test = ({k: torch.from_numpy(v) for k, v in s.items()} for s in (shape.fit, shape.test))
    their_seconds, theirs = settled_time(lambda: peer.fit(**fit))
    if ours.reads_fit_set:
        seconds, _ = settled_time(lambda: shape.fitted(name))
        work = f"{name}, fit, {shape.name}: {shape.n_fit:,} rows"
        yield Line(work, seconds, their_seconds, PEER, 2)
    if name == "temperature_scaling":  # its optimiser stops short of the optimum
        theirs.t.data.fill_(ours.state["temperature"][0])

    ours.score(logits=shape.test["logits"][:1], features=shape.test["features"][:1])
    seconds, scores = settled_time(lambda: ours.score(**shape.test))
    n, batch = shape.slow.get(name, (shape.n_test, 0))
    logits, features = test["logits"][:n], test["features"][:n]
    their_seconds, their_scores = min(
        (
            settled_time(lambda size=size: peer.score(theirs, logits, features, size))
            for size in ([batch] if batch else [2**20 // shape.width, n])
        ),
        key=lambda timed: timed[0],
    )
    assert_agree(name, peer.as_theirs(scores[:n]), their_scores)
    target = TARGETS.get(name, 2) if shape.name == "ImageNet" else 2
    work = f"{name}, score, {shape.name}: {shape.n_test:,} rows"
    yield Line(work, seconds, their_seconds * shape.n_test / n, PEER, target)
