"""Imported outputs in a study: overlaps, clashing names, and mending them."""

import numpy as np
import pytest

import oodlake
from tests.studies import Classifier, edit, scores_of

NET = Classifier()
VAL, NOVEL = NET.outputs(100), NET.outputs(100, 0)


def test_overlap_is_found_between_sets_that_hold_different_arrays(store):
    store.add_model("net")
    store.add_outputs("net", "val", **VAL)
    store.add_outputs("net", "train", features=np.r_[VAL["features"][:30], NOVEL["features"]])
    store.add_outputs("net", "held", logits=np.r_[VAL["logits"][:20], NOVEL["logits"]])
    notes = oodlake.evaluate(store, id="val", fit="train", detectors="knn").info.notes
    assert any(note.startswith("Overlap: 30 ") for note in notes)
    notes = oodlake.evaluate(store, id="val", tune={"id": "held"}, detectors="msp").info.notes
    assert any(note.startswith("20 image(s) of the tune set") for note in notes)


def test_a_score_named_like_a_detector_is_not_taken_for_it(store):
    store.add_model("net")
    store.add_outputs("net", "val", logits=VAL["logits"], scores={"energy": np.arange(100)})
    results = oodlake.evaluate(store, id="val")
    np.testing.assert_array_equal(scores_of(results, "imported_energy", "val"), np.arange(100))
    assert "energy" in results.detectors()["net"]
    with pytest.raises(oodlake.OodlakeError, match="imported_energy"):
        oodlake.evaluate(store, id="val", detectors="energy")


def test_an_imported_score_runs_beside_a_network(study):
    store = oodlake.Store(study.parent / "store")
    store.add_model("theirs")
    for name in ("val", "sketches", "textures"):
        store.add_outputs("theirs", name, scores={"mine": np.arange(30)})
    edit(study, '"vim"]', '"mine"]\n[models.theirs]')
    assert oodlake.run(study).detectors()["theirs"] == ["mine"]


def test_an_ensemble_skips_the_models_that_it_cannot_combine(store):
    for model, names in {"a": "wxyz", "b": "wxyz", "reversed": "zyxw", "fewer": "wx"}.items():
        store.add_model(model, class_names=list(names))
        store.add_outputs(model, "val", logits=VAL["logits"][:, : len(names)])
    detector = {"name": "ensemble_msp", "members": ["b"]}
    results = oodlake.evaluate(store, id="val", detectors=[detector])
    assert list(results.detectors()) == ["a"]
    assert sum(note.startswith("Skipped") for note in results.info.notes) == 3


def test_a_description_selects_among_imported_rows(store):
    NET.fill(store)
    first = oodlake.evaluate(store, id={"name": "val", "first": 10}, detectors="msp")
    assert len(scores_of(first, "msp", "val")) == 10
    with pytest.raises(oodlake.OodlakeError, match="200 rows, not 10"):
        oodlake.evaluate(store, id={"name": "val", "count": 10})


@pytest.mark.parametrize("number", [0, 1])
def test_replacing_a_set_mends_a_damaged_commit(store, cli, tmp_path, number):
    store.add_model("net")
    for _ in range(2):
        store.add_outputs("net", "val", **VAL, append=True)
    next(tmp_path.glob(f"store/imports/*/*/commits/*{number}.json")).write_text("{")
    assert cli("verify", tmp_path / "store").status == 1
    store.add_outputs("net", "val", **VAL, replace=True)
    assert cli("verify", tmp_path / "store").status == cli("gc", tmp_path / "store").status == 0


def test_the_command_adds_to_a_models_description_but_does_not_contradict_it(cli, tmp_path):
    np.savez(file := tmp_path / "all.npz", **VAL, w=NET.weight, other=-NET.weight)

    def status(dataset, *options):
        return cli("import", tmp_path / "store", "net", dataset, file, *options).status

    assert status("val") == status("val", "--weight", f"{file}:other", "--replace") == 0
    assert status("val", "--weight", f"{file}:w", "--replace") == 0
    assert status("more", "--head", "plain") == 0
    assert status("more", "--weight", f"{file}:other", "--replace") == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda store: store.add_model("other", class_names={"b": 1, "a": 0}),
        lambda store: store.add_model("other", digest=b"x"),
        lambda store: store.add_outputs("net", "x", logits=np.eye(4)[:2], labels=[[1], [1, 2]]),
        lambda store: oodlake.evaluate(store, id=3),
        lambda store: oodlake.evaluate(store, id="val", tune=["id"]),
    ],
)
def test_arguments_of_the_wrong_kind_are_refused(store, call):
    NET.fill(store)
    with pytest.raises(oodlake.OodlakeError):
        call(store)
