"""The oracle against SciPy's densities and the paper's formulas, written out in probabilities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from scipy.stats import chisquare, multivariate_normal

from oodlake.errors import ArrayError
from oodlake.metrics.bayes import HEADS, BayesOracle, FiniteTable, GaussianMixture


def random_mixture(random, count, width):
    roots = random.normal(size=(count, width, width))
    return random.normal(size=(count, width)), roots @ roots.mT + 0.5 * np.eye(width)


@pytest.mark.parametrize("seed", range(5))
def test_mixtures_agree_with_scipy(seed):
    random = np.random.default_rng(seed)
    width, weight = 1 + seed, random.uniform(0.2, 5)
    means, covariances = random_mixture(random, 4, width)
    shares, labels = random.uniform(1, 3, 4), np.array([2, 0, 1, 0])
    oracle = BayesOracle(
        GaussianMixture(means, covariances, shares, labels),
        GaussianMixture(np.ones((2, width)), [4.0, 9.0]),
        weight,
    )
    x = random.normal(size=(50, width)) * 2

    joint = np.zeros((50, 3))
    for mean, covariance, share, label in zip(means, covariances, shares, labels, strict=True):
        joint[:, label] += share / shares.sum() * multivariate_normal(mean, covariance).pdf(x)
    outlier = sum(multivariate_normal(np.ones(width), v).pdf(x) for v in (4, 9)) / 2
    q = joint.sum(1) / (joint.sum(1) + weight * outlier)
    p = joint / joint.sum(1, keepdims=True)

    assert_allclose(oracle.class_probabilities(x), p, rtol=1e-9)
    assert_allclose(oracle.s1(x), q, rtol=1e-9)
    assert_allclose(oracle.s2(x), q * p.max(1), rtol=1e-9)
    assert_allclose(oracle.s3(x), q * (p.max(1) - 1 / 3) + 1 / 3, rtol=1e-9)
    assert_allclose(oracle.oe_prediction(x), q[:, None] * p + (1 - q[:, None]) / 3, rtol=1e-9)
    assert_allclose(softmax(oracle.logits(x, "background"), axis=1)[:, -1], 1 - q, rtol=1e-9)
    assert_allclose(softmax(oracle.logits(x, "shared")[:, :-1], axis=1), p, rtol=1e-9)
    assert_allclose(expit(oracle.logits(x, "shared")[:, -1]), q, rtol=1e-9)
    assert_allclose(expit(oracle.logits(x, "discriminator")), q[:, None], rtol=1e-9)


def test_p3_theorem_1():
    # At point 0, p(x|i) = 0.6 and p(x|o) = 0.4.
    oracle = BayesOracle(FiniteTable([[42, 12, 6], [10, 10, 20]]), FiniteTable([4, 6]))
    assert_allclose(oracle.s1([0]), [0.6])
    assert_allclose(oracle.class_probabilities([0]), [[0.7, 0.2, 0.1]])
    assert_allclose(oracle.oe_prediction([0]), [[0.5533, 0.2533, 0.1933]], atol=5e-5)
    assert_allclose(oracle.s3([0]), [0.5533], atol=5e-5)
    assert_allclose(oracle.logits([0], "background"), np.log([[0.42, 0.12, 0.06, 0.4]]))


def test_log_odds_stay_exact_where_the_densities_underflow():
    oracle = BayesOracle(GaussianMixture([[1.0]]), GaussianMixture([[-1.0]]))
    x = np.array([[-9000.0], [50.0], [9000.0]])
    assert_allclose(oracle.logits(x, "discriminator"), 2 * x, rtol=1e-9)


@pytest.mark.parametrize("objective", HEADS)
def test_zeros_in_a_table_give_finite_logits(objective):
    oracle = BayesOracle(FiniteTable([[1, 0], [0, 0], [1, 2]]), FiniteTable([0, 1, 1]))
    assert np.isfinite(oracle.logits([0, 1, 2], objective)).all()
    assert_allclose(oracle.s1([0, 1, 2]), [1, 0, 0.6])
    assert_allclose(oracle.class_probabilities([0, 1]), [[1, 0], [0.5, 0.5]])


def test_samples_follow_their_distribution_and_seed():
    means, covariances = random_mixture(np.random.default_rng(0), 2, 2)
    mixture = GaussianMixture(means, covariances, weights=[1, 3], labels=[1, 0])
    points, labels = mixture.sample(200_000, seed=1)
    assert labels.mean() == pytest.approx(0.25, abs=0.005)
    assert_allclose(points[labels == 1].mean(0), means[0], atol=0.03)
    assert_allclose(np.cov(points[labels == 0].T), covariances[1], atol=0.04)
    assert np.array_equal(mixture.sample(5, 2).points, mixture.sample(5, 2).points)

    counts = np.array([[1, 2], [3, 4], [5, 6]])
    rows, labels = FiniteTable(counts).sample(21_000, seed=1)
    assert chisquare(np.bincount(rows * 2 + labels), counts.ravel() * 1000).pvalue > 0.01


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: GaussianMixture([1, 2]), "components, width"),
        (lambda: GaussianMixture([[np.nan]]), "finite"),
        (lambda: GaussianMixture([[0, 0]], [[[1, 2], [2, 1]]]), "positive definite"),
        (lambda: GaussianMixture([[0, 0]], [[[1, 0.5], [0, 1]]]), "symmetric"),
        (lambda: GaussianMixture([[0, 0], [1, 1]], np.eye(2)), "covariances must be a number"),
        (lambda: GaussianMixture([[0]], weights=[1, 2]), "one entry"),
        (lambda: GaussianMixture([[0]], labels=[-1]), "class indices"),
        (lambda: GaussianMixture([[0]]).log_joint([[0, 0]]), r"\(rows, 1\)"),
        (lambda: FiniteTable([1, -1]), "negative"),
        (lambda: FiniteTable([[1, 2], [3]]), "rectangular"),
        (lambda: FiniteTable([1, 1]).log_joint([-1]), "from 0 to 1"),
        (lambda: BayesOracle(FiniteTable([1]), GaussianMixture([[0]])), "two tables"),
        (lambda: BayesOracle(FiniteTable([1]), FiniteTable([1]), 0), "above 0"),
        (lambda: BayesOracle(FiniteTable([1, 0]), FiniteTable([1, 0])).s1([1]), "undefined"),
        (lambda: BayesOracle(FiniteTable([1]), FiniteTable([1])).logits([0], "share"), "'shared'"),
    ],
)
def test_bad_input_is_refused(build, cause):
    with pytest.raises(ArrayError, match=cause):
        build()
