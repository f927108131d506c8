"""Writes tables as terminal text, Markdown, CSV or LaTeX."""

import csv
import io
import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Literal

import polars as pl
from rich.cells import cell_len

from oodlake.errors import ResultsError, suggest
from oodlake.tables.escaping import for_csv, for_latex, for_markdown, visible
from oodlake.tables.table import Column, Table

Format = Literal["text", "markdown", "csv", "latex"]
WIDTH = 100
_GAP = "  "
_LATEX_ROWS = 40  # a float cannot break across pages


def render(frame: pl.DataFrame, format: Format = "text", title: str | None = None) -> str:
    """A frame of strings and numbers as a table, without a final line end.

    Floats show four decimals, and all their digits in CSV, which has no title.
    """
    return write([Table.of(frame, title)], format)


def write(tables: Sequence[Table], format: Format) -> str:
    """The tables one after another. In CSV they stand side by side, so they must share rows."""
    if format not in FORMATS:
        raise ResultsError(f"There is no table format {format!r}. {suggest(format, FORMATS)}")
    if format == "csv":
        return _csv([*tables[0].keys, *(column for t in tables for column in t.figures)])
    return "\n\n".join("\n".join(_WRITERS[format](table)) for table in tables)


def wrap(text: str, indent: str = "") -> list[str]:
    """A sentence as lines for the terminal, with no name broken."""
    return textwrap.wrap(
        visible(text),
        WIDTH,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _groups(columns: Sequence[Column]) -> list[list[Column]]:
    """Runs of columns under one heading. A column without a group stands alone."""
    runs = groupby(enumerate(columns), key=lambda item: item[1].group or item[0])
    return [[column for _, column in run] for _, run in runs]


def _pad(text: str, width: int, right: bool) -> str:
    spaces = " " * (width - cell_len(text))
    return spaces + text if right else text + spaces


def _aligned(cells: Sequence[str], right: bool, at_least: int = 0) -> list[str]:
    width = max(at_least, *map(cell_len, cells))
    return [_pad(cell, width, right) for cell in cells]


def _text_block(columns: Sequence[Column]) -> list[str]:
    """One group's lines, all as wide as each other: its heading, the names, a rule, the rows."""
    cells = [_aligned([visible(t) for t in (c.name, *c.texts)], c.is_numeric) for c in columns]
    names, *rows = (_GAP.join(row) for row in zip(*cells, strict=True))
    heading = _pad(visible(columns[0].group), cell_len(names), right=False)
    heading, names, *rows = _aligned([heading, names, *rows], right=True)
    return [heading, names, "-" * cell_len(names), *rows]


def _text_lines(columns: Sequence[Column]) -> list[str]:
    blocks = map(_text_block, _groups(columns))
    return [_GAP.join(parts).rstrip() for parts in zip(*blocks, strict=True)]


def _panels(table: Table) -> list[list[Column]]:
    """Folds a table that is too wide, between groups where it can, and else within them."""

    def width(columns: Sequence[Column]) -> int:
        return cell_len(_text_lines(columns)[2]) + len(_GAP)

    room = WIDTH + len(_GAP) - width(table.keys) if table.figures else 0
    panels: list[list[Column]] = [[]]
    for group in _groups(table.figures):
        for part in [group] if width(group) <= room / 2 else [[column] for column in group]:
            if panels[-1] and width([*panels[-1], *part]) > room:
                panels.append([])
            panels[-1] += part
    return [[*table.keys, *panel] for panel in panels if table.keys]


def _text(table: Table) -> Iterator[str]:
    yield from wrap(table.title or "")
    for number, panel in enumerate(_panels(table)):
        headings, *lines = _text_lines(panel)
        yield from [""] * bool(number) + [headings] * bool(headings) + lines
    for note in table.notes:
        yield from wrap(note)


def _cells(column: Column, escape: Callable[[str], str], bold: str) -> list[str]:
    best = column.best_rows()
    return [bold % escape(t) if i in best else escape(t) for i, t in enumerate(column.texts)]


def _markdown(table: Table) -> Iterator[str]:
    if table.title:
        yield f"**{for_markdown(table.title.strip())}**\n"
    columns = []
    for column in table.columns:
        cells = [for_markdown(column.heading), *_cells(column, for_markdown, "**%s**")]
        name, *rows = _aligned(cells, column.is_numeric, at_least=3)
        columns.append([name, "-" * (cell_len(name) - 1) + "-:"[column.is_numeric], *rows])
    for row in zip(*columns, strict=True):
        yield f"| {' | '.join(row)} |"
    for note in table.notes:
        yield f"\n{for_markdown(note)}"


def _latex_head(columns: Sequence[Column]) -> Iterator[str]:
    yield rf"\begin{{tabular}}{{{''.join('lr'[column.is_numeric] for column in columns)}}}"
    yield r"\toprule"
    spans, rules, end = [], "", 0
    for group in _groups(columns):
        start, end = end + 1, end + len(group)
        heading = for_latex(group[0].group)
        spans.append(heading and rf"\multicolumn{{{len(group)}}}{{c}}{{{heading}}}")
        rules += heading and rf"\cmidrule(lr){{{start}-{end}}}"
    if rules:
        yield " & ".join(spans) + r" \\"
        yield rules
    yield "{}" + " & ".join(for_latex(column.name) for column in columns) + r" \\"
    yield r"\midrule"


def _latex(table: Table) -> Iterator[str]:
    cells = [_cells(column, for_latex, r"\textbf{%s}") for column in table.columns]
    # The braces keep a leading parenthesis from being read as an argument of a rule.
    rows = ["{}" * row[0].startswith("(") + " & ".join(row) for row in zip(*cells, strict=True)]
    caption = for_latex(" ".join([table.title or "", *table.notes]).strip())
    yield r"% Needs \usepackage{booktabs,graphicx}"
    for start in range(0, max(len(rows), 1), _LATEX_ROWS):
        yield r"\begin{table}[htbp]"
        yield r"\centering\small"
        if caption:
            yield rf"\caption{{{'Continued.' if start else caption}}}"
        yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
        yield from _latex_head(table.columns)
        yield from (row + r" \\" for row in rows[start : start + _LATEX_ROWS])
        yield r"\bottomrule"
        yield r"\end{tabular}}"
        yield r"\end{table}"


def _csv(columns: Sequence[Column]) -> str:
    fields: list[list[object]] = []
    for column in columns:
        fields.append([column.heading, *column.values])
        if column.spread is not None:
            fields.append([f"{column.heading} std", *column.spread])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [c if c is None or isinstance(c, int | float) else for_csv(str(c)) for c in row]
        for row in zip(*fields, strict=True)
    )
    return text.getvalue().removesuffix("\n")


_WRITERS = {"text": _text, "markdown": _markdown, "latex": _latex}
FORMATS = (*_WRITERS, "csv")
