"""The demo from start to end, cut to one epoch."""

import importlib
from pathlib import Path

import pytest
import torch

import oodlake


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Runs a script of examples/ in a scratch folder, and gives what it printed."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    demo = importlib.import_module("demo")
    monkeypatch.setattr(demo, "RECIPE", demo.RECIPE.replace("epochs = 12", "epochs = 1"))
    monkeypatch.chdir(tmp_path)

    def run(name, *words):
        monkeypatch.setattr("sys.argv", [name, *words])
        importlib.import_module(name).main()
        return capsys.readouterr().out

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


def test_the_demo_prints_both_papers_tables_and_writes_the_report(tmp_path, run_example):
    printed = run_example("demo")
    assert all(word in printed for word in ("Shared Combi s3", "F1(C-OOD)", "spearman"))
    folder = tmp_path / "demo/results/study"
    assert (folder / "report.html").stat().st_size > 10_000
    metrics = oodlake.load_results(folder).metrics
    accuracy = metrics.filter(dataset="test", metric="accuracy")
    objectives = importlib.import_module("demo").OBJECTIVES
    assert set(accuracy["model"]) == set(objectives) and accuracy["value"].min() > 0.7

    # The first seed of the table of seeds is the demo itself.
    mean = metrics.filter(protocol="conventional", dataset="mean", metric="auroc")
    auroc = 100 * mean.filter(model="shared", detector="s3")["value"].item()
    assert f"| shared s3 | {auroc:.2f} ±" in run_example("demo_seeds", ".", "--seeds", "1")
