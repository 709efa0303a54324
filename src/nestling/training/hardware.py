"""Where a run computes, and in which precision."""

import torch

from nestling import ops
from nestling.errors import InputError


def choose_device(name: str) -> torch.device:
    """The device called `name`; "auto" is a CUDA GPU if there is one, or else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.ones(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError):  # torch raises any of these, depending on the device
        raise InputError(f"--device {name} is not available here") from None
    return torch.device(name)


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    """Whether products run in bfloat16. Weights and states stay float32 either way."""
    return ops.fast_bfloat16(device) if precision == "auto" else precision == "bfloat16"
