from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from pytest import approx

from oodlake.errors import ArrayError, ResultsError, StudyError
from oodlake.run_info import HIGHER_IS_BETTER
from tests.engine.scored import cell, measured, scored, study
from tests.metrics import naive


def labelled(name, role, right, wrong, **keywords):
    groups = [f"{role}+"] * len(right) + [f"{role}-"] * len(wrong)
    return scored(name, groups, [*right, *wrong], **keywords)


def test_p1_the_example_of_averly_and_chao():
    results = measured(
        labelled("val", "id", range(1, 21), [0.5, 1.5, 2, 8]),
        labelled("c", "covariate", [1, 3, 5, 9], [0, 2, 4]),
        scored("s", "semantic", [0, 1, 1.5, 1.8, 6]),
    )
    assert cell(results, "ms-ood", "val", "fpr", "threshold") == 2
    assert [cell(results, "ms-ood", name, "fpr") for name in ("val", "s")] == [0.5, 0.2]
    shifted = [cell(results, "ms-ood", "c", metric) for metric in ("precision", "tpr", "f1")]
    assert shifted == [3 / 5, 3 / 4, 2 / 3]
    assert cell(results, "conventional", "s", "fpr", "threshold") == 1
    assert cell(results, "conventional", "s", "fpr") == 0.8


def test_every_row_can_be_rebuilt_from_the_scores():
    results = measured(*study(n=120, decimals=1), tpr=(0.95, 0.55))
    scores = results.scores.filter(detector="poor").collect()

    def rows(groups, dataset=None, classes=None):
        found = scores.filter(pl.col("group").str.contains(groups))
        found = found.filter(pl.col("classes").eq_missing(classes))
        return found.filter(pl.col("dataset") == dataset if dataset else True)["score"].to_numpy()

    ids, right, known = rows("id"), rows(r"id\+"), rows("id|covariate")
    cut_ids, cut_right = rows("id", None, "art"), rows(r"id\+", None, "art")
    sides = {
        ("g-odin", "blur"): (ids, rows("", "blur"), ids),
        ("g-odin", "art"): (cut_ids, rows("", "art", "art"), cut_ids),
        ("scod", "all"): (right, rows("id-|semantic"), right),
        ("ms-ood", "val"): (right, rows("id-"), right),
        ("ms-ood", "blur"): (rows(r"\+", "blur"), rows("-", "blur"), right),
        ("ms-ood", "art"): (rows(r"\+", "art", "art"), rows("-", "art", "art"), cut_right),
        ("ms-ood", "all"): (rows(r"\+"), rows("-|semantic"), right),
    }
    with_means = {"conventional": ids, "g-odin": ids, "sem": known, "ms-ood": right}
    for protocol, accept in with_means.items():
        sides |= {(protocol, name): (accept, rows("", name), accept) for name in ("moss", "noise")}

    expected = {}
    for (protocol, dataset), (accept, reject, reference) in sides.items():
        names = ["auroc", "fpr", "fpr_ood_positive", "tpr", "aupr_in", "aupr_out"]
        if protocol == "ms-ood" and dataset in ("val", "blur", "art"):
            names += ["accuracy", "coverage", "precision", "f1", "aurc", "augrc"]
        if protocol == "ms-ood" and dataset in ("moss", "noise"):
            names += ["oscr"]
        for tpr in (0.95, 0.55):
            values = naive.every_metric(accept, reject, reference, tpr)
            values["oscr"] = values["auroc"] * right.size / ids.size
            for name in names:
                free = name.startswith(("au", "acc", "oscr"))
                expected[protocol, dataset, name, None if free else tpr] = values[name]
            row = results.metrics.filter(
                detector="poor", protocol=protocol, dataset=dataset, metric="fpr", at_tpr=tpr
            )
            facts = naive.threshold(reference, tpr), accept.size, reject.size
            assert row.select("threshold", "n_accept", "n_reject").row(0) == facts
    for (protocol, dataset, *rest), value in list(expected.items()):
        if dataset == "moss":
            expected[protocol, "mean", *rest] = (value + expected[protocol, "noise", *rest]) / 2

    table = results.metrics.filter(detector="poor")
    found = table.select("protocol", "dataset", "metric", "at_tpr", "value").rows()
    assert {row[:4]: row[4] for row in found} == approx(expected)
    assert len(found) == len(expected)
    assert set(table["metric"]) == set(HIGHER_IS_BETTER)
    own = table.filter(pl.col("dataset") != "mean")
    assert own["threshold"].is_null().equals(own["at_tpr"].is_null())
    assert table["low"].is_null().all() and results.info.notes == ()


def test_m3_no_row_is_dropped_to_balance_the_sets():
    results = measured(
        scored("val", "id", [4, 3, 1]),
        scored("a", "semantic", [2]),
        scored("b", "semantic", [2] * 3),
    )
    for name, aupr, n in (("a", 11 / 12, 1), ("b", 5 / 6, 3)):
        assert cell(results, "conventional", name, "aupr_in") == approx(aupr)
        assert cell(results, "conventional", name, "auroc") == 2 / 3
        assert cell(results, "conventional", name, "auroc", "n_reject") == n


def test_l5_means_are_unweighted_and_follow_in_mean_and_suite():
    outliers = {"a": [1], "b": [3, 3, 3], "seen": [9]}
    results = measured(
        scored("val", "id", [2, 4]),
        *(scored(name, "semantic", scores) for name, scores in outliers.items()),
        options={"seen": {"in_mean": False, "suite": "far"}, "b": {"suite": "far"}},
    )
    assert cell(results, "conventional", "mean", "auroc") == 0.75
    assert cell(results, "conventional", "mean:far", "auroc") == 0.25
    assert cell(results, "conventional", "mean", "fpr", "threshold") == 2
    assert cell(results, "conventional", "mean", "fpr_ood_positive", "threshold") is None


def test_m7_an_empty_side_gives_nulls_that_no_mean_counts():
    results = measured(
        labelled("val", "id", [2, 4], []),
        scored("a", "semantic", [1]),
        scored("cut", "semantic", [3]),
        scored("cut", "semantic", [3], classes="cut"),
        labelled("val", "id", [], [], classes="cut"),
        bootstrap=50,
    )
    for column in ("value", "low", "high"):
        assert cell(results, "ms-ood", "val", "auroc", column) is None
        assert cell(results, "ms-ood", "val", "fpr", column) is None
        assert cell(results, "ms-ood", "cut", "fpr", column) is None
    assert cell(results, "ms-ood", "val", "accuracy") == 1
    assert cell(results, "ms-ood", "mean", "auroc") == 1
    assert not results.metrics.select(pl.col(pl.Float64).is_nan().any()).max_horizontal().item()


def test_a_model_that_is_always_wrong_has_no_threshold():
    results = measured(labelled("val", "id", [], [1, 2]), scored("s", "semantic", [0]), bootstrap=9)
    assert cell(results, "ms-ood", "val", "accuracy") == cell(results, "ms-ood", "s", "oscr") == 0
    assert cell(results, "ms-ood", "val", "f1") is cell(results, "ms-ood", "s", "fpr") is None


def test_m8_nan_names_the_model_and_the_set():
    with pytest.raises(ArrayError, match=r"'net' on the set 'val' hold NaN.*val/1\.png"):
        measured(scored("val", "id", [1, np.nan]), scored("s", "semantic", [0]))


@pytest.mark.parametrize("name", ["all", "mean", "mean:near"])
def test_the_names_of_pooled_rows_are_taken(name):
    with pytest.raises(StudyError, match="Rename"):
        measured(scored("val", "id", [1]), scored(name, "semantic", [0]))


def test_protocols_that_cannot_be_computed_are_named():
    alone = measured(labelled("val", "id", [2], [1]))
    assert set(alone.metrics.select("protocol", "dataset").rows()) == {
        ("ms-ood", "val"),
        ("ms-ood", "all"),
    }
    assert [note.split()[2] for note in alone.info.notes] == [
        "conventional",
        "g-odin",
        "sem",
        "scod",
    ]
    assert measured(scored("val", "id", [1]), bootstrap=9).metrics.is_empty()

    results = measured(
        labelled("val", "id", [2], [1]),
        scored("c", "covariate", [1]),
        scored("s", "semantic", [0]),
        *(
            scored(*s, {"s1": [1]}, model="binary")
            for s in (("val", "id"), ("c", "covariate"), ("s", "semantic"))
        ),
    )
    protocols = results.metrics.filter(model="binary")["protocol"]
    assert set(protocols) == {"conventional", "g-odin", "sem"}
    assert cell(results, "ms-ood", "all", "auroc", "n_reject") == 2
    assert "net: The protocol ms-ood leaves out 'c': it has no labels." in results.info.notes
    assert any(
        n.startswith("binary: The protocol ms-ood") and "labels" in n for n in results.info.notes
    )


def test_the_bootstrap_fills_every_row_and_is_seeded_and_paired():
    sets = study()
    twins = [
        replace(s, model="twin", scores={f"d{i}": s.scores["good"] * 2 for i in range(9)})
        for s in sets
    ]
    table = measured(*sets, *twins, bootstrap=64).metrics
    assert table.select(pl.col("value").is_between("low", "high").fill_null(False).all()).item()
    assert (table["low"] < table["high"]).all()
    ends = table.filter(detector="good").select("low", "high")
    assert ends.equals(table.filter(detector="d8").select("low", "high"))
    for seed in (0, 1):
        again = measured(*sets, bootstrap=64, seed=seed).metrics.filter(detector="good")
        assert ends.equals(again.select("low", "high")) == (seed == 0)


def test_intervals_have_the_spread_of_repeated_studies():
    """Wrong strata, a fixed threshold or an unshared ID set would each show here."""
    values = [measured(*study(seed, 2000)).metrics["value"] for seed in range(150)]
    table = pl.concat(
        measured(*study(seed, 2000), bootstrap=200).metrics.with_columns(
            spread=np.std(values, axis=0)
        )
        for seed in range(4)
    )
    ratio = (pl.col("high") - pl.col("low")) / (2 * 1.96 * pl.col("spread"))
    ratios = table.filter(pl.col("metric") != "tpr").group_by("metric", "dataset").agg(ratio.mean())
    assert ratios["high"].to_numpy() == approx(1, abs=0.25)


def test_by_class_finds_the_outliers_that_get_through():
    results = measured(
        labelled("val", "id", range(1, 21), [0, 9], category=["a"] * 21 + ["b"]),
        scored("s", "semantic", [0, 1, 1, 5, 30], category=["rock"] * 3 + ["wolf"] * 2),
    )
    table = results.by_class("net", "msp", "ms-ood", "s")
    assert table.select("category", "fpr", "n_reject").rows() == [("wolf", 1, 2), ("rock", 0, 3)]
    assert table["auroc"][0] == approx(naive.auroc(range(1, 21), [5, 30]))
    table = results.by_class("net", "msp", "ms-ood", "val", tpr=0.5)
    assert table.select("category", "fpr", "tpr").rows() == [("a", 0, 0.5), ("b", 0, None)]


def test_curves_and_delong_belong_to_their_row():
    results = measured(*study())
    auroc = cell(results, "ms-ood", "art", "auroc", detector="good")
    roc = results.curve("roc", "net", "good", "ms-ood", "art")
    assert np.trapezoid(roc["tpr"], roc["fpr"]) == approx(auroc)
    risks = results.curve("risk_coverage", "net", "good", "ms-ood", "val")["risk"]
    assert risks.mean() == approx(cell(results, "ms-ood", "val", "aurc", detector="good"))
    row = results.delong("net", "good").filter(protocol="ms-ood", dataset="art").row(0, named=True)
    assert row["low"] < row["auroc"] == approx(auroc)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rock net good sem moss", "Did you mean 'roc'"),
        ("roc nett good sem moss", "Did you mean 'net'"),
        ("roc net god sem moss", "Did you mean 'good'"),
        ("roc net good msood moss", "Did you mean 'ms-ood'"),
        ("roc net good sem mos", "Did you mean 'moss'"),
        ("roc net good sem mean", "moss, noise"),
    ],
)
def test_a_wrong_name_gets_the_nearest(words, message):
    with pytest.raises(ResultsError, match=message):
        measured(*study(n=20)).curve(*words.split())
