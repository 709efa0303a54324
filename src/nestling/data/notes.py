"""Documents with titles, to be studied."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from nestling.data.answers import cell_text
from nestling.data.text import JSON_LINES_SUFFIXES, find_files, read_documents, read_records, text_field
from nestling.errors import InputError

MOST_CHARACTERS = 5_000_000
_LONGEST_TITLE = 100
_HEADING = re.compile(r" {0,3}#{1,6}[ \t]+(.*)")
_MARKUP = re.compile(r"^[ \t]*(?:[-*+>]|\d+[.)])[ \t]+|[*`]+|!?\[(?=[^\[\]\n]*\]\()|\]\([^()\n]*\)", re.MULTILINE)


class Note(NamedTuple):
    """Questions name a note by its `title`."""

    title: str
    text: str


Notes = str | os.PathLike[str] | Iterable[Any]
"""A file or a folder; or a list of those, and of (title, text) pairs."""


def read_notes(source: Notes, ignore: Iterable[Path] = ()) -> list[Note]:
    """A title is a JSON row's `title`, a text's opening heading or lone first line, or else its file's name."""
    given = [source] if isinstance(source, str | os.PathLike) else list(source)
    paths = [Path(one) for one in given if isinstance(one, str | os.PathLike)]
    pairs = [one for one in given if not isinstance(one, str | os.PathLike)]
    if not all(isinstance(x, list | tuple) and len(x) == 2 and all(isinstance(y, str) for y in x) for x in pairs):
        raise InputError("each document must be a path, or a pair of a title and a text")
    notes, size, files = [], 0, find_files(paths, list(ignore), skips=True)
    for title, text in chain(pairs, *map(_read, files)):
        if (size := size + len(text)) > MOST_CHARACTERS:
            raise InputError(f"the documents pass the limit of {MOST_CHARACTERS:,} characters; study some at a time")
        notes.append(Note(" ".join(title.split())[:_LONGEST_TITLE], text))
    if not notes:
        raise InputError("there are no documents to study")
    return notes


def _read(file: Path) -> Iterator[Note]:
    if file.suffix.lower() in JSON_LINES_SUFFIXES:
        for place, record in read_records(file):
            titles = [
                cell for name, cell in record.items() if name.strip().lower() == "title" and cell not in (None, "")
            ]
            if text := text_field(record, place):
                yield Note(cell_text(place, "title", titles[0]) if titles else "", text)
        return
    for document in read_documents(file):
        text = ""
        for piece in document:
            if len(text := text + piece) > MOST_CHARACTERS:
                break
        yield _titled(_MARKUP.sub("", text) if file.suffix.lower() in (".md", ".markdown") else text, file)


def _titled(text: str, file: Path) -> Note:
    first, _, rest = text.strip().partition("\n")
    heading = _HEADING.fullmatch(first)
    if rest.strip() and (heading or (len(first.split()) <= 8 and first.rstrip()[-1] not in ".!?,;:")):
        return Note(heading[1].strip("# ") if heading else first, rest)
    return Note(re.sub(r"[_\-\s]+", " ", file.stem).encode(errors="replace").decode(), text)
