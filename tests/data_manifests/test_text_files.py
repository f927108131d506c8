import csv
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oodlake.data_manifests.text_files import read_list, read_table
from oodlake.errors import DatasetError

ROWS = [("dog", "golden, retriever"), ("café", "7")]


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "file.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / "file.csv"

    return write


@pytest.mark.parametrize(
    "text",
    [
        'label,class\ndog,"golden, retriever"\ncafé,7\n',
        '\ufefflabel,class\r\ndog,"golden, retriever"\r\ncafé,7',
        'label,class\rdog,"golden, retriever"\rcafé,7\r',
        "sep=;\nlabel;class\ndog;golden, retriever\ncafé;7\n",
        "Label\t CLASS \t\t\ndog\tgolden, retriever\t\t\n\t\t\t\ncafé\t7\n",
        'My labels, v2\n"5" tall\n,,\nlabel , class\n dog , "golden, retriever" \n\ncafé,7,,\n',
        'note,class,label\n"a\nb","golden, retriever",dog\n# end\n,7,café\n',
        'label,class\ndog,"golden, retriever"\nlabel,class\ncafé,7\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(file, text):
    assert read_table(file(text), ["label", "class"]).drop("line").rows() == ROWS


def test_lines_empty_cells_and_absent_optional_columns(file):
    table = read_table(file('title\nAt TPR,b\n\n"x\ny",\n007,1\n'), ["at_tpr"], ["b", "c"])
    assert table.columns == ["at_tpr", "b", "c", "line"]
    assert table.rows() == [("x\ny", None, None, 4), ("007", "1", None, 6)]


def test_a_table_of_one_column_with_a_spreadsheets_empty_ones(file):
    assert read_table(file("path;;\na.png;;\n"), ["path"])["path"].to_list() == ["a.png"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("dog,7\n", "has no header.*label,class"),
        ("label,klass\ndog,7\n", "lacks the column class"),
        ("label,class,Class\n", "two columns named 'class'"),
        ("label,class\ndog,7\ndog,golden, retriever\n", "line 3: it has more cells"),
        ('label,class\ndog,"7\ncat,8\n', "line 2: a quote is never closed"),
        ("label,class\ncafé,7\n".encode("cp1252"), "not UTF-8"),
        ("label,class\n".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_table_that_cannot_be_trusted_is_refused(file, text, message):
    with pytest.raises(DatasetError, match=message):
        read_table(file(text), ["label", "class"])


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(*[st.text('ab,;\t|"\n é', max_size=6)] * 2), max_size=5),
    st.sampled_from(",;\t|"),
)
def test_what_the_csv_module_writes_reads_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as output:
        csv.writer(output, delimiter=separator).writerows([("x", "y"), *rows])
    expected = [tuple(cell.strip() or None for cell in row) for row in rows]
    assert read_table(path, ["x", "y"]).drop("line").rows() == [r for r in expected if any(r)]


@pytest.mark.parametrize(
    "text",
    [
        "tench, Tinca tinca\n#\nC#\n",
        '\ufeff# three classes\r\n"tench, Tinca tinca",,\r\n,,\r\n #\t\r\nC#;',
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(file, text):
    assert read_list(file(text)) == ["tench, Tinca tinca", "#", "C#"]


def test_lists_that_are_given_missing_or_empty(file, tmp_path):
    assert read_list(("a", 2)) == ["a", "2"]
    for path, message in [
        (tmp_path / "no", "not exist"),
        (tmp_path, "folder"),
        (file("\n"), "empty"),
    ]:
        with pytest.raises(DatasetError, match=message):
            read_list(path)


def test_reading_a_table_loads_nothing_heavy(file):
    code = (
        "import sys; from oodlake.data_manifests.text_files import read_table;"
        "read_table(sys.argv[1], ['a']);"
        "print(*{'pydantic', 'pyarrow', 'scipy', 'numba', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, file("a\n1\n")]).strip() == b""
