"""The fused logit scores, faiss, and every detector in shapes that nothing was tuned to."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

import faiss
import numpy as np
import torch

from benchmarks.detector_peers import peers
from benchmarks.detector_timing import PEER, Shape, assert_agree, settled_time
from benchmarks.harness import Line, best_time
from oodlake import create_detector
from oodlake.metrics.detectors import Head, Rows, score_all

ODD = (
    Shape("2 classes, width 64", 2, 64, 20_000, 200_000),
    Shape("21,000 classes, width 512", 21_000, 512, 21_000, 1000),
    Shape("10 classes, width 4,096, float16", 10, 4096, 5000, 5000, dtype=np.float16),
)
BATCHES = (64, 128, 256, 512, 1024, 4096)
USUAL = Shape("100 classes, width 512", 100, 512, 10_000, 20_000)
#: The matrix products that a score cannot do without: of the features with so many vectors.
PRODUCTS = {
    **dict.fromkeys(("cosine", "rcos", "react"), lambda s: s.classes),
    **dict.fromkeys(("residual", "vim"), lambda s: s.width // 2),
    "mahalanobis_pp": lambda s: s.width // 2 + s.classes,
    "neco": lambda s: 100,
    "cfood": lambda s: s.n_fit // 10,
    "grood": lambda s: s.n_fit,
    "relation": lambda s: s.n_fit + s.n_fit * s.classes // s.width,
    "fusion": lambda s: 2 * s.width + 5 * s.classes,
}
#: These read the arrays, and take an exponential of each logit.
ONE_PASS = ("margin", "doctor", "feature_norm", "sirc")


def fused_logit_scores() -> Iterator[Line]:
    logits = np.random.default_rng(0).standard_normal((100_000, 1000), np.float32) * 3
    names = ("msp", "max_logit", "energy", "entropy")
    ours = [create_detector(name) for name in names]
    score_all(ours, Rows({"logits": logits[:9]}, Head()))  # compiles the kernels
    seconds, (scores,) = settled_time(lambda: score_all(ours, Rows({"logits": logits}, Head())))
    theirs = peers(np.zeros((1000, 1), np.float32), np.zeros(1000, np.float32), 1, 1)
    tensor, work = torch.from_numpy(logits), "msp, max_logit, energy, entropy, 100k × 1,000"

    def peer(batch: int) -> list[np.ndarray]:
        return [theirs[n].score(theirs[n].build(), tensor, tensor, batch) for n in names]

    for batches, title in (([len(logits)], "in one call"), (BATCHES, "in its best batches")):
        timed = (settled_time(partial(peer, batch)) for batch in batches)
        their_seconds, found = min(timed, key=lambda run: run[0])
        for name, own, other in zip(names, scores, found, strict=True):
            assert_agree(name, theirs[name].as_theirs(own), other)
        yield Line(work, seconds, their_seconds, f"{PEER}, {title}", 20)
    yield Line(work, seconds, best_time(tensor.sum), "the read alone", 3, is_limit=True)


def against_faiss() -> Line:
    shape = Shape("", 1000, 2048, 20_000, 2000)
    ours, index = shape.fitted("knn"), faiss.IndexFlatIP(shape.width)
    bank, rows = (s["features"].copy() for s in (shape.fit, shape.test))
    for vectors in (bank, rows):
        faiss.normalize_L2(vectors)
    index.add(bank)
    seconds, scores = settled_time(lambda: ours.score(**shape.test))
    their_seconds, (cosines, _) = settled_time(lambda: index.search(rows, 50))
    assert_agree("knn", scores, -np.sqrt(2 - 2 * cosines[:, -1]))
    return Line("knn, 2,000 rows, bank of 20k × 2,048", seconds, their_seconds, "faiss", 2.5)


def against_limit(shape: Shape, name: str) -> Line:
    detector, rows = shape.fitted(name), shape.test
    vectors = np.ones((shape.width, PRODUCTS[name](shape) if name in PRODUCTS else 1), np.float32)

    def bare() -> None:
        np.exp(rows["logits"], dtype=np.float32)
        for start in range(0, shape.n_test, 2048):
            rows["features"][start : start + 2048].astype(np.float32) @ vectors

    detector.score(logits=rows["logits"][:1], features=rows["features"][:1])
    seconds, limit = (settled_time(work)[0] for work in (lambda: detector.score(**rows), bare))
    return Line(f"{name}, score, {shape.name}", seconds, limit, "NumPy's exp and GEMM", 3, True)


def cold_cache() -> Line:
    code = "import numpy, oodlake; z = numpy.eye(99); s = oodlake.create_detector('msp').score"
    words = [sys.executable, "-c", f"{code}(logits=z); oodlake.metrics.auroc(s, s)"]
    with tempfile.TemporaryDirectory() as folder:
        run = partial(
            subprocess.run, words, check=True, env=os.environ | {"NUMBA_CACHE_DIR": folder}
        )
        cold, warm = best_time(run, 1), best_time(run, 2)
    return Line("a first msp and AUROC, cold Numba cache", cold, warm, "a warm cache", 3, True)


def lines() -> Iterator[Line]:
    yield from fused_logit_scores()
    yield against_faiss()
    for name in (*ONE_PASS, *(name for name in PRODUCTS if name not in ("react", "vim"))):
        yield against_limit(USUAL, name)
    for shape in ODD:
        for name in ("gradnorm", "cosine", "react", *["vim"] * (shape.width < 4096)):
            yield against_limit(shape, name)
    yield cold_cache()
