"""What holds for every detector in the registry. A new one is tested as soon as it has a twin."""

import json
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from oodlake.errors import DetectorError
from oodlake.metrics.detectors import configure
from tests.metrics.detectors.samples import NAMES, assert_close, make, outputs, take

pytestmark = pytest.mark.parametrize("name", NAMES)

FLOAT64, FLOAT32 = 1e-9, 1e-5
# Quantiles are of the features as float32, fdbd's table is float32, and the last finds a root.
ROUNDED = {"react": 1e-6, "vra": 1e-6, "fdbd": 1e-6, "temperature_scaling": 1e-6}


def assert_equals_twin(sample, name, tolerance, arrays=None, classes=None):
    detector = make(name)
    ours = sample.scores(sample.fitted(detector), arrays, classes)
    assert_close(ours, sample.twin(detector, arrays, classes), max(tolerance, ROUNDED.get(name, 0)))


def test_equals_its_twin_in_float64(name, narrow):
    assert_equals_twin(narrow, name, FLOAT64)


def test_equals_its_twin_in_float32(name, wide):
    assert_equals_twin(wide, name, FLOAT32)


def test_equals_its_twin_on_photographs(name, photos):
    assert_equals_twin(photos, name, FLOAT32)


def test_equals_its_twin_on_a_class_subset(name, narrow):
    assert_equals_twin(narrow, name, FLOAT64, classes=np.array([1, 2, 5]))


def test_a_class_may_be_absent_from_the_fit_set(name, narrow):
    for absent in (2, 6):
        seen = (narrow.fit["labels"] != absent) & (narrow.fit["logits"][:, :-1].argmax(1) != absent)
        assert_equals_twin(narrow.with_fit_rows(seen), name, FLOAT64)


def test_the_covariance_may_be_singular(name, wide):
    features = wide.fit["features"].copy()
    features[:, 3], features[:, 5], features[:, 7] = 0, 2.5, features[:, 8]
    sample = replace(wide, fit=outputs(wide.head, features, wide.fit["labels"]))
    assert_equals_twin(sample, name, FLOAT32)


def test_the_fit_set_may_have_fewer_rows_than_features(name, wide):
    assert_equals_twin(wide.with_fit_rows(slice(120)), name, FLOAT32)


def test_inliers_score_higher(name, wide):
    scores = wide.scores(wide.fitted(make(name)))
    is_inlier = np.arange(len(scores)) < len(wide.inliers["labels"])
    assert roc_auc_score(is_inlier, scores) > 0.7


def test_the_fit_does_not_depend_on_shards_order_or_dtype(name, wide):
    detector = make(name, **({"fraction": 0.3} if name == "cfood" else {}))
    expected = wide.scores(wide.fitted(detector))
    shuffled = wide.with_fit_rows(np.random.default_rng(0).permutation(len(wide.fit["labels"])))
    assert_close(wide.scores(shuffled.fitted(detector, block=97)), expected, FLOAT32)
    doubles = replace(wide, fit=cast(wide.fit, np.float64))
    assert_close(
        wide.scores(doubles.fitted(detector), cast(wide.test, np.float64)), expected, FLOAT32
    )


def test_float16_is_widened_before_any_arithmetic(name, wide):
    halves = replace(wide, fit=cast(wide.fit, np.float16))
    singles = replace(wide, fit=cast(halves.fit, np.float32))
    rows = cast(wide.test, np.float16)
    expected = wide.scores(singles.fitted(make(name)), cast(rows, np.float32))
    np.testing.assert_array_equal(wide.scores(halves.fitted(make(name)), rows), expected)


def test_a_row_scores_the_same_bits_in_any_block(name, wide):
    fitted, rows = wide.fitted(make(name)), wide.test
    expected = wide.scores(fitted, rows)
    repeated = np.random.default_rng(0).integers(len(expected), size=701)
    for chosen in (repeated, [0], [77], slice(3, 10), slice(0)):
        np.testing.assert_array_equal(wide.scores(fitted, take(rows, chosen)), expected[chosen])


def test_all_zero_features_get_a_finite_score(name, wide):
    zeros = outputs(wide.head, np.zeros((2, 150)), np.zeros(2, np.int64))
    fit = {key: np.concatenate([array, zeros[key]]) for key, array in wide.fit.items()}
    for sample in (wide, replace(wide, fit=fit)):
        assert np.isfinite(sample.scores(sample.fitted(make(name)), zeros)).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fit", ["one row", "all zero"])
def test_a_degenerate_fit_set_works_or_is_refused_by_name(name, fit, narrow):
    zeros = outputs(narrow.head, 0 * narrow.fit["features"], narrow.fit["labels"])
    sample = narrow.with_fit_rows([0]) if fit == "one row" else replace(narrow, fit=zeros)
    try:
        fitted = sample.fitted(make(name))
    except DetectorError as error:
        assert str(error).startswith(name)
    else:
        assert np.isfinite(sample.scores(fitted)).all()


def test_it_reads_only_what_it_declares(name, narrow):
    detector = make(name)

    def declared(arrays, needs):
        kinds = {"logits" if need == "in_odds" else need.split(".")[0] for need in needs}
        return {key: array for key, array in arrays.items() if key.split(".")[0] in kinds}

    detector.fit(
        **declared(narrow.fit, detector.fit_needs),
        **(
            {"weight": narrow.head.weight, "bias": narrow.head.bias}
            if "weight" in detector.needs
            else {}
        ),
        head="shared",
        tune={"semantic": {"features": narrow.outliers["features"]}},
    )
    rows = narrow.test
    scores = detector.score(
        **declared(rows, detector.needs), others={"other": {"logits": rows["other"]}}
    )
    np.testing.assert_array_equal(scores, narrow.scores(narrow.fitted(make(name))))


def test_parameters_and_state_survive_being_saved(name, wide):
    from safetensors.numpy import load, save

    fitted = wide.fitted(make(name))
    again = configure(type(fitted), **json.loads(json.dumps(fitted.parameters())))
    assert all(array.flags.c_contiguous for array in fitted.state.values())
    restored = again.with_state(load(save(fitted.state)))
    np.testing.assert_array_equal(wide.scores(restored), wide.scores(fitted))


def test_its_grid_holds_valid_values(name):
    for parameter, values in make(name).grid.items():
        for value in values:
            assert make(name, **{parameter: value}).parameters()[parameter] == value


def cast(arrays, dtype):
    return {k: v if k == "labels" else v.astype(dtype) for k, v in arrays.items()}
