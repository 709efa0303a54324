"""The causal depthwise convolution, for all tokens at once."""

import torch
from torch import Tensor

from nestling.ops.flags import by_row, count_since_reset, filled


def chunked_conv(
    x: Tensor, weight: Tensor, state: Tensor, mask: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Convolve x [B,T,D] with weight [W,D], after the inputs in state [B,W-1,D]."""
    length, past = x.shape[1], state.shape[1]
    if mask is None and reset is None:
        inputs = torch.cat([state, x], 1)
        out = x * weight[past]
        for tap in range(past):
            out = out.addcmul(inputs[:, tap : tap + length], weight[tap])
        return out, inputs[:, length:].clone()

    mask, reset = filled(x, mask, reset)
    real_first = (~mask).to(torch.uint8).argsort(dim=1, stable=True)
    inputs = torch.cat([state, by_row(~mask, 0.0, x).take_along_dim(real_first[..., None], 1)], 1)
    newest, visible = mask.cumsum(1) + past - 1, count_since_reset(mask, reset, past)

    def earlier(newest: Tensor, visible: Tensor, lag: Tensor | int) -> Tensor:
        return by_row(visible <= lag, 0.0, inputs.take_along_dim((newest - lag).clamp(min=0)[..., None], 1))

    out = earlier(newest, visible, 0) * weight[past]
    for lag in range(1, past + 1):
        out = out.addcmul(earlier(newest, visible, lag), weight[past - lag])
    lags = torch.arange(past - 1, -1, -1, device=x.device)
    return by_row(~mask, 0.0, out), earlier(newest[:, -1:], visible[:, -1:], lags)
