"""The linear recurrence, one token at a time."""

import torch
from torch import Tensor

from nestling.ops.flags import by_row


def reference_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    state: Tensor,
    reset: Tensor | None,
    transposed: bool,
) -> tuple[Tensor, Tensor]:
    """`ops.scan`, with g [B,T,H,1] or [B,T,H,K]."""
    b = k if b is None else b
    outputs = []
    for t in range(k.shape[1]):
        if reset is not None:
            state = by_row(reset[:, t], 0.0, state)
        erased = 0 if a is None else b[:, t, :, :, None] * (a[:, t, :, None] @ state)
        state = g[:, t, :, :, None].exp() * state + erased + k[:, t, :, :, None] * v[:, t, :, None]
        outputs.append((q[:, t, :, None] @ (state.mT if transposed else state)).squeeze(2))
    return torch.stack(outputs, 1), state
