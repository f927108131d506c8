import json
import shutil

import duckdb
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import oodlake
from oodlake.errors import ResultsError
from tests.engine.scored import measured, study


@pytest.fixture
def results(tmp_path):
    made = measured(*study(n=40), *study(1, 60, model="other"), origin={"a": [1]})
    made.save(tmp_path / "r")
    return made


def test_a_folder_gives_back_what_was_saved(results, tmp_path):
    loaded = oodlake.load_results(tmp_path / "r")
    assert loaded.info == results.info and loaded.location == results.location
    assert_frame_equal(loaded.metrics, results.metrics)
    assert_frame_equal(loaded.scores, results.scores)
    assert_frame_equal(loaded.images, results.images)
    assert loaded.scores.collect_schema().names() == (
        [
            "model",
            "detector",
            "dataset",
            "classes",
            "row",
            "key",
            "label",
            "prediction",
            "group",
            "score",
        ]
    )
    for ours, theirs in zip(
        *(r.scored_sets("other", ["poor"]) for r in (loaded, results)), strict=True
    ):
        assert (ours.dataset, ours.classes) == (theirs.dataset, theirs.classes)
        assert_frame_equal(ours.rows, theirs.rows, check_column_order=False)
        assert ours.scores["poor"].tolist() == theirs.scores["poor"].tolist()


def test_duckdb_reads_the_scores(results, tmp_path):
    table = duckdb.read_parquet(str(tmp_path / "r/scores.parquet"))
    found = table.filter("""detector = 'good' and "group" = 'id-'""").sum("score").fetchall()[0][0]
    expected = results.scores.filter(detector="good", group="id-").select(pl.sum("score"))
    assert found == pytest.approx(expected.collect().item())


def test_loaded_results_outlive_a_later_run_in_their_folder(results, tmp_path):
    earlier = oodlake.load_results(tmp_path / "r")
    measured(*study(5, 30)).save(tmp_path / "r")
    assert_frame_equal(earlier.scores, results.scores)
    earlier.save(tmp_path / "r")
    assert_frame_equal(oodlake.load_results(tmp_path / "r").scores, results.scores)


@pytest.mark.parametrize(
    "name", ["metrics.parquet", "scores.parquet", "images.parquet", "results.json"]
)
@pytest.mark.parametrize("harm", ["mixed", "cut", "lost"])
def test_a_harmed_folder_is_refused_by_the_name_of_the_file(results, tmp_path, name, harm):
    file = tmp_path / "r" / name
    if harm == "mixed":
        measured(*study(5, 30)).save(tmp_path / "later")
        shutil.copy(tmp_path / "later" / name, file)
    elif harm == "cut":
        file.write_bytes(file.read_bytes()[:100])
    else:
        file.unlink()
    with pytest.raises(ResultsError, match=name):
        oodlake.load_results(tmp_path / "r").scored_sets("net")


def test_a_newer_format_is_refused(results, tmp_path):
    (tmp_path / "r/results.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ResultsError, match="Upgrade"):
        oodlake.load_results(tmp_path / "r")
