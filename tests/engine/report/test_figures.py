import io
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from PIL import Image
from scipy.stats import spearmanr

from oodlake.errors import ResultsError
from oodlake.report import Report, agreement
from tests.engine.scored import cell, measured, scored, study


@pytest.fixture(scope="module")
def report():
    return Report(measured(*study(0, 1200, model="a"), *study(1, 1200, model="b", decimals=0)))


def scores(report, model, detector="good", classes=None, **where):
    rows = report.results.scores.filter(pl.col("classes").eq_missing(classes))
    return rows.filter(model=model, detector=detector, **where).collect()["score"].to_numpy()


def drawn(figure):
    return ElementTree.fromstring(figure._repr_svg_())


def marks(svg, kind):
    groups = [g for g in svg.iter() if f"mark-{kind} role-mark" in g.get("class", "")]
    return [mark for group in groups for mark in group]


def test_f1_stands_against_the_shifted_sets_own_accuracy(report):
    point = report.figures["accuracy-shifted"].data.filter(
        model="b", detector="poor", dataset="art"
    )
    of = {"model": "b", "detector": "poor"}
    assert point.select("x", "y").row(0) == pytest.approx(
        [100 * cell(report.results, "ms-ood", "art", m, **of) for m in ("accuracy", "f1")]
    )


def test_the_thresholds_figure_has_the_conventional_fpr_across(report):
    point = report.figures["thresholds"].data.filter(model="a", detector="good")
    of = {"model": "a", "detector": "good"}
    assert point.select("x", "y").row(0) == pytest.approx(
        [100 * cell(report.results, p, "mean", "fpr", **of) for p in ("conventional", "ms-ood")]
    )


def test_a_point_for_each_pair_and_a_trend_for_each_detector(report):
    figure = report.figures["accuracy-novel"]
    for chosen, points, lines in [(figure, 4, 2), (figure.select(detectors=["poor"]), 2, 1)]:
        svg = drawn(chosen)
        assert (len(marks(svg, "symbol")), len(marks(svg, "line"))) == (points, lines)


@pytest.mark.parametrize("model", ["a", "b"])  # b's scores are heavily tied
def test_the_area_under_each_drawn_roc_curve_is_the_auroc(report, model):
    for row in report.figures["roc"].data.filter(model=model).to_dicts():
        of = {"model": model, "detector": row["detector"]}
        exact = cell(report.results, "ms-ood", row["dataset"], "auroc", **of)
        assert np.trapezoid(row["y"], row["x"]) / 1e6 == pytest.approx(exact, abs=0.002)


def test_risk_is_the_error_rate_of_the_highest_scores(report):
    right, wrong = (scores(report, "a", dataset="blur", group=f"covariate{sign}") for sign in "+-")
    errors = np.r_[0 * right, 1 + 0 * wrong][np.argsort(-np.r_[right, wrong])]
    curve = report.figures["risk-coverage"].data.filter(model="a", detector="good", dataset="blur")
    for coverage, risk in zip(*curve.select("x", "y").row(0), strict=True):
        taken = round(coverage / 1000 * errors.size)
        assert risk / 1000 == pytest.approx(errors[:taken].mean(), abs=0.00051)


def test_a_class_subsets_histograms_use_its_own_id_rows_and_threshold(report):
    rows = report.figures["histograms"].data.filter(model="a", detector="good", dataset="art")
    groups = {"ID+": "id+", "ID−": "id-", "C-OOD+": "covariate+", "C-OOD−": "covariate-"}
    threshold = cell(report.results, "ms-ood", "art", "f1", "threshold", model="a", detector="good")
    assert rows["group"].to_list() == list(groups)
    for row in rows.to_dicts():
        values = scores(report, "a", classes="art", group=groups[row["group"]])
        inner = row["start"] + row["step"] * np.arange(1, len(row["y"]))
        counts, _ = np.histogram(values, [-np.inf, *inner, np.inf])
        assert row["y"] == pytest.approx(1000 * counts / values.size, abs=0.51)
        assert row["threshold"] == threshold


def test_a_group_keeps_its_colour_from_set_to_set(report):
    def colours(dataset):
        svg = drawn(report.figures["histograms"].select(dataset=dataset, detectors=["good"]))
        return {
            m.get("aria-label").split("group: ")[1]: m.get("stroke") for m in marks(svg, "line")
        }

    shifted, novel = colours("art"), colours("moss")
    assert shifted["ID+"] == novel["ID+"] and len({*shifted.values(), *novel.values()}) == 5


def test_agreement_is_spearman_and_the_share_of_other_decisions(report):
    row = report.figures["agreement-across-models"].data.filter(
        model="a", detector="good", other_model="b"
    )
    both = [("a", "good"), ("b", "poor")]
    first, second = (scores(report, *pair) for pair in both)
    ours, theirs = (np.sort(scores(report, *pair, dataset="val"))[60] for pair in both)
    assert row["other"][0][1] == "poor"
    assert row["spearman"][0][1] == round(1000 * spearmanr(first, second).statistic)
    assert row["differ"][0][1] == round(1000 * np.mean((first >= ours) != (second >= theirs)))


def test_models_are_compared_image_by_image_or_not_at_all(monkeypatch):
    monkeypatch.setattr(agreement, "MOST_IMAGES", 30)
    values, order = np.arange(100.0), np.random.default_rng(0).permutation(100)
    sets = [
        scored("val", "id", values, model="a", digest=[b"x"] * 100),
        scored("val", "id", values[order], model="shuffled", rows=order),
        scored("val", "id", values, model="other-keys", rows=order + 100),
        scored("val", "id", values, model="other-bytes", digest=[b"y"] * 100),
    ]
    rows = Report(measured(*sets)).figures["agreement-across-models"].data.filter(model="a")
    assert rows.select("other_model", "spearman").rows() == [("a", [1000]), ("shuffled", [1000])]


@pytest.mark.parametrize(
    "odd", [[7.0] * 4, [-np.inf, 0, 1, np.inf], [-1.7e308, 0, 1e-320, 1.7e308]]
)
def test_constant_and_extreme_scores_are_drawn(odd):
    results = measured(scored("val", ["id+", "id-"] * 2, {"odd": odd, "plain": [1, 2, 3, 4]}))
    for figure in Report(results).figures.values():
        assert "NaN" not in figure._repr_svg_()


def test_a_figure_saves_as_pdf_svg_and_png(report, tmp_path):
    for ending in ("pdf", "svg", "PNG"):
        report.figures["roc"].select(model="b").save(tmp_path / f"roc.{ending}")
    assert (tmp_path / "roc.pdf").read_bytes().startswith(b"%PDF")
    assert len(marks(ElementTree.parse(tmp_path / "roc.svg").getroot(), "line")) == 2 * 5
    assert Image.open(io.BytesIO((tmp_path / "roc.PNG").read_bytes())).width > 2000
    with pytest.raises(ResultsError, match=r"Use \.pdf"):
        report.figures["roc"].save(tmp_path / "roc.gif")


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"modle": "a"}, "Did you mean 'model'"),
        ({"detectors": ["god"]}, "Did you mean 'good'"),
        ({"detectors": "good"}, "a list of names"),
    ],
)
def test_a_wrong_choice_is_refused(report, choice, message):
    with pytest.raises(ResultsError, match=message):
        report.figures["roc"].select(**choice)
