import numpy as np
import pytest
from scipy.stats import binom

import oodlake
from oodlake.cli import main
from tests.engine.test_evaluation import OWN_DETECTOR
from tests.studies import SETS, TUNE, Classifier, scores_of

PARAMETERS = {
    "stored": {"score": "mine", "alias": "stored"},
    **{name: {"discriminator": "other"} for name in ("s1", "s2", "s3")},
    **{n: {"members": ["net", "other"]} for n in oodlake.list_detectors() if "ensemble" in n},
}
# ODIN's logits come from extraction alone; tests/extract covers its guard.
NAMES = [name for name in oodlake.list_detectors() if name != "odin"]


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    folder, net = tmp_path_factory.mktemp("guards"), Classifier()
    store = oodlake.Store(folder / "store")
    store.add_model("net", weight=net.weight, bias=net.bias, class_names=list("abcd"))
    store.add_model("other", head="shared")
    for name in ("train", "shifted", "novel", "tune_val", "tune_shifted", "tune_novel", "val"):
        arrays = net.outputs(200, 0.9 if name.endswith(("val", "train")) else 0.3)
        arrays |= {
            "layers": {"a": arrays["features"][:, :5]},
            "scores": {"mine": arrays["logits"][:, 0]},
        }
        other = net.random.normal(size=(200, 5))
        store.add_outputs("net", name, **arrays)
        store.add_outputs("other", name, logits=other)
    detectors = [{"name": name, **PARAMETERS.get(name, {})} for name in NAMES]
    oodlake.evaluate(store, **SETS, tune=TUNE, detectors=detectors, models="net").save(folder / "r")
    return oodlake.load_results(folder / "r"), {**arrays, "others": {"other": {"logits": other}}}


@pytest.mark.parametrize("name", NAMES)
def test_a_guard_gives_the_studys_scores_and_decisions(evaluated, tmp_path, name):
    results, arrays = evaluated
    oodlake.export_guard(results, tmp_path / "guard", detector=name)
    guard = oodlake.load_guard(tmp_path / "guard")
    cell = {"detector": name, "protocol": "conventional", "dataset": "novel", "metric": "fpr"}
    assert guard.threshold == results.metrics.filter(**cell)["threshold"].item()
    verdicts, expected = guard.judge(**arrays), scores_of(results, name, "val")
    np.testing.assert_allclose(verdicts.score, expected, rtol=1e-9, atol=1e-12)
    np.testing.assert_array_equal(verdicts.accepted, expected >= guard.threshold)
    np.testing.assert_array_equal(verdicts.prediction, arrays["logits"].argmax(axis=1))


def test_one_image_and_bad_arrays(evaluated, tmp_path):
    results, arrays = evaluated
    guard = oodlake.export_guard(results, tmp_path / "guard", detector="vim")
    one = guard.score(logits=arrays["logits"][7], features=arrays["features"][7])
    assert one == pytest.approx([scores_of(results, "vim", "val")[7]])
    with pytest.raises(oodlake.OodlakeError, match=r"\(rows, 4\)"):
        guard.accept(logits=np.ones((2, 5)), features=np.ones((2, 12)))
    with pytest.raises(oodlake.OodlakeError, match="NaN"):
        guard.accept(logits=np.full(4, np.nan), features=np.ones(12))


def test_the_reference_and_the_guarantee_set_the_threshold(evaluated, cli, tmp_path):
    results, arrays = evaluated
    scores, file = scores_of(results, "msp", "val"), tmp_path / "guard"
    right = np.sort(scores[arrays["logits"].argmax(axis=1) == arrays["labels"]])
    export = ("export", results.location, "--detector", "msp", "-o", file)
    done = cli(*export, "--reference", "id+", "--tpr", 0.5)
    threshold = oodlake.load_guard(file).threshold
    assert threshold == right[len(right) // 2]
    assert f"rejects {np.mean(scores < threshold):.1%}" in done.out
    cli(*export, "--confidence", 0.95)
    rank = max(k for k in range(1, 200) if binom.cdf(k - 1, 200, 0.05) <= 0.05)
    assert oodlake.load_guard(file).threshold == np.sort(scores)[rank - 1]
    assert "too few" in cli(*export, "--confidence", 0.95, "--tpr", 0.999).err
    assert "Say which detector" in cli("export", results.location).err


def test_the_guarantee_leaves_out_rows_that_the_fit_saw(store, tmp_path):
    val = Classifier().fill(store)["val"]
    store.add_outputs("net", "train", **{name: a[:50] for name, a in val.items()}, append=True)
    results = oodlake.evaluate(store, **SETS, detectors="knn")
    assert (
        oodlake.export_guard(results, tmp_path / "g", confidence=0.9).record["n_reference"] == 150
    )


def test_a_damaged_guard_is_refused(evaluated, tmp_path):
    file = tmp_path / "guard"
    oodlake.export_guard(evaluated[0], file, detector="vim")
    whole = file.read_bytes()
    flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
    for content in (b"", b"text", whole[:-5], flipped, whole.replace(b"0.95", b"0.96")):
        file.write_bytes(content)
        with pytest.raises(oodlake.OodlakeError, match=r"damaged|checksum"):
            oodlake.load_guard(file)


def test_a_guard_of_a_users_detector_needs_the_same_class(store, tmp_path, monkeypatch):
    from oodlake.data_manifests.user_code import load_object

    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN_DETECTOR)
    logits = Classifier().fill(store)["val"]["logits"]
    oodlake.evaluate(store, id="val", detectors="python:own:Mine").save("results")
    assert main(["export", "results", "--code", "python:own:Mine"]) == 0
    with pytest.raises(oodlake.OodlakeError, match="your own detector"):
        oodlake.load_guard("guard.safetensors")
    guard = oodlake.load_guard("guard.safetensors", load_object("own:Mine", tmp_path))
    np.testing.assert_array_equal(guard.score(logits=logits), logits[:, 0])
    (tmp_path / "own.py").write_text(OWN_DETECTOR.replace("* 1", "* 2"))
    with pytest.raises(oodlake.OodlakeError, match="has changed"):
        oodlake.load_guard("guard.safetensors", load_object("own:Mine", tmp_path))
