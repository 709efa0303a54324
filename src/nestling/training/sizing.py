"""The model that a run's settings describe, and whether it fits on this machine."""

import inspect
import math
from dataclasses import replace
from typing import Any, TypeVar

import torch

from nestling import ops
from nestling.errors import InputError
from nestling.models import NestlingConfig, NestlingForCausalLM, cache_bytes
from nestling.ops.machine import free_bytes
from nestling.training import processes
from nestling.training.chunk_schedule import ChunkSchedule
from nestling.training.metrics_log import check_tracker
from nestling.training.processes import choose_device, uses_bfloat16, uses_fsdp
from nestling.training.settings import ModelSettings, Settings, flag

_ModelSettings = TypeVar("_ModelSettings", bound=ModelSettings)

_BYTES_PER_PARAMETER = 16  # the weight, its gradient and AdamW's two moments
# activations that a block keeps for each token, at least
_KEPT_PER_WIDTH = 16
_KEPT_PER_MLP_WIDTH = 3
_SHARDED_OPTIMIZERS = ("adamw", "muon", "m3", "m3_printed", "preconditioned_momentum")
_FLAGS = ("mixer", "levels", "backend", "vocab_size")
_FIXED = ("bos_token_id", "eos_token_id", "pad_token_id", "format_version", "kwargs")


def model_setting_names() -> list[str]:
    """What `--set` can name."""
    return [name for name in inspect.signature(NestlingConfig).parameters if name not in _FLAGS + _FIXED]


def model_config(settings: ModelSettings, vocab_size: int, start_id: int = 0) -> NestlingConfig:
    """The config of the model to train, given its tokenizer's size and start token."""
    known = model_setting_names()
    for name in settings.config:
        if name in _FLAGS:
            raise InputError(f"give {name} with {flag(name)}, not with --set")
        if name not in known:
            raise InputError(f"--set {name} is not a model setting; choose from {', '.join(known)}")
    chosen: dict[str, Any] = {name: getattr(settings, name) for name in _FLAGS} | settings.config
    chosen["vocab_size"] = vocab_size
    return NestlingConfig(**chosen, bos_token_id=start_id, eos_token_id=start_id, pad_token_id=start_id)


def with_mixer_defaults(settings: _ModelSettings) -> _ModelSettings:
    """`settings` with today's defaults of its mixers written out, so that a later release resumes the same model."""
    defaults = model_config(settings, settings.vocab_size).mixer_defaults
    return replace(settings, config=settings.config | {"mixer_defaults": defaults})


def count_parameters(config: NestlingConfig) -> int:
    """Count a model's parameters without allocating them."""
    with torch.device("meta"):
        return NestlingForCausalLM(config).num_parameters()


def pass_layout(settings: Settings) -> tuple[int, int]:
    """Return how many forward passes each process makes in a step, and how many rows each pass has."""
    rows = settings.batch_size * settings.accumulate
    count = processes.count()
    if rows % count:
        raise InputError(f"--batch-size times --accumulate ({rows}) must be a multiple of the {count} processes")
    size = math.gcd(settings.batch_size, rows // count)
    return rows // count // size, size


def training_bytes(settings: Settings, config: NestlingConfig, bfloat16: bool) -> int:
    """Return a lower bound on the memory that one process needs, so that no run that could work is refused."""
    passes, rows = pass_layout(settings)
    layers = config.num_hidden_layers
    per_block = _kept_per_block(config)
    activations = per_block + layers * config.hidden_size if settings.checkpointing else layers * per_block
    token_bytes = (2 if bfloat16 else 4) * (activations + config.vocab_size)
    row_bytes = settings.length * token_bytes + passes * cache_bytes(config, tokens=settings.length)
    shards = processes.count() if uses_fsdp(settings.sharding) else 1
    return _BYTES_PER_PARAMETER * count_parameters(config) // shards + rows * row_bytes


def _kept_per_block(config: NestlingConfig) -> int:
    return _KEPT_PER_WIDTH * config.hidden_size + _KEPT_PER_MLP_WIDTH * config.intermediate_size


def check_batch_fits(config: NestlingConfig, tokens: int, device: torch.device) -> None:
    """Refuse a float32 model whose weights, and activations for a batch of so many `tokens`, cannot fit on `device`."""
    activations = tokens * config.num_hidden_layers * _kept_per_block(config)
    needed = _BYTES_PER_PARAMETER * count_parameters(config) + torch.float32.itemsize * activations
    free = free_bytes(device)
    if needed > free:
        raise InputError(
            f"a batch of {tokens:,} tokens needs at least {needed / 1e9:,.1f} GB of memory, but {device} has "
            f"{free / 1e9:,.1f} GB free.\nChoose a smaller model, or lower --length or --batch-size."
        )


def check_fits(settings: Settings, vocab_size: int) -> None:
    """Refuse invalid model settings, and a model that this machine has too little memory to train."""
    config = model_config(settings, vocab_size)
    device = choose_device(settings.device)
    ops.resolve_backend(settings.backend, device, torch.float32)
    check_tracker(settings.tracker)
    if settings.chunk_schedule is not None:
        ChunkSchedule(settings.chunk_schedule, config)
    if settings.optimizer == "dgd" and processes.count() > 1:
        raise InputError("--optimizer dgd cannot go with several processes, as each sees other inputs")
    if uses_fsdp(settings.sharding) and settings.optimizer not in _SHARDED_OPTIMIZERS:
        raise InputError(f"--optimizer {settings.optimizer} cannot go with --sharding fsdp")
    needed = training_bytes(settings, config, uses_bfloat16(settings.precision, device))
    free = free_bytes(device)
    if needed > free:
        raise InputError(
            f"--preset {settings.preset} with these settings needs at least {needed / 1e9:,.1f} GB of memory, "
            f"but {device} has {free / 1e9:,.1f} GB free.\n"
            "Choose a smaller --preset, lower --batch-size, --length or --accumulate, or add --checkpointing."
        )
