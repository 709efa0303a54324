"""Tables of inputs and their answers."""

import logging
import os
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nestling.data.tables import has_more_rows, read_table
from nestling.data.text import find_files
from nestling.errors import InputError

MOST_ROWS, LONGEST_TEXT = 1_000_000, 100_000
_LONGEST_LABEL, _MOST_LABEL_WORDS, _MOST_REPORTED = 200, 6, 10

logger = logging.getLogger(__name__)


class Row(NamedTuple):
    """`place` says where it stands, for messages."""

    input: str
    answer: str = ""
    place: str = ""


Rows = str | os.PathLike[str] | Iterable[Any]
"""A CSV, TSV or JSON lines file; or (input, answer) pairs, or inputs alone where no answers are needed."""


def read_rows(
    source: Rows, answers: bool = True, input_column: str = "input", answer_column: str = "answer"
) -> list[Row]:
    """All rows, checked, with the space around each cell removed."""
    if isinstance(source, str | os.PathLike):
        if Path(source).is_dir():
            raise InputError(f"{source} is a folder, not a table")
        names = {"input": input_column} | ({"answer": answer_column} if answers else {})
        file, columns = find_files([source])[0], {key: (name.strip().lower(),) for key, name in names.items()}
        if has_more_rows(file, columns, MOST_ROWS):
            raise InputError(f"{source} is past the limit of {MOST_ROWS:,} rows; split the file")
        given: Iterable[Row] = (Row(**cells, place=place) for place, cells in read_table(file, columns))
    else:
        given = (_as_row(row, f"row {number}") for number, row in enumerate(source, 1))
    rows = []
    for text, answer, place in given:
        rows.append(Row(cell_text(place, "input", text), cell_text(place, "answer", answer) if answers else "", place))
        if len(rows) > MOST_ROWS:
            raise InputError(f"{place} is past the limit of {MOST_ROWS:,} rows")
    if not rows and isinstance(source, str | os.PathLike):
        raise InputError(f"{source} has no rows under its header")
    return rows


def cell_text(place: str, name: str, cell: Any) -> str:
    """A cell that must hold text. A number or a truth value counts as its spelling."""
    if cell is None or not str(cell).strip():
        raise InputError(f"{place} has an empty {name}")
    if not isinstance(cell, str | int | float):
        raise InputError(f"{place}: the {name} must be text or a number, not {type(cell).__name__}")
    if len(text := str(cell).lower() if isinstance(cell, bool) else str(cell).strip()) > LONGEST_TEXT:
        raise InputError(f"{place}: the {name} has {len(text):,} characters, and the limit is {LONGEST_TEXT:,}")
    try:
        return text.encode().decode()
    except UnicodeEncodeError:
        raise InputError(f"{place}: the {name} holds half of a surrogate pair") from None


def are_labels(rows: Sequence[Row]) -> bool:
    """Whether the answers name classes: each is one line, and they are all short or else come twice on average."""
    answers = {row.answer for row in rows}
    if any("\n" in answer or len(answer) > _LONGEST_LABEL for answer in answers):
        return False
    return 2 * len(answers) <= len(rows) or all(len(answer.split()) <= _MOST_LABEL_WORDS for answer in answers)


def report_near_twins(rows: Sequence[Row], known: Iterable[str]) -> None:
    """Warn of labels that differ only in case, spacing or Unicode form, among `rows` or from the `known` ones."""
    spellings: dict[str, list[str]] = {}
    for label in known:
        spellings.setdefault(_bare(label), []).append(label)
    found = []
    for row in rows:
        if row.answer not in (others := spellings.setdefault(_bare(row.answer), [])):
            found += [f"{row.place}: the label {row.answer!r} differs from {others[0]!r}" for _ in others[:1]]
            others.append(row.answer)
    for twins in found[:_MOST_REPORTED]:
        logger.warning("%s only in case, spacing or Unicode form; they stay two labels", twins)
    if more := found[_MOST_REPORTED:]:
        logger.warning("so do %d more labels", len(more))


def _bare(label: str) -> str:
    return "".join(unicodedata.normalize("NFKC", label).casefold().split())


def _as_row(row: Any, place: str) -> Row:
    if isinstance(row, dict):
        row = row.get("input"), row.get("answer")
    if isinstance(row, Row):
        return row._replace(place=row.place or place)
    if not isinstance(row, str) and not (isinstance(row, list | tuple) and len(row) == 2):
        raise InputError(f"{place} must be an input and an answer, not {str(row)[:40]!r}")
    return Row(row, "", place) if isinstance(row, str) else Row(row[0], row[1], place)
