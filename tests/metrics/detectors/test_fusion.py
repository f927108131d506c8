import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import oodlake
from oodlake import create_detector
from oodlake.errors import DetectorError
from oodlake.metrics.detectors.fusion import MEMBERS
from tests.metrics.detectors.samples import take
from tests.studies import SETS, TUNE, Classifier, scores_of

NET = Classifier(n_classes=6, width=24)
HEAD = {"weight": NET.weight, "bias": NET.bias}
FIT, KNOWN, NOVEL, TEST = (NET.outputs(400, signal) for signal in (0.6, 0.4, 0, 0.3))
HELD_OUT = {"id": KNOWN, "semantic": NOVEL}


def members_of(fusion):
    return [(fusion.members or MEMBERS)[number] for number in fusion.state["members"]]


def test_it_is_the_product_of_two_penalised_logistic_models():
    names = ["msp", "energy", "knn", "mahalanobis"]
    members = [create_detector(name).fit(**FIT, **HEAD) for name in names]
    known, novel, test = (
        np.column_stack([member.score(**rows) for member in members])
        for rows in (KNOWN, NOVEL, TEST)
    )
    low, middle, high = np.percentile(np.vstack([known, novel]), [25, 50, 75], axis=0)

    def probability(scores, factor):
        signals = 3 * np.arcsinh((scores - middle) / (high - low) / 3)
        return expit(factor[0] + signals @ factor[1:])

    def fitted(scores, outcomes):
        def loss(factor):
            p = probability(scores, factor)
            return 0.01 * (factor[1:] ** 2).sum() - np.log(np.where(outcomes, p, 1 - p)).mean()

        bounds = [(None, None)] + [(0, None)] * len(names)
        return minimize(loss, np.zeros(5), method="SLSQP", bounds=bounds, tol=1e-14).x

    is_known = fitted(np.vstack([known, novel]), np.arange(800) < 400)
    is_right = fitted(known, KNOWN["logits"].argmax(axis=1) == KNOWN["labels"])
    fusion = create_detector("fusion", members=names, penalty=0.02)
    scores = fusion.fit(**FIT, **HEAD, tune=HELD_OUT).score(**TEST)
    expected = probability(test, is_known) * probability(test, is_right)
    np.testing.assert_allclose(expit(scores), expected, atol=1e-5)


def test_it_beats_members_that_each_see_one_kind_of_mistake():
    random = np.random.default_rng(0)

    def draw(n, size):
        """The margin shows wrong predictions, and the features' size shows novel images."""
        margin = random.normal(0, 2, n)
        labels = (random.random(n) > expit(2 * margin)).astype(int)
        features = np.abs(random.normal(size, 1, (n, 1)))
        return {"logits": np.c_[margin, 0 * margin], "features": features, "labels": labels}

    tune = {"id": draw(2000, 6), "semantic": draw(400, 3)}
    known, novel = draw(3000, 6), draw(600, 3)
    rows = {name: np.concatenate([known[name], novel[name]]) for name in known}
    is_right = (rows["logits"].argmax(axis=1) == rows["labels"]) & (np.arange(3600) < 3000)
    fused, *single = (
        1 - roc_auc_score(is_right, create_detector(name).fit(tune=tune).score(**rows))
        for name in ("fusion", "msp", "feature_norm")
    )
    assert fused < 0.6 * min(single)


def test_a_row_scores_the_same_bits_in_any_block():
    fusion = create_detector("fusion").fit(**FIT, **HEAD, tune=HELD_OUT)
    assert members_of(fusion) == [name for name in MEMBERS if name != "s1"]
    expected = fusion.score(**TEST)
    for rows in ([0], [77], slice(3, 10), np.arange(400)[::-1]):
        np.testing.assert_array_equal(fusion.score(**take(TEST, rows)), expected[rows])


def test_by_default_it_uses_what_the_model_has():
    tune = {"id": {"logits": KNOWN["logits"], "labels": KNOWN["labels"]}}
    fusion = create_detector("fusion").fit(tune=tune)
    assert members_of(fusion) == ["msp", "max_logit", "energy", "entropy", "margin", "gen"]
    is_right = TEST["logits"].argmax(axis=1) == TEST["labels"]
    fused, single = (
        roc_auc_score(is_right, detector.score(logits=TEST["logits"]))
        for detector in (fusion, create_detector("msp"))
    )
    assert fused > single - 0.02


@pytest.mark.parametrize(
    ("parameters", "tune", "message"),
    [
        ({}, None, "needs an ID tune set"),
        ({}, {"id": {"logits": KNOWN["logits"]}}, "They need novel images"),
        ({"members": ["msp", "knn"]}, HELD_OUT, "needs"),
        ({"members": ["fusion"]}, HELD_OUT, "other detectors"),
        ({"members": ["mps"]}, HELD_OUT, "Did you mean 'msp'"),
    ],
)
def test_what_it_cannot_learn_from_is_refused(parameters, tune, message):
    with pytest.raises(DetectorError, match=message):
        create_detector("fusion", **parameters).fit(tune=tune)


def test_its_guard_gives_the_studys_scores(tmp_path):
    store = oodlake.Store(tmp_path / "store")
    sets = Classifier().fill(store)
    results = oodlake.evaluate(store, **SETS, detectors="fusion", tune=TUNE)
    oodlake.export_guard(results, tmp_path / "guard")
    scores = oodlake.load_guard(tmp_path / "guard").score(**sets["shifted"])
    np.testing.assert_array_equal(scores, scores_of(results, "fusion", "shifted"))

    # Features that a reported set lacks are of no use, though the tune sets have them.
    store.add_outputs("net", "novel", logits=sets["novel"]["logits"], replace=True)
    poorer = oodlake.evaluate(store, **SETS, detectors="fusion", tune=TUNE)
    assert (scores_of(poorer, "fusion", "shifted") != scores).all()
