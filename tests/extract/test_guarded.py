"""GuardedModel and `oodlake predict` give the study's own scores, for the study's model alone."""

import io
import shutil
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image

import oodlake
from oodlake.errors import ModelError, UnreadableImageError
from oodlake.extract import GuardedModel, add_module, architectures
from oodlake.extract.checkpoints import save_checkpoint
from tests.extract.helpers import NAMES, PREPROCESS, by_torchvision, encoded, pictures, small_net

STUDY = """
detectors = ["gradnorm", "odin"]
tpr = 0.5

[models.saved]
checkpoint = "saved.safetensors"
odin = {}

[models.coded]
source = "python:tests.extract.helpers:small_net"
class_names = ["cat", "dog", "bird"]
preprocess = {resize = 18, crop = 16, mean = [0.4, 0.5, 0.6], std = [0.2, 0.25, 0.3]}

[datasets.val]
role = "id"
path = "val"
"""
IMAGES = pictures(41)


def save_net(path, seed):
    torch.manual_seed(seed)
    save_checkpoint(
        path,
        architectures.wide_resnet(3, depth=10, width=1),
        source="python:oodlake.extract.architectures:wide_resnet",
        args={"depth": 10, "width": 1},
        head="plain",
        class_names=NAMES,
        preprocess=PREPROCESS,
    )


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "val" / "cat").mkdir(parents=True)
    for number, image in enumerate(IMAGES):
        (folder / "val" / "cat" / f"{number:02}.png").write_bytes(encoded(image))
    (folder / "study.toml").write_text(STUDY)
    save_net(folder / "saved.safetensors", 0)
    results = oodlake.run(folder / "study.toml")
    pairs = {"saved": "odin", "coded": "gradnorm"}
    scores = results.scores.collect().sort("key")
    for model, detector in pairs.items():
        oodlake.export_guard(results, folder / model, model=model, detector=detector)
    rows = {m: scores.filter(model=m, detector=d) for m, d in pairs.items()}
    return SimpleNamespace(folder=folder, rows=rows, file=folder / "study.toml")


def assert_same(verdicts, rows):
    np.testing.assert_allclose(verdicts.score, rows["score"], atol=1e-4)
    assert verdicts.prediction.tolist() == rows["prediction"].to_list()


@pytest.mark.parametrize("model", ["saved", "coded"])
def test_predict_repeats_the_study(study, cli, model):
    more = ["--study", study.file] if model == "coded" else []
    done = cli("predict", study.folder / model, study.folder / "val", *more)
    assert (done.status, done.err) == (0, "21 accepted, 20 rejected.\n")
    table, rows = pl.read_csv(io.StringIO(done.out)), study.rows[model]
    assert table["image"].to_list() == rows["key"].to_list()
    np.testing.assert_allclose(table["score"], rows["score"], rtol=1e-12)
    assert table["class"].to_list() == [NAMES[index] for index in rows["prediction"]]
    assert ((table["verdict"] == "accepted") == (rows["score"] >= rows["score"].median())).all()


def test_predict_labels_what_it_can_and_names_the_rest(study, cli, tmp_path):
    (tmp_path / "new" / "deep").mkdir(parents=True)
    (tmp_path / "new" / "=cmd.png").write_bytes(encoded(IMAGES[0]))
    (tmp_path / "new" / "deep" / "cut.jpg").write_bytes(b"")
    done = cli("predict", study.folder / "saved", tmp_path / "new", "-o", tmp_path / "out.csv")
    assert done.status == 2
    assert "deep/cut.jpg (the file is empty)" in done.err
    first, second = pl.read_csv(tmp_path / "out.csv").rows()
    assert first[0] == "'=cmd.png"
    assert second == ("deep/cut.jpg", None, None, None, "unreadable")
    one = cli("predict", study.folder / "saved", tmp_path / "new" / "=cmd.png")
    assert pl.read_csv(io.StringIO(one.out)).rows() == [first]


def test_predict_refuses_another_model_and_runs_no_code_for_a_guard(study, cli, tmp_path):
    def predict(model, *more):
        return cli("predict", study.folder / model, study.folder / "val", *more)

    shutil.copy(study.folder / "saved.safetensors", tmp_path / "moved")
    assert predict("saved", "--checkpoint", tmp_path / "moved").status == 0
    save_net(tmp_path / "retrained", 1)
    (tmp_path / "study.toml").write_text(STUDY.replace("crop = 16", "crop = 12"))
    for done, message in [
        (predict("saved", "--checkpoint", tmp_path / "retrained"), "the weights differ"),
        (predict("saved", "--study", study.file, "--model", "coded"), "the weights differ"),
        (predict("coded", "--study", tmp_path / "study.toml"), "`preprocess` differs"),
        (predict("coded"), "--study"),
    ]:
        assert (done.status, done.out) == (2, "")
        assert message in done.err


def test_a_guarded_module_takes_images_of_every_kind_and_tensors(study):
    module = small_net()
    guarded, rows = GuardedModel(module, study.folder / "coded"), study.rows["coded"]
    assert_same(guarded(IMAGES), rows)
    assert_same(guarded(by_torchvision(IMAGES)), rows)
    path = study.folder / "val" / "cat" / "00.png"
    for one in (path, str(path), path.read_bytes(), IMAGES[0], Image.fromarray(IMAGES[0])):
        assert_same(guarded(one), rows[0])
    assert module.training
    assert not module[-1]._forward_pre_hooks
    with pytest.raises(UnreadableImageError, match="Image 1 cannot be read"):
        guarded([IMAGES[0], b"junk"])
    with pytest.raises(ModelError, match="another model, 'coded'"):
        GuardedModel(small_net(seed=1), study.folder / "coded")


def test_a_guard_rebuilds_its_model(study):
    with torch.inference_mode():
        verdicts = GuardedModel.load(study.folder / "saved", device="cpu")(IMAGES)
    assert_same(verdicts, study.rows["saved"])


@pytest.mark.parametrize("live", [True, False])
def test_a_guard_of_imported_outputs_takes_tensors_for_its_own_model(live, tmp_path):
    x, store, net = by_torchvision(IMAGES), oodlake.Store(tmp_path / "store"), small_net().eval()
    if live:
        add_module(store, "net", net, {"val": x})
    else:
        store.add_model("net", weight=net[-1].weight, bias=net[-1].bias)
        store.add_outputs("net", "val", logits=net(x))
    results = oodlake.evaluate(store, id="val", detectors=["energy"])
    guard = oodlake.export_guard(results, tmp_path / "guard")
    assert_same(GuardedModel(net, guard)(x), results.scores.collect().sort("row"))
    with pytest.raises(ModelError, match="already preprocessed"):
        GuardedModel(net, guard)(IMAGES)
    with pytest.raises(ModelError, match="another model"):
        GuardedModel(small_net(seed=1), guard)(x)
