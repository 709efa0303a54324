"""The one reader of users' text: files and folders of plain text or JSON lines."""

import json
import logging
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from nestling.errors import InputError

Document = Iterable[str]
"""One text, in pieces."""

_PIECE_CHARACTERS = 1 << 14
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")

logger = logging.getLogger(__name__)


def find_files(paths: Iterable[str | os.PathLike[str]], ignore: Collection[Path] = ()) -> list[Path]:
    """The text files at `paths`, in the order given, with each folder's files sorted by name.

    A missing, empty or binary file is refused. Inside a folder, empty and binary files are skipped with a warning,
    and hidden ones and those in `ignore` silently.
    """
    ignored = {path.resolve() for path in ignore}
    files = []
    for path in map(Path, paths):
        with _naming(path):
            if path.is_dir():
                files += _find_in_folder(path, ignored)
            elif flaw := _flaw(path):
                raise InputError(f"{path} {flaw}")
            else:
                files.append(path)
    return files


def read_documents(path: str | os.PathLike[str]) -> Iterator[Document]:
    """A file's documents: the `text` of each line of a `.jsonl` or `.ndjson` file, or the whole of any other."""
    path = Path(path)
    if path.suffix.lower() in _JSON_LINES_SUFFIXES:
        yield from _read_json_lines(path)
    else:
        yield _read_pieces(path)


def check_files(files: Iterable[Path]) -> int:
    """Read `files` to their ends, so that a fault shows before any work is done. Returns their characters."""
    return sum(len(piece) for file in files for document in read_documents(file) for piece in document)


def _find_in_folder(folder: Path, ignored: Collection[Path]) -> list[Path]:
    files = []
    for path in _walk(folder, ignored, (folder.resolve(),)):
        if flaw := _flaw(path):
            logger.warning("skipping %s, which %s", path, flaw)
        else:
            files.append(path)
    if not files:
        raise InputError(f"{folder} holds no text files")
    return files


def _walk(folder: Path, ignored: Collection[Path], ancestors: tuple[Path, ...]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        real = Path(os.path.realpath(path))
        if path.name.startswith(".") or real in ignored or real in ancestors:  # a link can lead back up
            continue
        if path.is_dir():
            yield from _walk(path, ignored, (*ancestors, real))
        else:
            yield path


def _flaw(path: Path) -> str | None:
    """Why the start of a file rules it out, if it does."""
    if not path.is_file():
        return "is not a regular file" if path.exists() else "does not exist"
    with _open(path, errors="replace") as file:
        while piece := file.read(_PIECE_CHARACTERS):
            if "\0" in piece:
                return "is binary or UTF-16, not UTF-8 text"
            if not piece.isspace():
                return None
    return "is empty"


def _read_pieces(path: Path) -> Iterator[str]:
    with _open(path) as file:
        while piece := file.read(_PIECE_CHARACTERS):
            if "\0" in piece:
                raise InputError(f"{path} is binary or UTF-16, not UTF-8 text")
            yield piece


def _read_json_lines(path: Path) -> Iterator[Document]:
    empty = True
    with _open(path) as file:
        for number, line in enumerate(file, start=1):
            if not line.isspace() and (text := _text_field(line, f"{path}, line {number}")):
                empty = False
                yield _cut(text)
    if empty:
        raise InputError(f'{path} is empty: no line has anything in its "text" field')


def _cut(text: str) -> Iterator[str]:
    for start in range(0, len(text), _PIECE_CHARACTERS):
        yield text[start : start + _PIECE_CHARACTERS]


def _text_field(line: str, place: str) -> str | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is not JSON: {getattr(error, 'msg', error)}") from None
    if not isinstance(record, dict):
        raise InputError(f'{place} must be an object such as {{"text": "..."}}')
    keys = ["text"] if "text" in record else [key for key in record if key.strip().lower() == "text"]
    if len(keys) != 1:
        raise InputError(f'{place} needs one "text" field; its fields are {list(record)[:8]}')
    text = record[keys[0]]
    if text is None:
        return None
    if not isinstance(text, str):
        raise InputError(f'{place}: "text" must be a string, not {type(text).__name__}')
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f'{place}: "text" holds half of a surrogate pair') from None
    return text


@contextmanager
def _open(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    with _naming(path), path.open(encoding="utf-8-sig", errors=errors) as file:
        yield file


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into a message that names it."""
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; if it is text, save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
