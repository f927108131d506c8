import numpy as np
import pytest
from scipy import stats

from oodlake.measuring.layout import Layout
from oodlake.report import Report
from oodlake.report.contests import contests_of
from oodlake.report.ranking import rank_detectors
from oodlake.tables.lookup import Lookup
from tests.engine.scored import cell, measured, scored, study


def advice(*sets, **settings):
    rows = Report(measured(*sets, **settings)).recommendations.to_dicts()
    return {row["images"]: row for row in rows}


def test_the_better_detector_is_picked_for_every_kind_of_image():
    results = measured(*study(n=1200))
    picks = Report(results).recommendations
    assert picks.select("images", "detector", "verdict").rows() == [
        (kind, "good", "more than noise") for kind in ("misclassified", "shifted", "novel")
    ]
    for pick, sets in zip(picks.to_dicts(), (["val"], ["blur", "art"], ["mean"]), strict=True):
        for column, metric in [("auroc", "auroc"), ("at_threshold", pick["metric"])]:
            values = [cell(results, "ms-ood", name, metric, detector="good") for name in sets]
            assert pick[column] == pytest.approx(np.mean(values))


def test_the_test_is_delongs_from_the_comparison_matrix():
    random = np.random.default_rng(1)
    sizes = {"val": 40, "a": 15, "b": 25}
    scores = {
        name: {
            d: random.normal(lift * (name == "val"), size=n).round(1)
            for d, lift in [("x", 2), ("y", 1), ("z", 0)]
        }
        for name, n in sizes.items()
    }
    sets = [scored(name, "id" if name == "val" else "semantic", scores[name]) for name in sizes]
    row = Report(measured(*sets)).ranking.filter(detector="y").row(0, named=True)

    def wins(detector, name):
        return (np.sign(scores["val"][detector][:, None] - scores[name][detector]) + 1) / 2

    gaps = [(wins("x", name) - wins("y", name)) / 2 for name in "ab"]
    parts = [sum(gap.mean(axis=1) for gap in gaps), *(gap.mean(axis=0) for gap in gaps)]
    error = np.sqrt(sum(part.var(ddof=1) / part.size for part in parts))
    behind, rivals, t = sum(gap.mean() for gap in gaps), 2, stats.t(39)
    assert row["behind"] == pytest.approx(behind)
    assert row["p_value"] == pytest.approx(rivals * 2 * t.sf(behind / error))
    assert row["behind_low"] == pytest.approx(behind - error * t.isf(0.025 / rivals))


@pytest.mark.parametrize(("detectors", "copies"), [(2, 1), (12, 1), (2, 6)])
def test_among_equal_detectors_the_leader_seldom_beats_any(detectors, copies):
    """Copies stand for corruptions of the same pictures. Taken as independent they fail this."""
    random = np.random.default_rng(detectors)
    right = np.arange(80) < 45

    def draw():
        scores = {str(i): right + random.normal(size=80) for i in range(detectors)}
        return [
            scored("val", "id+", {name: s[:5] for name, s in scores.items()}),
            *(
                scored(f"c{i}", np.where(right, "covariate+", "covariate-"), scores)
                for i in range(copies)
            ),
        ]

    lookup = Lookup(measured(*draw()))
    beaten = []
    for _ in range(100):
        layout = Layout(draw(), lookup.info)
        ranking = rank_detectors(layout, contests_of(layout, lookup), lookup)
        beaten.append((ranking.filter(detector="0")["p_value"].item() or 1) < 0.05)
    assert sum(beaten) <= 6  # at most 2.5 are expected


def test_detectors_that_rank_alike_tie():
    scores = np.random.default_rng(0).normal(size=60)
    pick = advice(scored("val", ["id+", "id-"] * 30, {"a": scores, "b": np.exp(scores)}))
    assert [pick["misclassified"][k] for k in ("detector", "lead", "verdict", "as_good")] == [
        "a",
        0,
        "within noise",
        ["b"],
    ]


def test_a_few_images_prove_nothing():
    scores = {"a": [*range(50), -1, -2], "b": [*range(50), 98, 99]}
    pick = advice(scored("val", ["id+"] * 50 + ["id-"] * 2, scores))["misclassified"]
    assert (pick["detector"], pick["verdict"], pick["p_value"]) == ("a", "too few images", None)


def test_without_labels_sets_are_told_from_the_id_set():
    picks = advice(
        scored("val", "id", [3, 4]),
        scored("art", "covariate", [3]),
        scored("moss", "semantic", [0]),
    )
    assert {k: (v["protocol"], v["auroc"], v["verdict"]) for k, v in picks.items()} == {
        "shifted": ("g-odin", 0.75, "no rival"),
        "novel": ("conventional", 1, "no rival"),
    }


def test_the_training_outliers_do_not_decide_the_pick():
    sets = [
        scored("val", "id+", {"a": [1, 3], "b": [1, 3]}),
        scored("test", "semantic", {"a": [2], "b": [0]}),
        scored("trained-on", "semantic", {"a": [0], "b": [4]}),
    ]
    assert advice(*sets)["novel"]["detector"] == "a"
    assert advice(*sets, options={"trained-on": {"in_mean": False}})["novel"]["detector"] == "b"
