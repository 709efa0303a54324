"""`nestling read`."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nestling.cli.output import JsonFlag, print_json, progress_bar, say, warn
from nestling.cli.process import prepare_process
from nestling.data import check_files, find_files, read_documents
from nestling.errors import InputError

if TYPE_CHECKING:
    from nestling.reader import Reader, Reading


def read(
    model: Annotated[Path, Argument(help="A trained model's folder.")],
    files: Annotated[list[Path], Argument(help="Text files, .jsonl files or folders, read as one stream.")],
    memory: Annotated[
        Path | None, Option(metavar="FILE", help="A memory file: loaded if it exists, and saved afterwards.")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="Stop after this many tokens in all.")] = None,
    frozen: Annotated[bool, Option("--frozen", help="Stop the levels' updates, and save nothing.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Score text, learning from it along the way."""
    found = find_files(files, ignore=[memory] if memory else [])
    characters = check_files(found)
    if memory and not frozen:
        _check_writable(memory)
    prepare_process()
    from nestling.reader import Reader

    loaded = memory if memory and memory.exists() else None
    if memory and frozen and not loaded:
        warn(f"Warning: --memory {memory} does not exist, so reading starts with an empty memory")
    reader = Reader(model, loaded, frozen)
    with progress_bar() as update:
        reading = _read_files(reader, found, characters, max_tokens, update)
    if memory and not frozen:
        reader.save(memory)
    if as_json:
        print_json({key: getattr(reading, key) for key in ("tokens", "perplexity", "bits_per_byte", "state_bytes")})
    else:
        say(f"Read {reading.tokens:,} tokens.")
        say(f"{reading.bits_per_byte:.4f} bits per byte, perplexity {reading.perplexity:.2f}.")
        say(f"The memory takes {reading.state_bytes:,} bytes" + (f", in {memory}" if memory and not frozen else "."))


def _check_writable(memory: Path) -> None:
    """Fail now, and not after an hour of reading."""
    try:
        tempfile.TemporaryFile(dir=memory.resolve().parent).close()
    except OSError as error:
        raise InputError(f"cannot write --memory {memory}: {error.strerror}") from None


def _read_files(
    reader: "Reader", files: Sequence[Path], characters: int, limit: int | None, update: Callable[[str, float], None]
) -> "Reading":
    from nestling.reader import Reading

    total, passed = Reading(), 0

    def counted(pieces: Iterable[str]) -> Iterator[str]:
        nonlocal passed
        for piece in pieces:
            yield piece
            passed += len(piece)

    def show(tokens: int) -> None:
        tokens += total.tokens
        update(f"{tokens:,} tokens, in {file.name}", max(passed / characters, tokens / limit if limit else 0.0))

    for file in files:
        for document in read_documents(file):
            total += reader.read(counted(document), limit and limit - total.tokens, show)
            if total.tokens == limit:
                return total
    return total
