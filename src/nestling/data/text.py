"""The one reader of users' text: files and folders of plain text, JSON lines or Parquet."""

import json
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from nestling.errors import InputError, needs_extra

Document = Iterable[str]
"""One text, in pieces."""

_PIECE_CHARACTERS = 1 << 14
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_PARQUET_SUFFIX = ".parquet"
_PARQUET_BATCH = 64
LONGEST_LINE, DEEPEST_FOLDER = 200_000_000, 64

logger = logging.getLogger(__name__)


def find_files(
    paths: Iterable[str | os.PathLike[str]], ignore: Collection[Path] = (), skips: bool = False
) -> list[Path]:
    """The text files at `paths`, in the order given, with each folder's files sorted by name.

    A missing, empty or binary file is refused. Inside a folder, empty and binary files are skipped with a warning,
    and hidden ones and those in `ignore` silently. With `skips`, so are such files among others that were named.
    """
    ignored = {path.resolve() for path in ignore}
    files, flaws = [], []
    for path in map(Path, paths):
        with _naming(path):
            if path.is_dir():
                files += _find_in_folder(path, ignored)
            elif flaw := _flaw(path):
                if not (skips and path.exists()):
                    raise InputError(f"{path} {flaw}")
                flaws.append((path, flaw))
            else:
                files.append(path)
    for path, flaw in flaws:
        if not files:
            raise InputError(f"{path} {flaw}")
        logger.warning("skipping %s, which %s", path, flaw)
    if named_json := [file for file in files if file.suffix.lower() == ".json"]:
        logger.warning("%s is not read as JSON; if it holds JSON lines, name it .jsonl", named_json[0])
    return files


def read_documents(path: str | os.PathLike[str]) -> Iterator[Document]:
    """A file's documents: the `text` of each row of a .jsonl, .ndjson or .parquet file, or the whole of any other."""
    path = Path(path)
    if path.suffix.lower() in JSON_LINES_SUFFIXES:
        yield from _documents(path, read_records(path))
    elif path.suffix.lower() == _PARQUET_SUFFIX:
        yield from _documents(path, _parquet_rows(path))
    else:
        yield _read_pieces(path)


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a table, each of which is held whole."""
    with open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE + 1), ""), start=1):
            if len(line) > LONGEST_LINE:
                raise InputError(f"{path}, line {number} passes the limit of {LONGEST_LINE:,} characters")
            yield line


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON lines file, each after the words that say where it stands."""
    for number, line in enumerate(read_lines(path), start=1):
        if line.isspace():
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except RecursionError:
            raise InputError(f"{place} nests too deep") from None
        except ValueError as error:
            cause = getattr(error, "msg", error)
            raise InputError(f"{place} is not JSON: {cause}. Each line must hold one whole object.") from None
        if not isinstance(record, dict):
            raise InputError(f'{place} must be an object such as {{"text": "..."}}')
        yield place, record


def text_column(fields: Sequence[str], place: str) -> str:
    """Which of `fields` is "text", in any letter case."""
    keys = ["text"] if "text" in fields else [key for key in fields if key.strip().lower() == "text"]
    if len(keys) != 1:
        raise InputError(f'{place} needs one "text" field; its fields are {list(fields)[:8]}')
    return keys[0]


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
    if len(ancestors) > DEEPEST_FOLDER:
        raise InputError(f"{ancestors[0]} has folders nested deeper than the limit of {DEEPEST_FOLDER}")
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
    if path.suffix.lower() == _PARQUET_SUFFIX:
        return None
    with open_text(path, errors="replace") as file:
        while piece := file.read(_PIECE_CHARACTERS):
            if piece.startswith("%PDF-"):
                return "is a PDF; save its text as a .txt file"
            if "\0" in piece:
                return "is binary or UTF-16, not UTF-8 text"
            if not piece.isspace():
                return None
    return "is empty"


def _read_pieces(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        while piece := file.read(_PIECE_CHARACTERS):
            if "\0" in piece:
                raise InputError(f"{path} is binary or UTF-16, not UTF-8 text")
            yield piece


def _parquet_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    with needs_extra("data", f"reading {path}"):
        import pyarrow.parquet
    try:
        with _naming(path), path.open("rb") as opened, pyarrow.parquet.ParquetFile(opened) as file:
            batches = file.iter_batches(_PARQUET_BATCH, columns=[text_column(file.schema_arrow.names, str(path))])
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield f"{path}, row {number}", row
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not Parquet, or is damaged: {error}") from None


def _documents(path: Path, records: Iterable[tuple[str, dict[str, Any]]]) -> Iterator[Document]:
    empty = True
    for place, record in records:
        if text := text_field(record, place):
            empty = False
            yield _cut(text)
    if empty:
        raise InputError(f'{path} is empty: no line has anything in its "text" field')


def _cut(text: str) -> Iterator[str]:
    for start in range(0, len(text), _PIECE_CHARACTERS):
        yield text[start : start + _PIECE_CHARACTERS]


def text_field(record: dict[str, Any], place: str) -> str | None:
    """A JSON row's "text"."""
    text = record[text_column(list(record), place)]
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
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    """Open a UTF-8 file, so that any failure to read it names it."""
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
