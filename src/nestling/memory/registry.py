"""Memories by name."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from nestling.errors import InputError
from nestling.memory.base import Memory

MemoryClass = TypeVar("MemoryClass", bound=type[Memory])

_CLASSES: dict[str, type[Memory]] = {}
_COMMON_OPTIONS = ("chunk_size", "hidden", "window", "backend")


def register(name: str) -> Callable[[MemoryClass], MemoryClass]:
    """A class decorator that makes a `Memory` available to `create` and to models."""

    def add(cls: MemoryClass) -> MemoryClass:
        if name in _CLASSES:
            raise ValueError(f"a memory named {name!r} is already registered")
        _CLASSES[name] = cls
        return cls

    return add


def names() -> list[str]:
    """The registered memories."""
    return sorted(_CLASSES)


def create(name: str, dim: int, heads: int, **options: Any) -> Memory:
    """Build a memory of width `dim`.

    Every name accepts `chunk_size`, `hidden`, `window` and `backend` and uses those that it needs; None picks its
    default. Other options go to its class.
    """
    if name not in _CLASSES:
        raise InputError(f"unknown memory {name!r}; choose from {', '.join(names())}")
    accepted = inspect.signature(_CLASSES[name]).parameters
    for option in _COMMON_OPTIONS:
        if option not in accepted or options.get(option) is None:
            options.pop(option, None)
    if unknown := sorted(set(options) - set(accepted)):
        raise InputError(f"{name!r} has no option {unknown[0]!r}; it takes {', '.join(accepted)}")
    return _CLASSES[name](dim=dim, heads=heads, **options)
