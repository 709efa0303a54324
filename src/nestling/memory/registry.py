"""Memories by name."""

import hashlib
import inspect
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, TypeVar

from nestling.errors import InputError
from nestling.memory.base import Memory

MemoryClass = TypeVar("MemoryClass", bound=type[Memory])

PLUGINS = "NESTLING_PLUGINS"
"""The environment variable that lists Python files which register memories."""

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
    for file in filter(None, os.environ.get(PLUGINS, "").split(os.pathsep)):
        _import_file(Path(file))
    return sorted(_CLASSES)


def names_of(kind: type[Memory]) -> list[str]:
    """The registered memories that are subclasses of `kind`."""
    return [name for name in names() if issubclass(_CLASSES[name], kind)]


def source_digest(name: str) -> str:
    """Tells a memory's saved runs from those of its earlier forms: our `revision`, or a digest of a user's file."""
    option_names(name)
    cls = _CLASSES[name]
    if cls.__module__.startswith("nestling."):
        return f"revision {cls.revision}" if cls.revision else ""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:12] if file and Path(file).is_file() else ""


def option_names(name: str) -> list[str]:
    """The options that a memory takes. A class that hands `**options` on names their taker as `options_from`."""
    return list(_parameters(name))


def option_defaults(name: str) -> dict[str, Any]:
    """The defaults of a memory's options, as JSON would give them back. Those that JSON cannot hold are left out."""
    defaults = {}
    for option, parameter in _parameters(name).items():
        if option != "backend":  # That is the machine's choice, and no part of a model.
            with suppress(TypeError, ValueError):
                defaults[option] = json.loads(json.dumps(parameter.default, allow_nan=False))
    return defaults


def create(name: str, dim: int, heads: int, **options: Any) -> Memory:
    """Build a memory of width `dim`.

    Every name accepts `chunk_size`, `hidden`, `window` and `backend` and uses those that it needs; None picks its
    default. Other options go to its class.
    """
    accepted = option_names(name)
    for option in _COMMON_OPTIONS:
        if option not in accepted or options.get(option) is None:
            options.pop(option, None)
    unknown = sorted(set(options) - set(accepted))
    if unknown:
        raise InputError(f"{name!r} has no option {unknown[0]!r}; it takes {', '.join(accepted)}")
    return _CLASSES[name](dim=dim, heads=heads, **options)


def _parameters(name: str) -> dict[str, inspect.Parameter]:
    if name not in _CLASSES and name not in names():
        raise InputError(f"unknown memory {name!r}; choose from {', '.join(names())}")
    takers = [_CLASSES[name], *filter(None, [getattr(_CLASSES[name], "options_from", None)])]
    parameters: dict[str, inspect.Parameter] = {}
    for taker in takers:
        for option, parameter in inspect.signature(taker).parameters.items():
            if parameter.kind is not parameter.VAR_KEYWORD and option not in ("dim", "heads"):
                parameters.setdefault(option, parameter)
    return parameters


def _import_file(file: Path) -> None:
    name = f"nestling_plugin_{hashlib.sha256(bytes(file.resolve())).hexdigest()[:12]}"
    if name in sys.modules:
        return
    spec = spec_from_file_location(name, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise InputError(f"the plugin {file} is not a Python file")
    sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise
