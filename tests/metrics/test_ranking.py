import doctest
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from sklearn import metrics as sklearn

from oodlake import metrics
from oodlake.errors import ArrayError
from tests.metrics import naive

TWO_SIDED = {
    "auroc": metrics.auroc,
    "aupr_in": metrics.aupr_in,
    "aupr_out": metrics.aupr_out,
    "aurc": metrics.aurc,
    "augrc": metrics.augrc,
    "fpr": metrics.fpr_at_tpr,
    "fpr_ood_positive": metrics.fpr_ood_positive,
}
each_metric = pytest.mark.parametrize("name", TWO_SIDED)


def test_m1_m2_one_case_in_full():
    a, r = range(1, 21), [0, 1.5, 2, 5.5]
    assert metrics.threshold_at_tpr(a) == 2
    assert metrics.auroc(a, r) == 0.90625
    assert (metrics.fpr_at_tpr(a, r), metrics.fpr_ood_positive(a, r)) == (0.5, 0.25)
    assert (metrics.aupr_in(a, r), metrics.aupr_out(a, r)) == approx((0.9804, 0.6778), abs=5e-5)


def test_m4_ties_in_any_order():
    random = np.random.default_rng(0)
    for _ in range(10):
        a, r = random.permutation([3, 2, 2, 1]), random.permutation([2, 2, 0])
        assert metrics.auroc(a, r) == metrics.fpr_at_tpr(a, r) == 2 / 3
        assert metrics.threshold_at_tpr(a) == 1
    assert (metrics.auroc([7] * 5, [7] * 3), metrics.fpr_at_tpr([7] * 5, [7] * 3)) == (0.5, 1)


def test_m5_no_interpolation_and_decimal_tpr():
    assert metrics.threshold_at_tpr(range(1, 11)) == 1
    assert metrics.fpr_at_tpr(range(1, 11), [0.5, 1, 1.2, 3]) == 0.75
    for tpr in (0.55, np.float32(0.55), np.float64(0.55)):
        assert metrics.threshold_at_tpr(range(1, 101), tpr) == 46
    assert metrics.threshold_at_tpr(range(1, 1001), 0.9) == 101
    assert metrics.threshold_at_tpr(range(1, 1001), 1) == 1


def test_m6_scores_are_never_squashed():
    assert metrics.auroc(np.float32([101, 103, 105]), np.float32([100, 102])) == 5 / 6
    assert metrics.auroc([2**60 + 1], [2**60]) == 1
    assert metrics.fpr_at_tpr([2**60 + 1], [2**60]) == 0
    assert metrics.auroc(np.float32([1]), np.float64([1 + 1e-12])) == 0
    assert metrics.fpr_at_tpr(np.float64([1 + 1e-12]), np.float32([1])) == 0


def test_m9_the_sign_is_never_guessed():
    assert (metrics.auroc([1, 2], [3, 4]), metrics.fpr_at_tpr([1, 2], [3, 4])) == (0, 1)


@each_metric
def test_against_the_definition_with_ties_infinities_and_empty_sides(name):
    random = np.random.default_rng(1)
    values = [-np.inf, -0.0, 0.0, np.inf, *random.normal(size=12)]
    for _ in range(40):
        a, r = (random.choice(values, random.choice([0, 1, 2, 9, 40])) for _ in range(2))
        kept = a.copy()
        assert TWO_SIDED[name](a, r) == approx(naive.every_metric(a, r)[name], abs=1e-12)
        assert np.array_equal(a, kept)


def test_auroc_at_every_small_size():
    random = np.random.default_rng(6)
    for _ in range(2000):
        top = random.choice([2, 8, 500])
        a, r = (random.integers(0, top, random.integers(1, 50)) for _ in range(2))
        a += random.integers(-top, top)
        assert metrics.auroc(a, r) == approx(naive.auroc(a, r), abs=1e-15)


@pytest.mark.parametrize("dtype", ["float16", "float32", ">f8", "int64", "uint8", "bool"])
def test_any_real_type_and_layout(dtype):
    random = np.random.default_rng(2)
    a, r = (random.integers(0, top, 90).astype(dtype)[::-2] for top in (9, 6))
    a.flags.writeable = False
    expected = naive.every_metric(a, r)
    for name in ("auroc", "fpr", "fpr_ood_positive"):
        assert TWO_SIDED[name](a, r) == approx(expected[name])


@pytest.mark.parametrize("sizes", [(110_001, 100_000), (210_000, 7), (1, 210_000)])
@pytest.mark.parametrize("cores", [2, 7])
def test_auroc_in_pieces_on_threads(sizes, cores, monkeypatch):
    monkeypatch.setattr("oodlake.metrics.ranking.cores", lambda: cores)
    random = np.random.default_rng(3)
    a, r = (random.normal(size=size).round(2) for size in sizes)
    wins = stats.mannwhitneyu(a, r, method="asymptotic").statistic
    assert metrics.auroc(a, r) == approx(wins / (a.size * r.size), abs=1e-14)


@each_metric
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([1, np.nan], "NaN"),
        ([[1, 2]], "shape"),
        (3.0, "shape"),
        (["a"], "holds"),
        ([1, None], "holds"),
        ([1j], "holds"),
        ([[1], [1, 2]], "not an array"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked"),
    ],
)
def test_m8_bad_scores_are_refused_by_name(name, bad, cause):
    with pytest.raises(ArrayError, match=f"^accept .*{cause}"):
        TWO_SIDED[name](bad, [0])
    with pytest.raises(ArrayError, match=f"^reject .*{cause}"):
        TWO_SIDED[name]([], bad)


@pytest.mark.parametrize("tpr", [0, 95, -0.1, np.nan, np.inf, None, True, [0.9]])
def test_a_tpr_that_is_no_fraction_is_refused(tpr):
    with pytest.raises(ArrayError, match="tpr is"):
        metrics.fpr_at_tpr([1], [0], tpr)


def test_oscr_is_the_area_under_its_curve():
    random = np.random.default_rng(4)
    right, wrong, outliers = (random.normal(mean, size=50).round(1) for mean in (2, 1, 0))
    cuts = np.r_[np.inf, np.unique(np.r_[right, outliers])[::-1]][:, None]
    area = np.trapezoid((right >= cuts).sum(1) / 100, (outliers >= cuts).mean(1))
    assert metrics.oscr(right, wrong, outliers) == approx(area)
    assert metrics.oscr([], wrong, outliers) == 0
    assert metrics.oscr(right, wrong, []) is None


def test_curves_against_scikit_learn():
    random = np.random.default_rng(5)
    a, r = random.normal(1, size=80).round(1), random.normal(size=50).round(1)
    labels, scores = np.arange(130) < 80, np.r_[a, r]
    fpr, tpr, cuts = sklearn.roc_curve(labels, scores, drop_intermediate=False)
    np.testing.assert_allclose(metrics.roc_curve(a, r), [cuts, fpr, tpr])
    precision, recall, cuts = sklearn.precision_recall_curve(labels, scores)
    expected = np.array([cuts, recall[:-1], precision[:-1]])[:, ::-1]
    np.testing.assert_allclose(metrics.precision_recall_curve(a, r), expected)
    expected = [(c, (scores >= c).mean(), 1 - labels[scores >= c].mean()) for c in cuts[::-1]]
    np.testing.assert_allclose(np.transpose(metrics.risk_coverage_curve(a, r)), expected)
    assert metrics.roc_curve(a, []).fpr.size == metrics.risk_coverage_curve([], []).risk.size == 0


@pytest.mark.parametrize("n", [1, 18, 19, 58, 59, 333, 1000])
def test_guaranteed_thresholds_take_the_largest_rank_that_keeps_the_promise(n):
    ranks = np.arange(1, n + 1)
    # The share of new rows below the k-th lowest score is Beta(k, n + 1 − k).
    on_average = ranks[20 * ranks <= n + 1]
    mostly = ranks[stats.beta.cdf(0.05, ranks, n + 1 - ranks) >= 0.95]
    assert metrics.guaranteed_threshold(ranks) == max(on_average, default=-np.inf)
    assert metrics.guaranteed_threshold(ranks, 0.95, 0.95) == max(mostly, default=-np.inf)


def test_the_examples_in_the_docstrings():
    for module in {getattr(metrics, name).__module__ for name in metrics.__all__}:
        assert doctest.testmod(import_module(module)).failed == 0


def test_importing_the_package_does_not_import_numba():
    code = "import sys, oodlake.metrics; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
