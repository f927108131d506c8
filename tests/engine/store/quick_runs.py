"""Runs studies in forked children, with a stand-in for the network, so that a test can afford
hundreds of runs. All else (listing, planning, shards, commits, caches, results) is real."""

import io
import os
import random
import signal
import sys
import time
from types import SimpleNamespace

import numpy as np
from PIL import Image

import oodlake.extract
from oodlake.cli import main
from oodlake.extract import planning
from oodlake.extract.records import Batch
from oodlake.store import shards

MIX = np.random.default_rng(0).normal(size=(768, 16)) / 2000
WEIGHT = np.random.default_rng(1).normal(size=(3, 16)).astype(np.float32)
NETWORK = SimpleNamespace(
    **{
        "name": "net",
        "identity": {},
        "weights_digest": "",
        "head": "plain",
        "files": (),
        "notes": (),
    },
    weight=WEIGHT,
    bias=np.zeros(3, np.float32),
    class_names=("cat", "dog", "bird"),
    widths={"logits": 3, "features": 16},
)


def forward(networks, items, **_):
    for item in items:
        pixels = np.asarray(Image.open(io.BytesIO(item.image)), float).reshape(1, -1)
        features = ((pixels - 120) @ MIX).astype(np.float32)
        yield Batch(0, np.array([item.row]), {"logits": features @ WEIGHT.T, "features": features})


def stand_in(patch=setattr):
    patch(planning, "load_networks", lambda study: [NETWORK])
    patch(oodlake.extract, "forward", forward)
    patch(shards, "SHARD_BYTES", 1000)


def start(*words):
    if child := os.fork():
        return child
    sys.stdout = sys.stderr = io.StringIO()
    try:
        os._exit(main([str(word) for word in words]))
    finally:
        os._exit(70)


def finish(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def warm_up():
    """Loads modules and kernels once. Polars has to stay unused, as it does not survive a fork."""
    import tqdm  # noqa: F401

    import oodlake.cli.run
    import oodlake.results.folder
    import oodlake.tables.overview

    features = np.random.default_rng(0).normal(size=(40, 16)).astype(np.float32)
    arrays = {"logits": features @ WEIGHT.T, "features": features, "weight": WEIGHT}
    for name in ("msp", "gradnorm", "vim"):
        oodlake.metrics.auroc(oodlake.create_detector(name).fit(**arrays).score(**arrays), [0.0])


def kills(study, folder, count):
    """Kills runs at random moments. Each store takes several kills before its run may end."""
    random.seed(0)
    for _ in range(2):  # the first run may have to compile
        began = time.monotonic()
        assert finish(start("run", study, "--store", f"{folder}/timed{began}")) == 0
    duration = time.monotonic() - began
    n_killed = n_stores = 0
    while n_killed < count:
        command = (
            "run",
            study,
            "--store",
            f"{folder}/s{n_stores}",
            "--results",
            f"{folder}/r{n_stores}",
        )
        n_stores += 1
        for attempt in range(5):
            child = start(*command)
            time.sleep(random.uniform(0, duration / (1 + attempt / 2)))
            os.kill(child, signal.SIGKILL)
            status = finish(child)
            assert status in (0, -signal.SIGKILL), status
            n_killed += status != 0
        assert finish(start(*command)) == 0


def crowd(study, folder, shares):
    """Runs the shares at once, with gc going round beside them."""
    store = f"{folder}/store"
    writers = [start("extract", study, "--store", store, "--shard", share) for share in shares]
    while writers:
        assert finish(start("gc", store)) in (0, 2)  # 2 until there is a store
        for writer in list(writers):
            if (done := os.waitpid(writer, os.WNOHANG))[0]:
                assert done[1] == 0
                writers.remove(writer)


if __name__ == "__main__":
    stand_in()
    warm_up()
    job, study, folder, *rest = sys.argv[1:]
    kills(study, folder, int(*rest)) if job == "kills" else crowd(study, folder, rest)
