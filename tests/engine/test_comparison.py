import io
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from pytest import approx
from scipy import stats

import oodlake
from oodlake import metrics
from oodlake.comparison import paired_differences
from oodlake.errors import ResultsError
from tests.engine.scored import cell, measured, scored, study
from tests.metrics import naive

GOOD, POOR = ("net", "good"), ("net", "poor")


@pytest.fixture(scope="module")
def results():
    return measured(*study())


def scores(results, detector, dataset):
    rows = results.scores.filter(pl.col("classes").is_null(), detector=detector, dataset=dataset)
    return rows.collect()["score"].to_numpy()


def shuffled(one, **changes):
    """The same images in another order, as the model "twin"."""
    order = np.random.default_rng(0).permutation(one.rows.height)
    rows = one.rows[order].with_columns(**changes)
    return replace(
        one, model="twin", rows=rows, scores={d: s[order] for d, s in one.scores.items()}
    )


def test_agreement_against_scipy(results):
    table = oodlake.compare(results, GOOD, POOR).agreement
    assert table["dataset"].to_list() == ["val", "blur", "art", "moss", "noise", "all"]
    x, y = (scores(results, name, "moss") for name in ("good", "poor"))
    cuts = [naive.threshold(scores(results, name, "val"), 0.95) for name in ("good", "poor")]
    expected = (
        stats.spearmanr(x, y)[0],
        stats.kendalltau(x, y)[0],
        np.mean((x >= cuts[0]) != (y >= cuts[1])),
    )
    assert table.select("spearman", "kendall", "differing").row(3) == approx(expected)
    assert table["rows"][-1] == table["rows"][:-1].sum()


def test_differences_agree_with_the_metrics_and_with_delong(results):
    table = oodlake.compare(results, POOR, GOOD, resamples=2000).differences
    for row in table.iter_rows(named=True):
        where = results, row["protocol"], row["dataset"], row["metric"]
        assert row["difference"] == approx(
            cell(*where, detector="poor") - cell(*where, detector="good")
        )
    assert table["p_holm"].to_numpy() == approx(metrics.holm(table["p"]))
    assert set(table.filter(protocol="ms-ood", dataset="all")["better"]) == {"second"}
    sides = ([scores(results, d, name) for name in ("val", "moss")] for d in ("poor", "good"))
    row = table.filter(protocol="conventional", dataset="moss", metric="auroc")
    expected = metrics.delong_test(*sides)[:3]
    assert row.select("difference", "low", "high").row(0) == approx(expected, abs=0.002)


def test_equal_detectors_are_told_apart_one_time_in_twenty():
    random, n = np.random.default_rng(0), 400
    tests = [(("net", "a"), ("net", "b"), "conventional", "mean", "auroc")]

    def one(name, role, mean):
        shared = random.normal(mean, size=n)
        return scored(name, role, {d: shared + random.normal(size=n) / 2 for d in "ab"})

    def p():
        results = measured(one("val", "id", 1.5), one("x", "semantic", 0), one("y", "semantic", 1))
        return paired_differences(results, tests, resamples=96)["p"].item()

    found = np.array([p() for _ in range(300)])
    assert 0.02 < (found < 0.05).mean() < 0.08
    assert stats.kstest(found, "uniform").pvalue > 0.01


@pytest.mark.parametrize("by_digest", [False, True])
def test_rows_are_paired_by_image_not_by_position(by_digest):
    sets = study(n=60)
    if by_digest:
        digest = pl.col("key").cast(pl.Binary)
        sets = [replace(s, rows=s.rows.with_columns(digest=digest)) for s in sets]
    renamed = {"key": "moved/" + pl.col("key")} if by_digest else {}
    both = oodlake.compare(
        measured(*sets, *(shuffled(s, **renamed) for s in sets)), GOOD, ("twin", "good")
    )
    assert set(both.agreement.select("spearman", "kendall", "differing").rows()) == {(1, 1, 0)}
    assert set(both.differences.select("low", "high", "p", "better").rows()) == {(0, 0, 1, None)}


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [
        ({}, {"key": ["val/0.png", "x"]}, r"keys differ, as for 'val/1.png'"),
        (
            {"digest": [b"a", b"b"]},
            {"digest": [b"a", b"c"]},
            r"contents differ, as for 'val/1.png'",
        ),
        ({"category": ["0", "1"]}, {"category": ["1", "0"]}, "labels differ"),
    ],
)
def test_other_images_are_refused(ours, theirs, cause):
    first, second = (measured(scored("val", "id", [1, 2], **columns)) for columns in (ours, theirs))
    with pytest.raises(ResultsError, match=f"'val' is not the same images.*{cause}"):
        oodlake.compare(first, ("net", "msp"), other=second)


def test_runs_with_other_sets_are_compared_on_the_rows_that_they_share(results):
    fewer = measured(*study()[:-1])
    table = oodlake.compare(results, GOOD, other=fewer, resamples=9).differences
    assert set(table["dataset"]) == {"val", "blur", "art", "moss"}
    with pytest.raises(ResultsError, match="same sets"):
        paired_differences(results, [(GOOD, GOOD, "ms-ood", "all", "auroc")], other=fewer)
    with pytest.raises(ResultsError, match="300 rows against 200"):
        oodlake.compare(results, GOOD, other=measured(*study(n=200)))


@pytest.fixture
def folder(tmp_path):
    measured(*study(n=100), *study(1, 100, model="a:b")).save(tmp_path / "r")
    return tmp_path / "r"


def test_the_command_alone_sets_each_against_the_best(cli, folder):
    out = cli("compare", folder).out
    assert "net:good" in out and "a:b:poor" in out and "Each model's best" in out
    table = pl.read_csv(io.StringIO(cli("compare", folder, "--format", "csv").out))
    assert table["first_detector"].to_list() == ["poor", "poor", "good"]
    assert table["better"].to_list() == ["second", "second", None]


def test_the_command_on_a_pair_and_on_two_runs(cli, folder, tmp_path):
    done = cli("compare", folder, "net:good", "a:b:poor", "--metric", "f1", "--format", "markdown")
    assert done.status == 0 and "kendall" in done.out and "| f1 " in done.out
    measured(*study(n=100, shift=1)).save(tmp_path / "worse")
    out = cli("compare", tmp_path / "worse", "--against", folder, "--format", "csv").out
    assert pl.read_csv(io.StringIO(out))["better"].to_list() == ["second", "second"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("good poor", "could be net:good, a:b:good"),
        ("net:god net:poor", "Did you mean 'net:good'"),
        ("net:good", "Name what to compare"),
        ("net:good net:poor --metric auc", "Did you mean"),
        ("--resamples 0", "resamples is 0"),
    ],
)
def test_the_command_refuses(cli, folder, words, message):
    done = cli("compare", folder, *words.split())
    assert done.status == 2 and message in done.err
