"""Ways in which stored outputs could be taken for others, or be lost."""

import shutil

import numpy as np
import pytest
import torch

import oodlake
from oodlake import provenance
from tests.studies import assert_same_metrics, edit, scores_of

WITH_SETTINGS = """
import json, pathlib

class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self._settings = json.loads(pathlib.Path(__file__).with_name("settings.json").read_text())
        self.net = make()

    def forward(self, x):
        return self.net(x * {"up": 1, "down": -1}[self._settings["sign"]])
"""


def accuracy(results):
    return results.metrics.filter(dataset="val", metric="accuracy")["value"][0]


def write_checkpoint(study, name, scale):
    namespace = {}
    exec((study.parent / "net.py").read_text(), namespace)
    weights = namespace["make"]().state_dict()
    torch.save(weights | {"4.weight": scale * weights["4.weight"]}, study.parent / name)


def use_settings(study, sign):
    with (study.parent / "net.py").open("a") as file:
        file.write(WITH_SETTINGS)
    edit(study, "net:make", "net:Scaled")
    (study.parent / "settings.json").write_text(f'{{"sign": "{sign}"}}')


def test_a_factorys_text_setting_is_part_of_the_key(study):
    use_settings(study, "up")
    assert accuracy(oodlake.run(study)) > 0.7
    (study.parent / "settings.json").write_text('{"sign": "down"}')
    assert accuracy(oodlake.run(study)) < 0.3


def test_a_neighbours_equal_factory_does_not_stand_in(study, cli, tmp_path):
    use_settings(study, "up")
    other = shutil.copytree(study.parent, tmp_path / "other")
    (other / "settings.json").write_text('{"sign": "down"}')
    oodlake.run(study, store=tmp_path / "shared")
    done = cli("evaluate", other / "study.toml", "--store", tmp_path / "shared")
    assert done.status == 2 and "no outputs of model" in done.err


def test_a_checkpoint_that_is_replaced_during_planning_is_noticed(study, cli, monkeypatch):
    edit(study, "class_names", 'checkpoint = "net.pt"\nclass_names')
    write_checkpoint(study, "net.pt", 1)
    listing = provenance.current_listing
    with monkeypatch.context() as patch:
        swapped = lambda *given: write_checkpoint(study, "net.pt", -1) or listing(*given)  # noqa: E731
        patch.setattr(provenance, "current_listing", swapped)
        assert cli("extract", study).status == 0
    assert "no longer match" in cli("evaluate", study).err
    with pytest.raises(oodlake.OodlakeError, match=r"older than .*net\.pt"):
        oodlake.evaluate(study.parent / "store", id="val")


def test_each_value_of_a_variable_is_a_study_of_its_own(study, cli, monkeypatch):
    edit(study, "class_names", 'checkpoint = "${WEIGHTS}"\nclass_names')
    for name, scale in (("a.pt", 1), ("b.pt", -1)):
        write_checkpoint(study, name, scale)
        monkeypatch.setenv("WEIGHTS", name)
        oodlake.run(study)
    assert cli("gc", study.parent / "store", "--grace", 0).status == 0
    for name, status in (("a.pt", 0), ("missing.pt", 2)):
        monkeypatch.setenv("WEIGHTS", name)
        assert cli("evaluate", study).status == status
    assert cli("gc", study.parent / "store", "--forget", study).status == 0
    assert not list(study.parent.glob("store/outputs/*/commits/*"))


def test_a_study_that_was_only_evaluated_keeps_its_outputs(study, cli):
    oodlake.run(study)
    second = shutil.copy(study, study.with_name("second.toml"))
    assert cli("evaluate", second).status == 0
    edit(study, "std = 0.25", "std = 0.5")
    oodlake.run(study)
    assert cli("gc", study.parent / "store", "--grace", 0).status == 0
    assert cli("evaluate", second).status == 0


def test_gc_spares_the_outputs_of_a_study_whose_record_a_repair_dropped(study, cli):
    store = study.parent / "store"
    oodlake.run(study)
    next(store.glob("blobs/*.arrow")).write_bytes(b"damaged")
    assert cli("gc", store, "--forget", study).status == 2 and list(store.glob("studies/*.json"))
    assert cli("verify", store, "--repair").status == 0
    assert "Nothing was deleted" in cli("gc", store, "--grace", 0).err
    assert "Sent 0 images" in cli("extract", study).out
    assert cli("gc", store).status == 0


def test_a_set_by_name_keeps_its_label_map(study):
    val = study.parent / "images/val"
    for name, number in {"cat": "2", "dog": "0", "bird": "1"}.items():
        (val / name).rename(val / number)
    edit(study, '"images/val"', '"images/val"\nlabel_map = {2 = "cat", 0 = "dog", 1 = "bird"}')
    sets = {"id": "val", "covariate": "sketches", "semantic": "textures", "fit": "train"}
    assert_same_metrics(oodlake.run(study), oodlake.evaluate(study.parent / "store", **sets))


def test_a_guard_crops_as_the_id_set_was_cropped(study, cli, tmp_path):
    import polars as pl

    edit(study, '"images/val"', '"images/val"\npreprocess = {resize = 64}')
    results, guard, table = oodlake.run(study), tmp_path / "guard", tmp_path / "out.csv"
    oodlake.export_guard(results, guard, detector="energy")
    cli("predict", guard, study.parent / "images/val", "--study", study, "-o", table)
    expected = scores_of(results, "energy", "val")
    np.testing.assert_allclose(pl.read_csv(table)["score"], expected, atol=1e-5)
    done = cli("export", results.location, "--detector", "msp", "-o", study)
    assert done.status == 2 and "[models.net]" in study.read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class_names", 'args = {token = "hf_1"}\nclass_names', "environment variable"),
        ("images/val", "linked", "a link to nothing"),
    ],
)
def test_what_would_leak_or_shrink_a_set_is_refused(study, cli, old, new, message):
    linked = shutil.copytree(study.parent / "images/val", study.parent / "linked")
    (linked / "fish").symlink_to(study.parent / "unmounted")
    edit(study, old, new)
    done = cli("run", study)
    assert done.status == 2 and message in done.err and "hf_1" not in done.err


def test_names_in_another_order_than_the_weights_record_are_refused(study, cli):
    edit(
        study.parent / "net.py",
        "    return net",
        "    net.class_names = ['cat', 'dog', 'bird']\n    return net",
    )
    edit(study, 'class_names = ["cat", "dog", "bird"]', "# names")
    oodlake.run(study)
    edit(study, "# names", 'class_names = ["bird", "cat", "dog"]')
    assert all("another order" in cli(command, study).err for command in ("evaluate", "run"))
