from dataclasses import replace

import numpy as np
from scipy.stats import norm

from oodlake.measuring import measure
from oodlake.report import Report
from oodlake.run_info import DetectorInfo
from tests.engine.scored import run_info, scored


def model(name, accuracy, gaps):
    """`gaps` gives each detector's distance from right predictions to wrong and novel ones."""

    def bell(n):
        return norm.ppf((np.arange(n) + 0.5) / n)

    def labelled(dataset, role, right, drop):
        groups = [f"{role}+"] * right + [f"{role}-"] * (200 - right)
        scores = {
            d: np.r_[bell(right), bell(200 - right) - gap] - drop for d, (gap, _) in gaps.items()
        }
        return scored(dataset, groups, scores, model=name)

    novel = {detector: bell(200) - gap for detector, (_, gap) in gaps.items()}
    return [
        labelled("val", "id", accuracy * 2, 0),
        labelled("art", "covariate", accuracy, 0.5),
        scored("moss", "semantic", novel, model=name),
    ]


def verdicts(*models):
    sets = [s for each in models for s in each]
    pairs = dict.fromkeys((s.model, name) for s in sets for name in s.scores)
    info = replace(run_info(sets), detectors=tuple(DetectorInfo(m, d, d, {}) for m, d in pairs))
    return Report(measure(sets, info)).findings.select("finding", "verdict").rows()


def having(found, verdict):
    return [finding for finding, given in found if given == verdict]


def test_a_study_like_the_papers_bears_it_out():
    found = verdicts(
        model("weak", 60, {"msp": (2.0, 2), "energy": (1.0, 1.5), "gradnorm": (0.7, 1.5)}),
        model("strong", 80, {"msp": (2.5, 2.2), "energy": (1.5, 3), "gradnorm": (0.3, 1)}),
    )
    assert [finding[:10] for finding, verdict in found if verdict != "holds"] == ["Some model"] * 2


def test_the_opposite_study_refutes_it():
    found = verdicts(
        model("weak", 60, {"msp": (-0.5, 1), "energy": (2.5, 3), "gradnorm": (-1, 1)}),
        model("strong", 61, {"msp": (-1.5, 0), "energy": (1, 2), "gradnorm": (-0.5, 1.5)}),
    )
    assert [finding[:10] for finding in having(found, "holds")] == [
        "Some model",
        "Telling ID",
        "Some model",
    ]
    assert len(having(found, "does not hold")) >= 11


def test_msp_must_lead_for_every_model():
    found = verdicts(
        model("a", 60, {"msp": (2, 1), "energy": (1, 1)}),
        model("b", 70, {"msp": (2, 1), "energy": (1, 1)}),
        model("c", 80, {"msp": (1, 1), "energy": (2, 1)}),
    )
    assert any(finding.startswith("For every model") for finding in having(found, "partly"))
    assert any(finding.startswith("MSP generally") for finding in having(found, "holds"))


def test_one_model_shows_no_trend_and_one_detector_no_winner():
    found = verdicts(model("net", 70, {"msp": (2, 2)}))
    assert [finding[:10] for finding, verdict in found if verdict != "cannot be judged"] == [
        "Right ID p",
        "Telling ID",
        "The ID+ th",
    ]


def test_without_labels_nothing_can_be_judged():
    found = verdicts([scored("val", "id", [1, 2]), scored("moss", "semantic", [0])])
    assert {verdict for _, verdict in found} == {"cannot be judged"}
