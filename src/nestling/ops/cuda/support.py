"""Whether the `cuda` back end can take a call, and what happens when it cannot."""

import logging
import os
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from nestling.errors import InputError

_PROVEN_CAPABILITIES = {(9, 0)}
"""The kinds of GPU on which the deep memories have passed the contract."""

logger = logging.getLogger(__name__)


def is_proven(device: torch.device) -> bool:
    """Whether `auto` may choose the deep memories' kernels on this device."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) in _PROVEN_CAPABILITIES


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the back end cannot run here at all. Triton's interpreter runs on the CPU."""
    if device.type != "cuda" and not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return f"it needs a CUDA GPU, and the tensors are on {device}"
    if dtype == torch.float64:
        return "it does not compute in float64"
    return None if is_installed() else "it needs Triton and fla-core; run: pip install 'nestling[cuda]'"


@cache
def is_installed() -> bool:
    return bool(find_spec("triton") and find_spec("fla"))


def settle(asked: str, reason: str | None) -> str:
    """The back end for a call that `cuda` cannot take for this `reason`, if there is one."""
    if reason is None:
        return "cuda"
    if asked == "cuda":
        raise InputError(f"the cuda back end cannot run this: {reason}")
    _say_once(reason)
    return "torch"


def is_coarse(x: Tensor) -> bool:
    """Whether the caller works in half precision, so that products need not be as exact as float32's."""
    return x.dtype in (torch.bfloat16, torch.float16) or torch.is_autocast_enabled(x.device.type)


@cache
def _say_once(reason: str) -> None:
    logger.warning("using the slower torch back end and not cuda: %s", reason)
