"""Whether the `cuda` back end can take a call, and what happens when it cannot."""

import logging
import os
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from nestling.errors import InputError

HAS_PASSED_ON_HARDWARE = False
"""`auto` chooses this back end only once `nestling check-gpu` has passed on a real GPU, and this says so."""

logger = logging.getLogger(__name__)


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
