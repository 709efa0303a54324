"""Where a run computes, and in which precision."""

import os

import torch

from nestling import ops
from nestling.errors import InputError
from nestling.training import processes


def choose_device(name: str) -> torch.device:
    """As `ops.choose_device`. Among several processes, "cuda" is each one's own GPU."""
    if processes.count() > 1 and (name == "cuda" or (name == "auto" and torch.cuda.is_available())):
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    return ops.choose_device(name)


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    """Whether products run in bfloat16. Weights and states stay float32 either way."""
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if launched not in ("no", "bf16"):
        raise InputError(f"accelerate's mixed precision must be bf16 or no, not {launched}: the levels scale no loss")
    if precision == "auto" and launched == "bf16":
        return True
    return ops.fast_bfloat16(device) if precision == "auto" else precision == "bfloat16"


def uses_fsdp(sharding: str | None) -> bool:
    """Whether the processes share out the weights. By default they do if `accelerate launch` was told to."""
    launched = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    if launched and sharding == "ddp":
        raise InputError("--sharding ddp cannot go with accelerate's --use_fsdp")
    return processes.count() > 1 and (launched or sharding == "fsdp")
