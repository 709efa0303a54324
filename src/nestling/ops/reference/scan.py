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
    erasers = [None] * k.shape[1] if a is None else a.unbind(1)
    tokens = zip(q.unbind(1), k.unbind(1), v.unbind(1), g.exp().unbind(1), erasers, b.unbind(1), strict=True)
    outputs = []
    for t, (q_t, k_t, v_t, kept, a_t, b_t) in enumerate(tokens):
        if reset is not None:
            state = by_row(reset[:, t], 0.0, state)
        erased = 0 if a_t is None else b_t[..., None] * (a_t[:, :, None] @ state)
        state = kept[..., None] * state + erased + k_t[..., None] * v_t[:, :, None]
        outputs.append((q_t[:, :, None] @ (state.mT if transposed else state)).squeeze(2))
    return torch.stack(outputs, 1), state
