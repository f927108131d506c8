from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.synthetic_results import synthetic_results
from oodlake.errors import ResultsError
from oodlake.report import write_report
from tests.engine.scored import cell, measured, scored, study

NAMES = [
    "</script><img src=x onerror=alert(1)>",
    "{{ 7 * 7 }} $x^2$ \"');alert(1)//\\",
    "constructor",
    "toString",
    "a.b[0] <!-- & ../..",
]


def settle(page):
    page.wait_for_selector("[aria-busy]", state="detached")


def column(page, table, heading):
    rows = page.locator(f"{table} tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.innerText))"
    )
    at = [text.split("\xa0")[0] for text in rows[0]].index(heading)
    return [row[at] for row in rows[1:]]


def test_tables_filter_and_sort_and_show_intervals(browse, tmp_path):
    results = measured(*study(model="a"), *study(1, model="b"), bootstrap=50, tpr=(0.95, 0.8))
    page = browse(write_report(results, tmp_path))
    assert page.locator("section").first.locator(".pick strong").all_inner_texts() == ["good"] * 6
    for name, value in {"Model": "b", "Protocol": "g-odin", "Set": "moss", "TPR": "80"}.items():
        page.select_option(f"#metrics select[name={name}]", label=value)
    of = {"model": "b", "detector": "poor", "at_tpr": 0.8}
    fpr = [100 * cell(results, "g-odin", "moss", "fpr", c, **of) for c in ("value", "low", "high")]
    assert column(page, "#metrics", "Detector") == ["good", "poor"]
    assert column(page, "#metrics", "FPR")[1] == "{:.2f}\n[{:.2f}, {:.2f}]".format(*fpr)

    page.select_option("#metrics select[name=Set]", index=0)
    for descending in (True, False):
        page.click("#metrics th button:has-text('AUROC')")
        values = [float(text.split()[0]) for text in column(page, "#metrics", "AUROC")]
        assert len(values) == 10 and values == sorted(values, reverse=descending)


def test_figures_follow_their_controls_and_download(browse, tmp_path):
    page = browse(write_report(measured(*study(model="a"), *study(1, model="b")), tmp_path))
    lines = page.locator("[data-figure=roc] .mark-line.role-mark path")
    assert page.locator("figure").count() == page.locator(".chart svg").count() == 9
    assert lines.count() == 2 * 5
    before = lines.first.get_attribute("d")
    page.select_option("#scores select[name=Model]", "b")
    page.click("#scores .chips button:text-is('poor')")
    settle(page)
    assert lines.count() == 5 and lines.first.get_attribute("d") != before
    with page.expect_download() as download:
        page.click("[data-figure=roc] button:text-is('SVG')")
    assert "good" in ElementTree.parse(download.value.path()).getroot().itertext()


def test_names_stay_text(browse, tmp_path):
    random = np.random.default_rng(0)
    groups = [["id+", "id-"] * 6, ["covariate+", "covariate-"] * 6, *["semantic"] * 3]
    sets = [
        scored(dataset, group, {d: random.normal(size=12) for d in [*NAMES, "\x1b\n"]}, model=model)
        for model in NAMES[:4]
        for dataset, group in zip(NAMES[::-1], groups, strict=True)
    ]
    page = browse(write_report(measured(*sets, notes=(NAMES[0],)), tmp_path))
    assert page.locator("img").count() == 0
    assert (
        page.locator(".advice tbody th").evaluate_all(
            "cells => cells.map(cell => cell.firstChild.data.trim())"
        )
        == NAMES[:4]
    )
    assert set(column(page, "#ranking", "Detector")) == {*NAMES, r"\x1b\n"}
    page.select_option("#scores select[name=Model]", index=3)
    settle(page)
    assert page.locator("[data-figure=roc] .mark-line.role-mark path").count() == 5 * 6
    legend = page.locator("[data-figure=roc] .role-legend-label text").all_text_contents()
    assert legend == [*NAMES, r"\x1b\n"]


@pytest.mark.parametrize("groups", ["id", "id+", "id-"])
def test_an_id_set_alone_gives_a_page_that_says_what_is_lacking(browse, tmp_path, groups):
    page = browse(write_report(measured(scored("val", groups, [1, 2, 3])), tmp_path))
    assert (
        page.locator(".advice td").all_inner_texts()[2] == "Not measured: it needs a semantic set."
    )


def test_a_large_study_stays_small_and_legible(browse, tmp_path):
    file = write_report(synthetic_results(9, 30, 1500), tmp_path)
    assert file.stat().size < 15e6
    page = browse(file)
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280
    assert page.locator("[data-figure=roc] .mark-line.role-mark path").count() == 13 * 6
    scales = page.locator(".chart svg").evaluate_all(
        "all => all.map(svg => svg.clientWidth / svg.viewBox.baseVal.width)"
    )
    assert len(scales) == 9 and min(scales) > 0.85


def test_the_command_writes_the_page_and_the_figures_beside_the_results(cli, tmp_path):
    sets = [scored("val", ["id+", "id-"], [2, 1], model=model) for model in ("../a b", "../A/b")]
    measured(*sets).save(tmp_path)
    done = cli("report", tmp_path, "--figures", "svg")
    assert done.status == 0 and str(tmp_path / "report.html") in done.out
    assert (tmp_path / "report.html").read_text("utf-8").lstrip().startswith("<!doctype html>")
    assert len(list(tmp_path.glob("figures/roc-*.svg"))) == 2


def test_bad_input_gets_one_message(cli, tmp_path):
    done = cli("report", tmp_path)
    assert (done.status, done.err.count("\n")) == (2, 1) and "holds no results" in done.err
    with pytest.raises(ResultsError, match="never saved"):
        write_report(measured(*study()))
