import tracemalloc
from collections import Counter
from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score

import oodlake
from oodlake.store import shards
from tests.studies import SETS, TUNE, Classifier, scores_of


def value(results, **cell):
    return results.metrics.filter(**cell)["value"].item()


@pytest.fixture
def reads(monkeypatch):
    """Counts the reads of each chunk."""
    counts, read = Counter(), shards.Shard.read

    def counted(shard, name):
        counts[shard.folder.parent.parent.name.partition("-")[0], shard.folder.name, name] += 1
        return read(shard, name)

    monkeypatch.setattr(shards.Shard, "read", counted)
    return counts


def test_the_released_logits_give_the_published_figures(store, reference_data):
    folder = reference_data / "cifar10_logits"
    outliers = ["svhn", "lsun", "smooth", "cifar100"]
    for model in ("plain", "oe", "background", "shared", "discriminator"):
        store.add_model(model, head="plain" if model == "oe" else model)
        for name in ["cifar10", *outliers]:
            labels = np.load(folder / "cifar10_labels.npy") if name == "cifar10" else None
            store.add_outputs(
                model, name, logits=np.load(folder / model / f"{name}.npy"), labels=labels
            )
    results = oodlake.evaluate(
        store, id="cifar10", semantic=outliers, detectors=["msp", "s1", "s2", "s3"]
    )
    published = pl.read_csv(folder / "published.csv")
    ours = results.metrics.filter(protocol="conventional")
    both = published.join(ours, on=["model", "detector", "dataset", "metric"])
    assert len(both) == len(published)
    assert (100 * both["value"] - both["percent"]).abs().max() <= 0.03
    assert any("Skipped s1, s2, s3 for oe, plain" in note for note in results.info.notes)


def test_metrics_follow_from_the_arrays(store, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 5000)
    sets = Classifier().fill(store)
    results = oodlake.evaluate(store, **SETS)
    energy = {
        name: logsumexp(arrays["logits"].astype(float), axis=1) for name, arrays in sets.items()
    }
    right = {name: a["logits"].argmax(axis=1) == a["labels"] for name, a in sets.items()}
    truth = np.r_[right["val"], right["shifted"], np.zeros(200, bool)]
    expected = roc_auc_score(truth, np.r_[energy["val"], energy["shifted"], energy["novel"]])
    cell = {"protocol": "ms-ood", "dataset": "all", "metric": "auroc"}
    assert value(results, detector="energy", **cell) == pytest.approx(expected, abs=1e-4)
    groups = results.scores.group_by("dataset", "row").agg(pl.n_unique("group")).collect()
    assert groups["group"].max() == 1  # D8
    assert results.scores.filter(dataset="novel").collect()["label"].null_count() == 5 * 200


def test_l3_a_class_subset_cuts_logits_and_the_id_set(store):
    store.add_model("net")
    store.add_outputs("net", "val", logits=[[2, 5, 1, 0], [0, 9, 0, 0]], labels=[0, 1])
    store.add_outputs("net", "part", logits=[[2, 5, 1, 0]], labels=[0])
    results = oodlake.evaluate(
        store, id="val", covariate={"name": "part", "classes": [0, 2]}, detectors="msp"
    )
    rows = results.scores.sort("dataset", "classes", "row").collect()
    assert rows.select("dataset", "classes", "prediction", "group").rows() == [
        ("part", None, 1, "covariate-"),
        ("part", "part", 0, "covariate+"),
        ("val", None, 1, "id-"),
        ("val", None, 1, "id+"),
        ("val", "part", 0, "id+"),
    ]
    assert rows["score"][:2].to_list() == pytest.approx([2.5924, 1], abs=1e-4)


def test_m6_rows_appended_one_at_a_time_keep_their_scores(store):
    store.add_model("net")
    for name, score in (("val", 1.1), ("val", 1.6), ("novel", 0.95)):
        store.add_outputs("net", name, scores={"mine": [score]}, append=True)
    results = oodlake.evaluate(store, id="val", semantic="novel")
    assert value(results, protocol="conventional", dataset="novel", metric="auroc") == 1


def test_d6_a_changed_parameter_takes_effect(store):
    store.add_model("net")
    store.add_outputs("net", "train", features=[[1, 0], [0, 2], [-3, 0]])
    store.add_outputs("net", "val", features=[[3, 4]])
    for k, expected in ((1, -0.6325), (2, -0.8944)):
        results = oodlake.evaluate(
            store, id="val", fit="train", detectors=[{"name": "knn", "k": k}]
        )
        assert scores_of(results, "knn", "val")[0] == pytest.approx(expected, abs=1e-4)


def test_a_repeat_reads_no_chunk_and_a_change_is_never_served_stale(store, reads):
    net = Classifier()
    sets = net.fill(store)
    first = oodlake.evaluate(store, **SETS)
    reads.clear()
    assert_frame_equal(oodlake.evaluate(store, **SETS).metrics, first.metrics)
    oodlake.evaluate(store, **SETS, tpr=0.8)
    assert not reads
    more = net.outputs(50, signal=3)
    store.add_outputs("net", "train", **more, append=True)
    store.add_model("net", weight=net.weight, bias=2 * net.bias, replace=True)
    train = {name: np.concatenate([sets["train"][name], more[name]]) for name in more}
    vim = oodlake.create_detector("vim").fit(**train, weight=net.weight, bias=2 * net.bias)
    scores = scores_of(oodlake.evaluate(store, **SETS), "vim", "val")
    np.testing.assert_allclose(scores, vim.score(**sets["val"]), atol=1e-4)
    assert abs(scores - scores_of(first, "vim", "val")).max() > 0.1


def test_many_detectors_read_each_shard_once_to_score(store, reads, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 5000)
    Classifier().fill(store)
    names = ["msp", "vim", "knn", "mahalanobis", "react", "ash_s", "fdbd", "gen", "nci", "she"]
    oodlake.evaluate(store, **SETS, detectors=names)
    assert {count for (dataset, *_), count in reads.items() if dataset != "train"} == {1}


def test_s7_memory_does_not_grow_with_the_fit_set(store, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 20)
    net, peaks = Classifier(width=256), []
    net.fill(store)
    oodlake.evaluate(store, **SETS, detectors=["vim", "mahalanobis"])  # compiles
    for count in (4000, 40_000):
        store.add_outputs("net", "train", **net.outputs(count), replace=True)
        tracemalloc.start()
        oodlake.evaluate(store, **SETS, detectors=["vim", "mahalanobis"])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"id": "vall"}, "no outputs of model 'net' on 'vall'. Did you mean 'val'"),
        ({"fit": "trian"}, "Did you mean 'train'"),
        ({"models": ["nett"]}, "Did you mean 'net'"),
        ({"detectors": ["enrgy"]}, "Did you mean 'energy'"),
        ({"detectors": [{"name": "knn", "kk": 3}]}, "no parameter 'kk'"),
        ({"detectors": ["msp", "msp"]}, "alias"),
        ({"detectors": ["msp", "s3"]}, "'s3' serves no model"),
        ({"detectors": ["vim"], "fit": None}, "needs a fit set"),
        ({"detectors": [{"name": "vim", "dim": 12}]}, "residual"),
        ({"detectors": [{"name": "knn", "k": [1, 2]}]}, "needs tune sets"),
        ({"detectors": [{"name": "knn", "fit": "val"}]}, "no fit or tune set"),
        ({"detectors": []}, "empty"),
        ({"tpr": 95}, "fraction"),
        ({"semantic": ["val"]}, "twice"),
        ({"covariate": {"name": "shifted", "clases": [0]}}, "Did you mean 'classes'"),
        ({"covariate": {"name": "shifted", "classes": [0, 1]}}, "outside its `classes`"),
        ({"tune_metric": "aurok"}, "Did you mean 'auroc'"),
        ({"semantic": "narrow"}, "width 12 on 'val', but of width 5"),
    ],
)
def test_bad_arguments_are_named(store, change, cause):
    net = Classifier()
    net.fill(store, count=60)
    if change == {"semantic": "narrow"}:
        store.add_model("net", replace=True)
        store.add_outputs("net", "narrow", logits=np.ones((3, 4)), features=np.ones((3, 5)))
    with pytest.raises(oodlake.OodlakeError, match=cause):
        oodlake.evaluate(store, **SETS | change)


def test_another_models_discriminator_needs_the_same_images(store):
    logits, odds = np.log([[4.0, 1], [1, 3]]), np.log([1, 9.0])
    store.add_model("plain")
    store.add_outputs("plain", "val", logits=logits, keys=["a", "b"])
    store.add_model("other", head="discriminator")
    store.add_outputs("other", "val", logits=odds, keys=["a", "b"])
    study = {"id": "val", "models": "plain", "detectors": {"name": "s2", "discriminator": "other"}}
    s2 = np.array([0.5 * 0.8, 0.9 * 0.75])
    np.testing.assert_allclose(
        scores_of(oodlake.evaluate(store, **study), "s2", "val"), np.log(s2 / (1 - s2)), rtol=1e-6
    )
    store.add_outputs("other", "val", logits=odds[::-1], keys=["a", "b"], replace=True)
    assert scores_of(oodlake.evaluate(store, **study), "s2", "val")[0] == pytest.approx(
        np.log(0.72 / 0.28)
    )
    for keys in (["b", "a"], ["a"]):
        store.add_outputs("other", "val", logits=odds[: len(keys)], keys=keys, replace=True)
        with pytest.raises(oodlake.OodlakeError, match="not the same images"):
            oodlake.evaluate(store, **study)


def test_tuning_takes_the_best_setting_on_the_tune_sets(store):
    sets = Classifier().fill(store)
    detectors = [{"name": "knn", "k": [1, 20, 150, 999]}, {"name": "react", "percentile": "auto"}]
    results = oodlake.evaluate(
        store, **SETS, detectors=detectors, tune=TUNE, tune_metric="conventional/mean/auroc"
    )
    aurocs = {}
    for k in (1, 20, 150):
        knn = oodlake.create_detector("knn", k=k).fit(**sets["train"])
        scores = np.r_[knn.score(**sets["tune_val"]), knn.score(**sets["tune_novel"])]
        aurocs[k] = roc_auc_score(np.arange(400) < 200, scores)
    knn, react = results.info.detectors
    assert knn.parameters["k"] == max(aurocs, key=aurocs.get)
    assert [trial["value"] for trial in knn.tuning["trials"]] == pytest.approx([*aurocs.values()])
    assert len(react.tuning["trials"]) == 4
    assert not [name for name in results.metrics["dataset"] if "tune" in name]
    lowest = oodlake.evaluate(store, **SETS, detectors=detectors, tune=TUNE, tune_metric="fpr")
    knn = lowest.info.detectors[0]
    assert (
        knn.parameters["k"]
        == min(knn.tuning["trials"], key=lambda t: t["value"])["parameters"]["k"]
    )


def test_tuning_and_fits_on_tune_sets_never_see_a_reported_row(store):
    sets = Classifier().fill(store)
    detectors = [
        {"name": "knn", "k": [1, 20]},
        {"name": "temperature_scaling", "fit": "tune_val"},
        "fusion",
    ]
    clean = oodlake.evaluate(store, **SETS, detectors=detectors, tune=TUNE)
    store.add_outputs("net", "tune_val", **{n: a[:70] for n, a in sets["val"].items()}, append=True)
    leaky = oodlake.evaluate(store, **SETS, detectors=detectors, tune=TUNE)
    assert_frame_equal(leaky.metrics, clean.metrics)
    assert leaky.info.detectors == clean.info.detectors
    assert any(note.startswith("70 image(s) of the tune set") for note in leaky.info.notes)
    store.add_outputs("net", "tune_val", **sets["val"], replace=True)
    with pytest.raises(oodlake.OodlakeError, match="nothing to tune on"):
        oodlake.evaluate(store, **SETS, detectors=detectors, tune=TUNE)


OWN_DETECTOR = """
from dataclasses import dataclass
import oodlake

@dataclass(frozen=True)
class Mine(oodlake.Detector):
    name = "mine"
    column: int = 0

    def compute(self, rows):
        return rows.logits[:, self.column] * 1
"""


def test_a_users_detector_follows_its_code(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logits = Classifier().fill(store)["val"]["logits"]
    for factor in (1, 2):
        (tmp_path / "own.py").write_text(OWN_DETECTOR.replace("* 1", f"* {factor}"))
        results = oodlake.evaluate(
            store, id="val", detectors={"name": "python:own:Mine", "column": 2}
        )
        np.testing.assert_array_equal(scores_of(results, "mine", "val"), factor * logits[:, 2])

        @dataclass(frozen=True)
        class Closure(oodlake.Detector):
            def compute(self, rows):
                return rows.logits[:, factor]  # noqa: B023 (the point is that it changes)

        results = oodlake.evaluate(store, id="val", detectors=[Closure])
        np.testing.assert_array_equal(scores_of(results, "Closure", "val"), logits[:, factor])
