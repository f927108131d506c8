"""A baseline's cells, as a spreadsheet may have saved them: read right, or refused by line."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection

import polars as pl

from oodlake.errors import ResultsError
from oodlake.tables.escaping import for_csv

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
#: What a spreadsheet leaves of a name that it took for a formula, a date or a long number.
_MANGLED = re.compile(
    rf"#[a-z/0]+[!?]|#n/a|#+|err:\d+|\d{{1,2}}[-. ]+{_MONTH}(-\d+)?|{_MONTH}[- ]\d{{1,4}}"
    r"|\d{1,2}/\d{1,2}/\d{2,4}|\d{1,2}\.\d{1,2}\.\d{4}|\d[.,]\d+e\+\d+",
    re.IGNORECASE,
)


def refuse_first(table: pl.DataFrame, bad: pl.Series, column: str, path: str, remedy: str) -> None:
    if bad.any():
        line, cell = table.filter(bad).select("line", column).row(0)
        found = "is empty" if cell is None else f"is {cell!r}"
        raise ResultsError(f"{path}, line {line}: the {column} {found}. {remedy}")


def read_names(table: pl.DataFrame, column: str, known: Collection[str], path: str) -> pl.Series:
    """Each name as the results spell it. One that they lack stays, and its row will be missing."""
    cells = table[column]
    refuse_first(table, cells.is_null(), column, path, "Fill it in, or delete the row.")
    exact = {name: name for name in known} | {for_csv(name).strip(): name for name in known}
    alike = defaultdict(list)
    for name in known:
        alike[_fold(name)].append(name)
    meant = {}
    for cell in cells.unique(maintain_order=True):
        fitting = [exact[cell]] if cell in exact else alike[_fold(cell)]
        if len(fitting) > 1 or (not fitting and _MANGLED.fullmatch(cell)):
            remedy = "A spreadsheet seems to have changed the name. Type it again, as text."
            refuse_first(table, cells == cell, column, path, remedy)
        meant[cell] = fitting[0] if fitting else cell
    return cells.replace(meant)


def read_fractions(table: pl.DataFrame, column: str, path: str) -> pl.Series:
    """No fraction has thousands, so a comma can only be a decimal mark."""
    text = _bare(table[column]).str.replace(",", ".", literal=True)
    numbers = text.str.replace(r"^%(.*)$", "${1}%").str.replace("%$", "e-2")
    values = numbers.cast(pl.Float64, strict=False)
    bad = text.is_not_null() & ~values.is_between(0, 1).fill_null(False)
    refuse_first(table, bad, column, path, "Write a fraction from 0 to 1, such as 0.95 or 95%.")
    return values


def read_counts(table: pl.DataFrame, column: str, path: str) -> pl.Series:
    """Whether 1.000 is one or a thousand is told by the decimal mark of the column `value`."""
    comma = table["value"].str.contains(",", literal=True).any()
    thousands, decimal = (r"\.", ",") if comma else (",", r"\.")
    text = _bare(table[column])
    is_count = text.str.contains(
        rf"^\+?(\d+|\d{{1,3}}(({thousands}|['’])\d{{2,3}})*({thousands}|['’])\d{{3}})"
        rf"({decimal}\d*)?([eE]\+?\d+)?$"
    )
    plain = text.str.replace_all(f"{thousands}|['’]", "").str.replace(decimal, ".")
    values = plain.cast(pl.Float64, strict=False)
    counts = values.cast(pl.Int64, strict=False)
    bad = text.is_not_null() & ~(is_count & (counts == values)).fill_null(False)
    refuse_first(table, bad, column, path, "Write a whole number of images, such as 50000.")
    return counts


def _bare(cells: pl.Series) -> pl.Series:
    """Without spaces, and without the marks that force a cell to be text."""
    return cells.str.replace_all(r"""^'|^="|"$|\s""", "")


def _fold(name: str) -> str | float:
    """What is left of a name after a spreadsheet's changes of case, dashes, spaces and digits."""
    text = unicodedata.normalize("NFKC", name).casefold().strip()
    text = re.sub(r"""^'|^="(.*)"$""", r"\1", text)
    text = " ".join(re.sub("[‐-―−]", "-", text).replace("’", "'").split())
    if re.fullmatch(r"[+-]?[0-9]+([.,][0-9]+)?(e[+-]?[0-9]+)?", text):
        return float(text.replace(",", "."))
    return text
