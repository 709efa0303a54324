"""A user's tables as labelled rows of numbers."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np

from nestling.data.tables import has_decimal_commas, read_table
from nestling.data.text import find_files
from nestling.errors import InputError
from nestling.progress import Progress, silent

ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LABELS = ("label", "y", "target", "answer", "stars", "rating")
TEXTS = ("text", "tweet", "review", "sentence", "input", "prompt")
SENTIMENTS = ("negative", "neutral", "positive")
FEWEST_ROWS, MOST_SOURCES, MOST_COLUMNS, MOST_NUMBERS = 60, 8, 4096, 1 << 27
TEXT_ROWS = 3000
_LABEL, _TASK, _TEXT = " label", " task", " text"  # No column's own name starts with a space.
_ROW_NAMES = ("id", "index")
_LARGEST = 1e100


@dataclass(frozen=True, repr=False)
class Labelled:
    """A source's `inputs` [R,F] and `labels` [R]. Rows with equal `tasks` [R] share a task; without them, all do."""

    name: str
    inputs: np.ndarray
    labels: np.ndarray
    tasks: np.ndarray | None = None

    def task_rows(self) -> list[np.ndarray]:
        """The row numbers of each task."""
        if self.tasks is None:
            return [np.arange(len(self.labels))]
        _, numbers, sizes = np.unique(self.tasks, return_inverse=True, return_counts=True)
        return np.split(numbers.argsort(kind="stable"), sizes.cumsum()[:-1])


class _Row(NamedTuple):
    value: str | np.ndarray
    label: float
    task: str


class _Table(NamedTuple):
    """`columns` names the numbers, and is empty for text."""

    columns: list[str]
    rows: list[_Row]


def read_sources(
    paths: Sequence[str | os.PathLike[str]],
    *,
    label: str | None = None,
    text: str | None = None,
    task: str | None = None,
    ignore: Sequence[str] = (),
    classes: Sequence[str] = SENTIMENTS,
    encoder: str = ENCODER,
    max_rows: int | None = None,
    device: str = "auto",
    progress: Progress = silent,
) -> list[Labelled]:
    """One source for each CSV, TSV or JSON lines file.

    `label`, `text` and `task` name columns that have none of the usual names, and `ignore` those to leave out.
    A label is a number, or one of `classes`, which are spread from -1 to 1. Text is embedded by the hub model
    `encoder` on `device`. A source with over `max_rows` rows, which is 3,000 by default for text, is sampled.
    """
    if not 2 <= len(paths) <= MOST_SOURCES:
        raise InputError(f"mixing needs from 2 to {MOST_SOURCES} sources, not {len(paths)}")
    files = [Path(path) for path in paths]
    for folder in filter(Path.is_dir, files):
        raise InputError(f"{folder} is a folder; give one table for each source")
    named = {key: (name.strip().lower(),) for key, name in ((_LABEL, label), (_TEXT, text), (_TASK, task)) if name}
    spread = dict(zip((x.strip().lower() for x in classes), np.linspace(-1, 1, len(classes)).tolist(), strict=True))
    left_out = {*_ROW_NAMES, *(name.strip().lower() for name in ignore)}
    tables = [_read(file, {_LABEL: LABELS} | named, spread, left_out) for file in find_files(files)]
    for file, table in zip(files, tables, strict=True):
        _check(file, table, files[0], tables[0].columns)
    limit = max_rows or (None if tables[0].columns else TEXT_ROWS)
    chosen = [_sample(table.rows, limit) for table in tables]
    values: Any = [row.value for rows in chosen for row in rows]
    if not tables[0].columns:
        from nestling.theory.mixing.encoder import embed_texts

        values = embed_texts(encoder, values, device, progress)
    inputs = np.split(np.asarray(values, np.float64), np.cumsum([len(rows) for rows in chosen[:-1]]))
    return [
        Labelled(name, numbers, np.array([row.label for row in rows]), _task_numbers(rows))
        for name, numbers, rows in zip(_names(files), inputs, chosen, strict=True)
    ]


def _read(file: Path, wanted: dict[str, Any], classes: dict[str, float], left_out: set[str]) -> _Table:
    commas, table = has_decimal_commas(file, wanted), _Table([], [])
    for place, cells in read_table(file, wanted, others=True):
        label, task = cells.pop(_LABEL), str(cells.pop(_TASK if _TASK in cells else "task", "")).strip()
        cells = {name: cell for name, cell in cells.items() if name not in left_out}
        word = label.strip().lower() if isinstance(label, str) else None
        advice = "; for words, give their order with --classes"
        number = classes[word] if word in classes else _number(place, "the label", label, commas, advice)
        texts = [cells[name] for name in (_TEXT, *TEXTS) if isinstance(cells.get(name), str)]
        named = {} if texts else _flattened(place, cells)
        if not table.rows:
            table.columns.extend(sorted(named))
        if differing := sorted(named.keys() ^ set(table.columns)):
            raise InputError(f"{place} and the first row differ in having the column {differing[0]!r}")
        if texts and not texts[0].strip():
            raise InputError(f"{place} has no text")
        advice = "; if it is no column of numbers, name it with --text or --ignore"
        numbers = [_number(place, f"column {name!r}", named[name], commas, advice) for name in table.columns]
        table.rows.append(_Row(texts[0].strip() if texts else np.array(numbers), number, task))
        if len(table.rows) * (len(numbers) + 32) > MOST_NUMBERS:
            raise InputError(f"{file} has over {len(table.rows):,} rows, the limit at its width; give a sample of it")
    return table


def _flattened(place: str, cells: dict[str, Any]) -> dict[str, Any]:
    """A list in a JSON row is so many columns."""
    named: dict[str, Any] = {}
    for name, cell in cells.items():
        named |= {f"{name}[{at}]": one for at, one in enumerate(cell)} if isinstance(cell, list) else {name: cell}
    if not 1 <= len(named) <= MOST_COLUMNS:
        raise InputError(f"{place} needs a text column, or 1 to {MOST_COLUMNS:,} of numbers; it has {len(named):,}")
    return named


def _number(place: str, what: str, cell: Any, commas: bool, advice: str) -> float:
    try:
        number = float(cell.replace(",", ".") if commas and isinstance(cell, str) else cell)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if abs(number) < _LARGEST:
        return number
    if cell is None or not str(cell).strip():
        raise InputError(f"{place}: {what} is empty")
    if not any(map(str.isalpha, shown := str(cell)[:40])):
        advice = "; write it with a decimal point and no commas" if "," in shown else ""
    raise InputError(f"{place}: {what} is {shown!r}, not a finite number{advice}")


def _check(file: Path, table: _Table, first: Path, columns: list[str]) -> None:
    if len(table.rows) < FEWEST_ROWS:
        raise InputError(f"{file} has {len(table.rows)} rows, which is too few: a source needs {FEWEST_ROWS}")
    if len(labels := {row.label for row in table.rows}) == 1:
        raise InputError(f"{file} has constant labels: all {len(table.rows):,} rows say {labels.pop():g}")
    if bool(columns) != bool(table.columns):
        raise InputError(f"of {first} and {file}, one holds text and the other numbers")
    for name in sorted(set(columns) ^ set(table.columns)):
        lacking, having = (file, first) if name in columns else (first, file)
        raise InputError(f"{lacking} lacks the column {name!r}, which {having} has")


def _sample(rows: list[_Row], limit: int | None) -> list[_Row]:
    return Random(0).sample(rows, limit) if limit and len(rows) > limit else rows


def _task_numbers(rows: list[_Row]) -> np.ndarray:
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(row.task, len(numbers)) for row in rows])


def _names(files: list[Path]) -> list[str]:
    """The shortest kind of name that tells the files apart."""
    for names in ([x.stem for x in files], [x.absolute().parent.name for x in files], [x.name for x in files]):
        if len(set(names)) == len(files):
            return names
    return [f"{file.stem} {number}" for number, file in enumerate(files)]
