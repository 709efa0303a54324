"""Masks and resets as tensor arithmetic."""

import torch
from torch import Tensor


def by_row(flags: Tensor, chosen: Tensor | float, otherwise: Tensor) -> Tensor:
    """`torch.where`, with `flags` lined up against the leading axes."""
    return torch.where(flags.reshape(*flags.shape, *[1] * (otherwise.ndim - flags.ndim)), chosen, otherwise)


def filled(x: Tensor, mask: Tensor | None, reset: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both flags [B,T] with their defaults written out, for x [B,T,...]. Padding never resets."""
    if mask is None:
        mask = x.new_ones(x.shape[:2], dtype=torch.bool)
    return mask, torch.zeros_like(mask) if reset is None else reset & mask


def count_since_reset(mask: Tensor, reset: Tensor, carried: Tensor | int) -> Tensor:
    """Real tokens of the current document up to and including each position [B,T], going on from `carried` [B,1]."""
    count = mask.cumsum(1) + carried
    return count - torch.where(reset, count - 1, 0).cummax(1).values
