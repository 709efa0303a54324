"""Writing a file so that a crash leaves the old one or the new one, and so that two processes take turns."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import copymode, rmtree
from tempfile import mkdtemp

Stamp = tuple[int, ...] | None
logger = logging.getLogger(__name__)


@contextmanager
def atomic_write(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path near `path`, with the same suffix. If the block succeeds, that file replaces `path`."""
    target = Path(path).resolve()  # Write through a symbolic link, not over it.
    folder = Path(mkdtemp(".tmp", _hidden_stem(target), target.parent))  # A writer may add files of its own.
    try:
        yield (temporary := folder / f"new{target.suffix}")
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            copymode(target, temporary)
        temporary.replace(target)
    finally:
        rmtree(folder, ignore_errors=True)


def write_json(path: Path, value: object) -> None:
    """Replace a JSON file atomically."""
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1) + "\n")


def remove_leftovers(path: Path) -> None:
    """Remove what killed writes of `path` left behind. No other process may be writing it."""
    target = path.resolve()
    for folder in target.parent.glob(f"{_hidden_stem(target)}*.tmp"):
        rmtree(folder, ignore_errors=True)


@contextmanager
def turn_at(path: Path) -> Iterator[None]:
    """Wait until no other process is within such a block for `path`. Blocks may nest."""
    from filelock import FileLock, Timeout  # It imports asyncio, which `--help` should not wait for.

    target = path.resolve()
    target.parent.stat()  # The lock would make a missing folder.
    lock = FileLock(target.with_name(f"{_hidden_stem(target)}lock"), is_singleton=True)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        logger.warning("another process is using %s; waiting for it to finish", path)
        held = lock.acquire()
    with held:
        yield


def stamp(path: Path) -> Stamp:
    """Differs after each `atomic_write`. A missing file has none."""
    found = path.stat() if path.exists() else None
    return found and (found.st_ino, found.st_mtime_ns, found.st_size)


def _hidden_stem(target: Path) -> str:
    """Of one length, so that the longest names have room for it."""
    return f".nestling-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}."
