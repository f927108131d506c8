import numpy as np
import pytest

from benchmarks.synthetic_results import synthetic_results
from oodlake.tables import summary
from tests.engine.scored import cell, measured, scored, study


def figures(text, detector):
    return [line.split()[1:] for line in text.splitlines() if line.startswith(detector)]


def test_the_means_come_first_and_then_each_set():
    results = measured(*study())

    def mean(protocol, sets, metric):
        values = [cell(results, protocol, name, metric, detector="good") for name in sets]
        return f"{100 * np.mean(values):.2f}"

    means, by_set = figures(summary(results), "good")
    assert means == [
        *(mean("ms-ood", ["val"], metric) for metric in ("accuracy", "auroc", "fpr")),
        *(mean("ms-ood", ["blur", "art"], metric) for metric in ("auroc", "f1")),
        *(mean(p, ["mean"], m) for p in ("ms-ood", "conventional") for m in ("auroc", "fpr")),
    ]
    assert by_set[-1] == mean("conventional", ["noise"], "auroc")


@pytest.mark.parametrize("models", [1, 2])
def test_a_large_study_fits_the_terminal_whole(models):
    results = synthetic_results(models, 30, 400)
    text = summary(results)
    assert max(map(len, text.splitlines())) <= 100
    assert "another_detector_25" in text
    assert ("imagenet-sketch" if models == 1 else "oodlake table") in text


def test_each_tpr_gets_a_column():
    sets = scored("val", "id", range(1, 11)), scored("moss", "semantic", [1, 2, 5, 9])
    text = summary(measured(*sets, tpr=(0.9, 0.5)))
    assert "FPR@90  FPR@50" in text
    assert figures(text, "msp") == [["62.50", "75.00", "25.00"]]


def test_m7_an_undefined_figure_is_left_out_and_not_zero():
    assert figures(summary(measured(scored("val", "id+", [1, 2]))), "msp") == [["100.00"]]


def test_an_unlabelled_covariate_set_is_judged_against_the_id_set():
    text = summary(measured(scored("val", ["id+", "id-"], [2, 1]), scored("art", "covariate", [0])))
    assert "shifted vs ID" in text and "has no labels" in text


def test_with_nothing_to_measure_the_notes_say_why():
    text = summary(measured(scored("val", "id", [1, 2]), notes=("Mind \x1b[2J this.",)))
    assert text.startswith("No metric could be computed.")
    assert r"Note: Mind \x1b[2J this." in text and "it lacks a semantic set" in text
