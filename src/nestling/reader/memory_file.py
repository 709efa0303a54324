"""The memory file: one row's cache and the token that waits, as safetensors."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from nestling.errors import InputError
from nestling.files import atomic_write
from nestling.models import NestlingCache, NestlingForCausalLM, fingerprint

FORMAT = "nestling-memory"
FORMAT_VERSION = 1
_SHOWN_DIGITS = 12


def save_memory(path: Path, model: NestlingForCausalLM, cache: NestlingCache, waiting: int) -> None:
    """Replace `path` in one step."""
    tensors = cache.state_dict() | {"waiting": torch.tensor(waiting)}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise FloatingPointError(f"the memory is not finite, so {path} was left as it was")
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "model_fingerprint": fingerprint(model),
        "model_name": _name(model),
    }
    try:
        with atomic_write(path) as temporary:
            save_file(tensors, temporary, metadata)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot write the memory file {path}: {error}") from error


def load_memory(path: Path, model: NestlingForCausalLM) -> tuple[NestlingCache, int]:
    """The cache and the waiting token, from a file that this model wrote."""
    if not path.is_file():
        raise InputError(f"the memory file {path} {'is not a file' if path.exists() else 'does not exist'}")
    try:
        with safe_open(path, "pt") as file:
            _check_metadata(path, file.metadata() or {}, model)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is cut short, unreadable or not a memory file ({error})") from error
    cache, waiting = model.new_cache(1), tensors.pop("waiting", None)
    try:
        cache.load_state_dict(tensors)
        if waiting is None or waiting.shape != () or waiting.dtype != torch.long:
            raise InputError("the tensor 'waiting' is not one token")
        tokens = torch.cat([waiting[None], tensors.get("chunk.tokens", waiting).flatten()])
        if tokens.min() < 0 or tokens.max() >= model.config.vocab_size:
            raise InputError("a token is outside the vocabulary")
    except InputError as error:
        raise InputError(f"the memory file {path} is damaged: {error}") from None
    return cache, int(waiting)


def _check_metadata(path: Path, metadata: dict[str, str], model: NestlingForCausalLM) -> None:
    if metadata.get("format") != FORMAT:
        raise InputError(f"{path} is not a Nestling memory file")
    if (version := metadata.get("format_version")) != str(FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {version!r}, but this Nestling reads version {FORMAT_VERSION}; upgrade nestling"
        )
    theirs, ours = metadata.get("model_fingerprint", ""), fingerprint(model)
    if theirs != ours:
        raise InputError(
            f"{path} was made by the model {metadata.get('model_name')!r} ({theirs[:_SHOWN_DIGITS]!r}), "
            f"not by {_name(model)!r} ({ours[:_SHOWN_DIGITS]!r}): their weights or settings differ"
        )


def _name(model: NestlingForCausalLM) -> str:
    return str(model.config.name_or_path or "unsaved").encode(errors="replace").decode()
