import csv
import io
import shutil
import subprocess
import sys

import polars as pl
import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

from oodlake.errors import ResultsError
from oodlake.tables import FORMATS, render
from oodlake.tables.formats import write
from oodlake.tables.table import Column, Table

NAMES = [
    "max_logit",
    "a|b",
    "*bold* _it_ `code` ~~gone~~",
    "<img src=x onerror=alert(1)> &amp;",
    "[link](page) ![image](page)",
    r"\input{secret} $x^2$ 50% #1 & {",
    "[2ex]",
    "(open",
    "a--b---c",
    "Füße",
]


def test_text_aligns_numbers_right_and_names_left():
    frame = pl.DataFrame({"name": ["a", None], "value": [0.5, None], "rows": [7, 12345]})
    assert render(frame, "text", "Title").splitlines() == [
        "Title",
        "name   value    rows",
        "----  ------  ------",
        "a     0.5000       7",
        "           –  12,345",
    ]


def test_a_tiny_number_is_not_shown_as_zero():
    assert render(pl.DataFrame({"p": [3e-9, 0.0]})).split()[2:] == ["3.0e-09", "0.0000"]


def test_wide_letters_keep_the_columns_straight():
    lines = render(pl.DataFrame({"name": ["日本語", "abc"], "n": [1, 2]})).splitlines()
    assert len({cell_len(line) for line in lines}) == 1


@pytest.mark.parametrize("format", FORMATS)
def test_control_codes_are_spelled_out(format):
    name = "a\x1b[2J\r\n\x9b\u202eb"
    text = render(pl.DataFrame({name: [name]}), format, name)
    assert text.replace("\n", "").isprintable()
    assert text.count("\n") == render(pl.DataFrame({"a": ["a"]}), format, "a").count("\n")


@pytest.mark.parametrize("format", FORMATS)
def test_a_frame_without_rows_keeps_its_headings(format):
    assert "name" in render(pl.DataFrame(schema={"name": pl.String}), format)


def test_markdown_reads_back_as_plain_text():
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    cells = [t for t in parser.parse(render(pl.DataFrame({"n": NAMES}), "markdown")) if t.children]
    assert [[(c.type, c.content) for c in cell.children] for cell in cells[1:]] == [
        [("text", name)] for name in NAMES
    ]


def test_csv_keeps_every_digit_and_defuses_formulas():
    names = ["=1+1", "+cmd", "-x", " @SUM(A1)", "-0.5", 'a,"b"']
    frame = pl.DataFrame({"=name": names, "value": [-1 / 3] * 5 + [None]})
    head, *rows = csv.reader(io.StringIO(render(frame, "csv", "no title")))
    assert head == ["'=name", "value"]
    assert [row[0] for row in rows] == ["'=1+1", "'+cmd", "'-x", "' @SUM(A1)", "-0.5", 'a,"b"']
    assert (float(rows[0][1]), rows[-1][1]) == (-1 / 3, "")


def test_latex_spells_out_its_special_signs():
    text = render(pl.DataFrame({"n": [r"\a_b & 5% {$}"]}), "latex")
    assert r"\textbackslash{}a\_b \& 5\% \{\$\} \\" in text


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="no TeX")
def test_latex_compiles_and_prints_the_names(tmp_path):
    names = [*NAMES, *"abcdefghijklmnopqrstuvwxyz" * 2]
    values = [float(i) for i in range(len(names))]
    figure = Column("FPR(ID−)", values, "a_b ⊗ [c]", 2, values, higher_is_better=False)
    tables = [Table([Column("[name]", names)], [figure] * 3, "100% & more_", ["± a note"])]
    tables += [Table([Column("(name)", [name])]) for name in ("(open", "[2ex]", "*")]
    (tmp_path / "a.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        f"\n{write(tables, 'latex')}\n" + r"\end{document}"
    )
    for command in ("pdflatex -halt-on-error -no-shell-escape a.tex", "pdftotext a.pdf"):
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True, input=b"")
    log, printed = (tmp_path / "a.log").read_text("latin-1"), (tmp_path / "a.txt").read_text()
    assert "Overfull" not in log and "Float too large" not in log
    for text in ("a|b", "[2ex]", "(open", "a--b---c", r"\input{secret}", "50% #1 & {", "61.00"):
        assert text in printed


def test_the_best_values_are_bold_unless_all_tie():
    columns = [Column(n, v, higher_is_better=False) for n, v in [("a", [2, 1]), ("b", [3, 3])]]
    text = write([Table([Column("row", ["x", "y"])], columns)], "markdown")
    assert "**1**" in text and text.count("**") == 2


def test_an_unknown_format_is_refused():
    with pytest.raises(ResultsError, match="Did you mean 'latex'"):
        render(pl.DataFrame({"a": [1]}), "latx")


def test_tables_load_nothing_heavy():
    heavy = "{'numba', 'scipy', 'vl_convert', 'torch'}"
    code = f"import sys, oodlake.cli.table; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
