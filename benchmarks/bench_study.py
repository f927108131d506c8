"""Whole studies from stored outputs: reading, a paper-size study, its repeat, start-up, memory."""

import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import oodlake
from benchmarks.harness import Line, best_time
from oodlake.store.outputs import Block

WIDTH, CLASSES = 2048, 1000
#: The sets of Averly and Chao, by role and size: 311k rows.
PAPER = {
    "id": {"val": 50_000},
    "covariate": {"v2": 10_000, "r": 30_000, "sketch": 50_889, "a": 7_500},
    "semantic": {
        **{"svhn": 26_032, "dtd": 5_640, "places": 10_000, "inaturalist": 10_000, "sun": 10_000},
        **{"o": 2_000, "ssb_easy": 50_000, "ssb_hard": 49_000},
    },
    "fit": {"train": 200_000},
}


def write_study(folder, sets, width=WIDTH, classes=CLASSES):
    """Imports made-up outputs that look like a ReLU network's, and writes the study's file."""
    random = np.random.default_rng(0)
    weight = random.standard_normal((classes, width), np.float32) / np.float32(np.sqrt(width))
    bias = random.standard_normal(classes, np.float32) / 10
    spread = np.geomspace(2, 0.3, width, dtype=np.float32)
    store = oodlake.Store(folder / "store")
    store.add_model("net", weight=weight, bias=bias)

    def batches(count, signal):
        for start in range(0, count, 10_000):
            labels = random.integers(classes, size=min(10_000, count - start))
            noise = spread * random.standard_normal((len(labels), width), np.float32)
            features = np.maximum(signal * weight[labels] + noise, 0)
            yield {"logits": features @ weight.T + bias, "features": features, "labels": labels}

    lines = ["[models.net]"]
    for role, sizes in sets.items():
        for name, count in sizes.items():
            store.add_batches(
                "net", name, batches(count, {"covariate": 4, "semantic": 0}.get(role, 6))
            )
            lines += [f"[datasets.{name}]", f'role = "{role}"']
    (folder / "study.toml").write_text("\n".join(lines))
    return store, weight, bias


def stored(store, dataset):
    log = store.layout.import_log("net", dataset)
    return log.outputs(log.last())


def reading(store, folder):
    import zarr

    placement = stored(store, "val").placement

    def ours():
        return sum(
            float(Block(placement.take(rows))["features"][-1, 0]) for rows in placement.blocks()
        )

    array = zarr.create_array(folder / "zarr", data=placement.read("features"))
    assert np.array_equal(array[:100], placement.take(np.arange(100)).read("features"))
    yield Line(
        "read 50k × 2,048 features, checksums on",
        best_time(ours),
        best_time(lambda: array[:]),
        "zarr's defaults",
        5,
    )


def peer_study(store, weight, bias):
    """pytorch-ood from arrays in memory: four of the five detectors, and one protocol."""
    import torch
    from pytorch_ood.detector import EnergyBased, MaxLogit, MaxSoftmax, ViM
    from pytorch_ood.metrics import OODMetrics

    def tensor(dataset, name):
        return torch.from_numpy(np.array(stored(store, dataset).placement.read(name)))

    train = tensor("train", "features")
    tests = {
        n: (tensor(n, "logits"), tensor(n, "features"))
        for role in ("id", "covariate", "semantic")
        for n in PAPER[role]
    }
    began = time.perf_counter()
    with torch.inference_mode():
        vim = ViM(None, 1000, torch.from_numpy(weight), torch.from_numpy(bias))
        vim.fit_features(train, torch.zeros(len(train), dtype=torch.long))
        methods = {"msp": (MaxSoftmax.score, 0), "max_logit": (MaxLogit.score, 0)}
        methods |= {"energy": (EnergyBased.score, 0), "vim": (vim.predict_features, 1)}
        aurocs = {}
        for detector, (method, which) in methods.items():
            scores = {
                n: torch.cat([method(b) for b in a[which].split(1024)]) for n, a in tests.items()
            }
            for name in [*PAPER["covariate"], *PAPER["semantic"]]:
                metrics = OODMetrics()
                metrics.update(scores["val"], torch.zeros(len(scores["val"]), dtype=torch.long))
                metrics.update(scores[name], -torch.ones(len(scores[name]), dtype=torch.long))
                aurocs[detector, name] = float(metrics.compute()["AUROC"])
    return time.perf_counter() - began, aurocs


def paper_size(folder):
    store, weight, bias = write_study(folder, PAPER)
    yield from reading(store, folder)
    sets = {role: list(sizes) for role, sizes in PAPER.items()}
    outcome = []

    def first_run():
        shutil.rmtree(folder / "store/cache", ignore_errors=True)
        outcome[:] = [oodlake.evaluate(store, **sets)]

    first = best_time(first_run, repeats=2, budget=60)
    again = best_time(lambda: oodlake.evaluate(store, **sets, tpr=0.9).save(folder / "results"))
    peer, aurocs = peer_study(store, weight, bias)
    ours = outcome[0].metrics.filter(protocol="g-odin", metric="auroc")
    for (detector, name), value in aurocs.items():
        assert abs(ours.filter(detector=detector, dataset=name)["value"].item() - value) < 1e-3
    yield Line("paper-size study, five detectors", first, peer, "pytorch-ood, four detectors", 4)
    yield Line("the same with another TPR, saved", again, first, "its first run", 10)


def peak_private_bytes(*words):
    """The most anonymous memory that a command holds, sampled every 2 ms (Linux)."""
    process, peak = subprocess.Popen(words, stdout=subprocess.DEVNULL), 0
    waiter = threading.Thread(target=process.wait)
    waiter.start()
    while waiter.is_alive():
        try:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, int(status.split("RssAnon:")[1].split()[0]) * 1024)
        except (OSError, IndexError):
            pass  # it has just ended
        time.sleep(0.002)
    assert process.returncode == 0
    return peak


def evaluate_command(folder):
    return [sys.executable, "-m", "oodlake", "evaluate", folder / "study.toml"]


def start_up(folder):
    write_study(folder, {role: {role: 1000} for role in PAPER}, width=512)

    def command(words):
        return lambda: subprocess.run(words, check=True, stdout=subprocess.DEVNULL)

    def uncached():
        shutil.rmtree(folder / "store/cache", ignore_errors=True)
        command(evaluate_command(folder))()

    uncached()
    peer = best_time(command([sys.executable, "-c", "import pytorch_ood"]), budget=10)
    for work, run in (
        ("nothing cached", uncached),
        ("scores cached", command(evaluate_command(folder))),
    ):
        yield Line(
            f"`evaluate`, small study, {work}",
            best_time(run, budget=5),
            peer,
            "import pytorch_ood",
            3,
        )


def memory(folder):
    peaks = []
    for rows in (10_000, 100_000):
        write_study(folder / str(rows), {role: {role: rows} for role in ("fit", "id", "semantic")})
        peaks.append(peak_private_bytes(*evaluate_command(folder / str(rows))) / 1e6)
    yield Line("peak private memory, 300k × 2,048", peaks[1], peaks[0], "30k rows", 1.5, True, "MB")


def lines():
    for part in (start_up, memory, paper_size):
        with tempfile.TemporaryDirectory() as folder:
            yield from part(Path(folder))
