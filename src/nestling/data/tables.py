"""The one reader and writer of users' tables: CSV as spreadsheets save it, or JSON lines."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from nestling.data.text import JSON_LINES_SUFFIXES, read_lines, read_records
from nestling.errors import InputError
from nestling.files import atomic_write

CSV_SUFFIXES = (".csv", ".tsv")
Columns = Mapping[str, Sequence[str]]
"""Each wanted column, with the names that it may go by."""

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_LONGEST_CELL, _LONGEST_HEADER = 1 << 24, 1_000_000
_FORMULA = re.compile(r" *(?![+-]?\d+(\.\d+)?\Z)[=+\-@\t\r\n]")  # A plain number is none.


class ColumnError(InputError):
    """A table lacks a wanted column, or has it twice."""


def read_table(path: Path, columns: Columns, others: bool = False) -> Iterator[tuple[str, dict[str, Any]]]:
    """The `columns` of each row that is not empty, after the words that say where it stands.

    With `others`, a row also has every other column that has a name, under that name in lower case.
    """
    if path.suffix.lower() in JSON_LINES_SUFFIXES:
        for place, record in read_records(path):
            cells = list(record.values())
            yield place, {name: cells[index] for name, index in _find(list(record), columns, place, others).items()}
        return
    separator, above = _find_header(path, columns)
    rows = read_cells(path, separator, above)
    place, header = next(rows)
    indices = _find(header, columns, place, others)
    width = max(index for index, cell in enumerate(header) if cell.strip()) + 1
    for place, cells in rows:
        if len(cells) <= max(indices.values()) or any(cell.strip() for cell in cells[width:]):
            raise InputError(f"{place} has {len(cells)} cells under a header of {width}; quote any with {separator!r}")
        yield place, {name: cells[index] for name, index in indices.items()}


def read_cells(path: Path, separator: str = ",", skipped: int = 0) -> Iterator[tuple[str, list[str]]]:
    """The rows of a CSV file that are not empty, from the line after the first `skipped`."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    rows = csv.reader(islice(read_lines(path), skipped, None), delimiter=separator, strict=True)
    try:
        for cells in rows:
            if any(map(str.strip, cells)):
                yield f"{path}, line {skipped + rows.line_num}", cells
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + rows.line_num} is not CSV: {error}") from None


def has_more_rows(path: Path, columns: Columns, most: int) -> bool:
    """Whether a table has over `most` rows, which is much quicker to tell than to read them."""
    if path.suffix.lower() in JSON_LINES_SUFFIXES:
        return any(islice((line for line in read_lines(path) if line.strip()), most, None))
    return any(islice(read_cells(path, *_find_header(path, columns)), most + 1, None))


def has_decimal_commas(path: Path, columns: Columns) -> bool:
    """Whether 1,5 is a number in this table, as it is where spreadsheets separate cells with semicolons."""
    return path.suffix.lower() not in JSON_LINES_SUFFIXES and _find_header(path, columns)[0] == ";"


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Save a CSV or TSV file, whose cells are `inert`."""
    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        writer.writerows(map(inert, row) for row in (header, *rows))


def has_columns(names: Sequence[str], columns: Columns) -> bool:
    """Whether each of `columns` is among `names`."""
    return all(_matches(names, spellings) for spellings in columns.values())


def inert(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _find_header(path: Path, columns: Columns) -> tuple[str, int]:
    """The separator, and the number of lines above the header."""
    for number, line in enumerate(islice(read_lines(path), _LINES_ABOVE_HEADER)):
        for separator in _SEPARATORS:
            if has_columns(line[:_LONGEST_HEADER].split(separator), columns):
                return separator, number
    wanted = ", and one called ".join(" or ".join(spellings) for spellings in columns.values())
    raise ColumnError(f"{path} has no header in its first {_LINES_ABOVE_HEADER} lines with a column called {wanted}")


def _find(names: Sequence[str], columns: Columns, place: str, others: bool) -> dict[str, int]:
    found = {name: _matches(names, spellings) for name, spellings in columns.items()}
    for name, indices in found.items():
        if len(indices) != 1:
            raise ColumnError(f"{place} needs one column called {' or '.join(columns[name])}; it has {list(names)[:8]}")
    places = {name: indices[0] for name, indices in found.items()}
    taken = set(places.values())
    for index, name in enumerate(map(_plain, names)) if others else ():
        if name and index not in taken and places.setdefault(name, index) != index:
            raise InputError(f"{place} has two columns called {name!r}")
    return places


def _matches(names: Sequence[str], spellings: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(names) if _plain(name) in spellings]


def _plain(name: str) -> str:
    return name.strip().strip('"').lower()
