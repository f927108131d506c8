"""Small cases whose answers can be worked out by hand."""

import numpy as np
import pytest
from scipy.special import expit

import oodlake
from oodlake import create_detector
from oodlake.metrics.detectors.outlier_heads import S3_FLOOR

IDENTITY = np.eye(2)


def near(*values):
    return pytest.approx(values, abs=1e-4)


def test_d1_msp_does_not_saturate():
    logits = np.array([[x, 0] for x in (40, 42, 44, 39, 41)], np.float32)
    scores = create_detector("msp").score(logits=logits)
    assert scores == near(40, 42, 44, 39, 41)
    assert oodlake.metrics.auroc(scores[:3], scores[3:]) == pytest.approx(5 / 6)


def test_d2_large_logits_are_not_clamped():
    logits = [[1000, 999], [-1000, -1000]]
    assert create_detector("energy").score(logits=logits) == near(1000.3133, -999.3069)
    assert create_detector("msp").score(logits=logits) == near(1, 0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("mahalanobis", (0, -3, -12)), ("relative_mahalanobis", (1.7143, -2.5714, -8.1429))],
)
def test_d3_unequal_classes_share_one_variance(name, expected):
    fit = {"features": np.c_[[0, 2, 8, 8, 12, 12]], "labels": [0, 0, 1, 1, 1, 1]}
    assert create_detector(name).fit(**fit).score(features=np.c_[[1, 4, 16]]) == near(*expected)


@pytest.mark.parametrize("bias", [None, np.zeros(2), np.array([-1.0, -2.0])])
def test_d4_vim(bias):
    shift = 0 if bias is None else -bias
    fit, rows = np.array([[4, 1], [4, -1], [2, 1], [2, -1]]), np.array([[3, 0], [3, 2]])
    vim = create_detector("vim", dim=1)
    vim.fit(logits=fit, features=fit + shift, weight=IDENTITY, bias=bias)
    assert vim.score(logits=rows, features=rows + shift) == near(3.0486, -2.6867)


def test_d5_gradnorm_alone_or_in_a_batch():
    logits, features = np.array([[np.log(3), 0], [5, 1]]), np.array([[1, -2], [7, 7]])
    for count in (1, 2):
        scores = create_detector("gradnorm").score(logits=logits[:count], features=features[:count])
        assert scores[:1] == near(3)


def test_d6_knn_of_a_fit_row_is_zero():
    knn = create_detector("knn", k=1).fit(features=[[1, 0], [0, 2], [-3, 0]])
    assert knn.score(features=[[3, 4], [5, 0]]) == near(-0.6325, 0)


def test_d7_react_interpolates_its_cap():
    react = create_detector("react").fit(features=np.arange(10).reshape(5, 2), weight=IDENTITY)
    assert react.score(features=[[20, 8]]) == near(8.7444)


def test_d7_react_fits_past_2_to_the_24_values():
    features = np.random.default_rng(0).standard_normal((2**23 + 5, 2), np.float32)
    react = create_detector("react").fit(features=features, weight=IDENTITY)
    assert react.state["cap"] == pytest.approx([np.quantile(features.astype(float), 0.9)], 1e-9)


def test_p2_s2_and_s3_rank_differently():
    logits = np.log([[1, 1, 9], [4, 1, 1]])
    s1, s2, s3 = (create_detector(f"s{n}").score(logits=logits, head="shared") for n in "123")
    assert expit(s1) == near(0.9, 0.5)
    assert s2 == near(-0.2007, -0.4055)
    assert s3 == near(S3_FLOOR, -0.8473)


def test_p3_a_background_head_gives_the_optimum_of_outlier_exposure():
    background = np.log([[0.42, 0.12, 0.06, 0.4]])
    assert create_detector("s3").score(logits=background, head="background") == near(-0.7082)


@pytest.mark.parametrize(
    ("name", "fit", "rows", "cause"),
    [
        ("msp", None, {"features": np.ones((2, 2))}, "needs logits"),
        ("msp", None, {"logits": [1.0, 2.0]}, r"\(rows, columns\)"),
        ("msp", None, {"logits": [[1.0, np.inf]]}, "NaN or infinite"),
        ("msp", None, {"logit": [[1.0, 2.0]]}, "Did you mean 'logits'"),
        ("knn", None, {"features": np.ones((2, 2))}, "not fitted"),
        ("gradnorm", None, {"logits": np.ones((2, 2)), "features": np.ones((3, 2))}, "same rows"),
        ("cosine", {"features": IDENTITY}, {}, "labels"),
        ("cosine", {"features": IDENTITY, "labels": [0, 1]}, {"features": [[1]]}, "1 columns"),
        ("react", {"features": IDENTITY}, {}, "weight"),
        ("gmm", {"features": np.ones((1000, 2048)), "labels": np.arange(1000)}, {}, "31.2 GiB"),
    ],
)
def test_bad_arrays_are_named(name, fit, rows, cause):
    detector = create_detector(name)
    with pytest.raises(oodlake.OodlakeError, match=cause):
        (detector.fit(**fit) if fit else detector).score(**rows)
