"""The store at scale and in odd shapes, against the bare reads and writes that it cannot avoid."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import oodlake
from benchmarks.bench_study import evaluate_command, peak_private_bytes, stored, write_study
from benchmarks.harness import Line, best_time
from oodlake.store import shards
from oodlake.store.outputs import Block
from oodlake.store.pools import Pool
from oodlake.store.survey import Survey
from oodlake.store.upkeep import verify

#: name -> rows, classes, type, bytes a shard
SHAPES = {
    "10M rows × 10": (10_000_000, 10, np.float32, shards.SHARD_BYTES),
    "21,000 classes, float16": (20_000, 21_000, np.float16, shards.SHARD_BYTES),
    "one shard of 1 GB": (250_000, 1000, np.float32, 1 << 31),
    "10,000 shards": (100_000, 10, np.float32, 1040),
}


def bare_write(logits, folder, n_files):
    """Each file written and synced, with the rows that a shard also has."""
    for number, piece in enumerate(np.array_split(logits, n_files)):
        rows = pl.select(key=pl.int_range(len(piece)).cast(pl.String), top=piece.argmax(axis=1))
        for suffix, write in (("bin", piece.tofile), ("parquet", rows.write_parquet)):
            with (folder / f"{number}.{suffix}").open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())


def shape_lines(name, folder):
    n_rows, classes, dtype, shards.SHARD_BYTES = SHAPES[name]
    logits = np.random.default_rng(0).standard_normal((n_rows, classes), np.float32).astype(dtype)
    labels = np.arange(n_rows) % classes
    store = oodlake.Store(folder / "store")
    store.add_model("net")
    store.add_outputs("net", "warm", logits=logits[:9])
    adding = best_time(lambda: store.add_outputs("net", "val", logits=logits, labels=labels), 1)
    placement = stored(store, "val").placement
    n_shards = len(placement.shards)
    writing = best_time(lambda: bare_write(logits, folder, n_shards), 1)
    yield Line(f"import, {name}", adding, writing, "write and sync", 3, True)

    def bare_read():
        for file in folder.glob("store/imports/*/val*/shards/*/logits/c/0/0"):
            file.read_bytes()
        return pl.read_parquet(list(folder.glob("store/imports/*/val*/shards/*/rows.parquet")))

    def read():
        placement = stored(store, "val").placement
        return [Block(placement.take(rows))["logits"][0, 0] for rows in placement.blocks()]

    def evaluate():
        shutil.rmtree(folder / "store/cache", ignore_errors=True)
        oodlake.evaluate(store, id="val", detectors="msp")

    def bare_evaluate():
        bare_read()
        np.sort(oodlake.create_detector("msp").score(logits=logits))

    limit = best_time(bare_read)
    for work, run in (
        ("open and read", read),
        ("`ls`", lambda: Survey(store.layout)),
        ("`verify`", lambda: verify(store.layout)),
    ):
        yield Line(f"{work}, {name}", best_time(run), limit, "read the files", 3, True)
    yield Line(
        f"evaluate msp, {name}",
        best_time(evaluate, 2, 10),
        best_time(bare_evaluate),
        "read, score, sort",
        3,
        True,
    )
    if n_rows > 1_000_000 or n_shards > 1000:  # what planning does: look each digest up
        outputs = stored(store, "val")
        digests = outputs.rows["digest"].shuffle(0)
        planning = best_time(lambda: Pool(folder, list(outputs.placement.shards)).find(digests))
        joining = best_time(lambda: digests.to_frame().join(bare_read(), on="digest"))
        yield Line(f"plan, {name}", planning, joining, "read and join", 3, True)


def guard_line(folder):
    store, weight, _ = write_study(folder, {"id": {"val": 2000}, "fit": {"train": 5000}})
    results = oodlake.evaluate(store, id="val", fit="train", detectors="vim")
    guard = oodlake.export_guard(results, folder / "guard")
    row = {name: stored(store, "val").placement.read(name)[0] for name in ("logits", "features")}
    ours = best_time(lambda: guard.judge(**row), 200)
    limit = best_time(lambda: weight @ row["features"], 200)  # vim's matrix has the head's size
    yield Line("a vim guard on one row", ours, limit, "its matrix product", 3, True)


def bank_line(folder):
    """ImageNet's fit set is 10 GB, so this line runs only when asked for."""
    write_study(folder, {"id": {"val": 500}, "fit": {"train": 1_281_167}})
    names = (
        '["vim", "mahalanobis", "relative_mahalanobis", "knn", "nnguide", "react", "vra", "she"]'
    )
    study = folder / "study.toml"
    study.write_text(f"detectors = {names}\n{study.read_text()}")
    peak = peak_private_bytes(*evaluate_command(folder)) / 1e9
    yield Line("fit eight detectors on 1.28M × 2,048", peak, 4, "the budget", 1, True, "GB")


def lines():
    usual = shards.SHARD_BYTES
    for name in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            yield from shape_lines(name, Path(folder))
    shards.SHARD_BYTES = usual
    for part in (guard_line, bank_line) if os.environ.get("IMAGENET_SIZE") else (guard_line,):
        with tempfile.TemporaryDirectory() as folder:
            yield from part(Path(folder))
