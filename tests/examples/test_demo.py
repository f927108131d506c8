"""The demo from start to end, cut to one epoch."""

import importlib
from pathlib import Path

import torch

import oodlake


def test_the_demo_prints_both_papers_tables_and_writes_the_report(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    demo = importlib.import_module("demo")
    monkeypatch.setattr(demo, "RECIPE", demo.RECIPE.replace("epochs = 12", "epochs = 1"))
    monkeypatch.setattr("sys.argv", ["demo.py"])
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    try:
        demo.main()
    finally:
        torch.set_num_threads(threads)

    printed = capsys.readouterr().out
    assert all(word in printed for word in ("Shared Combi s3", "F1(C-OOD)", "spearman"))
    folder = tmp_path / "demo/results/study"
    assert (folder / "report.html").stat().st_size > 10_000
    accuracy = oodlake.load_results(folder).metrics.filter(dataset="test", metric="accuracy")
    assert set(accuracy["model"]) == set(demo.OBJECTIVES) and accuracy["value"].min() > 0.7
