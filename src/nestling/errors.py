"""The errors that separate the user's mistakes, and failures outside the program, from ours."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, flag or setting is wrong. The message names it; the command line prints it and exits with 2."""


class RunFailed(RuntimeError):
    """A run could not go on, as when too few sites answer. The command line prints it and exits with 1."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import of an optional package into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"{purpose} needs {error.name}; run: pip install 'nestling[{extra}]'") from None
