"""List files and CSV tables, as people and spreadsheets save them."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import TYPE_CHECKING, TextIO

from oodlake.data_manifests.locations import Location, locate
from oodlake.errors import DatasetError, some_of

if TYPE_CHECKING:
    import polars as pl

Where = str | os.PathLike[str] | Location

SEPARATORS = ",;\t|"
#: Titles and notes may take this many lines above a table's header.
MAX_TITLE_LINES = 50
_ROWS_AT_ONCE = 4000


@contextmanager
def open_text(path: Where) -> Iterator[TextIO]:
    """A UTF-8 file, with any line end read as a newline."""
    try:
        with io.TextIOWrapper(locate(path).open(), encoding="utf-8-sig") as file:
            if "\0" in (start := file.read(4096)) or start.startswith("PK\3\4"):
                raise UnicodeError
            file.seek(0)
            yield file
    except (FileNotFoundError, NotADirectoryError):
        raise DatasetError(f"The file {path} does not exist. Check its path.") from None
    except IsADirectoryError:
        raise DatasetError(f"{path} is a folder. Give the path of a text file.") from None
    except UnicodeError:
        raise DatasetError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8')."
        ) from None


def read_list(source: Where | Sequence[object]) -> list[str]:
    """The entries of a sequence, or of a file that has one on each line.

    Empty lines and comments (`# ...`) are skipped, and a spreadsheet's quotes are taken off.
    """
    if not isinstance(source, str | os.PathLike | Location):
        if isinstance(source, Mapping | set | frozenset) or not isinstance(source, Iterable):
            raise DatasetError(
                f"Give the names as a list, in order, not as {type(source).__name__}."
            )
        return [str(entry) for entry in source]
    with open_text(source) as file:
        lines = [line.strip() for line in file]
    cells = (_only_cell(line) for line in lines if not line.startswith(("# ", "sep=")))
    if not (entries := [cell for cell in cells if cell]):
        raise DatasetError(f"The list {source} is empty. Write one entry on each line.")
    return entries


def _only_cell(line: str) -> str:
    cell = line.rstrip(",; \t")  # the empty columns of a spreadsheet
    if len(cell) > 1 and cell[0] == cell[-1] == '"':
        return cell[1:-1].replace('""', '"').strip()
    return cell


def column_key(name: str) -> str:
    """A column's name without the case, padding and word separators that people vary."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def read_table(
    path: Where, required: Sequence[str], optional: Sequence[str] = ()
) -> "pl.DataFrame":
    """The named columns of a CSV file as trimmed text, and each row's `line` in the file.

    The header is the first line that has all `required` names, and it settles the separator.
    Empty cells are null, as is the whole of an `optional` column that the file lacks.
    """
    import polars as pl

    names = [*required, *optional]
    with open_text(path) as file:
        top = list(islice(file, MAX_TITLE_LINES + 1))
        skipped, separator, header = _find_header(top, required, path)
        places = _column_places(header, names, path)
        rows = _numbered_rows(chain(top[skipped:], file), separator, skipped, len(header), path)
        schema = {**dict.fromkeys(places, pl.String), "line": pl.Int64}
        parts = [pl.DataFrame(schema=schema)]
        while block := list(islice(rows, _ROWS_AT_ONCE)):
            columns = [[row[place] for row in block] for place in (*places.values(), -1)]
            parts.append(pl.DataFrame(dict(zip(schema, columns, strict=True)), schema=schema))
    trimmed = {name: pl.col(name).str.strip_chars() for name in places}
    # Files that were joined end to end repeat their header.
    is_header = pl.all_horizontal(trimmed[name] == header[places[name]] for name in required)
    return (
        pl.concat(parts)
        .filter(pl.any_horizontal(cell != "" for cell in trimmed.values()) & ~is_header)
        .select(
            *(
                pl.when(trimmed[name] != "").then(trimmed[name]).alias(name)
                if name in places
                else pl.lit(None, pl.String).alias(name)
                for name in names
            ),
            "line",
        )
    )


def read_header(path: Where, required: Sequence[str]) -> list[str]:
    """The names of all the columns of a table that has the `required` ones."""
    with open_text(path) as file:
        return _find_header(list(islice(file, MAX_TITLE_LINES + 1)), required, path)[2]


def _find_header(
    top: list[str], required: Sequence[str], path: Where
) -> tuple[int, str, list[str]]:
    """The header's line number, its separator, and its cells up to the last that is filled."""
    nearest: tuple[list[str], list[str]] = (list(required), [])
    for number, line in enumerate(top, 1):
        for separator in SEPARATORS:
            try:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            except csv.Error:
                continue
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            keys = {column_key(cell) for cell in cells}
            missing = [name for name in required if column_key(name) not in keys]
            if not missing:
                return number, separator, cells
            if len(missing) < len(nearest[0]):
                nearest = missing, cells
    missing, cells = nearest
    if not any(line.strip() for line in top):
        problem = "is empty"
    elif cells:
        problem = f"lacks the column {some_of(missing)} (it has {some_of(map(repr, cells), 10)})"
    else:
        problem = "has no header"
    raise DatasetError(f"{path} {problem}. Its first row must name: {','.join(required)}")


def _column_places(header: list[str], names: Sequence[str], path: Where) -> dict[str, int]:
    keys = [column_key(cell) for cell in header]
    for name in names:
        if keys.count(column_key(name)) > 1:
            raise DatasetError(f"{path} has two columns named {name!r}. Rename or delete one.")
    return {name: keys.index(column_key(name)) for name in names if column_key(name) in keys}


def _numbered_rows(
    lines: Iterator[str], separator: str, skipped: int, width: int, path: Where
) -> Iterator[tuple[str | int, ...]]:
    """Each row as at least `width` cells and then its line number."""
    ended = False

    def note_the_end() -> Iterator[str]:
        nonlocal ended
        ended = True
        yield from ()

    reader = csv.reader(chain(lines, note_the_end()), delimiter=separator, skipinitialspace=True)
    line = skipped + 1
    try:
        for cells in reader:
            if ended:  # the reader's strict mode would also refuse padding after a quote
                raise csv.Error("a quote is never closed")
            if len(cells) != width:
                if any(cell.strip() for cell in cells[width:]):
                    raise csv.Error(f"it has more cells than the header's {width}")
                is_comment = len(cells) == 1 and cells[0].startswith("#")
                cells = ([] if is_comment else cells) + [""] * width
            yield *cells, line
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise DatasetError(
            f"{path}, line {line}: {error}. A cell with {separator!r} goes between two quotes."
        ) from None
