"""The memory file: one row's cache, the token that waits, and what was taught, as safetensors."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from nestling.errors import InputError, check_format_version
from nestling.files import Stamp, atomic_write, remove_leftovers, stamp, turn_at
from nestling.models import GraftConfig, GraftForCausalLM, NestlingCache, StreamingModel, fingerprint
from nestling.reader.learning.taught import PREFIX, Taught

FORMAT = "nestling-memory"
FORMAT_VERSION = 1
_SHOWN_DIGITS = 12


def save_memory(
    path: Path, model: StreamingModel, cache: NestlingCache, waiting: int, taught: Taught, known: Stamp = None
) -> Stamp:
    """Replace `path` in one step, and return its stamp. Refuse if it has changed since it had the `known` stamp."""
    tensors = cache.state_dict() | {"waiting": torch.tensor(waiting)} | taught.tensors()
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise FloatingPointError(f"the memory is not finite, so {path} was left as it was")
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "model_fingerprint": fingerprint(model),
        "model_name": _name(model),
        **taught.metadata(),
    }
    if isinstance(model, GraftForCausalLM):
        metadata["graft"] = json.dumps(model.config.settings())
    try:
        with turn_at(path):
            if known and stamp(path) not in (known, None):
                raise InputError(
                    f"{path} was saved by another reader after this one opened it, and saving over it would lose what "
                    "that one read; save to another file"
                )
            remove_leftovers(path)
            with atomic_write(path) as temporary:
                save_file(tensors, temporary, metadata)
            return stamp(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot write the memory file {path}: {error}") from error


def load_memory(path: Path, model: StreamingModel) -> tuple[NestlingCache, int, Taught]:
    """The cache, the waiting token and what was taught, from a file that this model wrote."""
    with open_memory(path) as (file, metadata):
        _check_model(path, metadata, model)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    cache, waiting = model.new_cache(1), tensors.pop("waiting", None)
    try:
        own = {name: tensors.pop(name) for name in list(tensors) if name.startswith(PREFIX)}
        taught = Taught.from_saved(own, metadata, model)
        cache.load_state_dict(tensors)
        if waiting is None or waiting.shape != () or waiting.dtype != torch.long:
            raise InputError("the tensor 'waiting' is not one token")
        tokens = torch.cat([waiting[None], *(x.flatten() for name, x in tensors.items() if name.endswith(".tokens"))])
        if tokens.min() < 0 or tokens.max() >= model.config.vocab_size:
            raise InputError("a token is outside the vocabulary")
    except InputError as error:
        raise InputError(f"the memory file {path} is damaged: {error}") from None
    return cache, int(waiting), taught


def graft_settings(path: Path) -> dict[str, Any]:
    """The settings of the graft that wrote a memory file, or none if a model trained from scratch did."""
    with open_memory(path) as (_, metadata):
        try:
            return GraftConfig.checked_settings(json.loads(metadata.get("graft", "{}")))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"the memory file {path} is damaged: {error}") from None


@contextmanager
def open_memory(path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    """The open safetensors file and its metadata, if it is a memory file of a known version."""
    if not path.is_file():
        raise InputError(f"the memory file {path} {'is not a file' if path.exists() else 'does not exist'}")
    try:
        with safe_open(path, "pt") as file:
            _check_format(path, metadata := file.metadata() or {})
            yield file, metadata
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is cut short, unreadable or not a memory file ({error})") from error


def _check_format(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise InputError(f"{path} is not a Nestling memory file")
    if not re.fullmatch("[1-9][0-9]{0,5}", version := metadata.get("format_version", "")):
        raise InputError(f"the memory file {path} is damaged: it has no format version")
    check_format_version(str(path), int(version), FORMAT_VERSION)


def _check_model(path: Path, metadata: dict[str, str], model: StreamingModel) -> None:
    theirs, ours = metadata.get("model_fingerprint", ""), fingerprint(model)
    if theirs != ours:
        raise InputError(
            f"{path} was made by the model {metadata.get('model_name')!r} ({theirs[:_SHOWN_DIGITS]!r}), "
            f"not by {_name(model)!r} ({ours[:_SHOWN_DIGITS]!r}): {_difference(path, model)}"
        )


def _difference(path: Path, model: StreamingModel) -> str:
    for name, theirs in graft_settings(path).items():
        ours = getattr(model.config, name, theirs)
        if name in model.config.defining and json.dumps(theirs) != json.dumps(ours):
            return f"its {name} is {json.dumps(theirs)}, not {json.dumps(ours)}"
    return "their weights or settings differ"


def _name(model: StreamingModel) -> str:
    return str(model.config.name_or_path or "unsaved").encode(errors="replace").decode()
