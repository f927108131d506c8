import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import polars as pl
import pytest

import oodlake
from oodlake.errors import ResultsError
from oodlake.gate import update_baseline
from tests.engine.scored import measured, scored, study

HEADER = "model,detector,protocol,dataset,metric,value"
ROW = "net,msp,conventional,s"


def small(model="net", outliers=(0, 1.5, 2, 5.5), **settings):
    """auroc 0.90625 and fpr 0.5. No ID row is wrong, so the ID set's own auroc is null."""
    return measured(
        scored("val", "id+", range(1, 21), model=model),
        scored("s", "semantic", outliers, model=model),
        **settings,
    )


@pytest.fixture
def baseline(tmp_path):
    return tmp_path / "baseline.csv"


@pytest.fixture
def gate(cli, tmp_path, baseline):
    """Runs the command on a baseline of these lines; None keeps the file as it is."""

    def run(lines, *options, results=None, header=HEADER):
        (results or small()).save(tmp_path / "r")
        if lines is not None:
            baseline.write_text(f"{header}\n{lines}\n", encoding="utf-8")
        return cli("check", tmp_path / "r", "--baseline", baseline, *options)

    return run


@pytest.mark.parametrize(
    ("line", "status", "outcome"),
    [
        (f"{ROW},auroc,0.91125", 0, "ok"),
        (f"{ROW},auroc,0.91126", 1, "regressed"),
        (f"{ROW},auroc,0.5", 0, "improved"),
        (f"{ROW},fpr,0.495", 0, "ok"),
        (f"{ROW},fpr,0.49", 1, "regressed"),
        (f"{ROW},fpr,0.9", 0, "improved"),
        ("net,msp,ms-ood,val,auroc,0", 1, "undefined"),
    ],
)
def test_directions_and_the_default_tolerance(gate, line, status, outcome):
    done = gate(line)
    assert done.status == status and f"1 {outcome}" in done.out


@pytest.mark.parametrize("name", ["net", "msp", "conventional", "s", "auroc"])
def test_l5_a_row_that_the_results_lack_fails(gate, name):
    cells = ["other" if cell == name else cell for cell in f"{ROW},auroc,0.1".split(",")]
    done = gate(",".join(cells))
    assert done.status == 1 and "missing" in done.out and "other" in done.out


def test_the_option_overrides_a_rows_tolerance(gate):
    header = f"{HEADER},tolerance"
    assert gate(f"{ROW},auroc,0.95,0.05", header=header).status == 0
    assert gate(None, "--tolerance", 0).status == 1
    assert gate(f"{ROW},auroc,0.95,", "--tolerance", 0.05, header=header).status == 0
    for bad in (-1, 5, "nan"):
        assert gate(None, "--tolerance", bad).status == 2


def test_several_tprs(gate):
    assert gate(f"{ROW},fpr,0.25", results=small(tpr=(0.5, 0.95))).status == 1
    assert gate(None, results=small(tpr=(0.5,))).status == 0
    assert "say which" in gate(None, results=small(tpr=(0.5, 0.9))).err
    lines = f"{ROW},fpr,0,50%\n{ROW},fpr,0.25,0.6666666667\n{ROW},auroc,0.9,0.5"
    assert gate(lines, results=small(tpr=(0.5, 2 / 3)), header=f"{HEADER},at_tpr").status == 0
    assert "2 missing" in gate(None).out


@pytest.mark.parametrize(
    "cell", ["0.906", '"0,906"', "90.6%", '"90,6\u00a0%"', "9.06E-01", ".906", "'0.906", '="0.906"']
)
def test_a_value_as_spreadsheets_write_it(baseline, cell):
    baseline.write_text(f"{HEADER}\n{ROW},auroc,{cell}\n", encoding="utf-8")
    assert oodlake.check(small(), baseline).rows["expected"].to_list() == [0.906]


@pytest.mark.parametrize(
    ("value", "size"),
    [
        ("0.9", "1,000"),
        ("0,9", "1.000"),
        ("0,9", "1 000,00"),
        ("0.9", "1000.000"),
        ("0.9", "1.0E+03"),
    ],
)
def test_a_size_as_spreadsheets_write_it(gate, value, size):
    done = gate(f'{ROW},auroc,"{value}","{size}"', header=f"{HEADER},size")
    assert done.status == 1 and "4 images, was 1000" in done.out


@pytest.mark.parametrize(
    ("name", "cell"),
    [("007", "7"), ("1e5", "1.00E+05"), ("true", "TRUE"), ("wrn-40", "WRN–40"), ("0.10", '"0,1"')],
)
def test_a_name_as_spreadsheets_leave_it(gate, name, cell):
    assert gate(f"{cell},MSP,Conventional,s,AUROC,0.9", results=small(name)).status == 0


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("", "has no rows"),
        (f"{ROW},auroc,90.6", "line 2: the value is '90.6'"),
        (f"{ROW},auroc,nan", "line 2: the value is 'nan'"),
        (f"{ROW},auroc,-0.1", "line 2: the value is '-0.1'"),
        (f"{ROW},auroc,", "line 2: the value is empty"),
        (f"{ROW},auroc,0,9", "line 2"),
        (",msp,conventional,s,auroc,0.9", "line 2: the model is empty"),
        ("02-Jan,msp,conventional,s,auroc,0.9", "the model is '02-Jan'. A spreadsheet"),
        ("#NAME?,msp,conventional,s,auroc,0.9", "the model is '#NAME?'. A spreadsheet"),
        (f"{ROW},auroc,0.9\n{ROW},auroc,0.8", "lines 2 and 3"),
    ],
)
def test_a_bad_baseline_exits_2(gate, lines, message):
    done = gate(lines)
    assert done.status == 2 and message in done.err


def test_an_absent_or_foreign_baseline_exits_2_and_is_not_overwritten(gate, baseline):
    assert gate(None).status == 2
    for content in (b"", b"\xff\xfe\x00", b"store = 'x'\n"):
        baseline.write_bytes(content)
        assert gate(None).status == 2
    assert gate(None, "--update").status == 2
    assert baseline.read_bytes() == content


def test_update_writes_a_baseline_that_passes_and_notices_smaller_sets(gate, baseline):
    results = measured(*study(), tpr=(0.95, 0.9))
    assert "The set 'noise' is too small" in gate(None, "--update", results=results).out
    table = pl.read_csv(baseline)
    assert ",".join(table.columns) == f"{HEADER},at_tpr,tolerance,size,id_size"
    assert set(table.filter(dataset="mean")["size"]) == {225}
    assert gate(None, "--tolerance", 0, results=results).status == 0
    assert "too small" not in gate(None, "--tolerance", 0.1, results=results).out
    for n, status in ((296, 1), (304, 0)):
        other = measured(*study(1, n), tpr=(0.95, 0.9))
        done = gate(None, "--tolerance", 1, results=other)
        assert done.status == status and ("shrank" in done.out) == bool(status)


def test_update_keeps_the_users_rows_and_tolerances(gate, baseline):
    lines = f"{ROW},auroc,0.1,0.3\ngone,msp,conventional,s,auroc,0.1,\n"
    lines += "net,msp,conventional,mean,tpr,0.1,"
    assert "Dropped 1 " in gate(lines, "--update", header=f"{HEADER},tolerance").out
    assert pl.read_csv(baseline).select("metric", "value", "tolerance").rows() == [
        ("auroc", 0.90625, 0.3),
        ("tpr", 0.95, 0.005),
    ]
    update_baseline(small("new"), baseline)
    assert set(pl.read_csv(baseline).select("model", "metric").rows()) == {
        ("new", "auroc"),
        ("new", "tpr"),
    }


@pytest.mark.parametrize(
    "name", ["=1+1", "-x", "@a", '<b>|"a,b"&', "a\nb\x1b", " pad", "#1", "null"]
)
def test_a_name_stays_text_and_reads_back(gate, baseline, tmp_path, name):
    assert gate(None, "--update", results=small(name)).status == 0
    assert not any(model.startswith(("=", "-", "@")) for model in pl.read_csv(baseline)["model"])
    assert gate(None, results=small(name)).status == 0
    options = "--format", "markdown", "--junit", tmp_path / "j.xml"
    done = gate(None, *options, results=small(name, outliers=[9] * 4))
    assert done.status == 1 and "missing" not in done.out
    assert "<b>" not in done.out and "\x1b" not in done.out
    suite = ElementTree.parse(tmp_path / "j.xml").find("testsuite")
    assert len(suite.findall("testcase/failure")) == int(suite.get("failures")) > 0
    assert len(suite) == int(suite.get("tests")) == pl.read_csv(baseline).height


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("--floor s:auroc=0.90625 --ceiling net:msp:conventional:s:fpr=0.5", 0),
        ("--floor s:auroc=0.91", 1),
        ("--ceiling s:fpr=0.4", 1),
        ("--floor val:auroc=0", 1),
        ("--floor roc=0.1", 2),
        ("--floor auroc=90", 2),
        ("--floor 0.9", 2),
        ("--update", 2),
        ("", 2),
    ],
)
def test_floors_and_ceilings(cli, tmp_path, options, status):
    small().save(tmp_path)
    assert cli("check", tmp_path, *options.split()).status == status


def test_the_paired_test_fails_a_real_loss_and_passes_noise():
    earlier = measured(*study())
    assert oodlake.check(earlier, against=earlier, tolerance=0)
    assert oodlake.check(measured(*study(shift=-0.5)), against=earlier)
    worse = oodlake.check(measured(*study(shift=0.5)), against=earlier)
    assert "regressed" in worse.rows.filter(protocol="ms-ood", dataset="all")["outcome"]
    assert oodlake.check(measured(*study(shift=0.5)), against=earlier, tolerance=0.5)
    noise = oodlake.check(measured(*study(seed=1)), against=earlier)
    assert noise and "within noise" in noise.rows["outcome"]
    assert (
        "missing"
        in oodlake.check(earlier, against=measured(*study(), *study(model="x"))).rows["outcome"]
    )
    with pytest.raises(ResultsError, match="not the same images"):
        oodlake.check(measured(*study(n=400, shift=-3)), against=earlier)


def test_the_assertion(baseline):
    update_baseline(small(), baseline)
    oodlake.assert_no_regression(small(), baseline)
    with pytest.raises(AssertionError, match="net:msp:conventional:s:auroc"):
        oodlake.assert_no_regression(small(outliers=[9] * 4), baseline)


def test_the_reference_table_is_a_baseline(reference_data):
    path = reference_data / "photos" / "expected.csv"
    rows = oodlake.check(small(), path).rows
    assert rows["expected"].to_list() == pl.read_csv(path)["value"].to_list()


def test_the_gate_needs_neither_torch_nor_numba_nor_the_scores(gate, tmp_path, baseline):
    gate(None, "--update")
    (tmp_path / "r/scores.parquet").unlink()
    code = (
        "import sys; from oodlake.cli import main; "
        "sys.exit(main() or len({'torch', 'numba', 'scipy', 'pyarrow'} & set(sys.modules)))"
    )
    subprocess.run(
        [sys.executable, "-c", code, "check", tmp_path / "r", "--baseline", baseline], check=True
    )


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_the_workflow_example_passes_actionlint():
    subprocess.run(
        ["actionlint", Path(__file__).parents[2] / "examples/github-actions.yml"], check=True
    )
