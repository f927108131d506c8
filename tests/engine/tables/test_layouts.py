import io
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

import oodlake
from oodlake.errors import ResultsError
from oodlake.measuring import measure
from oodlake.run_info import ModelInfo
from oodlake.tables import FORMATS, LAYOUTS, layout
from tests.engine.scored import measured, run_info, scored, study


def read(results, name, **options):
    rows = pl.read_csv(io.StringIO(layout(results, name, "csv", **options))).to_dicts()
    return {(row["model"], row["detector"]): row for row in rows}


def auroc(accept, reject):
    return 100 * roc_auc_score([1] * len(accept) + [0] * len(reject), [*accept, *reject])


def test_p1_ms_ood_layout():
    results = measured(
        scored("val", ["id+"] * 20 + ["id-"] * 4, [*range(1, 21), 0.5, 1.5, 2, 8]),
        scored("art", ["covariate+"] * 4 + ["covariate-"] * 3, [1, 3, 5, 9, 0, 2, 4]),
        scored("moss", "semantic", [0, 1, 1.5, 1.8, 6]),
    )
    assert read(results, "ms-ood")["net", "msp"] == pytest.approx(
        {
            "model": "net",
            "detector": "msp",
            "Acc.": 100 * 20 / 24,
            "FPR(ID−)": 50,
            "F1(C-OOD) art": 100 * 2 / 3,
            "FPR(S-OOD) mean": 20,
            "FPR(S-OOD) moss": 20,
            "art Acc.": 100 * 4 / 7,
            "art FPR(C-OOD)": 100 * 6 / 7,  # at the threshold of all ID rows, which is 1
        }
    )


def test_openood_gives_suite_means_over_seeds_with_its_own_fpr():
    random = np.random.default_rng(0)
    shifts = {"val": 0, "a": -1, "b": -2, "c": -3}
    draws = [{s: random.normal(shift, size=60) for s, shift in shifts.items()} for _ in range(3)]
    sets = [
        scored(name, "id+" if name == "val" else "semantic", scores, model=f"seed{seed}")
        for seed, draw in enumerate(draws)
        for name, scores in draw.items()
    ]
    suites = {"a": {"suite": "far"}, "b": {"suite": "near"}, "c": {"suite": "near"}}
    info = run_info(sets, options=suites)
    info = replace(info, models=tuple(ModelInfo(m.name, family="wrn") for m in info.models))
    results = measure(sets, info)

    def openood_fpr(draw, name):  # outliers are the positive class
        fpr, tpr, _ = roc_curve(
            [0] * 60 + [1] * 60, -np.r_[draw["val"], draw[name]], drop_intermediate=False
        )
        return 100 * fpr[np.argmax(tpr >= 0.95)]

    fprs = [np.mean([openood_fpr(draw, name) for name in "bc"]) for draw in draws]
    aurocs = [auroc(draw["val"], draw["a"]) for draw in draws]
    table = read(results, "openood")
    family = table["wrn (3 models)", "msp"]
    assert table["seed1", "msp"]["mean:near FPR95"] == pytest.approx(fprs[1])
    assert family["mean:near FPR95"] == pytest.approx(np.mean(fprs))
    assert family["mean:near FPR95 std"] == pytest.approx(np.std(fprs))
    assert family["mean:far AUROC"] == pytest.approx(np.mean(aurocs))
    assert f"{np.mean(aurocs):.2f} ± {np.std(aurocs):.2f}" in layout(results, "openood")
    assert list(family)[2] == "mean:near AUROC"


def test_bitterwolf_layout_gives_the_published_figures(reference_data, tmp_path):
    folder = reference_data / "cifar10_logits"
    store = oodlake.Store(tmp_path)
    labels = np.load(folder / "cifar10_labels.npy")
    outliers = ["cifar100", "svhn", "lsun", "smooth"]
    for model in ("plain", "oe", "background", "shared", "discriminator"):
        store.add_model(model, head="plain" if model == "oe" else model)
        for name in ("cifar10", *outliers):
            logits = np.load(folder / model / f"{name}.npy")
            store.add_outputs(
                model, name, logits=logits, labels=labels if name == "cifar10" else None
            )
    combined = [{"name": "s3", "discriminator": m, "alias": m} for m in ("discriminator", "shared")]
    results = oodlake.evaluate(
        store,
        id="cifar10",
        semantic=[{"name": name, "in_mean": name != "cifar100"} for name in outliers],
        detectors=["msp", "s1", "s2", "s3", *combined],
    )
    table = read(results, "bitterwolf")
    for model, detector, dataset, metric, value in pl.read_csv(folder / "published.csv").rows():
        column = {"auroc": "AUROC", "fpr": "FPR@95"}[metric]
        assert table[model, detector][f"{column} {dataset}"] == pytest.approx(value, abs=0.03)

    def s3(other, name):
        z = np.load(folder / "plain" / f"{name}.npy").astype(np.longdouble)
        inside = 1 / (1 + np.exp(-np.load(folder / other / f"{name}.npy")[:, -1].astype(float)))
        return (inside * (np.exp(z).max(axis=1) / np.exp(z).sum(axis=1) - 0.1)).astype(float)

    accuracy = 100 * np.mean(np.load(folder / "plain" / "cifar10.npy").argmax(axis=1) == labels)
    for other, method in [("discriminator", "Separate Combi s3"), ("shared", "plain ⊗ shared s3")]:
        mean = np.mean([auroc(s3(other, "cifar10"), s3(other, name)) for name in outliers[1:]])
        row = table["plain", other]
        assert [row["method"], row["Acc."], row["AUROC mean"]] == pytest.approx(
            [method, accuracy, mean]
        )
    assert table["discriminator", "s1"]["Acc."] is None
    assert [table["shared", d]["method"] for d in ("s1", "msp", "s2")] == [
        "Shared BinDisc",
        "Shared Classi",
        "Shared Combi s2",
    ]
    assert [name for name in table["oe", "msp"] if "AUROC" in name][-1] == "AUROC cifar100"


def test_a_tpr_is_chosen_from_the_studys():
    sets = scored("val", "id+", range(1, 11)), scored("moss", "semantic", [1, 2, 5, 9])
    results = measured(*sets, tpr=(0.9, 0.5))
    assert read(results, "ms-ood")["net", "msp"]["FPR(S-OOD) moss"] == 75
    assert read(results, "ms-ood", tpr=0.5)["net", "msp"]["FPR(S-OOD) moss"] == 25
    with pytest.raises(ResultsError, match=r"Use 0\.9, 0\.5"):
        layout(results, "ms-ood", tpr=0.95)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_says_what_the_results_lack(name):
    with pytest.raises(ResultsError, match=f"The {name} layout needs"):
        layout(measured(scored("val", "id", [1, 2])), name)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_command_prints_or_writes_every_format(cli, tmp_path, name):
    results = measured(*study())
    results.save(tmp_path)
    for format in FORMATS:
        done = cli("table", tmp_path, "--layout", name, "--format", format)
        assert (done.status, done.out) == (0, layout(results, name, format) + "\n")
    assert cli("table", tmp_path, "--layout", name, "--output", tmp_path / "t.tex").out == ""
    assert (tmp_path / "t.tex").read_text("utf-8") == layout(results, name, "latex") + "\n"
