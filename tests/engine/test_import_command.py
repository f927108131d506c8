import numpy as np
import polars as pl
import pytest
import safetensors.numpy
import torch

import oodlake
from oodlake.cli import array_files
from tests.studies import Classifier, scores_of


def save_parquet(file, arrays):
    columns = {"Logits": arrays["logits"].tolist(), "features": arrays["features"]}
    pl.DataFrame({**columns, "label": arrays["labels"]}).write_parquet(file)


def save_wide_parquet(file, arrays):
    columns = {f"logit_{i}": c for i, c in reversed(list(enumerate(arrays["logits"].T)))}
    columns |= {f"feature{i}": column for i, column in enumerate(arrays["features"].T)}
    pl.DataFrame({**columns, "labels": arrays["labels"]}).write_parquet(file)


WRITERS = {
    "a.npz": lambda file, arrays: np.savez_compressed(file, **arrays),
    "f.npz": lambda file, arrays: np.savez(
        file, **{n: np.asfortranarray(a) for n, a in arrays.items()}
    ),
    "a.safetensors": lambda file, arrays: safetensors.numpy.save_file(arrays, file),
    "a.pt": lambda file, arrays: torch.save({n: torch.tensor(a) for n, a in arrays.items()}, file),
    "a.parquet": save_parquet,
    "wide.parquet": save_wide_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_what_the_arrays_give(cli, store, tmp_path, monkeypatch, name):
    monkeypatch.setattr(array_files, "PIECE_BYTES", 1000)
    arrays = Classifier().outputs(70)
    WRITERS[name](tmp_path / name, arrays)
    assert cli("import", tmp_path / "store", "file", "val", tmp_path / name).status == 0
    store.add_model("arrays")
    store.add_outputs("arrays", "val", **arrays)
    metrics = oodlake.evaluate(store, id="val", detectors="gradnorm").metrics
    ours, theirs = (metrics.filter(model=model)["value"] for model in ("file", "arrays"))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_separate_files_a_head_and_ready_made_scores(cli, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Classifier()
    arrays = net.outputs(40)
    np.save("z.npy", arrays["logits"])
    np.save("distance.npy", np.arange(40, dtype=np.uint8))
    np.savez("rest.npz", h=arrays["features"], weight=net.weight, bias=net.bias)
    (tmp_path / "names.txt").write_text("a\nb\nc\nd\n")
    (tmp_path / "labels.txt").write_text("a\nb\nc\nd\n" * 10)
    done = cli(
        *("import", "store", "net", "val", "--logits", "z.npy", "--features", "rest.npz:h"),
        *("--labels", "labels.txt", "--weight", "rest.npz", "--bias", "rest.npz"),
        *("--class-names", "names.txt", "--outlier-score", "far=distance.npy"),
    )
    assert done.status == 0, done.err
    results = oodlake.evaluate(store, id="val", fit="val", detectors=["far", "vim"])
    np.testing.assert_array_equal(scores_of(results, "far", "val"), -np.arange(40))
    assert results.scores.filter(detector="vim").collect()["label"].to_list() == [0, 1, 2, 3] * 10


class Payload:
    def __init__(self, file):
        self.file = str(file)

    def __reduce__(self):
        return open, (self.file, "w")


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pt"])
def test_pickles_are_refused_and_never_run(cli, tmp_path, name):
    payload = np.array([Payload(tmp_path / "ran")])
    save = {"a.npy": np.save, "a.npz": np.savez, "a.pt": lambda f, v: torch.save(v[0], f)}[name]
    save(tmp_path / name, payload)
    done = cli("import", tmp_path / "store", "net", "val", "--logits", tmp_path / name)
    assert done.status == 2
    assert name in done.err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", [*WRITERS, "a.npy"])
def test_a_file_that_is_cut_short_imports_nothing(cli, tmp_path, name):
    save = WRITERS.get(name, lambda file, arrays: np.save(file, arrays["logits"]))
    save(tmp_path / name, Classifier().outputs(70))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-200])
    done = cli("import", tmp_path / "store", "net", "val", "--logits", tmp_path / name)
    assert (done.status, name in done.err) == (2, True)
    assert not list(tmp_path.rglob("model.json"))
