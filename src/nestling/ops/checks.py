"""Argument checks, so that a wrong shape or dtype raises in Python and never reaches a kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check_flags(x: Tensor, mask: Tensor | None, reset: Tensor | None) -> None:
    """`mask` and `reset` must be bool [B,T], for x [B,T,...]."""
    for name, flags in (("mask", mask), ("reset", reset)):
        if flags is None:
            continue
        if flags.dtype != torch.bool:
            raise TypeError(f"{name} must be bool, not {flags.dtype}")
        check_place(name, flags, x, [x.shape[:2]])


def check_floats(name: str, tensor: Tensor | None, beside: Tensor, *shapes: Sequence[int]) -> None:
    """If given, `tensor` must hold floats, have one of `shapes` and be on the device of `beside`."""
    if tensor is None:
        return
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must hold floats, not {tensor.dtype}")
    check_place(name, tensor, beside, shapes)


def check_axes(name: str, tensor: Tensor, axes: str) -> None:
    """`tensor` must hold floats and have the axes named as in "[B,T,H,K]"."""
    if tensor.ndim != axes.count(",") + 1:
        raise ValueError(f"{name} must be {axes}, not {list(tensor.shape)}")
    check_floats(name, tensor, tensor, tensor.shape)


def check_place(name: str, tensor: Tensor, beside: Tensor, shapes: Sequence[Sequence[int]]) -> None:
    """`tensor` must have one of `shapes` and be on the device of `beside`."""
    if not any(tuple(tensor.shape) == tuple(shape) for shape in shapes):
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must have shape {expected}, not {list(tensor.shape)}")
    if tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device}, but the other inputs are on {beside.device}")
