"""A store, results and a guard that were written in format version 1. Never write them again."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import zarr

import oodlake
from tests.studies import Classifier, assert_same_metrics, scores_of


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "old")


@pytest.mark.parametrize("cached", [True, False])
def test_the_store_gives_the_stored_results_again(old, cli, cached):
    if not cached:
        shutil.rmtree(old / "store/cache")
    assert cli("verify", old / "store").status == 0
    assert cli("evaluate", old / "study.toml", "--results", old / "new").status == 0
    assert_same_metrics(oodlake.load_results(old / "new"), oodlake.load_results(old / "results"))


def test_imported_rows_are_whole_and_take_more(old):
    logits = Classifier().outputs(10)["logits"]
    store = oodlake.Store(old / "store")
    store.add_outputs("imported", "rows", **Classifier().outputs(2), append=True)
    results = oodlake.evaluate(store, models="imported", id="rows", detectors="max_logit")
    scores = scores_of(results, "max_logit", "rows")
    assert len(scores) == 12
    np.testing.assert_allclose(scores[:10], logits.max(axis=1), rtol=1e-5)


def test_the_results_serve_every_command(old, cli):
    results = old / "results"
    assert oodlake.load_results(results).scores.collect().height == 6 * 3 * 12
    for words in (
        ["table", results, "--layout", "ms-ood"],
        ["compare", results, "msp", "vim"],
        ["check", results, "--floor", "ms-ood:val:accuracy=0.5"],
        ["report", results],
        ["export", results, "--detector", "knn", "--store", old / "store", "-o", old / "knn"],
    ):
        assert cli(*words).status == 0, words


def test_the_guard_gives_the_stored_scores(old):
    guard, results = (
        oodlake.load_guard(old / "guard.safetensors"),
        oodlake.load_results(old / "results"),
    )
    stored = results.scores.filter(detector="vim").join(results.images, on=["dataset", "row"])
    stored = dict(stored.select("digest", "score").collect().rows())
    for rows in old.glob("store/outputs/*/shards/*/rows.parquet"):
        arrays = {name: zarr.open_array(rows.with_name(name))[:] for name in ("logits", "features")}
        for digest, score in zip(
            pl.read_parquet(rows)["digest"], guard.score(**arrays), strict=True
        ):
            assert score == pytest.approx(stored.pop(digest, score), abs=1e-6)
    assert not stored
    assert (scores_of(results, "vim", "val") >= guard.threshold).mean() == 0.75
