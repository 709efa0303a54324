"""The causal depthwise convolution, one token at a time."""

import torch
from torch import Tensor

from nestling.ops.flags import by_row, filled


def reference_conv(
    x: Tensor, weight: Tensor, state: Tensor, mask: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Convolve x [B,T,D] with weight [W,D], after the inputs in state [B,W-1,D]."""
    mask, reset = filled(x, mask, reset)
    outputs = []
    for t in range(x.shape[1]):
        window = torch.cat([by_row(reset[:, t], 0.0, state), by_row(~mask[:, t], 0.0, x[:, t, None])], 1)
        outputs.append(by_row(~mask[:, t], 0.0, (window * weight).sum(1)))
        state = by_row(mask[:, t], window[:, 1:], state)
    return torch.stack(outputs, 1), state
