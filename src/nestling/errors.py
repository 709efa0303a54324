"""The errors that separate the user's mistakes, and failures outside the program, from ours."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

__all__ = ["InputError", "RunFailed"]


class InputError(ValueError):
    """A file, flag or setting is wrong. The message names it; the command line prints it and exits with 2."""


class RunFailed(RuntimeError):
    """A run could not go on, as when too few sites answer. The command line prints it and exits with 1."""


def check_count(name: str, value: object, most: int | None = None) -> None:
    """Refuse anything but a whole number above 0, and up to `most`."""
    if type(value) is not int or value < 1:
        raise InputError(f"{name} must be a positive whole number, not {value!r}")
    if most and value > most:
        raise InputError(f"{name} is {value:,}, and the limit is {most:,}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def check_choices(name: str, chosen: object, choices: Sequence[object]) -> None:
    """Refuse anything but a list of some of the `choices`."""
    values = chosen if isinstance(chosen, list | tuple) else ()
    is_known = all(type(one) is type(choices[0]) and one in choices for one in values)
    if not (values and is_known) or len(set(values)) < len(values):
        raise InputError(f"{name} must list one or more of {list(choices)}, each once, not {chosen!r}")


def check_format_version(what: str, version: int, newest: int) -> None:
    """Refuse what a later release wrote."""
    if version > newest:
        raise InputError(f"{what} has format version {version}, but this Nestling reads up to {newest}; upgrade it")


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import of an optional package into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"{purpose} needs {error.name}; run: pip install 'nestling[{extra}]'") from None
