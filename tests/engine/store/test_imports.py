import json
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
import zarr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import oodlake
from oodlake.store import shards
from tests.studies import Classifier, scores_of


def stored_logits(store, dataset="val"):
    log = store.layout.import_log("net", dataset)
    return log.outputs(log.last()).placement.read("logits")


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_stock_readers_open_a_shard(store, tmp_path):
    arrays = Classifier().outputs(50)
    store.add_model("net")
    store.add_outputs("net", "val", **arrays, keys=[f"k{i}" for i in range(50)])
    [shard] = (tmp_path / "store").glob("imports/*/*/shards/*")
    for name in ("logits", "features"):
        np.testing.assert_array_equal(zarr.open_array(shard / name, mode="r")[:], arrays[name])
    rows = pl.read_parquet(shard / "rows.parquet")
    assert pq.read_table(shard / "rows.parquet")["key"].to_pylist() == [f"k{i}" for i in range(50)]
    assert duckdb.read_parquet(str(shard / "rows.parquet")).count("digest").fetchall() == [(50,)]
    z, h = arrays["logits"].astype(float), arrays["features"].astype(float)
    p = np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)
    np.testing.assert_array_equal(rows["prediction"], z.argmax(axis=1))
    np.testing.assert_allclose(rows["gradnorm"], abs(h).sum(1) * abs(4 * p - 1).sum(1), rtol=1e-5)
    assert json.loads((tmp_path / "store/format.json").read_text()) == {"oodlake_store": 1}


@settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=5),
    shard_bytes=st.sampled_from([1, 900, 1 << 20]),
    dtype=st.sampled_from(["float16", "float32", ">f8"]),
    streamed=st.booleans(),
)
def test_rows_come_back_however_they_were_cut(
    tmp_path_factory, monkeypatch, sizes, shard_bytes, dtype, streamed
):
    monkeypatch.setattr(shards, "SHARD_BYTES", shard_bytes)
    store = oodlake.Store(tmp_path_factory.mktemp("store"))
    store.add_model("net")
    logits = np.random.default_rng(0).normal(size=(sum(sizes), 3)).astype(dtype)
    pieces = np.split(logits, np.cumsum(sizes)[:-1])
    if streamed:
        store.add_batches("net", "val", ({"logits": piece} for piece in pieces))
    for piece in () if streamed else pieces:
        store.add_outputs("net", "val", logits=piece, append=True)
    np.testing.assert_array_equal(stored_logits(store), logits)
    results = oodlake.evaluate(store, id="val", detectors="max_logit")
    np.testing.assert_array_equal(scores_of(results, "max_logit", "val"), logits.max(axis=1))
    assert results.scores.collect()["key"].to_list() == [str(i) for i in range(len(logits))]


def test_a_stream_may_reuse_its_buffer(store):
    def stream(buffer):
        for value in range(3):
            buffer[:] = value
            yield {"logits": buffer}

    store.add_model("net")
    store.add_batches("net", "val", stream(np.empty((1, 2), np.float32)))
    assert stored_logits(store).tolist() == [[0, 0], [1, 1], [2, 2]]


def test_s1_an_all_zero_chunk_reads_back(store):
    store.add_model("net")
    store.add_outputs("net", "val", logits=np.zeros((5, 2), np.float32))
    assert stored_logits(store).tolist() == [[0, 0]] * 5


GOOD = np.ones((4, 3))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"logits": np.vstack([GOOD] * 9 + [GOOD * np.nan])}, "row 36 of logits is NaN"),
        ({"logits": GOOD, "features": np.full((4, 5), np.inf)}, "features is NaN or infinite"),
        ({"logits": GOOD, "features": np.ones((3, 5))}, "features has 3"),
        ({"logits": GOOD, "features": np.ones((4, 6))}, "features has 6 columns"),
        ({"logits": np.ones((4, 2))}, "logits has 2 columns"),
        ({"logits": np.ones((4, 3, 1))}, r"shape \(rows, width\)"),
        ({"logits": np.ones((0, 3))}, "no rows"),
        ({"logits": [["a"] * 3]}, "real numbers"),
        ({"logits": [[1, 2, 3], [1]]}, "different lengths"),
        ({"logits": GOOD, "labels": [0, 1, 2, 0.5]}, "label 0.5"),
        ({"logits": GOOD, "labels": np.eye(4)}, r"labels must have the shape"),
        ({"logits": GOOD, "keys": list("abca")}, "'a' occurs twice"),
        ({"labels": [0]}, "give logits"),
    ],
)
def test_m8_bad_outputs_are_refused_by_name_and_leave_nothing(
    store, tmp_path, monkeypatch, arrays, cause
):
    monkeypatch.setattr(shards, "SHARD_BYTES", 900)
    store.add_model("net", weight=np.ones((3, 5)))
    before = files_in(tmp_path)
    with pytest.raises(oodlake.OodlakeError, match=f"'net', set 'val'.*{cause}"):
        store.add_outputs("net", "val", **arrays)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("described", "cause"),
    [
        ({"head": "sharde"}, "Did you mean 'shared'"),
        ({"weight": np.ones(3)}, "outputs, width"),
        ({"weight": np.ones((3, 2)), "bias": np.ones(2)}, "bias must be"),
        ({"weight": np.ones((3, 2)), "class_names": ["a", "b"]}, "2 class names"),
        ({"weight": np.ones((3, 2)), "head": "discriminator"}, "has 1 logit"),
        ({"weight": np.full((3, 2), np.nan)}, "NaN"),
    ],
)
def test_bad_models_are_refused(store, described, cause):
    with pytest.raises(oodlake.OodlakeError, match=cause):
        store.add_model("net", **described)


def test_imports_are_replaced_only_on_the_users_word(store, cli, tmp_path):
    store.add_model("net")
    store.add_model("net")  # the same description again is no change
    store.add_outputs("net", "val", logits=GOOD, keys=list("abcd"))
    for refused, cause in [
        (lambda: store.add_outputs("net", "val", logits=GOOD), "already"),
        (lambda: store.add_outputs("net", "val", logits=GOOD, append=True), "no keys"),
        (
            lambda: store.add_outputs("net", "val", logits=GOOD, keys=list("wxyd"), append=True),
            "'d'",
        ),
        (lambda: store.add_outputs("nett", "val", logits=GOOD), "Did you mean 'net'"),
        (lambda: store.add_model("net", head="shared"), "already"),
        (lambda: store.add_model("net", class_names=["a", "b"], replace=True), "2 class names"),
    ]:
        with pytest.raises(oodlake.OodlakeError, match=cause):
            refused()
    assert cli("gc", tmp_path / "store", "--grace", 0).status == 0
    np.testing.assert_array_equal(stored_logits(store), GOOD)
    store.add_outputs("net", "val", logits=2 * GOOD[:2], replace=True)
    cli("gc", tmp_path / "store")
    assert len(list(tmp_path.rglob("rows.parquet"))) == 1
    np.testing.assert_array_equal(stored_logits(store), 2 * GOOD[:2])
    assert cli("verify", tmp_path / "store").status == 0
    store.remove_model("net")
    assert "no outputs" in cli("ls", tmp_path / "store").out


def test_four_writers_append_at_once(store, tmp_path):
    store.add_model("net")

    def append(writer):
        own = oodlake.Store(tmp_path / "store")
        for number in range(10):
            own.add_outputs("net", "val", logits=[[writer, number]], append=True)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(append, range(4)))
    assert sorted(stored_logits(store).tolist()) == [[w, n] for w in range(4) for n in range(10)]


def test_any_name_stays_inside_the_store(store, tmp_path):
    for name in ("../up", "a/b", "A/B", "模型"):
        store.add_model(name)
        store.add_outputs(name, "../val", logits=GOOD, scores={"../s": np.arange(4)})
    results = oodlake.evaluate(store, id="../val", detectors=["../s"])
    assert set(results.detectors()) == {"../up", "a/b", "A/B", "模型"}
    assert [folder.name for folder in tmp_path.iterdir()] == ["store"]


def test_a_newer_format_is_refused(store, tmp_path):
    store.add_model("net")
    (tmp_path / "store/format.json").write_text('{"oodlake_store": 2}')
    with pytest.raises(oodlake.OodlakeError, match="Upgrade"):
        oodlake.Store(tmp_path / "store")


def test_gc_leaves_files_that_are_not_the_stores(store, cli, tmp_path):
    store.add_model("net")
    own = [tmp_path / "store" / p for p in ("cache/notes.txt", "outputs/a/shards/b/c", "blobs/x")]
    for file in own:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    assert cli("gc", tmp_path / "store", "--grace", 0, "--cache").status == 0
    assert all(file.exists() for file in own)
