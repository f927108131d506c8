"""The oracle in a store, and regret."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import norm

import oodlake
from oodlake.errors import ArrayError, ResultsError
from oodlake.metrics.bayes import BayesOracle, FiniteTable, GaussianMixture
from oodlake.oracle import add_oracle, regret

INLIERS = GaussianMixture([[-1, 0], [1, 0]])
TRAINING_OUTLIERS = GaussianMixture([[0, 3], [0, -3], [6, 0], [-6, 0]], 1.5)
BETWEEN_THE_CLASSES = GaussianMixture([[0, 0]], 0.01)
ORACLE = BayesOracle(INLIERS, TRAINING_OUTLIERS)
SETS = {
    "test": INLIERS.sample(20_000, seed=0),
    "seen": TRAINING_OUTLIERS.sample(20_000, seed=1).points,
    "unseen": BETWEEN_THE_CLASSES.sample(20_000, seed=2).points,
}
DETECTORS = ["s1", "s2", "s3", "msp", "max_logit", "energy"]


def evaluate(store, semantic=("seen",), detectors=("s1", "msp")):
    return oodlake.evaluate(store, id="test", semantic=list(semantic), detectors=list(detectors))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    store = oodlake.Store(tmp_path_factory.mktemp("store"))
    add_oracle(store, ORACLE, SETS)
    for objective in ("plain", "oe", "background", "discriminator"):
        add_oracle(store, ORACLE, SETS, name=objective, objective=objective)
    add_oracle(store, BayesOracle(INLIERS, BETWEEN_THE_CLASSES), SETS, name="told")
    return evaluate(store, ["seen", "unseen"], DETECTORS)


def regrets(table, **equal):
    return table.filter(**equal)["regret"].to_numpy()


def test_s1_is_unbeaten_on_the_training_outliers(results):
    table = regret(results).filter(dataset="seen")
    assert table["regret"].min() > -1e-6
    assert (regrets(table, model="bayes", detector="s3") > 0.01).all()
    assert (regrets(table, model="plain") > 0.1).all()
    for model in ("background", "discriminator"):
        assert regrets(table, model=model, detector="s1") == pytest.approx([0, 0], abs=1e-6)


def test_s2_and_s3_can_win_on_other_outliers(results):
    table = regret(results).filter(dataset="unseen", model="bayes", metric="auroc")
    for score in ("s2", "s3"):
        assert regrets(table, detector=score).item() < -0.5
    # An oracle that knows those outliers is the true bound.
    assert regrets(regret(results, "told"), dataset="unseen").min() > -1e-6


def test_the_optimal_oe_model_scores_as_s3(results):
    table = regret(results, detector="s3")
    for model, detector in [("oe", "msp"), ("background", "s3")]:
        assert regrets(table, model=model, detector=detector) == pytest.approx(0, abs=1e-6)


def test_the_optimum_is_the_closed_form_for_two_gaussians(tmp_path):
    oracle = BayesOracle(GaussianMixture([[1], [1]]), GaussianMixture([[-1]]))
    sets = {"test": oracle.inliers.sample(50_000, 0), "seen": oracle.outliers.sample(50_000, 1)[0]}
    add_oracle(store := oodlake.Store(tmp_path), oracle, sets)
    blind = regret(evaluate(store)).filter(dataset="seen", detector="msp").sort("metric")
    auroc, fpr = norm.cdf(2 / np.sqrt(2)), norm.cdf(norm.ppf(0.95) - 2)
    assert blind["optimum"].to_list() == pytest.approx([auroc, fpr], abs=0.01)
    assert blind["regret"].to_list() == pytest.approx([auroc - 0.5, 1 - fpr], abs=0.01)


def test_p3_s3_is_stored_as_its_log_odds(tmp_path):
    oracle = BayesOracle(FiniteTable([[42, 12, 6], [0, 0, 40]]), FiniteTable([4, 6]))
    sets = {"test": [0, 1], "seen": [1]}
    add_oracle(store := oodlake.Store(tmp_path), oracle, sets, objective="background")
    scores = evaluate(store, detectors=["s3"]).scores.filter(pl.col("dataset") == "test").collect()
    assert scores.sort("row")["score"].to_list() == pytest.approx([-0.7082, -0.4055], abs=5e-5)


def test_other_rows_and_a_missing_oracle_are_refused(tmp_path):
    store, sample = oodlake.Store(tmp_path), INLIERS.sample(50, seed=0)
    with pytest.raises(ArrayError, match="points must be"):
        add_oracle(store, ORACLE, {"test": sample, "seen": np.zeros((5, 3))})
    add_oracle(store, ORACLE, {"test": sample, "seen": SETS["seen"][:50]})
    add_oracle(
        store, ORACLE, {"test": INLIERS.sample(50, 9), "seen": SETS["seen"][:50]}, name="net"
    )
    results = evaluate(store)
    with pytest.raises(ResultsError, match=r"'test'.*rows of 'net' are not"):
        regret(results)
    with pytest.raises(ResultsError, match="Did you mean 'bayes'"):
        regret(results, "baye")
    with pytest.raises(ResultsError, match="detector 's3'"):
        regret(results, detector="s3")
