"""The main memory that this process may take."""

from contextlib import suppress
from pathlib import Path

import psutil

from nestling.errors import InputError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or one with no limit
        free = min(free, int(_CONTAINER_LIMIT.read_text()))
    return free


def check_fits(needed: float, what: str, advice: str) -> None:
    """Refuse work that would take more bytes than are free."""
    if needed > (free := free_host_bytes()):
        raise InputError(f"{what} needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free; {advice}")
