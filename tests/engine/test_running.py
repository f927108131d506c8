import os
import re
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import safetensors.torch
from polars.testing import assert_frame_equal

import oodlake
from oodlake.extract import writing
from tests.studies import NET, assert_same_metrics, edit, write_images, write_study


@pytest.fixture
def extract(cli):
    """Extracts, and gives the number of images that went through a network."""

    def run(*words):
        done = cli("extract", *words)
        assert done.status == 0, done.err
        return int(re.search(r"Sent (\d+)", done.out)[1])

    return run


def with_checkpoint(study, scale=1.0):
    exec(NET, code := {})
    state = {name: scale * tensor for name, tensor in code["make"]().state_dict().items()}
    safetensors.torch.save_file(state, study.parent / "net.safetensors")
    if "checkpoint" not in study.read_text():
        edit(study, "[models.net]", '[models.net]\ncheckpoint = "net.safetensors"')


def by_key(results):
    return results.scores.sort("detector", "dataset", "key").drop("row").collect()


def test_the_photo_study_gives_the_expected_figures(cli, reference_data, tmp_path):
    photos = reference_data / "photos"
    done = cli("run", photos / "study.toml", "--store", tmp_path / "s", "--results", tmp_path / "r")
    assert done.status == 0, done.err
    expected = pl.read_csv(photos / "expected.csv")
    both = expected.join(pl.read_parquet(tmp_path / "r/metrics.parquet"), on=expected.columns[:5])
    assert len(both) == len(expected)
    for row in both.iter_rows(named=True):
        # An AUROC may be off by 0.002, and a count-based cell by two images.
        size = row["n_reject"] + (row["n_accept"] if row["metric"] != "fpr" else 0)
        assert row["value_right"] == pytest.approx(
            row["value"], abs=0.002 if row["metric"] == "auroc" else 2 / size
        ), row


def test_only_new_images_go_through_the_network(study, extract, cli):
    assert "120 forward passes" in cli("prepare", study).out
    assert "missing for 30 of the 30" in cli("evaluate", study).err
    assert extract(study) == 120
    assert extract(study) == 0
    images = study.parent / "images"
    write_images(images / "val", 10, seed=9)
    assert "missing for 10 of the 40 images of 'val'" in cli("evaluate", study).err
    assert extract(study) == 10
    shutil.move(images / "val/cat/1_0.png", images / "val/dog/moved.png")
    shutil.copy(images / "val/dog/1_1.png", images / "textures/copy.png")
    edit(study, '"covariate"', '"semantic"')
    assert extract(study) == 0
    scores = oodlake.run(study).scores.filter(detector="msp").collect()
    assert scores.filter(key="dog/moved.png")["label"].item() == 1
    assert (
        scores.filter(key="copy.png")["score"].item()
        == scores.filter(key="dog/1_1.png")["score"].item()
    )  # N2


def test_an_image_that_is_changed_in_place_is_noticed(study, extract, cli):
    file, other = (study.parent / f"images/textures/3_{n}.png" for n in (0, 1))
    file.write_bytes(file.read_bytes().ljust(2000, b"\0"))
    extract(study)
    before = file.stat()
    file.write_bytes(other.read_bytes().ljust(2000, b"\0"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    done = cli("evaluate", study)
    assert (done.status, "3_0.png" in done.err) == (2, True)
    assert extract(study) == 1


def test_s4_a_changed_checkpoint_factory_or_preprocessing_is_extracted_anew(study, extract, cli):
    with_checkpoint(study)
    extract(study)
    for change, named in [
        (lambda: with_checkpoint(study, 0.5), "net.safetensors changed"),
        (lambda: edit(study.parent / "net.py", "Tanh", "ReLU"), "net.py changed"),
        (lambda: edit(study, "std = 0.25", "std = 0.5"), "description changed"),
    ]:
        change()
        done = cli("evaluate", study)
        assert (done.status, named in done.err) == (2, True), done.err
        assert extract(study) == 120
        assert cli("evaluate", study).status == 0
    cli("gc", study.parent / "store")
    assert sum(len(pl.read_parquet(f)) for f in study.parent.rglob("rows.parquet")) == 120
    assert extract(study) == 0


def test_s4_renamed_images_keep_their_own_outputs(study):
    before = by_key(oodlake.run(study)).filter(dataset="val")
    for file in list((study.parent / "images/val").rglob("*.png")):
        file.rename(file.with_name(f"{file.stem[::-1]}.png"))
    restored = pl.col("key").map_elements(
        lambda key: re.sub(r"/(.*)\.", lambda m: f"/{m[1][::-1]}.", key), pl.String
    )
    after = by_key(oodlake.run(study)).filter(dataset="val").with_columns(restored)
    assert_frame_equal(after.sort("detector", "key"), before)


def test_s3_jobs_may_repeat_overlap_and_change_their_number(tmp_path, extract, cli):
    study = write_study(tmp_path, count=10)
    whole = oodlake.run(study, store=tmp_path / "whole")
    counts = [extract(study, "--shard", share) for share in ("0/3", "2/3", "0/3")]
    assert cli("evaluate", study).status == 2
    counts += [extract(study, "--shard", f"{index}/4") for index in range(4)]
    assert (counts[2], sum(counts)) == (0, 40)
    assert cli("evaluate", study).status == 0
    shared = oodlake.load_results(tmp_path / "results/study")
    assert_frame_equal(by_key(shared), by_key(whole), abs_tol=1e-4)


def test_ctrl_c_keeps_what_was_computed(study, extract, cli, monkeypatch):
    add = writing.ShardWriter.add

    def interrupted(writer, batch):
        add(writer, batch)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(writing.ShardWriter, "add", interrupted)
        assert cli("run", study).status == 130
    assert 0 < extract(study) < 120


def test_i2_unreadable_images_are_listed_or_skipped(study, extract, cli):
    folder = study.parent / "images/textures"
    (folder / "3_0.png").write_bytes((folder / "3_0.png").read_bytes()[:300])
    (folder / "empty.jpg").touch()
    (folder / "link.jpg").symlink_to("nowhere")
    for command in ("run", "evaluate"):
        done = cli(command, study)
        assert done.status == 2
        assert all(name in done.err for name in ("3_0.png", "empty.jpg", "link.jpg"))
    study.write_text("skip_unreadable = true\n" + study.read_text())
    assert "skipped 3 unreadable of 32" in cli("evaluate", study).out  # the rest had been stored
    metrics = oodlake.run(study).metrics.filter(dataset="textures")
    assert set(metrics["n_reject"]) == {29}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("images/val", "images/vall", "vall"),
        ('role = "id"', 'rol = "id"', "Did you mean 'role'"),
        ('role = "id"', 'role = "semantic"', "exactly one"),
        ('"energy"', '"enrgy"', "Did you mean 'energy'"),
        ('"energy"', '"s3"', "serves no model"),
        ('"bird"]', '"fish"]', "'bird' fits no class"),
        ('"bird"]', '"bird", "fish"]', "class"),
        ("python:net:make", "timm:resnet1818", "resnet1818"),
        ("images/val", "${NO_SUCH_VARIABLE}/val", "NO_SUCH_VARIABLE"),
        ("[datasets.textures]", "[datasets.mean]", "Rename"),
        ("[models.net]", "[models.net", "line"),
        ('path = "images/val"', "", "needs a path"),
    ],
)
def test_bad_studies_get_one_message_and_no_store(study, cli, old, new, cause):
    edit(study, old, new)
    done = cli("run", study)
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert cause in done.err
    assert not (study.parent / "store").exists()


def test_a_network_that_gives_nan_stores_nothing(study, cli):
    with_checkpoint(study, np.nan)
    done = cli("run", study)
    assert (done.status, "NaN" in done.err, "net" in done.err) == (2, True, True)
    assert not list(study.parent.rglob("rows.parquet"))


def test_l6_images_in_both_fit_and_test_are_counted(study):
    for file in list((study.parent / "images/val/cat").iterdir())[:4]:
        shutil.copy(file, study.parent / "images/train/cat" / f"again_{file.name}")
    assert any("4 image(s) of 'val'" in note for note in oodlake.run(study).info.notes)


def test_python_gives_the_studys_results_from_its_store(study):
    sets = {"id": "val", "covariate": "sketches", "semantic": "textures", "fit": "train"}
    ran = oodlake.run(study)
    assert_frame_equal(oodlake.evaluate(study.parent / "store", **sets).metrics, ran.metrics)


def test_studies_with_clashing_names_share_a_store(tmp_path, extract, cli):
    first, second = write_study(tmp_path / "a"), write_study(tmp_path / "b", count=24)
    with_checkpoint(first)
    with_checkpoint(second, -1.0)
    store = tmp_path / "store"
    alone = [oodlake.run(study) for study in (first, second)]
    assert [extract(study, "--store", store) for study in (first, second)] == [120, 96]
    assert cli("gc", store, "--grace", 0).status == 0
    for study, expected in zip((first, second), alone, strict=True):
        shutil.rmtree(study.parent / "images")
        (study.parent / "net.safetensors").unlink()
        assert cli("evaluate", study, "--store", store).status == 0
        assert_same_metrics(oodlake.load_results(study.parent / "results/study"), expected)
    with pytest.raises(oodlake.OodlakeError, match="Several studies"):
        oodlake.evaluate(store, id="val")
    assert cli("gc", store, "--forget", second).status == 0
    assert len(oodlake.evaluate(store, id="val", detectors="msp").scores.collect()) == 30


def test_a_moved_store_is_evaluated_with_no_torch_images_or_weights(study, tmp_path):
    with_checkpoint(study)
    expected = oodlake.run(study)
    shutil.copytree(
        study.parent / "store", tmp_path / "ci/store", ignore=shutil.ignore_patterns("cache")
    )
    shutil.copy(study, tmp_path / "ci")
    code = "import sys; sys.modules['torch'] = None; from oodlake.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        [*command, "evaluate", "study.toml"], cwd=tmp_path / "ci", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    said = " ".join(done.stdout.split())
    assert all(words in said for words in ("could not check", "net.safetensors", "images/val"))
    assert_same_metrics(oodlake.load_results(tmp_path / "ci/results/study"), expected)
    done = subprocess.run([*command, "run", study], capture_output=True, text=True)
    assert (done.returncode, "'extract' extra" in done.stderr) == (2, True)
