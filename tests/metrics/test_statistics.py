import numpy as np
import pytest
from pytest import approx
from scipy import stats

from oodlake import metrics
from oodlake.errors import ArrayError
from oodlake.metrics.decisions import Decision
from oodlake.metrics.resampling import Ranking, Resampled, resample
from tests.metrics import naive


def counts(strata, resamples, seed=0):
    return resample(lambda block: block, strata, resamples, seed)


def test_draws_are_multinomial_within_each_stratum():
    drawn = counts({"a": 7, "b": 3000, "empty": 0, "one": 1}, 500).astype(float)
    a, b = drawn[:7], drawn[7:-1]
    assert (a.sum(0) == 7).all() and (b.sum(0) == 3000).all() and (drawn[-1] == 1).all()
    assert stats.chisquare(b.sum(1)).pvalue > 0.001
    shares = np.bincount(b.astype(int).ravel())[:5] / b.size
    assert shares == approx(stats.binom.pmf(range(5), 3000, 1 / 3000), abs=0.002)
    between_resamples = np.corrcoef(b.T)[np.triu_indices(500, 1)]
    assert np.abs(between_resamples).max() < 0.11  # six standard errors


def test_draws_depend_only_on_the_seed_and_the_stratum(monkeypatch):
    alone = counts({"b": 50}, 300)
    monkeypatch.setattr("oodlake.metrics.resampling.cores", lambda: 9)
    together = counts({"a": 50, "b": 50}, 333)
    assert np.array_equal(together[50:, :300], alone)
    assert not np.array_equal(together[:50, :300], alone)
    assert not np.array_equal(counts({"b": 50}, 300, seed=1), alone)


@pytest.mark.parametrize(
    ("n", "m", "decimals"), [(200, 140, 9), (150, 30, 0), (2, 1, 0), (9, 0, 1)]
)
def test_each_resample_equals_the_metric_of_its_repeated_rows(n, m, decimals):
    random = np.random.default_rng(n)
    scores = np.r_[random.normal(1, size=n), random.normal(size=m + 3)].round(decimals)
    sides = np.arange(n), np.arange(n, n + m), np.arange(n // 2, n + m + 3)
    block = counts({"set": scores.size}, 11)
    decision = Decision(*(Resampled(Ranking.of(scores[side], side), block) for side in sides))
    for lane in range(11):
        repeated = (np.repeat(scores[side], block[side, lane]) for side in sides)
        for name, expected in naive.every_metric(*repeated, tpr=0.8).items():
            found = decision.estimate(name, 0.8).value[lane]
            assert found == approx(np.nan if expected is None else expected, nan_ok=True), name


def test_bootstrap_agrees_with_scipy_and_redraws_the_threshold():
    random = np.random.default_rng(0)
    a, r = random.normal(2, size=300), random.normal(size=3000)

    def fpr(a, r, axis):
        return (r >= np.sort(a)[..., 15, None]).mean(axis)

    expected = stats.bootstrap((a, r), fpr, n_resamples=2000, method="percentile", random_state=0)
    found = metrics.bootstrap(a, r, "fpr", resamples=2000)
    assert found[1:] == approx(tuple(expected.confidence_interval), abs=0.012)
    assert found.high - found.low > 2 * 2 * 1.96 * (0.25 / r.size) ** 0.5  # twice a fixed one's
    assert found == metrics.bootstrap(a[::-1], r, "fpr", resamples=2000)


def test_intervals_cover_93_to_97_percent():
    random, runs = np.random.default_rng(0), 1000
    auroc, fpr = stats.norm.cdf(1.5 / 2**0.5), stats.norm.sf(1.5 + stats.norm.ppf(0.05))
    hits = np.zeros(3)
    for seed in range(runs):
        a, r = random.normal(1.5, size=400), random.normal(size=200)
        found = [metrics.bootstrap(a, r, m, resamples=256, seed=seed) for m in ("auroc", "fpr")]
        found.append(metrics.delong(a, r))
        hits += [i.low <= t <= i.high for i, t in zip(found, (auroc, fpr, auroc), strict=True)]
    assert hits / runs == approx([0.95] * 3, abs=0.02)


def test_a_perfect_result_is_not_taken_for_a_certain_one():
    a, r = np.arange(200, 400), np.arange(50)
    wilson = stats.binomtest(0, 50).proportion_ci(method="wilson").high
    assert metrics.bootstrap(a, r, "fpr") == approx((0, 0, wilson))
    assert metrics.bootstrap(a, r) == approx((1, 1 - wilson, 1))
    assert metrics.delong(a, r) == approx((1, 1 - wilson, 1))
    assert metrics.bootstrap([1, 1], [1, 1]) == (0.5, 0.5, 0.5)


def test_accuracy_has_the_spread_of_a_share():
    found = metrics.bootstrap(np.ones(800), np.zeros(200), "accuracy", resamples=4000)
    assert found == approx((0.8, *stats.binom.ppf([0.025, 0.975], 1000, 0.8) / 1000), abs=0.002)


def test_undefined_statistics_are_none():
    assert metrics.bootstrap([1, 2], []) is metrics.delong([1, 2], [0]) is None
    assert metrics.spearman([1, 1], [1, 2]) is metrics.kendall([], []) is None


@pytest.mark.parametrize(
    "option",
    [{"metric": "auc"}, {"resamples": 1}, {"resamples": 9.5}, {"confidence": 95}, {"seed": None}],
)
def test_bad_bootstrap_options_are_refused(option):
    with pytest.raises(ArrayError):
        metrics.bootstrap([1, 2], [0, 1], **option)


def test_delong_against_the_matrix_of_comparisons():
    random = np.random.default_rng(1)
    first = random.normal(1, size=60).round(1), random.normal(size=40).round(1)
    second = [(side + random.normal(size=side.size)).round(1) for side in first]
    one, two = ((a[:, None] > r) + (a[:, None] == r) / 2 for a, r in (first, second))

    def mean_and_interval(wins):
        error = (wins.mean(1).var(ddof=1) / 60 + wins.mean(0).var(ddof=1) / 40) ** 0.5
        return wins.mean(), *stats.norm.interval(0.9, wins.mean(), error), error

    assert metrics.placements(*first)[1] == approx(one.mean(0))
    assert metrics.delong(*first, 0.9) == approx(mean_and_interval(one)[:3])
    *interval, error = mean_and_interval(one - two)
    p = 2 * stats.norm.sf(abs(interval[0]) / error)
    assert metrics.delong_test(first, second, 0.9) == approx((*interval, p))
    assert metrics.delong_test(first, first) == (0, 0, 0, 1)
    with pytest.raises(ArrayError, match="same rows"):
        metrics.delong_test(first, first[::-1])


def test_holm():
    assert metrics.holm([0.01, 0.04, 0.03, 0.005, 0.9]) == approx([0.04, 0.09, 0.09, 0.025, 0.9])
    assert metrics.holm([0.6, 0.7]).tolist() == [1, 1]


@pytest.mark.parametrize("n", [2, 16, 17, 256, 257, 5000])
@pytest.mark.parametrize("decimals", [0, 9])
def test_rank_agreement_against_scipy(n, decimals):
    random = np.random.default_rng(n)
    x = (3 * random.normal(size=n)).round(decimals)
    y = (x + 3 * random.normal(size=n)).round(decimals)
    assert metrics.spearman(x, y) == approx(stats.spearmanr(x, y).statistic)
    assert metrics.kendall(x, y) == approx(stats.kendalltau(x, y).statistic)
    assert metrics.kendall(x, -x) == metrics.spearman(x, -x) == -1
    with pytest.raises(ArrayError, match="same rows"):
        metrics.kendall(x, y[1:])
