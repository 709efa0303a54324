"""The error that separates the user's mistakes from ours."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, flag or setting is wrong. The message names it; the command line prints it and exits with 2."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import of an optional package into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"{purpose} needs {error.name}; run: pip install 'nestling[{extra}]'") from None
