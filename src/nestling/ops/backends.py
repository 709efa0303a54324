"""Which implementation runs, and in which precision."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from nestling.errors import InputError, check_choice
from nestling.ops.cuda import support
from nestling.ops.native import loader

PRECISIONS = ("auto", "float32", "bfloat16")
BACKENDS = ("auto", "reference", "torch", "native", "cuda")


def check_backend(backend: str) -> str:
    """Return `backend` if it names one."""
    check_choice("back end", backend, BACKENDS)
    return backend


def resolve_backend(backend: str, device: torch.device | str, dtype: torch.dtype, is_deep: bool = False) -> str:
    """The back end that runs for such inputs. `auto` means `native` wherever it can, and `torch` elsewhere.

    For a memory that `is_deep`, it means `cuda` on the GPUs where those kernels have been checked. It never chooses
    fla-core's kernels for the linear memories, because their products are coarser than float32's.
    """
    if check_backend(backend) in ("reference", "torch"):
        return backend
    device = torch.device(device)
    if backend == "cuda" or (backend == "auto" and is_deep and support.is_proven(device)):
        return support.settle(backend, support.obstacle(device, dtype))
    suits_native = device.type == "cpu" and dtype != torch.float64
    if backend == "auto":
        return "native" if suits_native and loader.available() else "torch"
    if not suits_native:
        raise InputError(f"the native back end computes in float32 on the CPU, not in {dtype} on {device}")
    if not loader.available():
        raise InputError("the native back end is not built: install Nestling again with a C++ compiler present")
    return backend


def working_dtype(x: Tensor) -> torch.dtype:
    """Recurrences run in float32, or in float64 for float64 inputs."""
    return torch.promote_types(x.dtype, torch.float32)


def cast(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Convert an optional input."""
    return None if x is None else x.to(dtype)


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Keep products in the working dtype."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
